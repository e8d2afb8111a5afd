//! [`Transport`] over queue pairs. `progress` drives the links, `recovery` keeps their rails
//! connected, and `rdma` starts transfers.

mod progress;
mod rdma;
mod recovery;
#[cfg(test)]
mod tests;

use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::NonNull;
use std::task::Waker;
use std::time::Duration;

use allfold_transport_core::oob::OobChannel;
use allfold_transport_core::process::CloseOnFork;
use allfold_transport_core::{
    Arm, Claim, Error, ErrorKind, Event, Frame, Header, LinkFacts, LinkTable, Peer, Post, Rdma,
    RdmaCaps, Result, Span, Ticket, Transport,
};
use rustix::event::epoll::{self, EventData, EventFlags};

use self::progress::{Ending, OOB, TICKER};
use self::rdma::Registry;
use crate::MAX_PAYLOAD;
use crate::ibv::Completion;
use crate::link::{Cause, Failure, Link};
use crate::rail::Rail;
use crate::resources::Resources;
use crate::ticker::Ticker;
use crate::wire::{Capabilities, EAGER_BYTES, FAILURE};

/// A MiB in flight covers 20 µs at 400 Gb/s.
const FRAMES_IN_FLIGHT: usize = 4;

// The lists of links that may have work, a frame or a claim.
const DUE: usize = 0;
const READABLE: usize = 1;
const CLAIMED: usize = 2;

/// One rank's RDMA links. [`VerbsEndpoint::into_transport`](crate::VerbsEndpoint::into_transport)
/// makes it.
pub struct VerbsTransport {
    // Dropped in this order: peers hear first, and no queue pair outlives the memory that it uses.
    pub(crate) oob: OobChannel,
    pub(crate) links: LinkTable<Link, 3>,
    pub(crate) registry: Registry,
    pub(crate) shared: Resources,
    pub(crate) epoll: CloseOnFork,
    ticker: Ticker,
    pub(crate) me: Peer,
    pub(crate) capabilities: Vec<Capabilities>,
    has_atomics: bool,
    pub(crate) completions: Vec<Completion>,
    /// The links and queue pairs that must end, once no completion is being handled.
    failures: Vec<(Peer, Failure)>,
    /// The peer and the rail of each queue pair that has stopped for no known reason yet.
    flushed: Vec<(Peer, usize)>,
    tickets: u64,
    /// Whether anything was refused since the last poll, and whether room may have come since.
    has_refused: bool,
    pub(crate) is_dirty: bool,
}

impl VerbsTransport {
    pub(crate) fn new(
        me: Peer,
        capabilities: Vec<Capabilities>,
        rails: Vec<Rail>,
        oob: Box<dyn Transport>,
    ) -> Result<Self> {
        let mut oob = OobChannel::new(oob, FAILURE);
        oob.arm();
        let (epoll, ticker) = watch(&oob, &rails).map_err(|error| {
            Error::from_source(ErrorKind::Unavailable, "cannot wait on RDMA devices", error)
        })?;
        Ok(Self {
            oob,
            links: LinkTable::new(capabilities.len(), Link::new),
            registry: Registry::default(),
            shared: Resources::new(rails, capabilities.len())?,
            epoll,
            ticker,
            me,
            has_atomics: capabilities.iter().all(|it| it.has_atomics),
            capabilities,
            completions: Vec::with_capacity(256),
            failures: Vec::new(),
            flushed: Vec::new(),
            tickets: 0,
            has_refused: false,
            is_dirty: false,
        })
    }

    pub(crate) fn new_ticket(&mut self) -> Ticket {
        self.tickets += 1;
        Ticket(self.tickets)
    }

    /// Runs `attempt`, and again after looking for room. A refusal is followed by a wake-up.
    #[inline]
    pub(crate) fn with_room<T>(
        &mut self,
        peer: Peer,
        mut attempt: impl FnMut(&mut Link, &mut Resources) -> Result<Option<T>, Cause>,
    ) -> Option<T> {
        for is_retry in [false, true] {
            if is_retry {
                self.progress_for(peer);
            }
            let (link, shared) = self.activate(peer);
            match attempt(link, shared) {
                Ok(None) => {}
                Ok(outcome) => return outcome,
                Err(cause) => self.end(peer, cause, Ending::Failed),
            }
        }
        self.is_dirty &= std::mem::replace(&mut self.has_refused, true);
        None
    }

    fn drop_claims(&mut self) {
        self.links.retain(CLAIMED, |_, link| {
            link.drop_claim(&mut self.shared);
            false
        });
    }

    /// The links with a frame that has not been peeked.
    fn unpeeked(&mut self) -> impl Iterator<Item = Peer> {
        self.links.retain(READABLE, |_, link| link.has_frame());
        self.links.listed(READABLE).filter(|(_, link)| link.has_unpeeked_frame()).map(|it| it.0)
    }
}

fn watch(oob: &OobChannel, rails: &[Rail]) -> std::io::Result<(CloseOnFork, Ticker)> {
    let ticker = Ticker::new()?;
    let epoll = CloseOnFork::open(|| epoll::create(epoll::CreateFlags::CLOEXEC))?;
    let add = |descriptor, token| {
        epoll::add(&epoll, descriptor, EventData::new_u64(token), EventFlags::IN)
    };
    add(oob.transport().descriptor().ok_or(std::io::ErrorKind::Unsupported)?, OOB)?;
    add(ticker.descriptor(), TICKER)?;
    for (rail, token) in rails.iter().zip(0..) {
        rail.device.descriptors().into_iter().try_for_each(|it| add(it, token))?;
    }
    Ok((epoll, ticker))
}

// SAFETY: lent pointers lead into slabs, which never move and are freed only with the transport. A
// link keeps a peeked frame's memory until `release`, and a claimed buffer until the claim is
// committed or lapses, even if the link ends first.
unsafe impl Transport for VerbsTransport {
    fn link(&self, peer: Peer) -> LinkFacts {
        let ends = [self.me, peer].map(|end| self.capabilities[end.index()].megabits_per_rail);
        let megabits = f64::from(ends[0].min(ends[1])) * self.rails_to(peer) as f64;
        let mut facts = LinkFacts::new("verbs", MAX_PAYLOAD);
        facts.frames_in_flight = FRAMES_IN_FLIGHT;
        facts.latency = Duration::from_micros(2);
        facts.overhead = Duration::from_nanos(300);
        facts.bytes_per_second = megabits * 1e6 / 8.0;
        facts.reach = RdmaCaps::Offloaded;
        facts.has_atomics = self.has_atomics;
        facts
    }

    unsafe fn send(&mut self, peer: Peer, header: &Header, payload: Span) -> Post {
        assert!(payload.len <= MAX_PAYLOAD, "the payload is longer than the link allows");
        if payload.len > EAGER_BYTES
            && let Some([_, key]) = self.registry.keys(payload)
        {
            let ticket = self.new_ticket();
            let post = self.with_room(peer, |link, shared| {
                let is_sent = link.send_in_place(shared, header, payload.len, (key, ticket))?;
                Ok(is_sent.then_some(Post::Pending(ticket)))
            });
            self.advance_due();
            return post.unwrap_or(Post::TryAgain);
        }
        let slot = self.with_room(peer, |link, shared| link.claim(shared, payload.len));
        let Some(slot) = slot else { return Post::TryAgain };
        if payload.len > 0 {
            // SAFETY: the caller lends the payload, and the slot is ours and as long.
            unsafe { slot.as_ptr().copy_from(payload.start, payload.len) };
        }
        self.commit(peer, header);
        Post::Done
    }

    fn claim(&mut self, peer: Peer, len: usize, _claim: Claim) -> Option<NonNull<u8>> {
        assert!(len <= MAX_PAYLOAD, "the claim is longer than the link allows");
        let slot = self.with_room(peer, |link, shared| link.claim(shared, len))?;
        self.links.add_to(CLAIMED, peer);
        Some(slot)
    }

    fn commit(&mut self, peer: Peer, header: &Header) {
        let (link, shared) = self.activate(peer);
        // Filling the next long frame takes longer than a doorbell, so this one does not wait.
        if link.commit(shared, header) > EAGER_BYTES {
            self.advance_due();
        }
    }

    fn peek(&mut self, peer: Peer, _expected_len: usize) -> Option<Frame> {
        let look = |links: &mut LinkTable<Link, 3>| links.find_mut(peer)?.peek();
        look(&mut self.links).or_else(|| {
            self.progress_for(peer);
            look(&mut self.links)
        })
    }

    fn release(&mut self, peer: Peer) {
        let (link, shared) = self.activate(peer);
        // The next long frames should be on their way while the caller works on those it has.
        if link.release(shared) {
            self.progress();
        }
    }

    fn flush(&mut self) -> bool {
        self.advance_due() || {
            // A backlog waits for completions, or for its link to open.
            let (first, _) = self.links.listed(DUE).next().expect("one has a backlog");
            self.progress_for(first);
            self.links.is_empty(DUE)
        }
    }

    fn poll(&mut self, events: &mut Vec<Event>) {
        self.has_refused = false;
        self.drop_claims();
        self.poll_descriptors();
        self.progress();
        events.extend(self.unpeeked().map(Event::Readable));
        events.extend(self.shared.freed.drain(..).map(Event::SourceFree));
        events.append(&mut self.shared.events);
    }

    fn arm(&mut self, _waker: &Waker) -> Arm {
        self.drop_claims();
        self.poll_descriptors();
        for rail in 0..self.shared.rails.len() {
            if let Err(error) = self.shared.rails[rail].request_wake_up() {
                self.fail_device(rail, &format!("completions cannot be awaited ({error})"));
            }
        }
        // What completed before the request wakes nobody.
        self.progress();
        let has_work = !self.oob.is_armed()
            || self.has_refused && self.is_dirty
            || !self.shared.freed.is_empty()
            || !self.shared.events.is_empty()
            || self.unpeeked().next().is_some();
        if has_work { Arm::WorkPending } else { Arm::Armed }
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.epoll.as_fd())
    }

    fn abort(&mut self, peer: Peer, cause: &str) {
        self.end(peer, cause.to_owned(), Ending::Failed);
    }

    fn shun(&mut self, peer: Peer) {
        self.oob.shun(peer);
    }

    fn quiesce(&mut self, ticket: Ticket) {
        if let Some(peer) = self.user_of(ticket)
            && !self.activate(peer).0.forget_expected(ticket)
        {
            self.finish(peer, ticket);
        }
    }

    fn is_drained(&mut self) -> bool {
        self.poll_descriptors();
        self.progress();
        let mut is_drained = true;
        for index in 0..self.links.peers().len() {
            is_drained &= self.links.add_to(DUE, self.links.peers()[index]).confirm_arrival();
        }
        self.advance_due();
        is_drained
    }

    fn rdma(&mut self) -> Option<&mut dyn Rdma> {
        Some(self)
    }

    fn reserved_bytes(&self) -> usize {
        self.shared.reserved_bytes() + self.oob.transport().reserved_bytes()
    }
}
