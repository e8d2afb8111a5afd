//! A failed call, whose stream is held until no kernel can touch its buffers.

use std::sync::Arc;
use std::time::Duration;

use allfold_transport_core::{Channels, Error};

use super::{GpuCall, Guard, Way};
use crate::call::Completion;
use crate::spec::GroupSpec;

/// A rank that is frozen in these buffers may never leave them. Its kernel waits for no peer, so
/// by then that has ended, unless it was yet to be posted.
const LONGEST_HOLD: Duration = Duration::from_secs(10);
/// The kernel of a process that has ended is stopped a little later.
const HOLD_FOR_LOST: Duration = Duration::from_millis(100);

pub(crate) struct Retiring {
    call: Box<GpuCall>,
    guard: Option<Guard>,
    spec: GroupSpec,
    since: Option<Duration>,
    pub report: Option<(Arc<dyn Completion>, Error)>,
}

impl Retiring {
    pub fn new(call: Box<GpuCall>, guard: Option<Guard>, spec: GroupSpec) -> Self {
        guard.iter().for_each(Guard::shut);
        Self { call, guard, spec, since: None, report: None }
    }

    /// Whether it can be dropped now.
    pub fn is_over(&mut self, channels: &mut Channels, now: Duration) -> bool {
        let waited = now - *self.since.get_or_insert(now);
        let is_idle = self.call.turns.is_idle();
        if is_idle && let Way::Pass(pass) = &mut self.call.way {
            pass.leave(channels.transport());
        }
        let is_harmless = |rank| {
            rank >= self.spec.topology.ranks
                || waited >= HOLD_FOR_LOST && channels.is_lost(self.spec.peer(rank))
        };
        if is_idle && self.guard.iter().flat_map(Guard::visitors).all(is_harmless) {
            return true;
        }
        if !is_idle && waited >= LONGEST_HOLD {
            // Its own kernel is stuck, and may yet write to the staging memory.
            std::mem::forget(std::mem::replace(&mut self.call.way, Way::Barrier(true)));
        }
        waited >= LONGEST_HOLD
    }
}
