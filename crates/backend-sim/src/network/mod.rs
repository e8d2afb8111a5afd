//! The state behind a world's lock, and the events that change it as time passes.
//!
//! A link joins two ranks and has an endpoint at each (`link`). A frame lies in the receiving
//! endpoint's inbox from its post (`sending`) to its release, and is visible once it has arrived
//! (`receiving`). `transfers` is RDMA, `loss` ends links, and `faults` applies the faults.
//! `jobs` adds ranks for the jobs that come after the first.
//!
//! No waker is woken or dropped in here, because either can run code that takes the lock again.

mod faults;
mod jobs;
mod link;
mod loss;
mod receiving;
mod sending;
mod transfers;

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use allfold_transport_core::{Clock, Event, Header, Peer};
use rustc_hash::FxHashMap;

use self::faults::ScheduledFault;
pub use self::faults::TaskState;
use self::jobs::Identity;
pub use self::link::{Carrier, EndpointId, QueuedFrame, TransportId};
use self::link::{Endpoint, Links};
use self::transfers::Transfers;
use crate::buffer::Pool;
use crate::fabric::Wires;
use crate::region::Regions;
use crate::time::VirtualClock;
use crate::trace::Trace;
use crate::{Fabric, Noise, Rng, TraceEvent, TraceKind, Traffic};

/// What the event queue holds.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Action {
    /// Read the source of the frame with this number in this endpoint's inbox.
    ReadSource(EndpointId, u32),
    /// The next frame in this endpoint's inbox arrives.
    Arrival(EndpointId),
    /// A refusal by noise ends, made when the transport had polled this often.
    Room(TransportId, u64),
    /// This endpoint learns that the other was aborted.
    Aborted(EndpointId),
    /// This endpoint learns that the other's transport was dropped.
    Closed(EndpointId),
    /// This endpoint learns that nothing listens at the other.
    Refused(EndpointId),
    /// The transfer with this ticket takes effect, or is reported.
    Transfer(u64),
    Timer(TimerId),
    /// The fault with this number begins.
    Trigger(usize),
    Heal(usize),
}

/// Actions, ordered by time. Ties go to what was scheduled first.
#[derive(Default)]
struct EventQueue {
    due: BinaryHeap<Reverse<(u64, u64, Action)>>,
    scheduled: u64,
}

impl EventQueue {
    fn schedule(&mut self, time_ns: u64, action: Action) {
        self.scheduled += 1;
        self.due.push(Reverse((time_ns, self.scheduled, action)));
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TimerId(u64);

#[derive(Default, Clone, Copy, PartialEq, Eq)]
pub enum Status {
    #[default]
    Unstarted,
    Running,
    Ended,
}

#[derive(Default)]
pub struct Rank {
    identity: Identity,
    /// Of a first rank: the ranks that its processes have had since.
    later: Vec<Peer>,
    pub is_killed: bool,
    pub status: Status,
    /// A first rank counts that of its later ones too.
    pub traffic: Traffic,
    pub regions: Regions,
    /// The wakers of its tasks, for when a fault kills or resumes them.
    pub tasks: Vec<Waker>,
    /// Counts of frames sent, and the fault that begins at each.
    frame_triggers: Vec<(u64, usize)>,
    endpoints: Vec<EndpointId>,
    /// Indexed by [`Carrier`].
    transports: [TransportState; Carrier::ALL.len()],
}

/// What a transport keeps for its next poll, flush or wake-up.
#[derive(Default)]
struct TransportState {
    /// The endpoints that may have an unpeeked frame.
    readable: Vec<EndpointId>,
    /// The endpoints that hold a claim.
    claiming: Vec<EndpointId>,
    /// The sending endpoint of each frame that waits for a flush.
    unflushed: Vec<EndpointId>,
    events: Vec<Event>,
    polls: u64,
    /// A post that was refused since the last poll is worth retrying.
    has_room: bool,
    waker: Option<Waker>,
}

pub struct Network {
    pub ranks: Vec<Rank>,
    pub trace: Trace,
    /// To be woken once the lock is released.
    pub woken: Vec<Waker>,
    pub noise: Noise,
    pub rng: Rng,
    pub faults: Vec<ScheduledFault>,
    pub transfers: Transfers,
    pub pool: Pool,
    pub clock: Arc<VirtualClock>,
    /// The timers that have neither fired nor been cancelled.
    pub timers: FxHashMap<TimerId, Waker>,
    /// Once ranks have several transports: how many ranks there are, and how many share a node's.
    pub split: Option<(usize, usize)>,
    /// The actions that wait for a cut link to heal, in order.
    deferred: Vec<Action>,
    /// The processes that have restarted, and when, until they are taken.
    pub restarts: Vec<(usize, Duration)>,
    ranks_per_node: usize,
    wires: Wires,
    links: Links,
    event_queue: EventQueue,
}

impl Network {
    pub fn new(ranks: usize, fabric: Fabric, noise: Noise, seed: u64) -> Self {
        let peers = ranks + usize::from(fabric.switch.is_some());
        let identity = |rank| Identity { first: Peer(rank), job_start: 0, job_size: ranks as u32 };
        let rank = |rank| Rank { identity: identity(rank), ..Rank::default() };
        Self {
            ranks: (0..peers as u32).map(rank).collect(),
            trace: Trace::default(),
            woken: Vec::new(),
            rng: Rng::new(seed),
            faults: Vec::new(),
            transfers: Transfers::default(),
            split: None,
            deferred: Vec::new(),
            clock: Arc::default(),
            noise,
            restarts: Vec::new(),
            ranks_per_node: fabric.ranks_per_node,
            wires: Wires::new(fabric, ranks),
            links: Links::default(),
            pool: Pool::default(),
            event_queue: EventQueue::default(),
            timers: FxHashMap::default(),
        }
    }

    /// When the next event is due.
    pub fn next_due_ns(&mut self) -> Option<u64> {
        loop {
            let Reverse((time_ns, _, action)) = *self.event_queue.due.peek()?;
            match action {
                // A cancelled timer must neither move the clock nor hide a stall.
                Action::Timer(id) if !self.timers.contains_key(&id) => self.event_queue.due.pop(),
                _ => return Some(time_ns),
            };
        }
    }

    /// Runs every event that is due by `time_ns`, and moves the clock there.
    pub fn advance_to(&mut self, time_ns: u64) {
        while let Some(due_ns) = self.next_due_ns().filter(|&due_ns| due_ns <= time_ns) {
            self.clock.advance_to(due_ns);
            let Reverse((.., action)) = self.event_queue.due.pop().expect("an event was just seen");
            self.dispatch(action);
        }
        self.clock.advance_to(time_ns);
    }

    fn dispatch(&mut self, action: Action) {
        match action {
            Action::Arrival(id)
            | Action::Aborted(id)
            | Action::Closed(id)
            | Action::Refused(id)
                if self.is_cut(id) =>
            {
                self.deferred.push(action);
            }
            Action::ReadSource(id, number) => self.finish_pending(id, number),
            Action::Arrival(id) => self.arrive(id),
            Action::Room(transport, polls) => self.notify_room(transport, polls),
            Action::Aborted(id) => self.lose(id, "it aborted the link", false),
            Action::Closed(id) => {
                self.lose(id, "its transport closed", !self.links[id.far()].shuns)
            }
            Action::Refused(id) => self.interrupt(id, "its connection was refused", true),
            Action::Timer(id) => {
                self.woken.extend(self.timers.remove(&id));
                self.record(TraceKind::Timer, Peer(0), Peer(0), 0, Header::default());
            }
            Action::Transfer(number) => self.advance_transfer(number),
            Action::Trigger(fault) => self.begin(fault),
            Action::Heal(fault) => self.heal(fault),
        }
    }

    pub fn set_timer(&mut self, time_ns: u64, waker: Waker) -> TimerId {
        let id = TimerId(self.event_queue.scheduled);
        self.timers.insert(id, waker);
        self.event_queue.schedule(time_ns.max(self.clock.now_ns()), Action::Timer(id));
        id
    }

    /// The endpoint of the link from `transport` to `peer`, which no other transport may use.
    #[inline]
    pub fn own_endpoint(&mut self, transport: TransportId, peer: Peer) -> EndpointId {
        let TransportId(rank, carrier) = transport;
        let id = self.endpoint(rank, peer);
        let is_own = self.links[id].carrier == carrier;
        assert!(is_own, "rank {} used its {carrier:?} transport for rank {}", rank.0, peer.0);
        id
    }

    /// The endpoint that `rank` has of its link to `peer`. The link is made on first use.
    #[inline]
    fn endpoint(&mut self, rank: Peer, peer: Peer) -> EndpointId {
        self.links.find(rank, peer).unwrap_or_else(|| self.connect(rank, peer))
    }

    #[cold]
    fn connect(&mut self, rank: Peer, peer: Peer) -> EndpointId {
        check_link(rank, peer, self.ranks.len());
        let model = *self.wires.model(self.first(rank), self.first(peer));
        let endpoints = [(rank, peer), (peer, rank)].map(|(to, from)| {
            let capacity = self.noise.capacity(model.capacity, &mut self.rng);
            if capacity < model.capacity {
                self.record(TraceKind::Shrunk, from, to, capacity, Header::default());
            }
            let (peer, firsts) = ((from, self.in_job(from)), (self.first(to), self.first(from)));
            Endpoint::new(self.transport_to(to, from), peer, firsts, capacity, model.max_payload)
        });
        let near = self.links.insert(endpoints);
        self.ranks[rank.index()].endpoints.push(near);
        self.ranks[peer.index()].endpoints.push(near.far());
        for endpoint in [near, near.far()] {
            if self.has_ended(self.links[endpoint].rank) {
                self.refuse(endpoint);
            }
        }
        self.refuse_if_faulted(near);
        near
    }

    /// The transport by which `rank` reaches `peer`.
    fn transport_to(&self, rank: Peer, peer: Peer) -> TransportId {
        let (own, theirs) = (self.first(rank).index(), self.first(peer).index());
        let carrier = match self.split.filter(|&(ranks, _)| own < ranks) {
            Some((ranks, _)) if theirs == ranks => Carrier::Switch,
            Some((_, size)) if own / size == theirs / size => Carrier::Node,
            _ => Carrier::Main,
        };
        TransportId(rank, carrier)
    }

    #[inline]
    fn state(&mut self, TransportId(rank, carrier): TransportId) -> &mut TransportState {
        &mut self.ranks[rank.index()].transports[carrier as usize]
    }

    fn wake(&mut self, transport: TransportId) {
        let waker = self.state(transport).waker.take();
        self.woken.extend(waker);
    }

    fn report(&mut self, transport: TransportId, event: Event) {
        self.state(transport).events.push(event);
        self.wake(transport);
    }

    #[inline]
    fn record(&mut self, kind: TraceKind, from: Peer, to: Peer, len: usize, header: Header) {
        self.trace_between(kind, (self.first(to), self.first(from)), len, header);
    }

    #[inline]
    fn trace_between(
        &mut self,
        kind: TraceKind,
        (to, from): (Peer, Peer),
        len: usize,
        header: Header,
    ) {
        let (time, from, to) = (self.clock.now(), from.index(), to.index());
        self.trace.add(TraceEvent { time, kind, from, to, len, header });
    }

    /// Records something about the direction that leads to `endpoint`.
    fn record_at(&mut self, kind: TraceKind, endpoint: EndpointId, len: usize, header: Header) {
        self.trace_between(kind, self.links[endpoint].firsts, len, header);
    }
}

pub fn check_link(rank: Peer, peer: Peer, ranks: usize) {
    assert!(peer != rank, "rank {} has no link to itself", rank.0);
    assert!(peer.index() < ranks, "rank {} named rank {} in a world of {ranks}", rank.0, peer.0);
}
