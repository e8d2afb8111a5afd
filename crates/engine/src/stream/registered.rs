//! Registers a buffer of each rank of a group, by mapping those of this host's other processes.

use std::sync::Arc;

use allfold_collectives::{GroupSpec, mix};
use allfold_gpu_core::{Address, Export, Scope};
use allfold_transport_core::{Error, ErrorKind, Result};

use super::registry::Entry;
use super::{AttachedGpus, GpuInfo, Route};

/// An address for each rank of a node that uses peer memory.
type Mappings = [Address; GpuInfo::MOST_ON_A_NODE + 1];

/// Keeps a buffer of each rank of a group registered. A drop unmaps the peers'.
pub struct Registered {
    gpus: Arc<AttachedGpus>,
    entry: Option<Arc<Entry>>,
}

impl Registered {
    /// Describes this rank's buffer for the others, unless some that share its host cannot map it.
    pub fn export(
        gpus: &AttachedGpus,
        group: &GroupSpec,
        start: Address,
        bytes: usize,
    ) -> Result<Export> {
        let (gpu, mut near) = (gpus.gpu(), near_ranks(gpus, group));
        if gpu.describe(start, bytes)?.scope != Scope::Host
            && near.any(|rank| gpus.identity(group, rank).process != gpu.identity().process)
        {
            let message = "other processes cannot map this buffer; allocate it with cuMemAlloc or \
                           cudaMalloc, or by PyTorch without expandable segments";
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        gpu.export(start, bytes)
    }

    /// `exports` describes each rank's buffer, and this one's has `bytes`. It is the group's `nth`.
    pub fn new(
        gpus: &Arc<AttachedGpus>,
        (group, nth): (&GroupSpec, u64),
        exports: &[Export],
        bytes: usize,
    ) -> Result<Self> {
        let (own, process) = (exports[group.rank], gpus.gpu().identity().process);
        let map = |rank: usize| {
            let (owner, export) = (gpus.identity(group, rank), &exports[rank]);
            let is_foreign = owner.process != process && export.address != 0;
            let mapping = is_foreign.then(|| gpus.gpu().map(&owner, export)).transpose()?;
            Ok((group.peer(rank), (export.address, mapping)))
        };
        // If some rank's buffer cannot be mapped, dropping this value unmaps the others.
        let mut registered = Self { gpus: gpus.clone(), entry: None };
        let peers = near_ranks(gpus, group).map(map).collect::<Result<_>>()?;
        let (number, allocation) = (mix(mix(group.key) ^ nth), own.allocation);
        let (own, mapped_at) = (own.address..own.address + bytes as u64, Default::default());
        let entry =
            registered.entry.insert(Arc::new(Entry { number, allocation, own, peers, mapped_at }));
        gpus.registry.lock().push(entry.clone());
        Ok(registered)
    }

    /// Where this rank finds the buffer of each rank of its node, by that rank's position there.
    pub fn mappings(&self, group: &GroupSpec) -> Mappings {
        let mut mappings = [0; _];
        for rank in near_ranks(&self.gpus, group).filter(|&rank| rank != group.rank) {
            let (start, mapping) = &self.entry().peers[&group.peer(rank)];
            mappings[group.topology.placement.locate(rank).1] =
                mapping.as_ref().map_or(*start, |it| it.address());
        }
        mappings
    }

    /// Takes every rank's [`mappings`](Self::mappings). Calls use the buffer only from then on.
    pub fn confirm(&self, group: &GroupSpec, all: &[Mappings]) {
        let position = group.topology.placement.locate(group.rank).1;
        let mapped_at = |rank| (group.peer(rank), all[rank].get(position).copied().unwrap_or(0));
        _ = self.entry().mapped_at.set(near_ranks(&self.gpus, group).map(mapped_at).collect());
    }

    fn entry(&self) -> &Entry {
        self.entry.as_ref().expect("only a registration that has failed has none")
    }
}

fn near_ranks(gpus: &AttachedGpus, group: &GroupSpec) -> impl Iterator<Item = usize> {
    let is_near = |&rank: &usize| gpus.route(group, [group.rank, rank]) == Route::PeerMemory;
    (0..group.topology.ranks).filter(is_near)
}

impl Drop for Registered {
    fn drop(&mut self) {
        if let Some(own) = self.entry.take() {
            self.gpus.registry.lock().retain(|entry| entry.number != own.number);
        }
        self.gpus.gpu().unmap();
    }
}
