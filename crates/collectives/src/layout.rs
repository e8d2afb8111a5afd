//! Where a schedule's blocks lie in the buffers of one call. Everything here counts elements.

use crate::call::Collective;
use crate::schedule::{Blocks, Buffer, Schedule};

/// Blocks of a cut buffer start on a multiple of this, so that ranks share no cache line.
const CUT_ALIGN: usize = 64;

#[derive(Debug, Clone)]
enum Shape {
    /// `len` elements. Each stripe is a contiguous range, cut into nearly equal blocks.
    Cut { len: usize },
    /// Blocks of `block_len` elements. Each stripe takes the same range of every block.
    Even { block_len: usize },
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
pub(crate) struct Layout {
    buffers: [BufferLayout; Buffer::COUNT],
    /// The length of a stripe: of the whole of a cut buffer, or of each block of another.
    stripe_len: usize,
    pub stripes: usize,
}

impl Layout {
    /// `stripe_limit` bounds the elements of one stripe, over all its blocks.
    pub fn new(
        schedule: &Schedule,
        (collective, count): (Collective, usize),
        ranks: usize,
        stripe_limit: usize,
    ) -> Self {
        let (input_per_rank, output_per_rank) = collective.has_block_per_rank();
        let cut = !input_per_rank && !output_per_rank;
        let buffer = |per_rank: bool, packed: bool| match cut {
            true => {
                BufferLayout { shape: Shape::Cut { len: count }, blocks: schedule.parts, packed }
            }
            false => {
                let blocks = if per_rank { ranks } else { 1 };
                BufferLayout { shape: Shape::Even { block_len: count }, blocks, packed }
            }
        };
        let stripe_len = match (schedule.striped, cut) {
            (false, _) => count,
            (true, true) => count.min(stripe_limit),
            (true, false) => count.min(stripe_limit / ranks),
        };
        let stripe_len = stripe_len.max(1);
        Self {
            buffers: [
                buffer(input_per_rank, false),
                buffer(output_per_rank, false),
                buffer(true, true),
            ],
            stripe_len,
            stripes: count.div_ceil(stripe_len).max(1),
        }
    }

    /// The length of the whole buffer.
    pub fn buffer_len(&self, buffer: Buffer) -> usize {
        let layout = &self.buffers[buffer as usize];
        match (&layout.shape, layout.packed) {
            (Shape::Cut { len }, false) => *len,
            (Shape::Cut { .. }, true) => self.stripe_len,
            (Shape::Even { block_len }, false) => block_len * layout.blocks,
            (Shape::Even { .. }, true) => self.stripe_len * layout.blocks,
        }
    }

    /// What `stripe` holds of something `len` long.
    fn share(&self, len: usize, stripe: usize) -> usize {
        len.saturating_sub(stripe * self.stripe_len).min(self.stripe_len)
    }

    /// The number of elements that `stripe` has in `blocks`.
    pub fn len(&self, blocks: &Blocks, turn: usize, stripe: usize) -> usize {
        let layout = &self.buffers[blocks.buffer as usize];
        match layout.shape {
            Shape::Cut { len } => {
                let (head, tail) = cut(self.share(len, stripe), layout.blocks, blocks, turn);
                head.len() + tail
            }
            Shape::Even { block_len } => self.share(block_len, stripe) * blocks.count,
        }
    }

    /// Where element `position` of `blocks` lies in its buffer, and how many follow it unbroken.
    pub fn locate(
        &self,
        blocks: &Blocks,
        turn: usize,
        stripe: usize,
        position: usize,
    ) -> (usize, usize) {
        let layout = &self.buffers[blocks.buffer as usize];
        let base = if layout.packed { 0 } else { stripe * self.stripe_len };
        match layout.shape {
            Shape::Cut { len } => {
                let (head, tail) = cut(self.share(len, stripe), layout.blocks, blocks, turn);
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
                let block = (blocks.first.at(turn) + skipped) % layout.blocks;
                let adjacent = match pitch == piece {
                    true => (blocks.run - nth % blocks.run).min(layout.blocks - block),
                    false => 1,
                };
                (base + block * pitch + within, adjacent * piece - within)
            }
        }
    }
}

/// The elements of `blocks` in `len` elements cut into `parts`: a range, and how many more follow
/// from element 0 if the blocks wrap around.
fn cut(len: usize, parts: usize, blocks: &Blocks, turn: usize) -> (std::ops::Range<usize>, usize) {
    let block_len = match len.div_ceil(parts) {
        short @ ..CUT_ALIGN => short,
        long => long.next_multiple_of(CUT_ALIGN),
    };
    let start_of = |block: usize| (block * block_len).min(len);
    let first = blocks.first.at(turn) % parts;
    let end = first + blocks.count;
    (start_of(first)..start_of(end.min(parts)), start_of(end.saturating_sub(parts)))
}
