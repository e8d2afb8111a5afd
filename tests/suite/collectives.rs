//! Every collective equals a plain reference, by every algorithm and on every back end.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use allfold::sim::Simulation;
use allfold::{Algorithm, Backend, Collective, Communicator, DataType, Op, bf16};
use futures_lite::future::block_on;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use crate::cases::{
    Case, Mode, Operator, Reference, Setting, algorithms, cases, check, hash, pairs,
};
use crate::harness::{
    for_cases, is_full, on_processes, on_threads, options, samples, switched_fabric,
};

/// More than the stripes into which a long call is cut.
const PAST_A_STRIPE_BYTES: usize = 4_500_000;

/// A number of ranks, and a simulation of that many whose frames may be small and few.
fn clusters() -> impl Strategy<Value = (usize, Simulation)> {
    let ranks = prop_oneof![4 => 1..10usize, 1 => 1..40usize];
    let per_node = prop_oneof![Just(1), Just(64), Just(64), 2..5usize];
    let equal_nodes = (2..5usize, 2..5usize).prop_map(|(nodes, each)| (nodes * each, each));
    let placement = prop_oneof![3 => (ranks, per_node), 1 => equal_nodes];
    let frames = (select(vec![256, 1024, 65536]), 1..4usize);
    (placement, frames, any::<u64>()).prop_map(|((ranks, per_node), frames, seed)| {
        let mut fabric = switched_fabric();
        for link in [&mut fabric.within_node, &mut fabric.between_nodes] {
            (link.max_payload, link.frames_in_flight) = frames;
        }
        (ranks, Simulation::new(ranks).fabric(fabric).ranks_per_node(per_node).seed(seed))
    })
}

/// Checks `cases` one after another in one group, and tells which algorithm ran each.
fn simulate(
    (ranks, simulation): (usize, Simulation),
    setting: Setting,
    cases: &[Case],
) -> Vec<Algorithm> {
    let references: Rc<[_]> =
        cases.iter().map(|&case| Reference::new(case, setting.mode, ranks)).collect();
    let report = simulation.options(setting.options()).run(|comm| {
        let references = references.clone();
        async move {
            let mut ran = Vec::new();
            for reference in references.iter() {
                check(&comm, reference).await.unwrap();
                ran.extend(comm.last_algorithm());
            }
            ran
        }
    });
    let Some(report) = setting.unless_refused(ranks, report) else { return Vec::new() };
    let mut ran = report.results;
    assert!(ran.iter().all(|each| *each == ran[0]), "ranks name different algorithms: {ran:?}");
    ran.swap_remove(0)
}

#[test]
fn by_each_algorithm() {
    for (collective, algorithm) in pairs() {
        let runs = Cell::new(0);
        let settings = select(Setting::forcing(Some(algorithm)));
        let strategy = (clusters(), settings, vec(cases(&[collective], 6000), 1..4));
        for_cases(24, (collective, algorithm), strategy, |(cluster, setting, cases)| {
            let is_alone = cluster.0 == 1;
            if simulate(cluster, setting, &cases).contains(&algorithm) && !is_alone {
                runs.set(runs.get() + 1);
            }
        });
        assert!(runs.get() > 0, "{algorithm} never ran {collective}");
    }
}

#[test]
fn one_after_another() {
    let settings = prop_oneof![select(Setting::forcing(None)), select(Setting::all())];
    let strategy = (clusters(), settings, vec(cases(Collective::ALL, 6000), 1..8));
    for_cases(300, (), strategy, |(cluster, setting, cases)| {
        let is_alone = cluster.0 == 1;
        for (case, ran) in cases.iter().zip(simulate(cluster, setting, &cases)) {
            let is_listed = algorithms(case.collective).contains(&ran);
            assert!(is_listed || is_alone, "{ran} is not listed for {}", case.collective);
        }
    });
}

#[test]
fn every_type_with_every_operator() {
    let reductions = [Collective::AllReduce, Collective::Reduce, Collective::ReduceScatter];
    let mut all = Vec::new();
    for data_type in DataType::ALL {
        for operator in Operator::ALL.into_iter().filter(|operator| operator.takes(data_type)) {
            all.extend(reductions.map(|each| Case::plain(each, data_type, operator, 301)));
        }
    }
    for setting in Setting::forcing(None) {
        for ranks in [1, 2, 5] {
            simulate((ranks, Simulation::new(ranks).ranks_per_node(3)), setting, &all);
        }
    }
}

fn past_a_stripe(collective: Collective) -> impl Strategy<Value = Case> {
    cases(&[collective], 6000)
        .prop_filter("narrow types are slow to check", |case| {
            is_full() || case.data_type.size() == 8
        })
        .prop_map(|case| Case {
            len: case.len + PAST_A_STRIPE_BYTES / case.data_type.size(),
            ..case
        })
}

#[test]
fn in_several_stripes() {
    for (collective, algorithm) in pairs().filter(|pair| pair.0 != Collective::Barrier) {
        let per_node =
            if matches!(algorithm, Algorithm::TwoLevel | Algorithm::InNetwork) { 2 } else { 64 };
        let settings = select(Setting::forcing(Some(algorithm)));
        let strategy = (3..=4usize, settings, past_a_stripe(collective));
        for_cases(1, (collective, algorithm), strategy, |(ranks, setting, case)| {
            let simulation = Simulation::new(ranks).fabric(switched_fabric());
            simulate(
                (ranks, simulation.ranks_per_node(per_node).seed(case.seed)),
                setting,
                &[case],
            );
        });
    }
}

fn between_processes(backend: Backend) {
    let (sizes, count) = if is_full() { (&[1, 2, 3, 4, 7][..], 20) } else { (&[2, 3, 7][..], 2) };
    on_processes(sizes.iter().copied(), |ranks| {
        for setting in Setting::all() {
            // Real links make no difference to the arithmetic, so one mode is a fair sample.
            if setting.algorithm.is_some() && setting.mode != Mode::Plain && !is_full() {
                continue;
            }
            let joined = Communicator::join(&setting.options().backend(backend));
            let Some(comm) = setting.unless_refused(ranks, joined) else { continue };
            assert_eq!(comm.backend(), backend.name());
            for &collective in Collective::ALL {
                let is_forced = |algorithm| algorithms(collective).contains(&algorithm);
                if !setting.algorithm.is_none_or(is_forced) {
                    continue;
                }
                let seed = (ranks, collective, setting.algorithm, setting.mode as u8);
                let mut sample = samples(cases(&[collective], 300_000 / ranks.pow(2)), count, seed);
                if setting.algorithm.is_none() && setting.mode == Mode::Plain && ranks == 3 {
                    sample.extend(samples(past_a_stripe(collective), 1, seed));
                }
                for case in sample {
                    block_on(check(&comm, &Reference::new(case, setting.mode, ranks))).unwrap();
                }
            }
            comm.barrier().unwrap();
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
fn every_rank_and_every_run_gets_the_same_float_bits() {
    let value = |rank, index| 1.0 + hash(0, rank, index) as f32 / u64::MAX as f32;
    for &algorithm in algorithms(Collective::AllReduce) {
        let run = |seed| {
            let per_node = if algorithm == Algorithm::TwoLevel { 3 } else { 7 };
            let simulation = Simulation::new(7).ranks_per_node(per_node).seed(seed);
            let report =
                simulation.options(options().algorithm(algorithm)).run(|comm| async move {
                    let singles: Vec<_> =
                        (0..3000).map(|index| value(comm.rank(), index)).collect();
                    let halves: Vec<_> = singles.iter().copied().map(bf16::from_f32).collect();
                    let singles = comm.all_reduce_async(singles, Op::Average).await.unwrap();
                    (singles, comm.all_reduce_async(halves, Op::Sum).await.unwrap())
                });
            report.unwrap().results
        };
        let results = [run(1), run(2)].concat();
        assert!(results.iter().all(|result| *result == results[0]), "{algorithm}");
        let mean = (0..7).map(|rank| f64::from(value(rank, 0))).sum::<f64>() / 7.0;
        assert!((f64::from(results[0].0[0]) / mean - 1.0).abs() < 1e-6, "{algorithm}");
    }
}

#[test]
fn no_rank_leaves_a_barrier_before_the_last_has_come() {
    for &algorithm in algorithms(Collective::Barrier) {
        let come = AtomicUsize::new(0);
        on_threads(5, &options().algorithm(algorithm), |comm| {
            for late in 0..5 {
                if comm.rank() == late {
                    std::thread::sleep(Duration::from_millis(20));
                }
                come.fetch_add(1, Ordering::SeqCst);
                comm.barrier().unwrap();
                assert!(come.load(Ordering::SeqCst) >= 5 * (late + 1), "{algorithm}");
            }
        });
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
