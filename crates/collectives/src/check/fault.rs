//! What a check finds.

use std::fmt;

/// The ways in which a check can fail.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FaultKind {
    /// The check is past one of its stated limits.
    TooLarge,
    /// A schedule, or the check itself, asks for something that has no meaning.
    IllFormed,
    /// A step reads memory that nothing has written.
    Unwritten,
    /// An output lacks a block or a contribution.
    Dropped,
    /// An output has a contribution twice.
    Doubled,
    /// Data is in the wrong place, or is combined with data from another place.
    Misplaced,
    /// A reduction is not finished exactly once, after its last contribution.
    Finish,
    /// The order of additions differs between ranks, or from the fixed tree.
    Order,
    /// In place, an input is overwritten before it is read.
    InPlace,
    /// Two operands of a step overlap without being the same.
    Overlap,
    /// A window is used while it may not be published.
    #[doc(hidden)]
    Window,
    /// Two ranks use the same memory in no certain order, and one of them writes.
    #[doc(hidden)]
    Race,
    /// The two ends of a message disagree about it, or nobody receives it.
    Message,
    /// Some ranks wait for ever.
    Deadlock,
    /// A rank can leave a barrier before another has entered it.
    EarlyExit,
}

/// The first thing that a [`Check`](super::Check) found wrong.
///
/// Its message names the rank, the round, the step and the block. All count from zero, and steps
/// are numbered in the order that they were added to their round.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Fault {
    kind: FaultKind,
    message: String,
}

impl Fault {
    #[cold]
    pub(super) fn new(kind: FaultKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    /// Says where the fault lies.
    #[cold]
    pub(super) fn at(self, site: impl fmt::Display) -> Self {
        Self { message: format!("{site}: {}", self.message), ..self }
    }

    /// What kind of fault it is.
    pub fn kind(&self) -> FaultKind {
        self.kind
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Fault {}
