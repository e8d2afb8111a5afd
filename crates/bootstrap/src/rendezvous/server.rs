//! Rank 0's server: the sockets and the clock around a [`MembershipTable`].

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use allfold_transport_core::Error;
use tokio::io::AsyncWriteExt;
use tokio::sync::{mpsc, oneshot};
use tokio::task::spawn_local;
use tokio::time::{self, Instant};

use super::acceptor::{Incident, Proven, accept};
use super::entries;
use super::membership::{Admission, MembershipTable};
use super::message::{Keys, Message, Registration};
use crate::net::socket::Listener;
use crate::options::LogLevel;

/// Frames to write to one rank.
type Outbox = mpsc::UnboundedReceiver<Arc<[u8]>>;
type Inbox = mpsc::Sender<Input>;

enum Input {
    /// Dropping the sender tells the process to try again.
    Arrive(Registration, oneshot::Sender<Result<Outbox, Error>>),
    Submit(u32, Vec<u8>, Duration),
    Leave(u32),
    Withdraw(u32),
    Note(String),
    /// A claim whose proof has failed.
    Unproven(Registration),
    Superseded,
}

impl From<Incident> for Input {
    fn from(incident: Incident) -> Self {
        match incident {
            Incident::Note(note) => Self::Note(note),
            Incident::Unproven(registration) => Self::Unproven(registration),
        }
    }
}

/// Serves one start-up, until every rank that was admitted has hung up.
pub(super) async fn serve(
    listener: Box<dyn Listener>,
    mut table: MembershipTable,
    keys: Keys,
    replaced: oneshot::Receiver<()>,
    log: LogLevel,
) {
    let started = Instant::now();
    let (inbox, mut inputs) = mpsc::channel(256);
    let messenger = inbox.clone();
    spawn_local(async move {
        replaced.await.ok()?;
        messenger.send(Input::Superseded).await.ok()
    });
    let mut acceptor = Some(spawn_local(accept(listener, keys, inbox, serve_connection)));
    let mut outboxes = Vec::<mpsc::UnboundedSender<_>>::new();
    let (mut connected, mut notes_logged) = (0, 0);

    while acceptor.is_some() || connected > 0 {
        let wait = table.next_deadline().map(|at| at.saturating_sub(started.elapsed()));
        let input = time::timeout(wait.unwrap_or(Duration::MAX), inputs.recv()).await;
        let now = started.elapsed();
        match input {
            Ok(Some(Input::Arrive(registration, answer))) => match table.admit(now, registration) {
                Admission::Admitted => {
                    let (sender, outbox) = mpsc::unbounded_channel();
                    outboxes.push(sender);
                    connected += usize::from(answer.send(Ok(outbox)).is_ok());
                }
                Admission::Refused(error) => drop(answer.send(Err(error))),
                Admission::TryAgain => {}
            },
            Ok(Some(Input::Superseded)) => table.supersede_in_store(),
            Ok(Some(Input::Submit(rank, entry, timeout))) => {
                table.submit(now, rank, entry, timeout);
            }
            Ok(Some(Input::Leave(rank))) => {
                table.leave(now, rank);
                connected -= 1;
            }
            Ok(Some(Input::Withdraw(rank))) => {
                table.withdraw(now, rank);
                outboxes.retain(|outbox| !outbox.is_closed());
                connected -= 1;
            }
            Ok(Some(Input::Note(note))) => table.note(note),
            Ok(Some(Input::Unproven(registration))) => table.refuse(now, &registration),
            Ok(None) => return,
            Err(_elapsed) => {}
        }
        // Each may be why a rank never comes, which the error says only after the timeout.
        table.notes[notes_logged..].iter().for_each(|note| log.warn(note));
        notes_logged = table.notes.len();

        let Some(outcome) = table.outcome(now) else { continue };
        // The port closes before any rank hears, so that none brings its next start-up here.
        if let Some(acceptor) = acceptor.take() {
            acceptor.abort();
            let _cancelled = acceptor.await;
        }
        let frame = |chunk| Message::Entries(chunk).frame();
        let frames: Arc<[u8]> = match outcome {
            Ok(entries) => entries::pack(&entries).into_iter().flat_map(frame).collect(),
            Err(error) => Message::Failed((&error).into()).frame().into(),
        };
        for outbox in &outboxes {
            let _gone = outbox.send(frames.clone());
        }
    }
}

/// Serves one connection. There is nobody to tell when that fails, hence the `Option`.
async fn serve_connection(proven: Proven, inbox: Inbox) -> Option<()> {
    let Proven { mut connection, registration, is_newcomer, accepted } = proven;
    if is_newcomer {
        // It tries again until the job has started, and grows.
        let note = format!("a newcomer ({}) waits for the job to start", registration.process);
        return inbox.send(Input::Note(note)).await.ok();
    }
    let rank = registration.rank;
    let (answer, admitted) = oneshot::channel();
    inbox.send(Input::Arrive(registration, answer)).await.ok()?;
    let mut outbox = match admitted.await.ok()? {
        Ok(outbox) => outbox,
        Err(error) => {
            let refusal = Message::Failed((&error).into()).frame();
            return connection.stream.write_all(&refusal).await.ok();
        }
    };

    connection.send_on_drop = Some(Message::Cancel.frame());
    let (mut reader, mut writer) = tokio::io::split(&mut connection.stream);
    let write = async {
        let mut written = writer.write_all(&accepted.frame()).await;
        while written.is_ok()
            && let Some(frames) = outbox.recv().await
        {
            connection.send_on_drop = None;
            written = writer.write_all(&frames).await;
        }
        // A write fails because the rank has gone. Reading tells in which way.
        pending().await
    };
    let read = async {
        loop {
            let input = match Message::receive(&mut reader).await {
                Ok(Message::Entry(entry, ms)) => {
                    Input::Submit(rank, entry, Duration::from_millis(ms))
                }
                Ok(Message::Cancel) => return Some(Input::Withdraw(rank)),
                _ => return Some(Input::Leave(rank)),
            };
            inbox.send(input).await.ok()?;
        }
    };
    let departure = tokio::select! {
        biased;
        never = write => never,
        departure = read => departure?,
    };
    inbox.send(departure).await.ok()
}
