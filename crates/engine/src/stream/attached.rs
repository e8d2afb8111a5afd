//! What ranks have agreed on about their GPUs, and what follows from it for a group.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use allfold_collectives::{GroupSpec, Offload, Topology};
use allfold_gpu_core::device::Rings;
use allfold_gpu_core::{Gpu, Identity};
use allfold_reduce::MAX_OPERANDS;
use allfold_transport_core::Peer;
use rustc_hash::FxHashMap;
use rustix_futex_sync::Mutex;

use super::registry::Entry;
use super::{Pool, Registrar};

/// About what it costs to pass a message from one kernel to the next, and to switch a GPU between
/// processes. They only steer the choice of algorithm.
const KERNEL_HOP: Duration = Duration::from_micros(6);
const TIME_SLICED_HOP: Duration = Duration::from_micros(200);
const PEER_BYTES_PER_SECOND: f64 = 200e9;

/// How data in GPU memory travels between two ranks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Route {
    /// The sender's kernel writes to the receiver's device memory.
    PeerMemory,
    /// The network writes from device memory to device memory.
    GpuDirect,
    /// The data passes through pinned host memory at both ends.
    Pinned,
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::PeerMemory => "peer memory",
            Self::GpuDirect => "GPUDirect",
            Self::Pinned => "pinned memory",
        })
    }
}

/// What is known of a rank's GPU.
#[derive(Debug, Clone, Copy)]
pub struct GpuInfo {
    /// The GPU's device, process and context.
    pub identity: Identity,
    /// The rank's bit in `mapped`, by its position on its node.
    pub bit: u64,
    /// The bits of the other ranks of its node whose memory it has mapped.
    pub mapped: u64,
}

impl GpuInfo {
    /// A node with more ranks uses no peer memory: each needs a bit here, and in `AccessFlags`.
    pub const MOST_ON_A_NODE: usize = 63;

    /// Whether some contexts take turns on one GPU, as those of different processes do.
    pub fn are_time_sliced(identities: impl IntoIterator<Item = Identity>) -> bool {
        let mut users = FxHashMap::default();
        identities.into_iter().any(|it| *users.entry(it.device).or_insert(it) != it)
    }
}

/// The options that hold for an attached GPU.
#[derive(Debug, Clone)]
pub struct GpuConfig {
    /// One rank's kernel works in the windows of all that share its GPU.
    pub shared_launch: bool,
    /// This rank may let the network reach its GPU memory.
    pub allows_gpu_direct: bool,
    /// Why slots between nodes do not use GPUDirect, if they do not.
    pub no_gpu_direct: Option<String>,
    /// How long a failed call may hold its stream for an error that nobody takes.
    pub error_grace: Duration,
    /// The most thread blocks that a kernel has for each rank that it works for.
    pub max_blocks: u32,
    /// The fewest multiprocessors that any rank's GPU has.
    pub multiprocessors: u32,
}

/// This rank's GPU, and those of a group. It serves that group's subgroups too.
pub struct AttachedGpus {
    /// The registered buffers. Before the pool, which may have the last reference to the GPU.
    pub(super) registry: Mutex<Vec<Arc<Entry>>>,
    pub(super) pool: Pool,
    by_peer: FxHashMap<Peer, GpuInfo>,
    pub(super) config: GpuConfig,
    /// Whether any rank's GPU is time-sliced, and whether this rank's is.
    pub(super) has_time_slices: bool,
    pub(crate) is_time_sliced: bool,
    /// Whether some links within nodes use peer memory, and whether some do not.
    pub(super) has_mapped_links: bool,
    pub(super) has_pinned_links: bool,
    /// How many ranks of this process use this rank's GPU.
    pub(super) threads: u32,
    /// The most workers of a device-driven call. Ranks that share a GPU divide it among them.
    pub(super) workers: u32,
}

impl AttachedGpus {
    /// `infos` has each rank of `group`.
    pub fn new(pool: Pool, group: &GroupSpec, infos: &[GpuInfo], config: GpuConfig) -> Self {
        let (own, placement) = (pool.gpu.identity(), &group.topology.placement);
        let identities = || infos.iter().map(|info| info.identity);
        let sharers = || identities().filter(|it| it.device == own.device);
        let lacks = |(rank, info): (usize, &GpuInfo)| {
            info.mapped.count_ones() as usize + 1 < placement.ranks_on(placement.locate(rank).0)
        };
        let mut users = FxHashMap::<_, u32>::default();
        identities().for_each(|it| *users.entry(it.device).or_default() += 1);
        let share = config.multiprocessors / users.into_values().fold(1, u32::max);
        Self {
            workers: config.max_blocks.min(share).clamp(1, Rings::MOST_WORKERS),
            registry: Mutex::default(),
            pool,
            by_peer: infos.iter().enumerate().map(|(rank, &it)| (group.peer(rank), it)).collect(),
            config,
            has_time_slices: GpuInfo::are_time_sliced(identities()),
            is_time_sliced: GpuInfo::are_time_sliced(sharers()),
            has_mapped_links: infos.iter().any(|it| it.mapped != 0),
            has_pinned_links: infos.iter().enumerate().any(lacks),
            threads: sharers().filter(|it| it.process == own.process).count() as u32,
        }
    }

    /// Whether ranks of one node of `group` can tell each other when their kernels come and go.
    pub fn suits_peer_memory(group: &GroupSpec) -> bool {
        let Topology { placement, within_node, .. } = &group.topology;
        within_node.maps_regions
            && (2..=GpuInfo::MOST_ON_A_NODE).contains(&placement.most_on_a_node())
    }

    /// The options that the ranks have agreed on.
    pub fn config(&self) -> &GpuConfig {
        &self.config
    }

    /// This rank's GPU.
    pub fn gpu(&self) -> &Arc<dyn Gpu> {
        &self.pool.gpu
    }

    /// Identifies the GPU of a rank of `group`.
    pub fn identity(&self, group: &GroupSpec, rank: usize) -> Identity {
        self.by_peer[&group.peer(rank)].identity
    }

    /// How data travels between two ranks of `group`. The one after the last is its aggregator.
    pub fn route(&self, group: &GroupSpec, ranks: [usize; 2]) -> Route {
        if ranks.contains(&group.topology.ranks) {
            return Route::Pinned;
        }
        let [one, other] = ranks.map(|rank| &self.by_peer[&group.peer(rank)]);
        let [here, there] = ranks.map(|rank| group.topology.placement.locate(rank).0);
        let are_mapped = one.mapped & other.bit != 0 && other.mapped & one.bit != 0;
        match here == there {
            true if are_mapped || ranks[0] == ranks[1] => Route::PeerMemory,
            false if self.config.no_gpu_direct.is_none() => Route::GpuDirect,
            _ => Route::Pinned,
        }
    }

    /// Whether the kernels of every rank of `group` can use the memory of every other.
    pub fn maps_all(&self, group: &GroupSpec) -> bool {
        let ranks = 0..group.topology.ranks;
        let maps_all =
            |one| ranks.clone().all(|it| self.route(group, [one, it]) == Route::PeerMemory);
        group.topology.nodes == 1 && ranks.clone().all(maps_all)
    }

    /// Whether kernels can do the calls of `group` and its messages alone, but for a custom operator.
    ///
    /// They spin while they wait for each other, which would waste whole time slices.
    pub fn can_drive(&self, group: &GroupSpec) -> bool {
        group.topology.ranks <= Rings::MOST_RANKS
            && group.offload != Offload::Required
            && !self.has_time_slices
            && self.maps_all(group)
    }

    /// `group`, with its links as calls on GPU memory find them.
    pub(super) fn on_gpus(&self, group: &GroupSpec) -> GroupSpec {
        let (mut spec, ranks) = (group.clone(), group.topology.ranks);
        let Topology { within_node, between_nodes, kernel_owners, is_on_gpus, .. } =
            &mut spec.topology;
        *is_on_gpus = true;
        let hop = if self.has_time_slices { TIME_SLICED_HOP } else { KERNEL_HOP };
        within_node.latency += hop;
        between_nodes.latency += hop;
        if !self.has_pinned_links {
            within_node.bytes_per_second = PEER_BYTES_PER_SECOND;
        }
        within_node.maps_regions = (2..=MAX_OPERANDS).contains(&ranks) && self.maps_all(group);
        // By numbers in the job, so that all groups choose the same process on a GPU.
        let kernel_owner = |rank: usize| {
            let device = |rank| self.identity(group, rank).device;
            let sharers =
                (0..ranks).filter(|&it| self.config.shared_launch && device(it) == device(rank));
            sharers.min_by_key(|&other| group.peer(other)).unwrap_or(rank)
        };
        *kernel_owners = within_node.maps_regions.then(|| (0..ranks).map(kernel_owner).collect());
        spec
    }

    /// Frees the memory that is kept for later calls, and unmaps the peers'.
    pub fn trim(&self, network: &dyn Registrar) {
        // The first lets go of the calls that have ended, and the second of what the pool has dropped.
        network.unregister_unused();
        self.pool.trim();
        network.unregister_unused();
        self.gpu().trim();
    }
}
