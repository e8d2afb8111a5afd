//! A bounded queue of frames from each rank to each other.

use super::clock::{Clock, Event};
use super::memory::Value;

/// One message, and what its receiver must agree with.
#[derive(Debug, Clone)]
pub struct Frame {
    pub values: Vec<Value>,
    pub step_len: usize,
    pub is_publish: bool,
    pub sent: Event,
    pub clock: Option<Clock>,
}

/// A list through `Network::frames`. Most pairs of ranks never use theirs, so it is small.
#[derive(Debug, Clone, Copy, Default)]
struct Queue {
    first: u32,
    last: u32,
    len: u32,
    /// The frames that have been dropped, and whose credits have not come back.
    kept: u32,
}

pub struct Network {
    ranks: usize,
    credits: usize,
    queues: Vec<Queue>,
    /// Each frame, and the next in its queue.
    frames: Vec<(Frame, u32)>,
    free: Vec<u32>,
}

impl Network {
    pub fn new(ranks: usize, credits: usize) -> Self {
        let queues = vec![Queue::default(); ranks * ranks];
        Self { ranks, credits, queues, frames: Vec::new(), free: Vec::new() }
    }

    pub fn has_room(&self, from: usize, to: usize) -> bool {
        let queue = self.queues[from * self.ranks + to];
        ((queue.len + queue.kept) as usize) < self.credits
    }

    pub fn peek(&self, from: usize, to: usize) -> Option<&Frame> {
        let queue = self.queues[from * self.ranks + to];
        (queue.len > 0).then(|| &self.frames[queue.first as usize].0)
    }

    /// Queues `frame`, with `values` added to it.
    pub fn send(&mut self, from: usize, to: usize, frame: Frame, values: &[Value]) {
        let queue = &mut self.queues[from * self.ranks + to];
        let slot = match self.free.pop() {
            Some(slot) => {
                let old = &mut self.frames[slot as usize].0;
                old.values.clear();
                *old = Frame { values: std::mem::take(&mut old.values), ..frame };
                slot
            }
            None => {
                self.frames.push((frame, 0));
                self.frames.len() as u32 - 1
            }
        };
        self.frames[slot as usize].0.values.extend_from_slice(values);
        match queue.len {
            0 => queue.first = slot,
            _ => self.frames[queue.last as usize].1 = slot,
        }
        (queue.last, queue.len) = (slot, queue.len + 1);
    }

    /// Drops the frame that `peek` gave.
    pub fn release(&mut self, from: usize, to: usize, returns_credits: bool) {
        let queue = &mut self.queues[from * self.ranks + to];
        queue.kept = if returns_credits { 0 } else { queue.kept + 1 };
        self.free.push(queue.first);
        (queue.first, queue.len) = (self.frames[queue.first as usize].1, queue.len - 1);
    }

    /// A frame that is still queued, and the rank that it is for.
    pub fn left_over(&self) -> Option<(&Frame, usize)> {
        if self.free.len() == self.frames.len() {
            return None;
        }
        let index = self.queues.iter().position(|queue| queue.len > 0)?;
        let (from, to) = (index / self.ranks, index % self.ranks);
        Some((self.peek(from, to)?, to))
    }
}
