//! Real engines make calls, well and badly, so that they have all kinds of things to say.
//!
//! An altered frame may spoil any result. It may not cause a panic, a loop or a huge allocation.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use allfold_backend_sim::{Fabric, Noise, World};
use allfold_collectives::{
    Algorithm, Call, GroupSpec, Op, Placement, RawBuffers, Request, Topology,
};
use allfold_engine::{
    Allocation, Atomic, Completion, Driver, Env, GroupId, OneSided, Outgoing, Parts, ProgressTask,
    ReceiveRequest, Signal, Sink, Source, Tag,
};
use allfold_reduce::{DataType, HostCompute};
use allfold_transport_core::Result;
use arbitrary::Arbitrary;

use crate::tamper::{Edit, Lane, Script, Tampered};

const TIMEOUT: Duration = Duration::from_secs(2);
const MOST_STEPS: usize = 12;
/// Ranks that pass a message round for ever keep no other from its work, so a run is just cut off.
const MOST_TURNS: usize = 400;
/// Past the longest message that is sent unasked.
const LONG_LEN: usize = 70_000;

/// More than a frame.
const HEAP_BYTES: usize = 100_000;

#[derive(Debug, Arbitrary)]
pub struct Input {
    ranks: u8,
    shares_memory: bool,
    algorithm: Option<u8>,
    steps: Vec<Step>,
    edits: Vec<Edit>,
}

/// The ranks in the mask `idle` take no part. `group` chooses one of two.
#[derive(Debug, Arbitrary)]
struct Step {
    idle: u8,
    group: bool,
    action: Action,
}

#[derive(Debug, Arbitrary)]
enum Action {
    /// The rank `odd`, if there is one, passes more elements.
    Collective {
        kind: u8,
        len: u8,
        odd: u8,
        is_shared: bool,
    },
    Send {
        to: u8,
        tag: bool,
        len: u8,
    },
    Receive {
        from: Option<u8>,
        tag: Option<bool>,
        len: u8,
    },
    OneSided {
        kind: u8,
        target: u8,
        offset: u8,
        len: u8,
    },
    Abort,
    Shrink,
    Leave,
    Wait {
        tens_of_ms: u8,
    },
}

struct Ignored;

impl Completion for Ignored {
    fn complete(self: Arc<Self>, _: Result<()>) {}
}

struct Rank {
    driver: Option<Driver>,
    progress: Option<ProgressTask>,
    groups: [GroupId; 2],
    heap: GroupId,
}

/// The engines go before the memory that they point to.
struct Job {
    ranks: Vec<Rank>,
    world: World,
    buffers: Vec<Vec<u32>>,
    regions: Vec<Allocation>,
}

pub fn run(input: Input, lane: Lane) {
    let Some(mut job) = Job::new(&input, lane) else { return };
    for step in input.steps.iter().take(MOST_STEPS) {
        match step.action {
            Action::Wait { tens_of_ms } => job.wait(Duration::from_millis(10) * tens_of_ms.into()),
            _ => (0..job.ranks.len())
                .filter(|rank| step.idle >> rank & 1 == 0)
                .for_each(|rank| _ = job.act(rank, step)),
        }
    }
    job.wait(2 * TIMEOUT);
}

impl Job {
    fn new(input: &Input, lane: Lane) -> Option<Self> {
        let size = 2 + usize::from(input.ranks % 3);
        let mut fabric = Fabric::default();
        fabric.ranks_per_node = if input.shares_memory { size } else { 1 };
        let placement = Placement::blocks(size, fabric.ranks_per_node);
        let topology = Topology::new(placement, fabric.link_facts(true), fabric.link_facts(false));
        let world = World::new(size, fabric, Noise::NONE, 0);
        let script = Script::new(lane, input.edits.clone());
        let start = |rank| {
            let mut spec = GroupSpec::world(rank, topology.clone(), "world".into(), TIMEOUT);
            let pick = |number| Algorithm::ALL[usize::from(number) % Algorithm::ALL.len()];
            spec.algorithm = input.algorithm.map(pick);
            spec.check().ok()?;
            let (driver, first, progress) = Driver::with_task(Parts {
                transport: Box::new(Tampered::new(world.transport(rank), size, script.clone())),
                compute: Box::new(HostCompute),
                clock: world.clock(),
                env: Env::default(),
                world: spec.clone(),
            });
            spec.set_key(spec.namespace_of(0..size), 0);
            let groups = [first, driver.open(spec.clone()).ok()?];
            spec.set_key(spec.namespace_of(0..size), 1);
            let heap = driver.open(spec).ok()?;
            driver.open_heap(heap, HEAP_BYTES).ok()?;
            // Without doors, every call is served.
            driver.connect_heap(heap, vec![Default::default(); size]).ok()?;
            Some(Rank { driver: Some(driver), progress: Some(progress), groups, heap })
        };
        let ranks = (0..size).map(start).collect::<Option<_>>()?;
        Some(Self { ranks, world, buffers: Vec::new(), regions: Vec::new() })
    }

    fn act(&mut self, rank: usize, step: &Step) -> Result<()> {
        let size = self.ranks.len();
        let Rank { driver: Some(driver), groups, heap, .. } = &self.ranks[rank] else {
            return Ok(());
        };
        let (group, done) = (groups[usize::from(step.group)], Arc::new(Ignored) as _);
        let mut buffer = |len: usize, is_shared: bool| {
            let start = match is_shared.then(|| driver.allocate(4 * len)) {
                Some(Ok(region)) => {
                    let start = region.bytes().cast().as_ptr();
                    self.regions.push(region);
                    start
                }
                _ => {
                    self.buffers.push(vec![0; len]);
                    self.buffers.last_mut().unwrap().as_mut_ptr().cast()
                }
            };
            RawBuffers { data_type: DataType::U32, output: (start, len), ..RawBuffers::NONE }
        };
        let message_len =
            |len: u8| if len == u8::MAX { LONG_LEN } else { usize::from(len).pow(2) / 2 };
        match step.action {
            Action::Collective { kind, len, odd, is_shared } => {
                let blocks = usize::from(len).pow(2) / 8 + usize::from(usize::from(odd) == rank);
                let request =
                    Request::new(&call(kind), buffer(size * blocks, is_shared), (rank, size))?;
                // SAFETY: each buffer serves one call, and outlives the engines.
                unsafe { driver.start(group, request, done) }?;
            }
            Action::Send { to, tag, len } => {
                let contents = buffer(message_len(len), false);
                let message = Outgoing { to: usize::from(to) % size, tag: tag.into(), contents };
                // SAFETY: as above.
                unsafe { driver.start_send(group, &message, &done) }?;
            }
            Action::Receive { from, tag, len } => {
                let wanted = ReceiveRequest {
                    from: from.map_or(Source::Any, |from| Source::Rank(usize::from(from) % size)),
                    tag: tag.map_or(Tag::Any, |tag| Tag::Is(tag.into())),
                    sink: Sink::Buffer(buffer(message_len(len), false)),
                };
                // SAFETY: as above.
                unsafe { driver.start_receive(group, &wanted, &done) }?;
            }
            Action::OneSided { kind, target, offset, len } => {
                let (rank, offset, len) =
                    (usize::from(target) % size, 8 * usize::from(offset), 2 * message_len(len));
                let local = buffer(len / 4 + 4, false).output.0;
                let result = local.wrapping_add(local.align_offset(8)).cast();
                let signal = Some((0, Signal::Add(1))).filter(|_| kind > 127);
                let call = match kind % 4 {
                    0 => OneSided::Put { rank, offset, source: local, len, signal },
                    1 => OneSided::Get { rank, offset, destination: local, len },
                    2 => {
                        OneSided::Atomic { rank, offset, change: Atomic::CompareSwap(0, 1), result }
                    }
                    _ => OneSided::Quiet,
                };
                // SAFETY: as above.
                unsafe { driver.start_access(*heap, &call, &done) }?;
            }
            Action::Abort => driver.abort(group, "asked to"),
            Action::Shrink => driver.start_shrink(group, (TIMEOUT, &[]), done)?,
            Action::Leave => self.ranks[rank].driver = None,
            Action::Wait { .. } => {}
        }
        Ok(())
    }

    fn wait(&mut self, time: Duration) {
        let end = self.world.now() + time;
        let mut alarm = None;
        for _ in 0..MOST_TURNS {
            let mut next = end;
            for rank in &mut self.ranks {
                match rank.progress.as_mut().map(|progress| progress.poll(Waker::noop())) {
                    Some(ControlFlow::Continue(Some(wake_at))) => next = next.min(wake_at),
                    Some(ControlFlow::Break(())) => rank.progress = None,
                    _ => {}
                }
            }
            if alarm.replace(next) != Some(next) {
                self.world.wake_at(next, Waker::noop().clone());
            }
            if self.world.now() >= end || !self.world.step() {
                return;
            }
        }
    }
}

fn call(kind: u8) -> Call {
    let root = usize::from(kind >> 7);
    match (kind & 127) % 9 {
        0 => Call::all_reduce(Op::Sum),
        1 => Call::reduce(Op::Sum, root),
        2 => Call::reduce_scatter(Op::Sum),
        3 => Call::all_gather(),
        4 => Call::gather(root),
        5 => Call::scatter(root),
        6 => Call::broadcast(root),
        7 => Call::all_to_all(),
        _ => Call::barrier(),
    }
}
