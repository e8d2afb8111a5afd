//! What can go wrong in a simulated cluster, and when.

use std::fmt;
use std::time::Duration;

use allfold_transport_core::{Error, ErrorKind, Result};

use crate::Rng;

/// A partition lists no more ranks than the largest simulation has.
const MOST_LISTED: usize = 1 << 16;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Harm {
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
pub(crate) enum Onset {
    At(Duration),
    AfterFrames(u64),
}

/// Something that goes wrong. It begins at once and never heals, unless you say otherwise.
#[derive(Debug, Clone, PartialEq, Eq)]
#[must_use]
pub struct Fault {
    pub(crate) rank: usize,
    pub(crate) harm: Harm,
    pub(crate) onset: Onset,
    pub(crate) duration: Option<Duration>,
}

impl Fault {
    fn new(rank: usize, harm: Harm) -> Self {
        Self { rank, harm, onset: Onset::AfterFrames(0), duration: None }
    }

    /// The rank is killed. It sends no farewell, and its frames in flight may be lost.
    pub fn crash(rank: usize) -> Self {
        Self::new(rank, Harm::Crash)
    }

    /// Nothing of the rank runs, as after `SIGSTOP`. Its links stay open.
    pub fn freeze(rank: usize) -> Self {
        Self::new(rank, Harm::Freeze)
    }

    /// The rank's own code does not run. Its calls in flight go on, and it answers heartbeats.
    pub fn straggler(rank: usize) -> Self {
        Self::new(rank, Harm::Straggle)
    }

    /// The rank's own code resumes `delay` late from everything that it awaits.
    pub fn slow(rank: usize, delay: Duration) -> Self {
        Self::new(rank, Harm::Slow(delay))
    }

    /// Every link between these ranks and the rest is [cut](Self::cut_link).
    pub fn partition(ranks: impl IntoIterator<Item = usize>) -> Self {
        let side: Vec<_> = ranks.into_iter().take(MOST_LISTED + 1).collect();
        Self::new(side.first().copied().unwrap_or(0), Harm::Partition(side))
    }

    /// The link goes silent, and neither end is told. If it heals, what was sent arrives.
    pub fn cut_link(rank: usize, peer: usize) -> Self {
        Self::new(rank, Harm::CutLink(peer))
    }

    /// The link ends, as when a connection is reset. Both ends are told once it is in use.
    pub fn break_link(rank: usize, peer: usize) -> Self {
        Self::new(rank, Harm::BreakLink(peer))
    }

    /// The link ends if it is first used while this lasts. One that is in use is not affected.
    pub fn refuse_connection(rank: usize, peer: usize) -> Self {
        Self::new(rank, Harm::RefuseConnection(peer))
    }

    /// The rank finds no room on any link. It still runs and receives.
    pub fn refuse_sends(rank: usize) -> Self {
        Self::new(rank, Harm::RefuseSends)
    }

    /// The rank cannot allocate memory that it shares with its node.
    pub fn refuse_memory(rank: usize) -> Self {
        Self::new(rank, Harm::RefuseMemory)
    }

    /// A fault of any kind among `ranks` ranks, of which there must be two or more. It begins
    /// within its rank's first `frames` frames. Half of those that can heal do so within a second.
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
        let heals = fault.can_heal() && rng.chance(0.5);
        let duration = heals.then(|| Duration::from_millis(1 + rng.below(1000)));
        Self { duration, ..fault.after_frames(rng.below(frames)) }
    }

    /// Begins at this virtual time, or at once if that has passed.
    pub fn at(self, time: Duration) -> Self {
        Self { onset: Onset::At(time), ..self }
    }

    /// Begins once the rank that was named first has sent this many more frames.
    pub fn after_frames(self, frames: u64) -> Self {
        Self { onset: Onset::AfterFrames(frames), ..self }
    }

    /// Heals this long after it began. A crash and a broken link cannot heal.
    pub fn lasting(self, duration: Duration) -> Self {
        Self { duration: Some(duration), ..self }
    }

    /// Checks that this can happen among `ranks` ranks.
    #[doc(hidden)]
    pub fn validate(&self, ranks: usize) -> Result<()> {
        let others = match &self.harm {
            Harm::Partition(side) => side,
            Harm::CutLink(peer) | Harm::BreakLink(peer) | Harm::RefuseConnection(peer) => {
                std::slice::from_ref(peer)
            }
            _ => &[],
        };
        if others.len() > MOST_LISTED {
            let message = format!("a partition lists more than {MOST_LISTED} ranks");
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        let problem = if others.iter().chain([&self.rank]).any(|&rank| rank >= ranks) {
            format!("its ranks must be below {ranks}")
        } else if self.harm == Harm::Partition(Vec::new()) {
            "a partition needs a rank".to_owned()
        } else if others == [self.rank] && !matches!(self.harm, Harm::Partition(_)) {
            "a link joins two different ranks".to_owned()
        } else if self.duration.is_some() && !self.can_heal() {
            "it cannot heal, so leave out `lasting`".to_owned()
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::InvalidArgument, format!("the fault \"{self}\": {problem}")))
    }

    fn can_heal(&self) -> bool {
        !matches!(self.harm, Harm::Crash | Harm::BreakLink(_))
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rank = self.rank;
        match &self.harm {
            Harm::Crash => write!(f, "rank {rank} crashes"),
            Harm::Freeze => write!(f, "rank {rank} freezes"),
            Harm::Straggle => write!(f, "rank {rank} straggles"),
            Harm::Slow(delay) => write!(f, "rank {rank} resumes {delay:?} late from each wait"),
            Harm::Partition(side) => write!(f, "ranks {side:?} are cut off"),
            Harm::CutLink(peer) => write!(f, "the link from rank {rank} to {peer} goes silent"),
            Harm::BreakLink(peer) => write!(f, "the link from rank {rank} to {peer} breaks"),
            Harm::RefuseConnection(peer) => write!(f, "rank {rank} cannot connect to {peer}"),
            Harm::RefuseSends => write!(f, "rank {rank} cannot send"),
            Harm::RefuseMemory => write!(f, "rank {rank} cannot allocate shared memory"),
        }?;
        match self.onset {
            Onset::At(time) => write!(f, " at {time:?}")?,
            Onset::AfterFrames(0) => {}
            Onset::AfterFrames(frames) => write!(f, " after frame {frames}")?,
        }
        self.duration.map_or(Ok(()), |duration| write!(f, " for {duration:?}"))
    }
}
