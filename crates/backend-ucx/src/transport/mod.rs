//! [`Transport`] over active messages.

mod lifetime;
mod sleep;
#[cfg(test)]
mod tests;
mod transfers;
mod whole;

use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::task::Waker;

use allfold_transport_core::{
    Arm, Claim, Event, Frame, Header, LinkFacts, Peer, Post, Rdma, Result, Span, Ticket, Transport,
};

use self::lifetime::Side;
use self::sleep::Sleep;
use self::transfers::Transfers;
use crate::ffi::UCS_OK;
use crate::link::{Link, Links, State};
use crate::parcel::{Form, Head, MAX_PAYLOAD, Parcel, kind};
use crate::worker::{Request, Worker};
use crate::workers::{WorkerId, Workers};

/// A peer asks for one receipt at a time, though UCX may be late to say that it has left.
const MAX_UNSENT_RECEIPTS: usize = 64;

/// One rank's UCX links. [`UcxEndpoint::into_transport`](crate::UcxEndpoint::into_transport)
/// makes it.
pub struct UcxTransport {
    /// Declared first, so that it is dropped before the parcels that it may still read.
    pub(crate) workers: Workers,
    pub(crate) me: Peer,
    /// The peers that get a worker each, in order.
    neighbours: Vec<Peer>,
    facts: LinkFacts,
    pub(crate) links: Links,
    pub(crate) side: Side,
    pub(crate) transfers: Transfers,
    /// The peers whose endpoints have been made.
    pub(crate) connected: Vec<Peer>,
    /// Parcels that UCX could not send at once.
    leaving: Vec<(Peer, Request, Parcel)>,
    /// Notes for peers whose addresses have not come.
    pub(crate) early_notes: Vec<(Peer, u8, u64)>,
    /// Has at least the links that hold a frame.
    readable: Vec<Peer>,
    /// The links that have had no room since the last poll.
    refused: Vec<Peer>,
    /// A receipt has come since the last poll, so `is_drained` may have changed.
    has_receipt: bool,
    /// What the next poll reports.
    pub(crate) events: Vec<Event>,
    sleep: Sleep,
}

// SAFETY: its pointers are to parcels that it owns, and to objects of its workers.
unsafe impl Send for UcxTransport {}

impl UcxTransport {
    pub(crate) fn new(
        workers: Workers,
        me: Peer,
        size: usize,
        neighbours: Vec<Peer>,
        facts: LinkFacts,
        side: Box<dyn Transport>,
    ) -> Result<Self> {
        let sleep = Sleep::new()?;
        sleep.watch(Some(workers[WorkerId::COMMON].descriptor()?))?;
        sleep.watch(side.descriptor())?;
        Ok(Self {
            workers,
            me,
            neighbours,
            facts,
            links: Links::new(size),
            side: Side::new(side),
            transfers: Transfers::default(),
            connected: Vec::new(),
            leaving: Vec::new(),
            early_notes: Vec::new(),
            readable: Vec::new(),
            refused: Vec::new(),
            has_receipt: false,
            events: Vec::new(),
            sleep,
        })
    }

    fn is_neighbour(&self, peer: Peer) -> bool {
        self.neighbours.binary_search(&peer).is_ok()
    }

    #[inline]
    fn worker(&mut self, peer: Peer) -> &mut Worker {
        &mut self.workers[self.links.get(peer).worker]
    }

    /// Gives UCX one turn, and sorts what it brings. Returns whether anything moved.
    #[inline]
    pub(crate) fn advance(&mut self) -> bool {
        let moved = self.workers.progress();
        if moved {
            self.sleep.note_progress();
        }
        self.sort_arrivals();
        moved
    }

    #[inline(always)]
    fn sort_arrivals(&mut self) {
        while let Some(parcel) = { self.workers.mail().arrivals.pop_front() } {
            self.sort(parcel);
        }
    }

    #[inline(always)]
    fn sort(&mut self, mut parcel: Parcel) {
        let Head { source, kind, released, .. } = parcel.label().head;
        let peer = Peer(source);
        if !self.links.has_rank(peer) || self.links.get(peer).state == State::Ended {
            return self.workers.mail().pool.give(parcel);
        }
        let link = self.links.get(peer);
        link.take_credit(released);
        let unwanted = if kind == kind::FRAME { link.accept(parcel) } else { Err(parcel) };
        match unwanted {
            Err(parcel) => self.hear(peer, parcel),
            Ok(()) if link.is_listed => {}
            Ok(()) => {
                link.is_listed = true;
                self.readable.push(peer);
            }
        }
    }

    /// Acts on a note, or on a frame that has no place.
    #[inline(never)]
    fn hear(&mut self, peer: Peer, mut parcel: Parcel) {
        let (Head { kind, stamp, .. }, link) = (parcel.label().head, self.links.get(peer));
        self.workers.mail().pool.give(parcel);
        let receipt = link.receipt();
        match kind {
            kind::CREDIT => {}
            kind::PROBE => self.answer_probe(peer, receipt),
            kind::RECEIPT => {
                link.take_receipt(stamp);
                (link.awaits_receipt, self.has_receipt) = (false, true);
            }
            kind::SEAL => {
                link.seals_heard += 1;
                self.transfers.seal(peer, stamp);
            }
            _ => self.break_off(peer, "it sent a message that breaks the protocol".into()),
        }
    }

    fn answer_probe(&mut self, peer: Peer, receipt: u64) {
        self.reap_parcels();
        let early = self.early_notes.iter().map(|&(to, kind, _)| (to, kind));
        let leaving =
            self.leaving.iter_mut().map(|(to, _, parcel)| (*to, parcel.label().head.kind));
        let unsent = early.chain(leaving).filter(|&note| note == (peer, kind::RECEIPT)).count();
        match unsent < MAX_UNSENT_RECEIPTS {
            true => self.send_note(peer, kind::RECEIPT, receipt),
            false => self.break_off(peer, "it asks for receipts without taking them".into()),
        }
    }

    pub(crate) fn send_note(&mut self, peer: Peer, kind: u8, stamp: u64) {
        let link = self.links.get(peer);
        if link.state == State::Connecting {
            return self.early_notes.push((peer, kind, stamp));
        }
        let mut parcel = self.workers.mail().pool.take();
        let label = parcel.label();
        (label.len, label.form, label.head) = (0, Form::Short, link.head(self.me, kind, stamp));
        self.dispatch(peer, parcel);
    }

    #[inline(always)]
    fn dispatch(&mut self, peer: Peer, mut parcel: Parcel) {
        if let State::Open(endpoint) = self.links.get(peer).state {
            // SAFETY: `leaving` keeps the parcel until the request ends, or the worker does.
            match unsafe { self.workers.send(endpoint, &mut parcel) } {
                Request::Ended(UCS_OK) => {}
                request => return self.leaving.push((peer, request, parcel)),
            }
        }
        self.workers.mail().pool.give(parcel);
    }

    /// Takes back the parcels that have left.
    fn reap_parcels(&mut self) {
        let mut index = 0;
        while let Some((_, request, _)) = self.leaving.get_mut(index) {
            let Some(status) = self.workers.outcome(request) else {
                index += 1;
                continue;
            };
            let (peer, _, parcel) = self.leaving.swap_remove(index);
            self.workers.mail().pool.give(parcel);
            if status != UCS_OK {
                self.fail(peer, status);
            }
        }
    }

    /// Looks at all that UCX may have ended.
    pub(crate) fn reap(&mut self) {
        self.reap_parcels();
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
        self.reach(peer);
        self.advance();
        self.reap_parcels();
        let has_room = self.links.get(peer).has_room();
        if !has_room {
            self.refuse(peer);
        }
        has_room
    }

    /// Has a sleeper woken when the link to `peer` has room.
    pub(crate) fn refuse(&mut self, peer: Peer) {
        if !self.refused.contains(&peer) {
            self.refused.push(peer);
        }
    }

    fn has_work(&mut self) -> bool {
        let links = &mut self.links;
        !self.events.is_empty()
            || self.has_receipt
            || self.readable.iter().any(|&peer| links.get(peer).has_unpeeked_frame())
            || self.refused.iter().any(|&peer| links.get(peer).has_room())
    }
}

// SAFETY: lent pointers lead into parcels, which never move. A link keeps a peeked one until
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
        let mut parcel = self.workers.mail().pool.take();
        // SAFETY: the caller keeps the payload readable during this call.
        unsafe { parcel.fill(payload.start, payload.len) };
        self.links.get(peer).address_frame(self.me, &mut parcel, header);
        self.dispatch(peer, parcel);
        Post::Done
    }

    fn claim(&mut self, peer: Peer, len: usize, _claim: Claim) -> Option<NonNull<u8>> {
        assert!(len <= MAX_PAYLOAD, "the claim is longer than the link allows");
        if !self.has_room(peer) {
            return None;
        }
        let claimed = &mut self.links.get(peer).claimed;
        let parcel = claimed.get_or_insert_with(|| self.workers.mail().pool.take());
        parcel.label().len = len;
        Some(parcel.payload())
    }

    fn commit(&mut self, peer: Peer, header: &Header) {
        let link = self.links.get(peer);
        let mut parcel = link.claimed.take().expect("a commit follows a claim");
        link.address_frame(self.me, &mut parcel, header);
        self.dispatch(peer, parcel);
    }

    fn peek(&mut self, peer: Peer, _expected_len: usize) -> Option<Frame> {
        if !self.links.get(peer).has_frame() {
            self.reach(peer);
            if !self.workers.progress_mainly(self.links.get(peer).worker) {
                return None;
            }
            self.sleep.note_progress();
            self.sort_arrivals();
        }
        self.links.get(peer).peek()
    }

    fn release(&mut self, peer: Peer) {
        let link = self.links.get(peer);
        let Some(parcel) = link.release() else { return };
        self.workers.mail().pool.give(parcel);
        if link.owes_credit() && link.state != State::Connecting {
            self.send_note(peer, kind::CREDIT, 0);
        }
    }

    fn flush(&mut self) -> bool {
        if !self.leaving.is_empty() {
            self.advance();
            self.reap_parcels();
        }
        self.leaving.is_empty()
    }

    fn poll(&mut self, events: &mut Vec<Event>) {
        self.refused.clear();
        self.has_receipt = false;
        self.advance();
        self.reap();
        self.poll_side();
        self.readable.retain(|&peer| {
            let link = self.links.get(peer);
            events.extend(link.has_unpeeked_frame().then_some(Event::Readable(peer)));
            link.is_listed = link.has_frame();
            link.is_listed
        });
        events.append(&mut self.events);
    }

    fn arm(&mut self, waker: &Waker) -> Arm {
        // UCX may be armed only after a turn in which nothing moved.
        let moved = self.advance();
        self.reap();
        self.reap_revoked();
        if !self.side.arm(waker) || moved || self.has_work() {
            return Arm::WorkPending;
        }
        self.sleep.arm(&mut self.workers, self.side.awaits_verdict())
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.sleep.descriptor())
    }

    fn abort(&mut self, peer: Peer, cause: &str) {
        self.break_off(peer, cause.to_owned());
    }

    fn quiesce(&mut self, ticket: Ticket) {
        if !self.take_back(ticket) {
            self.finish_access(ticket);
        }
    }

    // A message that UCX calls sent may be in a buffer of this process, so the peer is asked.
    fn is_drained(&mut self) -> bool {
        self.advance();
        self.reap();
        self.poll_side();
        let mut is_drained = true;
        for index in 0..self.connected.len() {
            let (peer, link) = (self.connected[index], self.links.get(self.connected[index]));
            if link.state != State::Ended && !link.is_receipted() {
                is_drained = false;
                if !std::mem::replace(&mut link.awaits_receipt, true) {
                    self.send_note(peer, kind::PROBE, 0);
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
        self.workers.mail().pool.reserved_bytes() + links + self.side.reserved_bytes()
    }
}

impl Drop for UcxTransport {
    fn drop(&mut self) {
        if self.workers.network.origin.is_inherited() {
            return;
        }
        for peer in self.connected.clone() {
            self.cut(peer);
            self.let_go(peer);
        }
        // UCX warns of each send that has not ended when its worker does.
        self.drive(WorkerId::COMMON, Self::flush);
        for (_, request, _) in &mut self.leaving {
            self.workers.abandon(std::mem::replace(request, Request::Ended(UCS_OK)));
        }
    }
}
