//! The general reduction: any sources into any destinations, in one pass over memory.

use std::mem::MaybeUninit;

use bytemuck::Zeroable;

use crate::format::Format;
use crate::lanes::{self, Combine, Lane};
use crate::vector::{UNROLL, Vector, fence_streams, load, piece, prefetch, store};
use crate::{Finish, MAX_OPERANDS, Operands};

/// Takes valid operands, what to finish floats with, and the size of an element, of which the
/// operands must span a whole number.
pub type TreeFn = unsafe fn(&Operands<'_>, Finish, usize);

const CACHE_LINE_BYTES: usize = 64;

/// Which destinations are streamed to, and from where on.
#[derive(Clone, Copy, Default)]
struct Streams {
    destinations: u32,
    head_bytes: usize,
}

impl Streams {
    fn plan(operands: &Operands<'_>, element_bytes: usize, register_bytes: usize) -> Self {
        let asked = (operands.destinations.iter().enumerate())
            .filter(|(i, _)| operands.streamed >> i & 1 != 0)
            .map(|(i, destination)| (i, destination.addr()));
        // Whole elements never lead from a misaligned address to the start of a line.
        let Some((_, first)) = asked.clone().find(|(_, address)| address % element_bytes == 0)
        else {
            return Self::default();
        };
        let alike = asked.filter(|(_, address)| (address ^ first) % register_bytes == 0);
        Self {
            destinations: alike.map(|(i, _)| 1 << i).sum(),
            head_bytes: (first.wrapping_neg() % CACHE_LINE_BYTES).min(operands.bytes),
        }
    }
}

/// # Safety
///
/// See [`TreeFn`].
#[inline(always)]
pub unsafe fn run<V: Vector, F: Format, C: Combine<F::Lane>>(
    isa: V,
    operands: &Operands<'_>,
    finish: Finish,
    element_bytes: usize,
) {
    let Operands { sources, destinations, bytes, streamed, upcoming } = *operands;
    let width = size_of::<V::Register>();
    let streams = if streamed == 0 {
        Streams::default()
    } else {
        Streams::plan(operands, element_bytes, width)
    };

    let mut at = 0;
    while at < bytes {
        let in_head = at < streams.head_bytes;
        let end = if in_head { streams.head_bytes } else { bytes };
        if in_head || bytes - at < UNROLL * width {
            let piece = piece(end - at, width);
            // SAFETY: the caller lends the buffers, and the piece ends within them.
            unsafe {
                let [result] = evaluate::<V, F, C, 1>(isa, sources, at, piece, finish);
                for destination in destinations {
                    store(destination.add(at), piece, result);
                }
            }
            at += piece;
            continue;
        }
        while bytes - at >= UNROLL * width {
            if let Some(upcoming) = upcoming {
                for line in 0..UNROLL * width / CACHE_LINE_BYTES {
                    prefetch(upcoming.as_ptr().wrapping_add(at + line * CACHE_LINE_BYTES));
                }
            }
            // SAFETY: the caller lends the buffers, and the block ends within them. Past the head,
            // streamed destinations are aligned, and a block is not read again once it is stored.
            unsafe {
                let results = evaluate::<V, F, C, UNROLL>(isa, sources, at, width, finish);
                let mut streamed = streams.destinations;
                for destination in destinations {
                    let to = destination.add(at).cast::<V::Register>();
                    if streamed & 1 == 0 {
                        for (i, &result) in results.iter().enumerate() {
                            to.add(i).write_unaligned(result);
                        }
                    } else {
                        for (i, &result) in results.iter().enumerate() {
                            isa.stream(to.add(i), result);
                        }
                    }
                    streamed >>= 1;
                }
            }
            at += UNROLL * width;
        }
    }
    if streams.destinations != 0 {
        fence_streams();
    }
}

/// The finished result for `N` registers of `piece` bytes.
///
/// Sources are taken two by two, and merge like the carries of a binary counter: after the n-th
/// pair, one subtree waits for each bit set in n. The last pair merges with all that wait.
#[inline(always)]
unsafe fn evaluate<V: Vector, F: Format, C: Combine<F::Lane>, const N: usize>(
    isa: V,
    mut sources: &[*const u8],
    at: usize,
    piece: usize,
    finish: Finish,
) -> [V::Register; N] {
    const MAX_WAITING: usize = (MAX_OPERANDS / 2).ilog2() as usize;
    let mut waiting = [MaybeUninit::<[F::Unpacked<V>; N]>::uninit(); MAX_WAITING];
    let (mut depth, mut pairs) = (0, 0u32);
    let mut subtree = [F::Unpacked::<V>::zeroed(); N];

    // SAFETY: the caller lends `N * piece` bytes from `at` in 1 to `MAX_OPERANDS` sources, so at
    // most `MAX_WAITING` subtrees wait. Those below `depth` have been written.
    unsafe {
        loop {
            let left = sources.get_unchecked(0).add(at);
            for (i, lanes) in subtree.iter_mut().enumerate() {
                *lanes = F::unpack(isa, load(left.add(i * piece), piece));
            }
            if let [_, right, ..] = sources {
                for (i, lanes) in subtree.iter_mut().enumerate() {
                    let right = F::unpack(isa, load(right.add(at + i * piece), piece));
                    *lanes = F::combine::<V, C>(isa, *lanes, right);
                }
            }
            pairs += 1;
            let is_last = sources.len() <= 2;
            let remain = if is_last { 0 } else { depth - pairs.trailing_zeros() as usize };
            while depth > remain {
                depth -= 1;
                let left = waiting.get_unchecked(depth).assume_init_ref();
                for (i, lanes) in subtree.iter_mut().enumerate() {
                    *lanes = F::combine::<V, C>(isa, left[i], *lanes);
                }
            }
            if is_last {
                break;
            }
            waiting.get_unchecked_mut(depth).write(subtree);
            depth += 1;
            sources = &sources[2..];
        }
    }

    if const { F::Lane::IS_FLOAT }
        && let Some(divisor) = finish.divisor
    {
        for unpacked in &mut subtree {
            for lanes in unpacked.as_mut() {
                *lanes = lanes::map(isa, *lanes, |lane: F::Lane| lane.divide(divisor.get()));
            }
        }
    }
    let mut results = [V::Register::zeroed(); N];
    for (i, result) in results.iter_mut().enumerate() {
        *result = F::pack(isa, subtree[i]);
    }
    results
}
