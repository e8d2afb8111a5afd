//! What can go wrong in a simulated cluster, and when.

use std::fmt;
use std::time::Duration;

use allfold_transport_core::{Error, ErrorKind, Result};

use self::FaultKind::*;
use crate::Rng;

/// A partition lists no more ranks than the largest simulation has.
const MAX_PARTITION_RANKS: usize = 1 << 16;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum FaultKind {
    Crash,
    Freeze,
    Straggle,
    Slow(Duration),
    /// The ranks on one side, of which the fault's rank is the first.
    Partition(Vec<usize>),
    CutLink(usize),
    BreakLink(usize),
    RefuseConnection(usize),
    RefuseSends,
    RefuseMemory,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Trigger {
    At(Duration),
    AfterFrames(u64),
}

/// Something that goes wrong. It begins at once and never heals, unless you say otherwise.
///
/// It names a process by the rank that it had at first, in whichever jobs it is by then.
#[derive(Debug, Clone, PartialEq, Eq)]
#[must_use]
pub struct Fault {
    pub(crate) rank: usize,
    pub(crate) kind: FaultKind,
    pub(crate) trigger: Trigger,
    pub(crate) duration: Option<Duration>,
}

impl Fault {
    fn new(rank: usize, kind: FaultKind) -> Self {
        Self { rank, kind, trigger: Trigger::AfterFrames(0), duration: None }
    }

    /// The rank is killed. It sends no close message, and its frames in flight may be lost.
    pub fn crash(rank: usize) -> Self {
        Self::new(rank, Crash)
    }

    /// Nothing of the rank runs, as after `SIGSTOP`. Its links stay open.
    pub fn freeze(rank: usize) -> Self {
        Self::new(rank, Freeze)
    }

    /// The rank's own code does not run. Its calls in flight go on, and it answers probes.
    pub fn straggler(rank: usize) -> Self {
        Self::new(rank, Straggle)
    }

    /// The rank's own code resumes `delay` late from everything that it awaits.
    pub fn slow(rank: usize, delay: Duration) -> Self {
        Self::new(rank, Slow(delay))
    }

    /// Every link between these ranks and the rest is [cut](Self::cut_link).
    pub fn partition(ranks: impl IntoIterator<Item = usize>) -> Self {
        let side: Vec<_> = ranks.into_iter().take(MAX_PARTITION_RANKS + 1).collect();
        Self::new(side.first().copied().unwrap_or(0), Partition(side))
    }

    /// The link goes silent, and neither end is told. If it heals, what was sent arrives.
    pub fn cut_link(rank: usize, peer: usize) -> Self {
        Self::new(rank, CutLink(peer))
    }

    /// The link ends for good, and both ends are told once it is in use. If this
    /// [lasts](Self::lasting) only a while, it is a reset after which the link resumes.
    pub fn break_link(rank: usize, peer: usize) -> Self {
        Self::new(rank, BreakLink(peer))
    }

    /// As [`break_link`](Self::break_link), unless the link is in use already.
    pub fn refuse_connection(rank: usize, peer: usize) -> Self {
        Self::new(rank, RefuseConnection(peer))
    }

    /// The rank finds no room on any link. It still runs and receives.
    pub fn refuse_sends(rank: usize) -> Self {
        Self::new(rank, RefuseSends)
    }

    /// The rank cannot allocate memory that it shares with its node.
    pub fn refuse_memory(rank: usize) -> Self {
        Self::new(rank, RefuseMemory)
    }

    /// A fault of any kind among `ranks` ranks, of which there must be two or more. It begins
    /// within its rank's first `frames` frames. Half of them heal within a second, but no crash does.
    pub fn seeded(seed: u64, ranks: usize, frames: u64) -> Self {
        let mut rng = Rng::new(seed);
        let count = ranks.clamp(2, usize::MAX / 2) as u64;
        let rank = rng.below(count) as usize;
        let peer = (rank + 1 + rng.below(count - 1) as usize) % count as usize;
        let fault = match rng.below(10) {
            0 => Self::crash(rank),
            1 => Self::freeze(rank),
            2 => Self::straggler(rank),
            3 => Self::slow(rank, Duration::from_millis(1 + rng.below(100))),
            4 => Self::partition(rank.min(peer)..rank.max(peer)),
            5 => Self::cut_link(rank, peer),
            6 => Self::break_link(rank, peer),
            7 => Self::refuse_connection(rank, peer),
            8 => Self::refuse_sends(rank),
            _ => Self::refuse_memory(rank),
        };
        let heals = fault.kind != Crash && rng.chance(0.5);
        let duration = heals.then(|| Duration::from_millis(1 + rng.below(1000)));
        Self { duration, ..fault.after_frames(rng.below(frames)) }
    }

    /// Begins at this virtual time, or at once if that has passed.
    pub fn at(self, time: Duration) -> Self {
        Self { trigger: Trigger::At(time), ..self }
    }

    /// Begins once the rank that was named first has sent this many more frames.
    pub fn after_frames(self, frames: u64) -> Self {
        Self { trigger: Trigger::AfterFrames(frames), ..self }
    }

    /// Heals this long after it began. After a crash, the rank's code then starts again as a
    /// newcomer, which gets its communicator once the others' `grow_async` admits it.
    pub fn lasting(self, duration: Duration) -> Self {
        Self { duration: Some(duration), ..self }
    }

    /// Checks that this can happen among `ranks` ranks.
    #[doc(hidden)]
    pub fn validate(&self, ranks: usize) -> Result<()> {
        let others = match &self.kind {
            Partition(side) => side,
            CutLink(peer) | BreakLink(peer) | RefuseConnection(peer) => std::slice::from_ref(peer),
            _ => &[],
        };
        if others.len() > MAX_PARTITION_RANKS {
            let message = format!("a partition lists more than {MAX_PARTITION_RANKS} ranks");
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        let problem = if others.iter().chain([&self.rank]).any(|&rank| rank >= ranks) {
            format!("its ranks must be below {ranks}")
        } else if self.kind == Partition(Vec::new()) {
            "a partition needs a rank".to_owned()
        } else if others == [self.rank] && !matches!(self.kind, Partition(_)) {
            "a link joins two different ranks".to_owned()
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::InvalidArgument, format!("the fault \"{self}\": {problem}")))
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rank = self.rank;
        match &self.kind {
            Crash => write!(f, "rank {rank} crashes"),
            Freeze => write!(f, "rank {rank} freezes"),
            Straggle => write!(f, "rank {rank} straggles"),
            Slow(delay) => {
                write!(f, "rank {rank} resumes {delay:?} late from each wait")
            }
            Partition(side) => write!(f, "ranks {side:?} are cut off"),
            CutLink(peer) => {
                write!(f, "the link from rank {rank} to {peer} goes silent")
            }
            BreakLink(peer) => write!(f, "the link from rank {rank} to {peer} breaks"),
            RefuseConnection(peer) => write!(f, "rank {rank} cannot connect to {peer}"),
            RefuseSends => write!(f, "rank {rank} cannot send"),
            RefuseMemory => write!(f, "rank {rank} cannot allocate shared memory"),
        }?;
        match self.trigger {
            Trigger::At(time) => write!(f, " at {time:?}")?,
            Trigger::AfterFrames(0) => {}
            Trigger::AfterFrames(frames) => write!(f, " after frame {frames}")?,
        }
        self.duration.map_or(Ok(()), |duration| write!(f, " for {duration:?}"))
    }
}
