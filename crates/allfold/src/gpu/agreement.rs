//! How the ranks of a group agree on the routes between their GPUs.

use std::sync::Arc;

use allfold_engine::{AttachedGpus, GpuConfig, GpuInfo, Pool};
use allfold_gpu_core::{Export, Gpu, Identity};
use allfold_transport_core::{Error, ErrorKind, RdmaCaps, Result, wording};
use bytemuck::{Pod, Zeroable};

use super::options::GpuSettings;
use crate::call_mode::CallMode;
use crate::communicator::Communicator;

const DEFAULT_SLOT_BYTES: usize = 64 << 20;
/// Each refill of the slots then costs two switches between processes.
const TIME_SLICED_SLOT_BYTES: usize = 128 << 20;
/// Enough to fill the links of a GPU.
const DEFAULT_MAX_BLOCKS: u32 = 32;

/// What each rank has, and what it asks for.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Proposal {
    identity: Identity,
    /// 0 if this rank has not set it.
    slot_bytes: u64,
    peer_memory: u16,
    shared_launch: u16,
    gpu_direct: u32,
    /// 0 if this rank has not set it.
    max_blocks: u32,
    multiprocessors: u32,
}

/// What each rank has found that it can reach.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Reachability {
    /// As in a [`GpuInfo`].
    mapped: u64,
    /// Why the network cannot reach its memory: the start of that text, and then zeros.
    refusal: [u8; 256],
}

impl Communicator {
    /// Every rank's `own`, unless some rank has failed to `what`. That fails all.
    pub(super) async fn gather_or_fail<T: Pod>(
        &self,
        own: Result<T>,
        what: &str,
        mode: CallMode,
    ) -> Result<Vec<T>> {
        let without = self.ranks_without(own.is_ok(), mode).await?;
        let own = own.map_err(|error| error.blaming(without.clone()))?;
        if !without.is_empty() {
            let message = format!("{} could not {what}", wording::ranks(&without));
            return Err(Error::new(ErrorKind::Unavailable, message).blaming(without));
        }
        mode.gather(self, own).await
    }

    /// The ranks where `holds` is false.
    pub(super) async fn ranks_without(&self, holds: bool, mode: CallMode) -> Result<Vec<usize>> {
        let votes = mode.gather(self, u64::from(holds)).await?;
        Ok((0..votes.len()).filter(|&rank| votes[rank] == 0).collect())
    }

    pub(super) async fn negotiate_gpus(
        &self,
        own: Result<(Arc<dyn Gpu>, GpuSettings)>,
        mode: CallMode,
    ) -> Result<AttachedGpus> {
        const WHAT: &str = "set up a GPU";
        let proposal = own.as_ref().map_err(Error::clone).map(|(gpu, settings)| Proposal {
            identity: gpu.identity(),
            slot_bytes: settings.slot_bytes.unwrap_or(0) as u64,
            peer_memory: settings.peer_memory.into(),
            shared_launch: settings.shared_launch.into(),
            gpu_direct: settings.gpu_direct.into(),
            max_blocks: settings.max_blocks.unwrap_or(0),
            multiprocessors: gpu.multiprocessors(),
        });
        let proposals = self.gather_or_fail(proposal, WHAT, mode).await?;
        let (gpu, settings) = own?;

        let may_map = AttachedGpus::suits_peer_memory(&self.spec)
            && proposals.iter().all(|it| it.peer_memory != 0);
        let has_rdma = self.spec.topology.between_nodes.reach != RdmaCaps::None;
        let mut no_gpu_direct = match proposals.iter().position(|it| it.gpu_direct == 0) {
            _ if self.nodes() == 1 => Some("the ranks share one node".to_owned()),
            _ if !has_rdma => Some("the network has no RDMA".to_owned()),
            rank => rank.map(|rank| format!("rank {rank} has turned it off")),
        };
        let may_register = no_gpu_direct.is_none();
        let mut pool = Pool::new(gpu, slot_bytes(&proposals), may_map || may_register);
        let export = pool.as_ref().map(Pool::export).map_err(Error::clone);
        let exports = self.gather_or_fail(export, WHAT, mode).await?;

        let mut reach = Reachability::zeroed();
        if let Ok(pool) = &mut pool {
            if may_map {
                let mapped = self.map_neighbours(pool, &proposals, &exports);
                reach.mapped = self.try_writes(pool, mapped, (&proposals, &exports), mode).await?;
            }
            if let Some(Err(error)) = may_register.then(|| pool.open_to_network(&*self.driver)) {
                let text = error.to_string();
                reach.refusal.iter_mut().zip(text.bytes()).for_each(|(to, it)| *to = it);
            }
        }
        let reaches = mode.gather(self, reach).await?;
        if let Some(rank) = reaches.iter().position(|it| it.refusal[0] != 0) {
            let cause = String::from_utf8_lossy(&reaches[rank].refusal);
            let reason = format!("on rank {rank}, {}", cause.trim_end_matches('\0'));
            if self.rank() == 0 {
                self.driver.warn(format!(
                    "group {:?} cannot use GPUDirect, so data between hosts will pass through pinned \
                     memory, which is slower: {reason}",
                    self.name()
                ));
            }
            no_gpu_direct = Some(reason);
        }

        let info = |rank: usize| GpuInfo {
            identity: proposals[rank].identity,
            bit: if may_map { self.bit_of(rank) } else { 0 },
            mapped: reaches[rank].mapped,
        };
        let multiprocessors = proposals.iter().map(|it| it.multiprocessors).min().unwrap_or(1);
        let max_blocks = proposals.iter().map(|it| it.max_blocks).filter(|&it| it > 0).min();
        let config = GpuConfig {
            max_blocks: max_blocks.unwrap_or((multiprocessors / 4).clamp(1, DEFAULT_MAX_BLOCKS)),
            multiprocessors,
            shared_launch: proposals.iter().all(|it| it.shared_launch != 0),
            allows_gpu_direct: settings.gpu_direct,
            no_gpu_direct,
            error_grace: settings.error_grace,
        };
        let infos = Vec::from_iter((0..self.size()).map(info));
        Ok(AttachedGpus::new(pool?, &self.spec, &infos, config))
    }

    fn bit_of(&self, rank: usize) -> u64 {
        1 << self.spec.topology.placement.locate(rank).1
    }

    /// Returns the bits of this host's other ranks whose memory `pool` has mapped.
    fn map_neighbours(&self, pool: &Pool, proposals: &[Proposal], exports: &[Export]) -> u64 {
        let maps = |&rank: &usize| {
            let mapped = pool.map_first_chunk(&proposals[rank].identity, &exports[rank]);
            mapped.inspect_err(|error| self.warn_of_pinned_route(rank, error)).is_ok()
        };
        self.neighbours().filter(maps).map(|rank| self.bit_of(rank)).sum()
    }

    /// Returns `mapped` without the ranks on other GPUs whose writes to this one do not arrive.
    async fn try_writes(
        &self,
        pool: &Pool,
        mut mapped: u64,
        (proposals, exports): (&[Proposal], &[Export]),
        mode: CallMode,
    ) -> Result<u64> {
        let device = |rank: usize| proposals[rank].identity.device;
        let is_tried =
            |&rank: &usize| mapped & self.bit_of(rank) != 0 && device(rank) != device(self.rank());
        let tried = Vec::from_iter(self.neighbours().filter(is_tried));
        let peers = tried.iter().map(|&rank| (&proposals[rank].identity, &exports[rank]));
        let written =
            (!tried.is_empty()).then(|| pool.write_pattern(self.bit_of(self.rank()), peers));
        self.gather_or_fail(written.unwrap_or(Ok(())).map(|()| 0u8), "write to its peers", mode)
            .await?;
        let arrived = if tried.is_empty() { 0 } else { pool.read_patterns().unwrap_or(0) };
        for rank in tried.into_iter().filter(|&rank| arrived & self.bit_of(rank) == 0) {
            mapped &= !self.bit_of(rank);
            let cause = "a trial write did not arrive; look at the IOMMU and PCIe access control";
            self.warn_of_pinned_route(rank, cause);
        }
        Ok(mapped)
    }

    /// The other ranks of this host.
    fn neighbours(&self) -> impl Iterator<Item = usize> {
        let (own, node) = (self.rank(), |rank| self.spec.topology.placement.locate(rank).0);
        (0..self.size()).filter(move |&rank| rank != own && node(rank) == node(own))
    }

    fn warn_of_pinned_route(&self, rank: usize, cause: impl std::fmt::Display) {
        self.driver.warn(format!(
            "rank {} cannot share GPU memory with rank {rank}, so data between them will pass \
             through pinned memory, which is slower: {cause}",
            self.rank()
        ));
    }
}

fn slot_bytes(proposals: &[Proposal]) -> usize {
    let asked = proposals.iter().map(|it| it.slot_bytes as usize).filter(|&bytes| bytes > 0).min();
    let are_time_sliced = GpuInfo::are_time_sliced(proposals.iter().map(|it| it.identity));
    asked.unwrap_or(if are_time_sliced { TIME_SLICED_SLOT_BYTES } else { DEFAULT_SLOT_BYTES })
}
