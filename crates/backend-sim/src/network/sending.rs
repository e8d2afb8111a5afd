//! The send path: posting a frame, back-pressure, and putting it on the wire.

use std::mem;
use std::ptr::NonNull;

use allfold_transport_core::{Claim, Event, Header, Peer, Post, Span, Ticket};

use super::link::{Endpoint, EndpointId, QueuedFrame, Slot, Source, TransportId};
use super::{Action, Network};
use crate::TraceKind;
use crate::buffer::Buffer;

/// A world without payloads still carries the control channel, and claimed slots of up to this
/// many bytes, since those may hold protocol messages that the receiver acts on.
const MAX_KEPT_PAYLOAD: usize = 256;

impl Network {
    /// # Safety
    ///
    /// As for `Transport::send`.
    pub unsafe fn send(&mut self, near: EndpointId, header: Header, span: Span) -> Post {
        self.expire_claim(near);
        if !self.admit(near, span.len) {
            return Post::TryAgain;
        }
        if self.pool.blank().is_some() {
            self.post(near, header, Buffer::length_only(span.len), None);
            return Post::Done;
        }
        let mut payload = self.pool.take(span.len);
        if self.rng.chance(self.noise.pending_chance) {
            let far = &self.links[near.far()];
            let ticket = near.far().ticket(far.number(far.inbox.len()));
            self.post(near, header, payload, Some(Source(span.start)));
            return Post::Pending(ticket);
        }
        // SAFETY: the caller lends `span` for this call.
        unsafe { payload.copy_from(span.start) };
        self.post(near, header, payload, None);
        Post::Done
    }

    pub fn claim(&mut self, near: EndpointId, len: usize, claim: Claim) -> Option<NonNull<u8>> {
        let endpoint = &mut self.links[near];
        let (rank, peer) = (endpoint.rank, endpoint.peer);
        let reply_slot = (claim == Claim::Reply).then(|| {
            let frame = endpoint.peeked().filter(|frame| frame.len() == len);
            frame.map(|frame| frame.start()).unwrap_or_else(|| {
                let (rank, peer) = (rank.0, peer.0);
                panic!("rank {rank} claimed a reply without a peeked frame of {len} bytes from rank {peer}")
            })
        });
        match &mut endpoint.claim {
            Some(Slot::Fresh(slot)) if slot.len() == len => return Some(slot.start()),
            Some(Slot::InPlace) if reply_slot.is_some() => return reply_slot,
            _ => self.expire_claim(near),
        }
        if !self.admit(near, len) {
            return None;
        }
        self.state(self.links[near].transport()).claiming.push(near);
        if reply_slot.is_some() && self.rng.chance(self.noise.in_place_chance) {
            self.record(TraceKind::ClaimedInPlace, rank, peer, len, Header::default());
            self.links[near].claim = Some(Slot::InPlace);
            return reply_slot;
        }
        let mut slot = self.pool.slot(len);
        let start = slot.start();
        self.links[near].claim = Some(Slot::Fresh(slot));
        Some(start)
    }

    pub fn commit(&mut self, near: EndpointId, header: Header) {
        let mut payload = match self.take_claim(near) {
            Some(Slot::Fresh(slot)) => slot,
            Some(Slot::InPlace) => {
                let frame = self.links[near].peeked().expect("a release ends a claim in place");
                let mut copy = self.pool.take(frame.len());
                // SAFETY: both buffers are the world's, and equally long.
                unsafe { copy.copy_from(frame.start().as_ptr()) };
                copy
            }
            None => {
                let Endpoint { rank: Peer(rank), peer: Peer(peer), .. } = self.links[near];
                panic!("rank {rank} committed without a claim for rank {peer}, or after it lapsed")
            }
        };
        if self.links[near].is_lost {
            return self.pool.recycle(payload);
        }
        if self.pool.blank().is_some() && header.channel != 0 && payload.len() > MAX_KEPT_PAYLOAD {
            let length_only = Buffer::length_only(payload.len());
            self.pool.recycle(mem::replace(&mut payload, length_only));
        }
        self.post(near, header, payload, None);
    }

    fn take_claim(&mut self, near: EndpointId) -> Option<Slot> {
        let slot = self.links[near].claim.take()?;
        self.state(self.links[near].transport()).claiming.retain(|&other| other != near);
        Some(slot)
    }

    pub(super) fn expire_claim(&mut self, near: EndpointId) {
        if let Some(Slot::Fresh(slot)) = self.take_claim(near) {
            self.pool.recycle(slot);
        }
    }

    pub(super) fn expire_claims(&mut self, transport: TransportId) {
        while let Some(&endpoint) = self.state(transport).claiming.last() {
            self.expire_claim(endpoint);
        }
    }

    /// Decides whether a post goes ahead, and arranges the wake-up if it does not.
    fn admit(&mut self, near: EndpointId, len: usize) -> bool {
        let Endpoint { rank, peer, firsts, max_payload, is_lost, .. } = self.links[near];
        assert!(
            len <= max_payload,
            "rank {} posted {len} bytes to rank {}, over the link's max_payload of {max_payload}",
            rank.0,
            peer.0
        );
        if is_lost {
            return false;
        }
        let transport = self.links[near].transport();
        let polls = self.state(transport).polls;
        let far = &self.links[near.far()];
        let refusal = if self.refuses_sends(rank) {
            TraceKind::Refused
        } else if far.inbox.len() >= far.capacity {
            self.links[near].full_at_poll = Some(polls);
            TraceKind::Full
        } else if self.rng.chance(self.noise.refusal_chance) {
            let delay_ns = self.rng.below(self.wires.latency_ns(firsts.0, firsts.1));
            let due_ns = self.clock.now_ns() + delay_ns;
            self.event_queue.schedule(due_ns, Action::Room(transport, polls));
            TraceKind::Refused
        } else {
            return true;
        };
        self.record(refusal, rank, peer, len, Header::default());
        false
    }

    /// Ends a refusal that was made when `transport` had polled `polls` times.
    pub(super) fn notify_room(&mut self, transport: TransportId, polls: u64) {
        // `Transport::arm` promises a wake-up only for refusals since the last poll.
        if self.state(transport).polls == polls {
            self.state(transport).has_room = true;
            self.wake(transport);
        }
    }

    fn post(&mut self, near: EndpointId, header: Header, payload: Buffer, source: Option<Source>) {
        let len = payload.len();
        self.record_at(TraceKind::Sent, near.far(), len, header);
        let far = &mut self.links[near.far()];
        let sender = &mut self.ranks[far.firsts.1.index()];
        sender.traffic.frames += 1;
        sender.traffic.bytes += len as u64;
        far.inbox.push_back(QueuedFrame { header, payload, source });
        far.held += 1;
        if far.held > 1 || self.rng.chance(self.noise.hold_chance) {
            self.state(self.links[near].transport()).unflushed.push(near);
            self.record_at(TraceKind::Held, near.far(), len, header);
        } else {
            self.transmit(near);
        }
        self.fire_frame_triggers(self.links[near].firsts.0);
    }

    pub fn flush(&mut self, transport: TransportId) {
        let mut unflushed = mem::take(&mut self.state(transport).unflushed);
        for near in unflushed.drain(..) {
            if !self.links[near].is_lost {
                self.transmit(near);
            }
        }
        self.state(transport).unflushed = unflushed;
    }

    /// Puts the oldest held frame on the wire.
    fn transmit(&mut self, near: EndpointId) {
        let now_ns = self.clock.now_ns();
        let far = &mut self.links[near.far()];
        let position = far.inbox.len() - far.held;
        far.held -= 1;
        let queued = &far.inbox[position];
        let (to, from) = far.firsts;
        let due_ns = self.wires.carry(from, to, queued.payload.len(), now_ns)
            + self.noise.jitter_ns(self.wires.latency_ns(from, to), &mut self.rng);
        let arrival_ns = due_ns.max(far.last_arrival_ns);
        if queued.source.is_some() {
            let read_ns = now_ns + self.rng.below(arrival_ns - now_ns + 1);
            self.event_queue
                .schedule(read_ns, Action::ReadSource(near.far(), far.number(position)));
        }
        far.last_arrival_ns = arrival_ns;
        self.event_queue.schedule(arrival_ns, Action::Arrival(near.far()));
    }

    /// Copies a pending frame's payload, unless that was done or its sender has lost the link.
    fn read_source(&mut self, far: EndpointId, number: u32) -> bool {
        if self.links[far.far()].is_lost {
            return false;
        }
        let Some(queued) = self.links[far].frame(number) else { return false };
        let Some(source) = queued.source.take() else { return false };
        // SAFETY: the sender lends the source until it is freed or quiesced, both of which follow
        // this one read, or until it loses the link, as it also does when its transport is dropped.
        unsafe { queued.payload.copy_from(source.0) };
        let (len, header) = (queued.payload.len(), queued.header);
        self.record_at(TraceKind::SourceRead, far, len, header);
        true
    }

    pub(super) fn finish_pending(&mut self, far: EndpointId, number: u32) {
        if self.read_source(far, number) {
            self.report(self.links[far.far()].transport(), Event::SourceFree(far.ticket(number)));
        }
    }

    pub fn quiesce(&mut self, ticket: Ticket) {
        if self.transfers.withdraw(ticket) {
            return;
        }
        let (far, number) = EndpointId::of_ticket(ticket);
        // The trait leaves open whether a quiesced ticket is still reported, so both happen.
        if self.rng.chance(0.5) {
            self.finish_pending(far, number);
        } else {
            self.read_source(far, number);
        }
    }

    /// The frames that `transport` has posted and its peers have not released, each with whether
    /// its link is still open.
    pub fn unreleased(&self, transport: TransportId) -> impl Iterator<Item = (&QueuedFrame, bool)> {
        let endpoints = self.ranks[transport.0.index()].endpoints.iter();
        endpoints.filter(move |&&near| self.links[near].carrier == transport.1).flat_map(|&near| {
            let is_open = !self.links[near].is_lost;
            self.links[near.far()].inbox.iter().map(move |frame| (frame, is_open))
        })
    }
}
