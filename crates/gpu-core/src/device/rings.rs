//! The device memory that a rank keeps for one group. kernels/links.cuh has the same layout.
//!
//! ```text
//! header | each worker's counters | each slot's header and flagged data | each slot's plain data | scratch
//! ```
//!
//! Plain data lies apart, because it could pass for a flag.

use allfold_reduce::MAX_OPERANDS;
use allfold_transport_core::GUARANTEED_FRAMES;

const HEADER_BYTES: u64 = 512;
const COUNTERS_BYTES: u64 = 512;
/// A thread block moves flagged data in one round, 8 bytes for each thread. With more threads, they
/// would queue for their multiprocessor.
const MOST_FLAGGED_BYTES: u64 = 8 * 256;
/// The least holds the widest element of a block for each rank.
const PLAIN_BYTES: [u64; 2] = [512, 128 << 10];
/// With shorter slots, it is better to have fewer workers.
const WORTHWHILE_BYTES: u64 = 4 << 10;

/// The sizes of a group's rings. Each worker has a ring from each peer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Rings {
    /// The size of the group.
    pub ranks: usize,
    /// The most workers that a call has.
    pub workers: u32,
    /// How much flagged data a slot holds. With the flags it takes twice as much.
    pub flagged_bytes: u64,
    /// How much plain data a slot holds, and so do a worker's scratch and staging memory.
    pub plain_bytes: u64,
}

impl Rings {
    /// The largest group.
    pub const MOST_RANKS: usize = MAX_OPERANDS;
    /// The most `workers`.
    pub const MOST_WORKERS: u32 = 128;
    /// The slots of a ring: the credits that the checker grants a schedule.
    pub const SLOTS: u32 = GUARANTEED_FRAMES as u32;
    /// A slot's header: two flagged words of its stamp, and then an offer's three words.
    pub const SLOT_HEADER_BYTES: u64 = 128;
    /// A sender wipes a slot's flagged data once in so many messages, long before flags come round.
    pub const WIPE_PERIOD: u32 = 1 << 16;

    /// Rings for up to `workers` that fit in `bytes`, or else the smallest.
    pub fn new(ranks: usize, workers: u32, bytes: usize) -> Self {
        let least = Self { ranks, workers, flagged_bytes: 0, plain_bytes: WORTHWHILE_BYTES };
        let fits = |rings: &Self| rings.bytes() <= bytes;
        let with_plain = |workers, plain_bytes: u64| {
            let flagged_bytes = (plain_bytes / 512 * 64).clamp(64, MOST_FLAGGED_BYTES);
            Self { workers, flagged_bytes, plain_bytes, ..least }
        };
        let workers = (1..=workers).rev().find(|&it| fits(&with_plain(it, WORTHWHILE_BYTES)));
        // Each power of two, and half as much again.
        let powers = (PLAIN_BYTES[0].ilog2()..PLAIN_BYTES[1].ilog2()).rev();
        let sizes = powers.flat_map(|bits| [2 << bits, 3 << (bits - 1)]);
        let mut choices = sizes.map(|bytes| with_plain(workers.unwrap_or(1), bytes));
        choices.find(fits).unwrap_or(with_plain(1, PLAIN_BYTES[0]))
    }

    /// The longest block that can travel flagged.
    pub fn most_flagged_bytes(&self) -> usize {
        self.flagged_bytes as usize * self.workers as usize
    }

    /// The flag of the message with this number on its link. It is never 0.
    pub fn flag(number: u32) -> u32 {
        number | 1 << 31
    }

    /// Where a worker's counters start.
    pub fn counters(&self, worker: u32) -> u64 {
        HEADER_BYTES + u64::from(worker) * COUNTERS_BYTES
    }

    /// The slot of rank `to` for message `number` from rank `from`.
    pub fn slot(&self, worker: u32, [from, to]: [usize; 2], number: u32) -> u64 {
        let ring = worker as usize * (self.ranks - 1) + from - usize::from(from > to);
        ring as u64 * u64::from(Self::SLOTS) + u64::from(number % Self::SLOTS)
    }

    /// Where the header of a slot starts. Its flagged data follows.
    pub fn header(&self, slot: u64) -> u64 {
        self.counters(self.workers) + slot * (Self::SLOT_HEADER_BYTES + 2 * self.flagged_bytes)
    }

    /// Where the plain data of a slot starts.
    pub fn plain(&self, slot: u64) -> u64 {
        self.header(self.slots()) + slot * self.plain_bytes
    }

    /// Where a worker's scratch memory starts. Its staging memory follows.
    pub fn scratch(&self, worker: u32) -> u64 {
        self.plain(self.slots() + 2 * u64::from(worker))
    }

    /// How much must hold zeros at first.
    pub fn zeroed_bytes(&self) -> usize {
        self.plain(0) as usize
    }

    /// How much there is in all.
    pub fn bytes(&self) -> usize {
        self.scratch(self.workers) as usize
    }

    fn slots(&self) -> u64 {
        u64::from(self.workers * Self::SLOTS) * (self.ranks as u64 - 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rings_fit_their_budget_unless_they_are_the_smallest() {
        for ranks in 1..=Rings::MOST_RANKS {
            for bits in 12..=32 {
                let rings = Rings::new(ranks, 32, 1 << bits);
                let is_smallest = (rings.workers, rings.plain_bytes) == (1, PLAIN_BYTES[0]);
                assert!(rings.bytes() <= 1 << bits || is_smallest, "{rings:?}");
                assert!(!is_smallest || rings.bytes() <= ranks * (4 << 10), "{rings:?}");
                assert!(rings.zeroed_bytes().is_multiple_of(128));
            }
        }
        let usual = Rings::new(8, 32, 64 << 20);
        assert_eq!((usual.workers, usual.flagged_bytes, usual.plain_bytes), (32, 2048, 64 << 10));
    }
}
