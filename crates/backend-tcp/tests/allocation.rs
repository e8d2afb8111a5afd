//! A warm link allocates nothing, and a bad frame is refused without allocating for it.

mod common;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::io::Write;

use allfold_backend_tcp::MAX_PAYLOAD;
use allfold_transport_core::{Peer, Transport};
use common::*;

thread_local!(static ALLOCATED_BYTES: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: every call is passed on to the system's allocator, which owns the memory.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED_BYTES.set(ALLOCATED_BYTES.get() + layout.size());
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
    let mut before = 0;
    for (number, len) in [0, 8, 4096, MAX_PAYLOAD].into_iter().cycle().take(88).enumerate() {
        if number == 8 {
            before = ALLOCATED_BYTES.get();
        }
        until(|| send(zero, 1, &payload[..len]).then_some(()));
        until(|| {
            for rank in [&mut *zero, &mut *one] {
                rank.poll(&mut events);
                events.clear();
            }
            one.peek(Peer(0), len)
        });
        one.release(Peer(0));
        // Otherwise the pool would grow whenever acknowledgements are later than ever before.
        until(|| (one.is_drained() && zero.is_drained()).then_some(()));
    }
    assert_eq!(ALLOCATED_BYTES.get(), before);
}

#[test]
fn an_oversized_frame_is_refused_without_allocating_for_it() {
    for len in [MAX_PAYLOAD as u32 + 1, u32::MAX] {
        let (mut one, address) = rank(1, KEY, &[]);
        let [mut zero, _lifeline] = join(&mut one, address);
        zero.write_all(&[0; 64]).unwrap();
        assert_eq!(until(|| take(&mut one, 0)), b"");

        let before = ALLOCATED_BYTES.get();
        zero.write_all(&[&len.to_le_bytes()[..], &[0; 100]].concat()).unwrap();
        let cause = until(|| {
            assert_eq!(take(&mut one, 0), None);
            poll(&mut one)
        });
        assert!(cause.contains("limit"), "{cause}");
        assert!(ALLOCATED_BYTES.get() - before < 4096);
    }
}
