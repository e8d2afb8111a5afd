//! The simulator's own promises.

use allfold::sim::Simulation;
use allfold::{ErrorKind, Op};

#[test]
fn a_seed_replays_to_the_same_trace() {
    let run = |seed| {
        let report = Simulation::new(6).ranks_per_node(2).seed(seed).run(|comm| async move {
            for len in [0, 100, 100_000] {
                comm.all_reduce_async(vec![1i32; len], Op::Sum).await.unwrap();
            }
            comm.now()
        });
        report.unwrap()
    };
    assert_eq!(run(7), run(7));
    assert_ne!(run(7).trace_digest, run(8).trace_digest);
}

#[test]
fn a_rank_that_can_never_return_is_reported() {
    let error = Simulation::new(3).run(|comm| async move {
        if comm.rank() == 1 {
            std::future::pending::<()>().await;
        }
    });
    assert_eq!(error.unwrap_err().blamed(), [1]);
}

#[test]
fn a_blocking_call_is_refused() {
    let report = Simulation::new(2).run(|comm| async move { comm.barrier().unwrap_err().kind() });
    assert_eq!(report.unwrap().results, [ErrorKind::InvalidArgument; 2]);
}

#[test]
fn impossible_clusters_are_refused() {
    for simulation in
        [Simulation::new(0), Simulation::new(1 << 40), Simulation::new(2).ranks_per_node(0)]
    {
        assert_eq!(simulation.run(|_| async {}).unwrap_err().kind(), ErrorKind::InvalidArgument);
    }
}
