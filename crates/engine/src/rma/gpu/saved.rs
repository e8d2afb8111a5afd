//! One-sided calls in graphs that need the engine at each replay.

use allfold_gpu_core::{Memcpy, SavedLaunch, Shape};

use super::tracker::CapturedOp;
use super::{Deferred, Staged, StreamOpKind};
use crate::stream::LaunchHandle;

/// What the engine does while it holds a call's stream.
#[derive(Clone, Copy)]
pub(crate) enum Holding {
    HostWait,
    DirectPut,
    Stage,
    Defer(Memcpy),
}

impl Holding {
    pub fn with_launch(self, launch: LaunchHandle) -> StreamOpKind {
        match self {
            Self::HostWait => StreamOpKind::HostWait(launch),
            Self::DirectPut => StreamOpKind::DirectPut(launch, None),
            Self::Stage => StreamOpKind::Stage(Staged::new(launch)),
            Self::Defer(copy) => StreamOpKind::Defer(Deferred::new(launch, copy, None)),
        }
    }
}

pub(crate) enum SavedOp {
    Launch(Box<dyn SavedLaunch>, Shape, Holding),
    KernelWait(CapturedOp),
}

impl SavedOp {
    pub fn holds_stream(&self) -> bool {
        matches!(self, Self::Launch(..))
    }

    /// Gives a replay that has reached it, once.
    pub fn take_replay(&mut self) -> Option<StreamOpKind> {
        match self {
            Self::Launch(launch, shape, holding) => {
                Some(holding.with_launch(LaunchHandle::new(launch.take_replay()?, shape, 1)))
            }
            Self::KernelWait(wait) => {
                wait.take_wait().then_some(StreamOpKind::ReplayedWait(wait.op))
            }
        }
    }
}
