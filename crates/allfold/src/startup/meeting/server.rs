//! Rank 0's side of the meeting: sockets and time around a [`Roster`].

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use allfold_transport_core::process::CloseOnFork;
use allfold_transport_core::{Error, WIRE_VERSION};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::entries;
use super::message::{Challenge, Keys, Message, Prover, Seat};
use super::roster::{Admission, Roster};

/// A connection that proves nothing in this time is dropped. A real rank then tries again.
const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(10);
/// The most callers held before they have proved themselves. Others wait in the kernel's queue.
const MAX_CALLERS: usize = 128;
/// How long the oldest of them has while another waits for its place.
const CROWDED_PATIENCE: Duration = Duration::from_millis(500);
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
/// The kernel lowers this to its own limit.
const BACKLOG: u32 = 65_535;

/// A forked child must not keep the port from the next start-up.
pub(crate) type Listener = CloseOnFork<TcpListener>;
/// Frames to write to one rank.
type Outbox = mpsc::UnboundedReceiver<Arc<[u8]>>;
type Inbox = mpsc::Sender<Input>;

enum Input {
    /// Dropping the sender tells the process to try again.
    Arrive(Seat, oneshot::Sender<Result<Outbox, Error>>),
    Submit(u32, Vec<u8>, Duration),
    Leave(u32),
    Note(String),
    GiveWay,
}

/// Listens on all addresses, or `only` on one.
pub(crate) fn listen(only: Option<IpAddr>, port: u16) -> io::Result<Listener> {
    let bind = |ip| {
        let at = SocketAddr::new(ip, port);
        let socket = reusable_socket(at)?;
        if at.is_ipv6() {
            rustix::net::sockopt::set_ipv6_v6only(&socket, false)?;
        }
        socket.bind(at)?;
        socket.listen(BACKLOG)
    };
    CloseOnFork::open(|| match only {
        Some(ip) => bind(ip),
        None => bind(Ipv6Addr::UNSPECIFIED.into()).or_else(|_| bind(Ipv4Addr::UNSPECIFIED.into())),
    })
}

/// A socket whose remains do not keep the next start-up from its port.
pub(super) fn reusable_socket(family_of: SocketAddr) -> io::Result<TcpSocket> {
    let socket = if family_of.is_ipv6() { TcpSocket::new_v6() } else { TcpSocket::new_v4() }?;
    socket.set_reuseaddr(true)?;
    Ok(socket)
}

/// Serves one start-up, until every rank that was admitted has hung up.
pub(super) async fn serve(
    listener: Listener,
    mut roster: Roster,
    keys: Keys,
    replaced: oneshot::Receiver<()>,
) {
    let started = Instant::now();
    let (inbox, mut inputs) = mpsc::channel(256);
    let messenger = inbox.clone();
    tokio::spawn(async move {
        replaced.await.ok()?;
        messenger.send(Input::GiveWay).await.ok()
    });
    let mut acceptor = Some(tokio::spawn(accept(listener, keys, inbox)));
    let mut outboxes = Vec::new();
    let mut connected = 0;

    while acceptor.is_some() || connected > 0 {
        let wait = roster.next_deadline().map(|at| at.saturating_sub(started.elapsed()));
        let input = timeout(wait.unwrap_or(Duration::MAX), inputs.recv()).await;
        let now = started.elapsed();
        match input {
            Ok(Some(Input::Arrive(seat, answer))) => match roster.admit(now, seat) {
                Admission::Seated => {
                    let (sender, outbox) = mpsc::unbounded_channel();
                    outboxes.push(sender);
                    connected += usize::from(answer.send(Ok(outbox)).is_ok());
                }
                Admission::Refused(error) => drop(answer.send(Err(error))),
                Admission::NotHere => {}
            },
            Ok(Some(Input::GiveWay)) => roster.give_way(),
            Ok(Some(Input::Submit(rank, entry, patience))) => {
                roster.submit(now, rank, entry, patience);
            }
            Ok(Some(Input::Leave(rank))) => {
                roster.leave(now, rank);
                connected -= 1;
            }
            Ok(Some(Input::Note(note))) => roster.note(note),
            Ok(None) => return,
            Err(_elapsed) => {}
        }

        let Some(verdict) = roster.verdict(now) else { continue };
        // The port closes before any rank hears, so that none brings its next start-up here.
        if let Some(acceptor) = acceptor.take() {
            acceptor.abort();
            let _cancelled = acceptor.await;
        }
        let frame = |chunk| Message::Entries(chunk).frame();
        let frames: Arc<[u8]> = match verdict {
            Ok(entries) => entries::pack(&entries).into_iter().flat_map(frame).collect(),
            Err(error) => Message::Failed(error).frame().into(),
        };
        for outbox in &outboxes {
            let _gone = outbox.send(frames.clone());
        }
    }
}

async fn accept(listener: Listener, keys: Keys, inbox: Inbox) {
    // Oldest first. Dropping a sender hangs up on its caller, unless that has proved itself.
    let mut callers = VecDeque::<(Instant, oneshot::Sender<()>)>::new();
    loop {
        callers.retain(|(_, place)| !place.is_closed());
        if callers.len() >= MAX_CALLERS
            && let Some((since, mut place)) = callers.pop_front()
        {
            let _unproved = timeout_at(since + CROWDED_PATIENCE, place.closed()).await;
        }
        match listener.accept().await {
            Ok((stream, _)) => {
                let (place, displaced) = oneshot::channel();
                callers.push_back((Instant::now(), place));
                tokio::spawn(attend(stream, keys, inbox.clone(), displaced));
            }
            Err(error) => {
                let note = format!("rank 0 could not accept a connection: {error}");
                let _ended = inbox.send(Input::Note(note)).await;
                sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

/// Serves one connection. There is nobody to tell when that fails, hence the `Option`.
async fn attend(
    mut stream: TcpStream,
    keys: Keys,
    inbox: Inbox,
    displaced: oneshot::Receiver<()>,
) -> Option<()> {
    stream.set_nodelay(true).ok()?;
    let (seat, welcome) = tokio::select! {
        vetted = timeout(HANDSHAKE_PATIENCE, vet(&mut stream, keys, &inbox)) => vetted.ok()??,
        _ = displaced => return None,
    };
    let rank = seat.rank;
    let (answer, admitted) = oneshot::channel();
    inbox.send(Input::Arrive(seat, answer)).await.ok()?;
    let mut outbox = match admitted.await.ok()? {
        Ok(outbox) => outbox,
        Err(error) => return stream.write_all(&Message::Failed(error).frame()).await.ok(),
    };

    let (mut reader, mut writer) = stream.split();
    let write = async {
        writer.write_all(&welcome.frame()).await.ok()?;
        while let Some(frames) = outbox.recv().await {
            writer.write_all(&frames).await.ok()?;
        }
        Some(())
    };
    let read = async {
        while let Ok(Message::Entry(entry, patience)) = Message::receive(&mut reader).await {
            inbox.send(Input::Submit(rank, entry, patience)).await.ok()?;
        }
        Some(())
    };
    tokio::select! {
        _ = write => {}
        _ = read => {}
    }
    inbox.send(Input::Leave(rank)).await.ok()
}

/// The seat that the other end claims and the welcome that it has earned, or `None` for a stranger.
async fn vet(stream: &mut TcpStream, keys: Keys, inbox: &Inbox) -> Option<(Seat, Message)> {
    let from = stream.peer_addr().ok()?.ip().to_canonical();
    let refuse = async |reason: &str| {
        let note = format!("rank 0 refused a process at {from} that {reason}");
        let _ended = inbox.send(Input::Note(note)).await;
    };
    let host_nonce = keys.host_nonce();
    stream.write_all(&Message::Greeting(host_nonce).frame()).await.ok()?;
    let rank_nonce = match Message::receive(stream).await.ok()? {
        Message::Greeting(nonce) => nonce,
        Message::OtherVersion(other) => {
            refuse(&format!("speaks wire version {other}, not {WIRE_VERSION}")).await;
            return None;
        }
        _ => return None,
    };
    let challenge = Challenge { key: keys.key, host_nonce, rank_nonce };
    let Message::Claim(proof, seat) = Message::receive(stream).await.ok()? else { return None };
    if !challenge.verify(Prover::Rank, &proof) {
        refuse("has a different token").await;
        stream.write_all(&Message::Refused.frame()).await.ok()?;
        return None;
    }
    Some((seat, Message::Welcome(challenge.prove(Prover::Host))))
}
