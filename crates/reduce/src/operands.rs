//! What a copy or a reduction is given.

use std::num::NonZeroU32;
use std::ptr::NonNull;

/// The most sources, and the most destinations, of one call.
pub const MAX_OPERANDS: usize = 16;

/// The buffers of one copy or reduction, at any alignment.
///
/// Operands are *valid* if sources and destinations each number 1 to [`MAX_OPERANDS`], and if
/// for the whole call:
///
/// - every source is readable, and every destination writable, for `bytes` bytes;
/// - nobody else writes a source, or touches a destination;
/// - a destination either equals another operand or does not overlap it.
#[derive(Clone, Copy, Debug)]
pub struct Operands<'a> {
    /// The inputs, in the order of the tree's leaves.
    pub sources: &'a [*const u8],
    /// The outputs, which all get the same bytes.
    pub destinations: &'a [*mut u8],
    /// The length of each buffer.
    pub bytes: usize,
    /// Bit `i` asks that stores to destination `i` bypass the cache. This is a hint, followed for
    /// destinations aligned like the first such one. The stores are fenced before the call returns.
    pub streamed: u32,
    /// Where as many bytes start that will be read soon. They are fetched while streamed stores
    /// leave the way from memory idle. This is a hint, harmless at any address.
    pub upcoming: Option<NonNull<u8>>,
}

impl<'a> Operands<'a> {
    /// Operands without hints.
    #[inline(always)]
    pub fn new(sources: &'a [*const u8], destinations: &'a [*mut u8], bytes: usize) -> Self {
        Self { sources, destinations, bytes, streamed: 0, upcoming: None }
    }
}

/// What is done to a result before it is rounded and stored.
#[derive(Clone, Copy, Default, PartialEq, Eq, Debug)]
pub struct Finish {
    /// Makes a sum an [`Average`](crate::Average), which is right even if the sum does not fit the
    /// type. Integers round toward zero. Other operators ignore it.
    pub divisor: Option<NonZeroU32>,
}
