//! Pools of device and pinned memory. Freeing waits for the device, so only a trim does it.

use std::ptr::null_mut;

use allfold_gpu_core::{Address, Stream};
use allfold_transport_core::Result;
use cudarc::driver::sys::{self, CUresult};

use crate::driver::{Status, handle};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Place {
    Device,
    Pinned,
}

/// One allocation. It is made and dropped with its context current, and the drop may wait.
pub(crate) struct Block {
    pub address: Address,
    pub bytes: usize,
    pub place: Place,
}

impl Block {
    pub fn new(place: Place, bytes: usize) -> Result<Self> {
        let (mut device, mut host) = (0, null_mut());
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        let address = match place {
            // SAFETY: the driver writes one local.
            Place::Device => unsafe { sys::cuMemAlloc_v2(&mut device, bytes) }
                .or_cannot(format_args!("allocate {bytes} bytes of GPU memory"))
                .map(|()| device),
            // SAFETY: the driver writes one local.
            Place::Pinned => unsafe { sys::cuMemHostAlloc(&mut host, bytes, flags) }
                .or_cannot(format_args!("pin {bytes} bytes of host memory"))
                .map(|()| host as Address),
        }?;
        Ok(Self { address, bytes, place })
    }

    /// Has `stream` fill the block with zeros.
    pub fn clear(&self, stream: Stream) -> Result<()> {
        // SAFETY: the block is ours, and is freed only after the device has been idle.
        unsafe { sys::cuMemsetD8Async(self.address, 0, self.bytes, handle(stream)) }
            .or_cannot("clear GPU memory")
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: the allocation is ours, and is not used again.
        unsafe {
            match self.place {
                Place::Device => sys::cuMemFree_v2(self.address),
                Place::Pinned => sys::cuMemFreeHost(self.address as _),
            }
        };
    }
}

pub(crate) struct Event(sys::CUevent);

// SAFETY: the driver lets any thread use an event.
unsafe impl Send for Event {}
// SAFETY: as above.
unsafe impl Sync for Event {}

impl Event {
    pub fn new() -> Result<Self> {
        let mut event = null_mut();
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: the driver writes one local.
        unsafe { sys::cuEventCreate(&mut event, flags) }.or_cannot("create an event")?;
        Ok(Self(event))
    }

    pub fn record(&self, stream: Stream) -> Result<()> {
        // SAFETY: the event is ours, and the borrower's stream outlives what it borrows.
        unsafe { sys::cuEventRecord(self.0, handle(stream)) }.or_cannot("record an event")
    }

    pub fn has_fired(&self) -> bool {
        // SAFETY: the event is ours.
        unsafe { sys::cuEventQuery(self.0) == CUresult::CUDA_SUCCESS }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours, and is not used again.
        unsafe { sys::cuEventDestroy_v2(self.0) };
    }
}

/// A block for streams to borrow.
pub(crate) struct Scratch {
    pub block: Block,
    /// Follows its last use.
    pub event: Event,
    /// Names the stream of that use. Unlike a handle, the driver never gives it to another.
    pub stream_id: u64,
}

/// The blocks that are not in use.
#[derive(Default)]
pub(crate) struct Pools {
    pub blocks: Vec<Block>,
    pub scratch: Vec<Scratch>,
    /// Scratch whose event could not be recorded.
    pub spoiled: Vec<Scratch>,
}
