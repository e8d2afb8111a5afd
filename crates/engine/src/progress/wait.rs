//! What a waiting thread does: lead the engine, or follow the thread that does.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};
use std::time::Duration;

use allfold_transport_core::{Arm, Leader};

use super::policy::{Idleness, TICK, WaitAction};
use super::shared::{Guard, Shared, State};
use crate::dispatch::Engine;

/// A caller reads the clock once in this many progress calls of one wait, however much they move.
const CALLS_PER_CLOCK_READ: u32 = 64;

/// One thread's time as the leader.
pub(super) struct Lead<'a> {
    shared: &'a Arc<Shared>,
    leader: Leader,
    idle: Idleness,
    /// A tick has passed, so a caller should run the `while_waiting` hook.
    has_ticked: bool,
}

impl Shared {
    /// Waits until `outcome` gives one, and unlocks.
    #[inline]
    pub(super) fn wait_until<'a, T>(
        self: &'a Arc<Self>,
        mut state: Guard<'a>,
        mut outcome: impl FnMut(&mut Engine) -> Option<T>,
    ) -> T {
        loop {
            if let Some(outcome) = self.wait_a_while(state, &mut outcome) {
                return outcome;
            }
            self.while_waiting.inspect(|hook| hook());
            state = self.lock();
        }
    }

    /// Unlocks, and gives `None` if the `while_waiting` hook is due first.
    #[inline(always)]
    fn wait_a_while<'a, T>(
        self: &'a Arc<Self>,
        mut state: Guard<'a>,
        outcome: &mut impl FnMut(&mut Engine) -> Option<T>,
    ) -> Option<T> {
        let thread = self.thread();
        if state.leadership.must_follow(thread) {
            let ended;
            (state, ended) = self.follow(state, outcome);
            if ended.is_some() || state.leadership.must_follow(thread) {
                self.unlock_after_change(state);
                return ended;
            }
        }
        let former = state.leadership.take_over(thread);
        let (mut lead, mut calls) = (Lead::new(self, Leader::Caller), 0u32);
        let outcome = loop {
            let moved = state.engine.progress();
            let outcome = outcome(&mut state.engine);
            if outcome.is_some() || lead.has_ticked && self.while_waiting.is_some() {
                break outcome;
            }
            calls = calls.wrapping_add(1);
            // A check may have ended the call, so that is no time to sleep.
            if !(calls.is_multiple_of(CALLS_PER_CLOCK_READ) && lead.check_at_tick(&mut state)) {
                state = lead.decide(state, moved);
            }
        };
        let deposed = state.leadership.step_down(former);
        self.unlock_after_call(state, deposed || outcome.is_none());
        outcome
    }

    /// Waits until there is an outcome, or no caller leads, or a tick has passed.
    #[cold]
    fn follow<'a, T>(
        &'a self,
        mut state: Guard<'a>,
        outcome: &mut dyn FnMut(&mut Engine) -> Option<T>,
    ) -> (Guard<'a>, Option<T>) {
        self.wake_leader(&mut state);
        state.leadership.set_following(true);
        let tick = self.clock.now() + TICK;
        let ended = loop {
            let ended = outcome(&mut state.engine);
            if ended.is_some()
                || !state.leadership.is_led_by(Leader::Caller)
                || self.clock.now() >= tick
            {
                break ended;
            }
            let mut held = Some(state);
            self.scheduler().follow(&mut || held = None, TICK);
            drop(held);
            state = self.lock();
        };
        state.leadership.set_following(false);
        (state, ended)
    }
}

impl<'a> Lead<'a> {
    #[inline]
    pub fn new(shared: &'a Arc<Shared>, leader: Leader) -> Self {
        Self { shared, leader, idle: Idleness::default(), has_ticked: false }
    }

    /// Keeps deadlines and the hook for a caller that its transport never lets rest. The progress
    /// thread may be asleep on that transport, and so not come to check. Returns whether it was time.
    #[cold]
    fn check_at_tick(&mut self, state: &mut State) -> bool {
        let now = self.shared.clock.now();
        let is_due = self.idle.take_tick(now);
        if is_due {
            self.has_ticked = true;
            state.engine.check_while_busy(now);
        }
        is_due
    }

    /// What the leader does between two progress calls: spin, let others in, poll, or sleep.
    #[inline]
    pub fn decide(&mut self, mut state: Guard<'a>, moved: bool) -> Guard<'a> {
        let State { engine, policy, leadership, .. } = &mut *state;
        engine.channels().flush();
        match policy.decide(
            &mut self.idle,
            self.leader,
            moved,
            !moved && is_busy(engine, self.leader),
        ) {
            WaitAction::Poll => return self.poll_or_sleep(state),
            WaitAction::Spin => {
                if engine.channels().has_pending_sends() {
                    engine.poll();
                }
                if self.shared.oversubscribed {
                    return self.yield_core(state);
                }
                // On the simulator, nothing can arrive while a thread spins.
                if self.shared.is_simulated {
                    self.idle.poll_next();
                }
            }
            WaitAction::Moved => {}
        }
        let others_care =
            !engine.services().finished.is_empty() || moved && leadership.has_followers();
        if others_care || self.shared.is_contended() { self.let_others_in(state) } else { state }
    }

    fn yield_core(&self, state: Guard<'a>) -> Guard<'a> {
        self.shared.unlock(state);
        self.shared.scheduler().yield_now();
        self.shared.lock()
    }

    #[cold]
    fn let_others_in(&self, state: Guard<'a>) -> Guard<'a> {
        self.shared.unlock(state);
        self.shared.lock_after_others()
    }

    #[inline(never)]
    fn poll_or_sleep(&mut self, mut state: Guard<'a>) -> Guard<'a> {
        let (now, leader) = (self.shared.clock.now(), self.leader);
        let State { engine, policy, .. } = &mut *state;
        if engine.take_replayed() {
            policy.note_gpu_call();
        }
        let is_budget_spent = policy.is_budget_spent(&mut self.idle, leader, now);
        let will_sleep = is_budget_spent || !policy.may_spin(leader, is_busy(engine, leader));
        let wake_at = engine.poll_and_check(now, will_sleep);
        if wake_at.is_some_and(|wake_at| wake_at <= now) {
            self.idle.restart_budget();
            return self.let_others_in(state);
        }
        if !will_sleep {
            // Virtual time passes only while every thread waits.
            return if self.shared.is_simulated { self.yield_core(state) } else { state };
        }
        let due = wake_at.map(|wake_at| wake_at - now);
        let limit = policy.begin_sleep(leader, due, is_busy(engine, leader));
        let has_slept;
        (state, has_slept) = self.sleep(state, limit);
        if has_slept && leader == Leader::Caller {
            let woken_at = self.shared.clock.now();
            self.has_ticked |=
                self.shared.while_waiting.is_some() && self.idle.is_past_tick(now, woken_at);
            if is_budget_spent {
                state.policy.note_sleep(woken_at - now, due);
            }
        }
        if state.leadership.is_led_by(leader) {
            state.leadership.set_asleep(false);
            state.engine.poll();
            // Unless something moves now, it goes straight back to sleep.
            self.idle.poll_next();
        }
        state
    }

    /// Returns whether the transport let it sleep.
    fn sleep(&self, mut state: Guard<'a>, limit: Option<Duration>) -> (Guard<'a>, bool) {
        let transport = state.engine.channels().transport();
        let waker = match transport.descriptor() {
            Some(_) => Waker::noop().clone(),
            None => Arc::new(WakeBoth(Arc::downgrade(self.shared))).into(),
        };
        if transport.arm(&waker) != Arm::Armed {
            // A transport may refuse to be armed for ever, so other threads must get the lock.
            return (self.let_others_in(state), false);
        }
        // SAFETY: a transport keeps one descriptor for life, and `shared` owns the transport.
        let descriptor =
            transport.descriptor().map(|fd| unsafe { BorrowedFd::borrow_raw(fd.as_raw_fd()) });
        state.leadership.set_asleep(true);
        self.shared.unlock(state);
        self.shared.scheduler().sleep(self.leader, descriptor, limit);
        // The transport may end every sleep at once.
        (self.shared.lock_after_others(), true)
    }
}

/// The progress thread spends no core on kernels that need no host.
#[inline]
fn is_busy(engine: &Engine, leader: Leader) -> bool {
    engine.is_busy() && (leader == Leader::Caller || engine.needs_attention())
}

/// Rings for whoever leads. Only a transport without a descriptor uses it.
struct WakeBoth(Weak<Shared>);

impl Wake for WakeBoth {
    fn wake(self: Arc<Self>) {
        if let Some(shared) = self.0.upgrade() {
            shared.scheduler().ring(Leader::Caller);
            shared.scheduler().ring(Leader::Background);
        }
    }
}
