//! One transport made of two: shared memory within a host, and a network between hosts.

#[cfg(test)]
pub(crate) mod tests;

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::NonNull;
use std::task::Waker;

use allfold_transport_core::process::CloseOnFork;
use allfold_transport_core::{
    Access, Arm, Claim, DmaBufExport, Error, ErrorKind, Event, Frame, Header, LinkFacts, Peer,
    Post, Rdma, Region, Remote, RemoteSpan, Result, Span, Ticket, Transport,
};
use rustix::event::epoll;

/// Indexes [`Router::sides`], and is the lowest bit of the router's tickets.
type Side = usize;
const LOCAL: Side = 0;
const NETWORK: Side = 1;

/// Sends each call to the transport that reaches its peer.
pub struct Router {
    sides: [Box<dyn Transport>; 2],
    /// The other ranks of this host, ascending. This rank is not listed, so RDMA to itself goes to
    /// the network.
    local_peers: Box<[Peer]>,
    /// The side whose memory peers can map.
    mapper: Side,
    /// Readable while the descriptor of either side is. `None` if both sides use the waker.
    epoll: Option<CloseOnFork>,
    /// The start and length of each shared region that the network has registered, by its key.
    registered: HashMap<[u64; 2], (usize, usize)>,
}

impl Router {
    /// Reaches `local_peers` through `local`, and every other rank through `network`.
    pub fn new(
        local: Box<dyn Transport>,
        network: Box<dyn Transport>,
        mut local_peers: Box<[Peer]>,
    ) -> Result<Self> {
        local_peers.sort_unstable();
        let sides = [local, network];
        let has_descriptor = sides.iter().any(|side| side.descriptor().is_some());
        let epoll = has_descriptor.then(|| watch(&sides)).transpose().map_err(|cause| {
            Error::from_source(ErrorKind::Unavailable, "cannot wait on two back ends", cause)
        })?;
        Ok(Self { sides, local_peers, mapper: LOCAL, epoll, registered: HashMap::new() })
    }

    /// Reaches `peer` through `link`, and leaves all else to `main`.
    pub fn beside(main: Box<dyn Transport>, link: Box<dyn Transport>, peer: Peer) -> Result<Self> {
        Ok(Self { mapper: NETWORK, ..Self::new(link, main, [peer].into())? })
    }

    #[inline]
    fn side_of(&self, peer: Peer) -> Side {
        if self.local_peers.binary_search(&peer).is_ok() { LOCAL } else { NETWORK }
    }

    fn network(&mut self) -> &mut dyn Rdma {
        self.sides[NETWORK].rdma().expect("the router has `rdma` only if its network has")
    }

    #[inline]
    fn route(&mut self, peer: Peer) -> &mut dyn Transport {
        &mut *self.sides[self.side_of(peer)]
    }
}

fn watch(sides: &[Box<dyn Transport>]) -> std::io::Result<CloseOnFork> {
    let epoll = CloseOnFork::open(|| epoll::create(epoll::CreateFlags::CLOEXEC))?;
    for side in sides {
        let descriptor = side.descriptor().ok_or(std::io::ErrorKind::Unsupported)?;
        // Level-triggered, so there is nothing to drain here: each side's `poll` clears its own.
        epoll::add(&epoll, descriptor, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
    }
    Ok(epoll)
}

/// Both sides may issue the same number. Counters never reach the bit that is shifted out.
fn tag(ticket: Ticket, side: Side) -> Ticket {
    Ticket(ticket.0 << 1 | side as u64)
}

fn untag(ticket: Ticket) -> (Ticket, Side) {
    (Ticket(ticket.0 >> 1), (ticket.0 & 1) as Side)
}

// SAFETY: every pointer comes from a side that the router owns, and a side gets a call that ends
// a pointer's life only when the router gets the same call.
unsafe impl Transport for Router {
    fn link(&self, peer: Peer) -> LinkFacts {
        self.sides[self.side_of(peer)].link(peer)
    }

    unsafe fn send(&mut self, peer: Peer, header: &Header, payload: Span) -> Post {
        let side = self.side_of(peer);
        // SAFETY: the caller keeps `payload` until the tagged ticket is freed or quiesced, and
        // that happens only when the side's own ticket is.
        match unsafe { self.sides[side].send(peer, header, payload) } {
            Post::Pending(ticket) => Post::Pending(tag(ticket, side)),
            finished => finished,
        }
    }

    fn claim(&mut self, peer: Peer, len: usize, claim: Claim) -> Option<NonNull<u8>> {
        self.route(peer).claim(peer, len, claim)
    }

    fn commit(&mut self, peer: Peer, header: &Header) {
        self.route(peer).commit(peer, header);
    }

    fn peek(&mut self, peer: Peer, expected_len: usize) -> Option<Frame> {
        self.route(peer).peek(peer, expected_len)
    }

    fn release(&mut self, peer: Peer) {
        self.route(peer).release(peer);
    }

    fn flush(&mut self) -> bool {
        self.sides[LOCAL].flush() & self.sides[NETWORK].flush()
    }

    fn poll(&mut self, events: &mut Vec<Event>) {
        for (side, transport) in self.sides.iter_mut().enumerate() {
            let first_new = events.len();
            transport.poll(events);
            for event in &mut events[first_new..] {
                if let Event::SourceFree(ticket) = event {
                    *ticket = tag(*ticket, side);
                }
            }
        }
    }

    fn arm(&mut self, waker: &Waker) -> Arm {
        match self.sides[LOCAL].arm(waker) {
            Arm::Armed => self.sides[NETWORK].arm(waker),
            Arm::WorkPending => {
                // `arm` promises a flush, even when the caller will not sleep.
                self.sides[NETWORK].flush();
                Arm::WorkPending
            }
        }
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.epoll.as_ref().map(AsFd::as_fd)
    }

    fn abort(&mut self, peer: Peer, cause: &str) {
        self.route(peer).abort(peer, cause);
    }

    fn shun(&mut self, peer: Peer) {
        self.route(peer).shun(peer);
    }

    fn quiesce(&mut self, ticket: Ticket) {
        let (ticket, side) = untag(ticket);
        self.sides[side].quiesce(ticket);
    }

    fn is_drained(&mut self) -> bool {
        self.sides[LOCAL].is_drained() & self.sides[NETWORK].is_drained()
    }

    fn allocate(&mut self, len: usize) -> Option<Result<Box<dyn Region>>> {
        self.sides[self.mapper].allocate(len)
    }

    fn export(&mut self, span: Span) -> Option<RemoteSpan> {
        self.sides[self.mapper].export(span)
    }

    fn view(&mut self, peer: Peer, span: &RemoteSpan) -> Result<NonNull<u8>> {
        self.route(peer).view(peer, span)
    }

    fn revoke(&mut self, span: &RemoteSpan) {
        // The region gets other pages, and the network would go on using the old ones.
        if let Some((start, len)) = self.registered.remove(&span.key) {
            self.network().unregister(Span::host(start as *const u8, len));
        }
        self.sides[self.mapper].revoke(span);
    }

    fn rdma(&mut self) -> Option<&mut dyn Rdma> {
        self.sides[NETWORK].rdma().is_some().then_some(self)
    }

    fn dummy_payload(&self) -> Option<NonNull<u8>> {
        self.sides[NETWORK].dummy_payload()
    }

    fn reserved_bytes(&self) -> usize {
        self.sides.iter().map(|side| side.reserved_bytes()).sum()
    }
}

// SAFETY: every call goes to the side that holds the memory, and ends only as that side's does.
unsafe impl Rdma for Router {
    unsafe fn register(&mut self, span: Span, gpu: Option<&DmaBufExport>) -> Result<Vec<u8>> {
        // SAFETY: the caller's promise is the network's.
        let key = unsafe { self.network().register(span, gpu) }?;
        let shared = if gpu.is_none() { self.sides[self.mapper].export(span) } else { None };
        self.registered.extend(shared.map(|it| (it.key, (span.start as usize, span.len))));
        Ok(key)
    }

    fn unregister(&mut self, span: Span) {
        self.registered.retain(|_, &mut (start, _)| start != span.start as usize);
        self.network().unregister(span);
    }

    fn can_use(&mut self, span: Span) -> bool {
        self.network().can_use(span)
    }

    fn import(&mut self, peer: Peer, key: &[u8]) -> Result<Remote> {
        self.network().import(peer, key)
    }

    fn forget(&mut self, remote: Remote) {
        self.network().forget(remote);
    }

    unsafe fn access(&mut self, remote: Remote, offset: u64, access: Access, local: Span) -> Post {
        // SAFETY: as in `send`.
        match unsafe { self.network().access(remote, offset, access, local) } {
            Post::Pending(ticket) => Post::Pending(tag(ticket, NETWORK)),
            finished => finished,
        }
    }

    unsafe fn receive_rendezvous(
        &mut self,
        peer: Peer,
        destination: Span,
    ) -> Option<(Ticket, u64)> {
        let rdma = self.route(peer).rdma()?;
        // SAFETY: as in `send`.
        let (ticket, name) = unsafe { rdma.receive_rendezvous(peer, destination) }?;
        Some((tag(ticket, self.side_of(peer)), name))
    }

    unsafe fn send_rendezvous(&mut self, peer: Peer, name: u64, source: Span) -> Option<Ticket> {
        // SAFETY: as in `send`.
        let ticket = unsafe { self.route(peer).rdma()?.send_rendezvous(peer, name, source) }?;
        Some(tag(ticket, self.side_of(peer)))
    }

    fn cancel_receive(&mut self, ticket: Ticket) -> bool {
        let (ticket, side) = untag(ticket);
        self.sides[side].rdma().is_some_and(|rdma| rdma.cancel_receive(ticket))
    }
}
