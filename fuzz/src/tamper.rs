//! A transport that alters some of the frames that it receives. They start out valid, so what is
//! made of them gets past the decoders and into the engine.

use std::ptr::NonNull;
use std::sync::{Arc, Mutex};
use std::task::Waker;

use allfold_backend_sim::SimTransport;
use allfold_transport_core::{
    Arm, Claim, Event, Frame, Header, LinkFacts, Peer, Post, Region, RemoteSpan, Result, Span,
    Ticket, Transport,
};
use arbitrary::Arbitrary;

/// The frames to alter.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lane {
    Control,
    /// Credit, collectives and tagged messages.
    Data,
}

/// A change to the frame with this number among those that the job has received on the lane.
#[derive(Debug, Clone, Arbitrary)]
pub struct Edit(u8, Change);

#[derive(Debug, Clone, Arbitrary)]
enum Change {
    Byte {
        at: u8,
        value: u8,
    },
    /// Puts a longer integer, as postcard writes them, in place of a byte.
    Integer {
        at: u8,
        below_a_power_of_two: u8,
        power: u8,
    },
    Splice {
        at: u8,
        removed: u8,
        inserted: Vec<u8>,
    },
    Channel(u8),
    Stamp {
        flipped: u64,
    },
    StampBit(u8),
    Flow(u32),
    /// Takes the payload of an earlier frame, which may have been for another rank.
    Replay(u8),
    Repeat,
}

#[derive(Clone)]
struct Altered {
    header: Header,
    payload: Vec<u8>,
    repeats: bool,
}

/// What all ranks of a job share.
pub struct Script {
    lane: Lane,
    edits: Vec<Edit>,
    seen: Vec<Vec<u8>>,
}

impl Script {
    pub fn new(lane: Lane, edits: Vec<Edit>) -> Arc<Mutex<Self>> {
        Arc::new(Mutex::new(Self { lane, edits, seen: Vec::new() }))
    }

    fn alter(&mut self, header: Header, payload: &[u8]) -> Altered {
        let mut frame = Altered { header, payload: payload.to_vec(), repeats: false };
        if (header.channel == 0) == (self.lane == Lane::Control)
            && let Ok(number) = u8::try_from(self.seen.len())
        {
            self.seen.push(payload.to_vec());
            for Edit(_, change) in self.edits.iter().filter(|edit| edit.0 == number) {
                change.apply(&mut frame, &self.seen);
            }
        }
        frame
    }
}

impl Change {
    fn apply(&self, frame: &mut Altered, seen: &[Vec<u8>]) {
        let Altered { header, payload, repeats } = frame;
        let mut splice = |at: u8, removed: u8, inserted: &[u8]| {
            let at = usize::from(at) % (payload.len() + 1);
            let end = payload.len().min(at + usize::from(removed));
            payload.splice(at..end, inserted.iter().copied());
        };
        match *self {
            Self::Byte { at, value } => splice(at, 1, &[value]),
            Self::Integer { at, below_a_power_of_two, power } => {
                let power = 1u64.checked_shl((power % 65).into()).unwrap_or(0);
                splice(at, 1, &varint(power.wrapping_sub(below_a_power_of_two.into())));
            }
            Self::Splice { at, removed, ref inserted } => splice(at, removed, inserted),
            Self::Channel(channel) => header.channel = channel.into(),
            Self::Stamp { flipped } => header.stamp ^= flipped,
            Self::StampBit(bit) => header.stamp ^= 1 << (bit % 64),
            Self::Flow(flow) => header.flow = flow,
            Self::Replay(number) => payload.clone_from(&seen[usize::from(number) % seen.len()]),
            Self::Repeat => *repeats = true,
        }
    }
}

fn varint(mut value: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while value >= 128 {
        bytes.push(value as u8 | 128);
        value >>= 7;
    }
    bytes.push(value as u8);
    bytes
}

struct Lent {
    header: Header,
    /// Words, for their alignment.
    payload: Vec<u64>,
    len: usize,
    repeats: bool,
}

pub struct Tampered {
    inner: SimTransport,
    script: Arc<Mutex<Script>>,
    /// By peer.
    lent: Vec<Option<Lent>>,
}

impl Tampered {
    pub fn new(inner: SimTransport, ranks: usize, script: Arc<Mutex<Script>>) -> Self {
        Self { inner, script, lent: (0..ranks).map(|_| None).collect() }
    }
}

// SAFETY: a lent copy stays in `lent` until it is released. All other pointers are the simulator's.
unsafe impl Transport for Tampered {
    fn peek(&mut self, peer: Peer, expected_len: usize) -> Option<Frame> {
        let frame = self.inner.peek(peer, expected_len)?;
        let longest = self.inner.link(peer).max_payload;
        let lent = self.lent[peer.index()].get_or_insert_with(|| {
            // SAFETY: the frame is lent until it is released.
            let payload = unsafe { std::slice::from_raw_parts(frame.payload.as_ptr(), frame.len) };
            let Altered { header, payload: bytes, repeats } =
                self.script.lock().unwrap().alter(frame.header, payload);
            let len = bytes.len().min(longest);
            let mut payload = vec![0; len.div_ceil(8)];
            bytemuck::cast_slice_mut(&mut payload)[..len].copy_from_slice(&bytes[..len]);
            Lent { header, payload, len, repeats }
        });
        let payload = NonNull::new(lent.payload.as_mut_ptr())?.cast();
        Some(Frame { header: lent.header, payload, len: lent.len })
    }

    fn release(&mut self, peer: Peer) {
        if !self.lent[peer.index()].take().expect("a release follows a peek").repeats {
            self.inner.release(peer);
        }
    }

    fn link(&self, peer: Peer) -> LinkFacts {
        self.inner.link(peer)
    }

    unsafe fn send(&mut self, peer: Peer, header: &Header, payload: Span) -> Post {
        // SAFETY: the caller's terms are the same.
        unsafe { self.inner.send(peer, header, payload) }
    }

    fn claim(&mut self, peer: Peer, len: usize, _: Claim) -> Option<NonNull<u8>> {
        self.inner.claim(peer, len, Claim::Fresh)
    }

    fn commit(&mut self, peer: Peer, header: &Header) {
        self.inner.commit(peer, header);
    }

    fn flush(&mut self) -> bool {
        self.inner.flush()
    }

    fn poll(&mut self, events: &mut Vec<Event>) {
        self.inner.poll(events);
    }

    fn arm(&mut self, waker: &Waker) -> Arm {
        self.inner.arm(waker)
    }

    fn descriptor(&self) -> Option<std::os::fd::BorrowedFd<'_>> {
        None
    }

    fn abort(&mut self, peer: Peer, cause: &str) {
        self.inner.abort(peer, cause);
    }

    fn quiesce(&mut self, ticket: Ticket) {
        self.inner.quiesce(ticket);
    }

    fn is_drained(&mut self) -> bool {
        self.inner.is_drained()
    }

    fn allocate(&mut self, len: usize) -> Option<Result<Box<dyn Region>>> {
        self.inner.allocate(len)
    }

    fn export(&mut self, span: Span) -> Option<RemoteSpan> {
        self.inner.export(span)
    }

    fn view(&mut self, peer: Peer, span: &RemoteSpan) -> Result<NonNull<u8>> {
        self.inner.view(peer, span)
    }

    fn revoke(&mut self, span: &RemoteSpan) {
        self.inner.revoke(span);
    }

    fn reserved_bytes(&self) -> usize {
        self.inner.reserved_bytes()
    }
}
