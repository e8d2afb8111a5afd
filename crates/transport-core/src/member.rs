//! What names a rank and its job.

use std::fmt;

/// A rank's number in the whole job.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Peer(pub u32);

impl Peer {
    /// The number as an index.
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// In a job of up to this many ranks, all are each other's witnesses.
const MOST_MUTUAL_WITNESSES: usize = 16;

/// The ranks that have a link to `peer` from start-up, and so get proof of its end. It has theirs.
pub fn witnesses(peer: Peer, job_size: usize) -> impl Iterator<Item = Peer> {
    let step = if job_size <= MOST_MUTUAL_WITNESSES { 1 } else { job_size - 2 };
    let distances = (1..job_size).step_by(step);
    distances.map(move |distance| Peer(((peer.index() + distance) % job_size) as u32))
}

/// The secret that a job's ranks share. A connection must prove that it knows it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct JobKey(pub [u8; 32]);

impl fmt::Debug for JobKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JobKey(..)")
    }
}
