//! Element types and operators, under the names that nccl-tests gives them.

use allfold::{DataType, Element, Op, bf16, f8e4m3, f8e5m2, f16};
use allfold_reduce::Operator;
use bytemuck::Pod;
use clap::ValueEnum;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Type {
    #[value(alias = "i8")]
    Int8,
    #[value(alias = "u8")]
    Uint8,
    #[value(alias = "i16")]
    Int16,
    #[value(alias = "u16")]
    Uint16,
    #[value(alias = "i32")]
    Int32,
    #[value(alias = "u32")]
    Uint32,
    #[value(alias = "i64")]
    Int64,
    #[value(alias = "u64")]
    Uint64,
    #[value(aliases = ["f16", "float16"])]
    Half,
    #[value(aliases = ["f32", "float32"])]
    Float,
    #[value(aliases = ["f64", "float64"])]
    Double,
    #[value(alias = "bf16")]
    Bfloat16,
    #[value(alias = "float8_e4m3fn")]
    F8e4m3,
    #[value(alias = "float8_e5m2")]
    F8e5m2,
}

/// Evaluates `$body` with `$T` standing for the Rust type that a [`Type`] names.
macro_rules! with_type {
    ($type:expr, $T:ident => $body:expr) => {
        $crate::types::with_type!(@match $type, $T, $body,
            Int8 i8, Uint8 u8, Int16 i16, Uint16 u16, Int32 i32, Uint32 u32, Int64 i64, Uint64 u64,
            Half allfold::f16, Float f32, Double f64, Bfloat16 allfold::bf16,
            F8e4m3 allfold::f8e4m3, F8e5m2 allfold::f8e5m2)
    };
    (@match $type:expr, $T:ident, $body:expr, $($variant:ident $rust:ty),*) => {
        match $type {
            $($crate::types::Type::$variant => {
                type $T = $rust;
                $body
            })*
        }
    };
}
pub(crate) use with_type;

impl Type {
    pub fn data_type(self) -> DataType {
        with_type!(self, T => T::TYPE)
    }

    pub fn bytes(self) -> usize {
        self.data_type().size()
    }

    pub fn is_float(self) -> bool {
        self.data_type().is_float()
    }
}

/// An element type, with what it takes to make exact test values of it.
pub trait Number: Element + Pod {
    /// Every whole number from zero to this one is exact.
    const EXACT_UP_TO: i64;
    const SIGNED: bool;

    /// Floats round to the nearest, integers towards zero.
    fn nearest(value: f64) -> Self;
}

macro_rules! numbers {
    ($($type:ty: $exact:expr, $signed:expr, $convert:expr;)*) => {$(
        impl Number for $type {
            const EXACT_UP_TO: i64 = $exact;
            const SIGNED: bool = $signed;

            fn nearest(value: f64) -> Self {
                $convert(value)
            }
        }
    )*};
}

numbers! {
    i8: 127, true, |value| value as i8;
    u8: 255, false, |value| value as u8;
    i16: 32_767, true, |value| value as i16;
    u16: 65_535, false, |value| value as u16;
    i32: 1 << 30, true, |value| value as i32;
    u32: 1 << 31, false, |value| value as u32;
    i64: 1 << 48, true, |value| value as i64;
    u64: 1 << 48, false, |value| value as u64;
    f8e4m3: 1 << 4, true, |value| f8e4m3::from_f32(value as f32);
    f8e5m2: 1 << 3, true, |value| f8e5m2::from_f32(value as f32);
    f16: 1 << 11, true, |value| f16::from_f32(value as f32);
    bf16: 1 << 8, true, |value| bf16::from_f32(value as f32);
    f32: 1 << 24, true, |value| value as f32;
    f64: 1 << 48, true, |value| value;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Reduction {
    Sum,
    #[value(alias = "product")]
    Prod,
    Max,
    Min,
    #[value(alias = "average")]
    Avg,
    /// The sum after each rank has multiplied its input by a factor of its own
    Mulsum,
    And,
    Or,
    Xor,
}

impl Reduction {
    /// Those that every type has.
    pub const ARITHMETIC: [Self; 6] =
        [Self::Sum, Self::Prod, Self::Max, Self::Min, Self::Avg, Self::Mulsum];

    pub fn applies_to(self, element: Type) -> bool {
        Self::ARITHMETIC.contains(&self) || !element.is_float()
    }

    /// What `rank`'s input is multiplied by before it is combined.
    pub fn factor(self, rank: usize) -> i64 {
        if self == Self::Mulsum && rank % 2 == 1 { 2 } else { 1 }
    }

    /// What combines two elements.
    pub fn operator(self) -> Operator {
        match self {
            Self::Sum | Self::Avg | Self::Mulsum => Operator::Sum,
            Self::Prod => Operator::Product,
            Self::Max => Operator::Max,
            Self::Min => Operator::Min,
            Self::And => Operator::And,
            Self::Or => Operator::Or,
            Self::Xor => Operator::Xor,
        }
    }

    pub fn op(self, rank: usize) -> Op {
        match self {
            Self::Sum => Op::Sum,
            Self::Prod => Op::Product,
            Self::Max => Op::Max,
            Self::Min => Op::Min,
            Self::Avg => Op::Average,
            Self::Mulsum => Op::ScaledSum(self.factor(rank) as f64),
            Self::And => Op::And,
            Self::Or => Op::Or,
            Self::Xor => Op::Xor,
        }
    }
}
