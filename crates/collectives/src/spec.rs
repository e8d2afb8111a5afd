//! What a group is made from.

use std::time::Duration;

use allfold_transport_core::{Channels, Peer};

use crate::algorithms::Algorithm;
use crate::topology::Topology;

/// What a group is made from. All but `rank`, `name` and `timeout` is the same on every rank.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct GroupSpec {
    /// This rank's number in the group.
    pub rank: usize,
    /// How the group's ranks are placed and linked.
    pub topology: Topology,
    /// What errors call the group.
    pub name: String,
    /// How long a call may go without progress.
    pub timeout: Duration,
    /// The algorithm for every collective that it can do in this group.
    pub algorithm: Option<Algorithm>,
    /// Partial sums of f16 and bf16 travel as f32.
    pub wide: bool,
    /// Reductions follow one tree over the rank numbers. This implies `wide`.
    pub reproducible: bool,
    /// Names the group's channels.
    pub(crate) key: u64,
}

impl GroupSpec {
    /// The group of all the job's ranks.
    pub fn world(rank: usize, topology: Topology, name: String, timeout: Duration) -> Self {
        Self {
            rank,
            topology,
            name,
            timeout,
            algorithm: None,
            wide: false,
            reproducible: false,
            key: 1,
        }
    }

    pub(crate) fn peer(&self, rank: usize) -> Peer {
        Peer(rank as u32)
    }

    pub(crate) fn rank_of(&self, peer: Peer) -> usize {
        peer.index()
    }

    /// Opens the channel to `rank`, and gives it the form in which actions hold it.
    pub(crate) fn route(&self, channels: &mut Channels, rank: usize) -> u32 {
        let grain = self.topology.grain();
        channels.open(self.key, self.peer(rank), grain.burst, grain.fragment_bytes).to_bits()
    }
}
