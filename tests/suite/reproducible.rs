//! In a reproducible group, a sum's bits depend on nothing but the inputs and the rank count.
//!
//! Each way to compute it is held against the same fixed tree, so all ways agree with each other.

use std::rc::Rc;

use allfold::sim::Simulation;
use allfold::{Algorithm, Backend, Call, Collective, Communicator, DataType, ErrorKind, Op};
use futures_lite::future::block_on;

use crate::cases::{Case, Memory, Mode, Operator, Reference, Setting};
use crate::harness::{is_full, on_processes, options};

#[derive(Debug, Clone, Copy)]
enum Route {
    AllReduce { batch_len: usize },
    ReduceThenBroadcast { root: usize },
    ReduceScatterThenAllGather,
    UnevenReduceScatterThenAllGather,
}

fn settings() -> impl Iterator<Item = Setting> {
    Setting::all().into_iter().filter(|setting| setting.mode == Mode::Reproducible)
}

fn sums(ranks: usize, block_len: usize) -> Vec<Reference> {
    let floats = DataType::ALL.into_iter().filter(|data_type| data_type.is_float());
    let case = |float| Case::plain(Collective::AllReduce, float, Operator::Sum, ranks * block_len);
    floats.map(|float| Reference::new(case(float), Mode::Reproducible, ranks)).collect()
}

async fn sum_by(comm: &Communicator, route: Route, data: &mut Memory) -> allfold::Result<()> {
    let (ranks, len) = (comm.size(), data.whole().len());
    // SAFETY: `data` is borrowed until every call has ended, and calls in flight share no part.
    let part = |part| unsafe { data.raw(part) };
    match route {
        Route::AllReduce { batch_len } => {
            let batch = |start| part(start..len.min(start + batch_len));
            let start = |start| comm.all_reduce_async(batch(start), Op::Sum);
            for pending in (0..len).step_by(batch_len).map(start).collect::<Vec<_>>() {
                pending.await?;
            }
        }
        Route::ReduceThenBroadcast { root } => {
            comm.reduce_async(part(0..len), Op::Sum, root).await?;
            comm.broadcast_async(part(0..len), root).await?;
        }
        Route::ReduceScatterThenAllGather => {
            comm.reduce_scatter_async(part(0..len), Op::Sum).await?;
            comm.all_gather_async(part(0..len)).await?;
        }
        Route::UnevenReduceScatterThenAllGather => {
            let start = |rank: usize| len * rank.pow(2) / ranks.pow(2);
            let counts: Vec<_> = (0..ranks).map(|rank| start(rank + 1) - start(rank)).collect();
            comm.start(&Call::reduce_scatter(Op::Sum).counts(&counts), part(0..len)).await?;
            comm.start(&Call::all_gather().counts(&counts), part(0..len)).await?;
        }
    }
    Ok(())
}

async fn check_every_route(comm: &Communicator, setting: Setting, sums: &[Reference]) {
    let (rank, ranks) = (comm.rank(), comm.size());
    for sum in sums {
        let Case { data_type, len, .. } = sum.case;
        let input = sum.input(rank).unwrap();
        let mut expected = Memory::new(data_type, len, 0, None);
        expected.write(0, &sum.output(rank).unwrap());
        let routes = [
            Route::AllReduce { batch_len: len },
            Route::AllReduce { batch_len: len / 3 + 1 },
            Route::AllReduce { batch_len: len - 1 },
            Route::ReduceThenBroadcast { root: 0 },
            Route::ReduceThenBroadcast { root: 2 * ranks / 3 },
            Route::ReduceScatterThenAllGather,
            Route::UnevenReduceScatterThenAllGather,
        ];
        let sharer = (setting.algorithm == Some(Algorithm::SharedWindow)).then_some(comm);
        let mut data = Memory::new(data_type, len, 0, sharer);
        for route in routes {
            data.write(0, &input);
            sum_by(comm, route, &mut data).await.unwrap();
            let difference = data.difference(&expected);
            assert_eq!(
                difference, None,
                "rank {rank} of {ranks}, {data_type}, {route:?}, {setting:?}"
            );
        }
    }
}

#[test]
fn on_the_simulator() {
    let mut clusters = vec![(1, 1), (2, 2), (3, 1), (6, 6), (7, 2), (12, 3), (17, 17), (21, 4)];
    if is_full() {
        clusters.extend((4..=40).map(|ranks| (ranks, 1 + ranks % 8)).chain([(70, 8)]));
    }
    for (ranks, per_node) in clusters {
        let sums = Rc::new(sums(ranks, 37));
        for (setting, seed) in settings().zip(0..) {
            let simulation = Simulation::new(ranks).ranks_per_node(per_node).seed(seed);
            let report = simulation.options(setting.options()).run(|comm| {
                let sums = sums.clone();
                async move { check_every_route(&comm, setting, &sums).await }
            });
            setting.unless_refused(ranks, report);
        }
    }
}

fn between_processes(backend: Backend) {
    on_processes([2, 3, 6, 17], |ranks| {
        let sums = sums(ranks, 40_000 / ranks.pow(2));
        for setting in settings().filter(|each| ranks < 6 || each.algorithm.is_none() || is_full())
        {
            let joined = Communicator::join(&setting.options().backend(backend));
            let Some(comm) = setting.unless_refused(ranks, joined) else { continue };
            block_on(check_every_route(&comm, setting, &sums));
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
fn the_tree_has_its_largest_power_of_two_on_the_left() {
    // Each small term is lost beside a large one, unless it has met the other small one first.
    let large = 16_777_216.0f32;
    for (inputs, sum) in [
        (vec![large, 1.0, 1.0], large),
        (vec![1.0, 1.0, large], large + 2.0),
        (vec![large, 0.0, 1.0, 1.0], large + 2.0),
        (vec![large, 0.0, 0.0, 1.0, 1.0], large),
        (vec![large, 0.0, 0.0, 0.0, 1.0, 1.0], large + 2.0),
    ] {
        let simulation = Simulation::new(inputs.len()).options(options().reproducible(true));
        let report = simulation.run(|comm| {
            let data = [inputs[comm.rank()]];
            async move { comm.all_reduce_async(data, Op::Sum).await.unwrap() }
        });
        assert_eq!(report.unwrap().results, vec![[sum]; inputs.len()], "{inputs:?}");
    }
}

#[test]
fn an_algorithm_that_cannot_follow_the_tree_is_refused() {
    let is_accepted = |algorithm| settings().any(|setting| setting.algorithm == Some(algorithm));
    assert!(!is_accepted(Algorithm::Ring));
    for &algorithm in Algorithm::ALL.iter().filter(|&&algorithm| !is_accepted(algorithm)) {
        let options = options().reproducible(true).algorithm(algorithm);
        let simulation = Simulation::new(6).ranks_per_node(3).options(options.clone());
        let mut errors = vec![simulation.run(|_| async {}).unwrap_err()];
        // On one node, two levels have no reduction to do.
        if algorithm != Algorithm::TwoLevel {
            errors.push(Communicator::threads(6, &options).unwrap_err());
        }
        for error in errors {
            assert_eq!(error.kind(), ErrorKind::InvalidArgument, "{error}");
            let text = error.to_string();
            assert!(text.contains(algorithm.name()) && text.contains("reproducible"), "{text}");
        }
    }
}
