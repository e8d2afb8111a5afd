//! One-sided calls: on the simulator along each kind of path, and then on real links.

mod layout;

use std::time::Duration;

use allfold::sim::{Fabric, Fault, Simulation, inject, now, sleep};
use allfold::{Backend, Communicator, ErrorKind, Signal, SymmetricHeap, Until};
use futures_lite::future::block_on;

use crate::harness::{on_processes, on_threads, options, peak_resident_bytes};
use crate::messages::pattern;

const SECOND: Duration = Duration::from_secs(1);
/// Around a word, a cell, a staging slot, a frame and all the slots together.
const LENGTHS: [usize; 9] = [0, 1, 8, 609, 32_768, 32_769, 65_537, 300_000, 1_200_003];
const ROOM: usize = 1_200_100;

/// Four ranks that map each other, use the network's transfers, serve each other, or mix those.
fn clusters(seeds: u64) -> impl Iterator<Item = Simulation> {
    let kinds = [(4, true), (1, true), (2, true), (1, false), (2, false)];
    (0..seeds).flat_map(move |seed| {
        kinds.map(|(ranks_per_node, has_rdma)| {
            let mut fabric = Fabric::default();
            (fabric.ranks_per_node, fabric.between_nodes.has_rdma) = (ranks_per_node, has_rdma);
            Simulation::new(4).seed(seed).fabric(fabric).options(options())
        })
    })
}

/// Each rank puts to one rank and reads what a third has put, from ordinary and registered buffers.
async fn put_and_get_every_length(comm: &Communicator) -> allfold::Result<()> {
    let (rank, size) = (comm.rank(), comm.size());
    let heap = comm.symmetric_heap_async(ROOM).await?;
    let whole = heap.allocate::<u8>(ROOM)?;
    for (round, len) in LENGTHS.into_iter().enumerate() {
        let (to, owner) = ((rank + round) % size, (rank + 1) % size);
        let writer = (owner + size - round % size) % size;
        let before = heap.get_async(vec![0; ROOM], whole, owner).await?;
        heap.barrier_async().await?;

        let (data, target) = (pattern(rank + round, len), whole.slice(round..ROOM)?);
        let mut registered = comm.allocate::<u8>(len)?;
        registered.copy_from_slice(&data);
        // The source may be reused as soon as it is handed back.
        match (rank + round) % 2 {
            0 => heap.put_async(data, target, to).await?.fill(0xee),
            _ => heap.put_async(registered, target, to).await?.fill(0xee),
        }
        heap.barrier_async().await?;

        let mut expected = before;
        expected[round..][..len].copy_from_slice(&pattern(writer + round, len));
        let after = heap.get_async(comm.allocate::<u8>(ROOM)?, whole, owner).await?;
        assert!(after[..] == expected, "{len} bytes from rank {writer} on rank {owner}");
    }
    heap.close_async().await
}

/// All ranks draw tickets from the last rank, and add to a total there under a lock.
async fn count_and_lock(comm: &Communicator) -> allfold::Result<()> {
    const ROUNDS: u64 = 10;
    let heap = comm.symmetric_heap_async(256).await?;
    let [tickets, lock, total] = [(); 3].map(|()| heap.allocate::<u64>(1).unwrap());
    let (host, own, mut drawn) = (comm.size() - 1, comm.rank() as u64 + 1, 0);
    for _ in 0..ROUNDS {
        drawn |= 1 << heap.fetch_add_async(tickets, host, 1).await?;
        while heap.compare_swap_async(lock, host, 0, own).await? != 0 {}
        let [so_far] = heap.get_async([0], total, host).await?;
        heap.put_async([so_far + own], total, host).await?;
        heap.fence()?;
        assert_eq!(heap.compare_swap_async(lock, host, own, 0).await?, own);
    }
    heap.barrier_async().await?;
    let size = comm.size() as u64;
    assert_eq!(heap.get_async([0], total, host).await?, [ROUNDS * size * (size + 1) / 2]);
    let all_drawn = comm.all_reduce_async([drawn], allfold::Op::Sum).await?;
    assert_eq!(all_drawn, [(1u64 << (ROUNDS * size)) - 1], "each ticket is drawn once");
    heap.close_async().await
}

/// A token with data goes around the ranks, by signals alone.
async fn pass_data_by_signals(comm: &Communicator) -> allfold::Result<()> {
    let (rank, size) = (comm.rank(), comm.size());
    let heap = comm.symmetric_heap_async(2 * ROOM).await?;
    let (inbox, arrived) = (heap.allocate::<u8>(ROOM)?, heap.allocate::<u64>(1)?);
    for (lap, len) in (1..).zip(LENGTHS) {
        let signal = if lap % 2 == 0 { Signal::Add(1) } else { Signal::Set(lap) };
        let pass =
            || heap.put_signal_async(pattern(rank, len), inbox, (rank + 1) % size, arrived, signal);
        if rank == 0 {
            pass().await?;
        }
        assert_eq!(heap.wait_until_async(arrived, Until::AtLeast(lap)).await?, lap);
        let received = heap.get_async(vec![0; len], inbox, rank).await?;
        assert!(received == pattern((rank + size - 1) % size, len), "{len} bytes");
        if rank != 0 {
            pass().await?;
        }
    }
    heap.close_async().await
}

pub async fn make_every_call(comm: Communicator) {
    put_and_get_every_length(&comm).await.unwrap();
    count_and_lock(&comm).await.unwrap();
    pass_data_by_signals(&comm).await.unwrap();
}

#[test]
fn every_call_on_every_path() {
    for simulation in clusters(3) {
        simulation.run(make_every_call).unwrap();
    }
}

#[test]
fn every_call_between_processes() {
    on_processes([1, 3], |_| {
        for backend in [Backend::Shm, Backend::Tcp] {
            block_on(make_every_call(Communicator::join(&options().backend(backend)).unwrap()));
        }
    });
}

#[test]
fn a_rank_that_cannot_register_its_heap_serves_it() {
    let simulation = Simulation::new(4).options(options().log(allfold::LogLevel::Off));
    simulation.fault(Fault::refuse_memory(1)).run(make_every_call).unwrap();
}

/// Whether rank 1 finds the first put's data once it has seen one of two signals.
fn first_put_is_there(seed: u64, is_fenced: bool) -> bool {
    let report = Simulation::new(2).seed(seed).run(|comm| async move {
        let heap = comm.symmetric_heap_async(256).await.unwrap();
        let (data, count) = (heap.allocate::<u32>(2).unwrap(), heap.allocate(1).unwrap());
        let mut first = [1];
        if comm.rank() == 0 {
            for index in 0..2 {
                let target = data.at(index).unwrap();
                heap.put_signal_async([1], target, 1, count, Signal::Add(1)).await.unwrap();
                if is_fenced {
                    heap.fence().unwrap();
                }
            }
        } else {
            heap.wait_until_async(count, Until::AtLeast(1)).await.unwrap();
            first = heap.get_async([0], data, 1).await.unwrap();
        }
        heap.close_async().await.unwrap();
        first == [1]
    });
    report.unwrap().results[1]
}

#[test]
fn the_simulator_exposes_a_program_that_assumes_signals_come_in_order() {
    assert!((0..200).any(|seed| !first_put_is_there(seed, false)));
    assert!((0..200).all(|seed| first_put_is_there(seed, true)));
}

#[test]
fn a_target_that_never_calls_in_is_served() {
    for backend in [Backend::Shm, Backend::Tcp] {
        let barrier = std::sync::Barrier::new(2);
        on_threads(2, &options().backend(backend), |comm| {
            let heap = comm.symmetric_heap(4096).unwrap();
            let words = heap.allocate::<u64>(4).unwrap();
            if comm.rank() == 0 {
                heap.put(&[5, 6, 7, 8], words, 1).unwrap();
                heap.quiet().unwrap();
                assert_eq!(heap.fetch_add(words.at(1).unwrap(), 1, u64::MAX), Ok(6));
                assert_eq!(heap.compare_swap(words.at(2).unwrap(), 1, 7, 70), Ok(7));
                assert_eq!(heap.compare_swap(words.at(3).unwrap(), 1, 7, 80), Ok(8));
                let mut read = [0; 4];
                heap.get(&mut read, words, 1).unwrap();
                assert_eq!(read, [5, 5, 70, 8]);
            }
            barrier.wait();
            // SAFETY: no rank makes another call on the array.
            let own = unsafe { &*heap.local(words).unwrap() };
            assert_eq!(own, [[0; 4], [5, 5, 70, 8]][comm.rank()]);
            heap.close().unwrap();
        });
    }
}

#[test]
fn what_lies_out_of_range_is_refused_and_the_heap_still_works() {
    on_threads(2, &options(), |comm| {
        let (heap, other) = (comm.symmetric_heap(100).unwrap(), comm.symmetric_heap(100).unwrap());
        let (array, word) = (heap.allocate::<u32>(10).unwrap(), heap.allocate::<u64>(1).unwrap());
        let no_word = word.slice(1..1).unwrap();
        let refusals = [
            (heap.put(&[0; 11], array, 1), "11 elements reach outside an array of 10"),
            (heap.get(&mut [0; 3], array.slice(8..10).unwrap(), 1), "outside an array of 2"),
            (heap.put(&[0], array, 2), "there is no rank 2"),
            (heap.put_signal(&[1], array, 1, no_word, Signal::Add(1)), "outside an array of 0"),
            (heap.fetch_add(no_word, 1, 1).map(drop), "outside an array of 0"),
            (heap.wait_until(no_word, Until::Equal(0)).map(drop), "outside an array of 0"),
            (other.put(&[0], array, 1), "another heap"),
            (array.slice(5..11).map(drop), "none at 5..11"),
            (array.at(usize::MAX).map(drop), "has none at"),
        ];
        for (result, words) in refusals {
            let error = result.unwrap_err();
            assert!(
                error.kind() == ErrorKind::InvalidArgument && error.to_string().contains(words),
                "{error}"
            );
        }
        for len in [1, usize::MAX] {
            assert_eq!(heap.allocate::<u8>(len).unwrap_err().kind(), ErrorKind::OutOfMemory);
        }
        heap.barrier().unwrap();
        assert_eq!(heap.get_async([9; 10], array, 1).wait().unwrap(), [0; 10]);

        let error = comm.symmetric_heap(64 + comm.rank()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
        assert_eq!(comm.symmetric_heap(usize::MAX).unwrap_err().kind(), ErrorKind::OutOfMemory);
        heap.close().unwrap();
    });
}

async fn heap_with_a_word(comm: &Communicator) -> (SymmetricHeap, allfold::Symmetric<u64>) {
    let heap = comm.symmetric_heap_async(8).await.unwrap();
    let word = heap.allocate(1).unwrap();
    sleep(SECOND).await;
    (heap, word)
}

#[test]
fn every_waiter_names_a_rank_that_crashes() {
    for simulation in clusters(4) {
        let report = simulation.run(|comm| async move {
            let (heap, word) = heap_with_a_word(&comm).await;
            if comm.rank() == 2 {
                inject(Fault::crash(2)).await;
            }
            let error = heap.wait_until_async(word, Until::NotEqual(0)).await.unwrap_err().error;
            assert_eq!((error.kind(), error.blamed()), (ErrorKind::PeerLost, &[2][..]), "{error}");
            assert!(now() < 2 * SECOND);
            assert!(heap.put_async([1], word, 0).await.is_err(), "a failed heap stays failed");
        });
        assert_eq!(report.unwrap().stopped, [2]);
    }
}

#[test]
fn a_rank_that_drops_the_heap_fails_no_wait() {
    for simulation in clusters(4) {
        let run = simulation.run(|comm| async move {
            let (heap, word) = heap_with_a_word(&comm).await;
            match comm.rank() {
                0 => assert_eq!(heap.wait_until_async(word, Until::Equal(7)).await.unwrap(), 7),
                2 => {
                    sleep(SECOND).await;
                    heap.put_signal_async([], word, 0, word, Signal::Set(7)).await.unwrap();
                }
                _ => {}
            }
        });
        run.unwrap();
    }
}

#[test]
fn closing_ends_a_wait_that_was_left_behind() {
    let report = Simulation::new(2).run(|comm| async move {
        let (heap, word) = heap_with_a_word(&comm).await;
        let wait = heap.wait_until_async(word, Until::Equal(1));
        heap.close_async().await.unwrap();
        wait.await.unwrap_err().error.kind()
    });
    assert_eq!(report.unwrap().results, [ErrorKind::Aborted; 2]);
}

#[test]
fn a_call_across_a_cut_link_and_a_wait_in_vain_meet_the_deadline() {
    for simulation in clusters(1).skip(1) {
        let run = simulation.options(options().timeout(2 * SECOND)).run(|comm| async move {
            let (heap, word) = heap_with_a_word(&comm).await;
            if comm.rank() == 0 {
                inject(Fault::cut_link(0, 3)).await;
                let error = heap.get_async([0], word, 3).await.unwrap_err().error;
                assert_eq!(
                    (error.kind(), error.blamed()),
                    (ErrorKind::Deadline, &[0, 3][..]),
                    "{error}"
                );
            }
            sleep(5 * SECOND).await;
        });
        run.unwrap();
    }
    let run = Simulation::new(1).options(options().timeout(SECOND)).run(|comm| async move {
        let (heap, word) = heap_with_a_word(&comm).await;
        heap.wait_until_async(word, Until::AtLeast(1)).await.unwrap_err().error.to_string()
    });
    assert!(run.unwrap().results[0].contains("waited 1s for a word to be AtLeast(1)"));
}

#[test]
fn closing_a_heap_frees_it() {
    on_processes([2], |_| {
        let comm = Communicator::join(&options()).unwrap();
        let data = vec![1u8; 8 << 20];
        for _ in 0..40 {
            let heap = comm.symmetric_heap(data.len()).unwrap();
            heap.put(&data, heap.allocate(data.len()).unwrap(), comm.rank()).unwrap();
            heap.close().unwrap();
        }
        assert!(peak_resident_bytes() < 100 << 20);
    });
}
