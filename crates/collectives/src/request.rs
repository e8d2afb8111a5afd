//! A call with its buffers, and the checks that it passes before anything is sent.

use allfold_reduce::{DataType, Operator};
use allfold_transport_core::{Error, ErrorKind, Result};

use crate::call::{Call, Collective, Op, OpKind};

/// A call's buffers, with lengths in elements.
#[derive(Debug, Clone, Copy)]
pub struct RawBuffers {
    /// The type of the elements.
    pub data_type: DataType,
    /// The input and its length. `None` works in place, in the output.
    pub input: Option<(*const u8, usize)>,
    /// The output and its length.
    pub output: (*mut u8, usize),
}

impl RawBuffers {
    /// No buffers, for a barrier.
    pub const NONE: Self =
        Self { data_type: DataType::U8, input: None, output: (std::ptr::dangling_mut(), 0) };
}

/// A checked call.
#[derive(Debug, Clone)]
pub struct Request {
    pub(crate) call: Call,
    pub(crate) input: *const u8,
    pub(crate) output: *mut u8,
}

// SAFETY: whoever submits a request promises that its buffers stay valid, for any thread.
unsafe impl Send for Request {}

impl Request {
    /// Checks that the arguments fit each other.
    #[inline(always)]
    pub fn new(collective: Collective, op: Op, buffers: RawBuffers) -> Result<Self> {
        let RawBuffers { data_type, input, output: (output, count) } = buffers;
        let (input, input_count) = input.unwrap_or((output, count));
        if input_count != count {
            return Err(invalid(format_args!(
                "the input has {input_count} elements and the output has {count}; they must be equal"
            )));
        }
        let op = op.kind();
        if let OpKind::Plain(operator) = op
            && data_type.is_float()
            && matches!(operator, Operator::And | Operator::Or | Operator::Xor)
        {
            return Err(invalid(format_args!("{operator} works on integers, not on {data_type}")));
        }
        Ok(Self { call: Call { collective, data_type, op, root: 0, count }, input, output })
    }
}

#[cold]
fn invalid(cause: std::fmt::Arguments<'_>) -> Error {
    Error::new(ErrorKind::InvalidArgument, cause.to_string())
}
