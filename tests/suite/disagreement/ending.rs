//! A mismatch that no call has returned is reported when its group ends, however it ends.

use std::time::Duration;

use allfold::sim::{Fault, Simulation, inject, sleep};
use allfold::{Algorithm, Call, Communicator, ErrorKind, Offload, Op, Options};

use super::run;
use crate::harness::options;

const MINUTE: Duration = Duration::from_secs(60);

fn clusters(ranks: usize) -> impl Iterator<Item = Simulation> {
    (0..6).map(move |seed| Simulation::new(ranks).seed(seed).ranks_per_node(1 + seed as usize % 3))
}

/// The ranks of each half agree on a root of their own, so none need wait for the other half.
async fn two_roots(comm: &Communicator) {
    let half = comm.size() / 2;
    drop(comm.broadcast_async([comm.rank() as u32], comm.rank() / half * half));
    sleep(Duration::from_millis(1)).await;
}

#[track_caller]
fn expect_at_end<T: 'static>(
    ranks: usize,
    words: &[&str],
    rank_code: impl AsyncFn(Communicator) -> T + Copy + 'static,
) {
    for simulation in clusters(ranks) {
        let Err(error) = simulation.run(move |comm| async move { rank_code(comm).await }) else {
            panic!("no mismatch was reported among {ranks} ranks");
        };
        let says = |word: &&str| error.to_string().contains(word);
        assert!(error.kind() == ErrorKind::Mismatch && words.iter().all(says), "{error}");
    }
}

#[test]
fn ranks_that_drop_or_keep_their_groups() {
    for ranks in [2, 4, 40] {
        expect_at_end(ranks, &["call #1", "root 0"], async |comm| two_roots(&comm).await);
        expect_at_end(ranks, &["call #1", "root 0"], async |comm| {
            two_roots(&comm).await;
            comm
        });
    }
}

#[test]
fn a_rank_that_has_long_left() {
    for late in 0..2 {
        expect_at_end(2, &["root 0", "root 1"], async move |comm| {
            sleep(if comm.rank() == late { MINUTE } else { Duration::ZERO }).await;
            drop(comm.broadcast_async([0u8], comm.rank()));
        });
    }
}

#[test]
fn a_subgroup_that_outlives_its_parent_or_is_made_late() {
    expect_at_end(3, &["\"pair\" ended with a mismatch", "root 1"], async |comm| {
        sleep(MINUTE * comm.rank() as u32).await;
        if comm.rank() > 0 {
            let pair = comm.subset(&[2, 1], &options().name("pair")).unwrap();
            drop(comm);
            drop(pair.broadcast_async([0u8], pair.rank()));
        }
    });
}

#[test]
fn a_last_call_that_only_some_make() {
    for (ranks, late) in [(2, 0), (2, 1), (2, 2), (40, 0), (40, 1)] {
        expect_at_end(ranks, &["the number of calls"], async move |comm| {
            run(&comm, Call::all_reduce(Op::Sum), 8).await.unwrap();
            sleep(if comm.rank() == late { MINUTE } else { Duration::ZERO }).await;
            if comm.rank() == 1 {
                drop(comm.broadcast_async([0u8], 1));
            }
        });
    }
    expect_at_end(2, &["Call #1 is reduce(max, f32 x 8, root 0)"], async |comm| {
        if comm.rank() == 1 {
            run(&comm, Call::reduce(Op::Max, 0), 8).await.unwrap();
        }
    });
}

#[test]
fn a_failed_call_that_nobody_awaits() {
    expect_at_end(3, &["rank 1 called all_reduce(max"], async |comm| {
        drop(comm.all_reduce_async([1u8], if comm.rank() == 1 { Op::Max } else { Op::Sum }));
    });
    expect_at_end(2, &["disagree on the length of a block"], async |comm| {
        let counts = [1, 1 + comm.rank()];
        drop(comm.start(&Call::gather(0).counts(&counts), vec![0u8; 2 + comm.rank()]));
    });
}

#[test]
fn an_abort_or_a_shrink_hides_nothing() {
    expect_at_end(2, &["root 0", "root 1"], async |comm| {
        run(&comm, Call::broadcast(comm.rank()), 8).await.unwrap();
        comm.abort("enough");
    });
    expect_at_end(2, &["root 0", "root 1"], async |comm| {
        run(&comm, Call::broadcast(comm.rank()), 8).await.unwrap();
        comm.shrink_async(&options()).await.unwrap().close_async().await.unwrap();
    });
}

#[test]
fn a_root_that_has_died_without_a_word() {
    expect_at_end(2, &["different calls"], async |comm| {
        if comm.rank() == 0 {
            run(&comm, Call::broadcast(0), 8).await.unwrap();
            sleep(Duration::from_millis(1)).await;
            inject(Fault::crash(0)).await;
        }
        sleep(MINUTE).await;
    });
}

#[test]
fn a_mismatch_that_a_call_has_returned_is_not_reported_again() {
    for simulation in clusters(2) {
        let report = simulation.run(|comm| async move {
            run(&comm, Call::broadcast(0), 8 + comm.rank()).await.is_ok()
        });
        assert_eq!(report.unwrap().results, [true, false]);
    }
}

#[test]
fn correct_ranks_may_leave_at_any_time() {
    for simulation in [3, 20].into_iter().flat_map(clusters) {
        let run = simulation.run(|comm| async move {
            let rank = comm.rank();
            if rank < 2 {
                // Rank 2 never makes it.
                drop(comm.subset(&[0, 1, 2], &options()).unwrap());
            }
            sleep(MINUTE * u32::from(rank > 0)).await;
            for _ in 0..100 {
                run(&comm, Call::broadcast(0), 8).await.unwrap();
            }
            sleep(MINUTE * (rank % 3) as u32).await;
        });
        run.unwrap();
    }
}

#[test]
fn a_rank_that_leaves_does_not_wait_long_for_a_frozen_one() {
    let report = Simulation::new(3).fault(Fault::freeze(2)).run(|comm| async move {
        let group = comm.subset(&[0, 1, 2], &options().algorithm(Algorithm::Direct)).unwrap();
        run(&group, Call::broadcast(0), 8).await.unwrap();
        if comm.rank() == 1 {
            assert_eq!(comm.probe_async(0, 0).await.unwrap_err().kind(), ErrorKind::PeerLost);
        }
    });
    assert!(report.unwrap().elapsed < Duration::from_secs(2));
}

#[test]
fn every_shared_option_is_named() {
    type Choose = fn(Options, bool) -> Options;
    let choices: [(&str, Choose); 5] = [
        ("the algorithm is", |it, odd| if odd { it.algorithm(Algorithm::Ring) } else { it }),
        ("the wide option is", Options::wide),
        ("the reproducible option is", Options::reproducible),
        ("the strict option is", Options::strict),
        ("the offload option is", |it, odd| if odd { it.offload(Offload::Preferred) } else { it }),
    ];
    for (words, choose) in choices {
        for (way, simulation) in clusters(3).enumerate() {
            let report = simulation.run(|comm| async move {
                let chosen = choose(options(), comm.rank() == 1);
                let group = match way % 4 {
                    0 => comm.split_async(Some(0), 0, &chosen).await?.unwrap(),
                    1 => comm.shrink_async(&chosen).await?,
                    _ => comm.duplicate(&chosen)?,
                };
                group.close_async().await
            });
            let report = report.unwrap();
            assert!(report.elapsed < super::PROMPTLY);
            for error in report.results.into_iter().map(Result::unwrap_err) {
                assert_eq!((error.kind(), error.blamed()), (ErrorKind::Mismatch, &[1][..]));
                assert!(error.to_string().contains(words), "{error}");
            }
        }
        expect_at_end(3, &[words], async move |comm| {
            drop(comm.duplicate(&choose(options(), comm.rank() == 1)).unwrap());
        });
    }
}
