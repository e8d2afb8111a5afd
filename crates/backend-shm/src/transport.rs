//! The `Transport` over all of a rank's links.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::NonNull;
use std::task::Waker;
use std::time::Duration;

use allfold_transport_core::process::CloseOnFork;
use allfold_transport_core::{
    Arm, Claim, Event, Frame, Header, LinkFacts, Peer, Post, Region, RemoteSpan, Result, Span,
    Transport,
};
use rustix::event::{Timespec, epoll};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags};

use crate::link::{Link, LinkState, Pool};
use crate::regions::{Regions, Views};
use crate::segment::{SLOT_BYTES, Segment};
use crate::sleep;

/// Links to the other ranks of this host. [`ShmEndpoint`](crate::ShmEndpoint) makes one.
pub struct ShmTransport {
    me: Peer,
    /// The lowest local rank.
    first: Peer,
    /// Ascending by peer.
    links: Vec<Link>,
    pool: Pool,
    /// A bit for the position, modulo 64, of each link that may have to wake its peer.
    unflushed: u64,
    /// Watches every link's socket, under the link's position.
    epoll: CloseOnFork,
    armed: bool,
    regions: Regions,
    views: Views,
}

impl ShmTransport {
    /// The facts of every shared-memory link.
    pub fn facts() -> LinkFacts {
        let mut facts = LinkFacts::new("shm", SLOT_BYTES);
        facts.latency = Duration::from_nanos(120);
        facts.overhead = Duration::from_nanos(50);
        facts.bytes_per_second = 10e9;
        facts.maps_regions = true;
        facts
    }

    pub(crate) fn new(
        me: Peer,
        links: Vec<Link>,
        segment: Segment,
        regions: Regions,
    ) -> rustix::io::Result<Self> {
        let epoll = CloseOnFork::open(|| epoll::create(epoll::CreateFlags::CLOEXEC))?;
        for (position, link) in links.iter().enumerate() {
            let data = epoll::EventData::new_u64(position as u64);
            epoll::add(&epoll, &link.socket, data, epoll::EventFlags::IN)?;
        }
        let first = links.first().map_or(me, |link| link.peer.min(me));
        let (pool, views) = (Pool::new(segment, links.len()), Views::default());
        Ok(Self { me, first, links, pool, unflushed: 0, epoll, armed: false, regions, views })
    }

    #[inline]
    fn position(&self, peer: Peer) -> usize {
        // Launchers mostly give a host consecutive ranks.
        let guess =
            peer.0.wrapping_sub(self.first.0).wrapping_sub((peer > self.me).into()) as usize;
        match self.links.get(guess) {
            Some(link) if link.peer == peer => guess,
            _ => self.search(peer),
        }
    }

    #[inline(never)]
    fn search(&self, peer: Peer) -> usize {
        let found = self.links.binary_search_by_key(&peer, |link| link.peer);
        found.unwrap_or_else(|_| panic!("rank {} has no shared-memory link here", peer.0))
    }

    /// # Safety
    ///
    /// `payload` is readable.
    #[inline(never)]
    unsafe fn send_by_claim(&mut self, position: usize, header: &Header, payload: &Span) -> Post {
        self.refill_pool();
        let link = &mut self.links[position];
        link.drop_claim(&mut self.pool);
        let Some(slot) = link.claim(&mut self.pool, payload.len, Claim::Fresh) else {
            return Post::TryAgain;
        };
        // SAFETY: the caller vouches for the payload, and the fresh slot is ours until the commit.
        unsafe { link.copy_mode.fill(payload.start, slot.as_ptr(), payload.len) };
        link.commit(header);
        self.mark_unflushed(position, sleep::FRAME);
        Post::Done
    }

    /// A link that has gone quiet brings no acks, and would keep its slots for good.
    #[inline]
    fn refill_pool(&mut self) {
        if self.pool.is_empty() {
            for link in self.links.iter_mut().filter(|link| link.holds_slots() && !link.refused) {
                link.read_ack(&mut self.pool);
            }
        }
    }

    #[inline]
    fn mark_unflushed(&mut self, position: usize, wake_reasons: u32) {
        self.links[position].wake_reasons |= wake_reasons;
        self.unflushed |= 1 << (position % 64);
    }

    /// Empties the doorbells, and notices peers that have gone.
    fn read_sockets(&mut self) {
        let mut buffer = [const { MaybeUninit::uninit() }; 64];
        let Ok((ready, _)) = epoll::wait(&self.epoll, &mut buffer, Some(&Timespec::default()))
        else {
            return;
        };
        for event in ready {
            let link = &mut self.links[event.data.u64() as usize];
            match net::recv(&link.socket, &mut [0; 64], RecvFlags::DONTWAIT) {
                Ok((1.., _)) | Err(Errno::AGAIN | Errno::INTR) => {}
                Ok(_) | Err(_) => {
                    link.hung_up = true;
                    link.end("its process ended or closed the job");
                    let _ = epoll::delete(&self.epoll, &link.socket);
                }
            }
        }
    }
}

// SAFETY: cells and slots lie in segments that stay mapped for the transport's life, and the ring
// protocol gives each to one side at a time. Views are unmapped only in `poll`.
unsafe impl Transport for ShmTransport {
    fn link(&self, _peer: Peer) -> LinkFacts {
        Self::facts()
    }

    unsafe fn send(&mut self, peer: Peer, header: &Header, payload: Span) -> Post {
        let position = self.position(peer);
        // SAFETY: the caller vouches for the payload.
        unsafe {
            if !self.links[position].send_in_cell(header, payload) {
                return self.send_by_claim(position, header, &payload);
            }
        }
        self.mark_unflushed(position, sleep::FRAME);
        Post::Done
    }

    fn claim(&mut self, peer: Peer, len: usize, claim: Claim) -> Option<NonNull<u8>> {
        let position = self.position(peer);
        self.refill_pool();
        self.links[position].claim(&mut self.pool, len, claim)
    }

    fn commit(&mut self, peer: Peer, header: &Header) {
        let position = self.position(peer);
        self.links[position].commit(header);
        self.mark_unflushed(position, sleep::FRAME);
    }

    fn peek(&mut self, peer: Peer, expected_len: usize) -> Option<Frame> {
        let position = self.position(peer);
        self.links[position].peek(&mut self.pool, expected_len)
    }

    fn release(&mut self, peer: Peer) {
        let position = self.position(peer);
        self.links[position].release(&mut self.pool);
        self.mark_unflushed(position, sleep::ROOM);
    }

    fn flush(&mut self) -> bool {
        if self.unflushed != 0 {
            sleep::after_publishing();
        }
        while self.unflushed != 0 {
            let mut position = self.unflushed.trailing_zeros() as usize;
            self.unflushed &= self.unflushed - 1;
            while let Some(link) = self.links.get_mut(position) {
                link.wake_peer();
                position += 64;
            }
        }
        true
    }

    fn poll(&mut self, events: &mut Vec<Event>) {
        self.flush();
        if std::mem::take(&mut self.armed) {
            self.pool.segment.asleep().withdraw();
        }
        self.read_sockets();
        self.views.trim();
        for link in &mut self.links {
            link.refused = false;
            link.drop_claim(&mut self.pool);
            link.recover_slots(&mut self.pool);
            if link.has_unseen_frame() {
                events.push(Event::Readable(link.peer));
            }
            if let LinkState::Ending(cause) = &mut link.state {
                let (peer, cause) = (link.peer, std::mem::take(cause));
                events.push(Event::Lost { peer, cause, hung_up: link.has_proof_of_end() });
                link.state = LinkState::Ended;
            }
        }
    }

    fn arm(&mut self, _waker: &Waker) -> Arm {
        self.flush();
        for link in &mut self.links {
            link.drop_claim(&mut self.pool);
            link.show_interest();
        }
        self.armed = true;
        self.pool.segment.asleep().announce();
        let has_work = |link: &Link| {
            link.has_unseen_frame()
                || link.has_new_room()
                || matches!(link.state, LinkState::Ending(_))
        };
        if self.links.iter().any(has_work) { Arm::WorkPending } else { Arm::Armed }
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.epoll.as_fd())
    }

    fn abort(&mut self, peer: Peer, cause: &str) {
        let position = self.position(peer);
        self.links[position].end(cause);
    }

    fn shun(&mut self, peer: Peer) {
        self.links[self.position(peer)].shun();
    }

    fn allocate(&mut self, len: usize) -> Option<Result<Box<dyn Region>>> {
        Some(self.regions.allocate(len))
    }

    fn export(&mut self, span: Span) -> Option<RemoteSpan> {
        self.regions.export(span)
    }

    fn view(&mut self, peer: Peer, span: &RemoteSpan) -> Result<NonNull<u8>> {
        let position = self.position(peer);
        self.views.view(peer, &self.links[position].file, span)
    }

    fn revoke(&mut self, span: &RemoteSpan) {
        self.regions.revoke(span);
    }

    fn reserved_bytes(&self) -> usize {
        Segment::len(self.links.len() + 1)
    }
}
