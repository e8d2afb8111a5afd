//! A GPU's memory and streams.

use std::task::Waker;
use std::time::Duration;

use allfold_transport_core::{DmaBufExport, Result};
use bytemuck::{Pod, Zeroable};

use crate::device::{DeviceLaunch, Section};
use crate::graph::{CheckedStream, Event, SavedLaunch};
use crate::handles::{Address, Stream};
use crate::launch::{Launch, Shape};
use crate::rma::{CopyStream, Memcpy, RmaOp};

/// Tells a rank's peers how near their GPUs are to its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct Identity {
    /// The same for all who use one device.
    pub device: [u8; 16],
    /// The same for all ranks of one process.
    pub process: u64,
    /// The same for ranks of that process that share one address space on the device.
    pub context: u64,
}

/// Whose kernels may use some memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    /// Those of ranks with the same process and context, as for memory from a pool.
    Context,
    /// Those of any rank of the host that can [map](Gpu::map) at all.
    Host,
}

/// What a buffer lies in.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Allocation {
    /// Its process never uses the number again.
    pub number: u64,
    /// Whose kernels may use it.
    pub scope: Scope,
}

/// Some memory, in the form that travels to a peer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Export {
    /// Its first byte, for its owner.
    pub address: Address,
    /// The first byte of the allocation that holds it.
    pub base: Address,
    /// The [number](Allocation::number) of that allocation.
    pub allocation: u64,
    /// Names the block of memory that it lies in, which small allocations share.
    pub block: u64,
    /// What another process maps it by.
    pub handle: [u8; 64],
}

/// Memory from a [`Gpu`]. Dropping it never waits for the device.
///
/// # Safety
///
/// Callers write through the address. It is always the same, and stays valid until the drop. That
/// of a peer's memory is valid only while the peer keeps it too.
pub unsafe trait Memory: Send + Sync {
    /// Its first byte, aligned to 256 bytes.
    fn address(&self) -> Address;

    /// Says that a peer may write to it even after the drop, so that it must not be used again.
    fn abandon(&self) {}
}

/// One GPU, as one rank sees it.
///
/// No method waits for a stream or uses the default one, unless it says so. Only
/// [`map`](Self::map) is sure to return while another thread waits within the driver, so the
/// engine calls no other.
///
/// # Safety
///
/// Memory that it gives is as long as was asked for, and that of `allocate`, `allocate_zeroed` and
/// `pin` overlaps no other. The CPU can read and write that of `pin`. An export or a dma-buf export
/// leads to just the range that it was made for.
pub unsafe trait Gpu: Send + Sync {
    /// Which GPU this is.
    fn identity(&self) -> Identity;

    /// How many multiprocessors it has.
    fn multiprocessors(&self) -> u32;

    /// Refuses a stream that is not this GPU's.
    fn check_stream(&self, stream: Stream) -> Result<CheckedStream>;

    /// What holds `bytes` at `address`, which is not 0. Refuses a range that kernels cannot use.
    fn describe(&self, address: Address, bytes: usize) -> Result<Allocation>;

    /// Describes such a range for peers.
    fn export(&self, address: Address, bytes: usize) -> Result<Export>;

    /// What a rank of this host has exported. It can be used for as long as its owner keeps it.
    fn map(&self, owner: &Identity, export: &Export) -> Result<Box<dyn Memory>>;

    /// Device memory of [`Scope::Host`], which may hold anything.
    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>>;

    /// The same, but it holds zeros. This waits for a stream of its own.
    fn allocate_zeroed(&self, bytes: usize) -> Result<Box<dyn Memory>>;

    /// Host memory that kernels can use too, at the same address.
    fn pin(&self, bytes: usize) -> Result<Box<dyn Memory>>;

    /// Puts a launch on `stream`. This blocks only while the stream's own queue is full.
    fn launch(&self, stream: Stream, shape: &Shape) -> Result<Box<dyn Launch>>;

    /// As [`launch`](Self::launch), for a stream that is capturing.
    fn save_launch(&self, stream: Stream, shape: &Shape) -> Result<Box<dyn SavedLaunch>>;

    /// Has the graph that `stream` is capturing keep `value`. It is dropped, on any thread, once that
    /// graph and its copies have been destroyed and their last replay has ended.
    fn keep_with_graph(&self, stream: Stream, value: Box<dyn Send>) -> Result<()>;

    /// Makes an event that has not been recorded.
    fn event(&self) -> Result<Box<dyn Event>>;

    /// Has `value` stored in a pinned word, once the CPU can see all that is on `stream` now. That stream
    /// is not capturing.
    ///
    /// # Safety
    ///
    /// The word is valid until then.
    unsafe fn report(&self, stream: Stream, word: Address, value: u64) -> Result<()> {
        let mut event = self.event()?;
        event.record(stream)?;
        // SAFETY: the caller's promise is passed on.
        unsafe { event.report(word, value) }
    }

    /// Gets all that the kernel of `sections` needs. All their programs that reduce have one type.
    ///
    /// If `stream` is capturing, this clears any new endpoint at once, and waits for a stream of its own.
    fn prepare(
        &self,
        stream: CheckedStream,
        sections: Vec<Section>,
    ) -> Result<Box<dyn DeviceLaunch>>;

    /// What to wake after a change to the board of the endpoint with this memory. A real GPU polls.
    fn doorbell(&self, _memory: Address) -> Waker {
        Waker::noop().clone()
    }

    /// Puts copies on `stream` that run in any order, and tell nobody of their end.
    ///
    /// # Safety
    ///
    /// Their ranges are valid for kernels while the stream is at them.
    unsafe fn enqueue_copies(&self, stream: Stream, copies: &[Memcpy]) -> Result<()>;

    /// Puts an RMA operation on `stream`. This blocks only while the stream's own queue is full.
    ///
    /// # Safety
    ///
    /// All that it names is valid for kernels until it has reported its end.
    unsafe fn enqueue_rma(&self, stream: Stream, op: &RmaOp) -> Result<()>;

    /// Makes a stream for copies that the host waits for.
    fn copy_stream(&self) -> Result<Box<dyn CopyStream>>;

    /// Has a kernel make these copies on a stream of its own, and waits for them.
    ///
    /// # Safety
    ///
    /// Their ranges are valid for kernels until this returns.
    unsafe fn copy_now(&self, copies: &[Memcpy]) -> Result<()> {
        let mut copy_stream = self.copy_stream()?;
        // SAFETY: the caller lends the ranges, and the copy stream is drained before this returns.
        let copy = |&it| unsafe { copy_stream.copy(it, Duration::MAX) }.map(drop);
        let result = copies.iter().try_for_each(copy);
        copy_stream.drain();
        result
    }

    /// Whether this GPU's additions to the memory of `other` are atomic with those of every GPU.
    fn shares_atomics(&self, other: &Identity) -> bool;

    /// Prepares a whole [allocation](Self::allocate) for a NIC.
    fn open_to_network(&self, address: Address, bytes: usize) -> Result<DmaBufExport>;

    /// Closes the mappings that have been dropped, which lets their owners' memory be freed. That
    /// waits for the device, so while a launch is unfinished it is left to a later one.
    fn unmap(&self) {}

    /// Frees the memory that is kept for later calls, and [unmaps](Self::unmap). This waits for the
    /// device, and so does nothing while a launch has not been dropped.
    fn trim(&self) {}
}
