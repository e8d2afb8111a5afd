//! The large buffers that a rank's links borrow while they have a frame under way.

use std::ops::Range;
use std::ptr::NonNull;

use allfold_transport_core::FreeList;

use crate::frame::{HEADER_LEN, MAX_WIRE_LEN};

pub(crate) const CACHE_LINE: usize = 64;
/// A read of one full frame's length may end with the start of another, which is completed where
/// it lies instead of being moved. Pages that no frame reaches cost nothing.
pub(crate) const POOLED_LEN: usize = 2 * MAX_WIRE_LEN;

/// A link holds at most one of its buffers to receive, and those that its backlog fills.
pub(crate) type Pool = FreeList<Buffer>;

/// Initialised bytes that never move. A frame at their start has its payload on a cache line.
///
/// They are held by pointer, so that borrowing one range leaves a pointer to another valid.
pub(crate) struct Buffer {
    allocation: NonNull<[u8]>,
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: a buffer is the only owner of its allocation.
unsafe impl Send for Buffer {}

impl Buffer {
    pub fn new(len: usize) -> Self {
        // Asking the allocator for the alignment would make it touch every page to zero it.
        let allocation = NonNull::from(Box::leak(vec![0u8; len + CACHE_LINE].into_boxed_slice()));
        let skipped = (allocation.addr().get() + HEADER_LEN).wrapping_neg() % CACHE_LINE;
        // SAFETY: `skipped` is below the `CACHE_LINE` spare bytes of the allocation.
        let start = unsafe { allocation.cast::<u8>().add(skipped) };
        Self { allocation, start, len }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// A pointer to `range`, valid until the buffer is dropped.
    #[inline]
    pub fn lend(&self, range: Range<usize>) -> NonNull<[u8]> {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range was just checked to lie within the allocation.
        NonNull::slice_from_raw_parts(unsafe { self.start.add(range.start) }, range.len())
    }

    #[inline]
    pub fn get(&self, range: Range<usize>) -> &[u8] {
        // SAFETY: the bytes are this buffer's, and whoever was lent them writes only between calls
        // on the transport, which this borrow does not outlive.
        unsafe { self.lend(range).as_ref() }
    }

    #[inline]
    pub fn get_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        // SAFETY: as in `get`, and `&mut self` excludes every other borrow.
        unsafe { self.lend(range).as_mut() }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: `new` leaked this box, and nothing else frees it.
        drop(unsafe { Box::from_raw(self.allocation.as_ptr()) });
    }
}

impl Default for Buffer {
    fn default() -> Self {
        Self::new(POOLED_LEN)
    }
}
