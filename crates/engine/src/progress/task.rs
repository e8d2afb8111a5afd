//! The task that stands in for the progress thread in a simulation of async code.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use allfold_transport_core::Arm;

use super::Shared;
use super::policy::{LINGER_PERIOD, LONGEST_LINGER_PERIOD};

/// After this many progress calls in one poll, the task lets time pass and others run.
const MOST_CALLS: u32 = 1 << 20;
const PAUSE: Duration = Duration::from_millis(1);

/// Advances the engine of a [`Driver::with_task`](super::Driver::with_task).
pub struct ProgressTask {
    shared: Arc<Shared>,
    closed_at: Option<Duration>,
    linger_period: Duration,
}

impl ProgressTask {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        Self { shared, closed_at: None, linger_period: LINGER_PERIOD }
    }

    /// Does all that can be done now. Call it again when `waker` wakes, or at the time that it
    /// returns. It breaks once the driver has been dropped and the last frame has left.
    pub fn poll(&mut self, waker: &Waker) -> ControlFlow<(), Option<Duration>> {
        let mut state = self.shared.lock();
        let engine = &mut state.engine;
        let mut calls = 0..MOST_CALLS;
        let mut wake_at = loop {
            while calls.next().is_some() && engine.progress() {}
            let now = self.shared.clock.now();
            if calls.is_empty() {
                engine.check_while_busy(now);
                break Some(now + PAUSE);
            }
            let wake_at = engine.poll_and_check(now, true);
            if wake_at.is_none_or(|wake_at| wake_at > now)
                && engine.channels().transport().arm(waker) == Arm::Armed
            {
                break wake_at;
            }
        };
        let mut closed = false;
        if state.closing && !state.engine.is_busy() {
            let now = self.shared.clock.now();
            closed =
                state.engine.drain() || now >= *self.closed_at.get_or_insert(now) + state.linger();
            // Draining has disarmed the transport, and the last frames may wait for room.
            let has_work = state.engine.channels().transport().arm(waker) == Arm::WorkPending;
            let period = if has_work { LINGER_PERIOD } else { self.linger_period };
            (wake_at, self.linger_period) =
                (Some(now + period), LONGEST_LINGER_PERIOD.min(2 * period));
        }
        state.task = Some(waker.clone());
        self.shared.unlock(state);
        if closed { ControlFlow::Break(()) } else { ControlFlow::Continue(wake_at) }
    }
}
