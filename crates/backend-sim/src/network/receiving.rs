//! The receive path: arrival, peek and release, and polling and arming.

use std::task::Waker;

use allfold_transport_core::{Arm, Event, Frame};

use super::Network;
use super::link::{EndpointId, Slot, TransportId};
use crate::TraceKind;

impl Network {
    pub(super) fn arrive(&mut self, id: EndpointId) {
        let endpoint = &mut self.links[id];
        let queued = &endpoint.inbox[endpoint.arrived];
        // If the source is still unread, the sender has died. That blocks later frames too.
        let is_dropped = endpoint.first_dropped == Some(endpoint.number(endpoint.arrived));
        if endpoint.is_lost || queued.source.is_some() || is_dropped {
            return;
        }
        let (len, header) = (queued.payload.len(), queued.header);
        endpoint.arrived += 1;
        self.record_at(TraceKind::Arrived, id, len, header);
        self.mark_readable(id);
    }

    fn mark_readable(&mut self, id: EndpointId) {
        let endpoint = &mut self.links[id];
        let transport = endpoint.transport();
        if endpoint.is_readable() {
            if !std::mem::replace(&mut endpoint.is_listed, true) {
                self.state(transport).readable.push(id);
            }
            self.wake(transport);
        }
    }

    pub fn peek(&mut self, id: EndpointId) -> Option<Frame> {
        let endpoint = &mut self.links[id];
        let queued = endpoint.inbox.front_mut().filter(|_| endpoint.arrived > 0)?;
        endpoint.is_peeked = true;
        let (payload, len) = (self.pool.lend(&mut queued.payload), queued.payload.len());
        Some(Frame { header: queued.header, payload, len })
    }

    pub fn release(&mut self, id: EndpointId) {
        if matches!(self.links[id].claim, Some(Slot::InPlace)) {
            self.expire_claim(id);
        }
        let endpoint = &mut self.links[id];
        let (rank, peer) = (endpoint.rank.0, endpoint.peer.0);
        assert!(endpoint.is_peeked, "rank {rank} released without a peek at rank {peer}");
        let queued = endpoint.inbox.pop_front().expect("a peeked frame is in the inbox");
        endpoint.is_peeked = false;
        endpoint.arrived -= 1;
        endpoint.released = endpoint.number(1);
        self.record_at(TraceKind::Released, id, queued.payload.len(), queued.header);
        self.pool.recycle(queued.payload);
        self.mark_readable(id);
        if let Some(polls) = self.links[id.far()].full_at_poll.take() {
            self.notify_room(self.links[id.far()].transport(), polls);
        }
    }

    /// Returns the waker that this disarms.
    pub fn poll(&mut self, transport: TransportId, events: &mut Vec<Event>) -> Option<Waker> {
        self.expire_claims(transport);
        self.flush(transport);
        let state = &mut self.ranks[transport.0.index()].transports[transport.1 as usize];
        state.polls += 1;
        state.has_room = false;
        state.readable.retain(|&id| {
            let endpoint = &mut self.links[id];
            endpoint.is_listed = endpoint.is_readable();
            endpoint.is_listed
        });
        events.extend(state.readable.iter().map(|&id| Event::Readable(self.links[id].peer_in_job)));
        events.append(&mut state.events);
        state.waker.take()
    }

    /// Also returns the waker that is no longer needed, to be dropped outside the lock.
    pub fn arm(&mut self, transport: TransportId, waker: Waker) -> (Arm, Option<Waker>) {
        self.expire_claims(transport);
        self.flush(transport);
        let state = &mut self.ranks[transport.0.index()].transports[transport.1 as usize];
        let is_readable = state.readable.iter().any(|&id| self.links[id].is_readable());
        if is_readable || state.has_room || !state.events.is_empty() {
            return (Arm::WorkPending, Some(waker));
        }
        (Arm::Armed, state.waker.replace(waker))
    }
}
