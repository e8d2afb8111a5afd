//! Failures and bad calls on simulated GPUs. A kernel that touches freed memory panics there.

use std::time::Duration;

use allfold::gpu::GpuOptions;
use allfold::sim::{self, Fault, Gpu, Simulation};
use allfold::{Call, DataType, Error, ErrorKind, Op, RawBuffer};

use super::simulated::Cluster;
use crate::cases::hash;
use crate::harness::{is_full, options};

const TIMEOUT: Duration = Duration::from_secs(2);

fn impatient(cluster: Cluster, seed: u64) -> Simulation {
    cluster.simulation(seed).options(options().timeout(TIMEOUT))
}

#[track_caller]
fn assert_error(error: &Error, kind: ErrorKind, words: &str) {
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

#[derive(Debug, Clone, Copy)]
enum Mishap {
    Crash,
    Abort,
    /// It freezes past the timeout, and then goes on with what it was doing.
    Pause,
}

#[test]
fn a_failed_group_releases_its_streams_and_no_kernel_outlives_its_buffers() {
    for seed in 0..if is_full() { 6000 } else { 600 } {
        let cluster = Cluster::each_way(3)[seed as usize % 4];
        let mishap = [Mishap::Crash, Mishap::Abort, Mishap::Pause][seed as usize / 4 % 3];
        let victim = hash(seed, 0, 0) as usize % 3;
        let moment = Duration::from_nanos(hash(seed, 0, 1) % 400_000);
        let errors = cluster.run(impatient(cluster, seed), move |comm, gpu, stream| async move {
            comm.barrier_async().await.unwrap();
            // Every rank has left the barrier by then.
            sim::sleep(Duration::from_millis(10) - sim::now()).await;
            let calls = (0..60).map(|_| {
                let mut data = gpu.allocate::<u32>(500).unwrap();
                stream.write(&mut data, &[1; 500]);
                (comm.all_reduce_on(&stream, &mut data, Op::Sum).unwrap(), stream.read(&data))
            });
            let calls: Vec<_> = calls.collect();
            if comm.rank() == victim {
                sim::sleep(moment).await;
                match mishap {
                    Mishap::Crash => sim::inject(Fault::crash(victim)).await,
                    Mishap::Abort => comm.abort("enough"),
                    Mishap::Pause => sim::inject(Fault::freeze(victim).lasting(3 * TIMEOUT)).await,
                }
            }
            let mut failure = None;
            for (call, sums) in calls {
                match (call.await, sums.await) {
                    (Ok(()), sums) => assert!(failure.is_none() && sums == [3; 500], "seed {seed}"),
                    (Err(error), _) => failure = Some(error),
                }
            }
            assert!(comm.barrier_on(&stream).is_err());
            failure.expect("some call has failed")
        });
        // A rank that wakes to find the others gone may never hear why.
        let sleeper = matches!(mishap, Mishap::Pause).then_some(victim);
        for (_, error) in errors.iter().enumerate().filter(|&(rank, _)| Some(rank) != sleeper) {
            assert_eq!(error.blamed(), [victim], "seed {seed}, {mishap:?}: {error}");
        }
    }
}

#[test]
fn a_stuck_stream_is_named() {
    for cluster in Cluster::each_way(3) {
        let errors = cluster.run(impatient(cluster, 0), |comm, gpu, stream| async move {
            let mut data = gpu.allocate::<f32>(8).unwrap();
            stream.delay(10 * TIMEOUT * u32::from(comm.rank() == 1));
            let error = comm.all_reduce_on(&stream, &mut data, Op::Sum).unwrap().await.unwrap_err();
            assert!(sim::now() < 2 * TIMEOUT);
            stream.synchronize().await;
            error
        });
        for error in errors {
            assert_error(&error, ErrorKind::Deadline, "the stream of rank 1 has not reached");
            assert_eq!(error.blamed(), [1]);
        }
    }
}

#[test]
fn a_rank_that_calls_on_other_memory_or_with_other_counts_is_named() {
    for cluster in Cluster::each_way(3) {
        let errors = cluster.run(cluster.simulation(0), |comm, gpu, stream| async move {
            let mut data = gpu.allocate::<f32>(8).unwrap();
            match comm.rank() {
                2 => comm.all_reduce_async([0f32; 8], Op::Sum).await.unwrap_err().error,
                _ => comm.all_reduce_on(&stream, &mut data, Op::Sum).unwrap().await.unwrap_err(),
            }
        });
        assert_error(&errors[0], ErrorKind::Mismatch, "all_reduce(sum, f32 x 8) on GPU memory");
        assert!(errors.iter().all(|error| error.blamed() == [2]));

        let errors = cluster.run(cluster.simulation(0), |comm, gpu, stream| async move {
            let sent = [2, if comm.rank() == 2 { 3 } else { 2 }, 2];
            let input = gpu.allocate::<u8>(sent.iter().sum()).unwrap();
            let mut output = gpu.allocate(6).unwrap();
            let call = Call::all_to_all().counts(&sent).receive_counts(&[2; 3]);
            let first = comm.enqueue(&stream, &call, (&input, &mut output)).unwrap().await;
            first.and(comm.barrier_async().await.map_err(Error::from)).unwrap_err()
        });
        assert_error(&errors[1], ErrorKind::Mismatch, "disagree on the length of a block");
        assert_eq!(errors[1].blamed(), [1, 2]);
    }
}

#[test]
fn a_message_fails_with_its_group_or_its_peer() {
    for cluster in Cluster::each_way(4) {
        let errors = cluster.run(cluster.simulation(0), |comm, gpu, stream| async move {
            let mut data = gpu.allocate::<u8>(comm.rank()).unwrap();
            let call = match comm.rank() {
                0 => comm.receive_on(&stream, &mut data, 1),
                1 => {
                    sim::sleep(TIMEOUT).await;
                    comm.abort("enough");
                    return comm.send_on(&stream, &data, 0).unwrap_err();
                }
                // A short send that is staged ends before its receive, so it may miss the fault.
                2 => {
                    _ = comm.send_on(&stream, &data, 3).unwrap().await;
                    comm.receive_on(&stream, &mut data, 1)
                }
                _ => comm.receive_on(&stream, &mut data, 2),
            };
            let error = call.unwrap().await.unwrap_err();
            stream.synchronize().await;
            error
        });
        assert_error(&errors[0], ErrorKind::Aborted, "rank 0: receive from rank 1 on group");
        assert_error(&errors[1], ErrorKind::Aborted, "enough");
        assert_eq!([errors[0].blamed(), errors[1].blamed()], [[1]; 2]);
        assert_error(&errors[3], ErrorKind::Mismatch, "u8 x 2");
        assert_eq!(errors[3].blamed(), [2, 3]);
    }
}

#[test]
fn bad_calls_are_refused_and_the_group_goes_on() {
    let report = Simulation::new(2).ranks_per_node(2).run(|comm| async move {
        let gpu = Gpu::open(&comm, comm.rank());
        let (stream, mut data) = (gpu.stream(), gpu.allocate_managed::<u32>(1000).unwrap());
        let invalid = |error: Error, words| assert_error(&error, ErrorKind::InvalidArgument, words);
        invalid(comm.barrier_on(&stream).unwrap_err(), "must call attach_gpu");
        comm.attach_gpu_async(&gpu, &GpuOptions::default()).await.unwrap();
        let again = comm.attach_gpu_async(&gpu, &GpuOptions::default()).await;
        invalid(again.unwrap_err(), "has a GPU already");

        let mut on_host = [0u32; 4];
        for (start, len) in [(on_host.as_mut_ptr().cast(), 4), (data.address(), 1001)] {
            // SAFETY: the call is refused before it touches anything.
            let raw = unsafe { RawBuffer::new(start, len, DataType::U32) };
            invalid(
                comm.all_reduce_on(&stream, raw, Op::Sum).unwrap_err(),
                "not memory of this GPU",
            );
        }
        invalid(comm.send_on(&stream, &data, 2).unwrap_err(), "there is no rank 2");
        invalid(comm.send_on(&stream, &data, comm.rank()).unwrap_err(), "to itself");
        gpu.limit_memory(5000);
        let full = comm.all_reduce_on(&stream, &mut data, Op::Sum).unwrap_err();
        assert_error(&full, ErrorKind::OutOfMemory, "no room for 4000 bytes");

        gpu.limit_memory(usize::MAX);
        stream.write(&mut data, &[1; 1000]);
        comm.all_reduce_on(&stream, &mut data, Op::Sum).unwrap();
        assert_eq!(stream.read(&data).await, [2; 1000]);
    });
    report.unwrap();
}

#[test]
fn a_rank_without_a_usable_gpu_is_named_by_all() {
    let report = Simulation::new(3).run(|comm| async move {
        let gpu = Gpu::open(&comm, 0);
        gpu.limit_memory(if comm.rank() == 1 { 0 } else { usize::MAX });
        let error = comm.attach_gpu_async(&gpu, &GpuOptions::default()).await.unwrap_err();
        comm.barrier_async().await.unwrap();
        error
    });
    let errors = report.unwrap().results;
    assert_error(&errors[0], ErrorKind::Unavailable, "rank 1 could not set up a GPU");
    assert_error(&errors[1], ErrorKind::OutOfMemory, "no room");
    assert!(errors.iter().all(|error| error.blamed() == [1]));
}
