//! The little that differs between instruction sets: register width, f16 and streaming stores.

mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

use bytemuck::Pod;

pub use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub use x86::{Avx2, Avx512};

use crate::convert::ConvertFn;
use crate::format::Format;
use crate::lanes::Combine;
use crate::pair::PairFn;
use crate::tree::TreeFn;

/// Registers per step of a main loop.
pub const UNROLL: usize = 4;

/// An instruction set. A value proves that this CPU has it.
pub trait Vector: Copy + Entries {
    type Register: Pod;
    type Half: Pod;

    /// Returns `value`, but makes the optimiser hold it in a vector register and forget its origin.
    ///
    /// Between two pins, a lane loop becomes vector instructions. Without them the optimiser
    /// follows single lanes from one operation to the next, and often leaves them scalar.
    fn pin(self, value: Self::Register) -> Self::Register;

    fn widen_f16(self, elements: Self::Half) -> Self::Register;

    /// Rounds to nearest even. A NaN stays one, and stays canonical if it was.
    fn narrow_f16(self, lanes: Self::Register) -> Self::Half;

    /// Stores past the cache.
    ///
    /// # Safety
    ///
    /// `to` must be writable and aligned, and not be touched again before [`fence_streams`].
    unsafe fn stream(self, to: *mut Self::Register, value: Self::Register);
}

/// The generic loops, compiled for one instruction set. Only a CPU that has it may call them.
pub trait Entries {
    fn pair<F: Format, C: Combine<F::Lane>>() -> PairFn;
    fn tree<F: Format, C: Combine<F::Lane>>() -> TreeFn;
    fn convert<From: Format, To: Format<Lane = From::Lane>>() -> ConvertFn
    where
        crate::lanes::Product: Combine<From::Lane>;
}

/// Implements [`Entries`] for `$isa` by inlining each loop into a function with `$features`.
macro_rules! entries {
    ($isa:ident $(, $features:literal)?) => {
        const _: () = {
            use $crate::convert::{self, ConvertFn};
            use $crate::format::Format;
            use $crate::lanes::{Combine, Product};
            use $crate::pair::{self, PairFn};
            use $crate::tree::{self, TreeFn};
            use $crate::{Conversion, Finish, Operands};

            $(#[target_feature(enable = $features)])?
            unsafe fn pair<F: Format, C: Combine<F::Lane>>(
                a: *const u8,
                b: *const u8,
                first: *mut u8,
                second: *mut u8,
                bytes: usize,
            ) {
                // SAFETY: the caller keeps the contract of `PairFn`.
                unsafe { pair::run::<_, F, C>($isa(()), [a, b], [first, second], bytes) }
            }

            $(#[target_feature(enable = $features)])?
            unsafe fn tree<F: Format, C: Combine<F::Lane>>(
                operands: &Operands<'_>,
                finish: Finish,
                element_bytes: usize,
            ) {
                // SAFETY: the caller keeps the contract of `TreeFn`.
                unsafe { tree::run::<_, F, C>($isa(()), operands, finish, element_bytes) }
            }

            $(#[target_feature(enable = $features)])?
            unsafe fn convert<From: Format, To: Format<Lane = From::Lane>>(
                conversion: &Conversion,
                source: *const u8,
                destination: *mut u8,
                count: usize,
            ) where
                Product: Combine<From::Lane>,
            {
                // SAFETY: the caller keeps the contract of `ConvertFn`.
                unsafe {
                    convert::run::<_, From, To>($isa(()), conversion, source, destination, count)
                }
            }

            impl $crate::vector::Entries for $isa {
                fn pair<F: Format, C: Combine<F::Lane>>() -> PairFn {
                    pair::<F, C>
                }

                fn tree<F: Format, C: Combine<F::Lane>>() -> TreeFn {
                    tree::<F, C>
                }

                fn convert<From: Format, To: Format<Lane = From::Lane>>() -> ConvertFn
                where
                    Product: Combine<From::Lane>,
                {
                    convert::<From, To>
                }
            }
        };
    };
}
use entries;

/// The body of [`Vector::pin`] for a class of registers.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! pin {
    ($class:ident, $value:ident) => {{
        let mut value = $value;
        if !cfg!(miri) {
            // SAFETY: the assembly is only a comment.
            unsafe {
                std::arch::asm!(
                    "/* {0} */",
                    inout($class) value,
                    options(pure, nomem, nostack, preserves_flags),
                );
            }
        }
        value
    }};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use pin;

/// Calls `$function::<V>` with the [`Vector`] of an [`Isa`](crate::Isa).
macro_rules! for_isa {
    ($isa:expr, $function:ident($($argument:expr),*)) => {
        match $isa {
            #[cfg(target_arch = "x86_64")]
            $crate::Isa::Avx512 => $function::<$crate::vector::Avx512>($($argument),*),
            #[cfg(target_arch = "x86_64")]
            $crate::Isa::Avx2 => $function::<$crate::vector::Avx2>($($argument),*),
            _ => $function::<$crate::vector::Portable>($($argument),*),
        }
    };
}
pub(crate) use for_isa;

/// Orders streamed stores before later ones, such as that of a flag which tells a peer to read.
#[inline(always)]
pub fn fence_streams() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has SSE.
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}

/// The largest power of two within both `remaining`, which is not zero, and `limit`.
///
/// The ends of a buffer are done in such *pieces*. A last vector that overlapped the one before
/// would be quicker, but in place it would add the same elements twice.
#[inline(always)]
pub fn piece(remaining: usize, limit: usize) -> usize {
    1 << (remaining.min(limit) | 1).ilog2()
}

/// Evaluates `$body` with `$bytes`, a piece of an `$register`, as the constant `$constant`.
macro_rules! with_constant {
    ($bytes:expr, $register:ty, |$constant:ident| $body:expr) => {
        with_constant!($bytes, $register, $constant, $body, 32 16 8 4 2 1)
    };
    ($bytes:expr, $register:ty, $constant:ident, $body:expr, $($size:literal)*) => {
        match $bytes {
            $($size if const { $size < size_of::<$register>() } => {
                let $constant = $size;
                $body
            })*
            _ => {
                let $constant = size_of::<$register>();
                $body
            }
        }
    };
}

/// Loads a [`piece`] into the start of a register, and zeroes the rest.
///
/// # Safety
///
/// `from` must be readable for `bytes`, a power of two no larger than the register.
#[inline(always)]
pub unsafe fn load<R: Pod>(from: *const u8, bytes: usize) -> R {
    with_constant!(bytes, R, |bytes| {
        let mut register = R::zeroed();
        // SAFETY: the caller lends `from`, and the local is large enough.
        unsafe { from.copy_to_nonoverlapping((&raw mut register).cast(), bytes) };
        register
    })
}

/// Stores a [`piece`] from the start of a register.
///
/// # Safety
///
/// `to` must be writable for `bytes`, a power of two no larger than the register.
#[inline(always)]
pub unsafe fn store<R: Pod>(to: *mut u8, bytes: usize, register: R) {
    with_constant!(bytes, R, |bytes| {
        // SAFETY: the caller lends `to`, and the local is large enough.
        unsafe { to.copy_from_nonoverlapping((&raw const register).cast(), bytes) }
    })
}
