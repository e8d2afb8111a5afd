//! A job in a world: the first one, or one that has grown out of it.

use std::sync::Arc;
use std::time::Duration;

use allfold_transport_core::Peer;

use crate::World;
use crate::network::TaskState;

/// Which processes a job's ranks are. The default is the world's first job.
///
/// A process has its first rank as its number, or a higher one once it has restarted. Whatever takes a
/// rank in order to run or to stop its tasks also takes such a number.
#[derive(Clone, Default)]
pub struct Job(Option<Arc<Grown>>);

struct Grown {
    /// The network's number for rank 0.
    start: u32,
    /// By rank, and then the switch.
    processes: Box<[usize]>,
    first_ranks: Box<[usize]>,
    size: usize,
}

impl Job {
    /// How many ranks it has.
    pub fn size(&self, world: &World) -> usize {
        self.0.as_ref().map_or(world.ranks(), |job| job.size)
    }

    /// The process of `rank`. The number after the last rank names the switch.
    pub fn process(&self, rank: usize) -> usize {
        self.0.as_ref().map_or(rank, |job| job.processes[rank])
    }

    /// The rank that this process had in the first job, which gives its node and names it in faults.
    pub fn first_rank(&self, rank: usize) -> usize {
        self.0.as_ref().map_or(rank, |job| job.first_ranks[rank])
    }

    /// The ranks whose first ranks are among the `count` that begin at `first`.
    pub(crate) fn ranks_from(
        &self,
        first: usize,
        count: usize,
        world: &World,
    ) -> impl Iterator<Item = usize> {
        let (firsts, size) = (first..first + count, self.size(world));
        let candidates = if self.0.is_some() { 0..size } else { first..firsts.end.min(size) };
        candidates.filter(move |&rank| firsts.contains(&self.first_rank(rank)))
    }

    /// The network's number for `peer`.
    #[inline]
    pub(crate) fn on_network(&self, peer: Peer) -> Peer {
        let Some(job) = &self.0 else { return peer };
        assert!(peer.index() < job.processes.len(), "a job of {} has no rank {}", job.size, peer.0);
        Peer(job.start + peer.0)
    }
}

impl World {
    /// A new job of these processes, with links of its own.
    pub fn add_job(&self, mut processes: Vec<usize>) -> Job {
        let size = processes.len();
        processes.extend(self.ranks()..self.peers());
        let first_ranks = processes.iter().map(|&process| self.first_rank(process)).collect();
        let peers = processes.iter().map(|&process| Peer(process as u32));
        let Peer(start) = self.with(|network| network.add_job(peers, size));
        Job(Some(Arc::new(Grown { start, processes: processes.into(), first_ranks, size })))
    }

    /// The rank that `process` had in the first job.
    pub fn first_rank(&self, process: usize) -> usize {
        self.with(|network| network.first(Peer(process as u32)).index())
    }

    /// The processes that have started again after a crash since the last call, and when each did.
    pub fn take_restarts(&self) -> Vec<(usize, Duration)> {
        self.with(|network| std::mem::take(&mut network.restarts))
    }

    /// Whether `process` would answer a new connection from `caller` now.
    pub fn answers(&self, process: usize, caller: usize) -> bool {
        let (process, caller) = (Peer(process as u32), Peer(caller as u32));
        self.with(|network| {
            matches!(network.task_state(process, true), TaskState::Runnable)
                && network.can_connect(process, caller)
        })
    }
}
