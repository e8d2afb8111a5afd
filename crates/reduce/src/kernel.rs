//! The choice of loops for a type, an operator and an instruction set.

use std::num::NonZeroU32;

use half::{bf16, f16};

use crate::lanes::{And, Max, Min, Or, Product, Sum, Xor};
use crate::pair::PairFn;
use crate::targets::{Entries, for_isa};
use crate::tree::TreeFn;
use crate::{Average, DataType, Finish, Isa, MAX_OPERANDS, Operands, Operator, f8e4m3, f8e5m2};

/// One operator on one type, ready to be run by a [`Compute`](crate::Compute).
#[derive(Clone, Copy, Debug)]
pub struct Kernel {
    pair: Option<PairFn>,
    tree: TreeFn,
    data_type: DataType,
    operator: Operator,
    isa: Isa,
}

impl Kernel {
    /// The fastest kernel for this CPU, or `None` for a bitwise operator on floats.
    #[inline]
    pub fn new(data_type: DataType, operator: Operator) -> Option<Self> {
        Self::with_isa(data_type, operator, Isa::best())
    }

    /// Like [`new`](Self::new) for a given instruction set, and also `None` if this CPU lacks it.
    pub fn with_isa(data_type: DataType, operator: Operator, isa: Isa) -> Option<Self> {
        if !isa.is_available() {
            return None;
        }
        let tree = for_isa!(isa, choose_tree(data_type, operator))?;
        let pair = for_isa!(isa, choose_pair(data_type, operator));
        Some(Self { pair, tree, data_type, operator, isa })
    }

    /// The type of the elements.
    pub const fn data_type(self) -> DataType {
        self.data_type
    }

    /// How the elements are combined.
    pub const fn operator(self) -> Operator {
        self.operator
    }

    /// # Safety
    ///
    /// See [`Compute::reduce`](crate::Compute::reduce).
    #[inline]
    pub(crate) unsafe fn run(self, operands: &Operands<'_>, finish: Finish) {
        debug_assert!((1..=MAX_OPERANDS).contains(&operands.sources.len()));
        debug_assert!((1..=MAX_OPERANDS).contains(&operands.destinations.len()));
        debug_assert!(operands.bytes.is_multiple_of(self.data_type.size()));

        // SAFETY: the caller lends valid operands, and `with_isa` saw that the CPU runs the loops.
        unsafe {
            if let Some(count) = finish.divisor
                && self.operator == Operator::Sum
            {
                self.average(operands, count);
            } else if let Some(pair) = self.pair
                && let [a, b] = *operands.sources
                && let [first @ second] | [first, second] = *operands.destinations
                && operands.streamed == 0
            {
                pair(a, b, first, second, operands.bytes);
            } else {
                (self.tree)(operands, finish, self.data_type.size());
            }
        }
    }

    /// # Safety
    ///
    /// As for `run`.
    unsafe fn average(self, operands: &Operands<'_>, count: NonZeroU32) {
        let Self { data_type, isa, .. } = self;
        // SAFETY: as in `run`.
        unsafe {
            match for_isa!(isa, choose_average(data_type)) {
                Some(floats) => floats(operands, Finish { divisor: Some(count) }, data_type.size()),
                None => Average { data_type, count }.of_integers(operands),
            }
        }
    }
}

/// Only the common sums are worth a second loop.
fn choose_pair<V: Entries>(data_type: DataType, operator: Operator) -> Option<PairFn> {
    use DataType::*;
    match (operator, data_type) {
        (Operator::Sum, I32 | U32) => Some(V::pair::<u32, Sum>()),
        (Operator::Sum, I64 | U64) => Some(V::pair::<u64, Sum>()),
        (Operator::Sum, F16) => Some(V::pair::<f16, Sum>()),
        (Operator::Sum, BF16) => Some(V::pair::<bf16, Sum>()),
        (Operator::Sum, F32) => Some(V::pair::<f32, Sum>()),
        (Operator::Sum, F64) => Some(V::pair::<f64, Sum>()),
        _ => None,
    }
}

fn choose_average<V: Entries>(data_type: DataType) -> Option<TreeFn> {
    match data_type {
        DataType::F16 => Some(V::average::<f16>()),
        DataType::BF16 => Some(V::average::<bf16>()),
        DataType::F32 => Some(V::average::<f32>()),
        DataType::F64 => Some(V::average::<f64>()),
        DataType::F8E4M3 => Some(V::average::<f8e4m3>()),
        DataType::F8E5M2 => Some(V::average::<f8e5m2>()),
        _ => None,
    }
}

/// Types share a loop where they can: wrapping ignores the sign, and bitwise operators the width.
fn choose_tree<V: Entries>(data_type: DataType, operator: Operator) -> Option<TreeFn> {
    macro_rules! by_type {
        ($combine:ty, $i8:ty, $i16:ty, $i32:ty, $i64:ty) => {
            match data_type {
                DataType::I8 => V::tree::<$i8, $combine>(),
                DataType::U8 => V::tree::<u8, $combine>(),
                DataType::I16 => V::tree::<$i16, $combine>(),
                DataType::U16 => V::tree::<u16, $combine>(),
                DataType::I32 => V::tree::<$i32, $combine>(),
                DataType::U32 => V::tree::<u32, $combine>(),
                DataType::I64 => V::tree::<$i64, $combine>(),
                DataType::U64 => V::tree::<u64, $combine>(),
                DataType::F16 => V::tree::<f16, $combine>(),
                DataType::BF16 => V::tree::<bf16, $combine>(),
                DataType::F32 => V::tree::<f32, $combine>(),
                DataType::F64 => V::tree::<f64, $combine>(),
                DataType::F8E4M3 => V::tree::<f8e4m3, $combine>(),
                DataType::F8E5M2 => V::tree::<f8e5m2, $combine>(),
            }
        };
    }
    Some(match operator {
        Operator::Sum => by_type!(Sum, u8, u16, u32, u64),
        Operator::Product => by_type!(Product, u8, u16, u32, u64),
        Operator::Min => by_type!(Min, i8, i16, i32, i64),
        Operator::Max => by_type!(Max, i8, i16, i32, i64),
        _ if data_type.is_float() => return None,
        Operator::And => V::tree::<u64, And>(),
        Operator::Or => V::tree::<u64, Or>(),
        Operator::Xor => V::tree::<u64, Xor>(),
    })
}
