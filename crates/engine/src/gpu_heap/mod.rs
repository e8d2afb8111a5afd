//! What the caller's thread does for one-sided calls on GPU memory. `rma::gpu` is the engine's
//! part. `streams` has the calls that take a stream, whose copies `trails` follows, and `direct` has
//! the memory for GPUDirect.

mod direct;
mod streams;
mod trails;

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use allfold_collectives::GroupSpec;
use allfold_gpu_core::{Action, Address, CopyStream, Export, Gpu, Memcpy, Memory};
use allfold_transport_core::{Error, ErrorKind, Region, Result};
use rustix_futex_sync::Mutex;

pub use self::direct::DirectMemory;
use self::trails::Trails;
use crate::completion::Completion;
use crate::group_id::GroupId;
use crate::progress::Driver;
use crate::rma::{
    Heap, HeapDescriptor, OneSided, OpTracker, PIECE_BYTES, SLOTS, Signal, StreamOps, explain,
};
use crate::stream::AttachedGpus;

/// Where a heap lies, and how calls reach it. All ranks take the same one.
pub enum Route<'a> {
    /// In device memory, which every rank must then [map](HeapAccess::map).
    Mapped,
    /// In device memory that the network reaches.
    Direct(DirectMemory<'a>),
    /// In pinned host memory.
    Pinned,
}

/// Makes one rank's calls on a heap that kernels can use.
pub struct HeapAccess {
    gpu: Arc<dyn Gpu>,
    id: GroupId,
    spec: GroupSpec,
    bytes: usize,
    is_time_sliced: bool,
    max_blocks: u32,
    error_grace: Duration,
    trails: Mutex<Trails>,
    own: Arc<dyn Memory>,
    /// `None` unless the heap is device memory.
    tracker: Option<Arc<OpTracker>>,
    /// Every rank's heap, if kernels reach them all.
    mappings: Vec<Arc<dyn Memory>>,
    /// How far calls may reach into each of those, as of when the engine was last asked.
    agreed_bytes: Vec<AtomicUsize>,
    /// `None` in a simulation, where no call blocks.
    copy_stream: Option<Mutex<Box<dyn CopyStream>>>,
    /// The peers' kernels may still touch this rank's heap.
    is_exposed: bool,
}

/// Pinned memory, as the memory of a heap.
struct Pinned(Arc<dyn Memory>, usize);

// SAFETY: pinned memory is host memory, aligned to 256 bytes, and stays until the drop.
unsafe impl Region for Pinned {
    fn bytes(&self) -> NonNull<[u8]> {
        let start = NonNull::new(self.0.address() as *mut u8).expect("pinned at null");
        NonNull::slice_from_raw_parts(start, self.1)
    }
}

impl HeapAccess {
    /// Gives the new group `id` a heap. Returns the heap descriptor for [`Driver::connect_heap`] too.
    pub fn open(
        driver: &Driver,
        gpus: &AttachedGpus,
        (id, spec): (GroupId, &GroupSpec),
        bytes: usize,
        route: Route<'_>,
    ) -> Result<(Self, HeapDescriptor)> {
        let (gpu, grace) = (gpus.gpu().clone(), gpus.config().error_grace);
        let copy_stream =
            (!driver.is_simulated()).then(|| gpu.copy_stream()).transpose()?.map(Mutex::new);
        let is_on_device = !matches!(route, Route::Pinned);
        let tracker = is_on_device.then(|| OpTracker::new(&*gpu).map(Arc::new)).transpose()?;
        // The engine's heap has `served` bytes, which the slots follow.
        let open_pinned = |served: usize| -> Result<_> {
            let slots_at = served.saturating_add(255) & !255;
            let with_slots = slots_at.saturating_add(bytes.min(SLOTS * PIECE_BYTES));
            let footprint = Heap::footprint(with_slots, spec);
            let pinned: Arc<dyn Memory> = gpu.pin(footprint.max(1))?.into();
            // SAFETY: it is host memory of that length, and ours alone.
            unsafe { (pinned.address() as *mut u8).write_bytes(0, served) };
            let streams = StreamOps::new(tracker.clone(), Some((pinned.clone(), slots_at)), grace);
            let region = Box::new(Pinned(pinned.clone(), footprint));
            Ok((pinned, driver.open_gpu_heap(id, served, Some(region), streams)?))
        };
        let (own, descriptor) = match route {
            Route::Mapped => {
                let own = gpu.allocate_zeroed(bytes.max(1))?;
                let streams = StreamOps::new(tracker.clone(), None, grace);
                (own.into(), driver.open_gpu_heap(id, 0, None, streams)?)
            }
            Route::Direct(mut memory) => {
                if open_pinned(0)?.1.key.is_empty() {
                    let message = "the network cannot register the heap's pinned slots";
                    return Err(Error::new(ErrorKind::OutOfMemory, message));
                }
                let own =
                    memory.device.as_ref().expect("the heap takes it only once").memory.clone();
                driver.move_heap(id, &mut memory.device)?;
                (own, HeapDescriptor { window: None, key: std::mem::take(&mut memory.key) })
            }
            Route::Pinned => open_pinned(bytes)?,
        };
        let access = Self {
            gpu,
            id,
            spec: spec.clone(),
            bytes,
            is_time_sliced: gpus.is_time_sliced,
            max_blocks: gpus.config().max_blocks,
            error_grace: grace,
            trails: Mutex::default(),
            own,
            tracker,
            mappings: Vec::new(),
            agreed_bytes: Vec::new(),
            copy_stream,
            is_exposed: false,
        };
        Ok((access, descriptor))
    }

    /// The start of this rank's heap.
    pub fn address(&self) -> Address {
        self.own.address()
    }

    /// What the peers map this rank's heap by. It is then freed only if it is released.
    pub fn export(&mut self) -> Result<Export> {
        self.is_exposed = true;
        self.gpu.export(self.address(), self.bytes)
    }

    /// Takes every rank's export.
    pub fn map(&mut self, gpus: &AttachedGpus, exports: &[Export]) -> Result<()> {
        let map = |(rank, export)| match rank == self.spec.rank {
            true => Ok(self.own.clone()),
            false => Ok(self.gpu.map(&gpus.identity(&self.spec, rank), export)?.into()),
        };
        self.mappings = exports.iter().enumerate().map(map).collect::<Result<_>>()?;
        self.agreed_bytes.resize_with(exports.len(), AtomicUsize::default);
        Ok(())
    }

    /// Lets the drop free the memory.
    ///
    /// # Safety
    ///
    /// No kernel of any rank will touch the heaps again.
    pub unsafe fn release(&mut self) {
        self.is_exposed = false;
    }

    /// Runs a put without a signal, or a get, until it has taken effect. `wait` is given a way to
    /// start a call that the engine completes, and must wait for it.
    ///
    /// # Safety
    ///
    /// Its buffer is valid, and used by nothing else, until this returns.
    pub unsafe fn run(
        &self,
        driver: &Driver,
        call: &OneSided,
        wait: impl FnOnce(&dyn Fn(&Arc<dyn Completion>) -> Result<()>) -> Result<()>,
    ) -> Result<()> {
        driver.check_blocking()?;
        let explain = |error| explain(error, call, &self.spec);
        self.check(call).map_err(explain)?;
        let copy_stream = self.copy_stream.as_ref().expect("only a simulation has none");
        let copy_stream = &mut **copy_stream.lock();
        let stream = copy_stream.stream();
        // SAFETY: the call has ended, or the stream been drained, before this returns.
        let result = unsafe {
            match self.tracker_if_agreed(driver, call) {
                Some(tracker) => self.copy_now(driver, tracker, copy_stream, call).map_err(explain),
                None => {
                    wait(&|it| self.hold_stream(driver, stream, call, Some(it)).map_err(explain))
                }
            }
        };
        result.inspect_err(|error| {
            // Or its own stream would stay held.
            driver.acknowledge(error);
            copy_stream.drain();
        })
    }

    fn check(&self, call: &OneSided) -> Result<()> {
        call.check(self.bytes, self.spec.topology.ranks)?;
        match call.buffer() {
            (_, 0) => Ok(()),
            (start, len) => self.gpu.describe(start.addr() as u64, len).map(drop),
        }
    }

    /// The tracker, if a kernel can do all of `call`.
    fn tracker_for(&self, call: &OneSided) -> Option<&OpTracker> {
        self.tracker.as_deref().filter(|_| !self.mappings.is_empty() || call.rank().is_none())
    }

    /// As `tracker_for`, if the target is also known to have the same arrays where `call` reaches.
    fn tracker_if_agreed(&self, driver: &Driver, call: &OneSided) -> Option<&OpTracker> {
        let tracker = self.tracker_for(call)?;
        let Some(rank) = call.rank() else { return Some(tracker) };
        let known = &self.agreed_bytes[rank];
        if call.reach() > known.load(Ordering::Relaxed) {
            known.fetch_max(driver.agreed_bytes(self.id, rank), Ordering::Relaxed);
        }
        (call.reach() <= known.load(Ordering::Relaxed)).then_some(tracker)
    }

    fn at(&self, rank: usize, offset: usize) -> Address {
        self.mappings[rank].address() + offset as u64
    }

    fn copy_of(&self, call: &OneSided) -> Memcpy {
        let (own, len) = call.buffer();
        let own = own.addr() as u64;
        let (to, from) = match *call {
            OneSided::Put { rank, offset, .. } => (self.at(rank, offset), own),
            OneSided::Get { rank, offset, .. } => (own, self.at(rank, offset)),
            _ => return Memcpy::default(),
        };
        Memcpy { to, from, bytes: len as u64 }
    }

    fn action(&self, call: &OneSided) -> Option<(Address, Action)> {
        match *call {
            OneSided::Put { rank, signal: Some((offset, signal)), .. } => {
                let action = match signal {
                    Signal::Set(value) => Action::Set(value),
                    Signal::Add(amount) => Action::Add(amount),
                };
                Some((self.at(rank, offset), action))
            }
            OneSided::Wait { offset, until, .. } => {
                let (low, span) = until.range();
                Some((self.address() + offset as u64, Action::Await { low, span }))
            }
            _ => None,
        }
    }

    /// # Safety
    ///
    /// The call has been checked. Its buffer is valid until this succeeds or `copy_stream` is drained.
    unsafe fn copy_now(
        &self,
        driver: &Driver,
        tracker: &OpTracker,
        copy_stream: &mut dyn CopyStream,
        call: &OneSided,
    ) -> Result<()> {
        tracker.check()?;
        let timeout = self.spec.timeout;
        // SAFETY: the caller lends the buffer, and the heaps are freed only once released.
        let cause = match unsafe { copy_stream.copy(self.copy_of(call), timeout) } {
            Ok(true) => return Ok(()),
            Ok(false) => Error::new(
                ErrorKind::Deadline,
                format!("after {timeout:?}, the GPU has not run the call's kernel"),
            ),
            Err(error) => error,
        };
        // The kernel may be queued behind one of this heap's waits.
        driver.abort(self.id, &cause.to_string());
        Err(cause)
    }
}

impl Drop for HeapAccess {
    fn drop(&mut self) {
        _ = self.ask_for_reports();
        let is_idle =
            |tracker: &Arc<OpTracker>| matches!(tracker.progress(), (all, ended) if all == ended);
        if self.is_exposed && self.spec.topology.ranks > 1 || !self.tracker.iter().all(is_idle) {
            // A mapping cannot be revoked, so nothing tells when the last kernel has left.
            std::mem::forget((self.own.clone(), std::mem::take(&mut self.mappings)));
        }
    }
}
