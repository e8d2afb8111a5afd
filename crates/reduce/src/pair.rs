//! The hot path: two sources into one or two destinations, with every argument in a register.

use bytemuck::Zeroable;

use crate::format::Format;
use crate::lanes::Combine;
use crate::read_ahead::ReadAhead;
use crate::vector::{UNROLL, Vector, load, store};

/// Takes two sources, two destinations and a length, which must make valid
/// [`Operands`](crate::Operands) of whole elements. One destination is given twice.
pub type PairFn = unsafe fn(*const u8, *const u8, *mut u8, *mut u8, usize);

/// # Safety
///
/// See [`PairFn`].
#[inline(always)]
pub unsafe fn run<V: Vector, F: Format, C: Combine<F::Lane>>(
    isa: V,
    sources: [*const u8; 2],
    destinations: [*mut u8; 2],
    bytes: usize,
) {
    let width = size_of::<V::Register>();
    let mut at = 0;
    macro_rules! step {
        ($registers:tt, $piece:expr) => {{
            // SAFETY: the caller lends the buffers, and each use checks that the step fits them.
            unsafe { step::<V, F, C, $registers>(isa, sources, destinations, at, $piece) };
            at += $registers * $piece;
        }};
    }
    macro_rules! pieces {
        ($($piece:literal)*) => {$(
            if const { size_of::<F>() <= $piece && $piece < size_of::<V::Register>() }
                && bytes & $piece != 0
            {
                step!(1, $piece);
                if at == bytes {
                    return;
                }
            }
        )*};
    }

    if bytes >= width {
        let ahead = F::IS_CONVERTED.then(|| ReadAhead::start(&sources, bytes, UNROLL * width));
        while bytes - at >= UNROLL * width {
            ahead.iter().for_each(|it| it.advance(at));
            step!(UNROLL, width);
        }
        while bytes - at >= width {
            step!(1, width);
        }
        if at == bytes {
            return;
        }
    }
    pieces!(32 16 8 4 2 1);
}

/// Reduces `N` registers of `piece` bytes. All loads come first, so that their misses overlap.
#[inline(always)]
unsafe fn step<V: Vector, F: Format, C: Combine<F::Lane>, const N: usize>(
    isa: V,
    [a, b]: [*const u8; 2],
    [first, second]: [*mut u8; 2],
    at: usize,
    piece: usize,
) {
    let mut results = [V::Register::zeroed(); N];
    // SAFETY: the caller lends `N * piece` bytes from `at` in all four buffers.
    unsafe {
        for (i, result) in results.iter_mut().enumerate() {
            let a = F::unpack(isa, load(a.add(at + i * piece), piece));
            let b = F::unpack(isa, load(b.add(at + i * piece), piece));
            *result = F::pack(isa, F::combine::<V, C>(isa, a, b));
        }
        for (i, &result) in results.iter().enumerate() {
            store(first.add(at + i * piece), piece, result);
        }
        // For a single piece, storing twice is cheaper than asking.
        if N == 1 || second != first {
            for (i, &result) in results.iter().enumerate() {
                store(second.add(at + i * piece), piece, result);
            }
        }
    }
}
