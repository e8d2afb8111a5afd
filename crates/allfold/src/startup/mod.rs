//! Start-up: from settings to a connected transport.
//!
//! [`job`] says which job this process is in, a [`store`] lets that job's ranks exchange bytes,
//! and [`wiring`] uses any store to choose and connect the back ends.

mod card;
mod codec;
mod host;
mod job;
mod layout;
mod network;
mod solo;
mod store;
#[cfg(test)]
mod tests;
mod wiring;
mod wording;

use std::sync::Arc;
use std::time::Instant;

use allfold_transport_core::{Error, ErrorKind, Result, Transport};
use tokio::task::JoinSet;

pub(crate) use self::card::Member;
pub(crate) use self::job::Job;
use self::store::{MemoryStore, TcpStore};
use self::wiring::{Machine, wire};
pub(crate) use self::wording::require_same;
use crate::options::{Settings, invalid};

/// Every pair of local ranks holds descriptors, so far fewer than this fit in most processes.
const MAX_THREADS: usize = 1024;

/// One rank of a job that has started.
pub(crate) struct Joined {
    pub(crate) rank: usize,
    pub(crate) transport: Box<dyn Transport>,
    /// "shm", "tcp" or "shm+tcp": the same on all ranks.
    pub(crate) backend: &'static str,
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
    let Job::Served { rank, size, address } = settings.job.clone()? else {
        return Ok(threads(1, settings)?.remove(0));
    };
    let joined = on_own_thread(async {
        let mut store = TcpStore::open(rank, size, &address, settings, deadline).await?;
        let joined = wire(&mut store, rank as usize, Machine::probe(), settings, deadline).await;
        store.close().await;
        joined
    });
    let name = &settings.name;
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
        for (rank, (mut store, machine)) in
            MemoryStore::for_ranks(machines.len()).zip(machines).enumerate()
        {
            let settings = settings.clone();
            tasks.spawn(async move { wire(&mut store, rank, machine, &settings, deadline).await });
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

/// Runs `work` in a runtime that ends with it, on a new thread: the caller may be in a runtime.
fn on_own_thread<T: Send>(work: impl Future<Output = Result<T>> + Send) -> Result<T> {
    let refused = |error| Error::new(ErrorKind::Unavailable, format!("cannot start: {error}"));
    let run = || {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        // Ranks that are threads all block at once while they connect shared memory.
        builder.enable_all().max_blocking_threads(MAX_THREADS);
        builder.build().map_err(refused)?.block_on(work)
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().name("allfold-startup".into());
        let ended = thread.spawn_scoped(scope, run).map_err(refused)?.join();
        ended.unwrap_or_else(|_| Err(failure("the start-up thread panicked")))
    })
}

fn failure(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Startup, message)
}
