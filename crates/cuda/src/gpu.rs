//! One instance for each context.

use std::mem::ManuallyDrop;
use std::sync::{Arc, Weak};

use allfold_gpu_core::device::{DeviceLaunch, Section};
use allfold_gpu_core::{
    Address, Allocation, CheckedStream, CopyStream, Event, Export, Gpu, Identity, Launch, Memcpy,
    Memory, RmaOp, SavedLaunch, Shape, Stream,
};
use allfold_transport_core::{DmaBufExport, Result, ram};
use cudarc::driver::{CudaContext, sys};
use rustix_futex_sync::Mutex;

use crate::copy_stream::CudaCopyStream;
use crate::device_launch::CudaDeviceLaunch;
use crate::driver::{Context, Status, handle};
use crate::export::{describe, export};
use crate::graph::{self, CudaEvent};
use crate::import::Imported;
use crate::launch::{CudaLaunch, CudaSavedLaunch};
use crate::memory::Pooled;
use crate::pools::Place;
use crate::rma::shares_atomics;
use crate::shared::Shared;

/// An entry stays while any launch or memory shares its state, so that their drops free nothing.
/// If they outlive their instance, the next one for that context takes the state over.
static REGISTRY: Mutex<Vec<(Weak<CudaGpu>, Arc<Shared>)>> = Mutex::new(Vec::new());

/// A CUDA context, as a [`Gpu`].
///
/// Every method works on any thread, and leaves that thread's current context as it was. Dropping
/// the last reference frees the pools, which waits for the device.
pub struct CudaGpu {
    pub(crate) shared: ManuallyDrop<Arc<Shared>>,
}

impl CudaGpu {
    /// The instance for `context`, which all its users in this process share.
    ///
    /// The first call loads the kernels, and so waits for the device.
    pub fn open(context: &Arc<CudaContext>) -> Result<Arc<CudaGpu>> {
        let mut registry = REGISTRY.lock();
        let known = registry.iter().position(|(_, it)| it.context.cu_ctx() == context.cu_ctx());
        let index = known.unwrap_or(registry.len());
        if known.is_none() {
            registry.push((Weak::new(), Arc::new(Shared::new(context)?)));
        }
        let (instance, shared) = &mut registry[index];
        Ok(instance.upgrade().unwrap_or_else(|| {
            let gpu = Arc::new(Self { shared: ManuallyDrop::new(Arc::clone(shared)) });
            *instance = Arc::downgrade(&gpu);
            gpu
        }))
    }
}

impl Drop for CudaGpu {
    fn drop(&mut self) {
        let context = self.shared.context.clone();
        let _restore = context.enter();
        // SAFETY: the field is not used again.
        let shared = unsafe { ManuallyDrop::take(&mut self.shared) };
        let mut registry = REGISTRY.lock();
        let is_unshared = Arc::strong_count(&shared) == 2;
        if is_unshared {
            registry.retain(|(_, it)| !Arc::ptr_eq(it, &shared));
        }
        drop(registry);
        if is_unshared {
            // SAFETY: it takes no argument. All launches were dropped, so none holds a stream.
            unsafe { sys::cuCtxSynchronize() };
        }
        shared.trim();
    }
}

impl std::fmt::Debug for CudaGpu {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "CudaGpu({})", self.shared.context.ordinal())
    }
}

/// The open context of this process that has this [`Identity::context`].
fn find_context(id: u64) -> Option<Context> {
    let registry = REGISTRY.lock();
    registry.iter().find(|(_, it)| it.identity.context == id).map(|(_, it)| it.context.clone())
}

// SAFETY: memory comes from the driver in the length that was asked for, and the driver vouches for
// each range that is described.
unsafe impl Gpu for CudaGpu {
    fn identity(&self) -> Identity {
        self.shared.identity
    }

    fn multiprocessors(&self) -> u32 {
        self.shared.multiprocessors
    }

    fn check_stream(&self, stream: Stream) -> Result<CheckedStream> {
        graph::check_stream(&self.shared.context, stream)
    }

    fn describe(&self, address: Address, bytes: usize) -> Result<Allocation> {
        describe(&self.shared.context, address, bytes)
    }

    fn export(&self, address: Address, bytes: usize) -> Result<Export> {
        export(&self.shared.context, address, bytes)
    }

    fn map(&self, owner: &Identity, export: &Export) -> Result<Box<dyn Memory>> {
        Ok(Box::new(Imported::new(&self.shared, owner, export, find_context)?))
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(Pooled::new(&self.shared, Place::Device, bytes)?))
    }

    fn allocate_zeroed(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(Pooled::zeroed(&self.shared, bytes)?))
    }

    fn pin(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        ram::require(bytes)?;
        Ok(Box::new(Pooled::new(&self.shared, Place::Pinned, bytes)?))
    }

    fn launch(&self, stream: Stream, shape: &Shape) -> Result<Box<dyn Launch>> {
        Ok(Box::new(CudaLaunch::new(&self.shared, stream, shape)?))
    }

    // An event would report from a second stream, which may share a hardware queue with a peer's.
    unsafe fn report(&self, stream: Stream, word: Address, value: u64) -> Result<()> {
        let _restore = self.shared.context.enter()?;
        // SAFETY: the caller keeps the word, and the stream is its own.
        unsafe { sys::cuStreamWriteValue64_v2(handle(stream), word, value, 0) }
            .or_cannot("have a stream report")
    }

    fn save_launch(&self, stream: Stream, shape: &Shape) -> Result<Box<dyn SavedLaunch>> {
        Ok(Box::new(CudaSavedLaunch::new(&self.shared, stream, shape)?))
    }

    fn keep_with_graph(&self, stream: Stream, value: Box<dyn Send>) -> Result<()> {
        let _restore = self.shared.context.enter()?;
        graph::keep(stream, value)
    }

    fn event(&self) -> Result<Box<dyn Event>> {
        Ok(Box::new(CudaEvent::new(&self.shared.context)?))
    }

    fn prepare(&self, on: CheckedStream, sections: Vec<Section>) -> Result<Box<dyn DeviceLaunch>> {
        Ok(Box::new(CudaDeviceLaunch::new(&self.shared, on, &sections)?))
    }

    unsafe fn enqueue_copies(&self, stream: Stream, copies: &[Memcpy]) -> Result<()> {
        let _restore = self.shared.context.enter()?;
        // SAFETY: the caller's promise is passed on.
        unsafe { self.shared.rma.enqueue_copies(stream, copies) }
    }

    unsafe fn enqueue_rma(&self, stream: Stream, op: &RmaOp) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.shared.rma.enqueue_rma(&self.shared.context, stream, op) }
    }

    fn copy_stream(&self) -> Result<Box<dyn CopyStream>> {
        Ok(Box::new(CudaCopyStream::new(&self.shared)?))
    }

    fn shares_atomics(&self, other: &Identity) -> bool {
        shares_atomics(&self.shared.context, &self.shared.identity, other)
    }

    fn open_to_network(&self, address: Address, bytes: usize) -> Result<DmaBufExport> {
        crate::dma_buf_export::open(&self.shared.context, address, bytes)
    }

    fn unmap(&self) {
        self.shared.unmap();
    }

    fn trim(&self) {
        self.shared.trim();
    }
}
