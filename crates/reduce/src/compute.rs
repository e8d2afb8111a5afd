//! The trait through which all copies and reductions go.

use crate::{Conversion, Finish, Isa, Kernel, Operands, copy};

/// Copies, reduces and converts buffers.
///
/// # Safety
///
/// Callers read the destinations as initialised. So each method has filled them when it returns,
/// and keeps no pointer.
pub unsafe trait Compute: Send {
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
    /// `source` must be readable for `count` elements, and `destination` writable for as many, of
    /// the conversion's [sizes](Conversion::sizes) and at any alignment. Nobody else may write the one or
    /// touch the other meanwhile. They must not overlap, but may be equal if the types are.
    ///
    /// # Panics
    ///
    /// If the one type cannot be scaled into the other.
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

// SAFETY: its kernels fill just the destinations, before they return.
unsafe impl Compute for HostCompute {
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
