//! The description of a cluster, and the time that a frame takes to cross it.

use std::time::Duration;

use allfold_transport_core::{Error, ErrorKind, LinkFacts, Peer, Reach, Result};

use crate::time::nanos;

/// The costs and limits of one kind of link.
///
/// A frame of `n` bytes arrives `latency + n / bytes_per_second` after it starts. Its sender's
/// next frame, to any peer, starts no sooner than `max(overhead, n / bytes_per_second)` after it.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct LinkModel {
    /// The one-way time of an empty frame.
    pub latency: Duration,
    /// The rate of the sender's port.
    pub bytes_per_second: f64,
    /// The least time for which a frame occupies the sender's port.
    pub overhead: Duration,
    /// The longest payload of one frame: a multiple of 64 bytes, and at least 256.
    pub max_payload: usize,
    /// How many full frames in flight keep the link busy, as reported to callers.
    pub frames_in_flight: usize,
    /// How many frames one direction holds, from their post to their release.
    pub capacity: usize,
    /// Whether puts, gets, atomics and long messages go without frames, and so in any order.
    pub has_rdma: bool,
}

impl LinkModel {
    /// Shared memory between two cores.
    pub const SHARED_MEMORY: Self = Self {
        latency: Duration::from_nanos(200),
        bytes_per_second: 10e9,
        overhead: Duration::from_nanos(50),
        max_payload: 64 << 10,
        frames_in_flight: 4,
        capacity: 64,
        has_rdma: false,
    };

    /// A 100 Gbit/s network with RDMA.
    pub const NETWORK: Self = Self {
        latency: Duration::from_micros(2),
        bytes_per_second: 12.5e9,
        overhead: Duration::from_nanos(250),
        has_rdma: true,
        ..Self::SHARED_MEMORY
    };

    fn is_usable(&self) -> bool {
        let frames = self.frames_in_flight > 0 && self.capacity > 0;
        let payload = self.max_payload >= 256 && self.max_payload.is_multiple_of(64);
        frames && payload && self.bytes_per_second > 0.0
    }
}

/// A cluster of equal nodes, which the ranks fill in order.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Fabric {
    /// How many ranks share a node, and can map each other's regions.
    pub ranks_per_node: usize,
    /// The links between ranks of one node.
    pub within_node: LinkModel,
    /// All other links.
    pub between_nodes: LinkModel,
    /// Whether transfers without frames can reach the memory of GPUs.
    pub has_gpu_direct: bool,
}

impl Default for Fabric {
    fn default() -> Self {
        Self {
            ranks_per_node: 1,
            within_node: LinkModel::SHARED_MEMORY,
            between_nodes: LinkModel::NETWORK,
            has_gpu_direct: false,
        }
    }
}

impl Fabric {
    /// The node that holds `rank`.
    pub fn node_of(&self, rank: usize) -> usize {
        rank / self.ranks_per_node
    }

    /// Checks that this describes a cluster that can exist.
    pub fn validate(&self) -> Result<()> {
        let refuse = |cause: String| Err(Error::new(ErrorKind::InvalidArgument, cause));
        if self.ranks_per_node == 0 {
            return refuse("ranks_per_node must be positive".into());
        }
        match [&self.within_node, &self.between_nodes].into_iter().find(|link| !link.is_usable()) {
            Some(link) => refuse(format!(
                "{link:?}: rates and counts must be positive, and max_payload a multiple of 64 from 256"
            )),
            None => Ok(()),
        }
    }

    pub(crate) fn share_node(&self, a: Peer, b: Peer) -> bool {
        self.node_of(a.index()) == self.node_of(b.index())
    }

    pub(crate) fn model(&self, a: Peer, b: Peer) -> &LinkModel {
        if self.share_node(a, b) { &self.within_node } else { &self.between_nodes }
    }

    pub(crate) fn facts(&self, a: Peer, b: Peer) -> LinkFacts {
        self.link_facts(self.share_node(a, b))
    }

    /// What a transport reports of a link within a node, or of one between nodes.
    pub fn link_facts(&self, within_node: bool) -> LinkFacts {
        let model = if within_node { &self.within_node } else { &self.between_nodes };
        let mut facts = LinkFacts::new("sim", model.max_payload);
        facts.frames_in_flight = model.frames_in_flight;
        facts.latency = model.latency;
        facts.overhead = model.overhead;
        facts.bytes_per_second = model.bytes_per_second;
        facts.maps_regions = within_node;
        facts.reach = if model.has_rdma { Reach::Offloaded } else { Reach::None };
        facts.has_atomics = model.has_rdma;
        facts
    }
}

/// A fabric in use: all that frames contend for is reserved here.
pub(crate) struct Wires {
    pub fabric: Fabric,
    port_free_ns: Vec<u64>,
}

impl Wires {
    pub fn new(fabric: Fabric, ranks: usize) -> Self {
        Self { fabric, port_free_ns: vec![0; ranks] }
    }

    pub fn latency_ns(&self, from: Peer, to: Peer) -> u64 {
        nanos(self.fabric.model(from, to).latency)
    }

    /// Books the way for a frame posted at `now_ns`, and returns when it arrives.
    pub fn carry(&mut self, from: Peer, to: Peer, len: usize, now_ns: u64) -> u64 {
        let model = self.fabric.model(from, to);
        let wire_ns = (len as f64 * 1e9 / model.bytes_per_second + 0.5) as u64;
        let port_free_ns = &mut self.port_free_ns[from.index()];
        let start_ns = now_ns.max(*port_free_ns);
        *port_free_ns = start_ns + wire_ns.max(nanos(model.overhead));
        start_ns + wire_ns + nanos(model.latency)
    }
}
