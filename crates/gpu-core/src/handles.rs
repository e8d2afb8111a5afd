//! How memory and streams are named.

/// A byte of memory, as kernels name it. The CPU may use only those from [`pin`](crate::Gpu::pin).
pub type Address = u64;

/// The handle of a caller's stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Stream(pub u64);
