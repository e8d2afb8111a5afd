//! A call's own timeout, and changing a group's.

use std::time::Duration;

use allfold::sim::{Simulation, now, sleep};
use allfold::{Call, Communicator, Error, ErrorKind, Op, Options};

use crate::harness::{on_threads, options};

const SECOND: Duration = Duration::from_secs(1);

/// Ranks whose group has a timeout of 4 s.
fn job(ranks: usize, seed: u64) -> Simulation {
    Simulation::new(ranks).seed(seed).options(Options::default().timeout(4 * SECOND))
}

/// Checks that `error` blames rank 1 of the job for `seconds` of waiting, which have just passed.
#[track_caller]
fn assert_late(error: impl Into<Error>, seconds: u32) {
    let error = error.into();
    assert_eq!((error.kind(), error.culprits()), (ErrorKind::Deadline, &[1][..]), "{error}");
    assert!(error.to_string().contains(&format!("after {seconds}s")), "{error}");
    assert!(now().abs_diff(seconds * SECOND) < SECOND / 4, "at {:?}", now());
}

async fn sum(comm: &Communicator, call: &Call) -> Result<u32, Error> {
    Ok(comm.start(call, vec![1]).await?[0])
}

#[test]
fn a_call_fails_at_its_own_timeout() {
    for (seed, seconds) in (0..12).zip([1, 9].into_iter().cycle()) {
        let rank_code = move |comm: Communicator| async move {
            if comm.rank() == 1 {
                return sleep(20 * SECOND).await;
            }
            let call = Call::all_reduce(Op::Sum).timeout(seconds * SECOND);
            assert_late(sum(&comm, &call).await.unwrap_err(), seconds);
            comm.abort("it has seen enough");
        };
        job(2 + seed as usize % 3, seed).run(rank_code).unwrap();
    }
}

#[test]
fn a_longer_timeout_serves_only_its_own_call() {
    let rank_code = |comm: Communicator| async move {
        let plain = Call::all_reduce(Op::Sum);
        sleep(comm.rank() as u32 * 6 * SECOND).await;
        assert_eq!(sum(&comm, &plain.clone().timeout(Duration::MAX)).await.unwrap(), 2);
        sleep(comm.rank() as u32 * 6 * SECOND).await;
        assert_eq!(sum(&comm, &plain).await.unwrap_err().kind(), ErrorKind::Deadline);
    };
    job(2, 0).run(rank_code).unwrap();
}

#[test]
fn a_new_timeout_counts_for_calls_in_flight() {
    for (is_message, seconds) in [(false, 2), (false, 9), (true, 2), (true, 9)] {
        let rank_code = move |comm: Communicator| async move {
            if comm.rank() == 1 {
                return sleep(20 * SECOND).await;
            }
            let call = async {
                match is_message {
                    true => comm.receive_vec_async::<u8>(1, 0).await.unwrap_err(),
                    false => comm.barrier_async().await.unwrap_err().error,
                }
            };
            let change = async {
                sleep(SECOND).await;
                comm.set_timeout(seconds * SECOND).unwrap();
            };
            assert_late(futures_lite::future::zip(call, change).await.0, seconds);
        };
        job(2, 0).run(rank_code).unwrap();
    }
}

#[test]
fn only_later_groups_inherit_a_new_timeout() {
    let rank_code = |comm: Communicator| async move {
        let plain = Options::default();
        let earlier = comm.duplicate(&plain).unwrap();
        comm.set_timeout(7 * SECOND).unwrap();
        let later = comm.duplicate(&plain).unwrap();
        let part = comm.split_async(Some(0), 0, &plain).await.unwrap().unwrap();
        let shrunk = comm.shrink_async(&plain).await.unwrap();
        [earlier, later, part, shrunk].map(|it| it.timeout().as_secs())
    };
    assert_eq!(job(2, 0).run(rank_code).unwrap().results, [[4, 7, 7, 7]; 2]);
}

#[test]
fn an_error_gives_the_rank_in_the_job_beside_that_in_the_group() {
    let rank_code = |world: Communicator| async move {
        let reversed = world.subset(&[1, 0], &Options::default()).unwrap();
        if world.rank() == 1 {
            return sleep(20 * SECOND).await;
        }
        let text = reversed.barrier_async().await.unwrap_err().error.to_string();
        assert!(text.starts_with("rank 1 (rank 0 of the job): barrier"), "{text}");
        assert!(text.contains("rank 0 (rank 1 of the job"), "{text}");
    };
    job(2, 0).run(rank_code).unwrap();
}

#[test]
fn a_blocking_call_has_its_own_timeout_and_none_may_be_zero() {
    on_threads(2, &options(), |world| {
        let refusal = world.run(&Call::barrier().timeout(Duration::ZERO), ()).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::InvalidArgument);
        assert_eq!(world.set_timeout(Duration::ZERO).unwrap_err().kind(), refusal.kind());
        let group = world.duplicate(&Options::default()).unwrap();
        if world.rank() == 0 {
            let error = group.run(&Call::barrier().timeout(SECOND / 10), ()).unwrap_err();
            assert_eq!((error.kind(), error.blamed()), (ErrorKind::Deadline, &[1][..]));
            assert!(error.to_string().contains("100ms"), "{error}");
        }
        world.barrier().unwrap();
    });
}
