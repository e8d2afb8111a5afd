//! Where rank 0 of a group that grows takes newcomers.
//!
//! Each newcomer's connection stays open until the growth has ended, so that either end learns at
//! once when the other dies. Heartbeats let a newcomer give up on a rank 0 that is frozen or cut off.

use std::collections::BTreeMap;
use std::future::ready;
use std::time::Duration;

use allfold_transport_core::{Error, JobKey, Result};
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc;
use tokio::task::{JoinHandle, JoinSet, spawn_local};
use tokio::time::{Instant, sleep_until, timeout};

use super::acceptor::{Incident, Proven, accept};
use super::client::ANSWER_TIMEOUT;
use super::connector::Connector;
use super::membership::{MAX_NOTES, other_job, outdated};
use super::message::{Keys, Message, Registration};
use super::published::PublishedAddress;
use crate::launcher::identity::is_one_job;
use crate::net::socket::{Connection, Listener};
use crate::options::LogLevel;
use crate::support::error::failure;

const HEARTBEAT: Duration = Duration::from_secs(1);

enum Input {
    Arrive(Box<Proven>),
    Incident(Incident),
}

impl From<Incident> for Input {
    fn from(incident: Incident) -> Self {
        Self::Incident(incident)
    }
}

struct Newcomer {
    registration: Registration,
    is_local: bool,
    outbox: mpsc::UnboundedSender<Vec<u8>>,
}

pub(crate) struct Reception<'a> {
    connector: &'a Connector<'a>,
    keys: Keys,
    log: LogLevel,
    acceptor: JoinHandle<()>,
    inputs: mpsc::Receiver<Input>,
    /// By their numbers, which are in the order of arrival.
    newcomers: BTreeMap<u64, Newcomer>,
    /// Each ends with a newcomer's number, and its error if it has left with one.
    connections: JoinSet<(u64, Option<Error>)>,
    notes: Vec<String>,
}

impl<'a> Reception<'a> {
    /// Newcomers must prove the token and the identity of `connector`, and the `secret`.
    pub(crate) fn open(
        connector: &'a Connector<'a>,
        listener: Box<dyn Listener>,
        secret: &[u8],
        log: LogLevel,
    ) -> Self {
        async fn pass_on(proven: Proven, inbox: mpsc::Sender<Input>) {
            let _closed = inbox.send(Input::Arrive(Box::new(proven))).await;
        }
        let (keys, (inbox, inputs)) = (connector.keys(secret), mpsc::channel(256));
        let acceptor = spawn_local(accept(listener, keys, inbox, pass_on));
        let (newcomers, connections, notes) = Default::default();
        Self { connector, keys, log, acceptor, inputs, newcomers, connections, notes }
    }

    /// What the newcomers have proved that they know.
    pub(crate) fn key(&self) -> JobKey {
        self.keys.key
    }

    /// Waits until `count` newcomers are there together, and gives the rank that each has from its
    /// launcher. Later ones find the port closed.
    pub(crate) async fn gather(
        &mut self,
        count: usize,
        deadline: Instant,
    ) -> Result<Vec<Option<u32>>> {
        for number in 0.. {
            tokio::select! {
                biased;
                Some(Ok((left, _))) = self.connections.join_next() => drop(self.newcomers.remove(&left)),
                () = ready(()), if self.newcomers.len() == count => break,
                () = sleep_until(deadline) => return Err(self.too_few(count)),
                Some(input) = self.inputs.recv() => match input {
                    Input::Arrive(proven) => self.admit(number, *proven).await,
                    Input::Incident(Incident::Note(note)) => self.note(note),
                    Input::Incident(Incident::Unproven(_)) => {}
                },
            }
        }
        self.acceptor.abort();
        self.inputs.close();
        while self.inputs.try_recv().is_ok() {}
        let launch_rank = |it: &Registration| (it.rank < it.size).then_some(it.rank);
        Ok(self.newcomers.values().map(|it| launch_rank(&it.registration)).collect())
    }

    async fn admit(&mut self, number: u64, proven: Proven) {
        let Proven { mut connection, registration, is_newcomer, accepted } = proven;
        if let Some(refusal) = refusal(self.connector.registration(), &registration, is_newcomer) {
            self.note(format!("rank 0 told a process ({}): {refusal}", registration.process));
            // So little has been sent that the socket has room.
            let _gone =
                connection.stream.write_all(&Message::Failed((&refusal).into()).frame()).await;
            return;
        }
        let is_local = connection.remote.ip().to_canonical().is_loopback();
        let (outbox, frames) = mpsc::unbounded_channel();
        let _is_open = outbox.send(accepted.frame());
        self.connections.spawn_local(async move { (number, serve(connection, frames).await) });
        self.newcomers.insert(number, Newcomer { registration, is_local, outbox });
    }

    fn note(&mut self, note: String) {
        if self.notes.len() < MAX_NOTES && !self.notes.contains(&note) {
            self.log.warn(&note);
            self.notes.push(note);
        }
    }

    fn too_few(&self, count: usize) -> Error {
        let notes: String = self.notes.iter().map(|note| format!(" Also, {note}")).collect();
        failure(format!(
            "{} of {count} newcomers came before the timeout. Start each with ALLFOLD_NEWCOMER=1 \
             or Options::newcomer, and with the job's address or store, token, name and id.{notes}",
            self.newcomers.len()
        ))
    }

    /// Starts the rendezvous of the new job, which has `size` ranks. Its rank 0 may be a newcomer,
    /// so all ranks are only its clients.
    pub(crate) fn serve_start_up(
        &self,
        size: usize,
        are_members_local: bool,
    ) -> Result<PublishedAddress> {
        let is_local = are_members_local && self.newcomers.values().all(|it| it.is_local);
        let (listener, published) = self.connector.listen(is_local, None)?;
        self.connector.serve_for(listener, &published, size as u32);
        Ok(published)
    }

    /// Sends each newcomer its own bytes, in the order of [`gather`](Self::gather).
    pub(crate) fn invite(&self, invitations: impl Iterator<Item = Vec<u8>>) {
        for (newcomer, bytes) in self.newcomers.values().zip(invitations) {
            let frames = [Message::Invite(bytes.len() as u32).frame(), bytes].concat();
            let _gone = newcomer.outbox.send(frames);
        }
    }

    /// Waits until a newcomer leaves.
    pub(crate) async fn loss(&mut self) -> Error {
        let Some(Ok((number, error))) = self.connections.join_next().await else {
            return failure("a start-up task panicked");
        };
        let process = &self.newcomers[&number].registration.process;
        match error {
            Some(error) => error.within(format_args!("a newcomer ({process}) could not join")),
            None => failure(format!("a newcomer ({process}) left during start-up")),
        }
    }

    /// Tells the newcomers that the members go on in the new job.
    pub(crate) async fn confirm(mut self) {
        for newcomer in std::mem::take(&mut self.newcomers).into_values() {
            let _gone = newcomer.outbox.send(Message::Confirm.frame());
        }
        let _late = timeout(ANSWER_TIMEOUT, self.connections.join_all()).await;
    }
}

/// Why a process that has proved the token may not join.
fn refusal(ours: &Registration, theirs: &Registration, is_newcomer: bool) -> Option<Error> {
    if !is_one_job(&theirs.job, &ours.job) {
        return Some(other_job(&theirs.job, &ours.job));
    }
    let refusal = if theirs.attempt < ours.attempt {
        outdated(theirs.attempt, ours.attempt)
    } else if theirs.attempt > ours.attempt {
        failure(format!(
            "this process belongs to attempt {}, but attempt {} of the job still runs here. End \
             that one, or give a newcomer the job's ALLFOLD_ATTEMPT or Options::attempt.",
            theirs.attempt, ours.attempt
        ))
    } else if is_newcomer {
        return None;
    } else {
        failure(
            "the job has started already, and now waits for newcomers. To join it, set \
             ALLFOLD_NEWCOMER=1 or call Options::newcomer.",
        )
    };
    Some(refusal.blaming([theirs.rank as usize]))
}

/// Writes `frames` until they end, or until the newcomer leaves, which it may do with an error.
async fn serve(
    mut connection: Connection,
    mut frames: mpsc::UnboundedReceiver<Vec<u8>>,
) -> Option<Error> {
    let (mut reader, mut writer) = tokio::io::split(&mut connection.stream);
    let write = async {
        let heartbeat = |_| Some(Message::Heartbeat.frame());
        while let Some(frame) = timeout(HEARTBEAT, frames.recv()).await.unwrap_or_else(heartbeat)
            && writer.write_all(&frame).await.is_ok()
        {}
    };
    tokio::select! {
        biased;
        message = Message::receive(&mut reader) => match message {
            Ok(Message::Failed(error)) => Some(error.into()),
            _ => None,
        },
        () = write => None,
    }
}
