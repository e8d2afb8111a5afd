//! The results of a simulation.

use std::time::Duration;

use allfold_backend_sim::TraceEvent;
use allfold_transport_core::Error;

/// What a simulation did.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report<T> {
    /// What each rank's code returned, in rank order, without the ranks in `stopped`. A rank that
    /// has restarted is listed by its first rank, with the result of its last run.
    pub results: Vec<T>,
    /// The ranks whose code never returned, because a fault stopped it for good, or because nobody
    /// admitted them after a restart.
    pub stopped: Vec<usize>,
    /// When each fault began, if it did, in the order in which they were added.
    pub fault_times: Vec<Option<Duration>>,
    /// The virtual time at which the last rank returned or stopped.
    pub elapsed: Duration,
    /// A hash of every event on the fabric. Two runs with the same one went the same way.
    pub trace_digest: u64,
    /// Those events, if `Simulation::record_trace` asked for them.
    #[doc(hidden)]
    pub trace: Vec<TraceEvent>,
    /// The mismatch that would have failed the run, after `Simulation::keep_mismatch`.
    #[doc(hidden)]
    pub mismatch: Option<Error>,
    /// The payload bytes that each rank sent.
    pub bytes_sent: Vec<u64>,
}

impl<T> Report<T> {
    /// What the code of `rank` returned, if it did.
    pub fn result(&self, rank: usize) -> Option<&T> {
        self.results.get(rank - self.stopped.binary_search(&rank).err()?)
    }

    /// Each rank whose code returned, with its result.
    pub fn by_rank(&self) -> impl Iterator<Item = (usize, &T)> {
        (0..).filter(|rank| self.stopped.binary_search(rank).is_err()).zip(&self.results)
    }
}
