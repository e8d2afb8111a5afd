//! Fetches sources ahead of a loop that does much arithmetic for each line.
//!
//! A source often lies in another core's cache. A plain sum has many such loads under way at once.
//! One that converts or divides fills the CPU's window of instructions first, and then waits for each.

use crate::vector::{CACHE_LINE_BYTES, prefetch};

/// Over all sources. More lines at once only wait for each other.
const IN_FLIGHT_BYTES: usize = 2048;

/// It stays within the sources, since a peer may be writing the lines behind them.
pub struct ReadAhead<'a> {
    sources: &'a [*const u8],
    bytes: usize,
    block_bytes: usize,
    distance: usize,
}

impl<'a> ReadAhead<'a> {
    /// For a loop that takes `block_bytes` at a time. It fetches the start of each source.
    #[inline(always)]
    pub fn start(sources: &'a [*const u8], bytes: usize, block_bytes: usize) -> Self {
        let distance = (IN_FLIGHT_BYTES >> (sources.len() | 1).ilog2()).max(block_bytes);
        let this = Self { sources, bytes, block_bytes, distance };
        if bytes > block_bytes {
            this.fetch(0, bytes.min(distance));
        }
        this
    }

    /// For the block that starts `at`.
    #[inline(always)]
    pub fn advance(&self, at: usize) {
        if at + self.distance + self.block_bytes <= self.bytes {
            self.fetch(at + self.distance, self.block_bytes);
        }
    }

    #[inline(always)]
    fn fetch(&self, at: usize, bytes: usize) {
        for source in self.sources {
            for line in 0..bytes / CACHE_LINE_BYTES {
                prefetch(source.wrapping_add(at + line * CACHE_LINE_BYTES));
            }
        }
    }
}
