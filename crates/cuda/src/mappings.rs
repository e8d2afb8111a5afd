//! The mappings of other processes' memory that a context has open.
//!
//! The engine maps while other threads wait in the driver, so no lock here spans a driver call.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use allfold_gpu_core::{Address, Export};
use allfold_transport_core::Result;
use cudarc::driver::sys::{self, CUresult};
use rustc_hash::FxHashMap;
use rustix_futex_sync::Mutex;

use crate::driver::{Context, DespiteCaptures, Status, unavailable};

#[derive(Default)]
pub(crate) struct Imports {
    /// By process and allocation, since an address is used again after a free.
    mappings: Mutex<FxHashMap<(u64, u64), Mapping>>,
    /// The other contexts of this process that we have peer access to.
    pub peers: Mutex<Vec<u64>>,
    /// A close has been put off.
    is_postponed: AtomicBool,
}

#[derive(Default)]
struct Mapping {
    block: u64,
    /// What is added to its owner's addresses, cyclically.
    shift: u64,
    /// What each open returned. There are several if threads raced, and each needs its close.
    opens: Vec<Address>,
    /// Cloned by those who hold it.
    holders: Arc<()>,
}

impl Imports {
    /// Finds or opens a mapping. It stays open while the second result is kept.
    pub fn map(
        &self,
        context: &Context,
        process: u64,
        export: &Export,
    ) -> Result<(Address, Arc<()>)> {
        let found =
            |it: &Mapping| Ok((export.address.wrapping_add(it.shift), Arc::clone(&it.holders)));
        let key = (process, export.allocation);
        if let Some(mapping) = self.mappings.lock().get(&key) {
            return found(mapping);
        }

        let (_restore, _despite) = (context.enter()?, DespiteCaptures::new());
        let handle = sys::CUipcMemHandle { reserved: bytemuck::cast(export.handle) };
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        let mut base = 0;
        // SAFETY: the driver checks the handle, and writes one local.
        let status = unsafe { sys::cuIpcOpenMemHandle_v2(&mut base, handle, flags) };

        let mut mappings = self.mappings.lock();
        // A small allocation cannot be opened while a freed one that it overlaps is, and to close that
        // would wait for the very stream that needs this one. But a mapping covers its whole block.
        if status == CUresult::CUDA_ERROR_ALREADY_MAPPED
            && let Some((_, sibling)) =
                mappings.iter().find(|(its, it)| (its.0, it.block) == (process, export.block))
        {
            return found(sibling);
        }
        status
            .or_cannot("map the GPU memory of another process")
            .map_err(|error| unavailable(error.to_string()).with_source(error))?;
        let (block, shift) = (export.block, base.wrapping_sub(export.base));
        let mapping = mappings.entry(key).or_insert(Mapping { block, shift, ..Mapping::default() });
        mapping.opens.push(base);
        found(mapping)
    }

    pub fn is_postponed(&self) -> bool {
        self.is_postponed.load(Relaxed)
    }

    pub fn postpone(&self) {
        self.is_postponed.store(true, Relaxed);
    }

    /// Closes what is not held. This waits for the device, and needs the context current, all
    /// launches dropped and new ones kept out.
    pub fn close(&self) {
        self.is_postponed.store(false, Relaxed);
        let is_unheld = |_: &_, it: &mut Mapping| Arc::strong_count(&it.holders) == 1;
        let closing: Vec<_> =
            self.mappings.lock().extract_if(is_unheld).flat_map(|(_, it)| it.opens).collect();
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
