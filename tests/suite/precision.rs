//! With no option set, partial results neither stall nor overflow, whichever way they take.

use std::fmt::Debug;

use allfold::sim::Simulation;
use allfold::{
    Algorithm, Backend, Collective, Communicator, Element, Op, bf16, f8e4m3, f8e5m2, f16,
};
use futures_lite::future::block_on;

use crate::cases::algorithms;
use crate::harness::{on_threads, options};

#[test]
fn five_hundred_and_twelve_ranks_each_add_one() {
    for options in [options(), options().algorithm(Algorithm::Ring)] {
        let report = Simulation::new(512).options(options).run(|comm| async move {
            comm.all_reduce_async([bf16::ONE], Op::Sum).await.unwrap()[0].to_f32()
        });
        assert_eq!(report.unwrap().results, [512.0; 512]);
    }
}

#[test]
fn sums_of_8_bit_floats_are_rounded_once_and_do_not_saturate() {
    for &algorithm in algorithms(Collective::AllReduce) {
        let simulation =
            Simulation::new(40).ranks_per_node(4).options(options().algorithm(algorithm));
        let report = simulation.run(|comm| async move {
            // Only the partial sums of the second element overflow.
            let sign = if comm.rank() < 20 { 1.0 } else { -1.0 };
            let e4m3 = [1.0, sign * 448.0, -448.0].map(f8e4m3::from_f32);
            let e5m2 = [1.0, sign * 57344.0, -57344.0].map(f8e5m2::from_f32);
            let e4m3 = comm.all_reduce_async(e4m3, Op::Sum).await.unwrap();
            let e5m2 = comm.all_reduce_async(e5m2, Op::Sum).await.unwrap();
            format!("{e4m3:?} {e5m2:?}")
        });
        assert_eq!(
            report.unwrap().results,
            ["[40.0, 0.0, NaN] [40.0, 0.0, -inf]"; 40],
            "{algorithm}"
        );
    }
}

/// Every rank gives `values`, so those are the averages.
async fn average<T: Element + PartialEq + Debug>(comm: &Communicator, values: &[T]) {
    let averages = comm.all_reduce_async(values.to_vec(), Op::Average).await.unwrap();
    assert_eq!(averages, values, "{:?}", comm.last_algorithm());
    let buffers = (values.repeat(comm.size()), values.to_vec());
    let (_, block) = comm.reduce_scatter_async(buffers, Op::Average).await.unwrap();
    assert_eq!(block, values, "{:?}", comm.last_algorithm());
}

async fn average_the_extremes(comm: &Communicator) {
    macro_rules! integers {
        ($($type:ty)*) => {$(
            average(comm, &[<$type>::MIN, <$type>::MIN + 1, 1, 100, <$type>::MAX]).await;
        )*};
    }
    integers!(i8 u8 i16 u16 i32 u32 i64 u64);
    // These need few bits, so that their multiples are exact on any number of ranks.
    average(comm, &[f16::MIN, f16::from_bits(1), f16::from_f32(40_000.0), f16::INFINITY]).await;
    average(comm, &[bf16::MIN, bf16::from_bits(1), bf16::MAX, bf16::INFINITY]).await;
    average(comm, &[f8e4m3::MIN, f8e4m3::from_bits(1), f8e4m3::ONE, f8e4m3::MAX]).await;
    average(comm, &[f8e5m2::MIN, f8e5m2::from_bits(1), f8e5m2::MAX, f8e5m2::INFINITY]).await;
    average(comm, &[bf16::MIN.to_f32(), f32::from_bits(1), 1.5, f32::INFINITY]).await;
    average(comm, &[1.5 * 2f64.powi(1023), -f64::from_bits(1), 1.5, f64::NEG_INFINITY]).await;
}

#[test]
fn an_average_is_right_whenever_it_fits_its_type() {
    let forced = algorithms(Collective::AllReduce).iter().map(|&it| options().algorithm(it));
    for options in forced.chain([options()]) {
        for (ranks, per_node) in [(4, 2), (17, 17), (21, 3)] {
            let simulation =
                Simulation::new(ranks).ranks_per_node(per_node).options(options.clone());
            simulation.run(|comm| async move { average_the_extremes(&comm).await }).unwrap();
        }
    }
}

#[test]
fn real_ranks_average_the_extremes() {
    for backend in [Backend::Shm, Backend::Tcp] {
        for options in [options(), options().algorithm(Algorithm::Ring)] {
            on_threads(4, &options.backend(backend), |comm| block_on(average_the_extremes(&comm)));
        }
    }
}

#[test]
fn a_group_that_is_not_wide_rounds_floats_at_each_hop_but_still_averages_integers() {
    let simulation = Simulation::new(4).options(options().wide(false).algorithm(Algorithm::Ring));
    let report = simulation.run(|comm| async move {
        average(&comm, &[200u8]).await;
        comm.all_reduce_async([f16::from_f32(60_000.0)], Op::Average).await.unwrap()
    });
    assert_eq!(report.unwrap().results, [[f16::INFINITY]; 4]);
}
