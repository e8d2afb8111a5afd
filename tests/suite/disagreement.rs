//! Ranks that make different calls, on the simulator: what the error says, and how soon.

mod ending;

use std::time::Duration;

use allfold::sim::Simulation;
use allfold::{Algorithm, Call, CallState, Collective, Communicator, Error, ErrorKind, Op};

use crate::cases::{call, pairs};
use crate::harness::{options, switched_fabric};
use crate::messages::pause;

const PROMPTLY: Duration = Duration::from_secs(2);

/// Runs `rank_code` with several seeds, and checks that every rank gets a prompt mismatch that
/// blames `blamed` and says each of `words`.
fn expect_mismatch(
    simulation: Simulation,
    rank_code: impl AsyncFn(&Communicator) -> allfold::Result<()> + Copy + 'static,
    (blamed, words): (&[usize], &[&str]),
) {
    for seed in 0..8 {
        let report = simulation.clone().seed(seed).run(|comm| async move {
            // A call that this rank can finish alone leaves the error to the next.
            let error = match rank_code(&comm).await {
                Ok(()) => comm.barrier_async().await.expect_err("the fault went unnoticed").error,
                Err(error) => error,
            };
            (error, comm.now(), comm)
        });
        for (error, time, _) in report.unwrap().results {
            let says_all = words.iter().all(|word| error.to_string().contains(word));
            assert!(says_all && time < PROMPTLY, "seed {seed}, at {time:?}: {error}");
            assert_eq!((error.kind(), error.blamed()), (ErrorKind::Mismatch, blamed), "{error}");
        }
    }
}

async fn run(comm: &Communicator, call: Call, len: usize) -> allfold::Result<()> {
    comm.start(&call, vec![1.0f32; len]).await.map(drop).map_err(Error::from)
}

fn each_algorithm(collective: Collective) -> impl Iterator<Item = (Algorithm, Simulation)> {
    pairs().filter(move |&(its, _)| its == collective).map(|(_, algorithm)| {
        let simulation = Simulation::new(4).fabric(switched_fabric()).ranks_per_node(2);
        (algorithm, simulation.options(options().algorithm(algorithm)))
    })
}

#[test]
fn a_count_differs() {
    for (_, simulation) in each_algorithm(Collective::AllReduce) {
        let words = [
            "rank 2 called all_reduce(sum, f32 x 1000)",
            "ranks 0, 1 and 3 called all_reduce(sum, f32 x 998)",
        ];
        let longer = async |comm: &Communicator| {
            run(comm, Call::all_reduce(Op::Sum), if comm.rank() == 2 { 1000 } else { 998 }).await
        };
        expect_mismatch(simulation.clone(), longer, (&[2], &words));
        let empty = async |comm: &Communicator| {
            run(comm, Call::all_reduce(Op::Sum), if comm.rank() == 0 { 0 } else { 998 }).await
        };
        expect_mismatch(simulation, empty, (&[0], &["rank 0 called all_reduce(sum, f32 x 0)"]));
    }
}

#[test]
fn a_type_or_an_operator_differs() {
    let typed = async |comm: &Communicator| match comm.rank() {
        3 => comm.all_reduce_async([1i32; 8], Op::Sum).await.map(drop).map_err(Error::from),
        _ => run(comm, Call::all_reduce(Op::Sum), 8).await,
    };
    expect_mismatch(Simulation::new(4), typed, (&[3], &["i32 x 8", "f32 x 8"]));
    let operated = async |comm: &Communicator| {
        run(comm, Call::all_reduce(if comm.rank() == 1 { Op::Max } else { Op::Sum }), 8).await
    };
    expect_mismatch(Simulation::new(4), operated, (&[1], &["(max, ", "(sum, "]));
}

#[test]
fn a_root_differs() {
    use Collective::{Broadcast, Gather, Reduce, Scatter};
    for collective in [Broadcast, Reduce, Gather, Scatter] {
        for (algorithm, simulation) in each_algorithm(collective) {
            // Agreeing on offload is a group's first call.
            let number = if algorithm == Algorithm::InNetwork { "call #2" } else { "call #1" };
            for odd_root in [1, 2] {
                let rank_code = async move |comm: &Communicator| {
                    let root = if comm.rank() == 2 { odd_root } else { 0 };
                    run(comm, call(collective, Op::Sum, root), 8).await
                };
                expect_mismatch(simulation.clone(), rank_code, (&[2], &[number, "root 0"]));
            }
        }
    }
}

#[test]
fn two_ranks_name_each_other_as_root() {
    let rank_code =
        async |comm: &Communicator| run(comm, Call::broadcast(1 - comm.rank()), 8).await;
    expect_mismatch(Simulation::new(2), rank_code, (&[0, 1], &["root 0", "root 1"]));
}

#[test]
fn two_roots_hear_of_it_in_a_next_call_that_only_sends() {
    let rank_code = async |comm: &Communicator| {
        run(comm, Call::broadcast(comm.rank()), 8).await.unwrap();
        pause(comm, Duration::from_secs(1)).await;
        Err(run(comm, Call::broadcast(comm.rank()), 8).await.unwrap_err())
    };
    expect_mismatch(Simulation::new(2), rank_code, (&[0, 1], &["#2 on group", "as call #1"]));
}

#[test]
fn closing_reports_a_last_call_that_differed() {
    let report = Simulation::new(2).run(|comm| async move {
        run(&comm, Call::broadcast(comm.rank()), 8).await.unwrap();
        comm.close_async().await.unwrap_err().kind()
    });
    assert_eq!(report.unwrap().results, [ErrorKind::Mismatch; 2]);
}

#[test]
fn in_a_strict_group_no_rank_finishes_alone() {
    let strict = || Simulation::new(4).options(options().strict(true));
    let rooted = async |comm: &Communicator| {
        run(comm, Call::broadcast(3), 100_000).await?;
        Err(run(comm, Call::broadcast(if comm.rank() == 2 { 2 } else { 0 }), 8).await.unwrap_err())
    };
    expect_mismatch(strict(), rooted, (&[2], &["broadcast #2 on group"]));
    let uneven = async |comm: &Communicator| {
        let counts = if comm.rank() == 3 { [1, 1, 1, 2] } else { [1; 4] };
        Err(run(comm, Call::gather(0).counts(&counts), counts.iter().sum()).await.unwrap_err())
    };
    let direct = strict().options(options().strict(true).algorithm(Algorithm::Direct));
    expect_mismatch(direct, uneven, (&[0, 3], &["rank 0 and rank 3 disagree on the length"]));
}

#[test]
fn one_rank_gathers_after_a_hundred_matching_calls() {
    let rank_code = async |comm: &Communicator| {
        for _ in 0..100 {
            run(comm, Call::all_reduce(Op::Sum), 1024).await?;
        }
        match comm.rank() {
            2 => run(comm, Call::all_gather(), 4096).await,
            _ => run(comm, Call::all_reduce(Op::Sum), 1024).await,
        }
    };
    let words = ["call #101", "rank 2 called all_gather(", "all_reduce(sum, f32 x 1024)"];
    expect_mismatch(Simulation::new(4), rank_code, (&[2], &words));
}

#[test]
fn a_root_that_has_run_far_ahead_is_still_noticed() {
    let rank_code = async |comm: &Communicator| {
        if comm.rank() == 1 {
            pause(comm, PROMPTLY / 2).await;
            return run(comm, Call::broadcast(0), 9).await;
        }
        for _ in 0..200 {
            run(comm, Call::broadcast(0), 8).await?;
        }
        Ok(())
    };
    let simulation = Simulation::new(2).quiet();
    expect_mismatch(simulation, rank_code, (&[0, 1], &["different calls, by call #1"]));
}

#[test]
fn options_differ() {
    let rank_code = async |comm: &Communicator| {
        let group = comm.duplicate(&options().reproducible(comm.rank() == 1))?;
        let error = run(&group, Call::all_reduce(Op::Sum), 8).await.unwrap_err();
        comm.barrier_async().await?;
        Err(error)
    };
    expect_mismatch(
        Simulation::new(3),
        rank_code,
        (&[1], &["the reproducible option is false on ranks 0 and 2"]),
    );
}

#[test]
fn one_rank_of_hundreds_is_named() {
    let rank_code = async |comm: &Communicator| {
        run(comm, Call::all_reduce(Op::Sum), if comm.rank() == 77 { 9 } else { 8 }).await
    };
    expect_mismatch(Simulation::new(200), rank_code, (&[77], &["rank 77 called"]));
}

/// Nothing blocks in a simulation, so a rank might yet make its other call, until the deadline.
#[test]
fn two_groups_are_called_in_opposite_orders() {
    let rank_code = async |comm: &Communicator| {
        let group = |name| comm.duplicate(&options().name(name).timeout(PROMPTLY / 2));
        let groups = [group("rows")?, group("columns")?];
        let result = run(&groups[comm.rank()], Call::barrier(), 0).await;
        comm.barrier_async().await?;
        result
    };
    let words = ["opposite orders", "group \"rows\"", "group \"columns\""];
    expect_mismatch(Simulation::new(2), rank_code, (&[0, 1], &words));
}

#[test]
fn the_record_has_the_latest_calls_and_their_states() {
    let report = Simulation::new(2).run(|comm| async move {
        for len in 0..100 {
            run(&comm, Call::all_reduce(Op::Sum), len).await.unwrap();
        }
        if comm.rank() == 1 {
            pause(&comm, PROMPTLY).await;
            return comm.abort("enough");
        }
        let calls = (comm.broadcast_async(vec![0u8; 5], 1), comm.barrier_async());
        pause(&comm, PROMPTLY / 2).await;
        let record: Vec<_> = comm.recent_calls().iter().map(ToString::to_string).collect();
        assert_eq!(record.len(), 65);
        assert_eq!(record[0], "#38 all_reduce(sum, f32 x 37): succeeded");
        assert_eq!(
            record[63..],
            ["#101 broadcast(u8 x 5, root 1): running", "#102 barrier(): queued"]
        );

        let error = calls.0.await.unwrap_err().error;
        assert!(error.to_string().ends_with("rank 1 aborted it: enough"), "{error}");
        assert_eq!(comm.recent_calls().last().unwrap().state(), CallState::Failed);
        let counters = comm.counters();
        assert_eq!((counters.collectives, counters.collective_bytes), (100, 4 * 4950 + 5));
        assert_eq!(counters.stalls, 1);
    });
    report.unwrap();
}
