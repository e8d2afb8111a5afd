//! A repeated blocking call allocates nothing, on any thread.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering};

use allfold::{Algorithm, Backend, Communicator, Op, Options, Source, Tag};
use allfold_test_support::keep_to_cores;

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

/// A multiple of every rank count here.
const LONGEST: usize = 6 << 17;

/// Every even collective, at several lengths, in place and out of place.
fn collectives(comm: &Communicator, data: &mut [f32], other: &mut [f32]) -> allfold::Result<()> {
    for len in [0, 6, 1002, 42_000, LONGEST] {
        let (data, other, block) = (&mut data[..len], &mut other[..len], len / comm.size());
        comm.all_reduce(&mut *data, Op::Max)?;
        comm.all_reduce((&*data, &mut *other), Op::ScaledSum(0.5))?;
        comm.reduce(&mut *data, Op::Max, 1)?;
        comm.reduce((&*data, &mut *other), Op::Average, 1)?;
        comm.reduce_scatter(&mut *data, Op::Max)?;
        comm.reduce_scatter((&*data, &mut other[..block]), Op::Sum)?;
        comm.all_gather(&mut *data)?;
        comm.all_gather((&data[..block], &mut *other))?;
        comm.gather(&mut *data, 0)?;
        comm.gather((&data[..block], &mut *other), 0)?;
        comm.scatter(&mut *data, 1)?;
        comm.scatter((&*data, &mut other[..block]), 1)?;
        comm.broadcast(&mut *data, 0)?;
        comm.broadcast((&*data, &mut *other), 0)?;
        comm.all_to_all(&mut *data)?;
        comm.all_to_all((&*data, &mut *other))?;
        comm.barrier()?;
    }
    Ok(())
}

/// Between two ranks, with each kind of receive.
fn ping_pong(comm: &Communicator, data: &mut [f32], _: &mut [f32]) -> allfold::Result<()> {
    let other = 1 - comm.rank();
    for len in [0, 6, 42_000, LONGEST] {
        for (from, tag) in [(other.into(), 0.into()), (Source::Any, Tag::Any)] {
            for sender in 0..2 {
                match comm.rank() == sender {
                    true => comm.send(&data[..len], other, 0)?,
                    false => _ = comm.receive(&mut data[..len], from, tag)?,
                }
            }
        }
    }
    Ok(())
}

type Calls = fn(&Communicator, &mut [f32], &mut [f32]) -> allfold::Result<()>;

/// The allocations of the whole process while every rank repeats its calls.
fn count(calls: Calls, ranks: usize, options: &Options, shared: bool) -> usize {
    let comms = Communicator::threads(ranks, options).unwrap();
    let (barrier, spoiled) = (Barrier::new(ranks), AtomicUsize::new(0));
    std::thread::scope(|scope| {
        let run = |comm: &Communicator| {
            let mut private = vec![1.0f32; 2 * LONGEST];
            let mut allocated = comm.allocate::<f32>(2 * LONGEST).unwrap();
            let memory = if shared { &mut allocated[..] } else { &mut private[..] };
            let (data, other) = memory.split_at_mut(LONGEST);
            let mut repeat = |times| (0..times).for_each(|_| calls(comm, data, other).unwrap());
            repeat(3);
            // A pool that grows, or a probe after a long wait, spoils a try. A call would spoil all.
            let (mut spoiled_seen, mut allocations) = (0, 0);
            for _ in 0..20 {
                barrier.wait();
                let before = ALLOCATIONS.load(Ordering::Relaxed);
                repeat(2);
                allocations = ALLOCATIONS.load(Ordering::Relaxed) - before;
                spoiled.fetch_add((allocations > 0).into(), Ordering::Relaxed);
                barrier.wait();
                match spoiled.load(Ordering::Relaxed) {
                    now if now == spoiled_seen => break,
                    now => spoiled_seen = now,
                }
            }
            allocations
        };
        let threads: Vec<_> = comms.iter().map(|comm| scope.spawn(move || run(comm))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).sum()
    })
}

#[test]
fn a_repeated_call_allocates_nothing() {
    assert!(ALLOCATIONS.load(Ordering::Relaxed) > 0, "the counter counts");
    for backend in [Backend::Shm, Backend::Tcp] {
        let options = Options::default().backend(backend);
        assert_eq!(count(ping_pong, 2, &options, false), 0, "{backend}, messages");
        for ranks in [2, 3] {
            for shared in [false, true] {
                assert_eq!(
                    count(collectives, ranks, &options, shared),
                    0,
                    "{backend}, {ranks} ranks, {shared}"
                );
            }
            for algorithm in [Algorithm::Ring, Algorithm::RecursiveDoubling] {
                let options = options.clone().algorithm(algorithm);
                assert_eq!(
                    count(collectives, ranks, &options, false),
                    0,
                    "{backend}, {ranks} ranks, {algorithm}"
                );
            }
        }
    }

    // On one core, a reply comes as soon as its sender waits for anything.
    keep_to_cores(1);
    for backend in [Backend::Shm, Backend::Tcp] {
        let options = Options::default().backend(backend);
        assert_eq!(count(ping_pong, 2, &options, false), 0, "{backend}, messages on one core");
    }
}
