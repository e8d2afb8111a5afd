//! Element types, operators and vector kernels of allfold.
//!
//! Only what the `allfold` crate re-exports is promised: the rest may change in any release.
//!
//! ```
//! use allfold_reduce::{Compute, DataType, Finish, HostCompute, Kernel, Operands, Operator};
//!
//! let sum = Kernel::new(DataType::F32, Operator::Sum).unwrap();
//! let (mut ours, theirs) = ([1.0f32, 2.0], [10.0f32, 20.0]);
//! let in_place = ours.as_mut_ptr().cast::<u8>();
//! let (sources, destinations) = ([in_place, theirs.as_ptr().cast()], [in_place]);
//! let operands = Operands::new(&sources, &destinations, size_of_val(&theirs));
//! // SAFETY: both arrays are ours, and each is `bytes` long.
//! unsafe { HostCompute.reduce(sum, &operands, Finish::default()) };
//! assert_eq!(ours, [11.0, 22.0]);
//! ```
//!
//! # Numbers
//!
//! A result's bits depend on neither the instruction set nor the element's place in the buffer.
//!
//! - Sources combine in one tree, whose left side holds the largest power of two below their
//!   count: `(s0 + s1) + s2`, `(s0 + s1) + (s2 + s3)`, `((s0 + s1) + (s2 + s3)) + s4`.
//! - fp8, f16 and bf16 go through the whole tree in f32 and are rounded once, to nearest even.
//! - An [`Average`] is right even where its sum would overflow.
//! - Floats do not saturate: they overflow to infinity, or to NaN if they have none.
//! - Otherwise integers wrap. Nothing is fused. min and max propagate NaN and order -0 below +0.
//! - Every NaN that a reduction or conversion stores is the positive quiet NaN without a payload.
//!   A copy keeps all bits.
//!
//! Like all Rust code, this assumes that the thread rounds to nearest and keeps denormals.
//!
//! # Files
//!
//! `compute` is the entry. `kernel`, `conversion` and `copy` choose a loop: `pair`, `tree` or
//! `convert`. Those do their arithmetic in `evaluate`, `format` and `lanes`, on a `vector` for
//! which `targets` compiles them. `average` has the averages that are not done in vectors.
//! `data_type`, `operator` and `operands` describe a call, `isa` names the instruction sets,
//! `fp8` defines the 8-bit floats, and `read_ahead` prefetches.

mod average;
mod compute;
mod conversion;
mod convert;
mod copy;
mod data_type;
mod evaluate;
mod format;
mod fp8;
mod isa;
mod kernel;
mod lanes;
mod operands;
mod operator;
mod pair;
mod read_ahead;
mod targets;
mod tree;
mod vector;

pub use average::Average;
pub use compute::{Compute, HostCompute};
pub use conversion::Conversion;
pub use data_type::{DataType, Element};
pub use fp8::{f8e4m3, f8e5m2};
pub use half::{bf16, f16};
pub use isa::Isa;
pub use kernel::Kernel;
pub use operands::{Finish, MAX_OPERANDS, Operands};
pub use operator::Operator;
