//! What the targets share: jobs and links whose frames are altered on their way.

pub mod job;
pub mod pipe;
pub mod tamper;
pub mod traffic;

use std::alloc::{GlobalAlloc, Layout, System};

/// No input is near this long, so a larger allocation has trusted a peer's length.
const LARGEST_ALLOCATION: usize = 64 << 20;

/// An allocator that takes a huge allocation for a finding.
pub struct Frugal;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Frugal {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if layout.size() > LARGEST_ALLOCATION {
            std::process::abort();
        }
        // SAFETY: the caller's terms are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the caller's terms are the same.
        unsafe { System.dealloc(start, layout) }
    }
}
