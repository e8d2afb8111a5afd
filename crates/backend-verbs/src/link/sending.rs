//! Outgoing frames, from their claim until the peer has released them.

use std::collections::VecDeque;
use std::ptr::NonNull;

use allfold_transport_core::{Header, Ticket};

use super::{Cause, Link, Stage};
use crate::ibv::Operation;
use crate::memory::Buffer;
use crate::resources::{HEADROOM, Resources};
use crate::ring::{Ring, RingSlot};
use crate::wire::{
    Ack, EAGER_BYTES, EAGER_RING_BYTES, HEADER_BYTES, Immediate, Key, POOLED_RING_BYTES, RingKind,
    SHORT_BYTES, WINDOW, WireHeader, footprint,
};
use crate::work::{CompletionAction, Work};

/// A frame that is not in the peer's ring yet.
#[derive(Clone, Copy)]
struct Outgoing {
    header: Header,
    len: usize,
    buffer: Buffer,
    /// The caller's registered memory, if the payload is not in the buffer.
    source: Option<(Key, Ticket)>,
}

/// Where a frame can go.
#[derive(Clone, Copy)]
struct SendSlot {
    kind: RingKind,
    slot: RingSlot,
    is_fetched: bool,
}

#[derive(Default)]
pub(super) struct Outbox {
    eager_ring: Ring,
    pooled: Option<(Key, Ring)>,
    claim: Option<(Buffer, usize)>,
    /// A committed frame that has lost its slot because the pooled ring was recalled.
    held: Option<Outgoing>,
    /// The slot of each frame that is not known to be released, unless its ring was recalled.
    unreleased: VecDeque<Option<(RingKind, RingSlot)>>,
    unfetched: VecDeque<(Buffer, Option<Ticket>)>,
    acked: Ack,
}

impl Outbox {
    pub fn new() -> Self {
        Self {
            eager_ring: Ring::new(EAGER_RING_BYTES),
            unreleased: VecDeque::with_capacity(WINDOW),
            unfetched: VecDeque::with_capacity(EAGER_RING_BYTES / footprint(size_of::<Key>())),
            ..Self::default()
        }
    }

    #[inline]
    fn find_send_slot(&self, len: usize) -> Option<SendSlot> {
        if self.unreleased.len() == WINDOW {
            return None;
        }
        let pooled = self.pooled.as_ref().filter(|_| len <= EAGER_BYTES);
        if let Some(slot) = pooled.and_then(|(_, ring)| ring.find(footprint(len))) {
            return Some(SendSlot { kind: RingKind::Pooled, slot, is_fetched: false });
        }
        let is_fetched = len > SHORT_BYTES;
        let slot =
            self.eager_ring.find(footprint(if is_fetched { size_of::<Key>() } else { len }))?;
        Some(SendSlot { kind: RingKind::Eager, slot, is_fetched })
    }

    pub fn has_held(&self) -> bool {
        self.held.is_some()
    }

    pub fn is_fetched(&self) -> bool {
        self.held.is_none() && self.unfetched.is_empty()
    }

    pub fn uses(&self, ticket: Ticket) -> bool {
        self.unfetched.iter().any(|&(_, its)| its == Some(ticket))
    }

    pub fn close(&mut self, shared: &mut Resources) {
        let held = self.held.take().map(|frame| frame.buffer);
        let buffers = self.unfetched.drain(..).map(|(buffer, _)| buffer).chain(held);
        buffers.for_each(|buffer| shared.outgoing.give_back(buffer));
    }
}

impl Link {
    #[inline]
    fn has_room(&self, len: usize) -> bool {
        self.stage == Stage::Open
            && !self.outbox.has_held()
            && self.outbox.find_send_slot(len).is_some()
    }

    #[inline]
    pub fn claim(
        &mut self,
        shared: &mut Resources,
        len: usize,
    ) -> Result<Option<NonNull<u8>>, Cause> {
        if self.stage != Stage::Open || self.outbox.claim.is_none_or(|(_, its)| its != len) {
            self.drop_claim(shared);
            if !self.has_room(len) {
                return Ok(None);
            }
            let Resources { outgoing, rails, .. } = shared;
            let mut buffer = outgoing.request(rails, HEADROOM + len);
            // Past the budget, a link waits only for buffers of its own that are on their way.
            if buffer.is_none()
                && self.outbox.unfetched.is_empty()
                && !self.connections.work().any(|work| work.holds_long_buffer())
            {
                buffer = Some(outgoing.demand(rails, HEADROOM + len).map_err(|it| it.to_string())?);
            }
            self.outbox.claim = buffer.map(|buffer| (buffer, len));
        }
        let payload =
            |(buffer, _): (Buffer, _)| NonNull::new((buffer.address + HEADROOM) as *mut u8);
        Ok(self.outbox.claim.and_then(payload))
    }

    #[inline]
    pub fn drop_claim(&mut self, shared: &mut Resources) {
        if let Some((buffer, _)) = self.outbox.claim.take() {
            shared.outgoing.give_back(buffer);
        }
    }

    /// Returns the bytes that were sent.
    #[inline]
    pub fn commit(&mut self, shared: &mut Resources, header: &Header) -> usize {
        if !self.is_live() {
            self.drop_claim(shared);
            return 0;
        }
        let (buffer, len) = self.outbox.claim.take().expect("a commit follows a claim");
        self.outbox.held = Some(Outgoing { header: *header, len, buffer, source: None });
        self.send_held(shared);
        len
    }

    /// Has the peer fetch a long frame from registered memory. Returns whether there was room.
    pub fn send_in_place(
        &mut self,
        shared: &mut Resources,
        header: &Header,
        len: usize,
        source: (Key, Ticket),
    ) -> Result<bool, Cause> {
        debug_assert!(len > EAGER_BYTES);
        self.drop_claim(shared);
        if !self.has_room(len) {
            return Ok(false);
        }
        let buffer =
            shared.outgoing.demand(&shared.rails, HEADROOM).map_err(|it| it.to_string())?;
        self.outbox.held = Some(Outgoing { header: *header, len, buffer, source: Some(source) });
        self.send_held(shared);
        Ok(true)
    }

    #[inline]
    pub(super) fn send_held(&mut self, shared: &mut Resources) {
        let outbox = &mut self.outbox;
        let Some(Outgoing { header, len, buffer, source }) = outbox.held else { return };
        let Some(SendSlot { kind, slot, is_fetched }) = outbox.find_send_slot(len) else {
            return;
        };
        let needs_more_room = len > SHORT_BYTES || outbox.eager_ring.is_half_full();
        let wire = WireHeader {
            channel: header.channel,
            stamp: header.stamp,
            flow: header.flow,
            len: len as u32,
            ack: self.inbox.take_ack(),
            is_fetched: is_fetched.into(),
            wants_pooled: (outbox.pooled.is_none() && len <= EAGER_BYTES && needs_more_room).into(),
            padding: 0,
        };
        let (start, body_bytes, action) = if is_fetched {
            let staged = shared.outgoing.remote(buffer).at(HEADROOM as u64);
            let key = source.map_or(staged, |(key, _)| key);
            // SAFETY: the buffer is ours, and its headroom is aligned and holds a header and a key.
            unsafe { ((buffer.address + HEADER_BYTES) as *mut Key).write(key) };
            outbox.unfetched.push_back((buffer, source.map(|(_, ticket)| ticket)));
            (0, size_of::<Key>(), CompletionAction::None)
        } else {
            (HEADROOM - HEADER_BYTES, len, CompletionAction::FreeBuffer(buffer))
        };
        // SAFETY: as above.
        unsafe { ((buffer.address + start) as *mut WireHeader).write(wire) };
        let (base, ring) = match (kind, &mut outbox.pooled) {
            (RingKind::Pooled, Some((base, ring))) => (&*base, ring),
            _ => (&self.connections.far_eager_ring, &mut outbox.eager_ring),
        };
        ring.take(slot);
        let keys = [shared.outgoing.local(buffer).at(start as u64), base.at(slot.offset as u64)];
        let (bytes, limit) = (HEADER_BYTES + body_bytes, self.max_message_bytes);
        let word = self.sequence.number(Immediate::Frame(kind, slot.offset));
        let mut push = |operation, offset: usize, action| {
            let [local, remote] = keys.map(|key| key.at(offset as u64));
            let len = limit.min(bytes - offset);
            self.connections.push(None, Work { operation, local, remote, len, action });
        };
        // If it must be split, the immediate goes last, with a piece that is too long to be inline.
        // So the buffer stays ours until a completion that covers all pieces.
        (limit..bytes)
            .step_by(limit)
            .for_each(|offset| push(Operation::Write, offset, CompletionAction::None));
        push(Operation::Notify(word), 0, action);
        outbox.unreleased.push_back(Some((kind, slot)));
        outbox.held = None;
    }

    #[inline]
    pub(super) fn handle_ack(&mut self, shared: &mut Resources, ack: Ack) -> Option<()> {
        let outbox = &mut self.outbox;
        let earlier = std::mem::replace(&mut outbox.acked, ack);
        for _ in 0..ack.fetched.wrapping_sub(earlier.fetched) {
            let (buffer, ticket) = outbox.unfetched.pop_front()?;
            shared.outgoing.give_back(buffer);
            shared.freed.extend(ticket);
        }
        for _ in 0..ack.released.wrapping_sub(earlier.released) {
            match (outbox.unreleased.pop_front()?, &mut outbox.pooled) {
                (Some((RingKind::Eager, slot)), _) => outbox.eager_ring.free(slot),
                (Some((RingKind::Pooled, slot)), Some((_, ring))) => ring.free(slot),
                _ => {}
            }
        }
        Some(())
    }

    pub(super) fn handle_grant(&mut self, number: usize) -> Option<()> {
        let base = self.far_ring_pool.at(number as u64 * POOLED_RING_BYTES as u64);
        let pooled = &mut self.outbox.pooled;
        pooled.is_none().then(|| *pooled = Some((base, Ring::new(POOLED_RING_BYTES))))
    }

    pub(super) fn handle_recall(&mut self) -> Option<()> {
        self.outbox.pooled.take()?;
        for entry in &mut self.outbox.unreleased {
            entry.take_if(|(kind, _)| *kind == RingKind::Pooled);
        }
        self.notify(Immediate::Return);
        Some(())
    }
}
