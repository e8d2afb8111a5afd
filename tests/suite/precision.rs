//! A wide group keeps partial sums of f16 and bf16 in f32, so they neither stall nor overflow.

use allfold::sim::Simulation;
use allfold::{Algorithm, Backend, Collective, Op, bf16, f16};

use crate::cases::algorithms;
use crate::harness::{on_threads, options};

#[test]
fn five_hundred_and_twelve_ranks_each_add_one_around_a_ring() {
    let simulation = Simulation::new(512).options(options().wide(true).algorithm(Algorithm::Ring));
    let report = simulation.run(|comm| async move {
        let [sum] = comm.all_reduce_async([bf16::ONE], Op::Sum).await.unwrap();
        (sum.to_f32(), comm.last_algorithm())
    });
    assert_eq!(report.unwrap().results, [(512.0, Some(Algorithm::Ring)); 512]);
}

const LARGE: [f16; 9] = [f16::from_f32_const(60_000.0); 9];

#[test]
fn four_ranks_average_sixty_thousand() {
    let average = |algorithm, wide| {
        let simulation = Simulation::new(4).ranks_per_node(2);
        let report = simulation
            .options(options().wide(wide).algorithm(algorithm))
            .run(|comm| async move { comm.all_reduce_async(LARGE, Op::Average).await.unwrap() });
        report.unwrap().results
    };
    for &algorithm in algorithms(Collective::AllReduce) {
        assert_eq!(average(algorithm, true), [LARGE; 4], "{algorithm}");
    }
    assert_eq!(average(Algorithm::Ring, false), [[f16::INFINITY; 9]; 4]);
}

#[test]
fn four_real_ranks_average_sixty_thousand() {
    for backend in [Backend::Shm, Backend::Tcp] {
        on_threads(4, &options().backend(backend).wide(true).algorithm(Algorithm::Ring), |comm| {
            let mut data = LARGE;
            comm.all_reduce(&mut data, Op::Average).unwrap();
            assert_eq!(data, LARGE);
        });
    }
}
