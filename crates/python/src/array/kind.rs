//! What an array's elements are, and what they travel as.

use std::hash::{DefaultHasher, Hash, Hasher};

use allfold::{DataType, Op};
use pyo3::prelude::*;

use crate::error::invalid;

const NAMES: [(&str, DataType); 14] = [
    ("float32", DataType::F32),
    ("bfloat16", DataType::BF16),
    ("float16", DataType::F16),
    ("float64", DataType::F64),
    ("int64", DataType::I64),
    ("int32", DataType::I32),
    ("int16", DataType::I16),
    ("int8", DataType::I8),
    ("uint8", DataType::U8),
    ("uint16", DataType::U16),
    ("uint32", DataType::U32),
    ("uint64", DataType::U64),
    ("float8_e4m3fn", DataType::F8E4M3),
    ("float8_e5m2", DataType::F8E5M2),
];

pub fn type_name(data_type: DataType) -> &'static str {
    NAMES.iter().find(|(_, it)| *it == data_type).map_or(data_type.name(), |(name, _)| name)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// Travels as itself.
    Number(DataType),
    /// Travels as a byte.
    Bool,
    /// Pairs of this type.
    Complex(DataType),
    /// Can be moved, but not reduced. `identity` tells such types apart.
    Opaque { bytes: usize, identity: u64, is_swapped: bool },
}

impl Kind {
    /// `letter` is NumPy's for the family of types, and `description` is the whole type.
    #[inline]
    pub fn new(letter: u8, bytes: usize, is_swapped: bool, description: &impl Hash) -> Self {
        use DataType::*;
        Self::Number(match (letter, bytes) {
            (_, 2..) if is_swapped => return Self::opaque(bytes, description, true),
            (b'f', 2) => F16,
            (b'f', 4) => F32,
            (b'f', 8) => F64,
            (b'i', 1) => I8,
            (b'i', 2) => I16,
            (b'i', 4) => I32,
            (b'i', 8) => I64,
            (b'u', 1) => U8,
            (b'u', 2) => U16,
            (b'u', 4) => U32,
            (b'u', 8) => U64,
            (b'b', 1) => return Self::Bool,
            (b'c', 4) => return Self::Complex(F16),
            (b'c', 8) => return Self::Complex(F32),
            (b'c', 16) => return Self::Complex(F64),
            _ => return Self::opaque(bytes, description, false),
        })
    }

    fn opaque(bytes: usize, description: &impl Hash, is_swapped: bool) -> Self {
        let mut hasher = DefaultHasher::new();
        description.hash(&mut hasher);
        Self::Opaque { bytes, identity: hasher.finish(), is_swapped }
    }

    pub fn named(name: &str) -> PyResult<Self> {
        if let Some(&(_, data_type)) = NAMES.iter().find(|(it, _)| *it == name) {
            return Ok(Self::Number(data_type));
        }
        Ok(match name {
            "bool" => Self::Bool,
            "complex32" => Self::Complex(DataType::F16),
            "complex64" => Self::Complex(DataType::F32),
            "complex128" => Self::Complex(DataType::F64),
            _ if name.starts_with("float8") => Self::opaque(1, &name, false),
            _ => return Err(invalid(format_args!("allfold has no type {name:?}"))),
        })
    }

    #[inline]
    pub fn wire_type(self) -> DataType {
        match self {
            Self::Number(data_type) | Self::Complex(data_type) => data_type,
            Self::Bool | Self::Opaque { .. } => DataType::U8,
        }
    }

    /// How many of its wire type make one element.
    #[inline]
    pub fn parts(self) -> usize {
        match self {
            Self::Number(_) | Self::Bool => 1,
            Self::Complex(_) => 2,
            Self::Opaque { bytes, .. } => bytes,
        }
    }

    pub fn bytes(self) -> usize {
        self.parts() * self.wire_type().size()
    }

    /// The operator on its wire type that does `op`.
    #[inline]
    pub fn lower(self, op: Op) -> PyResult<Op> {
        let refusal = match (self, &op) {
            (Self::Number(_), _) => return Ok(op),
            // As in NumPy and PyTorch, True + True is True.
            (Self::Bool, Op::Sum) => return Ok(Op::Max),
            (Self::Bool, Op::Average | Op::ScaledSum(_)) => "booleans cannot be averaged or scaled",
            (Self::Bool, _) | (Self::Complex(_), Op::Sum | Op::Average | Op::ScaledSum(_)) => {
                return Ok(op);
            }
            (Self::Complex(_), _) => "complex numbers can only be summed or averaged",
            (Self::Opaque { is_swapped: true, .. }, _) => {
                "the array is not in this machine's byte order, so it cannot be reduced; convert it \
                 with array.astype(array.dtype.newbyteorder('='))"
            }
            (Self::Opaque { .. }, _) => {
                "only integers, booleans, floats of 16 to 64 bits or pairs of them, float8_e4m3fn \
                 and float8_e5m2 can be reduced"
            }
        };
        Err(invalid(refusal))
    }
}
