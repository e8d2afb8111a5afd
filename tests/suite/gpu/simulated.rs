//! Results and stream order on simulated GPUs.

use std::cell::RefCell;
use std::collections::HashSet;
use std::rc::Rc;
use std::time::Duration;

use allfold::gpu::Route;
use allfold::sim::{self, Gpu, Stream};
use allfold::{Algorithm, Collective, Communicator, DataType, Op, Options};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::cluster::{Cluster, Network, clusters};
use super::rig::check;
use crate::cases::{Case, Mode, Operator, Reference, Setting, cases, has_blocks, pairs};
use crate::harness::{for_cases, samples};

/// More fragments than a link has slots, or a launch kernels.
const LONG_BYTES: usize = 3_300_000;

/// Returns the algorithm of the last case, with the route of each link of rank 0.
fn simulate(
    cluster: Cluster,
    setting: Setting,
    cases: &[Case],
    registers: bool,
) -> Vec<(Algorithm, Route)> {
    let references: Rc<[_]> =
        cases.iter().map(|&case| Reference::new(case, setting.mode, cluster.ranks)).collect();
    let simulation = cluster.simulation(cases[0].seed).options(setting.options());
    let ran = cluster.try_run(simulation, move |comm, gpu, stream| {
        let references = references.clone();
        async move {
            check(&comm, &(gpu, stream), &references, registers).await;
            let link = |rank| (comm.last_algorithm().unwrap(), comm.gpu_route(rank).unwrap());
            (1..comm.size()).map(link).collect()
        }
    });
    setting.unless_refused(cluster.ranks, ran).map_or(Vec::new(), |mut ran| ran.swap_remove(0))
}

#[test]
fn every_collective_equals_its_reference() {
    let calls = vec(cases(Collective::ALL, 3000), 1..5);
    let strategy = (clusters(), select(Setting::forcing(None)), calls, any::<bool>());
    for_cases(500, "gpu", strategy, |(cluster, setting, cases, registers)| {
        simulate(cluster, setting, &cases, registers);
    });
}

#[test]
fn every_algorithm_equals_its_reference_on_every_route() {
    let ran = RefCell::new(HashSet::new());
    let windowed = Collective::ALL.iter().map(|&collective| (collective, Algorithm::SharedWindow));
    for (collective, algorithm) in pairs().chain(windowed) {
        let settings = select(Setting::forcing(Some(algorithm)));
        let strategy = (clusters(), settings, vec(cases(&[collective], 6000), 1..3), any::<bool>());
        for_cases(20, (collective, algorithm), strategy, |(cluster, setting, cases, registers)| {
            let links = simulate(cluster, setting, &cases, registers).into_iter();
            ran.borrow_mut().extend(links.filter(|link| link.0 == algorithm));
        });
    }
    for &algorithm in Algorithm::ALL {
        let routes = [Route::PeerMemory, Route::GpuDirect, Route::Pinned];
        for &route in &routes[..if algorithm == Algorithm::SharedWindow { 1 } else { 3 }] {
            assert!(ran.borrow().contains(&(algorithm, route)), "{algorithm} never ran by {route}");
        }
    }
}

#[test]
fn long_calls_pass_through_their_slots_many_times() {
    let setting = Setting { algorithm: None, mode: Mode::Plain };
    let mut clusters = Cluster::each_way(3).into_iter().cycle();
    for &collective in Collective::ALL {
        for (nth, case) in samples(cases(&[collective], 100), 3, collective).into_iter().enumerate()
        {
            let uneven = nth == 1 && has_blocks(collective);
            let (data_type, operator) = (DataType::U64, Operator::Sum);
            let case = Case { data_type, operator, uneven, len: LONG_BYTES / 8, ..case };
            let cluster = Cluster { slot_bytes: 64 << 10, ..clusters.next().unwrap() };
            simulate(cluster, setting, &[case], false);
        }
    }
}

#[test]
fn threads_and_registered_buffers_take_one_pass_unless_something_forbids_it() {
    let is_one_pass = |cluster, algorithm, operator, registers| {
        let case = Case {
            seed: 1,
            ..Case::plain(Collective::AllReduce, DataType::I32, operator, 100_000)
        };
        let ran = simulate(cluster, Setting { algorithm, mode: Mode::Plain }, &[case], registers);
        ran[0].0 == Algorithm::SharedWindow
    };
    let [processes, threads, own_kernels, own_gpus, pinned, hosts, ..] = Cluster::each_way(4);
    for (cluster, unregistered) in
        [(processes, false), (threads, true), (own_kernels, true), (own_gpus, false)]
    {
        assert!(is_one_pass(cluster, None, Operator::Sum, true));
        assert_eq!(is_one_pass(cluster, None, Operator::Sum, false), unregistered);
    }
    assert!(!is_one_pass(threads, Some(Algorithm::Ring), Operator::Sum, true));
    assert!(!is_one_pass(threads, None, Operator::Custom, true));
    assert!(!is_one_pass(pinned, None, Operator::Sum, true));
    assert!(!is_one_pass(hosts, None, Operator::Sum, true));
}

#[test]
fn a_single_pass_runs_although_its_signals_span_batches() {
    let setting = Setting { algorithm: None, mode: Mode::Plain };
    let case = |&collective| Case::plain(collective, DataType::I32, Operator::Sum, 1);
    for ranks in 9..=16 {
        let cluster = Cluster { threads: true, shared_launch: false, ..Cluster::local(ranks) };
        simulate(cluster, setting, &Vec::from_iter(Collective::ALL.iter().map(case)), false);
    }
}

#[test]
fn two_ranks_swap_whole_buffers_since_their_gpus_reduce_at_no_cost() {
    let case = Case::plain(Collective::AllReduce, DataType::F32, Operator::Sum, 1 << 20);
    let setting = Setting { algorithm: None, mode: Mode::Plain };
    let ran = simulate(Cluster::hosts(2, 1, Network::WithoutRdma), setting, &[case], false);
    assert_eq!(ran, [(Algorithm::OneShot, Route::Pinned)]);
}

#[test]
fn each_link_has_its_own_route_and_the_group_says_why_it_lacks_gpu_direct() {
    for (network, far, reason) in [
        (Network::GpuDirect, Route::GpuDirect, ""),
        (Network::WithoutRdma, Route::Pinned, "the network has no RDMA"),
        (Network::Refusing, Route::Pinned, "on rank 0, "),
    ] {
        let cluster = Cluster::hosts(4, 2, network);
        cluster.run(cluster.simulation(0), move |comm, _, _| async move {
            let routes = [1, 2, 3].map(|flip| comm.gpu_route(comm.rank() ^ flip).unwrap());
            assert_eq!(routes, [Route::PeerMemory, far, far]);
            let said = comm.gpu_direct().err().map_or(String::new(), |error| error.to_string());
            assert!(said.contains(reason) && said.is_empty() == reason.is_empty(), "{said}");
        });
    }
}

#[test]
fn each_rank_sends_only_its_share_between_hosts() {
    const BYTES: usize = 1 << 20;
    let cluster = Cluster::hosts(8, 4, Network::WithoutRdma);
    let report = cluster.simulation(0).run(|comm| async move {
        let (gpu, stream) = cluster.attach(&comm).await;
        let mut data = gpu.allocate::<u32>(BYTES / 4).unwrap();
        comm.all_reduce_on(&stream, &mut data, Op::Sum).unwrap().await.unwrap();
    });
    // Within a host, only slot messages are sent.
    let shares = report.unwrap().bytes_sent.into_iter().map(|bytes| bytes as f64 / BYTES as f64);
    shares.for_each(|share| assert!((0.25..0.27).contains(&share), "{share}"));
}

fn on_each_way<F: Future<Output = ()> + 'static>(
    ranks: usize,
    rank_code: impl Fn(Communicator, Gpu, Stream) -> F + Copy + 'static,
) {
    for (seed, cluster) in (0..40).zip(Cluster::each_way(ranks).into_iter().cycle()) {
        cluster.run(cluster.simulation(seed), rank_code);
    }
}

#[test]
fn a_slow_fill_is_sent_whole_and_blocks_nothing_else() {
    const FILL: Duration = Duration::from_millis(200);
    on_each_way(2, |comm, gpu, side| async move {
        let (other, began) = (gpu.stream(), sim::now());
        let mut data = gpu.allocate::<u32>(1000).unwrap();
        if comm.rank() == 0 {
            side.delay(FILL);
            side.write(&mut data, &[7; 1000]);
            comm.send_on(&side, &data, 1).unwrap();
            side.write(&mut data, &[8; 1000]);
        } else {
            comm.receive_on(&side, &mut data, 0).unwrap();
        }
        other.synchronize().await;
        comm.barrier_async().await.unwrap();
        assert!(sim::now() - began < FILL / 10);
        assert_eq!(side.read(&data).await, [8 - comm.rank() as u32; 1000]);
        assert!(sim::now() - began >= FILL);
    });
}

#[test]
fn calls_chain_on_their_stream_and_their_buffers_may_be_dropped() {
    on_each_way(3, |comm, gpu, stream| async move {
        let mut data = gpu.allocate::<u64>(300).unwrap();
        stream.write(&mut data, &[1; 300]);
        for _ in 0..5 {
            let mut sums = gpu.allocate(300).unwrap();
            comm.all_reduce_on(&stream, (&data, &mut sums), Op::Sum).unwrap();
            data = sums;
        }
        assert_eq!(stream.read(&data).await, [243; 300]);
    });
}

#[test]
fn calls_on_two_streams_and_on_the_host_keep_the_order_of_the_group() {
    on_each_way(3, |comm, gpu, first| async move {
        let (second, rank) = (gpu.stream(), comm.rank() as u32);
        let [mut one, mut two] = [(); 2].map(|()| gpu.allocate::<u32>(1).unwrap());
        [&first, &second][comm.rank() % 2].delay(Duration::from_millis(3));
        first.write(&mut one, &[rank]);
        second.write(&mut two, &[10 * rank]);
        comm.all_reduce_on(&first, &mut one, Op::Sum).unwrap();
        let on_host = comm.all_reduce_async([100 * rank], Op::Sum);
        comm.all_reduce_on(&second, &mut two, Op::Sum).unwrap();
        assert_eq!(second.read(&two).await, [30]);
        assert_eq!(first.read(&one).await, [3]);
        assert_eq!(on_host.await.unwrap(), [300]);
    });
}

#[test]
fn a_barrier_holds_every_stream_for_the_slowest() {
    const LATE: Duration = Duration::from_millis(50);
    on_each_way(4, |comm, _, stream| async move {
        stream.delay(LATE * u32::from(comm.rank() == 2));
        comm.barrier_on(&stream).unwrap();
        stream.synchronize().await;
        assert!(sim::now() >= LATE);
    });
}

#[test]
fn a_ring_of_long_messages_does_not_wait_for_itself() {
    const LEN: usize = LONG_BYTES / 8;
    let (mixed, alone) = (Cluster { per_node: 2, ..Cluster::local(3) }, Cluster::local(1));
    for cluster in Cluster::each_way(2).into_iter().chain([mixed, alone]) {
        cluster.run(cluster.simulation(1), |comm, gpu, stream| async move {
            let (rank, size) = (comm.rank(), comm.size());
            let (to, from) = ((rank + 1) % size, (rank + size - 1) % size);
            let of = |rank: usize| Vec::from_iter((0..LEN).map(|at| (at * 4 + rank) as u64));
            let [mut data, mut buffer] = [(); 2].map(|()| gpu.allocate(LEN).unwrap());
            stream.write(&mut data, &of(rank));
            comm.send_receive_on(&stream, &data, to, &mut buffer, from).unwrap().await.unwrap();
            assert!(stream.read(&buffer).await == of(from));
        });
    }
}

#[test]
fn subgroups_have_their_parents_gpus() {
    let cluster = Cluster { per_node: 2, threads: true, ..Cluster::local(4) };
    cluster.run(cluster.simulation(0), |comm, gpu, stream| async move {
        let node = Some(comm.rank() as u64 / 2);
        let pair = comm.split_async(node, 0, &Options::default()).await.unwrap().unwrap();
        let mut data = gpu.allocate::<u8>(1).unwrap();
        stream.write(&mut data, &[comm.rank() as u8]);
        pair.all_reduce_on(&stream, &mut data, Op::Max).unwrap().await.unwrap();
        assert_eq!(stream.read(&data).await, [comm.rank() as u8 | 1]);
        // The job spans two hosts, but each pair's kernels need none.
        assert_eq!(pair.last_algorithm(), Some(Algorithm::OneShot));
    });
}

#[test]
fn a_gpu_whose_writes_to_its_peers_are_lost_uses_pinned_memory() {
    let report = Cluster::hosts(3, 3, Network::WithoutRdma).simulation(0).run(|comm| async move {
        let gpu = allfold::sim::Gpu::open(&comm, comm.rank());
        let gpu = if comm.rank() == 2 { gpu.cut_off() } else { gpu };
        comm.attach_gpu_async(&gpu, &allfold::gpu::GpuOptions::default()).await.unwrap();
        [1, 2].map(|distance| comm.gpu_route((comm.rank() + distance) % 3).unwrap())
    });
    let (mapped, pinned) = (Route::PeerMemory, Route::Pinned);
    assert_eq!(report.unwrap().results, [[mapped, pinned], [pinned, mapped], [pinned, pinned]]);
}
