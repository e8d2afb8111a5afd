//! Where a scenario's choices come from.

use std::ops::RangeInclusive;

use allfold_backend_sim::Rng;

/// Each byte of a fuzzer decides one choice. A seed decides those that are left.
pub struct Choices<'a> {
    bytes: std::slice::Iter<'a, u8>,
    rng: Rng,
}

impl<'a> Choices<'a> {
    pub fn new(bytes: &'a [u8], seed: u64) -> Self {
        Self { bytes: bytes.iter(), rng: Rng::new(seed) }
    }

    pub fn word(&mut self) -> u64 {
        self.rng.next_u64() ^ self.bytes.next().map_or(0, |&byte| u64::from(byte))
    }

    pub fn below(&mut self, bound: usize) -> usize {
        let drawn = self.rng.below(bound as u64) as usize;
        self.bytes.next().map_or(drawn, |&byte| usize::from(byte) * bound / 256)
    }

    pub fn within(&mut self, range: RangeInclusive<usize>) -> usize {
        range.start() + self.below(range.end() - range.start() + 1)
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == count - 1
    }

    pub fn pick<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.below(items.len())]
    }

    pub fn shuffled<T>(&mut self, items: impl IntoIterator<Item = T>) -> Vec<T> {
        let mut items = Vec::from_iter(items);
        for last in (1..items.len()).rev() {
            items.swap(last, self.below(last + 1));
        }
        items
    }
}
