//! Copies and reductions in a simulation. They take no virtual time.

use allfold_backend_sim::World;
use allfold_reduce::{Compute, Conversion, Finish, HostCompute, Kernel, Operands};

/// Touches no memory once the world has dropped its payloads.
pub(super) struct SimCompute(pub World);

// SAFETY: with payloads it is `HostCompute`. A world drops them only to time calls, whose results
// nobody reads.
unsafe impl Compute for SimCompute {
    unsafe fn copy(&mut self, operands: &Operands<'_>) {
        if self.0.has_payloads() {
            // SAFETY: the caller's promise is the same.
            unsafe { HostCompute.copy(operands) }
        }
    }

    unsafe fn reduce(&mut self, kernel: Kernel, operands: &Operands<'_>, finish: Finish) {
        if self.0.has_payloads() {
            // SAFETY: the caller's promise is the same.
            unsafe { HostCompute.reduce(kernel, operands, finish) }
        }
    }

    unsafe fn convert(
        &mut self,
        conversion: &Conversion,
        from: *const u8,
        to: *mut u8,
        count: usize,
    ) {
        if self.0.has_payloads() {
            // SAFETY: the caller's promise is the same.
            unsafe { HostCompute.convert(conversion, from, to, count) }
        }
    }
}
