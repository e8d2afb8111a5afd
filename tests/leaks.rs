//! Groups that come and go leave no memory behind, and a steady exchange of messages takes none.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use allfold::sim::Simulation;
use allfold::{Communicator, Op, Options};

thread_local! {
    /// The bytes that this thread has allocated, and those that it has freed.
    static BYTES: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

struct Counting;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        BYTES.set((BYTES.get().0 + layout.size() as isize, BYTES.get().1));
        // SAFETY: the caller's terms are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        BYTES.set((BYTES.get().0, BYTES.get().1 + layout.size() as isize));
        // SAFETY: the caller's terms are the same.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Makes and drops three groups, which leave unread messages, late frames and failures behind.
async fn churn(comm: &Communicator, round: usize) {
    let inherit = Options::default();
    let split = comm.split_async(Some(comm.rank() as u64 / 2), 0, &inherit).await.unwrap().unwrap();
    split.duplicate(&inherit).unwrap().barrier_async().await.unwrap();
    let copy = comm.duplicate(&inherit).unwrap();
    if comm.rank() != round % 3 {
        drop(copy.send_async(vec![0u8; 1000], round % 3, 0));
        if round.is_multiple_of(2) {
            copy.all_reduce_async(vec![0u8; 100], Op::Sum).await.unwrap_err();
        }
    }
}

#[test]
fn ten_thousand_groups_leak_nothing() {
    let report = Simulation::new(3).run(|comm| async move {
        let mut held = Vec::with_capacity(2);
        for _ in 0..2 {
            for round in 0..3334 {
                churn(&comm, round).await;
            }
            comm.barrier_async().await.unwrap();
            held.push(BYTES.get().0 - BYTES.get().1);
        }
        held[1] - held[0]
    });
    // The record of closed groups swings within its bound. A leak of 8 bytes a group would show.
    let growth = report.unwrap().results[0];
    assert!(growth < 200_000, "{growth} bytes");
}

#[test]
fn a_steady_ping_pong_allocates_nothing() {
    let comms = Communicator::threads(2, &Options::default()).unwrap();
    let play = |comm: &Communicator| {
        let (other, mut ball) = (1 - comm.rank(), [0u64; 64]);
        let mut rally = |strokes| {
            let before = BYTES.get().0;
            for stroke in 0..strokes {
                match stroke % 2 == comm.rank() {
                    true => comm.send(&ball, other, 0).unwrap(),
                    false => drop(comm.receive(&mut ball, other, 0).unwrap()),
                }
            }
            BYTES.get().0 - before
        };
        rally(2000);
        // A thread that loses its core finds that a message was set aside for it meanwhile.
        (0..20).map(|_| rally(200)).min()
    };
    std::thread::scope(|scope| {
        for thread in [0, 1].map(|rank| &comms[rank]).map(|comm| scope.spawn(|| play(comm))) {
            assert_eq!(thread.join().unwrap(), Some(0));
        }
    });
}
