//! What ranks have agreed on about their GPUs, and what follows from it for a group.

use std::sync::Arc;

use allfold_gpu_core::{Gpu, Identity, Memory, Scope};
use allfold_reduce::MAX_OPERANDS;
use allfold_transport_core::{Peer, Result};
use rustc_hash::FxHashMap;

use crate::algorithms::Algorithm;
use crate::group_id::GroupId;
use crate::spec::GroupSpec;

/// What is known of a rank's GPU.
#[derive(Debug, Clone, Copy)]
pub struct Member {
    /// Which it is.
    pub identity: Identity,
    /// Its kernels may use the memory of every other rank of its host.
    pub maps_peers: bool,
}

/// This rank's GPU, and those of a group. It serves that group's subgroups too.
pub struct Station {
    gpu: Arc<dyn Gpu>,
    members: FxHashMap<Peer, Member>,
    one_launches: bool,
    /// This rank may let the network reach its GPU memory.
    pub allows_gpu_direct: bool,
}

impl Station {
    /// `members` has each rank of `group`. With `one_launches`, one rank's kernel does the work of
    /// all that share its GPU.
    pub fn new(
        gpu: Arc<dyn Gpu>,
        group: &GroupSpec,
        members: impl IntoIterator<Item = Member>,
        one_launches: bool,
    ) -> Self {
        let members = members.into_iter().enumerate().map(|(rank, it)| (group.peer(rank), it));
        Self { gpu, members: members.collect(), one_launches, allows_gpu_direct: false }
    }

    /// This rank's GPU.
    pub fn gpu(&self) -> &Arc<dyn Gpu> {
        &self.gpu
    }

    /// Whether another process takes turns on this rank's GPU.
    pub(crate) fn is_time_sliced(&self) -> bool {
        let own = self.gpu.identity();
        let mut identities = self.members.values().map(|member| member.identity);
        identities.any(|it| it.device == own.device && it.process != own.process)
    }

    /// The GPU of a rank of `group`.
    pub fn member(&self, group: &GroupSpec, rank: usize) -> Member {
        self.members[&group.peer(rank)]
    }
}

/// Who does what in a group whose kernels can use each other's memory.
pub(super) struct Sharing {
    pub gpu: Arc<dyn Gpu>,
    pub identities: Vec<Identity>,
    /// The ranks whose work this rank's kernel does.
    pub duties: Vec<usize>,
    /// What this rank's buffers need for the others' kernels to reach them.
    pub scope: Scope,
}

/// What a group needs for calls on GPU memory.
pub struct GpuGroup {
    pub(crate) id: GroupId,
    pub(super) spec: GroupSpec,
    pub(super) gpu: Arc<dyn Gpu>,
    pub(super) sharing: Option<Arc<Sharing>>,
    /// Another process takes turns on this GPU, so a spinning kernel would hold it up.
    pub(super) is_time_sliced: bool,
    /// Pinned memory and its length. Its calls run one at a time, so they can all use it.
    staging: Option<(Arc<dyn Memory>, usize)>,
}

impl GpuGroup {
    /// For the group `id`, all of whose ranks the station knows.
    pub fn new(station: &Station, id: GroupId, spec: GroupSpec) -> Self {
        Self {
            id,
            gpu: station.gpu.clone(),
            sharing: sharing(station, &spec).map(Arc::new),
            is_time_sliced: station.is_time_sliced(),
            spec,
            staging: None,
        }
    }

    /// Which group it is.
    pub fn id(&self) -> GroupId {
        self.id
    }

    pub(super) fn staging(&mut self, bytes: usize) -> Result<Arc<dyn Memory>> {
        if let Some((memory, _)) = self.staging.as_ref().filter(|(_, len)| *len >= bytes) {
            return Ok(memory.clone());
        }
        let len = bytes.next_power_of_two();
        Ok(self.staging.insert((self.gpu.pin(len)?.into(), len)).0.clone())
    }

    /// Lets go of what it keeps for later calls.
    pub fn trim(&mut self) {
        self.staging = None;
    }
}

fn sharing(station: &Station, spec: &GroupSpec) -> Option<Sharing> {
    let ranks = spec.topology.ranks;
    let member = |rank| station.member(spec, rank);
    let is_near = spec.topology.has_windows()
        && ranks <= MAX_OPERANDS
        && (0..ranks).all(|rank| member(rank).maps_peers)
        && spec.algorithm.is_none_or(|forced| forced == Algorithm::SharedWindow);
    if ranks > 1 && !is_near {
        return None;
    }
    let identities: Vec<_> = (0..ranks).map(|rank| member(rank).identity).collect();
    // By numbers in the job, so that all groups choose the same process on a GPU.
    let launcher = |rank: usize| {
        let mates = (0..ranks).filter(|&other| identities[other].device == identities[rank].device);
        mates.min_by_key(|&other| spec.peer(other)).filter(|_| station.one_launches).unwrap_or(rank)
    };
    let own = identities[spec.rank];
    let scope_for = |launcher: usize| match identities[launcher] {
        _ if launcher == spec.rank => Scope::Rank,
        theirs if theirs == own => Scope::Context,
        _ => Scope::Host,
    };
    Some(Sharing {
        gpu: station.gpu.clone(),
        duties: (0..ranks).filter(|&rank| launcher(rank) == spec.rank).collect(),
        scope: (0..ranks).map(launcher).map(scope_for).max()?,
        identities,
    })
}
