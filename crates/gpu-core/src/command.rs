//! What a kernel is told to do.

use std::num::NonZeroU32;

use allfold_reduce::{MAX_OPERANDS, Operator};
use arrayvec::ArrayVec;

use crate::handles::Address;

/// One value for each source, or for each destination.
pub type Operands<T> = ArrayVec<T, MAX_OPERANDS>;

/// One pass from some sources to some destinations, with the bits that the CPU would give.
///
/// A destination equals another operand or does not overlap it. The default does nothing.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Command {
    /// In the order of the tree's leaves. A copy has one, at any alignment.
    pub sources: Operands<Address>,
    /// All get the same bytes.
    pub destinations: Operands<Address>,
    /// The length of each operand.
    pub bytes: usize,
    /// `None` for a copy. Otherwise operands are aligned for the launch's type.
    pub arithmetic: Option<Arithmetic>,
}

/// How a [`Command`] combines its sources.
#[derive(Debug, Clone, PartialEq)]
pub struct Arithmetic {
    /// Suits the type.
    pub operator: Operator,
    /// As in [`allfold_reduce::Finish`].
    pub divisor: Option<NonZeroU32>,
    /// None, or for each source the scale of an [`allfold_reduce::Conversion`] that comes first.
    pub factors: Operands<f64>,
    /// A scaled f16 or bf16 is kept as f32, and not rounded to its own type before it is added.
    pub wide: bool,
}

impl Command {
    /// A copy from one place to another.
    pub fn copy(to: Address, from: Address, bytes: usize) -> Self {
        let one = |address| [address].into_iter().collect();
        Self { sources: one(from), destinations: one(to), bytes, arithmetic: None }
    }
}
