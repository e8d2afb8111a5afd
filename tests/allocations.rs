//! A repeated blocking all-reduce allocates nothing, on any thread.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering};

use allfold::{Algorithm, Backend, Communicator, Op, Options};

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Ordering::Relaxed);
        // SAFETY: the caller's terms are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the caller's terms are the same.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The allocations of the whole process while every rank repeats its calls.
fn count(ranks: usize, options: &Options, shared: bool) -> usize {
    let comms = Communicator::threads(ranks, options).unwrap();
    let meeting = Barrier::new(ranks);
    std::thread::scope(|scope| {
        let run = |comm: &Communicator| {
            let mut private = vec![1.0f32; 1 << 20];
            let mut allocated = comm.allocate::<f32>(1 << 20).unwrap();
            let data = if shared { &mut allocated[..] } else { &mut private[..] };
            let mut calls = |repeats| {
                for len in [0, 2, 1000, 40_000, 1 << 20].repeat(repeats) {
                    comm.all_reduce(&mut data[..len], Op::Max).unwrap();
                }
            };
            calls(10);
            meeting.wait();
            let before = ALLOCATIONS.load(Ordering::Relaxed);
            for _ in 0..10 {
                for len in [0, 2, 1000, 40_000, 1 << 20] {
                    comm.all_reduce(&mut data[..len], Op::Max).unwrap();
                }
            }
            let after = ALLOCATIONS.load(Ordering::Relaxed);
            meeting.wait();
            after - before
        };
        let threads: Vec<_> = comms.iter().map(|comm| scope.spawn(move || run(comm))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).sum()
    })
}

#[test]
fn a_repeated_all_reduce_allocates_nothing() {
    assert!(ALLOCATIONS.load(Ordering::Relaxed) > 0, "the counter counts");
    for backend in [Backend::Shm, Backend::Tcp] {
        let options = Options::default().backend(backend);
        for ranks in [2, 3] {
            for shared in [false, true] {
                assert_eq!(count(ranks, &options, shared), 0, "{backend}, {ranks} ranks, {shared}");
            }
            for algorithm in [Algorithm::Ring, Algorithm::RecursiveDoubling] {
                let options = options.clone().algorithm(algorithm);
                assert_eq!(
                    count(ranks, &options, false),
                    0,
                    "{backend}, {ranks} ranks, {algorithm}"
                );
            }
        }
    }
}
