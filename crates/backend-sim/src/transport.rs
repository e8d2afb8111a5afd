//! The `Transport` and `Rdma` traits over the simulated network.

use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::task::Waker;

use allfold_transport_core::{
    Access, Arm, Claim, DmaBufExport, Error, ErrorKind, Event, Frame, Header, LinkFacts, Peer,
    Post, Rdma, Region, Remote, RemoteSpan, Result, Span, Ticket, Transport,
};

use crate::network::{Carrier, EndpointId, Network, QueuedFrame, Status, TransportId, check_link};
use crate::region::{Mapping, Regions};
use crate::{Job, World};

/// Each rank lists its node's other ranks, so larger nodes would take too much memory to split.
const MAX_SPLIT_NODE: usize = 1024;

/// One rank's links in a [`World`]. A call that breaks the contract of [`Transport`] panics.
///
/// Dropping it ends its links: each peer gets the frames that are on the wire, then
/// [`Event::Lost`]. Unless [`Transport::is_drained`] was true, the last frames may be missing.
pub struct SimTransport {
    world: World,
    job: Job,
    /// Its number in the network, and its process's first rank.
    rank: Peer,
    first: Peer,
    carrier: Carrier,
    has_regions: bool,
    /// Since the last flush. Most flushes have nothing to do, and the world's lock is not free.
    has_posted: bool,
    /// The network's name for each ticket. Like a real back end, each transport counts its own.
    tickets: Vec<Ticket>,
    /// Keeps what `view` returned valid until the next poll.
    views: Vec<Arc<Mapping>>,
}

/// A rank's links, divided among back ends as in a real job. Dropping one ends them all.
pub struct Transports {
    /// The network, with RDMA. In a job on one node, that node's shared memory instead.
    pub main: SimTransport,
    /// Shared memory beside the network, and the peers that it reaches.
    pub node: Option<(SimTransport, Box<[Peer]>)>,
    /// The link to the fabric's switch.
    pub switch: Option<SimTransport>,
}

impl World {
    /// Like [`transport`](Self::transport), in parts. If any rank of a world takes its links this
    /// way, all must, and no link may have been used before the first does.
    pub fn transports(&self, job: &Job, rank: usize) -> Transports {
        let (ranks, fabric, mut main) = (self.ranks(), self.fabric(), self.transport_in(job, rank));
        // RDMA within a node means that one back end carries everything.
        let is_split =
            fabric.ranks_per_node < ranks.min(MAX_SPLIT_NODE + 1) && !fabric.within_node.has_rdma;
        let size = if is_split { fabric.ranks_per_node } else { 1 };
        self.with(|network| network.split = Some((ranks, size)));
        main.has_regions &= !is_split;
        let node = job.ranks_from(job.first_rank(rank) / size * size, size, self);
        let peers: Box<[_]> = node.filter(|&it| it != rank).map(|it| Peer(it as u32)).collect();
        let node = (!peers.is_empty()).then(|| (self.open(job, rank, Carrier::Node), peers));
        let switch = fabric.switch.is_some().then(|| self.open(job, rank, Carrier::Switch));
        Transports { main, node, switch }
    }

    /// The transport of `rank` in the first job. Frames that were sent to it earlier are waiting. If
    /// the fabric has a switch, the number after the last rank names that.
    ///
    /// # Panics
    ///
    /// If there is no such rank, or its transport was taken before.
    pub fn transport(&self, rank: usize) -> SimTransport {
        assert!(rank < self.peers(), "there is no rank {rank} in a world of {}", self.ranks());
        self.transport_in(&Job::default(), rank)
    }

    /// As [`transport`](Self::transport), in any job.
    pub fn transport_in(&self, job: &Job, rank: usize) -> SimTransport {
        self.with(|network| {
            let state = &mut network.ranks[job.on_network(Peer(rank as u32)).index()];
            if !state.is_killed {
                let is_new = state.status == Status::Unstarted;
                assert!(is_new, "the transport of rank {rank} was taken before");
                state.status = Status::Running;
            }
        });
        self.open(job, rank, Carrier::Main)
    }

    fn open(&self, job: &Job, rank: usize, carrier: Carrier) -> SimTransport {
        SimTransport {
            world: self.clone(),
            job: job.clone(),
            rank: job.on_network(Peer(rank as u32)),
            first: Peer(job.first_rank(rank) as u32),
            carrier,
            has_regions: carrier != Carrier::Switch && self.fabric().ranks_per_node > 1,
            has_posted: false,
            tickets: Vec::new(),
            views: Vec::new(),
        }
    }
}

impl SimTransport {
    fn id(&self) -> TransportId {
        TransportId(self.rank, self.carrier)
    }

    /// This transport's name for a new ticket of the network's.
    fn issue(&mut self, ticket: Ticket) -> Ticket {
        self.tickets.push(ticket);
        Ticket(self.tickets.len() as u64 - 1)
    }

    /// The reverse of [`issue`](Self::issue).
    fn resolve(&self, ticket: Ticket) -> Ticket {
        let issued = self.tickets.get(ticket.0 as usize);
        *issued.unwrap_or_else(|| panic!("rank {} was never given {ticket:?}", self.rank.0))
    }

    /// `None` unless this is the transport with the rank's shared memory.
    fn with_regions<T>(&self, action: impl FnOnce(&Regions) -> T) -> Option<T> {
        self.has_regions.then(|| self.world.with(|it| action(&it.ranks[self.rank.index()].regions)))
    }

    #[inline]
    fn on_link<T>(&self, peer: Peer, action: impl FnOnce(&mut Network, EndpointId) -> T) -> T {
        self.world.with(|network| {
            let endpoint = network.own_endpoint(self.id(), self.job.on_network(peer));
            action(network, endpoint)
        })
    }
}

// SAFETY: slots and payloads are buffers of the world, which `self` keeps alive. They stay in place,
// and are recycled only when their claim or frame ends. `views` holds mappings until the next poll.
unsafe impl Transport for SimTransport {
    fn link(&self, peer: Peer) -> LinkFacts {
        let peer = Peer(self.job.first_rank(peer.index()) as u32);
        check_link(self.first, peer, self.world.peers());
        self.world.fabric().facts(self.first, peer, self.world.ranks())
    }

    unsafe fn send(&mut self, peer: Peer, header: &Header, payload: Span) -> Post {
        self.has_posted = true;
        // SAFETY: the caller lends `payload` on the same terms.
        match self.on_link(peer, |network, id| unsafe { network.send(id, *header, payload) }) {
            Post::Pending(ticket) => Post::Pending(self.issue(ticket)),
            finished => finished,
        }
    }

    fn claim(&mut self, peer: Peer, len: usize, claim: Claim) -> Option<NonNull<u8>> {
        self.on_link(peer, |network, endpoint| network.claim(endpoint, len, claim))
    }

    fn commit(&mut self, peer: Peer, header: &Header) {
        self.has_posted = true;
        self.on_link(peer, |network, endpoint| network.commit(endpoint, *header));
    }

    fn peek(&mut self, peer: Peer, _expected_len: usize) -> Option<Frame> {
        self.on_link(peer, Network::peek)
    }

    fn release(&mut self, peer: Peer) {
        self.on_link(peer, Network::release);
    }

    fn flush(&mut self) -> bool {
        if std::mem::take(&mut self.has_posted) {
            self.world.with(|network| network.flush(self.id()));
        }
        true
    }

    fn poll(&mut self, events: &mut Vec<Event>) {
        self.views.clear();
        let first_new = events.len();
        drop(self.world.with(|network| network.poll(self.id(), events)));
        for event in &mut events[first_new..] {
            if let Event::SourceFree(ticket) = event {
                let issued = self.tickets.iter().rposition(|issued| issued == ticket);
                *ticket = Ticket(issued.expect("only an issued ticket is freed") as u64);
            }
        }
    }

    fn arm(&mut self, waker: &Waker) -> Arm {
        let waker = waker.clone();
        self.world.with(|network| network.arm(self.id(), waker)).0
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn abort(&mut self, peer: Peer, cause: &str) {
        self.on_link(peer, |network, endpoint| network.abort(endpoint, cause));
    }

    fn shun(&mut self, peer: Peer) {
        self.on_link(peer, Network::shun);
    }

    fn quiesce(&mut self, ticket: Ticket) {
        self.world.with(|network| network.quiesce(self.resolve(ticket)));
    }

    fn is_drained(&mut self) -> bool {
        let is_unread = |(frame, is_open): (&QueuedFrame, bool)| is_open && frame.source.is_some();
        self.flush() && !self.world.with(|network| network.unreleased(self.id()).any(is_unread))
    }

    fn allocate(&mut self, len: usize) -> Option<Result<Box<dyn Region>>> {
        let allocate = |network: &mut Network| {
            if network.refuses_memory(self.rank) {
                let message = format!("a simulated fault refuses a region of {len} bytes");
                return Err(Error::new(ErrorKind::OutOfMemory, message));
            }
            network.ranks[self.rank.index()].regions.allocate(self.rank, len)
        };
        self.has_regions.then(|| self.world.with(allocate))
    }

    fn export(&mut self, span: Span) -> Option<RemoteSpan> {
        self.with_regions(|regions| regions.export(span))?
    }

    fn view(&mut self, peer: Peer, span: &RemoteSpan) -> Result<NonNull<u8>> {
        let fail = |kind, problem| Error::new(kind, format!("rank {} {problem}", peer.0));
        if !(self.has_regions && self.link(peer).maps_regions) {
            return Err(fail(ErrorKind::Unavailable, "is on another node, and cannot be mapped"));
        }
        let (start, mapping) = self.world.with(|network| {
            let owner = &network.ranks[self.job.on_network(peer).index()];
            owner.regions.view(span).ok_or_else(|| match owner.status {
                Status::Ended => fail(ErrorKind::PeerLost, "has ended, and its region with it"),
                _ => fail(ErrorKind::Protocol, "has no region that holds the span it named"),
            })
        })?;
        if !self.views.iter().any(|held| Arc::ptr_eq(held, &mapping)) {
            self.views.push(mapping);
        }
        Ok(start)
    }

    fn revoke(&mut self, span: &RemoteSpan) {
        self.with_regions(|regions| regions.revoke(span));
    }

    fn rdma(&mut self) -> Option<&mut dyn Rdma> {
        let fabric = self.world.fabric();
        let has_rdma = fabric.between_nodes.has_rdma || fabric.within_node.has_rdma;
        (has_rdma && self.carrier == Carrier::Main).then_some(self)
    }

    fn dummy_payload(&self) -> Option<NonNull<u8>> {
        self.world.with(|network| network.pool.blank())
    }

    fn reserved_bytes(&self) -> usize {
        self.world.with(|network| network.unreleased(self.id()).map(|it| it.0.payload.len()).sum())
    }
}

// SAFETY: the network moves a transfer's bytes only while it lists the ticket.
unsafe impl Rdma for SimTransport {
    unsafe fn register(&mut self, span: Span, gpu: Option<&DmaBufExport>) -> Result<Vec<u8>> {
        let (rank, has_gpu_direct) = (self.rank, self.world.fabric().has_gpu_direct);
        self.world.with(|network| match gpu {
            None if network.refuses_memory(rank) => {
                let message = format!("a simulated fault refuses to register {} bytes", span.len);
                Err(Error::new(ErrorKind::OutOfMemory, message))
            }
            None => Ok(network.transfers.register(rank, span)),
            Some(export) if has_gpu_direct && !network.refuses_memory(rank) => {
                Ok(network.transfers.register_device(rank, span, export.offset))
            }
            Some(_) => Err(Error::new(ErrorKind::Unavailable, "the simulated NIC refuses it")),
        })
    }

    fn unregister(&mut self, span: Span) {
        self.world.with(|network| network.transfers.unregister(self.rank, span));
    }

    fn can_use(&mut self, span: Span) -> bool {
        self.world.with(|network| network.transfers.can_use(self.rank, span))
    }

    fn import(&mut self, peer: Peer, key: &[u8]) -> Result<Remote> {
        self.world.with(|network| network.transfers.import(self.job.on_network(peer), key))
    }

    fn forget(&mut self, _: Remote) {}

    unsafe fn access(&mut self, remote: Remote, offset: u64, access: Access, local: Span) -> Post {
        let ticket =
            self.world.with(|network| network.access(self.rank, remote, offset, access, local));
        ticket.map_or(Post::TryAgain, |ticket| Post::Pending(self.issue(ticket)))
    }

    unsafe fn receive_rendezvous(
        &mut self,
        peer: Peer,
        destination: Span,
    ) -> Option<(Ticket, u64)> {
        let peer = self.job.on_network(peer);
        let ticket = self.world.with(|network| network.post_receive(self.rank, peer, destination));
        ticket.map(|ticket| (self.issue(ticket), ticket.0))
    }

    unsafe fn send_rendezvous(&mut self, peer: Peer, tag: u64, source: Span) -> Option<Ticket> {
        let peer = self.job.on_network(peer);
        let ticket = self.world.with(|network| network.post_send(self.rank, peer, tag, source));
        ticket.map(|ticket| self.issue(ticket))
    }

    fn cancel_receive(&mut self, ticket: Ticket) -> bool {
        self.world.with(|network| network.transfers.cancel_receive(self.resolve(ticket)))
    }
}

impl Drop for SimTransport {
    fn drop(&mut self) {
        drop(self.world.with(|network| network.close_rank(self.rank)));
    }
}
