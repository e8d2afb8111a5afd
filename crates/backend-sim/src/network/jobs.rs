//! The jobs that grow out of the first, and the processes that start again after a crash.
//!
//! The network has a rank for each process in each job, and one with no links for a process that has
//! restarted. Faults, wires and the trace know all of those by their process's *first rank*.

use std::iter::once;
use std::time::Duration;

use allfold_transport_core::Peer;

use super::{Network, Rank, Status};

/// What a rank of the network stands for.
#[derive(Default, Clone, Copy)]
pub struct Identity {
    pub first: Peer,
    /// The network's number for rank 0 of its job.
    pub job_start: u32,
    /// Without the switch, which follows the job's last rank.
    pub job_size: u32,
}

impl Network {
    #[inline]
    pub fn first(&self, rank: Peer) -> Peer {
        self.ranks[rank.index()].identity.first
    }

    /// Its number in its own job.
    pub(super) fn in_job(&self, rank: Peer) -> Peer {
        Peer(rank.0 - self.ranks[rank.index()].identity.job_start)
    }

    /// Every rank that has this `first` rank.
    pub(super) fn all_of(&self, first: Peer) -> Vec<Peer> {
        once(first).chain(self.ranks[first.index()].later.iter().copied()).collect()
    }

    /// Adds a job with a rank for each of `processes`, of which all after `size` are its switch.
    /// Returns the number of its rank 0.
    pub fn add_job(&mut self, processes: impl Iterator<Item = Peer>, size: usize) -> Peer {
        let job_start = self.ranks.len() as u32;
        for process in processes {
            let (first, is_killed) = (self.first(process), self.ranks[process.index()].is_killed);
            let rank = self.add_rank(Identity { first, job_start, job_size: size as u32 });
            let state = &mut self.ranks[rank.index()];
            state.is_killed = is_killed;
            state.status = if is_killed { Status::Ended } else { Status::Unstarted };
        }
        Peer(job_start)
    }

    pub(super) fn restart(&mut self, first: Peer) {
        let process = self.add_rank(Identity { first, ..Identity::default() });
        self.restarts.push((process.index(), Duration::from_nanos(self.clock.now_ns())));
    }

    fn add_rank(&mut self, identity: Identity) -> Peer {
        let rank = Peer(self.ranks.len() as u32);
        self.ranks.push(Rank { identity, ..Rank::default() });
        self.ranks[identity.first.index()].later.push(rank);
        rank
    }
}
