//! The progress thread. It moves the calls that nobody blocks on, and answers peers in between.
//!
//! While callers come and go it only checks on the engine at each tick, so they never have to wake it.

use std::sync::Arc;
use std::time::Duration;

use allfold_transport_core::Leader;

use super::policy::{LINGER_PERIOD, LONGEST_LINGER_PERIOD, TICK};
use super::shared::{FailOnUnwind, Guard, Shared, State};
use super::wait::Lead;

/// While it leads, it reads the clock once in this many progress calls.
const CALLS_PER_CLOCK_READ: u32 = 16;

pub(super) fn run(shared: &Arc<Shared>) {
    let on_unwind = FailOnUnwind(shared);
    let mut state = shared.lock();
    let (mut calls_seen, mut tick) = (None, Duration::ZERO);
    while !state.closing || state.engine.is_busy() {
        check_at_tick(shared, &mut state, &mut tick);
        let engine = &state.engine;
        let is_quiet = calls_seen.replace(engine.calls_made()) == Some(engine.calls_made());
        if state.leadership.is_vacant() && (is_quiet || engine.has_work() || engine.is_on_call()) {
            state = lead(shared, state, &mut tick);
            calls_seen = None;
        } else {
            state = sleep(shared, state, TICK);
        }
    }
    let closed_at = shared.clock.now();
    while !state.engine.drain() && shared.clock.now() < closed_at + state.linger() {
        let waited = shared.clock.now() - closed_at;
        state = sleep(shared, state, (waited / 16).clamp(LINGER_PERIOD, LONGEST_LINGER_PERIOD));
    }
    shared.unlock(state);
    std::mem::forget(on_unwind);
}

fn sleep<'a>(shared: &'a Shared, state: Guard<'a>, limit: Duration) -> Guard<'a> {
    shared.unlock(state);
    shared.scheduler().sleep(Leader::Background, None, Some(limit));
    shared.lock()
}

/// A leader whose calls keep moving never polls or reads the clock. It would miss what other peers
/// say, and the deadlines of other groups.
fn check_at_tick(shared: &Shared, state: &mut State, tick: &mut Duration) {
    let now = shared.clock.now();
    if now >= *tick && !state.leadership.is_asleep() {
        *tick = now + TICK;
        state.engine.check_while_busy(now);
    }
}

/// Leads until a caller takes over, or the driver closes.
fn lead<'a>(shared: &'a Arc<Shared>, mut state: Guard<'a>, tick: &mut Duration) -> Guard<'a> {
    state.leadership.set_background_leads(true);
    let (mut lead, mut calls) = (Lead::new(shared, Leader::Background), 0u32);
    while state.leadership.is_led_by(Leader::Background) {
        calls = calls.wrapping_add(1);
        if calls.is_multiple_of(CALLS_PER_CLOCK_READ) {
            check_at_tick(shared, &mut state, tick);
        }
        let moved = state.engine.progress();
        if state.closing && !state.engine.is_busy() {
            state.leadership.set_background_leads(false);
            break;
        }
        state = lead.decide(state, moved);
    }
    state
}
