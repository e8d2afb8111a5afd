//! Reaching the memory of other ranks of this host.

use std::sync::Arc;

use allfold_gpu_core::{Address, Export, Identity, Memory};
use allfold_transport_core::Result;
use cudarc::driver::sys::{self, CUresult};

use crate::driver::{Context, Status, unavailable};
use crate::memory::Pooled;
use crate::shared::Shared;

/// A peer's memory, which stays mapped until this is dropped.
pub(crate) struct Imported {
    address: Address,
    _holder: Option<Arc<()>>,
    /// Within a process nothing is mapped, so this keeps the memory as a mapping would.
    _pooled: Option<Pooled>,
    _shared: Arc<Shared>,
}

impl Imported {
    /// `find_context` knows the open contexts of this process.
    pub fn new(
        shared: &Arc<Shared>,
        owner: &Identity,
        export: &Export,
        find_context: fn(u64) -> Option<Context>,
    ) -> Result<Self> {
        let (address, holder) = if owner.process == shared.identity.process {
            let is_ours = owner.context == shared.identity.context;
            if !is_ours && !shared.imports.peers.lock().contains(&owner.context) {
                let peer = find_context(owner.context)
                    .ok_or_else(|| unavailable("the other rank's GPU is closed"))?;
                enable_peer_access(shared, &peer, owner.context)?;
            }
            (export.address, None)
        } else {
            // No launch need be unfinished, so the same handle might be closing just now.
            let _admission = shared.admission.lock();
            let (address, holder) = shared.imports.map(&shared.context, owner.process, export)?;
            (address, Some(holder))
        };
        let _pooled = holder.is_none().then(|| Pooled::at(export.base)).flatten();
        Ok(Self { address, _holder: holder, _pooled, _shared: Arc::clone(shared) })
    }
}

// SAFETY: its holder keeps the mapping until the drop.
unsafe impl Memory for Imported {
    fn address(&self) -> Address {
        self.address
    }
}

fn enable_peer_access(shared: &Shared, peer: &Context, id: u64) -> Result<()> {
    let _restore = shared.context.enter()?;
    // SAFETY: `peer` keeps its context alive.
    let status = unsafe { sys::cuCtxEnablePeerAccess(peer.cu_ctx(), 0) };
    if status != CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED {
        let (ours, theirs) = (shared.context.ordinal(), peer.ordinal());
        status.or_cannot(format_args!("give GPU {ours} access to a context of GPU {theirs}"))?;
    }
    shared.imports.peers.lock().push(id);
    Ok(())
}
