//! The engine's lock, and the ways to let go of it so that no work is left unseen.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::task::Waker;
use std::time::Duration;

use allfold_transport_core::{Clock, Leader, Scheduler, SystemScheduler};
#[cfg(loom)]
use loom::sync::{Mutex, MutexGuard};
#[cfg(not(loom))]
use rustix_futex_sync::{Mutex, MutexGuard};

use super::leadership::Leadership;
use super::policy::Policy;
use crate::dispatch::Engine;

/// How long a closing rank waits for its last frames to leave.
const LINGER: Duration = Duration::from_secs(10);
/// How long it waits after a failure, when those frames may be for a rank that never takes them.
const LINGER_AFTER_FAILURE: Duration = Duration::from_millis(500);
/// How often a leader yields, at most, so that another thread can take the lock.
const MOST_YIELDS: usize = 1000;

/// What the lock guards.
pub(super) struct State {
    pub engine: Engine,
    pub leadership: Leadership,
    pub policy: Policy,
    /// The driver has been dropped.
    pub closing: bool,
    /// Wakes the task that stands in for the progress thread.
    pub task: Option<Waker>,
}

impl State {
    pub fn linger(&self) -> Duration {
        let usual = if self.engine.has_failures() { LINGER_AFTER_FAILURE } else { LINGER };
        usual.max(self.engine.outage_timeout().unwrap_or_default())
    }
}

pub(super) type Guard<'a> = MutexGuard<'a, State>;

/// What a driver and its progress thread or task share.
pub(super) struct Shared {
    state: Mutex<State>,
    /// Threads that wait for the lock. A fair lock would do without this, but parking_lot's keeps its
    /// waiters in one table for the process, and a forked child can hang on that.
    contenders: AtomicU32,
    /// `None` when a task drives the engine, and nothing may block.
    scheduler: Option<Arc<dyn Scheduler>>,
    pub clock: Arc<dyn Clock>,
    pub is_simulated: bool,
    pub oversubscribed: bool,
    pub while_waiting: Option<fn()>,
}

impl Shared {
    pub fn new(
        mut engine: Engine,
        clock: Arc<dyn Clock>,
        scheduler: Option<Arc<dyn Scheduler>>,
    ) -> Self {
        let env = &engine.services().env;
        let (is_simulated, oversubscribed) = (env.is_simulated, env.oversubscribed);
        let (while_waiting, (leadership, policy, contenders)) =
            (env.while_waiting, Default::default());
        let state = Mutex::new(State { engine, leadership, policy, closing: false, task: None });
        Self { state, contenders, scheduler, clock, is_simulated, oversubscribed, while_waiting }
    }

    #[inline]
    pub fn has_threads(&self) -> bool {
        self.scheduler.is_some()
    }

    pub fn scheduler(&self) -> &dyn Scheduler {
        self.scheduler.as_deref().expect("only a driver with threads waits")
    }

    #[inline]
    pub fn thread(&self) -> usize {
        match &self.scheduler {
            Some(scheduler) if self.is_simulated => scheduler.current(),
            // The same answer, without a virtual call on the path of every collective.
            _ => SystemScheduler::thread(),
        }
    }

    #[inline]
    pub fn lock(&self) -> Guard<'_> {
        #[cfg(not(loom))]
        if let Some(state) = self.state.try_lock() {
            return state;
        }
        self.contend()
    }

    #[cold]
    fn contend(&self) -> Guard<'_> {
        self.contenders.fetch_add(1, Ordering::Relaxed);
        let state = self.state.lock();
        #[cfg(loom)]
        let state = state.expect("no thread has panicked");
        self.contenders.fetch_sub(1, Ordering::Relaxed);
        state
    }

    #[inline]
    pub fn is_contended(&self) -> bool {
        self.contenders.load(Ordering::Relaxed) > 0
    }

    /// The lock is not fair: without a pause the leader would win it straight back.
    pub fn lock_after_others(&self) -> Guard<'_> {
        (0..MOST_YIELDS)
            .take_while(|_| self.is_contended())
            .for_each(|_| self.scheduler().yield_now());
        self.lock()
    }

    /// Unlocks, and then calls the completions that are due.
    pub fn unlock(&self, mut state: Guard<'_>) {
        let finished = std::mem::take(&mut state.engine.services().finished);
        self.wake_followers(&state);
        drop(state);
        if !finished.is_empty() {
            for (completion, result) in finished {
                // A completion runs a waker and may drop buffers. A panic there must not strand the
                // others.
                _ = catch_unwind(AssertUnwindSafe(|| completion.complete(result)));
            }
            // A waiter may have looked at one of these calls before it was marked as ended.
            let mut state = self.lock();
            if state.leadership.is_led_by(Leader::Caller) {
                self.wake_leader(&mut state);
            }
            self.wake_followers(&state);
        }
    }

    /// Makes sure that some thread will see the engine's new work, and unlocks.
    pub fn unlock_and_wake(&self, mut state: Guard<'_>) {
        if let Some(scheduler) = &self.scheduler
            && let Some(doorbell) = state.leadership.wake_any()
        {
            scheduler.ring(doorbell);
        }
        let task = state.task.take();
        self.unlock(state);
        task.into_iter().for_each(Waker::wake);
    }

    /// Unlocks after a call, and hands over only if work is left. `deposed` says that the progress
    /// thread may still be asleep in the belief that it leads.
    #[inline]
    pub fn unlock_after_call(&self, mut state: Guard<'_>, deposed: bool) {
        let State { engine, leadership, .. } = &mut *state;
        engine.channels().flush();
        if deposed || engine.has_work() || engine.is_on_call() && leadership.is_vacant() {
            self.unlock_and_wake(state);
        } else if leadership.has_followers() || !engine.services().finished.is_empty() {
            self.unlock(state);
        }
    }

    /// Unlocks after a change to the engine by a thread that does not lead it.
    #[inline]
    pub fn unlock_after_change(&self, mut state: Guard<'_>) {
        if self.has_threads() && !state.leadership.is_led_by(Leader::Caller) {
            return self.unlock_after_call(state, false);
        }
        state.engine.channels().flush();
        self.unlock_and_wake(state);
    }

    pub fn wake_leader(&self, state: &mut State) {
        if let Some(doorbell) = state.leadership.wake_leader() {
            self.scheduler().ring(doorbell);
        }
    }

    fn wake_followers(&self, state: &State) {
        if state.leadership.has_followers() {
            self.scheduler().wake_followers();
        }
    }
}

/// Fails every call if a leader unwinds, since some of them borrow their caller's memory.
pub(super) struct FailOnUnwind<'a>(pub &'a Shared);

impl Drop for FailOnUnwind<'_> {
    #[cold]
    fn drop(&mut self) {
        let mut state = self.0.lock();
        state.engine.fail_all("it panicked");
        state.leadership.resign(self.0.thread());
        self.0.unlock_and_wake(state);
    }
}
