//! Simulated errands. The copy and the action are steps of their own.

use std::time::Duration;

use allfold_gpu_core::{Action, Address, Cargo, Errand};

use super::memory::Heap;

/// A wait looks again after this share of the time that it has lasted.
const PAUSE_SHARE: u32 = 32;

pub(super) struct Running {
    errand: Errand,
    since: Option<Duration>,
}

impl Running {
    pub fn new(errand: Errand) -> Self {
        Self { errand, since: None }
    }

    /// Returns the pause before its next step, unless it has ended.
    pub fn step(&mut self, process: usize, heap: &mut Heap, now: Duration) -> Option<Duration> {
        let Errand { cargo: Cargo { to, from, bytes }, action, receipt } = self.errand;
        let Some(since) = self.since else {
            let contents = heap.bytes(process, from, bytes as usize).to_vec();
            heap.bytes(process, to, bytes as usize).copy_from_slice(&contents);
            self.since = Some(now);
            return Some(Duration::ZERO);
        };
        let mut words = Words { process, heap };
        match action {
            Some((word, Action::Await { low, span }))
                if words.load(word).wrapping_sub(low) <= span => {}
            Some((_, Action::Await { .. })) if words.load(receipt.stop) == 0 => {
                words.store(receipt.status, receipt.done - 1);
                return Some((now - since) / PAUSE_SHARE);
            }
            Some((_, Action::Await { .. })) => words.store(receipt.has_stopped, 1),
            None => {}
            Some(_) if words.load(receipt.has_stopped) != 0 => {}
            Some((word, Action::Set(value))) => words.store(word, value),
            Some((word, Action::Add(amount))) => {
                let sum = words.load(word).wrapping_add(amount);
                words.store(word, sum);
            }
        }
        words.store(receipt.status, receipt.done);
        None
    }
}

struct Words<'a> {
    process: usize,
    heap: &'a mut Heap,
}

impl Words<'_> {
    fn load(&mut self, word: Address) -> u64 {
        u64::from_ne_bytes(self.heap.bytes(self.process, word, 8).try_into().expect("8 bytes"))
    }

    fn store(&mut self, word: Address, value: u64) {
        self.heap.bytes(self.process, word, 8).copy_from_slice(&value.to_ne_bytes());
    }
}
