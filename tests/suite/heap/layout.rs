//! Ranks that allocate different arrays are told so before any byte is touched.

use allfold::sim::sleep;
use allfold::{Backend, Error, ErrorKind, Result, Signal, Symmetric, SymmetricHeap, Until};

use super::{SECOND, clusters};
use crate::harness::{on_threads, options};

/// Each rank's first array, with rank 3's in another order, type or length.
fn first_array(heap: &SymmetricHeap, is_odd: bool, way: usize) -> Result<Symmetric<u64>> {
    match (is_odd, way % 3) {
        (true, 0) => heap.allocate::<u64>(16).and_then(|_| heap.allocate(8)),
        (true, 1) => heap.allocate::<f64>(8).and_then(|_| heap.allocate(16)),
        (true, _) => heap.allocate(7),
        (false, _) => heap.allocate(8).and_then(|it| heap.allocate::<u64>(16).map(|_| it)),
    }
}

/// Reads this rank's memory, which works even after the heap has failed.
fn is_untouched(heap: &SymmetricHeap, array: Symmetric<u64>, offset: usize) -> bool {
    // SAFETY: the heap has 4,096 bytes, and no rank makes a call any more.
    let start = unsafe { heap.local(array).unwrap().cast::<u8>().sub(offset) };
    // SAFETY: as above.
    unsafe { std::slice::from_raw_parts(start, 4096) }.iter().all(|&byte| byte == 0)
}

#[track_caller]
fn assert_mismatch(error: Error, words: &str) {
    assert!(error.kind() == ErrorKind::Mismatch && error.to_string().contains(words), "{error}");
}

#[test]
fn no_call_reaches_an_array_that_differs() {
    for (simulation, case) in clusters(1).flat_map(|it| (0..12).map(move |n| (it.clone(), n))) {
        let run = simulation.run(|comm| async move {
            let heap = comm.symmetric_heap_async(4096).await.unwrap();
            let array = first_array(&heap, comm.rank() == 3, case).unwrap();
            sleep(SECOND).await;
            if comm.rank() == 2 {
                let result: Result<()> = match case / 3 {
                    0 => heap.put_async([1; 7], array, 3).await.map(drop).map_err(Into::into),
                    1 => heap.get_async([1], array, 3).await.map(drop).map_err(Into::into),
                    2 => heap.fetch_add_async(array, 3, 1).await.map(drop).map_err(Into::into),
                    _ => (heap.put_signal_async([], array, 3, array, Signal::Set(1)).await)
                        .map(drop)
                        .map_err(Into::into),
                };
                let error = result.unwrap_err();
                assert_eq!(error.blamed(), [2, 3]);
                assert_mismatch(error, "array #1 is u64 x 8 on rank 2, but");
            }
            sleep(SECOND).await;
            assert_mismatch(heap.barrier_async().await.unwrap_err(), "same order");
            assert!(comm.rank() != 3 || is_untouched(&heap, array, [128, 64, 0][case % 3]));
        });
        run.unwrap();
    }
}

#[test]
fn a_barrier_a_close_and_a_drop_each_compare_the_arrays() {
    for simulation in clusters(2) {
        for closes in [false, true] {
            let run = simulation.run(|comm| async move {
                let heap = comm.symmetric_heap_async(4096).await?;
                first_array(&heap, comm.rank() == 3, 0)?;
                if closes { heap.close_async().await } else { heap.barrier_async().await }
            });
            run.unwrap().results.into_iter().for_each(|it| assert_mismatch(it.unwrap_err(), "#1"));
        }
        let run = simulation.run(|comm| async move {
            let heap = comm.symmetric_heap_async(4096).await.unwrap();
            sleep(SECOND).await;
            // Another rank's drop may come first, and then this call tells.
            first_array(&heap, comm.rank() == 3, 1).is_err()
        });
        match run {
            Ok(report) => assert!(report.results.contains(&true)),
            Err(error) => assert_mismatch(error, "f64 x 8 on rank 3"),
        }
        let run = simulation.run(|comm| async move {
            let heap = comm.symmetric_heap_async(4096).await?;
            (0..1 + comm.rank() / 3).try_for_each(|_| heap.allocate::<u8>(1).map(drop))?;
            heap.close_async().await
        });
        for result in run.unwrap().results {
            assert_mismatch(result.unwrap_err(), "number of arrays is 1 on ranks 0-2, but 2 on");
        }
    }
}

#[test]
fn a_put_may_come_before_its_target_allocates_the_same_array_and_no_other() {
    for simulation in clusters(2) {
        for len in [8, 9] {
            let run = simulation.run(|comm| async move {
                let heap = comm.symmetric_heap_async(4096).await?;
                if comm.rank() == 0 {
                    heap.put_async([7u64; 8], heap.allocate(8)?, 3).await?;
                }
                heap.barrier_async().await?;
                comm.barrier_async().await?;
                let mut first = [7];
                if comm.rank() == 3 {
                    first = heap.get_async([0u64], heap.allocate(len)?, 3).await?;
                }
                Ok::<_, Error>(first)
            });
            match run.unwrap().results.remove(3) {
                Ok(first) => assert_eq!((first, len), ([7], 8)),
                Err(error) => assert_mismatch(error, "u64 x 8 on rank 0, but u64 x 9 on rank 3"),
            }
        }
    }
}

#[test]
fn a_mapped_rank_that_has_dropped_its_heap_can_still_be_read() {
    let run = clusters(1).next().unwrap().run(|comm| async move {
        let heap = comm.symmetric_heap_async(64).await.unwrap();
        let word = heap.allocate::<u64>(1).unwrap();
        heap.put_async([comm.rank() as u64], word, comm.rank()).await.unwrap();
        if comm.rank() == 0 {
            sleep(5 * SECOND).await;
            assert_eq!(heap.get_async([0], word, 2).await.unwrap(), [2]);
        }
        drop(heap);
        sleep(10 * SECOND).await;
    });
    run.unwrap();
}

#[test]
fn arrays_are_compared_once() {
    let bytes_sent = |puts| {
        let run = clusters(1).next().unwrap().quiet().run(|comm| async move {
            let heap = comm.symmetric_heap_async(1 << 20).await.unwrap();
            // More than one message holds.
            let arrays = Vec::from_iter((0..3000).map(|_| heap.allocate::<u64>(1).unwrap()));
            for &array in &arrays[..puts] {
                heap.put_async([1], array, (comm.rank() + 2) % 4).await.unwrap();
            }
            sleep(SECOND).await;
            heap
        });
        run.unwrap().bytes_sent
    };
    assert_eq!(bytes_sent(1), bytes_sent(3000));
}

#[test]
fn real_ranks_are_told_too() {
    for backend in [Backend::Shm, Backend::Tcp] {
        on_threads(2, &options().backend(backend), |comm| {
            let heap = comm.symmetric_heap(4096).unwrap();
            let array = first_array(&heap, comm.rank() == 1, 0).unwrap();
            comm.barrier().unwrap();
            let result = match comm.rank() {
                0 => heap.put(&[1; 8], array, 1),
                _ => heap.wait_until(array, Until::NotEqual(0)).map(drop),
            };
            assert_mismatch(result.unwrap_err(), "array #1");
            assert!(is_untouched(&heap, array, 128 * comm.rank()));
        });
    }
}
