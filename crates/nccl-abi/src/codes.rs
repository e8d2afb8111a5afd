//! C's enumerations. They are numbers here, since the other side may know more values.

use std::ffi::c_int;
use std::fmt;

use allfold_reduce::{DataType, Operator};

/// `ncclResult_t`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
#[must_use]
pub struct Status(pub c_int);

impl Status {
    /// All is well.
    pub const SUCCESS: Self = Self(0);
    /// The system has refused something.
    pub const SYSTEM_ERROR: Self = Self(2);
    /// A bug.
    pub const INTERNAL_ERROR: Self = Self(3);
    /// An argument is wrong.
    pub const INVALID_ARGUMENT: Self = Self(4);
    /// The calls or the settings do not fit each other.
    pub const INVALID_USAGE: Self = Self(5);
    /// A peer has ended, or cannot be reached.
    pub const REMOTE_ERROR: Self = Self(6);
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match *self {
            Self::SUCCESS => "ncclSuccess",
            Self::SYSTEM_ERROR => "ncclSystemError",
            Self::INTERNAL_ERROR => "ncclInternalError",
            Self::INVALID_ARGUMENT => "ncclInvalidArgument",
            Self::INVALID_USAGE => "ncclInvalidUsage",
            Self::REMOTE_ERROR => "ncclRemoteError",
            Self(code) => return write!(f, "error {code}"),
        })
    }
}

/// `ncclDataType_t`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct DataTypeCode(pub c_int);

impl DataTypeCode {
    const IN_ORDER: [DataType; 12] = {
        use DataType::*;
        [I8, U8, I32, U32, I64, U64, F16, F32, F64, BF16, F8E4M3, F8E5M2]
    };

    /// `None` if NCCL lacks the type.
    pub fn of(data_type: DataType) -> Option<Self> {
        Self::IN_ORDER.iter().position(|&it| it == data_type).map(|code| Self(code as c_int))
    }

    /// `None` if allfold lacks the type.
    pub fn data_type(self) -> Option<DataType> {
        Self::IN_ORDER.get(usize::try_from(self.0).ok()?).copied()
    }
}

/// `ncclRedOp_t`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct OperatorCode(pub c_int);

impl OperatorCode {
    const IN_ORDER: [Operator; 4] =
        [Operator::Sum, Operator::Product, Operator::Max, Operator::Min];

    /// `None` if NCCL lacks the operator.
    pub fn of(operator: Operator) -> Option<Self> {
        Self::IN_ORDER.iter().position(|&it| it == operator).map(|code| Self(code as c_int))
    }

    /// `None` for an average, which NCCL asks of a plugin as a sum, and for a user's own.
    pub fn operator(self) -> Option<Operator> {
        Self::IN_ORDER.get(usize::try_from(self.0).ok()?).copied()
    }
}
