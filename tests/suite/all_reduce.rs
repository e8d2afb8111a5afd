//! All-reduce equals a plain reference, on every back end.

use allfold::sim::{Fabric, Simulation};
use allfold::{Algorithm, Backend, Buffer, Communicator, Op, Options};
use futures_lite::future::block_on;
use proptest::prelude::*;

use crate::harness::{config, on_processes, on_threads, options, samples};

const ALGORITHMS: [Option<Algorithm>; 6] = [
    None,
    Some(Algorithm::OneShot),
    Some(Algorithm::Direct),
    Some(Algorithm::SharedWindow),
    Some(Algorithm::Ring),
    Some(Algorithm::RecursiveDoubling),
];

/// Bit `r % 32` of each mask is rank `r`'s choice.
#[derive(Debug, Clone, Copy)]
struct Case {
    len: usize,
    in_place: u32,
    shared: u32,
}

fn cases(longest: usize) -> impl Strategy<Value = Case> {
    let len =
        prop_oneof![0..=1usize, 0..20usize, 0..2000usize, (0..longest).prop_map(|len| len | 1)];
    let mask = || prop_oneof![Just(0), Just(u32::MAX), any::<u32>()];
    (len, mask(), mask()).prop_map(|(len, in_place, shared)| Case { len, in_place, shared })
}

fn value(rank: usize, index: usize) -> u32 {
    (index as u32 + 1).wrapping_mul(2_654_435_761).rotate_left(rank as u32) ^ rank as u32
}

async fn check(comm: &Communicator, case: Case) {
    async fn on<B: Buffer<Element = u32> + Send + 'static>(
        comm: &Communicator,
        in_place: bool,
        [mut input, output]: [B; 2],
    ) -> Vec<u32> {
        input.elements_mut().iter_mut().zip(0..).for_each(|(x, i)| *x = value(comm.rank(), i));
        if in_place {
            return comm.all_reduce_async(input, Op::Sum).await.unwrap().elements().to_vec();
        }
        let (input, output) = comm.all_reduce_async((input, output), Op::Sum).await.unwrap();
        assert!(input.elements().iter().zip(0..).all(|(&x, i)| x == value(comm.rank(), i)));
        output.elements().to_vec()
    }
    let chosen = |mask: u32| mask >> (comm.rank() % 32) & 1 == 1;
    let result = match chosen(case.shared) {
        true => {
            on(comm, chosen(case.in_place), [0; 2].map(|_| comm.allocate(case.len).unwrap())).await
        }
        false => on(comm, chosen(case.in_place), [0; 2].map(|_| vec![0; case.len])).await,
    };
    let sum = |index| (0..comm.size()).fold(0u32, |sum, rank| sum.wrapping_add(value(rank, index)));
    assert!(result.into_iter().eq((0..case.len).map(sum)), "rank {}: {case:?}", comm.rank());
}

fn forcing(algorithm: Option<Algorithm>) -> Options {
    algorithm.into_iter().fold(options(), Options::algorithm)
}

proptest! {
    #![proptest_config(config(400))]

    #[test]
    fn on_the_simulator(
        ranks in prop_oneof![1..10usize, 1..40usize],
        ranks_per_node in prop_oneof![Just(1), Just(64), 2..5usize],
        max_payload in prop::sample::select(vec![256, 1024, 65536]),
        frames_in_flight in 1..4usize,
        algorithm in prop::sample::select(&ALGORITHMS[..]),
        cases in prop::collection::vec(cases(6000), 1..4),
        seed: u64,
    ) {
        let mut fabric = Fabric::default();
        fabric.ranks_per_node = ranks_per_node;
        for link in [&mut fabric.within_node, &mut fabric.between_nodes] {
            (link.max_payload, link.frames_in_flight) = (max_payload, frames_in_flight);
        }
        let simulation = Simulation::new(ranks).fabric(fabric).seed(seed).options(forcing(algorithm));
        simulation.run(|comm| {
            let cases = cases.clone();
            async move {
                for case in cases {
                    check(&comm, case).await;
                }
            }
        }).unwrap();
    }
}

fn between_processes(backend: Backend) {
    on_processes([1, 2, 3, 4, 7], |_| {
        for algorithm in ALGORITHMS {
            let comm = Communicator::join(&forcing(algorithm).backend(backend)).unwrap();
            assert_eq!(comm.backend(), backend.name());
            let past_a_stripe = Case { len: 1_200_001, in_place: 1, shared: 0 };
            for case in samples(cases(400_000), 30).into_iter().chain([past_a_stripe]) {
                block_on(check(&comm, case));
            }
        }
    });
}

#[test]
fn between_processes_on_shared_memory() {
    between_processes(Backend::Shm);
}

#[test]
fn between_processes_on_tcp() {
    between_processes(Backend::Tcp);
}

#[test]
fn every_rank_gets_the_same_float_bits() {
    for algorithm in ALGORITHMS {
        let run = |seed| {
            let simulation = Simulation::new(7).ranks_per_node(7).seed(seed);
            let report = simulation.options(forcing(algorithm)).run(|comm| async move {
                let data: Vec<f32> =
                    (0..3000).map(|i| 1.0 / value(comm.rank(), i) as f32).collect();
                bytemuck::cast_vec::<_, u32>(
                    comm.all_reduce_async(data, Op::Average).await.unwrap(),
                )
            });
            report.unwrap().results
        };
        let results = [run(1), run(2)].concat();
        assert!(results.iter().all(|result| *result == results[0]), "{algorithm:?}");
        let mean = (0..7).map(|rank| 1.0 / f64::from(value(rank, 0))).sum::<f64>() / 7.0;
        assert!((f64::from(f32::from_bits(results[0][0])) / mean - 1.0).abs() < 1e-6);
    }
}

#[test]
fn the_algorithm_follows_size_and_buffers() {
    let chosen = on_threads(2, &options().backend(Backend::Shm), |comm| {
        let mut shared = comm.allocate::<f32>(1 << 20).unwrap();
        let mut private = vec![0.0; 1 << 20];
        let ran = |data: &mut [f32]| comm.all_reduce(data, Op::Sum).map(|()| comm.last_algorithm());
        let mixed = ran(if comm.rank() == 0 { &mut shared } else { &mut private });
        [ran(&mut private[..2]), ran(&mut private), ran(&mut shared), mixed].map(Result::unwrap)
    });
    use Algorithm::{Direct, OneShot, SharedWindow};
    assert_eq!(chosen, [[OneShot, Direct, SharedWindow, Direct].map(Some); 2]);
}

#[test]
fn transport_memory_does_not_grow_with_the_message() {
    on_threads(8, &options().backend(Backend::Shm), |comm| {
        for len in [1 << 18, 1 << 23] {
            comm.all_reduce(&mut vec![1.0f32; len], Op::Sum).unwrap();
            assert!(comm.transport_bytes() < 8 << 20, "{} bytes", comm.transport_bytes());
        }
    });
}
