//! The progress thread. It advances calls that nobody blocks on, and answers peers in between.
//!
//! While callers come and go it only looks in now and then, so they never have to wake it.

use std::sync::Arc;
use std::time::Duration;

use super::lead::{Abandon, Idleness};
use super::{Guard, Leader, Shared};

/// How often it looks in on an engine that callers are using.
const VISIT_PERIOD: Duration = Duration::from_millis(50);
/// A transport gives no signal when its last frames have left.
const LINGER_PERIOD: Duration = Duration::from_millis(1);

pub(super) fn serve(shared: &Arc<Shared>) {
    let on_panic = Abandon(shared);
    let mut state = shared.lock();
    let mut activity_seen = None;
    while !state.closing || state.engine.is_busy() {
        let quiet = activity_seen.replace(state.engine.activity) == Some(state.engine.activity);
        let needed = state.engine.is_busy() || state.engine.machine.channels.has_backlog();
        if state.leader == Leader::Nobody && (quiet || needed) {
            state = lead(shared, state);
            activity_seen = None;
            continue;
        }
        // A caller that never waits never polls, and would miss what other peers say.
        if !state.leader_asleep {
            state.engine.look_in();
            if state.leader == Leader::Nobody && state.engine.is_busy() {
                continue;
            }
        }
        shared.unlock(state);
        shared.doorbell(Leader::Background).sleep(None, Some(VISIT_PERIOD));
        state = shared.lock();
    }
    linger(shared, state);
    std::mem::forget(on_panic);
}

/// Leads until a caller takes over, or the driver closes.
fn lead<'a>(shared: &'a Arc<Shared>, mut state: Guard<'a>) -> Guard<'a> {
    state.leader = Leader::Background;
    let mut idleness = Idleness::default();
    while state.leader == Leader::Background {
        let moved = state.engine.advance();
        if state.closing && !state.engine.is_busy() {
            state.leader = Leader::Nobody;
            break;
        }
        state = shared.pace(state, Leader::Background, moved, &mut idleness);
    }
    state
}

fn linger<'a>(shared: &'a Shared, mut state: Guard<'a>) {
    let give_up = shared.clock.now() + state.linger();
    while !state.engine.is_drained() && shared.clock.now() < give_up {
        shared.unlock(state);
        std::thread::sleep(LINGER_PERIOD);
        state = shared.lock();
    }
    shared.unlock(state);
}
