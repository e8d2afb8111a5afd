//! Schedules: what one rank does in one collective, whatever the sizes.
//!
//! Buffers are cut into *blocks*. A *step* combines its sources, in order, and writes the result to
//! each of its destinations. A source that is a peer is a receive, and a destination that is a peer
//! is a send, so one step can receive, reduce and send on without a copy between.
//!
//! Steps too long for one frame run in *fragments*. *Rounds* run one after another. Within a round,
//! the first fragment passes through every step in order, then the second, and so on. A step with
//! a *lag* runs that many fragments behind, which gives its sources time to arrive.
//!
//! `layout` places the blocks in a call's buffers, `lower` turns the steps into actions on bytes,
//! and `order` finds the dependencies between actions that complete late. `phases` groups actions for
//! a kernel that runs them by itself.

mod layout;
#[expect(missing_docs, reason = "it is public only for `allfold-engine`")]
mod lower;
#[expect(missing_docs, reason = "it is public only for `allfold-engine`")]
mod order;
pub(crate) mod phases;

use allfold_in_network::Pattern;

pub(crate) use self::layout::Layout;
pub use self::lower::{Action, Batch, Chunking, Cursor};
pub(crate) use self::lower::{ActionKind, Arg, Location, Program};
pub use self::order::{Access, Order};

/// One of a rank's buffers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Buffer {
    /// The caller's input, which is never written. In place, it is part or all of the output.
    Input,
    /// The caller's output.
    Output,
    /// Temporary memory, cut like the larger of the two. It needs a [`Schedule::striped`].
    Scratch,
    /// A widened or scaled copy of a stripe of the input. Only the library's rewriting names it.
    #[doc(hidden)]
    Staging,
}

impl Buffer {
    pub(crate) const COUNT: usize = 4;

    /// One block of this buffer.
    pub fn block(self, index: impl Into<Index>) -> Blocks {
        self.blocks(index, 1)
    }

    /// `count` consecutive blocks from `first`, wrapping around at the buffer's end.
    pub fn blocks(self, first: impl Into<Index>, count: usize) -> Blocks {
        Blocks { buffer: self, first: first.into(), count, run: count.max(1), period: count.max(1) }
    }
}

/// A rank or block number that may change with each iteration of a loop.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Index {
    start: usize,
    stride: usize,
    modulus: usize,
    offset: usize,
}

impl Index {
    /// `start + iteration * stride`, modulo `modulus`.
    pub fn cycle(start: usize, stride: isize, modulus: usize) -> Self {
        let stride = stride.checked_rem_euclid(modulus as isize).unwrap_or(0) as usize;
        Self { start: start.checked_rem(modulus).unwrap_or(0), stride, modulus, offset: 0 }
    }

    /// `offset + self`.
    #[must_use]
    pub(crate) fn plus(self, offset: usize) -> Self {
        Self { offset: self.offset.saturating_add(offset), ..self }
    }

    /// What `at` gives, unless that has no meaning.
    pub(crate) fn checked_at(self, iteration: usize) -> Option<usize> {
        let position = iteration.checked_mul(self.stride)?.checked_add(self.start)?;
        position.checked_rem(self.modulus)?.checked_add(self.offset)
    }

    pub(crate) fn at(self, iteration: usize) -> usize {
        let position = match self.stride {
            0 => self.start,
            stride => (self.start + iteration * stride) % self.modulus,
        };
        self.offset + position
    }
}

impl From<usize> for Index {
    fn from(fixed: usize) -> Self {
        Self { start: 0, stride: 0, modulus: 1, offset: fixed }
    }
}

/// Some blocks of a buffer, treated as one run of elements.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Blocks {
    pub(crate) buffer: Buffer,
    pub(crate) first: Index,
    pub(crate) count: usize,
    pub(crate) run: usize,
    pub(crate) period: usize,
}

impl Blocks {
    /// The same number of blocks, taken `run` at a time at the start of every `period`.
    /// This needs a buffer with a block per rank.
    #[must_use]
    pub(crate) fn strided(self, run: usize, period: usize) -> Self {
        Self { run, period, ..self }
    }
}

/// A source or destination of a step: a [`peer`](Self::peer), or this rank's [`Blocks`] by `into`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Operand {
    /// This rank's memory.
    #[doc(hidden)]
    Local(Blocks),
    /// A message from or to this rank of the group.
    #[doc(hidden)]
    Peer(Index),
    /// The input or output of a rank whose `Step::publish` has been awaited.
    #[doc(hidden)]
    Window(Index, Blocks),
}

impl Operand {
    /// A message from or to `rank`.
    pub fn peer(rank: impl Into<Index>) -> Self {
        Self::Peer(rank.into())
    }

    pub(crate) fn blocks(&self) -> Option<&Blocks> {
        match self {
            Self::Local(blocks) | Self::Window(_, blocks) => Some(blocks),
            Self::Peer(_) => None,
        }
    }
}

impl From<Blocks> for Operand {
    fn from(blocks: Blocks) -> Self {
        Self::Local(blocks)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum StepKind {
    Combine,
    Publish,
    AwaitWindow,
    /// Copies from the input to the staging buffer, or from there to the output.
    Convert,
    /// Tells the aggregator of a call with contributions as long as the step's blocks.
    Declare(Offloaded),
    /// Sends the aggregator such a contribution.
    Contribute,
}

/// A call among the members of one session with an aggregator.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[expect(missing_docs, reason = "it is public only for `allfold-engine`")]
pub struct Offloaded {
    pub pattern: Pattern,
    pub members: u32,
    pub root: u32,
}

/// One thing that a rank does.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Step {
    pub(crate) kind: StepKind,
    pub(crate) sources: Vec<Operand>,
    pub(crate) destinations: Vec<Operand>,
    pub(crate) lag: usize,
    pub(crate) finishes: bool,
    pub(crate) moves_results: bool,
}

impl Step {
    /// Reduces up to 16 sources into up to 16 destinations; one source is copied.
    ///
    /// Sources pair up in a fixed tree: `(a + b) + c`, `(a + b) + (c + d)` and so on. The step's
    /// length is that of its blocks. With no blocks it is an empty message, a signal.
    pub fn combine(
        sources: impl IntoIterator<Item = Operand>,
        destinations: impl IntoIterator<Item = Operand>,
    ) -> Self {
        Self {
            kind: StepKind::Combine,
            sources: sources.into_iter().collect(),
            destinations: destinations.into_iter().collect(),
            lag: 0,
            finishes: false,
            moves_results: false,
        }
    }

    /// Copies blocks within this rank.
    pub fn copy(from: Blocks, to: Blocks) -> Self {
        Self::combine([from.into()], [to.into()])
    }

    /// Sends blocks to a rank.
    pub fn send(blocks: Blocks, to: impl Into<Index>) -> Self {
        Self::combine([blocks.into()], [Operand::peer(to)])
    }

    /// Receives blocks from a rank.
    pub fn receive(from: impl Into<Index>, blocks: Blocks) -> Self {
        Self::combine([Operand::peer(from)], [blocks.into()])
    }

    /// Sends an empty message.
    pub fn signal(to: impl Into<Index>) -> Self {
        Self::combine([], [Operand::peer(to)])
    }

    /// Waits for an empty message.
    pub fn wait(from: impl Into<Index>) -> Self {
        Self::combine([Operand::peer(from)], [])
    }

    /// Lets a rank use this rank's input and output as windows, until this rank's last step.
    pub(crate) fn publish(to: impl Into<Index>) -> Self {
        Self { kind: StepKind::Publish, ..Self::signal(to) }
    }

    /// Waits for a rank to publish its windows.
    pub(crate) fn await_window(from: impl Into<Index>) -> Self {
        Self { kind: StepKind::AwaitWindow, ..Self::wait(from) }
    }

    /// Runs the step `fragments` behind the start of its round.
    #[must_use]
    pub fn lagging(self, fragments: usize) -> Self {
        Self { lag: fragments, ..self }
    }

    /// Says whether this step adds the last contribution. Each element of a reduction must pass
    /// through one such step, because an average is divided there.
    #[must_use]
    pub fn finishing(self, finishes: bool) -> Self {
        Self { finishes, ..self }
    }

    /// Says that in an all-reduce this step moves only finished results, which need no wider type.
    #[must_use]
    pub(crate) fn moving_results(self) -> Self {
        Self { moves_results: true, ..self }
    }

    /// The first operand that is memory, which gives the step its length.
    pub(crate) fn blocks(&self) -> Option<&Blocks> {
        self.operands().find_map(Operand::blocks)
    }

    pub(crate) fn operands(&self) -> impl Iterator<Item = &Operand> {
        self.sources.iter().chain(&self.destinations)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Loop {
    pub iterations: usize,
    pub steps: Vec<Step>,
}

/// Steps whose fragments are interleaved.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Round {
    pub(crate) loops: Vec<Loop>,
}

impl Round {
    /// Adds a step.
    pub fn step(&mut self, step: Step) -> &mut Self {
        self.repeat(1, [step])
    }

    /// Adds steps, in order.
    pub fn steps(&mut self, steps: impl IntoIterator<Item = Step>) -> &mut Self {
        self.repeat(1, steps)
    }

    /// Adds a loop over `steps`, whose indices move on with each of its iterations.
    pub fn repeat(
        &mut self,
        iterations: usize,
        steps: impl IntoIterator<Item = Step>,
    ) -> &mut Self {
        let steps: Vec<_> = steps.into_iter().collect();
        if iterations > 0 && !steps.is_empty() {
            self.loops.push(Loop { iterations, steps });
        }
        self
    }
}

/// What one rank does in one collective.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Schedule {
    pub(crate) parts: usize,
    pub(crate) striped: bool,
    pub(crate) rounds: Vec<Round>,
}

impl Schedule {
    /// An empty schedule. A buffer with no block per rank is cut into `parts` blocks in an
    /// all-reduce, a reduce or a broadcast, and is one block otherwise.
    pub fn new(parts: usize) -> Self {
        Self { parts, striped: false, rounds: Vec::new() }
    }

    /// Runs the whole schedule on one stripe of the data after another, so that scratch memory is
    /// bounded and stays in the cache. Every rank's schedule must say so, or none.
    #[must_use]
    pub fn striped(self) -> Self {
        Self { striped: true, ..self }
    }

    /// Starts the next round.
    pub fn round(&mut self) -> &mut Round {
        self.rounds.push(Round::default());
        let last = self.rounds.len() - 1;
        &mut self.rounds[last]
    }

    pub(crate) fn steps(&self) -> impl Iterator<Item = &Step> {
        self.rounds.iter().flat_map(|round| &round.loops).flat_map(|looped| &looped.steps)
    }
}
