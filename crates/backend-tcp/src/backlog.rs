//! The bytes of a link's frames that may have to be sent again. Nothing here does I/O.
//!
//! A *position* counts the bytes that the link has carried in one direction since it began.

use std::collections::VecDeque;
use std::ptr::NonNull;

use allfold_transport_core::{Header, Ticket};

use crate::frame::{self, HEADER_LEN, wire_len};
use crate::pool::{Buffer, CACHE_LINE, Pool};

/// The length of each of a link's own two buffers. One fills while the other is acknowledged, so a
/// link with only short frames borrows nothing.
pub(crate) const OWN_LEN: usize = 4 << 10;

/// Enough for Linux's default send buffer, so that the queue does not grow on a warm link.
const USUAL_CHUNKS: usize = 20;

/// A payload that stays in the caller's memory, in the hope that it is acknowledged before the
/// caller needs that memory back.
pub(crate) struct Loan {
    ticket: Ticket,
    /// Empty once it is copied.
    payload: NonNull<[u8]>,
}

// SAFETY: the payload is only read, and its lender waits for the ticket on whichever thread.
unsafe impl Send for Loan {}

impl Loan {
    /// # Safety
    ///
    /// `payload` stays readable and unchanged until the backlog has ended the loan, or is dropped.
    pub unsafe fn new(ticket: Ticket, payload: &[u8]) -> Self {
        Self { ticket, payload: payload.into() }
    }
}

struct Chunk {
    buffer: Buffer,
    /// The position of the buffer's first byte.
    start: u64,
    len: usize,
}

/// A frame is never split, and a pool buffer has room for two. So every pool buffer but the last
/// has been filled to more than half.
pub(crate) struct Backlog {
    chunks: VecDeque<Chunk>,
    own: Vec<Buffer>,
    /// Each with the position of its payload, oldest first.
    loans: VecDeque<(u64, Loan)>,
    start: u64,
    end: u64,
    /// The length of the payload that the caller is writing behind the last chunk's bytes.
    claimed: Option<usize>,
}

impl Default for Backlog {
    fn default() -> Self {
        let chunks = VecDeque::with_capacity(USUAL_CHUNKS);
        let own = vec![Buffer::new(OWN_LEN), Buffer::new(OWN_LEN)];
        Self { chunks, own, loans: VecDeque::new(), start: 0, end: 0, claimed: None }
    }
}

impl Backlog {
    /// The position of the first byte that is kept.
    #[inline]
    pub fn start(&self) -> u64 {
        self.start
    }

    /// The position of the next frame.
    #[inline]
    pub fn end(&self) -> u64 {
        self.end
    }

    /// Whether `len` more bytes need no other buffer.
    #[inline]
    pub fn has_room(&self, len: usize) -> bool {
        self.chunks.back().is_some_and(|last| last.len + len <= last.buffer.len())
    }

    /// Whether it holds a buffer of the pool.
    #[inline]
    pub fn has_borrowed(&self) -> bool {
        self.chunks.len() + self.own.len() > 2
    }

    /// The next of the kept bytes from `position` on, which must be behind all uncopied loans.
    #[inline]
    pub fn bytes_at(&self, position: u64) -> &[u8] {
        let chunk = self.chunks.iter().rfind(|chunk| chunk.start <= position);
        chunk.map_or(&[], |chunk| chunk.buffer.get((position - chunk.start) as usize..chunk.len))
    }

    /// Adds a frame's header, payload and padding, less the bytes that [`forget`](Self::forget) has
    /// passed already. There must be no claim. With a `loan`, the payload's room is left empty.
    #[inline]
    pub fn append(&mut self, parts: [&[u8]; 3], loan: Option<Loan>, pool: &mut Pool) {
        // Whole cache lines are left out, so that the payloads behind this one stay aligned.
        let mut skipped = self.start.saturating_sub(self.end) as usize / CACHE_LINE * CACHE_LINE;
        let len = parts.iter().map(|part| part.len()).sum::<usize>() - skipped;
        let is_copied = [true, loan.is_none(), true];
        self.loans.extend(loan.map(|loan| (self.end + HEADER_LEN as u64, loan)));
        self.end += skipped as u64;
        if len > 0 {
            let chunk = self.chunk_for(len, pool);
            for (part, is_copied) in parts.into_iter().zip(is_copied) {
                let rest = part.get(skipped..).unwrap_or_default();
                skipped = skipped.saturating_sub(part.len());
                if is_copied {
                    chunk.buffer.get_mut(chunk.len..chunk.len + rest.len()).copy_from_slice(rest);
                }
                chunk.len += rest.len();
            }
            self.end += len as u64;
        }
    }

    #[inline]
    pub fn has_loans(&self) -> bool {
        !self.loans.is_empty()
    }

    /// Ends the oldest loan, if that needs no copy or `may_copy`.
    pub fn end_loan(&mut self, may_copy: bool) -> Option<Ticket> {
        let (position, loan) = self.loans.front()?;
        if !may_copy && position + loan.payload.len() as u64 > self.start {
            return None;
        }
        self.copy_loan(0);
        self.loans.pop_front().map(|(_, loan)| loan.ticket)
    }

    /// Ends the loan with this ticket, if there is one.
    pub fn end_loan_of(&mut self, ticket: Ticket) {
        if let Some(index) = self.loans.iter().position(|(_, loan)| loan.ticket == ticket) {
            self.copy_loan(index);
            self.loans.remove(index);
        }
    }

    /// Fills the rooms that loans have left empty, so that all kept bytes can be read.
    pub fn copy_loans(&mut self) {
        (0..self.loans.len()).for_each(|index| self.copy_loan(index));
    }

    fn copy_loan(&mut self, index: usize) {
        let (position, loan) = &mut self.loans[index];
        let from = self.start.max(*position);
        // SAFETY: the payload is readable and unchanged while its loan lasts.
        let payload =
            unsafe { std::mem::replace(&mut loan.payload, NonNull::from(&[][..])).as_ref() };
        if let Some(rest @ [_, ..]) = payload.get((from - *position) as usize..) {
            let chunk = self.chunks.iter_mut().rfind(|chunk| chunk.start <= from);
            let chunk = chunk.expect("it is kept");
            let at = (from - chunk.start) as usize;
            chunk.buffer.get_mut(at..at + rest.len()).copy_from_slice(rest);
        }
    }

    /// Lends room for a payload: the same, if the same length is claimed again.
    #[inline]
    pub fn claim(&mut self, len: usize, pool: &mut Pool) -> NonNull<u8> {
        if self.claimed != Some(len) {
            self.drop_claim(pool);
        }
        self.claimed = Some(len);
        let chunk = self.chunk_for(wire_len(len), pool);
        chunk.buffer.lend(chunk.len + HEADER_LEN..chunk.len + HEADER_LEN + len).cast()
    }

    /// Adds the payload that `claim` lent room for.
    #[inline]
    pub fn commit(&mut self, header: &Header) {
        let (Some(len), Some(chunk)) = (self.claimed.take(), self.chunks.back_mut()) else {
            return;
        };
        let wire = chunk.buffer.get_mut(chunk.len..chunk.len + wire_len(len));
        wire[..HEADER_LEN].copy_from_slice(&frame::encode(header, len));
        wire[HEADER_LEN + len..].fill(0);
        chunk.len += wire.len();
        self.end += wire.len() as u64;
    }

    /// Ends the claim, if there is one.
    #[inline]
    pub fn drop_claim(&mut self, pool: &mut Pool) {
        if self.claimed.take().is_some() {
            if self.chunks.back().is_some_and(|last| last.len == 0) {
                let unused = self.chunks.pop_back();
                self.give_back(unused, pool);
            }
            self.forget(self.start, pool);
        }
    }

    /// Drops the bytes before `position`, which may lie within the frame that is appended next.
    pub fn forget(&mut self, position: u64, pool: &mut Pool) {
        self.start = self.start.max(position);
        while self.chunks.len() > usize::from(self.claimed.is_some())
            && self.chunks[0].start + self.chunks[0].len as u64 <= self.start
        {
            let acknowledged = self.chunks.pop_front();
            self.give_back(acknowledged, pool);
        }
    }

    #[inline]
    fn chunk_for(&mut self, len: usize, pool: &mut Pool) -> &mut Chunk {
        if !self.has_room(len) {
            let own = if len <= OWN_LEN { self.own.pop() } else { None };
            let buffer = own.unwrap_or_else(|| pool.take());
            self.chunks.push_back(Chunk { buffer, start: self.end, len: 0 });
        }
        self.chunks.back_mut().expect("it has room")
    }

    fn give_back(&mut self, chunk: Option<Chunk>, pool: &mut Pool) {
        match chunk.map(|chunk| chunk.buffer) {
            Some(buffer) if buffer.len() == OWN_LEN => self.own.push(buffer),
            buffer => buffer.into_iter().for_each(|buffer| pool.put(buffer)),
        }
    }
}
