//! Start-up: from settings to a connected transport.
//!
//! [`job`] says which job this process is in, from the options and the [`launcher`]. Its ranks
//! exchange bytes at a [`meeting`] that rank 0 serves, and [`wiring`] uses that to choose and
//! connect the back ends. [`rendezvous`] leads each rank there: by an address, or by a [`notice`]
//! that rank 0 leaves in a [`store`] or with the launcher.

mod adoption;
mod card;
mod codec;
mod host;
mod job;
mod launcher;
mod layout;
mod meeting;
mod network;
mod notice;
pub mod plugin;
mod rdma;
mod rendezvous;
mod solo;
mod store;
#[cfg(test)]
mod tests;
mod wiring;
mod wording;

use std::sync::Arc;
use std::time::Instant;

use allfold_transport_core::process::without_signals;
use allfold_transport_core::{Error, ErrorKind, JobKey, Result, Transport};
use tokio::task::JoinSet;
use tracing::subscriber::NoSubscriber;
use tracing::{Dispatch, Span};

pub(crate) use self::adoption::adopt;
pub(crate) use self::card::Member;
use self::job::Job;
pub use self::launcher::Launch;
use self::meeting::MemoryMeeting;
pub(crate) use self::rdma::describe;
pub use self::store::FileStore;
use self::wiring::{Machine, wire};
pub(crate) use self::wording::require_same;
use crate::options::{Settings, invalid};

/// What the fuzzer needs of start-up's insides.
#[cfg(fuzzing)]
pub mod fuzzing {
    pub use super::launcher::fuzzing::*;
    pub use super::meeting::fuzzing::*;
    pub use super::store::fuzzing::*;
}

/// Every pair of local ranks holds descriptors, so far fewer than this fit in most processes.
const MAX_THREADS: usize = 1024;

/// One rank of a job that has started.
pub(crate) struct Joined {
    pub(crate) rank: usize,
    pub(crate) transport: Box<dyn Transport>,
    /// Such as "shm", "verbs" or "shm+tcp": the same on all ranks.
    pub(crate) backend: &'static str,
    pub(crate) key: JobKey,
    pub(crate) members: Arc<[Member]>,
    /// Ranks that reach each other by shared memory share a node, numbered by first appearance.
    pub(crate) node_of: Vec<u32>,
    /// Whether this host's ranks outnumber the cores that they can use.
    pub(crate) crowded: bool,
    /// Whether any host is crowded: the same on all ranks.
    pub(crate) any_crowded: bool,
    /// This host's last-level cache: the same on all of its ranks.
    pub(crate) cache_bytes: usize,
}

/// Joins the job that `settings` name, and blocks until all of its ranks have.
pub(crate) fn join(settings: &Settings) -> Result<Joined> {
    let deadline = Instant::now() + settings.timeout;
    let Job::Served(job) = Job::find(&settings.given, &settings.environment)? else {
        return Ok(threads(1, settings)?.remove(0));
    };
    let (name, rank, size) = (&settings.name, job.rank, job.size);
    let _span =
        tracing::info_span!(target: "allfold", "start_up", group = name, rank, size).entered();
    let joined = on_own_thread(rendezvous::join(&job, settings, deadline));
    joined.map_err(|e| e.within(format_args!("rank {rank}: start-up of group {name:?} failed")))
}

/// Starts a job of `ranks` ranks within this process, and returns them in order.
pub(crate) fn threads(ranks: usize, settings: &Settings) -> Result<Vec<Joined>> {
    if !(1..=MAX_THREADS).contains(&ranks) {
        return Err(invalid(format!("one process can hold 1 to {MAX_THREADS} ranks, not {ranks}")));
    }
    threads_on(vec![Machine::probe(); ranks], settings)
}

/// Starts a rank for each of `machines`, which tests make differ.
fn threads_on(machines: Vec<Machine>, settings: &Settings) -> Result<Vec<Joined>> {
    let deadline = Instant::now() + settings.timeout;
    let joined = on_own_thread(async {
        let mut tasks = JoinSet::new();
        for (rank, (mut meeting, machine)) in
            MemoryMeeting::for_ranks(machines.len()).zip(machines).enumerate()
        {
            let settings = settings.clone();
            tasks
                .spawn(async move { wire(&mut meeting, rank, machine, &settings, deadline).await });
        }
        let mut ranks = Vec::new();
        while let Some(outcome) = tasks.join_next().await {
            ranks.push(outcome.map_err(|error| failure(error.to_string()))??);
        }
        ranks.sort_by_key(|joined| joined.rank);
        Ok(ranks)
    });
    joined.map_err(|e| e.within(format_args!("start-up of group {:?} failed", settings.name)))
}

/// Runs `work` on a new thread, at once.
pub(crate) fn in_background<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> impl Future<Output = Result<T>> + Send {
    let (sender, outcome) = tokio::sync::oneshot::channel();
    let work = traced(work);
    let started = without_signals(|| thread().spawn(move || drop(sender.send(work()))));
    async move {
        started.map_err(refused)?;
        outcome.await.unwrap_or_else(|_| Err(panicked()))
    }
}

/// Runs `work` in a runtime that ends with it, on a new thread: the caller may be in a runtime.
fn on_own_thread<T: Send>(work: impl Future<Output = Result<T>> + Send) -> Result<T> {
    let run = traced(|| {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        // Ranks that are threads all block at once while they connect shared memory.
        builder.enable_all().max_blocking_threads(MAX_THREADS);
        builder.build().map_err(refused)?.block_on(work)
    });
    std::thread::scope(|scope| {
        let ended = without_signals(|| thread().spawn_scoped(scope, run)).map_err(refused)?.join();
        ended.unwrap_or_else(|_| Err(panicked()))
    })
}

/// Lets `work` take this thread's subscriber and span to another.
fn traced<T>(work: impl FnOnce() -> T) -> impl FnOnce() -> T {
    let (subscriber, span) = (tracing::dispatcher::get_default(Dispatch::clone), Span::current());
    move || {
        let is_set = !subscriber.is::<NoSubscriber>();
        let _subscribed = is_set.then(|| tracing::dispatcher::set_default(&subscriber));
        span.in_scope(work)
    }
}

fn thread() -> std::thread::Builder {
    std::thread::Builder::new().name("allfold-startup".into())
}

fn refused(error: std::io::Error) -> Error {
    Error::new(ErrorKind::Unavailable, format!("cannot start: {error}"))
}

fn panicked() -> Error {
    failure("the start-up thread panicked")
}

fn failure(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Startup, message)
}
