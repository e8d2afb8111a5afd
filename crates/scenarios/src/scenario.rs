//! The description of a job: its groups, its calls, and what goes wrong.

use std::fmt;
use std::time::Duration;

use allfold::sim::Fault;
use allfold::{Algorithm, Collective};

use crate::gpus::Gpus;

/// A simulated job and its faults.
#[derive(Debug, Clone)]
pub struct Scenario {
    pub(crate) ranks: usize,
    pub(crate) ranks_per_node: usize,
    pub(crate) frame_bytes: usize,
    pub(crate) noise_seed: u64,
    pub(crate) timeout: Duration,
    /// The first is the whole job.
    pub(crate) groups: Vec<Group>,
    /// Each rank runs the steps of its groups, in this order.
    pub(crate) steps: Vec<Step>,
    /// Up to three.
    pub(crate) faults: Vec<FaultPlan>,
    pub(crate) reaction: Reaction,
    pub(crate) gpus: Option<Gpus>,
    /// Ranks have a progress thread, and make some calls on threads that block.
    pub(crate) has_threads: bool,
}

#[derive(Debug, Clone)]
pub struct Group {
    pub members: Vec<usize>,
    pub algorithm: Option<Algorithm>,
    pub is_strict: bool,
}

#[derive(Debug, Clone, Copy)]
pub struct Step {
    pub group: usize,
    pub action: Action,
    /// The next step starts without waiting for this one.
    pub stays_in_flight: bool,
    /// A rank of the job, and how long it sleeps before this step.
    pub pause: Option<(usize, Duration)>,
}

#[derive(Debug, Clone, Copy)]
pub enum Action {
    Collective(CallSpec),
    Messages(MessageSpec),
    /// The group makes a heap, puts and gets `len` elements, and closes it.
    Heap {
        len: usize,
    },
    /// The group is split in two, and each part makes a call.
    Split,
}

/// Each rank sends `len` elements to the one `distance` after it.
#[derive(Debug, Clone, Copy)]
pub struct MessageSpec {
    pub distance: usize,
    pub len: usize,
    /// The receives name no sender.
    pub is_from_any: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Op {
    Sum,
    Max,
    Average,
}

/// A collective call.
#[derive(Debug, Clone, Copy)]
pub struct CallSpec {
    pub collective: Collective,
    pub op: Op,
    pub is_float: bool,
    pub root: usize,
    /// The elements in a block, or the most if they are uneven.
    pub len: usize,
    pub is_uneven: bool,
    pub is_in_place: bool,
    pub is_shared: bool,
    /// Decides the data and the uneven counts.
    pub salt: u64,
}

/// A point in a rank's program.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Moment {
    Step(usize),
    /// Its call of `shrink` with this number.
    Shrink(usize),
}

/// A fault, and the moment of `rank` at which it begins.
#[derive(Debug, Clone)]
pub struct FaultPlan {
    pub rank: usize,
    pub moment: Moment,
    pub cause: Cause,
    /// 0 for just before that moment. Otherwise the frames, or for an abort the microseconds, into it.
    pub depth: u64,
    pub duration: Option<Duration>,
}

#[derive(Debug, Clone)]
pub enum Cause {
    Crash,
    Freeze,
    Straggler,
    Slow(Duration),
    /// The ranks on the side of the fault plan's rank, with that one first.
    Partition(Vec<usize>),
    CutLink(usize),
    BreakLink(usize),
    RefuseConnection(usize),
    RefuseSends,
    RefuseMemory,
    /// The rank makes this call instead.
    Disagreement(CallSpec),
    Abort,
}

/// What a rank does after its first error.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reaction {
    Leave,
    /// It keeps its groups, and makes no more calls.
    Stay,
    Shrink,
}

impl Cause {
    pub const NAMES: [&str; 12] = [
        "crash",
        "freeze",
        "straggler",
        "slow rank",
        "partition",
        "cut link",
        "broken link",
        "refused connection",
        "refused sends",
        "refused memory",
        "disagreement",
        "abort",
    ];

    pub fn name(&self) -> &'static str {
        Self::NAMES[match self {
            Self::Crash => 0,
            Self::Freeze => 1,
            Self::Straggler => 2,
            Self::Slow(_) => 3,
            Self::Partition(_) => 4,
            Self::CutLink(_) => 5,
            Self::BreakLink(_) => 6,
            Self::RefuseConnection(_) => 7,
            Self::RefuseSends => 8,
            Self::RefuseMemory => 9,
            Self::Disagreement(_) => 10,
            Self::Abort => 11,
        }]
    }
}

impl FaultPlan {
    /// The simulator's part in it. A disagreement and an abort are the rank's own doing.
    pub fn fault(&self) -> Option<Fault> {
        let rank = self.rank;
        let fault = match &self.cause {
            Cause::Crash => Fault::crash(rank),
            Cause::Freeze => Fault::freeze(rank),
            Cause::Straggler => Fault::straggler(rank),
            Cause::Slow(delay) => Fault::slow(rank, *delay),
            Cause::Partition(side) => Fault::partition(side.iter().copied()),
            Cause::CutLink(peer) => Fault::cut_link(rank, *peer),
            Cause::BreakLink(peer) => Fault::break_link(rank, *peer),
            Cause::RefuseConnection(peer) => Fault::refuse_connection(rank, *peer),
            Cause::RefuseSends => Fault::refuse_sends(rank),
            Cause::RefuseMemory => Fault::refuse_memory(rank),
            Cause::Disagreement(_) | Cause::Abort => return None,
        };
        Some(self.duration.into_iter().fold(fault.after_frames(self.depth), Fault::lasting))
    }
}

impl Scenario {
    /// The number of ranks in the job.
    pub fn ranks(&self) -> usize {
        self.ranks
    }

    /// A rank that has not finished by then hangs.
    pub(crate) fn time_limit(&self) -> Duration {
        200 * self.timeout
    }

    /// How long ranks wait for each other in `shrink`, and in a successor.
    pub(crate) fn shrink_timeout(&self) -> Duration {
        10 * self.timeout
    }

    /// The group of the step at which a fault begins.
    pub(crate) fn group_of(&self, plan: &FaultPlan) -> Option<usize> {
        let Moment::Step(step) = plan.moment else { return None };
        Some(self.steps[step].group)
    }

    /// Whether no call may fail because of this fault. Outages that heal may add up.
    pub(crate) fn is_harmless(&self, plan: &FaultPlan) -> bool {
        let is_short = |duration: &Duration| *duration < self.timeout;
        let total: Duration =
            self.faults.iter().filter_map(|it| it.duration.filter(is_short)).sum();
        matches!(plan.cause, Cause::Slow(_) | Cause::RefuseMemory)
            || plan.duration.is_some_and(|it| is_short(&it) && total <= self.timeout * 7 / 10)
    }
}

impl fmt::Display for CallSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.collective)?;
        if self.collective == Collective::Barrier {
            return Ok(());
        }
        write!(f, " of {}{}", if self.is_uneven { "up to " } else { "" }, self.len)?;
        if self.collective.is_rooted() {
            write!(f, ", root {}", self.root)?;
        }
        let notes = [
            (self.is_float, ", floats"),
            (self.collective.reduces() && self.op == Op::Max, ", max"),
            (self.collective.reduces() && self.op == Op::Average, ", average"),
            (self.is_in_place, ", in place"),
            (self.is_shared, ", shared buffers"),
        ];
        notes.iter().filter(|(applies, _)| *applies).try_for_each(|(_, note)| f.write_str(note))
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Collective(spec) => spec.fmt(f),
            Self::Messages(MessageSpec { distance, len, is_from_any }) => {
                let from = if *is_from_any { ", from any rank" } else { "" };
                write!(f, "messages of {len} to rank + {distance}{from}")
            }
            Self::Heap { len } => write!(f, "a heap, with a put and a get of {len}"),
            Self::Split => f.write_str("a split, and an all_reduce in each part"),
        }
    }
}

impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { ranks, ranks_per_node, frame_bytes, timeout, .. } = self;
        writeln!(
            f,
            "{ranks} ranks, {ranks_per_node} to a node, frames of {frame_bytes} bytes, timeout {timeout:?}"
        )?;
        if self.has_threads {
            writeln!(f, "with blocking calls and progress threads")?;
        }
        self.gpus.iter().try_for_each(|gpus| writeln!(f, "{gpus}"))?;
        for (number, Group { members, algorithm, is_strict }) in self.groups.iter().enumerate() {
            let algorithm = algorithm.map_or("any algorithm", Algorithm::name);
            let strict = if *is_strict { ", strict" } else { "" };
            writeln!(f, "group g{number}: ranks {members:?}, {algorithm}{strict}")?;
        }
        for (number, step) in self.steps.iter().enumerate() {
            write!(f, "step {number} on g{}: {}", step.group, step.action)?;
            if let Some((rank, pause)) = step.pause {
                write!(f, ", rank {rank} is {pause:?} late")?;
            }
            writeln!(f, "{}", if step.stays_in_flight { ", left in flight" } else { "" })?;
        }
        if self.faults.is_empty() {
            return writeln!(f, "no fault");
        }
        for (number, plan @ FaultPlan { rank, depth, .. }) in self.faults.iter().enumerate() {
            match plan.moment {
                Moment::Step(step) => {
                    write!(f, "fault {number}, from step {step} of rank {rank}: ")
                }
                Moment::Shrink(call) => {
                    write!(f, "fault {number}, from shrink {call} of rank {rank}: ")
                }
            }?;
            match (plan.fault(), &plan.cause) {
                (Some(fault), _) => writeln!(f, "{fault}"),
                (_, Cause::Disagreement(spec)) => writeln!(f, "it calls {spec}"),
                _ => writeln!(f, "it aborts the group after {depth} µs"),
            }?;
        }
        let reaction = match self.reaction {
            Reaction::Leave => "leaves",
            Reaction::Stay => "stays, and makes no more calls",
            Reaction::Shrink => "shrinks g0 and goes on",
        };
        writeln!(f, "after an error, a rank {reaction}")
    }
}
