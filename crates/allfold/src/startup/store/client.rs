//! A rank's side of the TCP store. Rank 0 also starts the server, and is then a client like any.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use allfold_transport_core::{Error, JobKey, Result, WIRE_VERSION};
use async_trait::async_trait;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::{TcpStream, lookup_host};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout, timeout_at};

use super::message::{Challenge, Message, Prover, Seat};
use super::{Reach, Store, server};
use crate::options::Settings;
use crate::startup::card::Member;
use crate::startup::failure;
use crate::startup::job::Address;

/// How long a live process may take to answer what it need not think about.
const ANSWER_PATIENCE: Duration = Duration::from_secs(5);
const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
const WARN_AFTER: Duration = Duration::from_secs(30);

type Stream = BufReader<TcpStream>;

/// The built-in store, which rank 0 serves for the length of one start-up.
pub(crate) struct TcpStore {
    stream: Stream,
    size: u32,
    reach: Reach,
    server: Option<JoinHandle<()>>,
}

impl TcpStore {
    /// Takes a seat at the store, and waits until `deadline` for it to appear.
    pub(crate) async fn open(
        rank: u32,
        size: u32,
        address: &Address,
        settings: &Settings,
        deadline: Instant,
    ) -> Result<Self> {
        let seat = Seat { rank, size, member: Member::of_process() };
        let visitor = Visitor { address, seat, key: Challenge::key(&settings.token) };
        let (stream, server) = match rank {
            0 => visitor.host().await?,
            _ => (visitor.keep_trying(settings, deadline).await?, None),
        };
        let from = stream.get_ref().local_addr().ok().map(|own| own.ip().to_canonical());
        let reach = match address.loopback() {
            Some(_) => Reach::ThisMachine,
            None => Reach::Network { from: from.filter(|ip| !ip.is_loopback()) },
        };
        Ok(Self { stream, size, reach, server })
    }

    /// Hangs up. Rank 0 then lets the other ranks read their last answer.
    pub(crate) async fn close(self) {
        drop(self.stream);
        if let Some(server) = self.server {
            let _late = timeout(ANSWER_PATIENCE, server).await;
        }
    }

    async fn ask(&mut self, entry: Message) -> Result<Vec<Vec<u8>>, Setback> {
        self.stream.write_all(&entry.frame()).await?;
        let mut entries = Vec::new();
        while entries.len() < self.size as usize {
            match Message::receive(&mut self.stream).await? {
                Message::Entry(entry, _) => entries.push(entry),
                Message::Failed(error) => return Err(Setback::Final(error)),
                _ => return Err(io::ErrorKind::InvalidData.into()),
            }
        }
        Ok(entries)
    }
}

#[async_trait]
impl Store for TcpStore {
    async fn exchange(&mut self, entry: Vec<u8>, deadline: Instant) -> Result<Vec<Vec<u8>>> {
        // The store keeps the deadline, because only it knows who is missing.
        let patience = deadline.saturating_duration_since(Instant::now());
        match timeout(patience + ANSWER_PATIENCE, self.ask(Message::Entry(entry, patience))).await {
            Ok(Ok(entries)) => Ok(entries),
            Ok(Err(Setback::Final(error))) => Err(error),
            Ok(Err(Setback::Io(error))) => {
                Err(failure(format!("rank 0 left during start-up ({error})")).blaming([0]))
            }
            Err(_elapsed) => Err(failure("rank 0 stopped answering").blaming([0])),
        }
    }

    fn reach(&self) -> Reach {
        self.reach
    }
}

enum Setback {
    /// The store may be yet to start, or be left over from the last start-up.
    Io(io::Error),
    Final(Error),
}

impl<E: Into<io::Error>> From<E> for Setback {
    fn from(error: E) -> Self {
        Self::Io(error.into())
    }
}

/// A process on its way to a seat.
struct Visitor<'a> {
    address: &'a Address,
    seat: Seat,
    key: JobKey,
}

impl Visitor<'_> {
    async fn host(&self) -> Result<(Stream, Option<JoinHandle<()>>)> {
        let address = self.address;
        let cannot_serve = |error| {
            failure(format!(
                "cannot serve the job at {address}: {error}. \
                 Choose a free port with MASTER_PORT or Options::address."
            ))
        };
        let own =
            SocketAddr::new(address.loopback().unwrap_or(Ipv4Addr::LOCALHOST.into()), address.port);
        let visit = async || {
            timeout(ANSWER_PATIENCE, async { self.introduce(connect(own).await?).await }).await?
        };
        match server::listen(address) {
            Ok(listener) => {
                let server = tokio::spawn(server::serve(listener, self.seat.size, self.key));
                match visit().await {
                    Ok(stream) => Ok((stream, Some(server))),
                    Err(Setback::Io(error)) => Err(cannot_serve(error)),
                    Err(Setback::Final(error)) => Err(error),
                }
            }
            // If another rank 0 holds the port, claiming the seat there tells the whole job.
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                visit().await.map(|stream| (stream, None)).map_err(|_| cannot_serve(error))
            }
            Err(error) => Err(cannot_serve(error)),
        }
    }

    async fn keep_trying(&self, settings: &Settings, deadline: Instant) -> Result<Stream> {
        let (address, rank) = (self.address, self.seat.rank);
        let mut warn_at = Some(Instant::now() + WARN_AFTER);
        let mut pause = FIRST_PAUSE;
        let mut cause = "it does not answer".to_owned();
        while let Ok(outcome) = timeout_at(deadline.into(), self.visit()).await {
            match outcome {
                Ok(stream) => return Ok(stream),
                Err(Setback::Final(error)) => return Err(error),
                Err(Setback::Io(error)) => cause = error.to_string(),
            }
            if warn_at.take_if(|at| *at <= Instant::now()).is_some() {
                let warning = format!("rank {rank} still waits for rank 0 at {address}: {cause}");
                settings.log.warn(warning);
            }
            if timeout_at(deadline.into(), sleep(pause)).await.is_err()
                || deadline <= Instant::now()
            {
                break;
            }
            pause = LONGEST_PAUSE.min(pause + pause / 2);
        }
        Err(failure(format!(
            "rank 0 was not found at {address} before the timeout: {cause}. \
             Check that it is running, and that every rank has the same address."
        ))
        .blaming([0]))
    }

    async fn visit(&self) -> Result<Stream, Setback> {
        let Address { host, port } = self.address;
        // A name is looked up anew each time: in a cluster it may appear only when rank 0 does.
        let candidates = match self.address.loopback() {
            Some(ip) => vec![SocketAddr::new(ip, *port)],
            None => lookup_host((host.as_str(), *port)).await?.collect(),
        };
        let mut last_error = io::ErrorKind::AddrNotAvailable.into();
        for candidate in candidates {
            match connect(candidate).await {
                Ok(stream) => return self.introduce(stream).await,
                Err(error) => last_error = error,
            }
        }
        Err(Setback::Io(last_error))
    }

    async fn introduce(&self, mut stream: Stream) -> Result<Stream, Setback> {
        let address = self.address;
        let give_up =
            |why: &str| Err(Setback::Final(failure(format!("the process at {address} {why}"))));
        let foreign =
            "is not an allfold rank. Choose a free port with MASTER_PORT or Options::address.";

        let rank_nonce = JobKey::random().0;
        let greeting = Message::Greeting(rank_nonce).frame();
        let store_nonce = match Message::receive(&mut stream).await {
            Ok(Message::Greeting(nonce)) => nonce,
            Ok(Message::OtherVersion(other)) => {
                // Lets rank 0 name the versions too.
                let _closed = stream.write_all(&greeting).await;
                return give_up(&format!(
                    "speaks wire version {other}, and this rank speaks {WIRE_VERSION}. \
                     Install the same allfold on every host."
                ));
            }
            Err(error) if error.kind() != io::ErrorKind::InvalidData => return Err(error.into()),
            _ => return give_up(foreign),
        };
        let challenge = Challenge { key: self.key, store_nonce, rank_nonce };
        let claim = Message::Claim(challenge.prove(Prover::Rank), self.seat.clone());
        stream.write_all(&[greeting, claim.frame()].concat()).await?;
        match Message::receive(&mut stream).await? {
            Message::Welcome(proof) if challenge.verify(Prover::Store, &proof) => Ok(stream),
            Message::Welcome(_) | Message::Refused => give_up(
                "has a different token. Give every rank the same ALLFOLD_TOKEN or Options::token.",
            ),
            _ => give_up(foreign),
        }
    }
}

async fn connect(to: SocketAddr) -> io::Result<Stream> {
    let stream = timeout(ANSWER_PATIENCE, server::reusable_socket(to)?.connect(to)).await??;
    // While nobody listens, the kernel may pick that very port for this end and join it to itself.
    if stream.local_addr()? == stream.peer_addr()? {
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    stream.set_nodelay(true)?;
    Ok(BufReader::new(stream))
}
