//! The trait through which all copies and reductions go.

use std::num::NonZeroU32;

use crate::{Conversion, Isa, Kernel, copy};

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
}

/// What is done to a result before it is rounded and stored.
#[derive(Clone, Copy, Default, PartialEq, Eq, Debug)]
pub struct Finish {
    /// Divides the result, as for an average. Floats use true division (in f32 for f16 and bf16).
    /// Integers truncate, and the divisor need not fit their type.
    pub divisor: Option<NonZeroU32>,
}

/// Copies, reduces and converts buffers.
pub trait Compute: Send {
    /// Copies the one source to every destination that is not the source itself.
    ///
    /// # Safety
    ///
    /// `operands` must be [valid](Operands) and have one source.
    unsafe fn copy(&mut self, operands: &Operands<'_>);

    /// Combines the sources, applies `finish` and stores the result in every destination.
    /// A single source is only finished, and its NaNs made canonical.
    ///
    /// # Safety
    ///
    /// `operands` must be [valid](Operands) and span a whole number of the kernel's elements.
    unsafe fn reduce(&mut self, kernel: Kernel, operands: &Operands<'_>, finish: Finish);

    /// Converts `count` elements.
    ///
    /// # Safety
    ///
    /// `source` must be readable for `count` elements of `conversion.from`, and `destination`
    /// writable for as many of `conversion.to`, at any alignment. Nobody else may write the one or
    /// touch the other meanwhile. They must not overlap, but may be equal if the types are.
    ///
    /// # Panics
    ///
    /// If the conversion is not [supported](Conversion::is_supported).
    unsafe fn convert(
        &mut self,
        conversion: &Conversion,
        source: *const u8,
        destination: *mut u8,
        count: usize,
    );
}

/// Computes on the calling thread, in host memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct HostCompute;

impl Compute for HostCompute {
    #[inline]
    unsafe fn copy(&mut self, operands: &Operands<'_>) {
        // SAFETY: the caller lends valid operands for this call.
        unsafe { copy::copy(operands) }
    }

    #[inline]
    unsafe fn reduce(&mut self, kernel: Kernel, operands: &Operands<'_>, finish: Finish) {
        // SAFETY: the caller lends valid operands for this call.
        unsafe { kernel.run(operands, finish) }
    }

    #[inline]
    unsafe fn convert(
        &mut self,
        conversion: &Conversion,
        source: *const u8,
        destination: *mut u8,
        count: usize,
    ) {
        // SAFETY: the caller lends both buffers for this call.
        unsafe { conversion.run_with_isa(Isa::best(), source, destination, count) }
    }
}
