//! A warm link allocates nothing.

mod common;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use allfold_backend_tcp::MAX_PAYLOAD;
use allfold_transport_core::{Peer, Transport};
use common::*;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: every call is passed on to the system's allocator, which owns the memory.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are the same for both allocators.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: `alloc` had this memory from the system's allocator.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_warm_link_allocates_nothing() {
    let (mut ranks, _) = job(LOOPBACK, 2);
    let [zero, one] = &mut ranks[..] else { unreachable!() };
    deliver(zero, one);
    let (payload, mut events) = (vec![1; MAX_PAYLOAD], Vec::with_capacity(4));
    let before = ALLOCATIONS.get();
    for len in [0, 8, 4096, MAX_PAYLOAD].into_iter().cycle().take(80) {
        until(|| send(zero, 1, &payload[..len]).then_some(()));
        until(|| {
            for rank in [&mut *zero, &mut *one] {
                rank.poll(&mut events);
                events.clear();
            }
            one.peek(Peer(0), len)
        });
        one.release(Peer(0));
    }
    assert_eq!(ALLOCATIONS.get(), before);
}
