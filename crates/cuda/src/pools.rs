//! Pools of device and pinned memory. Freeing waits for the device, so only a trim does it.

use allfold_gpu_core::{Address, Stream};
use allfold_transport_core::Result;
use cudarc::driver::{result, sys};

use crate::driver::{DespiteCaptures, Status, handle};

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
        let _despite = DespiteCaptures::new();
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        // SAFETY: nothing takes the new memory for initialised.
        let address = unsafe {
            match place {
                Place::Device => result::malloc_sync(bytes)
                    .or_cannot(format_args!("allocate {bytes} bytes of GPU memory"))?,
                Place::Pinned => result::malloc_host(bytes, flags)
                    .or_cannot(format_args!("pin {bytes} bytes of host memory"))?
                    as Address,
            }
        };
        Ok(Self { address, bytes, place })
    }

    /// Has `stream` fill the block with zeros.
    pub fn clear(&self, stream: Stream) -> Result<()> {
        // SAFETY: the block is ours, and is freed only after the device has been idle.
        unsafe { clear(stream, self.address, self.bytes) }
    }
}

/// # Safety
///
/// The range is device memory, which nothing else uses until `stream` has filled it with zeros.
pub(crate) unsafe fn clear(stream: Stream, address: Address, bytes: usize) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { sys::cuMemsetD8Async(address, 0, bytes, handle(stream)) }.or_cannot("clear GPU memory")
}

impl Drop for Block {
    fn drop(&mut self) {
        let _despite = DespiteCaptures::new();
        // SAFETY: the allocation is ours, and is not used again.
        unsafe {
            match self.place {
                Place::Device => sys::cuMemFree_v2(self.address),
                Place::Pinned => sys::cuMemFreeHost(self.address as _),
            }
        };
    }
}
