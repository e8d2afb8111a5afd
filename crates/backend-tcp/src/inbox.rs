//! Cuts a link's incoming bytes into frames, which are lent where they were read.

use allfold_transport_core::Frame;

use crate::MAX_PAYLOAD;
use crate::frame::{self, HEADER_LEN, MAX_WIRE_LEN, wire_len};
use crate::pool::{Buffer, Pool};

/// Up to this many bytes wait in the link's own memory rather than in a pool buffer.
pub(crate) const OWN_LEN: usize = 512;

/// The least that a read asks for, so that queued small frames come in one call.
const BATCH_LEN: usize = 16 << 10;

const _: () = assert!(OWN_LEN < BATCH_LEN && BATCH_LEN <= MAX_WIRE_LEN);

/// A header named this payload length, which is too long.
pub(crate) struct Oversized(pub usize);

pub(crate) struct Inbox {
    own: Buffer,
    borrowed: Option<Buffer>,
    /// The unreleased bytes are `start..end` of `borrowed` if there is one, and else of `own`.
    start: usize,
    end: usize,
    lent: Option<Frame>,
}

// SAFETY: `lent` points into a buffer that the inbox owns.
unsafe impl Send for Inbox {}

impl Default for Inbox {
    fn default() -> Self {
        Self { own: Buffer::new(OWN_LEN), borrowed: None, start: 0, end: 0, lent: None }
    }
}

impl Inbox {
    #[inline]
    pub fn lent(&self) -> Option<Frame> {
        self.lent
    }

    /// Whether `peek` has an answer that needs no read.
    pub fn is_ready(&self) -> bool {
        !matches!(self.oldest(), Ok(None))
    }

    /// Lends the oldest frame. `read` gives what has arrived, and 0 if nothing has.
    #[inline]
    pub fn peek(
        &mut self,
        expected_len: usize,
        pool: &mut Pool,
        mut read: impl FnMut(&mut [u8]) -> usize,
    ) -> Result<Option<Frame>, Oversized> {
        let mut may_have_more = true;
        loop {
            self.lent = self.oldest()?;
            if self.lent.is_some() || !may_have_more {
                return Ok(self.lent);
            }
            may_have_more = self.fill(expected_len, pool, &mut read);
        }
    }

    #[inline]
    pub fn release(&mut self, pool: &mut Pool) {
        if let Some(frame) = self.lent.take() {
            self.start += wire_len(frame.len);
            if self.start == self.end {
                self.clear(pool);
            }
        }
    }

    /// Drops all bytes. No frame may be lent.
    #[inline]
    pub fn clear(&mut self, pool: &mut Pool) {
        (self.start, self.end) = (0, 0);
        if let Some(buffer) = self.borrowed.take() {
            pool.put(buffer);
        }
    }

    #[inline]
    fn buffer(&self) -> &Buffer {
        self.borrowed.as_ref().unwrap_or(&self.own)
    }

    #[inline]
    fn held(&self) -> &[u8] {
        self.buffer().get(self.start..self.end)
    }

    #[inline]
    fn oldest(&self) -> Result<Option<Frame>, Oversized> {
        let Some((header, len)) = frame::decode(self.held()) else { return Ok(None) };
        if len > MAX_PAYLOAD {
            return Err(Oversized(len));
        }
        Ok((self.start + wire_len(len) <= self.end).then(|| {
            let at = self.start + HEADER_LEN;
            Frame { header, payload: self.buffer().lend(at..at + len).cast(), len }
        }))
    }

    /// Reads once towards the oldest frame, and says whether the read got all that it asked for.
    #[inline]
    fn fill(
        &mut self,
        expected_len: usize,
        pool: &mut Pool,
        read: &mut impl FnMut(&mut [u8]) -> usize,
    ) -> bool {
        let len = frame::decode(self.held()).map_or(expected_len, |(_, len)| len);
        let frame_len = wire_len(len.min(MAX_PAYLOAD));
        let held_len = self.end - self.start;
        // A few bytes move to the front of a fresh buffer. More stay where they are, and then the
        // read stops at their frame's end, so that the next frame starts a buffer again.
        let (mut buffer, limit) = match self.borrowed.take_if(|_| held_len > OWN_LEN) {
            Some(buffer) => (buffer, self.start + frame_len),
            None => {
                self.give_back(pool);
                let mut buffer = pool.take();
                buffer.get_mut(0..held_len).copy_from_slice(self.held());
                (self.start, self.end) = (0, held_len);
                (buffer, frame_len.max(BATCH_LEN))
            }
        };
        self.end += read(buffer.get_mut(self.end..limit));
        self.borrowed = Some(buffer);
        let is_full = self.end == limit;
        if self.end - self.start <= OWN_LEN {
            self.give_back(pool);
        }
        is_full
    }

    /// Returns the pool buffer, if any. What it holds must fit in the link's own memory.
    #[inline]
    fn give_back(&mut self, pool: &mut Pool) {
        if let Some(buffer) = self.borrowed.take() {
            let held = buffer.get(self.start..self.end);
            self.own.get_mut(0..held.len()).copy_from_slice(held);
            (self.start, self.end) = (0, held.len());
            pool.put(buffer);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use allfold_transport_core::{Header, PAYLOAD_ALIGN};

    use super::*;

    fn stream(lens: &[usize]) -> Vec<u8> {
        let frames = lens.iter().zip(0u8..).map(|(&len, number)| {
            let wire_header =
                frame::encode(&Header { stamp: number.into(), ..Header::default() }, len);
            [&wire_header, &vec![number; len][..], frame::padding(len)].concat()
        });
        frames.collect::<Vec<_>>().concat()
    }

    /// Receives `lens` in reads of at most `step` bytes, and counts the reads.
    fn receive(lens: &[usize], step: usize, hint: impl Fn(usize) -> usize) -> usize {
        let (mut inbox, mut pool, mut reads) = (Inbox::default(), Pool::default(), 0);
        let stream = stream(lens);
        let mut rest = &stream[..];
        for (&len, number) in lens.iter().zip(0u8..) {
            let frame = loop {
                let read = |into: &mut [u8]| {
                    reads += 1;
                    assert!(!rest.is_empty() && !into.is_empty());
                    (&mut rest).take(step as u64).read(into).unwrap()
                };
                if let Some(frame) = inbox.peek(hint(len), &mut pool, read).ok().unwrap() {
                    break frame;
                }
            };
            assert_eq!((frame.len, frame.header.stamp), (len, number.into()));
            assert!(frame.payload.addr().get().is_multiple_of(PAYLOAD_ALIGN));
            // SAFETY: the inbox owns the payload, and lends it until the release below.
            let payload = unsafe { std::slice::from_raw_parts(frame.payload.as_ptr(), len) };
            assert!(payload.iter().all(|&byte| byte == number));
            inbox.release(&mut pool);
        }
        assert!(inbox.borrowed.is_none());
        reads
    }

    #[test]
    fn frames_survive_any_split_and_any_hint() {
        let lens = [0, 3, 448, 449, MAX_PAYLOAD - 600, MAX_PAYLOAD, 1, BATCH_LEN, 9, MAX_PAYLOAD];
        for step in [1, 23, OWN_LEN, OWN_LEN + 1, 70_001, usize::MAX] {
            for hint in [0, 5000, MAX_PAYLOAD, usize::MAX] {
                receive(&lens, step, |_| hint);
            }
        }
    }

    #[test]
    fn an_expected_frame_or_a_queue_of_small_ones_takes_one_read() {
        assert_eq!(receive(&[MAX_PAYLOAD, 100_001, MAX_PAYLOAD], usize::MAX, |len| len), 3);
        assert_eq!(receive(&[8; 200], usize::MAX, |len| len), 1);
    }
}
