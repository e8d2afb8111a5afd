//! Plans for GPU memory: the executor's own, with the links, memory and kernels that they need.

use allfold_collectives::{
    Algorithm, Batch, Cursor, GroupSpec, Offload, OpKind, Partial, Plan, Planning, Plans, Request,
    Variant, choose_for, peers,
};
use allfold_gpu_core::Shape;
use allfold_in_network::Grant;
use allfold_reduce::MAX_OPERANDS;

use super::chunking::{chunking, slots};
use super::pool::Place;
use super::{AttachedGpus, Route};

/// A link of a call, and where its rings start in the memory of its route.
#[derive(Clone, Copy)]
pub(super) struct LinkPlan {
    pub rank: usize,
    pub route: Route,
    pub place: Place,
    pub inbound: Option<usize>,
    /// With peer memory the ring is the receiver's, and takes nothing here.
    pub outbound: Option<usize>,
}

/// What a plan variant asks of its kernels.
#[derive(Clone, Copy, Default)]
pub(super) struct Workload {
    /// The commands are counted up to [`Shape::MAX_DEPTH`].
    pub commands: u32,
    pub longest_bytes: usize,
}

impl Workload {
    fn of(Variant { program, .. }: &Variant) -> Self {
        let (mut work, mut cursor, mut batch) =
            (Self::default(), Cursor::default(), Batch::default());
        while !program.is_finished(&cursor) && work.commands < Shape::MAX_DEPTH {
            program.lower(&mut cursor, &mut batch, &mut |rank| rank as u32);
            for action in batch.actions.iter().filter(|action| action.bytes > 0) {
                work.commands = Shape::MAX_DEPTH.min(work.commands + 1);
                work.longest_bytes = work.longest_bytes.max(action.bytes);
            }
        }
        work
    }

    pub fn or(self, other: Self) -> Self {
        let longest_bytes = self.longest_bytes.max(other.longest_bytes);
        Self { commands: self.commands.max(other.commands), longest_bytes }
    }
}

/// A plan whose routes are ranks.
pub(super) struct SlotPlan {
    pub plan: Plan,
    /// In the order of their ranks.
    pub links: Vec<LinkPlan>,
    /// Where scratch and staging start in device memory, and the bounce buffer in pinned memory.
    pub scratch: [usize; 2],
    pub bounce: usize,
    /// By [`Place`].
    pub bytes: [usize; 2],
    pub ordinary: Workload,
    pub windowed: Workload,
}

impl SlotPlan {
    fn new(
        gpus: &AttachedGpus,
        spec: &GroupSpec,
        request: &Request,
        partial: Option<Partial>,
    ) -> Self {
        let signature = request.signature;
        let cut = |algorithm, is_striped| chunking(gpus, spec, &signature, (algorithm, is_striped));
        let (channel_id, cache_bytes) = (&mut |rank| rank as u32, usize::MAX);
        let mut planning =
            Planning { spec, cache_bytes, channel_id, chunking: Some(&cut), partial };
        let plan = Plans::default().build(signature, request.extents(), &mut planning);
        let (mut bytes, chunking) = ([0; 2], plan.ordinary.program.chunking);
        let mut take = |place: Place, len: usize| {
            let end = &mut bytes[place as usize];
            std::mem::replace(end, *end + len.next_multiple_of(256))
        };
        let link = |(rank, [receives, sends]): (usize, [bool; 2])| {
            let route = gpus.route(spec, [spec.rank, rank]);
            let place = if route == Route::Pinned { Place::Pinned } else { Place::Device };
            let mut ring = |slots: usize| take(place, slots * chunking.fragment_bytes);
            let inbound = receives.then(|| ring(slots(&chunking)));
            let outbound =
                sends.then(|| ring(slots(&chunking) * usize::from(route != Route::PeerMemory)));
            LinkPlan { rank, route, place, inbound, outbound }
        };
        let others = plan.windowed.iter().chain(&plan.closing_barrier).map(|variant| &**variant);
        let schedules = others.chain([&plan.ordinary]).map(|variant| &*variant.program.schedule);
        let links = peers(schedules, spec.topology.ranks).into_iter().map(link).collect();
        let Variant { scratch_bytes, staging_bytes, .. } = plan.ordinary;
        let scratch = [scratch_bytes, staging_bytes].map(|len| take(Place::Device, len));
        let bounced = if signature.op == OpKind::Custom { MAX_OPERANDS } else { 0 };
        let bounce = take(Place::Pinned, bounced * chunking.fragment_bytes);
        let ordinary = Workload::of(&plan.ordinary);
        let windowed = plan.windowed.as_deref().map(Workload::of).unwrap_or_default();
        Self { plan, links, scratch, bounce, bytes, ordinary, windowed }
    }

    pub fn has_route(&self, route: Route) -> bool {
        let has_ring = |link: &LinkPlan| link.inbound.or(link.outbound).is_some();
        self.links.iter().any(|link| link.route == route && has_ring(link))
    }
}

/// The caller's thread cannot know whether its group will be granted offload, so it plans for both.
pub(super) struct ProxyPlan {
    pub among_ranks: SlotPlan,
    offloaded: Option<SlotPlan>,
}

impl ProxyPlan {
    /// `spec` has the links [as GPUs find them](AttachedGpus::on_gpus).
    pub fn new(gpus: &AttachedGpus, spec: &GroupSpec, request: &Request) -> Self {
        let with_grant = |grant| {
            let mut spec = spec.clone();
            spec.topology.grant = grant;
            spec
        };
        let granted = (spec.offload != Offload::Off).then(|| with_grant(Some(Grant::UNLIMITED)));
        let offloaded =
            granted.filter(|it| choose_for(it, &request.signature) == Algorithm::InNetwork);
        // One kernel must serve either, and has one type.
        let partial =
            offloaded.as_ref().and(spec.partial(&request.signature, Algorithm::InNetwork));
        Self {
            among_ranks: SlotPlan::new(gpus, &with_grant(None), request, partial),
            offloaded: offloaded.map(|granted| SlotPlan::new(gpus, &granted, request, partial)),
        }
    }

    pub fn slot_plans(&self) -> impl Iterator<Item = &SlotPlan> + Clone {
        [&self.among_ranks].into_iter().chain(&self.offloaded)
    }

    /// Whether the call is offloaded in `group`, which has agreed on that by now.
    pub fn is_offloaded_in(&self, group: &GroupSpec) -> bool {
        let is_chosen =
            |it: &SlotPlan| choose_for(group, &it.plan.signature) == Algorithm::InNetwork;
        self.offloaded.as_ref().is_some_and(is_chosen)
    }

    pub fn slot_plan(&self, is_offloaded: bool) -> &SlotPlan {
        self.offloaded.as_ref().filter(|_| is_offloaded).unwrap_or(&self.among_ranks)
    }
}
