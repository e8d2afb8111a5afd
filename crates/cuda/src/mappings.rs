//! The mappings of other processes' memory that a context has open.
//!
//! The engine imports while other threads wait in the driver, so no lock here spans a driver call.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use allfold_gpu_core::{Address, Export};
use allfold_transport_core::Result;
use cudarc::driver::sys::{self, CUresult};
use rustc_hash::FxHashMap;

use crate::driver::{Context, Status, lock, unavailable};

#[derive(Default)]
pub(crate) struct Imports {
    /// By process.
    owners: Mutex<FxHashMap<u64, Owner>>,
    /// The other contexts of this process that we have peer access to.
    pub peers: Mutex<Vec<u64>>,
    /// Whether any owner is stale.
    has_stale: AtomicBool,
}

#[derive(Default)]
struct Owner {
    /// By allocation, since an address is used again after a free.
    mappings: FxHashMap<u64, Mapping>,
    frees: u64,
    /// It has freed something, which a mapping here may be keeping from the device.
    is_stale: bool,
}

#[derive(Default)]
pub(crate) struct Mapping {
    block: u64,
    /// What is added to its owner's addresses, cyclically.
    shift: u64,
    /// What each open returned. There are several if threads raced, and each needs its close.
    opens: Vec<Address>,
    /// Cloned by those who hold it.
    pub holders: Arc<()>,
}

impl Imports {
    pub fn has_stale(&self) -> bool {
        self.has_stale.load(Relaxed)
    }

    /// Closes what is not held, for all owners or the stale ones. This waits for the device, and
    /// needs the context current, all launches finished and new ones kept out.
    pub fn close(&self, only_stale: bool) {
        let mut closing = Vec::new();
        lock(&self.owners).retain(|_, owner| {
            if std::mem::take(&mut owner.is_stale) || !only_stale {
                let unheld = owner.mappings.extract_if(|_, it| Arc::strong_count(&it.holders) == 1);
                closing.extend(unheld.flat_map(|(_, mapping)| mapping.opens));
            }
            self.has_stale.store(false, Relaxed);
            !owner.mappings.is_empty()
        });
        if !closing.is_empty() {
            // SAFETY: it takes no argument. It ends copies from the mappings that are still queued.
            unsafe { sys::cuCtxSynchronize() };
        }
        for base in closing {
            // SAFETY: we opened it, and nobody may use it any longer.
            unsafe { sys::cuIpcCloseMemHandle(base) };
        }
    }
}

/// Finds or opens a mapping, and calls `visit` on it within the lock.
pub(crate) fn map<T>(
    imports: &Imports,
    context: &Context,
    process: u64,
    export: &Export,
    visit: impl Fn(&Mapping) -> T,
) -> Result<(Address, T)> {
    let found =
        |mapping: &Mapping| Ok((export.address.wrapping_add(mapping.shift), visit(mapping)));
    {
        let mut owners = lock(&imports.owners);
        let owner = owners.entry(process).or_default();
        if export.frees > owner.frees {
            owner.frees = export.frees;
            if !owner.mappings.is_empty() {
                owner.is_stale = true;
                imports.has_stale.store(true, Relaxed);
            }
        }
        if let Some(mapping) = owner.mappings.get(&export.allocation) {
            return found(mapping);
        }
    }

    let _restore = context.enter()?;
    let handle = sys::CUipcMemHandle { reserved: bytemuck::cast(export.handle) };
    let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
    let mut base = 0;
    // SAFETY: the driver checks the handle, and writes one local.
    let status = unsafe { sys::cuIpcOpenMemHandle_v2(&mut base, handle, flags) };

    let mut owners = lock(&imports.owners);
    let mappings = &mut owners.entry(process).or_default().mappings;
    // A small allocation cannot be opened while a freed one that it overlaps is, and to close that
    // would wait for the very stream that needs this one. But a mapping covers its whole block.
    if status == CUresult::CUDA_ERROR_ALREADY_MAPPED
        && let Some(sibling) = mappings.values().find(|mapping| mapping.block == export.block)
    {
        return found(sibling);
    }
    status
        .or_cannot("map the GPU memory of another process")
        .map_err(|error| unavailable(error.to_string()))?;
    let (block, shift) = (export.block, base.wrapping_sub(export.base));
    let mapping =
        mappings.entry(export.allocation).or_insert(Mapping { block, shift, ..Mapping::default() });
    mapping.opens.push(base);
    found(mapping)
}
