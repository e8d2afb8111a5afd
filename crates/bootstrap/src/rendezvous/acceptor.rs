//! Accepts connections, and passes on those that prove the token.

use std::collections::VecDeque;
use std::time::Duration;

use allfold_transport_core::WIRE_VERSION;
use tokio::io::AsyncWriteExt;
use tokio::sync::{mpsc, oneshot};
use tokio::task::spawn_local;
use tokio::time::{self, Instant};

use super::message::{
    Challenge, Keys, Message, Prover, Registration, SAME_TOKEN, hello_frame, receive_hello,
};
use crate::net::socket::{Connection, Listener};

/// A connection that proves nothing in this time is dropped. A real rank then tries again.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// The most connections held before they have proved the token. Others wait in the kernel's queue.
const MAX_UNAUTHENTICATED: usize = 128;
/// How long the oldest of them has while another waits for its slot.
const EVICTION_TIMEOUT: Duration = Duration::from_millis(500);
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// A process that has proved the token, and awaits an answer.
pub(super) struct Proven {
    pub(super) connection: Connection,
    pub(super) registration: Registration,
    pub(super) is_newcomer: bool,
    /// The message that accepts it.
    pub(super) accepted: Message,
}

/// Something that may explain why a process is missing.
pub(super) enum Incident {
    Note(String),
    /// A rank's claim whose proof has failed.
    Unproven(Registration),
}

/// Runs `serve` in a task of its own for each process that proves the token.
pub(super) async fn accept<I: From<Incident> + 'static, F: Future + 'static>(
    mut listener: Box<dyn Listener>,
    keys: Keys,
    inbox: mpsc::Sender<I>,
    serve: fn(Proven, mpsc::Sender<I>) -> F,
) {
    // Oldest first. Dropping a sender closes its connection, unless that has proved the token.
    let mut pending_connections = VecDeque::<(Instant, oneshot::Sender<()>)>::new();
    loop {
        pending_connections.retain(|(_, slot)| !slot.is_closed());
        if pending_connections.len() >= MAX_UNAUTHENTICATED
            && let Some((since, mut slot)) = pending_connections.pop_front()
        {
            let _unproved = time::timeout_at(since + EVICTION_TIMEOUT, slot.closed()).await;
        }
        match listener.accept().await {
            Ok(connection) => {
                let ((slot, evicted), inbox) = (oneshot::channel(), inbox.clone());
                pending_connections.push_back((Instant::now(), slot));
                spawn_local(async move {
                    let proven = authenticate(connection, keys, &inbox);
                    let proven = tokio::select! {
                        biased;
                        proven = time::timeout(HANDSHAKE_TIMEOUT, proven) => proven.ok()??,
                        _ = evicted => return None,
                    };
                    Some(serve(proven, inbox).await)
                });
            }
            Err(error) => {
                let note = format!("rank 0 could not accept a connection: {error}");
                let _ended = inbox.send(Incident::Note(note).into()).await;
                time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

/// `None` if the client proves no token.
async fn authenticate<I: From<Incident>>(
    mut connection: Connection,
    keys: Keys,
    inbox: &mpsc::Sender<I>,
) -> Option<Proven> {
    let (from, stream) = (connection.remote.ip().to_canonical(), &mut connection.stream);
    let refuse = async |reason: &str| {
        let note = format!("rank 0 refused a process at {from} that {reason}");
        let _ended = inbox.send(Incident::Note(note).into()).await;
    };
    let server_nonce = keys.server_nonce();
    stream.write_all(&hello_frame(&server_nonce)).await.ok()?;
    let client_nonce = match receive_hello(stream).await.ok()? {
        Ok(nonce) => nonce,
        Err(other) => {
            refuse(&format!("speaks wire version {other}, not {WIRE_VERSION}")).await;
            return None;
        }
    };
    let challenge = Challenge { key: keys.key, server_nonce, client_nonce };
    let (proof, registration, is_newcomer) = match Message::receive(stream).await.ok()? {
        Message::Register(proof, registration) => (proof, registration, false),
        Message::Apply(proof, registration) => (proof, registration, true),
        _ => return None,
    };
    if !challenge.verify(Prover::Client, &proof) {
        refuse(&format!("has a different token ({SAME_TOKEN})")).await;
        if !is_newcomer {
            inbox.send(Incident::Unproven(registration).into()).await.ok()?;
        }
        stream.write_all(&Message::Refused.frame()).await.ok()?;
        return None;
    }
    let accepted = Message::Accepted(challenge.prove(Prover::Server));
    Some(Proven { connection, registration, is_newcomer, accepted })
}
