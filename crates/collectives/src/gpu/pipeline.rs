//! A call that is staged through pinned memory, a *piece* at a time.
//!
//! A piece has the same range of every block. It is copied out to a slot, exchanged as an ordinary
//! call, and copied in again. Later pieces are copied out, and earlier ones in, during the exchange.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use allfold_gpu_core::{Address, Command, Memory};
use allfold_transport_core::Result;

use super::{Context, GpuGroup, Next, Turns};
use crate::call::Call;
use crate::op::Op;
use crate::request::Request;
use crate::schedule::Buffer::{self, Input, Output};
use crate::spec::GroupSpec;

/// A call is cut into about this many pieces. The links idle for a moment after each, and the first
/// and the last copy are not hidden.
const PIECES_WANTED: usize = 16;
/// Shorter pieces would be all latency.
const LEAST_BYTES_PER_RANK: usize = 512 << 10;
/// The inputs of all slots together hold this much, and so do their outputs.
const STAGED_BYTES: usize = 32 << 20;
const FEWEST_SLOTS: usize = 2;
const MOST_SLOTS: usize = 4;
const SLOT_ALIGN: usize = 256;

struct Transfer {
    to: Address,
    from: Address,
    bytes: usize,
}

#[derive(PartialEq)]
enum Stage {
    Fresh,
    /// The ranks are finding out how many pieces the longest block has.
    Counting,
    Waiting,
    Exchanging,
}

pub(super) struct Pipeline {
    staging: Arc<dyn Memory>,
    /// The most elements of one block in a piece.
    piece_len: usize,
    /// One word, which an exchange may write.
    pieces: Vec<u64>,
    slots: usize,
    /// The lengths of a slot's input and output.
    slot_bytes: [usize; 2],
    stage: Stage,
    /// The next to be exchanged.
    piece: usize,
    unposted: VecDeque<Transfer>,
    queued: u64,
    /// How many copies must be complete before each slot can be exchanged.
    ready_after: [u64; MOST_SLOTS],
}

impl Pipeline {
    pub fn new(request: &Request, group: &mut GpuGroup) -> Result<Self> {
        let (spec, signature) = (&group.spec, &request.signature);
        let size = signature.data_type.size();
        let wanted = match request.knows_all_counts() {
            true => signature.bytes(spec.topology.ranks) / PIECES_WANTED,
            false => STAGED_BYTES / MOST_SLOTS,
        };
        let least = LEAST_BYTES_PER_RANK * spec.topology.ranks;
        let piece_bytes = wanted.max(least).min(STAGED_BYTES / FEWEST_SLOTS).next_power_of_two();
        let is_cut = signature.collective.has_block_per_rank() == (false, false);
        let piece_len = (piece_bytes / size / if is_cut { 1 } else { spec.topology.ranks }).max(1);
        let lens = |buffer| request.used_blocks(buffer, spec).map(|block| block.len());
        let longest = match request.knows_all_counts() {
            true => request.extents().longest(),
            false => lens(Input).chain(lens(Output)).fold(0, usize::max),
        };
        let pieces = longest.div_ceil(piece_len).max(1);
        let slot_bytes = [Input, Output].map(|buffer| {
            let len: usize = lens(buffer).map(|len| len.min(piece_len)).sum();
            (len * size).max(1).next_multiple_of(SLOT_ALIGN)
        });
        let slots = pieces.min(STAGED_BYTES / piece_bytes).min(MOST_SLOTS);
        Ok(Self {
            staging: group.staging(slots * (slot_bytes[0] + slot_bytes[1]))?,
            piece_len,
            pieces: vec![pieces as u64],
            slots,
            slot_bytes,
            stage: Stage::Fresh,
            piece: 0,
            unposted: VecDeque::new(),
            queued: 0,
            ready_after: [0; MOST_SLOTS],
        })
    }

    /// How many pieces this rank knows of.
    pub fn pieces(&self) -> usize {
        self.pieces[0] as usize
    }

    pub fn piece_bytes(&self) -> usize {
        self.slot_bytes[0].max(self.slot_bytes[1])
    }

    pub fn advance(&mut self, turns: &mut Turns, context: &Context<'_>) -> Result<Next> {
        let &Context { request, spec, .. } = context;
        match std::mem::replace(&mut self.stage, Stage::Waiting) {
            Stage::Fresh => {
                (0..self.slots).for_each(|piece| self.queue(Input, piece, request, spec));
                if !request.knows_all_counts() {
                    self.stage = Stage::Counting;
                    return Request::of_words(&Call::all_reduce(Op::Max), &mut self.pieces, spec)
                        .map(Next::Exchange);
                }
            }
            Stage::Exchanging => {
                self.queue(Output, self.piece, request, spec);
                self.queue(Input, self.piece + self.slots, request, spec);
                self.piece += 1;
            }
            Stage::Counting | Stage::Waiting => {}
        }
        self.feed(turns);
        let is_over = self.piece >= self.pieces();
        let needed = if is_over { self.queued } else { self.ready_after[self.piece % self.slots] };
        if turns.completed() < needed {
            return Ok(Next::Kernel);
        }
        if is_over {
            return Ok(Next::End);
        }
        self.stage = Stage::Exchanging;
        let [input, output] = [Input, Output].map(|buffer| {
            std::ptr::with_exposed_provenance_mut(self.slot(buffer, self.piece) as usize)
        });
        let output = if request.keeps_input(spec) { input } else { output };
        Ok(Next::Exchange(request.piece(self.range(self.piece), input, output)))
    }

    pub fn feed(&mut self, turns: &mut Turns) {
        while let Some(&Transfer { to, from, bytes }) = self.unposted.front()
            // SAFETY: the stream is held at this call, and the call keeps the staging memory until
            // it is idle. A slot is neither exchanged nor refilled before its copies are complete.
            && unsafe { turns.post(&Command::copy(to, from, bytes), self.unposted.len() == 1) }
        {
            self.unposted.pop_front();
        }
    }

    fn range(&self, piece: usize) -> Range<usize> {
        piece * self.piece_len..(piece + 1) * self.piece_len
    }

    fn slot(&self, buffer: Buffer, piece: usize) -> Address {
        let [input, output] = self.slot_bytes;
        let within = if buffer == Input { 0 } else { input };
        self.staging.address() + (piece % self.slots * (input + output) + within) as u64
    }

    /// Queues the copies of a piece of the input to its slot, or of the output from it.
    fn queue(&mut self, buffer: Buffer, piece: usize, request: &Request, spec: &GroupSpec) {
        let (size, range) = (request.signature.data_type.size(), self.range(piece));
        let (start, mut packed) = (request.addresses()[buffer as usize], self.slot(buffer, piece));
        let first = self.unposted.len();
        for block in request.used_blocks(buffer, spec).filter(|it| it.len() > range.start) {
            let spread = start + ((block.start + range.start) * size) as u64;
            let bytes = (block.len().min(range.end) - range.start) * size;
            let (to, from) = if buffer == Input { (packed, spread) } else { (spread, packed) };
            packed += bytes as u64;
            let is_continued = |last: &&mut Transfer| {
                (last.to + last.bytes as u64, last.from + last.bytes as u64) == (to, from)
            };
            match self.unposted.range_mut(first..).next_back().filter(is_continued) {
                Some(last) => last.bytes += bytes,
                None => self.unposted.push_back(Transfer { to, from, bytes }),
            }
        }
        self.queued += (self.unposted.len() - first) as u64;
        self.ready_after[piece % self.slots] = self.queued;
    }
}
