//! Where this rank's kernels find the buffers that a group has registered.

use std::ops::Range;
use std::sync::OnceLock;

use allfold_collectives::GroupSpec;
use allfold_gpu_core::{Address, Memory};
use allfold_transport_core::Peer;
use rustc_hash::FxHashMap;

/// One buffer of each rank of a group, as far as this rank's kernels can reach them.
pub(super) struct Entry {
    /// The entry's number, which is the same on every rank.
    pub number: u64,
    pub allocation: u64,
    pub own: Range<Address>,
    /// For each rank of the group that shares peer memory with this one, where its buffer starts for
    /// itself, and the mapping of it if it is another process's.
    pub peers: FxHashMap<Peer, (Address, Option<Box<dyn Memory>>)>,
    /// Where each of those finds this rank's buffer, once all have mapped it.
    pub mapped_at: OnceLock<FxHashMap<Peer, Address>>,
}

impl Entry {
    /// Whether it has a buffer of each rank of `group`.
    pub fn covers(&self, group: &GroupSpec) -> bool {
        self.mapped_at.get().is_some()
            && (0..group.topology.ranks).all(|rank| self.peers.contains_key(&group.peer(rank)))
    }

    /// What `peer` adds to this rank's addresses, cyclically.
    pub fn shift_for(&self, peer: Peer) -> u64 {
        self.mapped_at.get().map_or(0, |all| all[&peer].wrapping_sub(self.own.start))
    }

    pub fn holds(&self, allocation: u64, bytes: &Range<Address>) -> bool {
        // An allocation's number is never used again, so a buffer that was freed matches nothing.
        allocation == self.allocation && self.own.start <= bytes.start && bytes.end <= self.own.end
    }

    /// Where this rank finds what `peer` calls `address`.
    pub fn locate(&self, peer: Peer, address: Address) -> Option<Address> {
        let (start, mapping) = self.peers.get(&peer)?;
        Some(mapping.as_ref()?.address() + address.checked_sub(*start)?)
    }
}
