//! Lost ranks and links on the simulator, with their times.

use std::io::{Read, Seek};
use std::sync::Arc;
use std::time::Duration;

use allfold::ErrorKind::{self, *};
use allfold::sim::{Fault, Report, Simulation, now, sleep};
use allfold::{Algorithm, Communicator, Error, Op, Options};
use futures_lite::future::zip;

const SECOND: Duration = Duration::from_secs(1);

fn job(ranks: usize) -> Simulation {
    Simulation::new(ranks).options(Options::default().timeout(2 * SECOND))
}

async fn reduce_until_failure(comm: Communicator) -> Error {
    loop {
        if let Err(failed) = comm.all_reduce_async(vec![1u32; 300], Op::Sum).await {
            return failed.error;
        }
    }
}

#[track_caller]
fn assert_all(report: &Report<Error>, kinds: &[ErrorKind], culprits: &[usize], within: Duration) {
    for (rank, error) in report.by_rank() {
        assert!(kinds.contains(&error.kind()) && error.culprits() == culprits, "{rank}: {error:?}");
    }
    assert!(report.elapsed <= within, "{:?}", report.elapsed);
}

#[test]
fn a_crash_in_mid_call_is_named_by_all_within_a_second() {
    for seed in 0..30 {
        let simulation = job(4).seed(seed).fault(Fault::crash(2).after_frames(seed));
        let report = simulation.run(reduce_until_failure).unwrap();
        assert_eq!(report.stopped, [2]);
        assert_all(&report, &[PeerLost], &[2], SECOND);
    }
}

#[test]
fn a_rank_that_leaves_early_is_named_by_all_within_a_second() {
    let rank_code = |comm: Communicator| async move {
        if comm.rank() == 1 { None } else { Some(reduce_until_failure(comm).await) }
    };
    let report = job(4).run(rank_code).unwrap();
    let errors = report.results.iter().flatten();
    assert_eq!(errors.filter(|it| it.kind() == PeerLost && it.blamed() == [1]).count(), 3);
    assert!(report.elapsed < SECOND);
}

#[test]
fn a_frozen_rank_is_blamed_by_all_unless_it_thaws_in_time() {
    let barrier =
        |comm: Communicator| async move { comm.barrier_async().await.map_err(Error::from) };
    let report =
        job(4).fault(Fault::freeze(3)).run(|comm| async move { barrier(comm).await.unwrap_err() });
    assert_all(&report.unwrap(), &[Deadline], &[3], SECOND * 21 / 10);

    let pause = SECOND * 19 / 10;
    let report = job(4).fault(Fault::freeze(3).lasting(pause)).run(barrier).unwrap();
    assert_eq!(report.results, vec![Ok(()); 4]);
    assert!(report.elapsed >= pause);
}

#[test]
fn a_rank_that_pauses_across_its_deadline_still_finds_the_cause() {
    for is_collective in [true, false] {
        let rank_code = move |comm: Communicator| async move {
            match (comm.rank(), is_collective) {
                (0, true) => return Some(comm.barrier_async().await.unwrap_err().error),
                (0, false) => return Some(comm.receive_vec_async::<u32>(1, 0).await.unwrap_err()),
                _ => sleep(3 * SECOND).await,
            }
            None
        };
        let pause = Fault::freeze(0).at(SECOND * 17 / 10).lasting(SECOND * 4 / 10);
        let error = job(2).fault(pause).run(rank_code).unwrap().results.remove(0).unwrap();
        assert!(error.to_string().contains("rank 1, which is alive"), "{error}");
    }
}

/// Rank 0's error in a call that rank 1 never makes. Rank 1 goes through steps in another group
/// instead, in each of which the rank `slow` keeps it waiting for `step`.
fn error_beside_steps(slow: usize, step: Duration, is_collective: bool) -> Error {
    let rank_code = move |world: Communicator| async move {
        let long_timeout = Options::default().timeout(10 * SECOND);
        let (rank, pair) = (world.rank(), [1, slow]);
        let steps = pair.contains(&rank).then(|| world.subset(&pair, &long_timeout).unwrap());
        let go_through_steps = async {
            while let Some(steps) = steps.as_ref().filter(|_| now() < 3 * SECOND) {
                sleep(if rank == slow { step } else { Duration::ZERO }).await;
                steps.barrier_async().await.unwrap();
            }
            sleep(3 * SECOND).await;
        };
        let barrier = (rank != 1 && is_collective).then(|| world.barrier_async());
        let receive = (rank == 0 && !is_collective).then(|| world.receive_async(vec![0u8], 1, 0));
        let error = async {
            match (barrier, receive) {
                (Some(barrier), _) => barrier.await.err().map(Error::from),
                (_, Some(receive)) => receive.await.err().map(Error::from),
                _ => None,
            }
        };
        zip(go_through_steps, error).await.1
    };
    job(3).run(rank_code).unwrap().results.remove(0).unwrap()
}

#[test]
fn only_a_lasting_wait_in_another_group_passes_the_blame_on() {
    for is_collective in [true, false] {
        for (slow, step) in [0, 2].into_iter().flat_map(|it| (11..40).map(move |step| (it, step))) {
            let error = error_beside_steps(slow, step * SECOND / 100, is_collective);
            assert_eq!((error.kind(), error.culprits()), (Deadline, &[1][..]), "{error}");
            assert!(error.to_string().contains("rank 1, which is alive"), "{error}");
        }
    }
    for step in [SECOND * 11 / 10, 3 * SECOND] {
        let error = error_beside_steps(2, step, false);
        assert_eq!((error.kind(), error.culprits()), (Deadline, &[2][..]), "{error}");
    }
}

#[test]
fn a_wait_that_outlasts_a_stop_of_its_rank_still_passes_the_blame_on() {
    let rank_code = |world: Communicator| async move {
        let rank = world.rank();
        let pair = |ranks: [usize; 2], seconds: u32| {
            let options = Options::default().timeout(seconds * SECOND);
            ranks.contains(&rank).then(|| world.subset(&ranks, &options).unwrap())
        };
        let pairs = [pair([0, 1], 60), pair([1, 2], 70)];
        let Some(Some(pair)) = pairs.get(rank) else {
            sleep(80 * SECOND).await;
            return None;
        };
        Some(pair.barrier_async().await.unwrap_err().error)
    };
    let stop = Fault::freeze(1).at(50 * SECOND).lasting(2 * SECOND);
    let error = job(3).fault(stop).run(rank_code).unwrap().results.remove(0).unwrap();
    assert_eq!((error.kind(), error.culprits()), (Deadline, &[2][..]), "{error}");
}

#[test]
fn a_rank_that_joins_a_call_late_cannot_pass_the_blame_on_by_a_brief_wait() {
    let rank_code = |world: Communicator| async move {
        let (rank, long_timeout) = (world.rank(), Options::default().timeout(60 * SECOND));
        // The broadcast goes from rank 2 through rank 0 to rank 1.
        let ring = long_timeout.clone().algorithm(Algorithm::Ring);
        let call = (rank < 3).then(|| world.subset(&[0, 1, 2], &ring).unwrap());
        let steps = (rank > 1).then(|| world.subset(&[2, 3], &long_timeout).unwrap());
        if let Some(steps) = &steps {
            sleep(if rank == 2 { SECOND * 586 / 10 } else { 61 * SECOND }).await;
            steps.barrier_async().await.unwrap();
            return None;
        }
        sleep(if rank == 0 { 58 * SECOND } else { Duration::ZERO }).await;
        Some(call?.broadcast_async(vec![1u32; 300], 2).await.unwrap_err().error)
    };
    let error = job(4).run(rank_code).unwrap().results.remove(1).unwrap();
    assert_eq!((error.kind(), error.culprits()), (Deadline, &[2][..]), "{error}");
}

#[test]
fn survivors_of_an_abort_form_a_new_group_within_a_second() {
    let rank_code = |comm: Communicator| async move {
        // Rank 3 never calls, so the others' call is pending.
        let pending = (comm.rank() != 3).then(|| comm.barrier_async());
        sleep(SECOND / 2).await;
        if comm.rank() == 1 {
            comm.abort("enough");
        }
        let error = pending?.await.unwrap_err().error;
        let comm = comm.shrink_async(&Options::default()).await.unwrap();
        let sum = comm.all_reduce_async(vec![1u32], Op::Sum).await.unwrap()[0];
        Some((error.kind(), error.blamed().to_vec(), sum))
    };
    let report = job(4).run(rank_code).unwrap();
    assert_eq!(report.results[..3], vec![Some((Aborted, vec![1], 3)); 3]);
    assert!(report.elapsed < SECOND);
}

#[test]
fn messages_outlive_their_sender() {
    let rank_code = |comm: Communicator| async move {
        if comm.rank() == 0 {
            (0..100u32).for_each(|number| drop(comm.send_async(vec![number], 1, 7)));
            return comm.flush_async().await.unwrap();
        }
        sleep(SECOND).await;
        for number in 0..100u32 {
            assert_eq!(comm.receive_vec_async::<u32>(0, 7).await.unwrap().0, [number]);
        }
        assert_eq!(comm.receive_vec_async::<u32>(0, 7).await.unwrap_err().kind(), PeerLost);
        assert!(now() < SECOND * 11 / 10);
    };
    job(2).run(rank_code).unwrap();
}

#[test]
fn a_cut_link_names_both_ends() {
    for (fault, kind, within) in [
        (Fault::cut_link(1, 2), Deadline, SECOND * 21 / 10),
        (Fault::break_link(1, 2), PeerLost, SECOND),
    ] {
        let options = Options::default().timeout(2 * SECOND).algorithm(Algorithm::Ring);
        let simulation = job(5).options(options).fault(fault.after_frames(5));
        assert_all(&simulation.run(reduce_until_failure).unwrap(), &[kind], &[1, 2], within);
    }
}

#[test]
fn a_long_ring_behind_a_frozen_rank_blames_that_rank() {
    let options = Options::default().timeout(2 * SECOND).algorithm(Algorithm::Ring);
    let report = job(150).options(options).fault(Fault::freeze(70)).run(reduce_until_failure);
    assert_all(&report.unwrap(), &[Deadline], &[70], SECOND * 21 / 10);
}

/// Each rank waits for a message from the one before, and leaves when that fails.
async fn receive_in_a_chain(comm: Communicator) -> Error {
    let before = (comm.rank() + comm.size() - 1) % comm.size();
    comm.receive_vec_async::<u32>(before, 0).await.unwrap_err()
}

#[test]
fn a_chain_of_receives_blames_its_first_cause() {
    for seed in 0..10 {
        let run = |fault| job(6).seed(seed).fault(fault).run(receive_in_a_chain).unwrap();
        assert_all(&run(Fault::freeze(0)), &[Deadline, PeerLost], &[0], SECOND * 21 / 10);
        assert_all(&run(Fault::crash(0)), &[PeerLost], &[0], SECOND);
        assert_all(&run(Fault::break_link(0, 1)), &[PeerLost], &[0, 1], SECOND);
    }
}

#[test]
fn a_call_that_stalls_for_30_s_warns_of_the_rank_behind_it() {
    let log_after = |seconds: u32| {
        let mut file = Arc::new(tempfile::tempfile().unwrap());
        let subscriber = tracing_subscriber::fmt().with_writer(file.clone()).finish();
        let simulation = Simulation::new(4).fault(Fault::straggler(2).lasting(seconds * SECOND));
        let rank_code = |comm: Communicator| async move { comm.barrier_async().await.unwrap() };
        tracing::subscriber::with_default(subscriber, || simulation.run(rank_code).unwrap());
        let mut log = String::new();
        file.rewind().and_then(|()| file.read_to_string(&mut log)).unwrap();
        log
    };
    assert_eq!(log_after(29), "");
    let log = log_after(31);
    let blames =
        |line: &&str| line.contains("waited 30 s") && line.contains("rank 2, which is alive");
    assert_eq!(log.lines().filter(blames).count(), 3, "{log}");
}

#[test]
fn seeded_faults_never_give_a_wrong_sum_or_a_hang() {
    for seed in 0..100 {
        let rank_code = |comm: Communicator| async move {
            comm.all_reduce_async(vec![1u32; 9], Op::Sum).await.ok()
        };
        let report = job(5).seed(seed).fault(Fault::seeded(seed, 5, 3)).run(rank_code).unwrap();
        assert!(report.results.iter().flatten().all(|sum| *sum == [5; 9]), "seed {seed}");
    }
}

#[test]
fn a_hang_and_an_impossible_fault_are_errors() {
    let error = job(2).time_limit(SECOND).run(|_| sleep(2 * SECOND)).unwrap_err();
    assert_eq!((error.kind(), error.blamed()), (Deadline, &[0, 1][..]));
    for fault in [Fault::crash(2), Fault::cut_link(1, 1)] {
        assert_eq!(job(2).fault(fault).run(|_| async {}).unwrap_err().kind(), InvalidArgument);
    }
}
