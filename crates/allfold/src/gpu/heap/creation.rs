//! Making a heap for GPUs, and ending one. Both take all ranks.

use allfold_bootstrap::Options;
use allfold_engine::{AttachedGpus, DirectMemory, HeapAccess, Route};
use allfold_gpu_core::Export;
use allfold_transport_core::{Error, ErrorKind, Result, wording};
use bytemuck::Zeroable;

use super::GpuHeap;
use crate::call_mode::CallMode;
use crate::communicator::Communicator;
use crate::groups::refusal;
use crate::heap::SymmetricHeap;

impl Communicator {
    /// Makes a [`GpuHeap`] of `bytes` on each rank, as [`symmetric_heap`](Self::symmetric_heap) does
    /// on the host. The group must have its [GPUs](Self::attach_gpu).
    pub fn gpu_heap(&self, bytes: usize) -> Result<GpuHeap> {
        CallMode::block(self, self.make_gpu_heap(bytes, CallMode::Blocking))
    }

    /// The async form of [`gpu_heap`](Self::gpu_heap). It starts when it is first polled.
    pub async fn gpu_heap_async(&self, bytes: usize) -> Result<GpuHeap> {
        self.make_gpu_heap(bytes, CallMode::Async).await
    }

    async fn make_gpu_heap(&self, bytes: usize, mode: CallMode) -> Result<GpuHeap> {
        let make = async {
            let gpus = self.gpus()?;
            let heap = SymmetricHeap::new(self.duplicate(&Options::default())?, 0, bytes);
            GpuHeap::connect(heap, gpus, mode).await
        };
        make.await.map_err(|error| refusal(error, &self.spec, "gpu_heap"))
    }

    async fn choose_route(
        &self,
        gpus: &AttachedGpus,
        bytes: usize,
        mode: CallMode,
    ) -> Result<Route<'_>> {
        if !DirectMemory::suits(&self.spec) {
            let is_mapped = self.ranks_without(self.reaches_all(gpus), mode).await?.is_empty();
            return Ok(if is_mapped { Route::Mapped } else { Route::Pinned });
        }
        let is_allowed = gpus.config().allows_gpu_direct;
        let memory = is_allowed.then(|| DirectMemory::new(&self.driver, &**gpus.gpu(), bytes));
        if let Some(Err(refusal)) = &memory {
            self.driver.warn(format!(
                "rank {} cannot use GPUDirect, so the heap will lie in host memory: {refusal}",
                self.rank()
            ));
        }
        let memory = memory.and_then(Result::ok);
        let is_direct = self.ranks_without(memory.is_some(), mode).await?.is_empty();
        Ok(memory.filter(|_| is_direct).map_or(Route::Pinned, Route::Direct))
    }

    /// Whether this rank's kernels can do all that a heap needs in every other's memory.
    fn reaches_all(&self, gpus: &AttachedGpus) -> bool {
        let shares_atomics = |rank| gpus.gpu().shares_atomics(&gpus.identity(&self.spec, rank));
        gpus.maps_all(&self.spec) && (0..self.size()).all(shares_atomics)
    }
}

impl GpuHeap {
    async fn connect(heap: SymmetricHeap, gpus: &AttachedGpus, mode: CallMode) -> Result<Self> {
        let group = &heap.group;
        let route = group.choose_route(gpus, heap.bytes, mode).await?;
        let (is_mapped, is_on_device) =
            (matches!(route, Route::Mapped), !matches!(route, Route::Pinned));

        let opened =
            HeapAccess::open(&group.driver, gpus, (group.group, &group.spec), heap.bytes, route);
        let descriptor =
            opened.as_ref().map(|(_, descriptor)| descriptor.clone()).map_err(Error::clone);
        heap.connect(descriptor, mode).await?;
        let (mut access, _) = opened?;
        if is_mapped {
            let export = access.export();
            let exports = mode.gather(group, export.clone().unwrap_or(Export::zeroed())).await?;
            let mapped = export.and_then(|_| access.map(gpus, &exports));
            let without = group.ranks_without(mapped.is_ok(), mode).await?;
            if !without.is_empty() {
                // SAFETY: all ranks give up, and none has made a call.
                unsafe { access.release() };
                let message = format!("{} could not map the heaps", wording::ranks(&without));
                let error = mapped.err().unwrap_or(Error::new(ErrorKind::Unavailable, message));
                return Err(error.blaming(without));
            }
        }
        Ok(Self { heap, access, is_on_device, sync_stream: Default::default() })
    }

    /// Frees the heap once every rank has called this, and been [quiet](Self::quiet). Your own
    /// kernels must have done with it, and no graph with calls on it may be replayed again.
    ///
    /// A heap that is only dropped keeps its device memory until the process ends, since the peers'
    /// kernels may still write to it. If a stream is waiting on it, the drop fails it.
    pub fn close(mut self) -> Result<()> {
        self.ask_for_reports();
        CallMode::block(&self.heap.group, release(&self.heap, &mut self.access, CallMode::Blocking))
    }

    /// The async form of [`close`](Self::close). It starts when it is first polled.
    pub async fn close_async(mut self) -> Result<()> {
        self.ask_for_reports();
        release(&self.heap, &mut self.access, CallMode::Async).await
    }
}

async fn release(heap: &SymmetricHeap, access: &mut HeapAccess, mode: CallMode) -> Result<()> {
    heap.release(mode).await?;
    // SAFETY: every rank has given up its handle, and its streams have passed all its calls.
    unsafe { access.release() };
    Ok(())
}
