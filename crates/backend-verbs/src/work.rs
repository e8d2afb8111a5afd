//! A rail's requests, which are kept until they are complete so that they can be made again.
//!
//! A queue pair carries out its requests in order. So once both ends have destroyed it, the peer's
//! [`Receipt`] divides those that were in it into three runs:
//!
//! ```text
//! | have arrived | unknown | have not arrived |
//!               ^          ^ the first immediate or mark that the peer lacks
//!               the last immediate or mark that it has
//! ```
//!
//! A *mark* is a write of one byte, which counts the marks so far. Marks go around a request that
//! must not run twice, and leave it unknown only if the rail fails just as it passes.

use std::collections::VecDeque;

use allfold_transport_core::Ticket;

use crate::ibv::{MAX_BATCH, Operation, Request};
use crate::memory::Buffer;
use crate::wire::{EAGER_BYTES, HEADER_BYTES, Key, Receipt, SHORT_BYTES};

pub(crate) const SEND_DEPTH: usize = 64;
/// A request frees its place in the queue only when it or a later one is signalled.
const SIGNAL_EVERY: usize = 16;
/// The most that is ever sent inline.
pub(crate) const INLINE_BYTES: usize = HEADER_BYTES + SHORT_BYTES;

/// The low half of a completion's id. For a send, that counts the queue pair's requests.
pub(crate) const RECEIVE: u32 = 1 << 31;

const _: () = assert!(SEND_DEPTH <= u8::MAX as usize, "a mark must tell those in flight apart");

/// What is to be done when a request completes.
#[derive(Debug, Clone, Copy)]
pub(crate) enum CompletionAction {
    None,
    /// Nothing, since it is a mark.
    Mark,
    /// Nothing, but the request must be signalled, since a caller waits for it.
    Signal,
    /// It has shown that the rail works.
    Probe,
    FreeBuffer(Buffer),
    /// It is a piece of the incoming frame with this number.
    Fetch(u64),
    /// It is a piece of this transfer.
    Transfer(Ticket),
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Work {
    pub operation: Operation,
    pub local: Key,
    pub remote: Key,
    pub len: usize,
    pub action: CompletionAction,
}

impl Work {
    #[inline]
    pub fn is_immediate(&self) -> bool {
        matches!(self.operation, Operation::Notify(_))
    }

    #[inline]
    pub fn is_atomic(&self) -> bool {
        matches!(self.operation, Operation::FetchAdd(_) | Operation::CompareSwap { .. })
    }

    /// Whether its answer brings data.
    #[inline]
    pub fn is_fetch(&self) -> bool {
        self.is_atomic() || matches!(self.operation, Operation::Read)
    }

    /// A put of one word may be a signal, which its target has already seen and reset.
    #[inline]
    pub fn is_word_put(&self) -> bool {
        self.len == 8 && self.is_put() && self.remote.address.is_multiple_of(8)
    }

    fn is_put(&self) -> bool {
        matches!(self.operation, Operation::Write | Operation::WriteNotInline)
            && matches!(self.action, CompletionAction::Transfer(_))
    }

    /// Whether it holds a buffer that a completion is sure to free.
    pub fn holds_long_buffer(&self) -> bool {
        matches!(self.action, CompletionAction::FreeBuffer(_)) && self.len > INLINE_BYTES
    }

    /// Leaves the reading of a put's source to the device, which refuses a key that has ended.
    pub fn forbid_inline(&mut self) {
        if self.is_put() {
            self.operation = Operation::WriteNotInline;
        }
    }
}

/// What a receipt says of the requests that were not known to be complete.
#[derive(Default)]
pub(crate) struct Settlement {
    pub complete: Vec<Work>,
    pub to_repeat: Vec<Work>,
}

/// The requests of one queue pair, which outlive it.
#[derive(Default)]
pub(crate) struct SendQueue {
    work: VecDeque<Work>,
    /// How many at its front the queue pair has been given.
    posted: usize,
    /// The number of the first of them.
    oldest: u32,
    /// How many at their end will not complete visibly.
    unsignalled: usize,
    /// The immediates and marks that are complete.
    confirmed: Receipt,
    /// The value of the latest mark.
    mark: u8,
    /// A fetch is posted only once the writes before it are complete.
    pub has_write_fence: bool,
}

impl SendQueue {
    pub fn new() -> Self {
        Self { work: VecDeque::with_capacity(MAX_BATCH), ..Self::default() }
    }

    #[inline]
    pub fn push(&mut self, work: Work) {
        self.work.push_back(work);
    }

    /// `byte_values` holds each value at its own offset.
    pub fn push_mark(&mut self, byte_values: Key, remote: Key) {
        self.mark = self.mark.wrapping_add(1);
        let (local, action) = (byte_values.at(self.mark.into()), CompletionAction::Mark);
        self.push(Work { operation: Operation::Write, local, remote, len: 1, action });
    }

    pub fn work(&mut self) -> impl Iterator<Item = &mut Work> {
        self.work.iter_mut()
    }

    pub fn is_empty(&self) -> bool {
        self.work.is_empty()
    }

    #[inline]
    pub fn has_unposted(&self) -> bool {
        self.work.len() > self.posted
    }

    /// Whether no completion will tell when the last request has arrived.
    pub fn ends_unsignalled(&self) -> bool {
        !self.has_unposted() && self.unsignalled > 0
    }

    /// Whether a fetch that is pushed now would wait for a write.
    pub fn would_hold_fetch(&self) -> bool {
        self.has_write_fence && self.work.back().is_some_and(|last| !last.is_fetch())
    }

    /// The requests for one doorbell, if there are any that have room. They count as posted.
    #[inline]
    pub fn next_batch(
        &mut self,
        first_id: u64,
        rail: usize,
        max_inline: usize,
    ) -> Option<impl Iterator<Item = Request>> {
        let start = self.posted;
        let mut end = self.work.len().min(SEND_DEPTH).min(start + MAX_BATCH);
        if self.has_write_fence {
            let is_held = |&at: &usize| self.work[at].is_fetch() && !self.work[at - 1].is_fetch();
            end = (start.max(1)..end).find(is_held).unwrap_or(end);
        }
        (start < end).then_some(())?;
        self.posted = end;
        let mut is_awaited = false;
        Some((start..end).map(move |index| {
            let work = &self.work[index];
            let Work { operation, len, .. } = *work;
            let is_from_host = matches!(operation, Operation::Write | Operation::Notify(_));
            let is_inline = is_from_host && len <= max_inline;
            is_awaited |= match work.action {
                CompletionAction::None | CompletionAction::Mark => false,
                // Its buffer is kept only for a repeat, and is small.
                CompletionAction::FreeBuffer(_) => !is_inline,
                _ => true,
            };
            // A long request's completion must not wait for those behind it, and an atomic's must
            // not be lost with them.
            let is_signalled = self.unsignalled + 1 == SIGNAL_EVERY
                || is_awaited && (index + 1 == end || len > EAGER_BYTES || work.is_atomic());
            is_awaited &= !is_signalled;
            self.unsignalled = if is_signalled { 0 } else { self.unsignalled + 1 };
            let id = first_id | u64::from(self.oldest.wrapping_add(index as u32) & !RECEIVE);
            let (local, remote) = (work.local.on(rail), work.remote.on(rail));
            Request { id, operation, local, remote, len: len as u32, is_inline, is_signalled }
        }))
    }

    /// The oldest request, if the completion of request `number` covers it.
    #[inline]
    pub fn next_complete(&mut self, number: u32) -> Option<Work> {
        let distance = number.wrapping_sub(self.oldest) & !RECEIVE;
        if distance as usize >= self.posted {
            return None;
        }
        let work = self.work.pop_front()?;
        (self.oldest, self.posted) = (self.oldest.wrapping_add(1), self.posted - 1);
        self.confirmed = counting(self.confirmed, &work);
        Some(work)
    }

    /// Empties the queue for the next queue pair, unless that would lose or double something.
    pub fn settle(&mut self, receipt: Receipt) -> Result<Settlement, &'static str> {
        let (mut counted, mut arrived, mut missing) = (self.confirmed, 0, self.posted);
        for (index, work) in self.work.iter().enumerate().take(self.posted) {
            let with_it = counting(counted, work);
            if with_it == counted {
                continue;
            }
            if counted == receipt {
                missing = index;
                break;
            }
            (counted, arrived) = (with_it, index + 1);
        }
        if counted != receipt {
            return Err("its account of what had arrived was wrong");
        }
        let mut settlement = Settlement::default();
        for (index, work) in self.work.iter().enumerate() {
            if work.is_atomic() && index < missing {
                return Err("an atomic operation was in flight, whose outcome is unknown");
            }
            if work.is_word_put() && (arrived..missing).contains(&index) {
                return Err("a signal was in flight, whose outcome is unknown");
            }
            match (work.action, work.operation) {
                (CompletionAction::Mark | CompletionAction::Probe, _) => {}
                // Its answer may be lost.
                (_, Operation::Read) => settlement.to_repeat.push(*work),
                _ if index < arrived => settlement.complete.push(*work),
                _ => settlement.to_repeat.push(*work),
            }
        }
        *self = Self::new();
        Ok(settlement)
    }
}

/// What `receipt` becomes when `work` arrives.
#[inline]
fn counting(receipt: Receipt, work: &Work) -> Receipt {
    let is_mark = matches!(work.action, CompletionAction::Mark);
    Receipt {
        immediates: receipt.immediates.wrapping_add(work.is_immediate().into()),
        marks: receipt.marks.wrapping_add(is_mark.into()),
    }
}
