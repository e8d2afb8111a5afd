//! [`Transport`] over a link for each peer.

use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::NonNull;
use std::task::Waker;
use std::time::{Duration, Instant};

use allfold_transport_core::{
    Arm, Claim, Event, Frame, Header, LinkFacts, LinkTable, Peer, Post, Span, Ticket, Transport,
};
use rustix::event::epoll::{self, EventFlags};

use crate::MAX_PAYLOAD;
use crate::backlog::Loan;
use crate::connect::{Connector, Slot};
use crate::handshake::{Member, Purpose};
use crate::link::Link;
use crate::liveness::CHECK_PERIOD;
use crate::pool::{POOLED_LEN, Pool};
use crate::socket::{Poller, Socket};
use crate::upkeep::Shared;

const FRAMES_IN_FLIGHT: usize = 2;

/// The connector's token in the epoll set. A link's sockets have those of their slots.
const CONNECTOR: u64 = u64::MAX;

/// The list of links that were used since a poll last found them idle.
const ACTIVE: usize = 0;
/// The list of links that may have bytes to write.
const BLOCKED: usize = 1;
/// The list of links that may have a deadline.
const TIMED: usize = 2;

/// The kernel has no event for "all is acknowledged", so a sleeper is woken this often to ask.
const DRAIN_INTERVAL: Duration = Duration::from_millis(1);

/// One rank's TCP links. [`TcpEndpoint::into_transport`](crate::TcpEndpoint::into_transport)
/// makes it.
pub struct TcpTransport {
    me: Peer,
    links: LinkTable<Link, 3>,
    shared: Shared,
    /// Has room for every member of the epoll set, so that one call reports them all.
    ready: Vec<epoll::Event>,
    /// When to look for stalled links.
    next_check: Instant,
    next_ticket: u64,
}

// SAFETY: the only pointers are in `ready`, whose event data always holds integers.
unsafe impl Send for TcpTransport {}

impl TcpTransport {
    pub(crate) fn new(connector: Connector) -> std::io::Result<Self> {
        let Member { me, size, .. } = connector.member;
        let poller = Poller::new()?;
        poller.add(&connector.poller, CONNECTOR)?;
        let (pool, events, outage_limit) = Default::default();
        let shared = Shared { pool, connector, poller, events, outage_limit };
        let (ready, next_check) = (Vec::with_capacity(1), Instant::now());
        Ok(Self {
            me,
            links: LinkTable::new(size, Link::new),
            shared,
            ready,
            next_check,
            next_ticket: 0,
        })
    }

    /// For a user that has no timeouts of its own: a link is lost once it has been interrupted for
    /// `limit` of polling, and at once if its first connection is refused.
    #[must_use]
    pub fn limiting_outages(mut self, limit: Duration) -> Self {
        self.shared.outage_limit = Some(limit);
        self
    }

    /// Starts to connect to a `peer` that does the same. Polls do the rest.
    pub fn connect(&mut self, peer: Peer) {
        if peer < self.me {
            self.links.get(peer).upkeep.expect_dial();
        }
        self.ensure_connected(peer);
    }

    /// Whether the link to `peer` carries frames. Each end then gets proof of the other's end.
    pub fn is_connected(&self, peer: Peer) -> bool {
        self.links.find(peer).is_some_and(Link::is_up)
    }

    /// Runs `change` on the link to `peer`, and puts the link on the lists that it then needs.
    #[inline]
    fn with_link<T>(&mut self, peer: Peer, change: impl FnOnce(&mut Link, &mut Pool) -> T) -> T {
        let link = self.links.add_to(ACTIVE, peer);
        let outcome = change(link, &mut self.shared.pool);
        if link.stream.is_blocked() {
            self.links.add_to(BLOCKED, peer);
        }
        outcome
    }

    /// Runs a `change` of the link's connections, and does what follows from it.
    #[cold]
    fn tend(&mut self, peer: Peer, now: Instant, change: impl FnOnce(&mut Link, &mut Shared)) {
        let link = self.links.get(peer);
        change(link, &mut self.shared);
        link.upkeep.tend(&mut link.stream, &mut self.shared, now);
        if let deadline @ Some(_) = link.upkeep.deadline() {
            self.shared.connector.wake_by(deadline, now);
            self.links.add_to(TIMED, peer);
        }
        self.with_link(peer, Link::watch_for_work);
    }

    /// Starts or advances the dial to `peer`, since a caller may retry without ever polling.
    #[inline]
    fn ensure_connected(&mut self, peer: Peer) {
        if self.links.find(peer).is_none_or(|link| !link.is_up() && !link.upkeep.has_ended()) {
            self.dial(peer);
        }
    }

    #[cold]
    fn dial(&mut self, peer: Peer) {
        assert_ne!(peer, self.me, "a rank has no link to itself");
        self.tend(peer, Instant::now(), |_, _| ());
        self.advance_connector();
    }

    #[cold]
    fn advance_connector(&mut self) {
        let now = Instant::now();
        for (Slot(peer, purpose), outcome) in self.shared.connector.advance(now) {
            self.tend(peer, now, |link, shared| {
                link.upkeep.handle_outcome((purpose, outcome), &mut link.stream, shared, now);
            });
        }
        self.ready.reserve((2 * self.links.peers().len() + 1).saturating_sub(self.ready.len()));
        self.handle_deadlines(now);
    }

    /// Does the work that is due, and has the connector's timer bring this rank back here.
    fn handle_deadlines(&mut self, now: Instant) {
        if now >= self.next_check {
            self.next_check = now + CHECK_PERIOD;
            for index in 0..self.links.peers().len() {
                self.tend(self.links.peers()[index], now, |link, shared| {
                    link.upkeep.check(&mut link.stream, shared);
                });
            }
        }
        let (mut due, mut next) = (Vec::new(), self.next_check);
        self.links.retain(TIMED, |peer, link| {
            match link.upkeep.deadline() {
                Some(deadline) if deadline <= now => due.push(peer),
                Some(deadline) => next = next.min(deadline),
                None => return false,
            }
            true
        });
        due.into_iter().for_each(|peer| self.tend(peer, now, |_, _| ()));
        self.shared.connector.wake_by(Some(next), now);
    }

    /// Acts on what epoll reports, and names the links whose sockets hold bytes to peek.
    fn scan(&mut self, mut readable: impl FnMut(Peer)) {
        self.shared.poller.collect(&mut self.ready);
        if self.ready.iter().any(|event| event.data.u64() == CONNECTOR) {
            self.advance_connector();
            // A link that has just come up may have frames already.
            self.shared.poller.collect(&mut self.ready);
        }
        for index in 0..self.ready.len() {
            let epoll::Event { flags, data, .. } = self.ready[index];
            let Some(Slot(peer, purpose)) = Slot::from_token(data.u64()) else { continue };
            let Some(link) = self.links.find(peer) else { continue };
            let has_hung_up =
                flags.intersects(EventFlags::RDHUP | EventFlags::HUP | EventFlags::ERR);
            if purpose == Purpose::Lifeline || has_hung_up || !link.is_up() {
                self.handle_socket(Slot(peer, purpose), has_hung_up);
            } else if flags.contains(EventFlags::IN) && !link.is_lent() && !link.holds_unpeeked() {
                readable(peer);
            }
        }
    }

    #[cold]
    fn handle_socket(&mut self, Slot(peer, purpose): Slot, has_hung_up: bool) {
        let now = Instant::now();
        self.tend(peer, now, |link, shared| match (purpose, link.stream.connection()) {
            (Purpose::Lifeline, _) => link.upkeep.handle_lifeline(shared, now),
            (_, Some(socket)) if has_hung_up => {
                link.stream.hang_up(socket.hangup(), &mut shared.pool)
            }
            _ => {}
        });
    }

    /// Acts on the connections that reads and writes have found to have failed.
    #[inline]
    fn handle_faults(&mut self) {
        while let Some(peer) = self.find_fault() {
            self.tend(peer, Instant::now(), |_, _| ());
        }
    }

    fn find_fault(&self) -> Option<Peer> {
        self.links.listed(ACTIVE).find(|(_, link)| link.stream.has_fault()).map(|(peer, _)| peer)
    }
}

// SAFETY: lent pointers lead into `Buffer`s, which never move and are freed only with the
// transport. A link keeps a peeked frame's buffer until `release`, and a claimed one until the claim
// is committed or lapses, even if its connection fails or the link ends first.
unsafe impl Transport for TcpTransport {
    fn link(&self, _peer: Peer) -> LinkFacts {
        let mut facts = LinkFacts::new("tcp", MAX_PAYLOAD);
        facts.frames_in_flight = FRAMES_IN_FLIGHT;
        facts
    }

    unsafe fn send(&mut self, peer: Peer, header: &Header, payload: Span) -> Post {
        assert!(payload.len <= MAX_PAYLOAD, "the payload is longer than the link allows");
        let payload = match payload.len {
            // An empty span may start anywhere, even at null.
            0 => &[],
            // SAFETY: the caller keeps the payload readable and unchanged during this call.
            len => unsafe { std::slice::from_raw_parts(payload.start, len) },
        };
        self.ensure_connected(peer);
        let ticket = Ticket(self.next_ticket);
        // SAFETY: a loan that is taken is answered with `Pending`, and ends before the ticket is
        // freed or quiesced, or the link is reported lost.
        let loan = unsafe { Loan::new(ticket, payload) };
        match self.with_link(peer, |link, pool| link.send(header, payload, loan, pool)) {
            None => Post::TryAgain,
            Some(false) => Post::Done,
            Some(true) => {
                self.next_ticket += 1;
                Post::Pending(ticket)
            }
        }
    }

    // A reply that was written over the peeked frame would have to be copied to be kept.
    fn claim(&mut self, peer: Peer, len: usize, _claim: Claim) -> Option<NonNull<u8>> {
        assert!(len <= MAX_PAYLOAD, "the claim is longer than the link allows");
        self.ensure_connected(peer);
        self.with_link(peer, |link, pool| link.claim(len, pool))
    }

    fn commit(&mut self, peer: Peer, header: &Header) {
        self.with_link(peer, |link, pool| link.commit(header, pool));
    }

    fn peek(&mut self, peer: Peer, expected_len: usize) -> Option<Frame> {
        // The frame that the caller waits for may be the answer to one that is partly sent.
        self.flush();
        self.ensure_connected(peer);
        self.with_link(peer, |link, pool| link.peek(expected_len, pool))
    }

    fn release(&mut self, peer: Peer) {
        self.with_link(peer, Link::release);
    }

    #[inline]
    fn flush(&mut self) -> bool {
        self.links.retain(BLOCKED, |_, link| {
            link.stream.push(&mut self.shared.pool);
            link.stream.is_blocked()
        });
        self.links.is_empty(BLOCKED)
    }

    fn poll(&mut self, events: &mut Vec<Event>) {
        self.links.retain(ACTIVE, |_, link| {
            link.disarm(&mut self.shared.pool);
            true
        });
        let before = events.len();
        self.scan(|peer| events.push(Event::Readable(peer)));
        self.handle_faults();
        let is_idle = events.len() == before;
        self.links.retain(ACTIVE, |peer, link| {
            let is_readable = link.holds_unpeeked();
            events.extend(is_readable.then_some(Event::Readable(peer)));
            link.end_loans(is_idle && !is_readable, events);
            !link.is_idle()
        });
        events.append(&mut self.shared.events);
    }

    fn arm(&mut self, _waker: &Waker) -> Arm {
        let mut has_work = !self.shared.events.is_empty();
        self.links.retain(ACTIVE, |_, link| {
            has_work |= link.arm(&mut self.shared.pool);
            true
        });
        // A sleeper that waits for an edge would miss what is ready already.
        if !has_work {
            self.shared.poller.collect(&mut self.ready);
        }
        if has_work || !self.ready.is_empty() { Arm::WorkPending } else { Arm::Armed }
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.shared.poller.as_fd())
    }

    fn abort(&mut self, peer: Peer, cause: &str) {
        self.tend(peer, Instant::now(), |link, shared| {
            link.upkeep.end(cause.to_owned(), false, &mut link.stream, shared);
        });
    }

    fn shun(&mut self, peer: Peer) {
        if self.shared.connector.shun(peer) && self.links.find(peer).is_some() {
            self.tend(peer, Instant::now(), |link, _| link.upkeep.shun());
        }
    }

    fn quiesce(&mut self, ticket: Ticket) {
        self.links.retain(ACTIVE, |_, link| {
            link.stream.end_loan_of(ticket);
            true
        });
    }

    // Acknowledged bytes are in the peer's kernel, which keeps them readable even after a reset.
    fn is_drained(&mut self) -> bool {
        self.scan(|_| ());
        let (mut is_drained, mut awaits_acknowledgement) = (self.flush(), false);
        for index in 0..self.links.peers().len() {
            let stream = &mut self.links.get(self.links.peers()[index]).stream;
            // The peer is likely to be draining too, and would wait 40 ms for a delayed ACK.
            stream.connection().inspect(|socket| Socket::acknowledge(socket));
            stream.trim(&mut self.shared.pool);
            is_drained &= stream.is_acknowledged();
            awaits_acknowledgement |= stream.is_up() && !stream.is_acknowledged();
        }
        if awaits_acknowledgement {
            let now = Instant::now();
            self.shared.connector.wake_by(Some(now + DRAIN_INTERVAL), now);
        }
        is_drained
    }

    fn reserved_bytes(&self) -> usize {
        let links = self.links.peers().iter().filter_map(|&peer| self.links.find(peer));
        self.shared.pool.made() * POOLED_LEN + links.map(Link::reserved_bytes).sum::<usize>()
    }
}
