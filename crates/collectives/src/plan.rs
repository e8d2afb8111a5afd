//! Plans: everything about a call that is the same each time it is made, kept in a bounded cache.

use std::num::NonZeroU32;
use std::sync::Arc;

use allfold_reduce::{Finish, Kernel};
use rustc_hash::FxHashMap;

use crate::algorithms::{Algorithm, Seat, shared_window};
use crate::call::{Call, Collective, OpKind};
use crate::choice::choose;
use crate::engine::Host;
use crate::layout::Layout;
use crate::lower::{Action, Batch, Cursor, Program};
use crate::schedule::{Buffer, Operand, Schedule, Step};
use crate::spec::GroupSpec;

const PLANS_KEPT: usize = 128;
const SCHEDULES_KEPT: usize = 64;

/// One way to carry out a call, with its first actions ready. A small call has no others.
pub(crate) struct Course {
    pub algorithm: Algorithm,
    pub program: Program,
    pub first_batch: Batch,
    pub after_first_batch: Cursor,
    pub scratch_bytes: usize,
    /// The output is too large to stay in the cache, and the schedule never reads it.
    pub streams_output: bool,
}

pub(crate) struct Plan {
    pub call: Call,
    pub signature: u64,
    pub kernel: Kernel,
    pub finish: Finish,
    pub input_bytes: usize,
    pub output_bytes: usize,
    pub ordinary: Course,
    /// The course to offer if this rank's buffers are shared.
    pub windowed: Option<Box<Course>>,
}

impl Plan {
    #[inline]
    pub fn finish_of(&self, action: &Action) -> Finish {
        if action.finishes { self.finish } else { Finish::default() }
    }
}

#[derive(Default)]
pub(crate) struct Plans {
    plans: Vec<Plan>,
    by_call: FxHashMap<Call, usize>,
    last_used: usize,
    next_victim: usize,
    schedules: FxHashMap<(Algorithm, Collective, u32), Arc<Schedule>>,
}

/// What planning needs from the group.
pub(crate) struct Planning<'a> {
    pub spec: &'a GroupSpec,
    pub host: &'a Host,
    pub route: &'a mut dyn FnMut(usize) -> u32,
}

impl Plans {
    /// The plan that `select` or `add` chose last.
    #[inline]
    pub fn current(&self) -> &Plan {
        &self.plans[self.last_used]
    }

    /// Makes the plan for `call` current, if there is one.
    #[inline]
    pub fn select(&mut self, call: &Call) -> bool {
        self.plans.get(self.last_used).is_some_and(|plan| plan.call == *call)
            || self.by_call.get(call).map(|&index| self.last_used = index).is_some()
    }

    /// Plans `call`, and makes that plan current.
    #[inline(never)]
    pub fn add(&mut self, call: Call, planning: &mut Planning) {
        let plan = self.build(call, planning);
        if self.plans.len() < PLANS_KEPT {
            self.last_used = self.plans.len();
            self.plans.push(plan);
        } else {
            self.last_used = self.next_victim;
            self.next_victim = (self.next_victim + 1) % PLANS_KEPT;
            let evicted = std::mem::replace(&mut self.plans[self.last_used], plan);
            self.by_call.remove(&evicted.call);
        }
        self.by_call.insert(call, self.last_used);
    }

    fn build(&mut self, call: Call, planning: &mut Planning) -> Plan {
        let spec = planning.spec;
        let ranks = spec.topology.ranks;
        let seat = Seat {
            collective: call.collective,
            rank: spec.rank,
            ranks,
            root: call.root as usize,
            uneven: false,
            reproducible: spec.reproducible,
            topology: &spec.topology,
        };
        let bytes = call.count * call.data_type.size();
        let chosen = choose(&seat, bytes, spec.algorithm);
        let algorithm = if chosen == Algorithm::SharedWindow { Algorithm::Direct } else { chosen };
        // Only an algorithm that starts with a message to every peer can answer an offer.
        let worthwhile = spec.algorithm.is_none()
            && bytes >= shared_window::MIN_BYTES
            && matches!(algorithm, Algorithm::OneShot | Algorithm::Direct);
        let offers_windows = (worthwhile || chosen == Algorithm::SharedWindow)
            && (shared_window::RECIPE.work)(&seat).is_some();

        let ordinary = self.course(algorithm, &call, &seat, planning);
        let windowed = offers_windows
            .then(|| Box::new(self.course(Algorithm::SharedWindow, &call, &seat, planning)));
        let buffer_bytes =
            |buffer| ordinary.program.layout.buffer_len(buffer) * call.data_type.size();
        let averages = call.op == OpKind::Average;
        Plan {
            call,
            signature: call.signature(algorithm as u8),
            kernel: Kernel::new(call.data_type, call.op.operator())
                .expect("a request's operator suits its type"),
            finish: Finish { divisor: NonZeroU32::new(ranks as u32).filter(|_| averages) },
            input_bytes: buffer_bytes(Buffer::Input),
            output_bytes: buffer_bytes(Buffer::Output),
            ordinary,
            windowed,
        }
    }

    fn course(
        &mut self,
        algorithm: Algorithm,
        call: &Call,
        seat: &Seat,
        planning: &mut Planning,
    ) -> Course {
        if self.schedules.len() == SCHEDULES_KEPT {
            self.schedules.clear();
        }
        let schedule = self.schedules.entry((algorithm, call.collective, call.root));
        let schedule = schedule.or_insert_with(|| Arc::new(schedule_for(algorithm, seat))).clone();
        let (grain, element_bytes) = (seat.topology.grain(), call.data_type.size());
        let stripe_limit = grain.stripe_bytes / element_bytes;
        let layout =
            Layout::new(&schedule, (call.collective, call.count), seat.ranks, stripe_limit);

        let is =
            |buffer| move |operand: &Operand| operand.blocks().is_some_and(|b| b.buffer == buffer);
        let uses_scratch = schedule.steps().flat_map(Step::operands).any(is(Buffer::Scratch));
        let reads_output = schedule.steps().flat_map(|step| &step.sources).any(is(Buffer::Output));
        let bytes = |buffer| layout.buffer_len(buffer) * element_bytes;
        let touched = bytes(Buffer::Input) + bytes(Buffer::Output);
        let mut course = Course {
            algorithm,
            scratch_bytes: if uses_scratch { bytes(Buffer::Scratch) } else { 0 },
            streams_output: !reads_output && touched > planning.host.cache_bytes,
            program: Program { schedule, layout, grain, element_bytes },
            first_batch: Batch::default(),
            after_first_batch: Cursor::default(),
        };
        course.program.lower(
            &mut course.after_first_batch,
            &mut course.first_batch,
            planning.route,
        );
        course
    }
}

pub(crate) fn schedule_for(algorithm: Algorithm, seat: &Seat) -> Schedule {
    if seat.ranks > 1 {
        return (algorithm.recipe().schedule)(seat);
    }
    let mut alone = Schedule::new(1);
    let copy = Step::copy(Buffer::Input.block(0), Buffer::Output.block(0));
    alone.round().step(copy.finishing(seat.collective.reduces()));
    alone
}
