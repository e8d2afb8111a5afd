//! Copies from one source to several destinations.

use crate::lanes::Or;
use crate::targets::{Entries, for_isa};
use crate::tree::TreeFn;
use crate::{Finish, Isa, MAX_OPERANDS, Operands};

/// Up to here, a call of memcpy costs more than the copy.
const INLINE_BYTES: usize = 64;

/// Above this, memcpy may use a string move.
const STRING_MOVE_BYTES: usize = 2048;

/// On AMD's Zen a string move is several times slower if, within their pages, the destination is
/// just ahead of the source. That is no rare case: `malloc` starts a large buffer 16 bytes into a
/// page, and frames start with theirs.
#[inline(always)]
fn stalls_string_move(source: *const u8, destination: *mut u8) -> bool {
    (1..32).contains(&(destination.addr().wrapping_sub(source.addr()) % 4096))
}

/// # Safety
///
/// See [`Compute::copy`](crate::Compute::copy).
#[inline]
pub unsafe fn copy(operands: &Operands<'_>) {
    let Operands { sources, destinations, bytes, streamed, .. } = *operands;
    debug_assert_eq!(sources.len(), 1);
    let source = sources[0];

    // SAFETY: the caller lends valid operands, so those that differ do not overlap.
    unsafe {
        let stalls = || destinations.iter().any(|&to| stalls_string_move(source, to));
        if bytes > INLINE_BYTES && (streamed != 0 || bytes > STRING_MOVE_BYTES && stalls()) {
            return fan_out(operands);
        }
        // A memcpy for each beats one loop for all: its string move claims whole cache lines
        // without first fetching them from the core that last read them.
        for &destination in destinations {
            match bytes {
                _ if std::ptr::eq(destination, source) => {}
                8..=16 => both_ends::<8>(source, destination, bytes),
                17..=32 => both_ends::<16>(source, destination, bytes),
                33..=INLINE_BYTES => both_ends::<32>(source, destination, bytes),
                4..8 => both_ends::<4>(source, destination, bytes),
                2..4 => both_ends::<2>(source, destination, bytes),
                1 => both_ends::<1>(source, destination, bytes),
                0 => {}
                _ => source.copy_to_nonoverlapping(destination, bytes),
            }
        }
    }
}

/// Copies `N` to `2 * N` bytes as the first `N` and the last `N`.
#[inline(always)]
unsafe fn both_ends<const N: usize>(source: *const u8, destination: *mut u8, bytes: usize) {
    // SAFETY: the caller lends two separate buffers of `bytes`, which is at least `N`.
    unsafe {
        source.copy_to_nonoverlapping(destination, N);
        source.add(bytes - N).copy_to_nonoverlapping(destination.add(bytes - N), N);
    }
}

/// A bitwise reduction of one source is a copy, and already knows how to stream and fan out.
unsafe fn fan_out(operands: &Operands<'_>) {
    fn identity<V: Entries>() -> TreeFn {
        V::tree::<u64, Or>()
    }

    let mut destinations = [std::ptr::null_mut(); MAX_OPERANDS];
    let (mut count, mut streamed) = (0, 0);
    for (i, &destination) in operands.destinations.iter().enumerate() {
        if !std::ptr::eq(destination, operands.sources[0]) {
            destinations[count] = destination;
            streamed |= (operands.streamed >> i & 1) << count;
            count += 1;
        }
    }
    if count > 0 {
        let others = Operands { destinations: &destinations[..count], streamed, ..*operands };
        // SAFETY: these are some of the caller's valid operands, and the CPU has its best set.
        unsafe { for_isa!(Isa::best(), identity())(&others, Finish::default(), 1) }
    }
}
