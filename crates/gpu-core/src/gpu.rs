//! A GPU's memory and streams.

use allfold_transport_core::{Aperture, Result};
use bytemuck::{Pod, Zeroable};

use crate::errand::{Courier, Errand};
use crate::handles::{Address, Stream};
use crate::launch::{Launch, Shape};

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
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    /// Only its own rank's, as for managed memory.
    Rank,
    /// Those of ranks with the same process and context, as for memory from a pool.
    Context,
    /// Those of any rank of the host that can [import](Gpu::import) at all.
    Host,
}

/// Some memory, in the form that travels to a peer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Export {
    /// Its first byte, for its owner.
    pub address: Address,
    /// The first byte of the allocation that holds it.
    pub base: Address,
    /// Names that allocation. Its process never uses the number again.
    pub allocation: u64,
    /// Names the block of memory that it lies in, which small allocations share.
    pub block: u64,
    /// How many of the allocations that its process has exported are known to be freed.
    pub frees: u64,
    /// What another process maps it by.
    pub handle: [u8; 64],
}

/// Memory from a [`Gpu`]. Dropping it never waits for the device.
pub trait Memory: Send + Sync {
    /// Its first byte, aligned to 256 bytes.
    fn address(&self) -> Address;
}

/// One GPU, as one rank sees it.
///
/// No method waits for a stream or uses the default one, unless it says so. Only
/// [`import`](Self::import) is sure to return while another thread waits within the driver, so the
/// engine calls no other.
pub trait Gpu: Send + Sync {
    /// Which GPU this is.
    fn identity(&self) -> Identity;

    /// Refuses a stream that is another context's, or is being captured into a graph.
    fn check_stream(&self, stream: Stream) -> Result<()>;

    /// Describes `bytes` at `address`, which is not 0. Refuses a range that kernels cannot use.
    fn export(&self, address: Address, bytes: usize) -> Result<(Export, Scope)>;

    /// The address here of what a rank of this host has exported.
    ///
    /// It is valid for as long as its owner keeps the memory, and some [`Launch`] of this GPU has
    /// been unfinished ever since.
    fn import(&self, owner: &Identity, export: &Export) -> Result<Address>;

    /// As [`import`](Self::import), but valid until the result is dropped.
    fn hold(&self, owner: &Identity, export: &Export) -> Result<Box<dyn Memory>>;

    /// Device memory of [`Scope::Host`], which holds zeros by the time that this returns.
    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>>;

    /// Host memory that kernels can use too, at the same address.
    fn pin(&self, bytes: usize) -> Result<Box<dyn Memory>>;

    /// Device memory of [`Scope::Host`] for what is put on `stream` until the result is dropped.
    /// It stays valid until the stream has done all that.
    fn borrow(&self, stream: Stream, bytes: usize) -> Result<Box<dyn Memory>>;

    /// Puts a copy on `stream`.
    ///
    /// # Safety
    ///
    /// Both ranges are valid for kernels until the stream has made it, and do not overlap.
    unsafe fn copy(&self, stream: Stream, to: Address, from: Address, bytes: usize) -> Result<()>;

    /// Puts a launch on `stream`. This blocks only while the stream's own queue is full.
    fn launch(&self, stream: Stream, shape: &Shape) -> Result<Box<dyn Launch>>;

    /// Puts an errand on `stream`. This blocks only while the stream's own queue is full.
    ///
    /// # Safety
    ///
    /// All that it names is valid for kernels until it has reported its end.
    unsafe fn dispatch(&self, stream: Stream, errand: &Errand) -> Result<()>;

    /// A new courier.
    fn courier(&self) -> Result<Box<dyn Courier>>;

    /// Whether this GPU's additions to the memory of `other` are atomic with those of every GPU.
    fn shares_atomics(&self, other: &Identity) -> bool;

    /// Prepares a whole [allocation](Self::allocate) for a network card. It refuses unless kernels
    /// would see the card's writes in order.
    fn open_to_network(&self, address: Address, bytes: usize) -> Result<Aperture>;

    /// Frees the memory that is kept for later calls, and unmaps what peers have exported. This
    /// waits for the device, and so does nothing while a launch has not been dropped.
    fn trim(&self);
}
