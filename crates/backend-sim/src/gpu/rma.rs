//! Simulated RMA operations. The copy and the action are steps of their own.

use std::time::Duration;

use allfold_gpu_core::{Action, RmaOp};

use super::memory::Heap;

/// A wait polls again after this share of the time that it has lasted.
const PAUSE_SHARE: u32 = 32;

pub(super) struct Running {
    pub op: RmaOp,
    /// When its copy was made.
    pub since: Option<Duration>,
    pub is_waiting: bool,
}

impl Running {
    /// Returns the pause before its next step, unless it has ended.
    pub fn step(&mut self, process: usize, heap: &mut Heap, now: Duration) -> Option<Duration> {
        let RmaOp { copy, action, flags } = self.op;
        let Some(since) = self.since else {
            heap.copy(process, copy);
            self.since = Some(now);
            return Some(Duration::ZERO);
        };

        match action {
            Some((word, Action::Await { low, span }))
                if heap.load(process, word).wrapping_sub(low) <= span => {}
            Some((_, Action::Await { .. })) if heap.load(process, flags.stop) == 0 => {
                if !std::mem::replace(&mut self.is_waiting, true) {
                    heap.store(process, flags.status, flags.done - 1);
                }
                return Some((now - since) / PAUSE_SHARE);
            }
            Some((_, Action::Await { .. })) => heap.store(process, flags.has_stopped, 1),
            None => {}
            Some(_) if heap.load(process, flags.has_stopped) != 0 => {}
            Some((word, Action::Set(value))) => heap.store(process, word, value),
            Some((word, Action::Add(amount))) => {
                let sum = heap.load(process, word).wrapping_add(amount);
                heap.store(process, word, sum);
            }
        }
        heap.store(process, flags.status, flags.done);
        None
    }
}
