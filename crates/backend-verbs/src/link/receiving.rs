//! Incoming frames, from their immediate until their release.

use std::collections::VecDeque;
use std::ptr::NonNull;

use allfold_transport_core::{Frame, Header, PAYLOAD_ALIGN};

use super::{Cause, Link};
use crate::MAX_PAYLOAD;
use crate::ibv::Operation;
use crate::memory::Buffer;
use crate::resources::Resources;
use crate::wire::{
    Ack, EAGER_RING_BYTES, HEADER_BYTES, Immediate, Key, POOLED_RING_BYTES, RingKind, WINDOW,
    WireHeader, footprint,
};
use crate::work::CompletionAction;

struct Incoming {
    header: Header,
    len: usize,
    kind: RingKind,
    /// What follows its header in the ring: the payload, or the key to it.
    body: usize,
    state: State,
}

#[derive(Clone, Copy)]
enum State {
    InRing,
    Announced,
    /// It is complete once no requests are left.
    Fetching {
        buffer: Buffer,
        requests: usize,
    },
}

impl Incoming {
    #[inline]
    fn payload(&self) -> Option<usize> {
        match self.state {
            State::InRing => Some(self.body),
            State::Fetching { buffer, requests: 0 } => Some(buffer.address),
            _ => None,
        }
    }
}

struct PooledRing {
    number: usize,
    /// The frames in it.
    frames: usize,
    is_returned: bool,
}

#[derive(Default)]
pub(super) struct Inbox {
    frames: VecDeque<Incoming>,
    /// The number of the first of them, which is how many were released.
    released: u64,
    /// The number of the first frame that is not known to be complete.
    complete: u64,
    announced: usize,
    buffers: usize,
    is_lent: bool,
    pooled: Option<PooledRing>,
    fetched: u8,
    last_ack: Ack,
    /// The bytes released since then, in the eager ring and in the pooled ring.
    unacked_bytes: [usize; 2],
}

impl Inbox {
    pub fn new() -> Self {
        Self { frames: VecDeque::with_capacity(WINDOW), ..Self::default() }
    }

    /// The caller tells the peer.
    #[inline]
    pub fn take_ack(&mut self) -> Ack {
        self.unacked_bytes = [0; 2];
        self.last_ack = Ack { released: self.released as u8, fetched: self.fetched };
        self.last_ack
    }

    /// Usually a frame in the other direction carries the ack before this is so.
    #[inline]
    fn is_ack_due(&self) -> bool {
        let [eager_ring, pooled] = self.unacked_bytes;
        let frames = usize::from((self.released as u8).wrapping_sub(self.last_ack.released));
        self.fetched != self.last_ack.fetched
            || frames >= WINDOW / 4
            || eager_ring >= EAGER_RING_BYTES / 4
            || pooled >= POOLED_RING_BYTES / 4
    }

    /// Rails finish in any order, but frames count as complete only in the order of sending.
    #[inline]
    fn count_complete(&mut self) {
        while let Some(frame) = self.frames.get((self.complete - self.released) as usize)
            && frame.payload().is_some()
        {
            self.fetched = self.fetched.wrapping_add(!matches!(frame.state, State::InRing) as u8);
            self.complete += 1;
        }
    }

    #[inline]
    fn discard(&mut self, shared: &mut Resources, frame: &Incoming) {
        match frame.state {
            State::InRing => {}
            State::Announced => self.announced -= 1,
            State::Fetching { buffer, .. } => {
                shared.incoming.give_back(buffer);
                self.buffers -= 1;
            }
        }
        if let (RingKind::Pooled, Some(pooled)) = (frame.kind, &mut self.pooled) {
            pooled.frames -= 1;
            self.free_pooled_ring(shared);
        }
    }

    fn free_pooled_ring(&mut self, shared: &mut Resources) {
        if let Some(pooled) = self.pooled.take_if(|pooled| pooled.is_returned && pooled.frames == 0)
        {
            shared.ring_pool.end(pooled.number);
        }
    }
}

impl Link {
    #[inline]
    pub(super) fn handle_frame(
        &mut self,
        shared: &mut Resources,
        kind: RingKind,
        offset: usize,
    ) -> Option<()> {
        let inbox = &mut self.inbox;
        let (ring, ring_bytes, pooled) = match kind {
            RingKind::Eager => (self.eager_ring.address as usize, EAGER_RING_BYTES, None),
            RingKind::Pooled => {
                let number = inbox.pooled.as_ref().filter(|pooled| !pooled.is_returned)?.number;
                let first = shared.first_pooled_ring().address as usize;
                (first + number * POOLED_RING_BYTES, POOLED_RING_BYTES, Some(number))
            }
        };
        let room = ring_bytes.checked_sub(offset + HEADER_BYTES)?;
        (offset.is_multiple_of(PAYLOAD_ALIGN) && inbox.frames.len() < WINDOW).then_some(())?;
        // SAFETY: the header is aligned and lies within our ring, and any bits are a header.
        let wire = unsafe { ((ring + offset) as *const WireHeader).read_volatile() };
        let len = wire.len as usize;
        let is_fetched = wire.is_fetched != 0;
        let fits = match is_fetched {
            true => size_of::<Key>() <= room && (1..=MAX_PAYLOAD).contains(&len),
            false => len <= room,
        };
        fits.then_some(())?;
        inbox.frames.push_back(Incoming {
            header: Header { channel: wire.channel, stamp: wire.stamp, flow: wire.flow },
            len,
            kind,
            body: ring + offset + HEADER_BYTES,
            state: if is_fetched { State::Announced } else { State::InRing },
        });
        inbox.announced += usize::from(is_fetched);
        inbox.count_complete();
        shared.ring_pool.count_frame(pooled);
        match &mut inbox.pooled {
            Some(its) => its.frames += usize::from(pooled.is_some()),
            None if wire.wants_pooled != 0 => self.grant(shared),
            None => {}
        }
        self.handle_ack(shared, wire.ack)
    }

    fn grant(&mut self, shared: &mut Resources) {
        if let Some(number) = shared.ring_pool.grant(self.peer) {
            self.inbox.pooled = Some(PooledRing { number, frames: 0, is_returned: false });
            self.notify(Immediate::Grant(number));
        }
    }

    pub fn recall_pooled_ring(&mut self) {
        if self.inbox.pooled.as_ref().is_some_and(|pooled| !pooled.is_returned) {
            self.notify(Immediate::Recall);
        }
    }

    pub(super) fn handle_return(&mut self, shared: &mut Resources) -> Option<()> {
        self.inbox.pooled.as_mut()?.is_returned = true;
        self.inbox.free_pooled_ring(shared);
        Some(())
    }

    #[inline]
    pub(super) fn start_fetches(&mut self, shared: &mut Resources) -> Result<(), Cause> {
        while self.inbox.announced > 0 {
            let is_next = |frame: &Incoming| matches!(frame.state, State::Announced);
            let index = self.inbox.frames.iter().position(is_next).expect("they are counted");
            let Incoming { len, body, .. } = self.inbox.frames[index];
            let Resources { incoming, rails, .. } = shared;
            // Whatever other links hold, this one always gets a buffer for its oldest frame.
            let buffer = match self.inbox.buffers {
                0 => Some(incoming.demand(rails, len).map_err(|error| error.to_string())?),
                _ => incoming.request(rails, len),
            };
            let Some(buffer) = buffer else { break };
            // SAFETY: the key is aligned and lies within our ring, and any bits are a key.
            let keys = [incoming.local(buffer), unsafe { (body as *const Key).read_volatile() }];
            let action = CompletionAction::Fetch(self.inbox.released + index as u64);
            let requests = self.stripe(shared, Operation::Read, keys, len, action);
            self.inbox.frames[index].state = State::Fetching { buffer, requests };
            self.inbox.announced -= 1;
            self.inbox.buffers += 1;
        }
        Ok(())
    }

    pub(super) fn complete_fetch(&mut self, number: u64) {
        let frame = &mut self.inbox.frames[(number - self.inbox.released) as usize];
        if let State::Fetching { requests, .. } = &mut frame.state {
            *requests -= 1;
        }
        self.inbox.count_complete();
    }

    #[inline]
    pub(super) fn ack_if_due(&mut self) {
        if self.inbox.is_ack_due() {
            let ack = self.inbox.take_ack();
            self.notify(Immediate::Ack(ack));
        }
    }

    #[inline]
    pub fn has_frame(&self) -> bool {
        self.inbox.complete > self.inbox.released
    }

    pub fn has_unpeeked_frame(&self) -> bool {
        self.has_frame() && !self.inbox.is_lent
    }

    #[inline]
    pub fn peek(&mut self) -> Option<Frame> {
        let frame = self.inbox.frames.front()?;
        let payload = NonNull::new(frame.payload()? as *mut u8)?;
        self.inbox.is_lent = true;
        Some(Frame { header: frame.header, payload, len: frame.len })
    }

    /// Returns whether the frame had been fetched.
    #[inline]
    pub fn release(&mut self, shared: &mut Resources) -> bool {
        let inbox = &mut self.inbox;
        assert!(std::mem::take(&mut inbox.is_lent), "a release follows a peek");
        let frame = inbox.frames.pop_front().expect("it was peeked");
        let was_fetched = !matches!(frame.state, State::InRing);
        inbox.released += 1;
        inbox.unacked_bytes[frame.kind as usize] +=
            footprint(if was_fetched { size_of::<Key>() } else { frame.len });
        inbox.discard(shared, &frame);
        was_fetched
    }

    pub(super) fn close_inbox(&mut self, shared: &mut Resources) {
        let inbox = &mut self.inbox;
        for frame in inbox.frames.split_off((inbox.complete - inbox.released) as usize) {
            inbox.discard(shared, &frame);
        }
        self.handle_return(shared);
    }
}
