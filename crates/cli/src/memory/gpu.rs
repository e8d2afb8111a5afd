//! A rank's GPU: its stream, its memory, and the copies that fill and read it.
//!
//! Ranks that are threads share a context, in which a peer's stream may be held in a call at any
//! time. Freeing memory or copying pageable memory would then stall that call for good. So blocks
//! are kept for reuse until the rank ends, and all copies go through pinned memory.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ops::Range;
use std::ptr::NonNull;
use std::rc::Rc;
use std::sync::Arc;

use allfold::Communicator;
use allfold::gpu::cudarc::driver::{CudaStream, DriverError, result, sys};
use allfold::gpu::{self, Enqueued, GpuOptions};

use super::MemoryArgs;
use crate::failure::{Failure, Result};
use crate::machine::readable;
use crate::pattern::Pattern;

const BOUNCE_BYTES: usize = 4 << 20;
/// Enough to keep the GPU busy, and too few to fill the stream's queue and block in the driver.
const CALLS_IN_FLIGHT: usize = 128;

pub struct Gpu {
    pub stream: Arc<CudaStream>,
    /// Its ordinal, name and memory.
    pub description: String,
    /// Whether the buffers of collectives and messages are registered.
    pub registers: bool,
    bounce: RefCell<Pinned>,
    /// The length and address of each block that is not in use.
    spare: RefCell<Vec<(usize, u64)>>,
}

pub(super) fn cannot(what: impl std::fmt::Display) -> impl FnOnce(DriverError) -> Failure {
    |error| {
        let cause = error.error_string().map_or("unknown error".into(), |it| it.to_string_lossy());
        Failure::cannot(what)(cause)
    }
}

impl Gpu {
    pub fn attach(comm: &Communicator, local_rank: usize, args: MemoryArgs) -> Result<Rc<Self>> {
        let devices = gpu::devices()?;
        let ordinal = local_rank % devices.len();
        let context = gpu::context(ordinal)?;
        // This also makes the context current on this thread, which a `Gpu` never leaves.
        let stream = context.new_stream().map_err(cannot("create a stream"))?;
        let description = format!("GPU {ordinal}: {}", devices[ordinal]);
        let (registers, bounce) = (args.registered, Pinned::new()?.into());
        let gpu = Self { stream, description, registers, bounce, spare: Vec::new().into() };
        let options = GpuOptions::default();
        let options = if args.own_kernels { options.shared_launch(false) } else { options };
        comm.attach_gpu(&context, &options)?;
        Ok(Rc::new(gpu))
    }

    /// Memory as a framework has it. That of cudarc's allocator cannot be mapped by other processes.
    pub fn allocate(self: &Rc<Self>, bytes: usize) -> Result<Block> {
        let spare = &mut *self.spare.borrow_mut();
        spare.sort_unstable();
        let (len, address) = match spare.iter().position(|&(len, _)| len >= bytes) {
            Some(at) => spare.remove(at),
            None => {
                // Rounded up, so that it fits the next series too.
                let len = bytes.max(1).checked_next_multiple_of(1 << 20).unwrap_or(bytes);
                let what = format!("allocate {} on {}", readable(bytes as u128), self.description);
                // SAFETY: any bytes are valid elements.
                (len, unsafe { result::malloc_sync(len) }.map_err(cannot(what))?)
            }
        };
        Ok(Block { gpu: self.clone(), address, len })
    }

    /// Puts `calls` on the stream, and waits until all have ended and the stream is idle.
    pub fn run(&self, calls: impl Iterator<Item = allfold::Result<Enqueued>>) -> Result {
        let mut in_flight = VecDeque::with_capacity(CALLS_IN_FLIGHT);
        let enqueued = calls.into_iter().try_for_each(|call| {
            in_flight.push_back(call?);
            let oldest = (in_flight.len() == CALLS_IN_FLIGHT).then(|| in_flight.pop_front());
            oldest.flatten().map_or(Ok(()), Enqueued::wait)
        });
        // After a failure too, since the calls use the caller's buffers.
        let ended = in_flight.into_iter().map(Enqueued::wait).fold(enqueued, allfold::Result::and);
        let idle = self.synchronize();
        ended?;
        idle
    }

    /// # Safety
    ///
    /// Both are GPU or pinned memory of this length, until the stream has made the copy.
    unsafe fn start_copy(&self, to: u64, from: u64, len: usize) -> Result {
        // SAFETY: the caller's promise.
        let status = unsafe { sys::cuMemcpyAsync(to, from, len, self.stream.cu_stream()) };
        status.result().map_err(cannot("copy GPU memory"))
    }

    pub fn synchronize(&self) -> Result {
        self.stream.synchronize().map_err(cannot("wait for the GPU"))
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        for &(_, address) in self.spare.get_mut().iter() {
            // SAFETY: the memory is this GPU's, and no block has it.
            let _ = unsafe { result::free_sync(address) };
        }
    }
}

struct Pinned(NonNull<[u8; BOUNCE_BYTES]>);

impl Pinned {
    fn new() -> Result<Self> {
        // SAFETY: the memory is zeroed below, before anything reads it.
        let start = unsafe { result::malloc_host(BOUNCE_BYTES, 0) };
        let start = NonNull::new(start.map_err(cannot("allocate pinned memory"))?.cast());
        let start = start.ok_or_else(|| Failure::Run("the driver gave no pinned memory".into()))?;
        // SAFETY: it is new, and this long.
        unsafe { start.write_bytes(0, 1) };
        Ok(Self(start))
    }

    fn first(&mut self, len: usize) -> &mut [u8] {
        // SAFETY: `self` owns the memory.
        unsafe { &mut self.0.as_mut()[..len] }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: `self` owns the memory, and every copy has been waited for.
        let _ = unsafe { result::free_host(self.0.as_ptr().cast()) };
    }
}

/// GPU memory that goes back to its GPU's spare blocks when dropped.
pub struct Block {
    gpu: Rc<Gpu>,
    address: u64,
    len: usize,
}

impl Block {
    pub fn span(&mut self) -> Span<'_> {
        Span { gpu: &self.gpu, address: self.address, len: self.len }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.gpu.spare.borrow_mut().push((self.len, self.address));
    }
}

/// Borrowed GPU memory.
#[derive(Clone, Copy)]
pub struct Span<'a> {
    pub gpu: &'a Gpu,
    pub(super) address: u64,
    pub(super) len: usize,
}

impl<'a> Span<'a> {
    /// # Safety
    ///
    /// It is GPU or pinned memory of this length, which nothing else uses meanwhile.
    pub unsafe fn new(gpu: &'a Gpu, address: u64, len: usize) -> Self {
        Self { gpu, address, len }
    }

    pub(super) fn slice(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len);
        Self { address: self.address + range.start as u64, len: range.len(), ..self }
    }

    /// Uploads some whole periods, and then doubles them on the GPU.
    pub(super) fn fill(self, pattern: &Pattern, start: usize) -> Result {
        let mut done = self.len.min(256 * pattern.period_bytes());
        self.slice(0..done).upload(|bytes| pattern.fill(start, bytes))?;
        while done < self.len {
            let more = done.min(self.len - done);
            self.slice(done..done + more).start_copy(self.slice(0..more))?;
            done += more;
        }
        self.gpu.synchronize()
    }

    pub(super) fn copy_from(self, source: Span) -> Result {
        self.start_copy(source)?;
        self.gpu.synchronize()
    }

    fn start_copy(self, source: Span) -> Result {
        assert_eq!(self.len, source.len);
        // SAFETY: both are this long, and the caller waits for the stream.
        unsafe { self.gpu.start_copy(self.address, source.address, self.len) }
    }

    /// It must fit the pinned memory.
    fn upload(self, make: impl FnOnce(&mut [u8])) -> Result {
        let bounce = &mut *self.gpu.bounce.borrow_mut();
        let bytes = bounce.first(self.len);
        make(bytes);
        // SAFETY: both are this long, and the copy ends before either is used again.
        unsafe { self.gpu.start_copy(self.address, bytes.as_ptr() as u64, self.len) }?;
        self.gpu.synchronize()
    }

    pub(super) fn read(self, mut look: impl FnMut(usize, &[u8])) -> Result {
        let bounce = &mut *self.gpu.bounce.borrow_mut();
        (0..self.len).step_by(BOUNCE_BYTES).try_for_each(|offset| {
            let piece = self.slice(offset..self.len.min(offset + BOUNCE_BYTES));
            let bytes = bounce.first(piece.len);
            // SAFETY: both are this long, and the copy ends before either is used again.
            unsafe { self.gpu.start_copy(bytes.as_mut_ptr() as u64, piece.address, piece.len) }?;
            self.gpu.synchronize()?;
            look(offset, bytes);
            Ok(())
        })
    }
}
