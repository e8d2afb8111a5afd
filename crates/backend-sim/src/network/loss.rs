//! Closing and losing links. Each endpoint learns of it separately, after the link's latency.

use std::mem;
use std::task::Waker;

use allfold_transport_core::{Event, Header, Peer, witnesses};

use super::link::{Endpoint, EndpointId};
use super::{Action, Carrier, Network, Status, TransportId};
use crate::TraceKind;

impl Network {
    /// Ends the link for the rank at `id`, and tells it so.
    pub(super) fn lose(&mut self, id: EndpointId, cause: &str, hung_up: bool) {
        let endpoint = &mut self.links[id];
        if !mem::replace(&mut endpoint.is_lost, true) {
            let (transport, peer) = (endpoint.transport(), endpoint.peer_in_job);
            self.record_at(TraceKind::Lost, id, 0, Header::default());
            self.report(transport, Event::Lost { peer, cause: cause.to_owned(), hung_up });
        }
    }

    pub(super) fn interrupt(&mut self, id: EndpointId, cause: &str, is_refused: bool) {
        let endpoint = &self.links[id];
        if !endpoint.is_lost {
            let (transport, peer) = (endpoint.transport(), endpoint.peer_in_job);
            self.report(
                transport,
                Event::Interrupted { peer, cause: cause.to_owned(), is_refused },
            );
        }
    }

    pub fn shun(&mut self, near: EndpointId) {
        // A rank that has crashed within this poll is too late.
        self.links[near].shuns |= !self.links[near].is_lost;
    }

    /// For a new link of a rank that has ended. As on a real network, only its node and its
    /// witnesses have had a link all along, and the others find merely that nothing listens.
    pub(super) fn refuse(&mut self, near: EndpointId) {
        let Endpoint { rank, peer_in_job: peer, firsts: (own, theirs), .. } = self.links[near];
        let ranks = self.ranks[rank.index()].identity.job_size as usize;
        let (rank, per_node) = (self.in_job(rank), self.ranks_per_node);
        let has_proof = rank.index().max(peer.index()) >= ranks
            || own.index() / per_node == theirs.index() / per_node
            || witnesses(rank, ranks).any(|witness| witness == peer);
        self.links[near].is_lost = true;
        self.notify_peer(near, if has_proof { Action::Closed } else { Action::Refused });
    }

    /// Notifies the far endpoint, behind the frames that are on the wire.
    fn notify_peer(&mut self, near: EndpointId, action: fn(EndpointId) -> Action) {
        let far = &self.links[near.far()];
        let due_ns = self.clock.now_ns() + self.wires.latency_ns(far.firsts.1, far.firsts.0);
        self.event_queue.schedule(due_ns.max(far.last_arrival_ns), action(near.far()));
    }

    pub fn abort(&mut self, near: EndpointId, cause: &str) {
        if !self.links[near].is_lost {
            self.lose(near, cause, false);
            self.notify_peer(near, Action::Aborted);
        }
    }

    /// Ends the link for a rank that has ended, and so gets no event.
    pub(super) fn close(&mut self, near: EndpointId) {
        if !mem::replace(&mut self.links[near].is_lost, true) {
            self.notify_peer(near, Action::Closed);
        }
    }

    /// Ends every link of a rank once any of its transports is dropped, and returns their wakers.
    pub fn close_rank(&mut self, rank: Peer) -> [Option<Waker>; 3] {
        Carrier::ALL.into_iter().for_each(|carrier| self.expire_claims(TransportId(rank, carrier)));
        self.close_links(rank)
    }

    pub(super) fn close_links(&mut self, rank: Peer) -> [Option<Waker>; 3] {
        if !self.has_ended(rank) {
            self.record(TraceKind::Ended, rank, rank, 0, Header::default());
        }
        for near in self.ranks[rank.index()].endpoints.clone() {
            self.close(near);
        }
        self.transfers.forget_rank(rank);
        let state = &mut self.ranks[rank.index()];
        state.status = Status::Ended;
        state.transports.each_mut().map(|transport| transport.waker.take())
    }
}
