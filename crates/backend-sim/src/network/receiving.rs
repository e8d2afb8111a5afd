//! A frame's way from its arrival to its release, and how a rank waits for it.

use std::task::Waker;

use allfold_transport_core::{Arm, Event, Frame, Peer};

use super::Network;
use super::link::{EndId, Slot};
use crate::TraceKind;

impl Network {
    pub(super) fn arrive(&mut self, id: EndId) {
        let end = &mut self.links[id];
        let parcel = &end.inbox[end.arrived];
        // A source that is still unread went with its sender. It stops the frames behind it too.
        let is_dropped = end.first_dropped == Some(end.number(end.arrived));
        if end.is_lost || parcel.source.is_some() || is_dropped {
            return;
        }
        let (len, header) = (parcel.payload.len(), parcel.header);
        end.arrived += 1;
        self.record_at(TraceKind::Arrived, id, len, header);
        self.announce(id);
    }

    fn announce(&mut self, id: EndId) {
        let end = &mut self.links[id];
        let rank = end.rank;
        if end.is_readable() {
            if !end.is_listed {
                end.is_listed = true;
                self.ranks[rank.index()].readable.push(id);
            }
            self.wake(rank);
        }
    }

    pub fn peek(&mut self, id: EndId) -> Option<Frame> {
        let end = &mut self.links[id];
        let parcel = end.inbox.front_mut().filter(|_| end.arrived > 0)?;
        end.is_peeked = true;
        let (payload, len) = (self.pool.lend(&mut parcel.payload), parcel.payload.len());
        Some(Frame { header: parcel.header, payload, len })
    }

    pub fn release(&mut self, id: EndId) {
        if matches!(self.links[id].claim, Some(Slot::InPlace)) {
            self.lapse(id);
        }
        let end = &mut self.links[id];
        let peer = end.peer;
        assert!(end.is_peeked, "rank {} released without a peek at rank {}", end.rank.0, peer.0);
        let parcel = end.inbox.pop_front().expect("a peeked frame is in the inbox");
        end.is_peeked = false;
        end.arrived -= 1;
        end.released = end.number(1);
        self.record_at(TraceKind::Released, id, parcel.payload.len(), parcel.header);
        self.pool.give(parcel.payload);
        self.announce(id);
        if let Some(polls) = self.links[id.far()].full_at_poll.take() {
            self.offer_room(peer, polls);
        }
    }

    /// Returns the waker that this disarms.
    pub fn poll(&mut self, rank: Peer, events: &mut Vec<Event>) -> Option<Waker> {
        self.lapse_all(rank);
        self.flush(rank);
        let state = &mut self.ranks[rank.index()];
        state.polls += 1;
        state.has_room = false;
        state.readable.retain(|&id| {
            let end = &mut self.links[id];
            end.is_listed = end.is_readable();
            end.is_listed
        });
        events.extend(state.readable.iter().map(|&id| Event::Readable(self.links[id].peer)));
        events.append(&mut state.events);
        state.waker.take()
    }

    /// Also returns the waker that is left over.
    pub fn arm(&mut self, rank: Peer, waker: Waker) -> (Arm, Option<Waker>) {
        self.lapse_all(rank);
        self.flush(rank);
        let state = &mut self.ranks[rank.index()];
        let is_readable = state.readable.iter().any(|&id| self.links[id].is_readable());
        if is_readable || state.has_room || !state.events.is_empty() {
            return (Arm::WorkPending, Some(waker));
        }
        (Arm::Armed, state.waker.replace(waker))
    }
}
