//! The algorithms, one file each. An algorithm is a pure function from a [`Context`] to a schedule.
//!
//! They share [`team`] (subsets of ranks), [`vertex`] (steps on any tree) and [`cost`] (the cost
//! model). [`partial`] picks the type of partial results, and `peers` counts connections.
//!
//! The *fixed tree* is the order of additions in a reproducible group. It splits a run of ranks at
//! the largest power of two below its length: `((0 + 1) + (2 + 3)) + 4`.
//!
//! To add an algorithm:
//!
//! 1. Write its file, like `ring.rs`, with a `schedule` and a `cost`. `cost` returns `None` for the
//!    calls that the algorithm cannot do, and otherwise decides when it is chosen.
//! 2. Add a variant at the end of [`Algorithm`], because ranks send each other the discriminant.
//! 3. Add it to `descriptor`, to `most_peers` in `peers.rs`, and to [`Algorithm::ALL`]. The compiler
//!    does not check `ALL`, and the planner and the tests see only what is in it.
//! 4. If it cannot follow the fixed tree, list it in the repository's `tests/suite/cases/setting.rs`.

mod binomial;
mod bruck;
mod circulant;
mod cost;
mod direct;
mod dissemination;
mod halving_doubling;
mod in_network;
mod one_shot;
mod pairwise;
mod partial;
mod peers;
mod pipeline;
mod recursive_doubling;
mod ring;
pub(crate) mod shared_window;
mod team;
mod tree;
mod two_level;
mod vertex;

use std::fmt;
use std::str::FromStr;

use allfold_transport_core::{Error, ErrorKind};

use self::cost::{Cost, Links};
pub use self::in_network::shards;
pub use self::partial::Partial;
pub use self::peers::{most_peers, peers};
use crate::call::Collective;
use crate::schedule::{Index, Schedule};
use crate::topology::Topology;

/// A way to carry out a collective.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u8)]
pub enum Algorithm {
    /// Every rank sends all its data to every other. One hop, for small data and up to 16 ranks.
    OneShot,
    /// Each block goes straight to the rank that needs it. It reduces on up to 16 ranks.
    Direct,
    /// Ranks of one host work in each other's shared buffers. Other buffers go by `Direct`.
    SharedWindow,
    /// Fragments follow each other along a chain of ranks, from the root or to it.
    Pipeline,
    /// Blocks travel around a ring: the fewest bytes, and the most hops.
    Ring,
    /// Two binary trees each carry half of the data, fragment by fragment.
    Tree,
    /// A tree in which the ranks reached double with each hop. It reduces for any group.
    Binomial,
    /// Partners swap all their data, at distances 1, 2, 4 and so on.
    RecursiveDoubling,
    /// Partners swap halves, quarters and so on to reduce, and the same in reverse to gather.
    HalvingDoubling,
    /// The bytes of a ring in a logarithmic number of hops, for any number of ranks.
    Circulant,
    /// An all-to-all in a logarithmic number of hops, for small blocks.
    Bruck,
    /// An all-to-all in which each rank swaps with one partner at a time.
    Pairwise,
    /// Ranks work within their nodes, so that the data crosses the network once for each node.
    TwoLevel,
    /// A barrier by signals at distances 1, 2, 4 and so on.
    Dissemination,
    /// An aggregator combines the data, in a group that has been granted [offload](crate::Offload).
    InNetwork,
}

/// All that an algorithm knows: which rank it plans for, in which group, for which collective.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Context<'a> {
    pub collective: Collective,
    pub rank: usize,
    pub ranks: usize,
    /// Zero for a collective without a root.
    pub root: usize,
    /// The blocks have lengths of their own, so an operand may span only one. In a gather, a
    /// scatter or an all-to-all, a rank knows only the lengths that it starts or ends with.
    pub uneven: bool,
    /// A reduction must follow the fixed tree over the rank numbers.
    pub reproducible: bool,
    pub topology: &'a Topology,
}

impl<'a> Context<'a> {
    /// Rank 0 in an even call with root 0, in a group that is not reproducible.
    pub fn new(collective: Collective, topology: &'a Topology) -> Self {
        let ranks = topology.ranks;
        Self { collective, rank: 0, ranks, root: 0, uneven: false, reproducible: false, topology }
    }

    /// The rank `distance` after this one, which may be negative, around the ring.
    pub fn neighbour(&self, distance: isize) -> usize {
        (self.rank as isize + distance).rem_euclid(self.ranks as isize) as usize
    }

    /// The ranks from `distance` after this one, moving by `stride` with each iteration.
    pub fn strided(&self, distance: isize, stride: isize) -> Index {
        Index::cycle(self.neighbour(distance), stride, self.ranks)
    }

    /// The part of a buffer with a block per rank that belongs to the other ranks.
    pub fn remote_fraction(&self) -> f64 {
        (self.ranks - 1) as f64 / self.ranks as f64
    }

    /// Whether the collective is a reduction that must follow the fixed tree.
    pub fn needs_fixed_tree(&self) -> bool {
        self.reproducible && self.collective.reduces()
    }

    /// Every other rank, starting with the next so that ranks do not all pick the same first.
    pub fn others(&self) -> impl Iterator<Item = usize> {
        (1..self.ranks).map(|distance| self.neighbour(distance as isize))
    }
}

/// An algorithm's name, and the `cost` and the `schedule` of its file.
type Descriptor = (&'static str, fn(&Context) -> Option<Cost>, fn(&Context) -> Schedule);

impl Algorithm {
    /// Every algorithm. Where two cost the same, the earlier is chosen.
    pub const ALL: &[Self] = &[
        Self::OneShot,
        Self::Direct,
        Self::SharedWindow,
        Self::Pipeline,
        Self::Ring,
        Self::Tree,
        Self::Binomial,
        Self::RecursiveDoubling,
        Self::HalvingDoubling,
        Self::Circulant,
        Self::Bruck,
        Self::Pairwise,
        Self::TwoLevel,
        Self::Dissemination,
        Self::InNetwork,
    ];

    fn descriptor(self) -> Descriptor {
        match self {
            Self::OneShot => ("one-shot", one_shot::cost, one_shot::schedule),
            Self::Direct => ("direct", direct::cost, direct::schedule),
            Self::SharedWindow => ("shared-window", shared_window::cost, shared_window::schedule),
            Self::Ring => ("ring", ring::cost, ring::schedule),
            Self::Pipeline => ("pipeline", pipeline::cost, pipeline::schedule),
            Self::Tree => ("tree", tree::cost, tree::schedule),
            Self::Binomial => ("binomial", binomial::cost, binomial::schedule),
            Self::RecursiveDoubling => {
                ("recursive-doubling", recursive_doubling::cost, recursive_doubling::schedule)
            }
            Self::HalvingDoubling => {
                ("halving-doubling", halving_doubling::cost, halving_doubling::schedule)
            }
            Self::Circulant => ("circulant", circulant::cost, circulant::schedule),
            Self::Bruck => ("bruck", bruck::cost, bruck::schedule),
            Self::Pairwise => ("pairwise", pairwise::cost, pairwise::schedule),
            Self::TwoLevel => ("two-level", two_level::cost, two_level::schedule),
            Self::InNetwork => ("in-network", in_network::cost, in_network::schedule),
            Self::Dissemination => ("dissemination", dissemination::cost, dissemination::schedule),
        }
    }

    /// Its name in options and flags, such as `recursive-doubling`.
    pub fn name(self) -> &'static str {
        self.descriptor().0
    }

    /// What the collective costs, or `None` if the algorithm cannot do it. It does not depend on
    /// the context's rank or root.
    pub(crate) fn cost(self, ctx: &Context) -> Option<Cost> {
        self.descriptor().1(ctx)
    }

    /// Called only for two or more ranks, and only where there is a `cost`.
    pub(crate) fn schedule(self, ctx: &Context) -> Schedule {
        self.descriptor().2(ctx)
    }

    /// Whether a reproducible group can force it: in this group it either follows the fixed tree
    /// in some reduction, or does none.
    pub(crate) fn can_be_reproducible(self, topology: &Topology) -> bool {
        let reduces = |reproducible| {
            Collective::ALL.iter().filter(|each| each.reduces()).any(|&collective| {
                let ctx = Context { reproducible, ..Context::new(collective, topology) };
                self.cost(&ctx).is_some()
            })
        };
        self != Self::InNetwork && (reduces(true) || !reduces(false))
    }

    /// Whether no message of any rank has more than one block.
    pub(crate) fn sends_single_blocks(self) -> bool {
        use Algorithm::*;
        matches!(self, OneShot | Direct | Pipeline | Ring | Tree | Pairwise | Dissemination)
    }

    /// Whether one step adds all the contributions, so that no partial result is stored or sent.
    pub(crate) fn reduces_in_one_step(self) -> bool {
        matches!(self, Self::OneShot | Self::Direct | Self::SharedWindow)
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Algorithm {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let name = text.trim().to_ascii_lowercase().replace('_', "-");
        Self::ALL.iter().copied().find(|algorithm| algorithm.name() == name).ok_or_else(|| {
            let known: Vec<_> = Self::ALL.iter().map(|algorithm| algorithm.name()).collect();
            let message = format!("{text:?} is not an algorithm; choose from {}", known.join(", "));
            Error::new(ErrorKind::InvalidArgument, message)
        })
    }
}

/// The distances 1, 2, 4, ... below `ranks`.
pub fn doublings(ranks: usize) -> impl DoubleEndedIterator<Item = usize> + Clone {
    (0..log2_ceil(ranks)).map(|bit| 1 << bit)
}

pub fn log2_ceil(ranks: usize) -> usize {
    ranks.next_power_of_two().ilog2() as usize
}
