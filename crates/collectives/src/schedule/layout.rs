//! Where a schedule's blocks lie in the buffers of one call. Everything here counts elements.

use std::ops::Range;
use std::sync::Arc;

use super::{Blocks, Buffer, Schedule};
use crate::call::{Collective, Extents};

/// Blocks of a cut buffer start on a multiple of this, so that ranks share no cache line.
const CUT_ALIGN: usize = 64;

#[derive(Debug, Clone)]
enum Shape {
    /// `len` elements. Each stripe is a contiguous range, cut into nearly equal blocks.
    Cut { len: usize },
    /// Blocks of `block_len` elements. Each stripe takes the same range of every block.
    Even { block_len: usize },
    /// Like `Even`, for blocks of any lengths. An operand spans one.
    Uneven { starts: Arc<[usize]> },
}

impl Shape {
    /// The longest run that stripes divide.
    fn longest(&self) -> usize {
        match self {
            &Self::Cut { len } | &Self::Even { block_len: len } => len,
            Self::Uneven { starts } => starts.windows(2).map(|it| it[1] - it[0]).max().unwrap_or(0),
        }
    }
}

#[derive(Debug, Clone)]
struct BufferLayout {
    shape: Shape,
    blocks: usize,
    /// It holds one stripe at a time, packed.
    packed: bool,
}

/// The layout of every buffer of a call.
#[derive(Debug, Clone)]
pub struct Layout {
    buffers: [BufferLayout; Buffer::COUNT],
    /// The length of a stripe: of the whole of a cut buffer, or of each block of another.
    stripe_len: usize,
    pub stripes: usize,
}

impl Layout {
    /// `stripe_limit` bounds the elements of one stripe, over all its blocks.
    pub fn new(
        schedule: &Schedule,
        collective: Collective,
        extents: &Extents,
        (rank, ranks): (usize, usize),
        stripe_limit: usize,
    ) -> Self {
        let even = |block_len, blocks| (Shape::Even { block_len }, blocks);
        let uneven = |starts: &Arc<[usize]>| (Shape::Uneven { starts: starts.clone() }, ranks);
        let own = |starts: &[usize]| even(starts[rank + 1] - starts[rank], 1);
        let per_rank = collective.has_block_per_rank();
        let (input, output) = match (extents, per_rank) {
            (&Extents::Even(len), (false, false)) => {
                let cut = (Shape::Cut { len }, schedule.parts);
                (cut.clone(), cut)
            }
            (&Extents::Even(len), (input, output)) => {
                let blocks = |per_rank| if per_rank { ranks } else { 1 };
                (even(len, blocks(input)), even(len, blocks(output)))
            }
            (Extents::Uneven { input, .. }, (true, false)) => (uneven(input), own(input)),
            (Extents::Uneven { output, .. }, (false, _)) => (own(output), uneven(output)),
            (Extents::Uneven { input, output }, (true, true)) => (uneven(input), uneven(output)),
        };
        let longest = input.0.longest().max(output.0.longest());
        let stripe_len = match (schedule.striped, per_rank) {
            (false, _) => longest,
            (true, (false, false)) => longest.min(stripe_limit),
            (true, _) => longest.min(stripe_limit / ranks),
        };
        let stripe_len = stripe_len.max(1);
        let larger = if per_rank.0 { input.clone() } else { output.clone() };
        let buffer = |(shape, blocks), packed| BufferLayout { shape, blocks, packed };
        let temporary = buffer(larger, true);
        Self {
            buffers: [buffer(input, false), buffer(output, false), temporary.clone(), temporary],
            stripe_len,
            stripes: longest.div_ceil(stripe_len).max(1),
        }
    }

    /// The length of the whole buffer.
    pub fn buffer_len(&self, buffer: Buffer) -> usize {
        let layout = &self.buffers[buffer as usize];
        match (&layout.shape, layout.packed) {
            (Shape::Cut { len }, false) => *len,
            (Shape::Cut { .. }, true) => self.stripe_len,
            (Shape::Even { block_len }, false) => block_len * layout.blocks,
            (Shape::Uneven { starts }, false) => starts[layout.blocks],
            (Shape::Even { .. } | Shape::Uneven { .. }, true) => self.stripe_len * layout.blocks,
        }
    }

    /// How many blocks `buffer` has.
    pub fn blocks(&self, buffer: Buffer) -> usize {
        self.buffers[buffer as usize].blocks
    }

    /// What `stripe` holds of something `len` long.
    fn share(&self, len: usize, stripe: usize) -> usize {
        len.saturating_sub(stripe * self.stripe_len).min(self.stripe_len)
    }

    /// The number of elements that `stripe` has in `blocks`.
    pub fn len(&self, blocks: &Blocks, iteration: usize, stripe: usize) -> usize {
        let layout = &self.buffers[blocks.buffer as usize];
        match layout.shape {
            Shape::Cut { len } => {
                let (head, tail) = cut(self.share(len, stripe), layout.blocks, blocks, iteration);
                head.len() + tail
            }
            Shape::Even { block_len } => self.share(block_len, stripe) * blocks.count,
            Shape::Uneven { ref starts } => {
                let block = blocks.first.at(iteration) % layout.blocks;
                self.share(starts[block + 1] - starts[block], stripe)
            }
        }
    }

    /// Where element `position` of `blocks` lies in its buffer, and how many follow it unbroken.
    pub fn locate(
        &self,
        blocks: &Blocks,
        iteration: usize,
        stripe: usize,
        position: usize,
    ) -> (usize, usize) {
        let layout = &self.buffers[blocks.buffer as usize];
        let base = if layout.packed { 0 } else { stripe * self.stripe_len };
        match layout.shape {
            Shape::Cut { len } => {
                let (head, tail) = cut(self.share(len, stripe), layout.blocks, blocks, iteration);
                match position.checked_sub(head.len()) {
                    None => (base + head.start + position, head.len() - position),
                    Some(wrapped) => (base + wrapped, tail - wrapped),
                }
            }
            Shape::Even { block_len } => {
                let piece = self.share(block_len, stripe);
                let pitch = if layout.packed { self.stripe_len } else { block_len };
                let (nth, within) = (position / piece, position % piece);
                let skipped = nth / blocks.run * blocks.period + nth % blocks.run;
                let block = (blocks.first.at(iteration) + skipped) % layout.blocks;
                let adjacent = match pitch == piece {
                    true => (blocks.run - nth % blocks.run).min(layout.blocks - block),
                    false => 1,
                };
                (base + block * pitch + within, adjacent * piece - within)
            }
            Shape::Uneven { ref starts } => {
                let block = blocks.first.at(iteration) % layout.blocks;
                let start = if layout.packed { block * self.stripe_len } else { starts[block] };
                (base + start + position, self.len(blocks, iteration, stripe) - position)
            }
        }
    }
}

/// The elements of `blocks` in `len` elements cut into `parts`: a range, and how many more follow
/// from element 0 if the blocks wrap around.
fn cut(len: usize, parts: usize, blocks: &Blocks, iteration: usize) -> (Range<usize>, usize) {
    let block_len = match len.div_ceil(parts) {
        short @ ..CUT_ALIGN => short,
        long => long.next_multiple_of(CUT_ALIGN),
    };
    let start_of = |block: usize| (block * block_len).min(len);
    let first = blocks.first.at(iteration) % parts;
    let end = first + blocks.count;
    (start_of(first)..start_of(end.min(parts)), start_of(end.saturating_sub(parts)))
}
