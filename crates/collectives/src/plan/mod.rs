//! Plans: everything about a call that is the same each time it is made, kept in a bounded cache.
//!
//! `choice` picks the algorithm, `staging` widens its partial results, and `buffers` says what a
//! request touches. `device` makes the program of a device-driven call. `forecast` and `outline`
//! describe a call without making it.

mod buffers;
mod choice;
mod device;
mod forecast;
pub mod outline;
mod staging;

use std::sync::Arc;

use allfold_reduce::{Conversion, DataType, Finish, Kernel};
use rustc_hash::FxHashMap;

pub use self::choice::choose_for;
pub use self::forecast::Forecast;
use self::staging::staged;
use crate::algorithms::{Algorithm, Context, Partial, shared_window};
use crate::call::{Collective, Extents, OpKind, Request, Signature, mix};
use crate::group::GroupSpec;
use crate::schedule::{
    Action, Batch, Buffer, Chunking, Cursor, Layout, Operand, Program, Schedule, Step,
};

const PLANS_KEPT: usize = 128;
const SCHEDULES_KEPT: usize = 64;

/// One way to carry out a call. Its first batch is lowered already, and a small call has no other.
pub struct Variant {
    pub algorithm: Algorithm,
    pub program: Program,
    pub first_batch: Batch,
    pub after_first_batch: Cursor,
    pub scratch_bytes: usize,
    pub staging_bytes: usize,
    /// The output is too large to stay in the cache, and the schedule never reads it.
    pub bypasses_cache: bool,
}

pub struct Plan {
    pub signature: Signature,
    pub extents: Extents,
    /// A hash of all that the ranks must agree on.
    pub hash: u64,
    /// Works on the type that travels, which may be wider than the caller's.
    pub kernel: Kernel,
    pub finish: Finish,
    /// The wider type that partial results are kept in, if the call needs one.
    pub partial: Option<Partial>,
    pub input_bytes: usize,
    pub output_bytes: usize,
    pub ordinary: Variant,
    /// The variant to offer if this rank's buffers are shared.
    pub windowed: Option<Box<Variant>>,
    /// The barrier that ends a call of a strict group, if ranks could otherwise finish alone.
    pub closing_barrier: Option<Box<Variant>>,
}

impl Plan {
    #[inline]
    pub fn finish_of(&self, action: &Action) -> Finish {
        if action.finishes { self.finish } else { Finish::default() }
    }

    /// How a staged call converts elements that go `to` that buffer. `factor` is a scaled sum's.
    pub(crate) fn conversion(&self, to: Buffer, factor: f64) -> Conversion {
        let (stored, partial) = (self.signature.data_type, self.partial.expect("it is staged"));
        if to == Buffer::Output { partial.end(stored) } else { partial.start(stored, factor) }
    }
}

/// All that a schedule depends on, besides its group. The last three are the root, whether the call
/// is uneven, and whether it is staged.
type ScheduleKey = (Algorithm, Collective, usize, bool, bool);

#[derive(Default)]
pub struct Plans {
    plans: Vec<Plan>,
    by_signature: FxHashMap<Signature, usize>,
    last_used: usize,
    next_victim: usize,
    schedules: FxHashMap<ScheduleKey, Arc<Schedule>>,
}

/// What planning needs from the group.
pub struct Planning<'a> {
    pub spec: &'a GroupSpec,
    /// A call with more data writes past the cache.
    pub cache_bytes: usize,
    pub channel_id: &'a mut dyn FnMut(usize) -> u32,
    /// How a variant is cut up, if not into frames.
    pub chunking: Option<&'a ChunkingFor<'a>>,
    /// What to stage as, even if the algorithm could do without.
    pub partial: Option<Partial>,
}

/// Takes the algorithm, and whether its schedule is striped.
type ChunkingFor<'a> = dyn Fn(Algorithm, bool) -> Chunking + 'a;

impl<'a> Planning<'a> {
    pub fn on_host(
        spec: &'a GroupSpec,
        cache_bytes: usize,
        channel_id: &'a mut dyn FnMut(usize) -> u32,
    ) -> Self {
        Self { spec, cache_bytes, channel_id, chunking: None, partial: None }
    }
}

impl Plans {
    /// The plan that `select` or `add` chose last.
    #[inline]
    pub fn current(&self) -> &Plan {
        &self.plans[self.last_used]
    }

    /// Makes the plan for `request` current, if there is one.
    #[inline(always)]
    pub fn select(&mut self, request: &Request) -> bool {
        let is_current = |plan: &Plan| plan.signature == request.signature;
        !request.signature.uneven && self.plans.get(self.last_used).is_some_and(is_current)
            || self.search(request)
    }

    #[inline(never)]
    fn search(&mut self, request: &Request) -> bool {
        let Some(&index) = self.by_signature.get(&request.signature) else { return false };
        self.last_used = index;
        !request.signature.uneven || self.current().extents == request.extents()
    }

    /// Plans `request`, and makes that plan current.
    #[inline(never)]
    pub fn add(&mut self, request: &Request, planning: &mut Planning) {
        let plan = self.build(request.signature, request.extents(), planning);
        self.last_used = match self.by_signature.get(&plan.signature) {
            Some(&with_other_counts) => with_other_counts,
            None if self.plans.len() < PLANS_KEPT => self.plans.len(),
            None => {
                self.next_victim = (self.next_victim + 1) % PLANS_KEPT;
                self.by_signature.remove(&self.plans[self.next_victim].signature);
                self.next_victim
            }
        };
        self.by_signature.insert(plan.signature, self.last_used);
        match self.plans.get_mut(self.last_used) {
            Some(evicted) => *evicted = plan,
            // A simulation has thousands of ranks with one plan each.
            None if self.last_used == 0 => self.plans = vec![plan],
            None => self.plans.push(plan),
        }
    }

    /// A plan that is not kept.
    pub fn build(
        &mut self,
        signature: Signature,
        extents: Extents,
        planning: &mut Planning,
    ) -> Plan {
        let Signature { collective, data_type, op, uneven, .. } = signature;
        let spec = planning.spec;
        let (ctx, bytes) =
            (spec.context(&signature, spec.rank), signature.bytes(spec.topology.ranks));

        let chosen = choose_for(spec, &signature);
        let is_wanted = chosen == Algorithm::SharedWindow
            || spec.algorithm.is_none()
                && match spec.topology.kernel_owners {
                    Some(_) => chosen != Algorithm::InNetwork,
                    // On host memory, a rank declines windows through its first message to each peer.
                    // So only algorithms that begin with a message to every peer can offer them.
                    None => {
                        bytes >= shared_window::MIN_BYTES
                            && matches!(chosen, Algorithm::OneShot | Algorithm::Direct)
                    }
                };
        // A user's own operator cannot run in a kernel.
        let offers_windows = is_wanted
            && (op != OpKind::Custom || spec.topology.kernel_owners.is_none())
            && spec.partial(&signature, Algorithm::SharedWindow).or(planning.partial).is_none()
            && shared_window::cost(&ctx).is_some();
        // Both variants of a plan work in one type.
        let is_staged = || spec.partial(&signature, chosen).is_some();
        let is_direct = chosen == Algorithm::SharedWindow || offers_windows && is_staged();
        let algorithm = if is_direct { Algorithm::Direct } else { chosen };
        let partial = spec.partial(&signature, algorithm).or(planning.partial);

        let mut variant =
            |algorithm| self.variant(algorithm, &ctx, &extents, (data_type, partial), planning);
        let ordinary = variant(algorithm);
        let windowed = offers_windows.then(|| Box::new(variant(Algorithm::SharedWindow)));
        let closing_barrier = (spec.strict && (uneven || collective.is_rooted())).then(|| {
            let ctx = Context { collective: Collective::Barrier, root: 0, uneven: false, ..ctx };
            let (nothing, types) = (Extents::Even(0), (DataType::U8, None));
            Box::new(self.variant(Algorithm::Dissemination, &ctx, &nothing, types, planning))
        });
        let buffer_bytes = |buffer| ordinary.program.layout.buffer_len(buffer) * data_type.size();
        Plan {
            signature,
            hash: hash(&signature, &extents, algorithm, spec),
            kernel: Kernel::new(partial.map_or(data_type, Partial::partial_type), op.operator())
                .expect("a request's operator suits its type"),
            finish: match partial {
                Some(Partial::Sums(_)) => Finish::default(),
                _ => Finish { divisor: op.divisor(ctx.ranks) },
            },
            partial,
            input_bytes: buffer_bytes(Buffer::Input),
            output_bytes: buffer_bytes(Buffer::Output),
            extents,
            ordinary,
            windowed,
            closing_barrier,
        }
    }

    fn variant(
        &mut self,
        algorithm: Algorithm,
        ctx: &Context,
        extents: &Extents,
        types: (DataType, Option<Partial>),
        planning: &mut Planning,
    ) -> Variant {
        let schedule = self.schedule(algorithm, ctx, types.1.is_some());
        let chunking = planning.chunking.map(|chunking| chunking(algorithm, schedule.striped));
        let chunking = chunking.unwrap_or_else(|| ctx.topology.chunking());
        let program = bind(schedule, ctx, extents, types, chunking);

        let is =
            |buffer| move |operand: &Operand| operand.blocks().is_some_and(|b| b.buffer == buffer);
        let steps = || program.schedule.steps();
        let bytes = |buffer| match steps().flat_map(Step::operands).any(is(buffer)) {
            true => program.layout.buffer_len(buffer) * program.bytes_in(buffer),
            false => 0,
        };
        let reads_output = steps().flat_map(|step| &step.sources).any(is(Buffer::Output));
        let touched = bytes(Buffer::Input) + bytes(Buffer::Output);
        let bypasses_cache = !reads_output && touched > planning.cache_bytes;
        let (mut first_batch, mut after_first_batch) = <(Batch, Cursor)>::default();
        program.lower(&mut after_first_batch, &mut first_batch, planning.channel_id);
        if bypasses_cache {
            first_batch.look_ahead();
        }
        Variant {
            algorithm,
            scratch_bytes: bytes(Buffer::Scratch),
            staging_bytes: bytes(Buffer::Staging),
            bypasses_cache,
            program,
            first_batch,
            after_first_batch,
        }
    }

    fn schedule(&mut self, algorithm: Algorithm, ctx: &Context, is_staged: bool) -> Arc<Schedule> {
        if self.schedules.len() == SCHEDULES_KEPT {
            self.schedules.clear();
        }
        let key = (algorithm, ctx.collective, ctx.root, ctx.uneven, is_staged);
        let build = || Arc::new(schedule_for(algorithm, ctx, is_staged));
        self.schedules.entry(key).or_insert_with(build).clone()
    }
}

/// A hash of all that the ranks must agree on.
fn hash(signature: &Signature, extents: &Extents, algorithm: Algorithm, spec: &GroupSpec) -> u64 {
    let options = [algorithm as u8, spec.wide.into(), spec.reproducible.into(), spec.strict.into()];
    // Other uneven calls are checked pair by pair, through the lengths of their messages.
    let agreed_starts: &[usize] = match extents {
        Extents::Uneven { input, .. } if signature.collective.shares_counts() => input,
        _ => &[],
    };
    let add = |hash, &start: &usize| mix(hash) ^ start as u64;
    signature.call_hash(agreed_starts.iter().fold(u32::from_le_bytes(options).into(), add))
}

pub(crate) fn schedule_for(algorithm: Algorithm, ctx: &Context, is_staged: bool) -> Schedule {
    let schedule = if ctx.ranks > 1 { algorithm.schedule(ctx) } else { alone(ctx) };
    if is_staged { staged(schedule, ctx) } else { schedule }
}

/// What any algorithm comes to in a group of one.
fn alone(ctx: &Context) -> Schedule {
    let mut schedule = Schedule::new(1);
    let copy = Step::copy(Buffer::Input.block(0), Buffer::Output.block(0));
    schedule.round().step(copy.finishing(ctx.collective.reduces()));
    schedule
}

/// Binds `schedule` to a call's lengths, its type, and the type of its partial results.
fn bind(
    schedule: Arc<Schedule>,
    ctx: &Context,
    extents: &Extents,
    (stored, partial): (DataType, Option<Partial>),
    chunking: Chunking,
) -> Program {
    let element_bytes = partial.map_or(stored.size(), Partial::size);
    let (member, stripe_limit) = ((ctx.rank, ctx.ranks), chunking.stripe_bytes / element_bytes);
    let layout = Layout::new(&schedule, ctx.collective, extents, member, stripe_limit);
    Program { schedule, layout, chunking, element_bytes, stored_bytes: stored.size() }
}
