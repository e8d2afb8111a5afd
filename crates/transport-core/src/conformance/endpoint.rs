//! One rank under test. Its frames are numbered, so the receiver knows every byte to expect.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Wake, Waker};

use rustc_hash::{FxHashMap, FxHashSet};
use rustix::event::{PollFd, PollFlags, Timespec};

use crate::{Arm, Claim, Event, Frame, Header, PAYLOAD_ALIGN, Peer, Post, Span, Ticket, Transport};

/// What is written over memory that the transport must not read again.
pub const SCRIBBLE: u8 = 0xEE;

/// The two ways to post a frame.
#[derive(Debug, Clone, Copy)]
pub enum Via {
    Send,
    Claim,
}

impl Via {
    /// Runs of both ways, out of step with the cycles of lengths.
    pub fn mixed(number: usize) -> Self {
        if number % 7 < 4 { Self::Send } else { Self::Claim }
    }
}

pub fn peer(rank: usize) -> Peer {
    Peer(rank as u32)
}

/// Bytes that differ for each `header` and at each offset.
pub fn pattern(header: &Header, len: usize) -> Vec<u8> {
    const ODD: u64 = 0x9E37_79B9_7F4A_7C15;
    let mut word = (header.channel ^ header.stamp.rotate_left(16)).wrapping_mul(ODD);
    let mut bytes = Vec::with_capacity(len + 8);
    while bytes.len() < len {
        word = word.wrapping_add(ODD);
        bytes.extend_from_slice(&(word ^ (word >> 29)).to_le_bytes());
    }
    bytes.truncate(len);
    bytes
}

fn numbered(from: usize, to: usize, number: usize, len: usize) -> Header {
    Header { channel: (from as u64) << 8 | to as u64, stamp: number as u64, flow: len as u32 }
}

#[derive(Default)]
struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::SeqCst);
    }
}

pub struct Endpoint {
    // Declared first, so that it is dropped before the sources that it may still read.
    pub transport: Box<dyn Transport>,
    rank: usize,
    /// Frames posted to and released from each peer.
    pub sent: Vec<usize>,
    pub received: Vec<usize>,
    /// The peers that the latest poll reported.
    pub readable: Vec<usize>,
    /// How each link ended.
    pub lost: Vec<Option<String>>,
    pub pending: FxHashMap<Ticket, (usize, Vec<u8>)>,
    pub tickets: FxHashSet<Ticket>,
    /// The tickets that have been reported.
    pub freed: FxHashSet<Ticket>,
    woken: Arc<Flag>,
}

impl Endpoint {
    pub fn new(transport: Box<dyn Transport>, rank: usize, ranks: usize) -> Self {
        Self {
            transport,
            rank,
            sent: vec![0; ranks],
            received: vec![0; ranks],
            readable: Vec::new(),
            lost: vec![None; ranks],
            pending: FxHashMap::default(),
            tickets: FxHashSet::default(),
            freed: FxHashSet::default(),
            woken: Arc::default(),
        }
    }

    pub fn poll(&mut self) {
        let earlier = Event::Readable(peer(self.rank));
        let mut events = vec![earlier.clone()];
        self.transport.poll(&mut events);
        assert_eq!(events.first(), Some(&earlier), "poll must append to its events");
        self.readable.clear();
        for event in events.drain(1..) {
            match event {
                Event::Readable(from) => self.readable.push(from.index()),
                Event::SourceFree(ticket) => {
                    assert!(self.tickets.contains(&ticket), "{ticket:?} was never given out");
                    self.freed.insert(ticket);
                    self.free_source(ticket);
                }
                Event::Lost { peer, cause, .. } => {
                    let before = self.lost[peer.index()].replace(cause);
                    assert_eq!(before, None, "the loss of {peer:?} was reported twice");
                    let sources = self.pending.extract_if(|_, (to, _)| *to == peer.index());
                    sources.for_each(|(_, (_, source))| scribble(source));
                }
                Event::Interrupted { .. } | Event::Resumed(_) | Event::Notice(_) => {}
            }
        }
    }

    pub fn free_source(&mut self, ticket: Ticket) {
        if let Some((_, source)) = self.pending.remove(&ticket) {
            scribble(source);
        }
    }

    /// The header of the next frame to `to`.
    pub fn next_header(&self, to: usize, len: usize) -> Header {
        numbered(self.rank, to, self.sent[to], len)
    }

    /// Posts the next numbered frame, unless it is refused.
    pub fn post(&mut self, to: usize, len: usize, via: Via) -> bool {
        let header = self.next_header(to, len);
        match via {
            Via::Send => self.send(to, &header, len),
            Via::Claim => self.fill(to, len, Claim::Fresh).map(|_| self.commit(to, len)).is_some(),
        }
    }

    pub fn send(&mut self, to: usize, header: &Header, len: usize) -> bool {
        // Sources need no alignment, so most are given none.
        let skew = self.sent[to] % PAYLOAD_ALIGN;
        let source = [&[0; PAYLOAD_ALIGN][..skew], &pattern(header, len)].concat();
        // SAFETY: `source` is untouched during the call, and `pending` then owns it until it is free.
        match unsafe { self.transport.send(peer(to), header, Span::from(&source[skew..])) } {
            Post::TryAgain => return false,
            Post::Done => scribble(source),
            Post::Pending(ticket) => {
                self.pending.insert(ticket, (to, source));
                assert!(self.tickets.insert(ticket), "{ticket:?} was given out twice");
            }
        }
        self.sent[to] += 1;
        true
    }

    /// Claims a slot and writes `bytes` to it.
    pub fn claim(&mut self, to: usize, bytes: &[u8], claim: Claim) -> Option<NonNull<u8>> {
        let slot = self.transport.claim(peer(to), bytes.len(), claim)?;
        assert!(slot.addr().get().is_multiple_of(PAYLOAD_ALIGN), "a slot is misaligned");
        // SAFETY: the transport has just lent this many bytes, and `bytes` is our own memory.
        unsafe { slot.as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Some(slot)
    }

    /// Claims a slot and writes the next numbered frame to it.
    pub fn fill(&mut self, to: usize, len: usize, claim: Claim) -> Option<NonNull<u8>> {
        self.claim(to, &pattern(&self.next_header(to, len), len), claim)
    }

    pub fn commit(&mut self, to: usize, len: usize) {
        let header = self.next_header(to, len);
        self.transport.commit(peer(to), &header);
        self.sent[to] += 1;
    }

    /// Peeks, and demands the next numbered frame.
    pub fn peek(&mut self, from: usize) -> Option<Frame> {
        let number = self.received[from];
        // The hint is mostly wrong, which must do no harm.
        let max_payload = self.transport.link(peer(from)).max_payload;
        let frame = self.transport.peek(peer(from), [0, 8, max_payload][number % 3])?;
        let expected = numbered(from, self.rank, number, frame.len);
        assert_eq!(
            frame.header, expected,
            "frame {number} from rank {from} is missing, out of order or of the wrong length"
        );
        // SAFETY: the frame was just lent.
        unsafe { verify(&frame) };
        Some(frame)
    }

    pub fn release(&mut self, from: usize) {
        self.transport.release(peer(from));
        self.received[from] += 1;
    }

    /// Checks and releases one frame, if there is one.
    pub fn take(&mut self, from: usize) -> bool {
        self.peek(from).map(|_| self.release(from)).is_some()
    }

    /// Takes all that has arrived, and returns how many frames that makes since the start.
    pub fn drain(&mut self, from: usize) -> usize {
        while self.take(from) {}
        self.received[from]
    }

    pub fn arm(&mut self) -> Arm {
        // A new waker each time exposes a transport that keeps the first.
        self.woken = Arc::default();
        self.transport.arm(&Waker::from(self.woken.clone()))
    }

    pub fn is_woken(&self) -> bool {
        let Some(descriptor) = self.transport.descriptor() else {
            return self.woken.0.load(Ordering::SeqCst);
        };
        let mut descriptors = [PollFd::new(&descriptor, PollFlags::IN)];
        rustix::event::poll(&mut descriptors, Some(&Timespec::default())) == Ok(1)
    }
}

fn scribble(mut source: Vec<u8>) {
    source.fill(SCRIBBLE);
    std::hint::black_box(&source);
}

/// Demands the payload that belongs to the frame's header.
///
/// # Safety
///
/// The frame has not been released.
pub unsafe fn verify(frame: &Frame) {
    assert!(frame.payload.addr().get().is_multiple_of(PAYLOAD_ALIGN), "a payload is misaligned");
    // SAFETY: the transport lends the payload until the release.
    let payload = unsafe { frame.bytes() };
    let expected = pattern(&frame.header, frame.len);
    assert!(
        payload == expected,
        "{frame:?} is wrong from byte {}",
        payload.iter().zip(&expected).take_while(|(got, wanted)| got == wanted).count()
    );
}
