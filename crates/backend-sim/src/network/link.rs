//! The links that have been used, and the frames on them.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};

use allfold_transport_core::{Header, Peer, Ticket};
use rustc_hash::FxHashMap;

use crate::buffer::Buffer;

/// The two endpoints of a link differ in the lowest bit.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct EndpointId(u32);

impl EndpointId {
    pub fn far(self) -> Self {
        Self(self.0 ^ 1)
    }

    /// Names the frame with this number in this endpoint's inbox.
    pub fn ticket(self, number: u32) -> Ticket {
        Ticket(u64::from(self.0) << 32 | u64::from(number))
    }

    pub fn of_ticket(ticket: Ticket) -> (Self, u32) {
        (Self((ticket.0 >> 32) as u32), ticket.0 as u32)
    }
}

/// Which of a rank's transports carries a link.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Carrier {
    /// The network, and all links that no other transport carries.
    Main,
    Node,
    Switch,
}

impl Carrier {
    pub const ALL: [Self; 3] = [Self::Main, Self::Node, Self::Switch];
}

/// One transport of one rank.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct TransportId(pub Peer, pub Carrier);

/// The memory of a pending send.
pub struct Source(pub *const u8);

// SAFETY: the sender lends the bytes to the transport, on whichever thread, until they are freed.
unsafe impl Send for Source {}

pub struct QueuedFrame {
    pub header: Header,
    pub payload: Buffer,
    /// Where the payload has yet to be read from.
    pub source: Option<Source>,
}

pub enum Slot {
    Fresh(Buffer),
    /// The payload of the peeked frame.
    InPlace,
}

/// One rank's end of a link.
pub struct Endpoint {
    pub rank: Peer,
    pub carrier: Carrier,
    pub peer: Peer,
    /// What its rank calls the peer.
    pub peer_in_job: Peer,
    /// The first ranks of its own process and of the peer's.
    pub firsts: (Peer, Peer),
    pub max_payload: usize,
    pub is_lost: bool,
    /// The faults that interrupt the link now, by their numbers.
    pub outages: Vec<usize>,
    /// The far end gets no proof of this one's end.
    pub shuns: bool,

    pub inbox: VecDeque<QueuedFrame>,
    pub capacity: usize,
    /// The number of the inbox's first frame.
    pub released: u32,
    /// How many frames at the inbox's front have arrived.
    pub arrived: usize,
    /// How many frames at the inbox's back wait for a flush.
    pub held: usize,
    /// No frame may arrive before this, or it would overtake another.
    pub last_arrival_ns: u64,
    /// The number of the first frame that was lost with its sender.
    pub first_dropped: Option<u32>,
    pub is_peeked: bool,
    /// Whether its transport's `readable` list has this endpoint.
    pub is_listed: bool,

    pub claim: Option<Slot>,
    /// How often its transport had polled when it last found the far inbox full.
    pub full_at_poll: Option<u64>,
}

impl Endpoint {
    pub fn new(
        transport: TransportId,
        (peer, peer_in_job): (Peer, Peer),
        firsts: (Peer, Peer),
        capacity: usize,
        max_payload: usize,
    ) -> Self {
        let TransportId(rank, carrier) = transport;
        Self {
            rank,
            carrier,
            peer,
            peer_in_job,
            firsts,
            max_payload,
            is_lost: false,
            outages: Vec::new(),
            shuns: false,
            inbox: VecDeque::new(),
            capacity,
            released: 0,
            arrived: 0,
            held: 0,
            last_arrival_ns: 0,
            first_dropped: None,
            is_peeked: false,
            is_listed: false,
            claim: None,
            full_at_poll: None,
        }
    }

    pub fn transport(&self) -> TransportId {
        TransportId(self.rank, self.carrier)
    }

    pub fn is_readable(&self) -> bool {
        self.arrived > 0 && !self.is_peeked
    }

    pub fn peeked(&mut self) -> Option<&mut Buffer> {
        self.inbox.front_mut().filter(|_| self.is_peeked).map(|queued| &mut queued.payload)
    }

    /// The number of the frame at `position` in the inbox.
    pub fn number(&self, position: usize) -> u32 {
        self.released.checked_add(position as u32).expect("a link has carried 2^32 frames")
    }

    pub fn frame(&mut self, number: u32) -> Option<&mut QueuedFrame> {
        self.inbox.get_mut(number.checked_sub(self.released)? as usize)
    }
}

#[derive(Default)]
pub struct Links {
    endpoints: Vec<Endpoint>,
    /// Never iterated over, so its hash order cannot affect a run.
    by_ranks: FxHashMap<(Peer, Peer), EndpointId>,
}

impl Links {
    #[inline]
    pub fn find(&self, rank: Peer, peer: Peer) -> Option<EndpointId> {
        self.by_ranks.get(&(rank, peer)).copied()
    }

    /// Adds a link, and returns the first of its endpoints.
    pub fn insert(&mut self, endpoints: [Endpoint; 2]) -> EndpointId {
        let first = EndpointId(self.endpoints.len().try_into().expect("a world has 2^31 links"));
        for (endpoint, id) in endpoints.into_iter().zip([first, first.far()]) {
            self.by_ranks.insert((endpoint.rank, endpoint.peer), id);
            self.endpoints.push(endpoint);
        }
        first
    }
}

impl Index<EndpointId> for Links {
    type Output = Endpoint;

    fn index(&self, id: EndpointId) -> &Endpoint {
        &self.endpoints[id.0 as usize]
    }
}

impl IndexMut<EndpointId> for Links {
    fn index_mut(&mut self, id: EndpointId) -> &mut Endpoint {
        &mut self.endpoints[id.0 as usize]
    }
}
