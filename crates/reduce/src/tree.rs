//! The general reduction: any sources into any destinations, in one pass over memory.

use crate::evaluate::Evaluate;
use crate::format::Format;
use crate::read_ahead::ReadAhead;
use crate::vector::{CACHE_LINE_BYTES, UNROLL, Vector, fence_streams, piece, prefetch, store};
use crate::{Finish, Operands};

/// Takes valid operands, the divisor of an average, and the size of an element, of which the
/// operands must span a whole number.
pub type TreeFn = unsafe fn(&Operands<'_>, Finish, usize);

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
pub unsafe fn run<V: Vector, F: Format, E: Evaluate<F>>(
    isa: V,
    operands: &Operands<'_>,
    finish: Finish,
    element_bytes: usize,
) {
    let Operands { sources, destinations, bytes, streamed, upcoming } = *operands;
    let (width, evaluator) = (size_of::<V::Register>(), E::new(finish));
    let streams = if streamed == 0 {
        Streams::default()
    } else {
        Streams::plan(operands, element_bytes, width)
    };

    let is_slow = F::IS_CONVERTED || E::DIVIDES;
    let ahead = is_slow.then(|| ReadAhead::start(sources, bytes, UNROLL * width));
    let mut at = 0;
    while at < bytes {
        let in_head = at < streams.head_bytes;
        let end = if in_head { streams.head_bytes } else { bytes };
        if in_head || bytes - at < UNROLL * width {
            let piece = piece(end - at, width);
            // SAFETY: the caller lends the buffers, and the piece ends within them.
            unsafe {
                let [result] = evaluator.evaluate::<V, 1>(isa, sources, at, piece);
                for destination in destinations {
                    store(destination.add(at), piece, result);
                }
            }
            at += piece;
            continue;
        }
        while bytes - at >= UNROLL * width {
            ahead.iter().for_each(|it| it.advance(at));
            if let Some(upcoming) = upcoming {
                for line in 0..UNROLL * width / CACHE_LINE_BYTES {
                    prefetch(upcoming.as_ptr().wrapping_add(at + line * CACHE_LINE_BYTES));
                }
            }
            // SAFETY: the caller lends the buffers, and the block ends within them. Past the head,
            // streamed destinations are aligned, and a block is not read again once it is stored.
            unsafe {
                let results = evaluator.evaluate::<V, UNROLL>(isa, sources, at, width);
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
