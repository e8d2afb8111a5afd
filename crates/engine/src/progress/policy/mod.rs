//! When a leader spins, polls and sleeps. This is a state machine without I/O or a clock.
//!
//! A wait spins for a while, and then sleeps: Karlin, Li, Manasse and Owicki, "Empirical Studies of
//! Competitive Spinning for a Shared-Memory Multiprocessor" (1991).

use std::time::Duration;

use allfold_transport_core::Leader;

/// How often a receive looks again within one progress call. Most waits on one host are over by then.
pub(super) const SPINS_PER_RECEIVE: u32 = 48;
/// Idle progress calls between polls of the transport. A poll is a system call and a read of the clock.
const CALLS_PER_POLL: u32 = 16;
/// How long a caller stays awake with nothing moving: several times what a wake-up costs.
const CALLER_SPIN_BUDGET: Duration = Duration::from_micros(500);
/// The progress thread competes with the user's work for a core.
const BACKGROUND_SPIN_BUDGET: Duration = Duration::from_micros(50);
/// Nothing wakes a thread for a GPU, and a stream stands still until its call is seen to.
const GPU_SPIN_BUDGET: Duration = Duration::from_millis(2);
/// In this time a peer on the same core can answer, spin in its turn, and give the core back.
const SHORT_SLEEP: Duration = CALLER_SPIN_BUDGET.saturating_mul(3);
/// The most waits in a row that skip their spin, so that the tries cost a few microseconds a wait.
const MOST_SKIPS: u32 = 127;
/// A caller wakes this often, for the sake of its signals and its own time limit. The progress thread
/// checks as often on an engine that callers are using.
pub(super) const TICK: Duration = Duration::from_millis(50);
/// How often a closing rank checks whether its last frames have left, at first and after a long wait.
/// A transport gives no signal for that.
pub(super) const LINGER_PERIOD: Duration = Duration::from_millis(1);
pub(super) const LONGEST_LINGER_PERIOD: Duration = Duration::from_millis(100);

/// What a leader does after a progress call.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum WaitAction {
    Moved,
    Spin,
    /// Poll the transport and check the timers, and perhaps sleep.
    Poll,
}

/// How long nothing has moved, in one leader's wait.
#[derive(Default)]
pub(super) struct Idleness {
    calls: u32,
    since: Option<Duration>,
    /// A caller's next tick, whatever has moved meanwhile.
    tick: Option<Duration>,
}

impl Idleness {
    /// Returns whether a tick has passed since the first call of this, and then starts another.
    pub fn take_tick(&mut self, now: Duration) -> bool {
        self.tick.get_or_insert(now + TICK);
        self.tick.take_if(|tick| now >= *tick).is_some()
    }

    /// Whether a sleep that began at `slept_at` has passed a tick.
    pub fn is_past_tick(&mut self, slept_at: Duration, now: Duration) -> bool {
        now >= *self.tick.get_or_insert(slept_at + TICK)
    }

    /// For a poll that has found work.
    pub fn restart_budget(&mut self) {
        self.since = None;
    }

    /// Has the leader poll if its next progress call moves nothing.
    pub fn poll_next(&mut self) {
        self.calls = CALLS_PER_POLL - 1;
    }
}

#[derive(Default, Clone, Copy, PartialEq, Eq)]
enum LatestWait {
    #[default]
    Spinning,
    Skipping,
    Slept,
}

/// What a rank has learnt from its earlier waits.
///
/// The kernel may put two ranks on one core, even where each could have its own. A rank that spins
/// then keeps its peer from answering, and the answer comes just after it has given up. After such
/// waits in a row, ever more sleep at once, and one now and then tries spinning again.
#[derive(Default)]
pub(super) struct Policy {
    latest: LatestWait,
    /// How many more waits skip their spin, and how many will if the next spin runs out unanswered.
    skips: u32,
    next_skips: u32,
    /// A call on GPU memory has been made since the engine last slept with nothing to do.
    expects_gpu: bool,
}

impl Policy {
    pub fn note_gpu_call(&mut self) {
        self.expects_gpu = true;
    }

    /// `is_busy` says whether any call is in flight.
    #[inline]
    pub fn decide(
        &mut self,
        idle: &mut Idleness,
        leader: Leader,
        moved: bool,
        is_busy: bool,
    ) -> WaitAction {
        if moved {
            (idle.calls, idle.since) = (0, None);
            return WaitAction::Moved;
        }
        idle.calls += 1;
        if idle.calls == 1 && leader == Leader::Caller {
            self.begin_wait();
        }
        let spins = !idle.calls.is_multiple_of(CALLS_PER_POLL) && self.may_spin(leader, is_busy);
        if spins { WaitAction::Spin } else { WaitAction::Poll }
    }

    fn begin_wait(&mut self) {
        if self.latest == LatestWait::Spinning {
            self.next_skips = 0;
        }
        self.latest = if self.skips > 0 { LatestWait::Skipping } else { LatestWait::Spinning };
        self.skips = self.skips.saturating_sub(1);
    }

    #[inline]
    pub fn may_spin(&self, leader: Leader, is_busy: bool) -> bool {
        self.expects_gpu
            || is_busy && !(leader == Leader::Caller && self.latest == LatestWait::Skipping)
    }

    pub fn is_budget_spent(&self, idle: &mut Idleness, leader: Leader, now: Duration) -> bool {
        let budget = match leader {
            _ if self.expects_gpu => GPU_SPIN_BUDGET,
            Leader::Caller => CALLER_SPIN_BUDGET,
            Leader::Background => BACKGROUND_SPIN_BUDGET,
        };
        now >= *idle.since.get_or_insert(now) + budget
    }

    /// Returns the limit of a sleep that must end when a timer is `due`.
    pub fn begin_sleep(
        &mut self,
        leader: Leader,
        due: Option<Duration>,
        is_busy: bool,
    ) -> Option<Duration> {
        self.expects_gpu &= is_busy;
        due.into_iter().chain((leader == Leader::Caller).then_some(TICK)).min()
    }

    /// Notes that a caller has spent its budget, and then `slept`. A long sleep says nothing: the
    /// peer was late for reasons of its own. Nor does one that has reached the timer that was `due`.
    pub fn note_sleep(&mut self, slept: Duration, due: Option<Duration>) {
        if self.latest == LatestWait::Spinning {
            self.latest = LatestWait::Slept;
            if slept < due.map_or(SHORT_SLEEP, |due| due.min(SHORT_SLEEP)) {
                self.skips = self.next_skips;
                self.next_skips = MOST_SKIPS.min(2 * self.skips + 1);
            }
        }
    }
}

#[cfg(test)]
mod tests;
