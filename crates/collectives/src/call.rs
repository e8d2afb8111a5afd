//! What a rank asks its group to do.

use std::fmt;
use std::sync::Arc;

use allfold_reduce::{DataType, Operator};

/// A kind of collective call.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u8)]
pub enum Collective {
    /// Every rank gets the reduction of all inputs.
    AllReduce,
    /// The root gets the reduction of all inputs.
    Reduce,
    /// Rank `r` gets block `r` of the reduction of all inputs.
    ReduceScatter,
    /// Every rank gets all inputs, in rank order.
    AllGather,
    /// The root gets all inputs, in rank order.
    Gather,
    /// Rank `r` gets block `r` of the root's input.
    Scatter,
    /// Every rank gets the root's input.
    Broadcast,
    /// Rank `r` gets block `r` of every input, in rank order.
    AllToAll,
    /// No rank returns before all have called.
    Barrier,
}

impl Collective {
    /// Every kind.
    pub const ALL: &[Self] = &[
        Self::AllReduce,
        Self::Reduce,
        Self::ReduceScatter,
        Self::AllGather,
        Self::Gather,
        Self::Scatter,
        Self::Broadcast,
        Self::AllToAll,
        Self::Barrier,
    ];

    /// The name of its method, such as `all_reduce`.
    pub fn name(self) -> &'static str {
        match self {
            Self::AllReduce => "all_reduce",
            Self::Reduce => "reduce",
            Self::ReduceScatter => "reduce_scatter",
            Self::AllGather => "all_gather",
            Self::Gather => "gather",
            Self::Scatter => "scatter",
            Self::Broadcast => "broadcast",
            Self::AllToAll => "all_to_all",
            Self::Barrier => "barrier",
        }
    }

    /// Whether it takes an operator.
    #[inline]
    pub fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce | Self::ReduceScatter)
    }

    /// Whether it takes a root.
    #[inline]
    pub fn is_rooted(self) -> bool {
        matches!(self, Self::Reduce | Self::Gather | Self::Scatter | Self::Broadcast)
    }

    /// Whether its input, and whether its output, has a block for each rank.
    #[inline]
    pub fn has_block_per_rank(self) -> (bool, bool) {
        match self {
            Self::ReduceScatter | Self::Scatter => (true, false),
            Self::AllGather | Self::Gather => (false, true),
            Self::AllToAll => (true, true),
            Self::AllReduce | Self::Reduce | Self::Broadcast | Self::Barrier => (false, false),
        }
    }
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// How a reduction combines elements.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Op {
    /// The sum. Integers wrap.
    Sum,
    /// The product. Integers wrap.
    Product,
    /// The least. NaN wins, and -0 is below +0.
    Min,
    /// The greatest. NaN wins, and +0 is above -0.
    Max,
    /// The sum divided by the number of ranks. Integers round toward zero.
    Average,
    /// Bitwise and, for integers.
    And,
    /// Bitwise or, for integers.
    Or,
    /// Bitwise exclusive or, for integers.
    Xor,
}

/// An [`Op`] without its data: the part that all ranks must agree on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum OpKind {
    Plain(Operator),
    Average,
}

impl Op {
    #[inline]
    pub(crate) fn kind(&self) -> OpKind {
        match self {
            Self::Sum => OpKind::Plain(Operator::Sum),
            Self::Product => OpKind::Plain(Operator::Product),
            Self::Min => OpKind::Plain(Operator::Min),
            Self::Max => OpKind::Plain(Operator::Max),
            Self::And => OpKind::Plain(Operator::And),
            Self::Or => OpKind::Plain(Operator::Or),
            Self::Xor => OpKind::Plain(Operator::Xor),
            Self::Average => OpKind::Average,
        }
    }
}

impl OpKind {
    /// The operator that its kernel applies.
    pub fn operator(self) -> Operator {
        match self {
            Self::Plain(operator) => operator,
            Self::Average => Operator::Sum,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Plain(operator) => operator.name(),
            Self::Average => "average",
        }
    }

    fn code(self) -> u8 {
        match self {
            Self::Plain(operator) => operator as u8,
            Self::Average => 32,
        }
    }
}

/// The part of a call that every rank must give alike.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Call {
    pub collective: Collective,
    pub data_type: DataType,
    pub op: OpKind,
    pub root: u32,
    /// Elements in one block, or in the whole buffer if it has no block per rank.
    pub count: usize,
}

impl Call {
    /// A hash of the call that is the same on every machine.
    pub fn signature(&self, algorithm: u8) -> u64 {
        let small = [self.collective as u8, self.data_type as u8, self.op.code(), algorithm];
        let fields = u64::from(u32::from_le_bytes(small)) << 32 | u64::from(self.root);
        mix(mix(fields) ^ self.count as u64)
    }
}

/// SplitMix64's finaliser: a bijection in which every input bit affects every output bit.
#[inline]
pub(crate) fn mix(word: u64) -> u64 {
    let word = word.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let word = (word ^ (word >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let word = (word ^ (word >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ (word >> 31)
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}(", self.collective)?;
        if self.collective.reduces() {
            write!(f, "{}, ", self.op.name())?;
        }
        if self.collective != Collective::Barrier {
            write!(f, "{} x {}", self.data_type, self.count)?;
        }
        if self.collective.is_rooted() {
            write!(f, ", root {}", self.root)?;
        }
        f.write_str(")")
    }
}

/// Hears how a call that nobody blocks on ended. It keeps that call's buffers alive.
pub trait Completion: Send + Sync {
    /// Called once, when nothing touches the buffers any more, and with no lock held.
    fn complete(self: Arc<Self>, result: allfold_transport_core::Result<()>);
}
