//! [`Transport`] over active messages.
//!
//! `wireup` connects and ends links, `transfers` and `rendezvous` move data without frames, and
//! `sleep` has the descriptor that a rank waits on.

mod rendezvous;
mod sleep;
#[cfg(test)]
mod tests;
mod transfers;
mod wireup;

use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::NonNull;
use std::task::Waker;
use std::time::Instant;

use allfold_transport_core::oob::OobChannel;
use allfold_transport_core::{
    Arm, Claim, Event, Frame, Header, LinkFacts, LinkTable, Peer, Post, Rdma, Result, Span, Ticket,
    Transport,
};

use self::sleep::Sleep;
use self::transfers::Transfers;
use crate::ffi::UCS_OK;
use crate::link::{Link, State};
use crate::message::{AmHeader, Form, MAX_PAYLOAD, Message, kind};
use crate::worker::{Request, Worker};
use crate::workers::{WorkerId, Workers};

/// A peer asks for one ack at a time, though UCX may be late to say that it has left.
const MAX_UNSENT_ACKS: usize = 64;

/// The list that has at least the links that hold a frame.
const READABLE: usize = 0;
/// The list of links that have had no room since the last poll. Room on one wakes a sleeper.
const REFUSED: usize = 1;

/// One rank's UCX links. [`UcxEndpoint::into_transport`](crate::UcxEndpoint::into_transport)
/// makes it.
pub struct UcxTransport {
    /// Declared first, so that it is dropped before the messages that it may still read.
    pub(crate) workers: Workers,
    pub(crate) me: Peer,
    /// The peers that get a worker each, in order.
    local_peers: Vec<Peer>,
    facts: LinkFacts,
    pub(crate) links: LinkTable<Link, 2>,
    oob: OobChannel,
    /// When it is next polled. `None` is at once.
    oob_due: Option<Instant>,
    /// The links that are [`State::Failed`], why, and when they end.
    failures: Vec<(Peer, String, Instant)>,
    pub(crate) transfers: Transfers,
    /// The peers whose endpoints have been made.
    pub(crate) connected: Vec<Peer>,
    /// Messages that UCX could not send at once.
    sending: Vec<(Peer, Request, Message)>,
    /// Control messages for peers whose addresses have not come.
    pub(crate) early_controls: Vec<(Peer, u8, u64)>,
    /// An ack has come since the last poll, so `is_drained` may have changed.
    has_ack: bool,
    /// What the next poll reports.
    pub(crate) events: Vec<Event>,
    sleep: Sleep,
}

// SAFETY: its pointers are to messages that it owns, and to objects of its workers.
unsafe impl Send for UcxTransport {}

impl UcxTransport {
    pub(crate) fn new(
        workers: Workers,
        me: Peer,
        size: usize,
        local_peers: Vec<Peer>,
        facts: LinkFacts,
        oob: Box<dyn Transport>,
    ) -> Result<Self> {
        let sleep = Sleep::new()?;
        sleep.watch(Some(workers[WorkerId::COMMON].descriptor()?))?;
        sleep.watch(oob.descriptor())?;
        Ok(Self {
            workers,
            me,
            local_peers,
            facts,
            links: LinkTable::new(size, |_| Link::default()),
            oob: OobChannel::new(oob, wireup::FAILURE),
            oob_due: None,
            failures: Vec::new(),
            transfers: Transfers::default(),
            connected: Vec::new(),
            sending: Vec::new(),
            early_controls: Vec::new(),
            has_ack: false,
            events: Vec::new(),
            sleep,
        })
    }

    fn is_local(&self, peer: Peer) -> bool {
        self.local_peers.binary_search(&peer).is_ok()
    }

    #[inline]
    fn worker(&mut self, peer: Peer) -> &mut Worker {
        &mut self.workers[self.links.get(peer).worker]
    }

    /// Progresses each worker once, and delivers what has arrived. Returns whether anything moved.
    #[inline]
    pub(crate) fn advance(&mut self) -> bool {
        let moved = self.workers.progress();
        if moved {
            self.sleep.note_progress();
        }
        self.deliver_arrivals();
        moved
    }

    #[inline(always)]
    fn deliver_arrivals(&mut self) {
        while let Some(message) = { self.workers.inbox().arrivals.pop_front() } {
            self.deliver(message);
        }
    }

    #[inline(always)]
    fn deliver(&mut self, mut message: Message) {
        let AmHeader { source, kind, released, .. } = message.meta().header;
        let peer = Peer(source);
        if !self.links.has_rank(peer) || self.links.get(peer).state == State::Ended {
            return self.workers.inbox().pool.put(message);
        }
        let link = self.links.get(peer);
        link.take_credit(released);
        let unwanted = if kind == kind::FRAME { link.accept(message) } else { Err(message) };
        match unwanted {
            Err(message) => self.handle_control(peer, message),
            Ok(()) => _ = self.links.add_to(READABLE, peer),
        }
    }

    /// Acts on a control message, or on a frame that has no place.
    #[inline(never)]
    fn handle_control(&mut self, peer: Peer, mut message: Message) {
        let (AmHeader { kind, stamp, .. }, link) = (message.meta().header, self.links.get(peer));
        self.workers.inbox().pool.put(message);
        let ack = link.ack();
        match kind {
            kind::CREDIT => {}
            kind::ACK_REQUEST => self.answer_ack_request(peer, ack),
            kind::ACK => {
                link.take_ack(stamp);
                (link.awaits_ack, self.has_ack) = (false, true);
            }
            kind::FIN => {
                link.fins_received += 1;
                self.transfers.handle_fin(peer, stamp);
            }
            _ => self.abort(peer, "it sent a message that breaks the protocol"),
        }
    }

    fn answer_ack_request(&mut self, peer: Peer, ack: u64) {
        self.reap_messages();
        let early = self.early_controls.iter().map(|&(to, kind, _)| (to, kind));
        let sending =
            self.sending.iter_mut().map(|(to, _, message)| (*to, message.meta().header.kind));
        let unsent = early.chain(sending).filter(|&control| control == (peer, kind::ACK)).count();
        match unsent < MAX_UNSENT_ACKS {
            true => self.send_control(peer, kind::ACK, ack),
            false => self.abort(peer, "it asks for acks without taking them"),
        }
    }

    pub(crate) fn send_control(&mut self, peer: Peer, kind: u8, stamp: u64) {
        let link = self.links.get(peer);
        if link.state == State::Connecting {
            return self.early_controls.push((peer, kind, stamp));
        }
        let mut message = self.workers.inbox().pool.take();
        let meta = message.meta();
        (meta.len, meta.form, meta.header) =
            (0, Form::Short, link.next_header(self.me, kind, stamp));
        self.post(peer, message);
    }

    #[inline(always)]
    fn post(&mut self, peer: Peer, mut message: Message) {
        if let State::Open(endpoint) = self.links.get(peer).state {
            // SAFETY: `sending` keeps the message until the request ends, or the worker does.
            match unsafe { self.workers.send(endpoint, &mut message) } {
                Request::Ended(UCS_OK) => {}
                request => return self.sending.push((peer, request, message)),
            }
        }
        self.workers.inbox().pool.put(message);
    }

    /// Takes back the messages that have left.
    fn reap_messages(&mut self) {
        let mut index = 0;
        while let Some((_, request, _)) = self.sending.get_mut(index) {
            let Some(status) = self.workers.outcome(request) else {
                index += 1;
                continue;
            };
            let (peer, _, message) = self.sending.swap_remove(index);
            self.workers.inbox().pool.put(message);
            if status != UCS_OK {
                self.fail(peer, status);
            }
        }
    }

    /// Looks at all that UCX may have ended.
    pub(crate) fn reap(&mut self) {
        self.reap_messages();
        self.reap_transfers();
        self.reap_endpoints();
    }

    #[inline]
    fn has_room(&mut self, peer: Peer) -> bool {
        self.links.get(peer).has_room() || self.look_for_room(peer)
    }

    /// A caller may retry without ever polling.
    #[cold]
    fn look_for_room(&mut self, peer: Peer) -> bool {
        self.ensure_connected(peer);
        self.advance();
        self.reap_messages();
        let has_room = self.links.get(peer).has_room();
        if !has_room {
            self.links.add_to(REFUSED, peer);
        }
        has_room
    }

    fn has_work(&self) -> bool {
        !self.events.is_empty()
            || self.has_ack
            || self.links.listed(READABLE).any(|(_, link)| link.has_unpeeked_frame())
            || self.links.listed(REFUSED).any(|(_, link)| link.has_room())
    }
}

// SAFETY: lent pointers lead into messages, which never move. A link keeps a peeked one until
// `release` and a claimed one until `commit`, even if the link ends first.
unsafe impl Transport for UcxTransport {
    fn link(&self, _peer: Peer) -> LinkFacts {
        self.facts
    }

    unsafe fn send(&mut self, peer: Peer, header: &Header, payload: Span) -> Post {
        assert!(payload.len <= MAX_PAYLOAD, "the payload is longer than the link allows");
        if !self.has_room(peer) {
            return Post::TryAgain;
        }
        // UCX cannot be asked to take a message at once or not at all, unless it is tiny. A copy
        // within the cache costs less than lending it the source would.
        let mut message = self.workers.inbox().pool.take();
        // SAFETY: the caller keeps the payload readable during this call.
        unsafe { message.fill(payload.start, payload.len) };
        self.links.get(peer).number_frame(self.me, &mut message, header);
        self.post(peer, message);
        Post::Done
    }

    fn claim(&mut self, peer: Peer, len: usize, _claim: Claim) -> Option<NonNull<u8>> {
        assert!(len <= MAX_PAYLOAD, "the claim is longer than the link allows");
        if !self.has_room(peer) {
            return None;
        }
        let claimed = &mut self.links.get(peer).claimed;
        let message = claimed.get_or_insert_with(|| self.workers.inbox().pool.take());
        message.meta().len = len;
        Some(message.payload())
    }

    fn commit(&mut self, peer: Peer, header: &Header) {
        let link = self.links.get(peer);
        let mut message = link.claimed.take().expect("a commit follows a claim");
        link.number_frame(self.me, &mut message, header);
        self.post(peer, message);
    }

    fn peek(&mut self, peer: Peer, _expected_len: usize) -> Option<Frame> {
        if !self.links.get(peer).has_frame() {
            self.ensure_connected(peer);
            if !self.workers.progress_mainly(self.links.get(peer).worker) {
                return None;
            }
            self.sleep.note_progress();
            self.deliver_arrivals();
        }
        self.links.get(peer).peek()
    }

    fn release(&mut self, peer: Peer) {
        let link = self.links.get(peer);
        let Some(message) = link.release() else { return };
        self.workers.inbox().pool.put(message);
        if link.owes_credit() && link.state != State::Connecting {
            self.send_control(peer, kind::CREDIT, 0);
        }
    }

    fn flush(&mut self) -> bool {
        if !self.sending.is_empty() {
            self.advance();
            self.reap_messages();
        }
        self.sending.is_empty()
    }

    fn poll(&mut self, events: &mut Vec<Event>) {
        self.links.retain(REFUSED, |_, _| false);
        self.has_ack = false;
        self.advance();
        self.reap();
        self.poll_oob();
        self.links.retain(READABLE, |peer, link| {
            events.extend(link.has_unpeeked_frame().then_some(Event::Readable(peer)));
            link.has_frame()
        });
        events.append(&mut self.events);
    }

    fn arm(&mut self, _waker: &Waker) -> Arm {
        // UCX may be armed only after a progress call in which nothing moved.
        let moved = self.advance();
        self.reap();
        self.reap_revoked();
        self.oob_due = None;
        if !self.oob.arm() || moved || self.has_work() {
            return Arm::WorkPending;
        }
        self.sleep.arm(&mut self.workers, !self.failures.is_empty())
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.sleep.epoll.as_fd())
    }

    #[cold]
    fn abort(&mut self, peer: Peer, cause: &str) {
        self.report_failure(peer, cause);
        self.end(peer, cause.to_owned(), false);
    }

    fn shun(&mut self, peer: Peer) {
        self.oob.shun(peer);
    }

    fn quiesce(&mut self, ticket: Ticket) {
        if !self.revoke_rendezvous(ticket) {
            self.finish_access(ticket);
        }
    }

    // A message that UCX calls sent may be in a buffer of this process, so the peer is asked.
    fn is_drained(&mut self) -> bool {
        self.advance();
        self.reap();
        self.poll_oob();
        let mut is_drained = true;
        for index in 0..self.connected.len() {
            let (peer, link) = (self.connected[index], self.links.get(self.connected[index]));
            if link.state != State::Ended && !link.is_acked() {
                is_drained = false;
                if !std::mem::replace(&mut link.awaits_ack, true) {
                    self.send_control(peer, kind::ACK_REQUEST, 0);
                }
            }
        }
        is_drained
    }

    fn rdma(&mut self) -> Option<&mut dyn Rdma> {
        Some(self)
    }

    fn reserved_bytes(&self) -> usize {
        let links = self.connected.len() * size_of::<Link>();
        self.workers.inbox().pool.made() * Message::BYTES
            + links
            + self.oob.transport().reserved_bytes()
    }
}

impl Drop for UcxTransport {
    fn drop(&mut self) {
        if self.workers.network.origin.is_inherited() {
            return;
        }
        for peer in self.connected.clone() {
            self.close_endpoint(peer);
            self.reclaim(peer);
        }
        // UCX warns of each send that has not ended when its worker does.
        self.drive(WorkerId::COMMON, Self::flush);
        for (_, request, _) in &mut self.sending {
            self.workers.abandon(std::mem::replace(request, Request::Ended(UCS_OK)));
        }
    }
}
