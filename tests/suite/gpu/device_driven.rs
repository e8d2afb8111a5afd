//! What sets calls apart whose kernels need no host, on simulated GPUs.

use std::time::Duration;

use allfold::gpu::GpuOptions;
use allfold::sim::{self, Fault, Gpu};
use allfold::{ErrorKind, Op};

use super::cluster::{Cluster, Network};
use crate::cases::hash;
use crate::harness::options;

fn own_gpus(ranks: usize) -> Cluster {
    Cluster::hosts(ranks, ranks, Network::WithoutRdma)
}

#[test]
fn after_the_first_call_no_rank_sends_a_frame() {
    let bytes_sent = |calls: u32| {
        let cluster = own_gpus(4);
        let report = cluster.simulation(0).run(move |comm| async move {
            let (gpu, stream) = cluster.attach(&comm).await;
            let [mut short, mut long] = [5, 50_000].map(|len| gpu.allocate::<u32>(len).unwrap());
            for _ in 0..calls {
                comm.all_reduce_on(&stream, &mut short, Op::Sum).unwrap();
                comm.all_gather_on(&stream, &mut long).unwrap().await.unwrap();
            }
        });
        report.unwrap().bytes_sent.into_iter().max().unwrap()
    };
    // At its end a rank reports the calls that it remembers, which are as many in both.
    assert!(bytes_sent(300) < bytes_sent(150) + 150);
}

#[test]
fn short_calls_of_any_length_stay_right_past_a_wipe_of_their_slots() {
    let cluster = own_gpus(2);
    cluster.run(cluster.simulation(0), |comm, gpu, stream| async move {
        let mut buffers = [1, 2, 9, 300].map(|len| (gpu.allocate::<u32>(len).unwrap(), len));
        for step in 0..66_000 {
            let (data, len) = &mut buffers[hash(1, 0, step) as usize % 4];
            stream.delay(Duration::from_nanos(hash(2, comm.rank(), step) % 20_000));
            stream.write(data, &vec![step as u32; *len]);
            comm.all_reduce_on(&stream, &mut *data, Op::Sum).unwrap();
            assert_eq!(stream.read(data).await, vec![2 * step as u32; *len]);
        }
    });
}

#[test]
fn calls_on_different_streams_keep_the_order_in_which_they_were_made() {
    for seed in 0..20 {
        let cluster = own_gpus(3);
        cluster.run(cluster.simulation(seed), move |comm, gpu, _| async move {
            let reads = (0..6).map(|nth| {
                let (stream, mut data) = (gpu.stream(), gpu.allocate::<u32>(40).unwrap());
                stream.delay(Duration::from_micros(hash(seed, comm.rank(), nth) % 500));
                stream.write(&mut data, &[nth as u32; 40]);
                comm.all_reduce_on(&stream, &mut data, Op::Sum).unwrap();
                stream.read(&data)
            });
            for (nth, read) in (0..).zip(Vec::from_iter(reads)) {
                assert_eq!(read.await, [3 * nth; 40], "seed {seed}");
            }
        });
    }
}

#[test]
fn kernels_name_a_mismatch_a_lost_rank_and_a_stalled_stream() {
    let timeout = Duration::from_secs(2);
    for (seed, kind) in
        (0..60).zip([ErrorKind::Mismatch, ErrorKind::PeerLost, ErrorKind::Deadline].repeat(20))
    {
        let (cluster, len) = (own_gpus(4), [3, 30_000][seed as usize % 2]);
        let simulation = cluster.simulation(seed).options(options().timeout(timeout));
        let errors = cluster.run(simulation, move |comm, gpu, stream| async move {
            comm.barrier_on(&stream).unwrap().await.unwrap();
            sim::sleep(Duration::from_millis(1)).await;
            let is_at_fault = comm.rank() == 2;
            match kind {
                ErrorKind::PeerLost if is_at_fault => sim::inject(Fault::crash(2)).await,
                ErrorKind::Deadline if is_at_fault => stream.delay(2 * timeout),
                _ => {}
            }
            let mut data = gpu
                .allocate::<u32>(len + usize::from(is_at_fault && kind == ErrorKind::Mismatch))
                .unwrap();
            let error =
                async { comm.all_reduce_on(&stream, &mut data, Op::Sum)?.await }.await.unwrap_err();
            assert!(kind == ErrorKind::Deadline || sim::now() < timeout / 4, "seed {seed}");
            stream.synchronize().await;
            error
        });
        for error in errors {
            assert_eq!((error.kind(), error.blamed()), (kind, &[2][..]), "seed {seed}: {error}");
            assert!(kind != ErrorKind::Deadline || error.to_string().contains("stream"), "{error}");
        }
    }
}

#[test]
fn a_sender_that_ends_at_once_fails_no_slow_receiver() {
    for seed in 0..200 {
        let cluster = own_gpus(2);
        cluster.run(cluster.simulation(seed), move |comm, gpu, stream| async move {
            let mut data = gpu.allocate::<u32>(8).unwrap();
            for step in 1..4 {
                stream.delay(Duration::from_micros(hash(seed, comm.rank(), step) % 400));
                stream.write(&mut data, &[(step * comm.rank()) as u32; 8]);
                comm.broadcast_on(&stream, &mut data, 1).unwrap().await.unwrap();
            }
            if comm.rank() == 0 {
                assert_eq!(stream.read(&data).await, [3; 8]);
            }
        });
    }
}

#[test]
fn the_least_number_of_blocks_holds_for_all_ranks() {
    let report = own_gpus(2).simulation(0).run(|comm| async move {
        let gpu = Gpu::open(&comm, comm.rank());
        let options = GpuOptions::default().max_blocks([1, 128][comm.rank()]);
        comm.attach_gpu_async(&gpu, &options).await.unwrap();
        let (stream, mut data) = (gpu.stream(), gpu.allocate::<u8>(300_000).unwrap());
        stream.write(&mut data, &[3; 300_000]);
        comm.all_reduce_on(&stream, &mut data, Op::Sum).unwrap();
        stream.read(&data).await == [6; 300_000]
    });
    assert_eq!(report.unwrap().results, [true; 2]);
}
