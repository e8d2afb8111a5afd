//! A process on its way to a seat at the meeting.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};
use std::{fmt, io};

use allfold_transport_core::{JobKey, Result, WIRE_VERSION};
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::lookup_host;
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout, timeout_at};

use super::client::{ANSWER_PATIENCE, Setback, Stream, TcpMeeting};
use super::message::{Challenge, Keys, Message, Prover, Seat};
use super::roster::Roster;
use super::server;
use crate::options::Settings;
use crate::startup::card::Member;
use crate::startup::failure;
use crate::startup::job::Address;
use crate::startup::notice::{Board, Notice};

const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
const WARN_AFTER: Duration = Duration::from_secs(30);
/// The head start of each address on the next.
const STAGGER: Duration = Duration::from_millis(100);
const FOREIGN: &str =
    "is no rank of this job. Choose a free port with MASTER_PORT or Options::address.";

/// Where rank 0 may be, and what it and its ranks know besides the token.
pub(crate) struct Venue {
    pub(crate) addresses: Vec<SocketAddr>,
    pub(crate) secret: Vec<u8>,
}

/// What leads to the venue.
pub(crate) enum Guide<'a> {
    Address(&'a Address),
    Board(&'a Board<'a>),
    Notice(&'a Notice),
}

impl fmt::Display for Guide<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => write!(f, "at {address}"),
            Self::Board(board) => write!(f, "through the store's key {:?}", board.key),
            Self::Notice(notice) => write!(f, "at {}", notice.contact),
        }
    }
}

pub(crate) struct Visitor<'a> {
    seat: Seat,
    settings: &'a Settings,
    deadline: Instant,
}

impl<'a> Visitor<'a> {
    pub(crate) fn new(rank: u32, size: u32, settings: &'a Settings, deadline: Instant) -> Self {
        let seat = Seat { rank, size, attempt: settings.attempt, member: Member::of_process() };
        Self { seat, settings, deadline }
    }

    /// Serves the meeting and takes the first seat. The sender makes it give way to another rank 0.
    pub(crate) async fn host(
        &self,
        listener: server::Listener,
        venue: Venue,
    ) -> Result<(TcpMeeting, oneshot::Sender<()>)> {
        let (give_way, replaced) = oneshot::channel();
        let (roster, keys) = (Roster::new(self.seat.size, self.seat.attempt), self.keys(&venue));
        let server = tokio::spawn(server::serve(listener, roster, keys, replaced));
        match self.visit(&venue).await {
            Ok(meeting) => Ok((meeting.served_by(server), give_way)),
            Err(Setback::Io(error)) => Err(failure(format!("cannot serve the job: {error}"))),
            Err(Setback::Final(error)) => Err(error),
        }
    }

    /// Serves the meeting at the address that the job was given.
    pub(crate) async fn host_at(&self, address: &Address) -> Result<TcpMeeting> {
        let own = (address.loopback().unwrap_or(Ipv4Addr::LOCALHOST.into()), address.port);
        let venue = Venue { addresses: vec![own.into()], secret: address.job.clone() };
        let give_up_at = self.deadline.min(Instant::now() + ANSWER_PATIENCE);
        let error = loop {
            let error = match server::listen(address.loopback(), address.port) {
                Ok(listener) => return Ok(self.host(listener, venue).await?.0.at(address)),
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => error,
                Err(error) => break error,
            };
            // If another rank 0 holds the port, claiming the seat there tells its whole job. One
            // of an earlier attempt then hangs up, and frees the port.
            match timeout_at(give_up_at.into(), self.visit(&venue)).await {
                Ok(Ok(meeting)) => return Ok(meeting),
                Ok(Err(Setback::Final(refusal))) if !refusal.blamed().is_empty() => {
                    return Err(refusal);
                }
                Ok(Err(Setback::Io(_))) if Instant::now() < give_up_at => sleep(STAGGER).await,
                _ => break error,
            }
        };
        Err(failure(format!(
            "cannot serve the job at {address}: {error}. \
             Choose a free port with MASTER_PORT or Options::address."
        )))
    }

    /// Takes a seat, and waits until the deadline for rank 0 to appear.
    pub(crate) async fn seek(&self, guide: &Guide<'_>) -> Result<TcpMeeting> {
        let (rank, deadline, log) = (self.seat.rank, self.deadline, self.settings.log);
        let mut warn_at = Some(Instant::now() + WARN_AFTER);
        let mut pause = FIRST_PAUSE;
        let mut cause = "it does not answer".to_owned();
        while let Ok(outcome) = timeout_at(deadline.into(), self.follow(guide)).await {
            match outcome {
                Ok(meeting) => {
                    log.info(format_args!("rank {rank} reached rank 0 {}", meeting.route()));
                    return Ok(meeting);
                }
                Err(Setback::Final(error)) => return Err(error),
                Err(Setback::Io(error)) => cause = error.to_string(),
            }
            if warn_at.take_if(|at| *at <= Instant::now()).is_some() {
                log.warn(format_args!("rank {rank} still waits for rank 0 {guide}: {cause}"));
            }
            if timeout_at(deadline.into(), sleep(pause)).await.is_err()
                || deadline <= Instant::now()
            {
                break;
            }
            pause = LONGEST_PAUSE.min(pause + pause / 2);
        }
        Err(failure(format!(
            "rank 0 was not found {guide} before the timeout: {cause}. \
             Check that it is running, and that every rank has the same address or store."
        ))
        .blaming([0]))
    }

    async fn follow(&self, guide: &Guide<'_>) -> Result<TcpMeeting, Setback> {
        match guide {
            Guide::Address(address) => {
                // Looked up anew each time: in a cluster a name may appear only when rank 0 does.
                let addresses = match address.loopback() {
                    Some(ip) => vec![SocketAddr::new(ip, address.port)],
                    None => lookup_host((&*address.host, address.port)).await?.collect(),
                };
                let venue = Venue { addresses, secret: address.job.clone() };
                Ok(self.visit(&venue).await?.at(address))
            }
            Guide::Notice(notice) => {
                let venue = notice.venue();
                self.claim(self.dial(&venue).await?, &venue).await
            }
            Guide::Board(board) => {
                // The caller keeps the deadline, and knows more about why it passed.
                let patience = self.deadline + ANSWER_PATIENCE;
                let notice = board.read(patience).await.map_err(Setback::Final)?;
                let notice = notice.ok_or_else(|| io::Error::other("it has not set the key"))?;
                let venue = notice.venue();
                // The notice may be that of a rank 0 which is frozen, or whose host is gone.
                let greeted = tokio::select! {
                    greeted = self.dial(&venue) => greeted?,
                    _ = board.successor(&notice, patience) => Err(io::Error::other("it moved"))?,
                };
                self.claim(greeted, &venue).await
            }
        }
    }

    /// Takes a seat at a venue where no other program should be.
    async fn visit(&self, venue: &Venue) -> Result<TcpMeeting, Setback> {
        match self.dial(venue).await {
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                Err(Setback::Final(failure(error.to_string())))
            }
            greeted => self.claim(greeted?, venue).await,
        }
    }

    /// Races the addresses, and keeps the first at which this venue's rank 0 speaks.
    async fn dial(&self, venue: &Venue) -> io::Result<(Stream, Message)> {
        let keys = self.keys(venue);
        let mut untried = venue.addresses.iter();
        let mut attempts = JoinSet::new();
        let mut failures = Vec::new();
        loop {
            if let Some(&address) = untried.next() {
                attempts.spawn(await_greeting(address, keys));
            }
            match timeout(STAGGER, attempts.join_next()).await {
                Ok(Some(outcome)) => match outcome? {
                    Ok(greeted) => return Ok(greeted),
                    Err(error) => failures.push(error),
                },
                Ok(None) => break,
                Err(_head_start_is_over) => {}
            }
        }
        let kind = failures.first().map_or(io::ErrorKind::AddrNotAvailable, io::Error::kind);
        let failures: Vec<_> = failures.iter().map(ToString::to_string).collect();
        Err(if failures.is_empty() {
            kind.into()
        } else {
            io::Error::new(kind, failures.join("; "))
        })
    }

    async fn claim(
        &self,
        (mut stream, their_greeting): (Stream, Message),
        venue: &Venue,
    ) -> Result<TcpMeeting, Setback> {
        let address = stream.get_ref().peer_addr()?;
        let give_up =
            |why: &str| Err(Setback::Final(failure(format!("the process at {address} {why}"))));
        let (key, rank_nonce) = (self.keys(venue).key, JobKey::random().0);
        let greeting = Message::Greeting(rank_nonce).frame();
        let host_nonce = match their_greeting {
            Message::Greeting(nonce) => nonce,
            Message::OtherVersion(other) => {
                // Lets rank 0 name the versions too.
                let _closed = stream.write_all(&greeting).await;
                return give_up(&format!(
                    "speaks wire version {other}, and this rank speaks {WIRE_VERSION}. \
                     Install the same allfold on every host."
                ));
            }
            _ => return give_up(FOREIGN),
        };
        let challenge = Challenge { key, host_nonce, rank_nonce };
        let claim = Message::Claim(challenge.prove(Prover::Rank), self.seat.clone());
        stream.write_all(&[greeting, claim.frame()].concat()).await?;
        match Message::receive(&mut stream).await? {
            Message::Welcome(proof) if challenge.verify(Prover::Host, &proof) => {
                Ok(TcpMeeting::new(stream, self.seat.size, key))
            }
            Message::Welcome(_) | Message::Refused => give_up(
                "has a different token. Give every rank the same ALLFOLD_TOKEN or Options::token.",
            ),
            Message::Failed(error) => Err(Setback::Final(error)),
            _ => give_up(FOREIGN),
        }
    }

    fn keys(&self, venue: &Venue) -> Keys {
        Keys::new(&self.settings.token, &venue.secret)
    }
}

/// Writes nothing, since the port may be another program's by now. Then it gives `InvalidData`.
async fn await_greeting(at: SocketAddr, keys: Keys) -> io::Result<(Stream, Message)> {
    let greeted = async {
        let stream = timeout(ANSWER_PATIENCE, server::reusable_socket(at)?.connect(at)).await??;
        // While nobody listens, the kernel may pick that very port for this end, and join the two.
        if stream.local_addr()? == stream.peer_addr()? {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        stream.set_nodelay(true)?;
        let mut stream = BufReader::new(stream);
        match Message::receive(&mut stream).await? {
            Message::Greeting(nonce) if keys.made(&nonce) => Ok((stream, Message::Greeting(nonce))),
            other @ Message::OtherVersion(_) => Ok((stream, other)),
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    };
    greeted.await.map_err(|error: io::Error| match error.kind() {
        kind @ io::ErrorKind::InvalidData => {
            io::Error::new(kind, format!("the process at {at} {FOREIGN}"))
        }
        kind => io::Error::new(kind, format!("{at}: {error}")),
    })
}
