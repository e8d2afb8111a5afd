//! Blame after several faults, outages that heal, and shrinking, on the simulator.

use std::time::Duration;

use allfold::ErrorKind::*;
use allfold::sim::{Fault, Simulation, inject, now, sleep};
use allfold::{Communicator, Error, Op, Options, Source, Tag};

const SECOND: Duration = Duration::from_secs(1);
const MS: Duration = Duration::from_millis(1);
const TIMEOUT: Duration = Duration::from_secs(20);

fn jobs(ranks: usize) -> impl Iterator<Item = Simulation> + Clone {
    let options = Options::default().timeout(TIMEOUT).log(allfold::LogLevel::Off);
    (0..6).map(move |seed| {
        Simulation::new(ranks)
            .seed(seed)
            .ranks_per_node(1 + seed as usize % 2)
            .options(options.clone())
    })
}

fn run<T: 'static>(
    job: Simulation,
    code: impl AsyncFn(Communicator) -> T + Copy + 'static,
) -> Vec<T> {
    job.run(move |comm| async move { code(comm).await }).unwrap().results
}

async fn barrier(comm: &Communicator) -> Result<(), Error> {
    Ok(comm.barrier_async().await?)
}

async fn shrink(comm: &Communicator) -> Result<Communicator, Error> {
    comm.shrink_async(&Options::default()).await
}

/// Rank 1 aborts a side group, and all ranks hear of it.
async fn handle_an_abort(comm: &Communicator) {
    let side = comm.duplicate(&Options::default()).unwrap();
    if comm.rank() == 1 {
        side.abort("a request was cancelled");
    }
    assert_eq!(barrier(&side).await.unwrap_err().kind(), Aborted);
}

/// Reduces until 20 calls in a row have succeeded. Returns the ranks that got there.
async fn train(mut comm: Communicator) -> Option<Vec<usize>> {
    for _ in 0..4 {
        let steps = async {
            for _ in 0..20 {
                comm.all_reduce_async(vec![1u32; 600], Op::Sum).await?;
            }
            barrier(&comm).await
        };
        match steps.await {
            Ok(()) => return Some(comm.job_ranks()),
            Err(_) => comm = shrink(&comm).await.ok()?,
        }
    }
    panic!("every successor has failed")
}

#[test]
fn a_killed_rank_is_blamed_whatever_has_failed_before() {
    for (job, barriers) in jobs(4).zip([0, 0, 1, 1, 20, 20]) {
        let results = run(job, async move |comm| {
            handle_an_abort(&comm).await;
            for _ in 0..barriers {
                barrier(&comm).await.unwrap();
            }
            sleep(MS).await;
            match comm.rank() {
                3 => inject(Fault::crash(3)).await,
                1 => sleep(3 * SECOND).await,
                _ => {}
            }
            let error = barrier(&comm).await.unwrap_err();
            assert!(comm.rank() == 1 || now() < 100 * MS, "{:?}", now());
            (error.blamed().to_vec(), shrink(&comm).await.unwrap().job_ranks())
        });
        assert_eq!(results, vec![(vec![3], vec![0, 1, 2]); 3]);
    }
}

#[test]
fn a_rank_that_has_gone_on_from_a_failure_answers_for_itself() {
    for (job, leaves) in jobs(4).zip([true, false].repeat(3)) {
        let results = run(job, async move |comm| {
            handle_an_abort(&comm).await;
            barrier(&comm).await.unwrap();
            if comm.rank() == 3 {
                sleep(if leaves { MS } else { 2 * TIMEOUT }).await;
                return vec![3];
            }
            barrier(&comm).await.unwrap_err().culprits().to_vec()
        });
        assert_eq!(results, [[3]; 4]);
    }
}

#[test]
fn a_rank_that_leaves_because_of_a_failure_passes_the_blame_on() {
    for job in jobs(4).chain(jobs(70)) {
        let results = run(job, async |comm| {
            let rank = comm.rank();
            if [1, 40 % comm.size() + 2].contains(&rank) {
                let pair = comm.subset(&[1, 40 % comm.size() + 2], &Options::default()).unwrap();
                if rank == 1 {
                    pair.abort("on purpose");
                    sleep(SECOND).await;
                }
                return barrier(&pair).await.unwrap_err().culprits().to_vec();
            }
            barrier(&comm).await.unwrap_err().culprits().to_vec()
        });
        assert!(results.iter().all(|culprits| culprits == &[1]), "{results:?}");
    }
}

#[test]
fn a_death_fails_a_call_that_waits_for_a_busy_rank() {
    for (job, dies_at) in jobs(4).zip([0, 0, 10, 10, 300, 300]) {
        let results = run(job.fault(Fault::crash(3).at(dies_at * MS)), async move |comm| {
            if comm.rank() != 0 {
                sleep(5 * SECOND).await;
            }
            (barrier(&comm).await.unwrap_err().blamed().to_vec(), now())
        });
        assert!(results.iter().all(|(blamed, _)| blamed == &[3]));
        assert!(results[0].1 < (dies_at + 50) * MS, "{:?}", results[0].1);
    }
}

#[test]
fn a_death_fails_no_call_that_the_dead_rank_had_finished() {
    for job in jobs(3) {
        let results = run(job, async |comm| {
            if comm.rank() == 1 {
                sleep(SECOND).await;
            }
            let gathered = comm.start(&allfold::Call::reduce(Op::Sum, 0), vec![1u8]).await.unwrap();
            if comm.rank() == 2 {
                sleep(MS).await;
                inject(Fault::crash(2)).await;
            }
            gathered[0]
        });
        assert_eq!(results[0], 3);
    }
}

#[test]
fn witnesses_tell_of_ranks_that_ended_before_they_were_ever_spoken_to() {
    for (job, dead) in jobs(40).zip([20..21, 19..22, 1..40].iter().cycle()) {
        let job = dead.clone().fold(job, |job, rank| job.fault(Fault::crash(rank)));
        let results = run(job, async |comm| {
            if comm.rank() > 0 {
                sleep(5 * SECOND).await;
                return None;
            }
            sleep(MS).await;
            let error = comm.send_async(vec![0u8; 1 << 20], 20, 0).await.unwrap_err().error;
            Some((error.kind(), error.blamed().to_vec(), now() < 50 * MS))
        });
        assert_eq!(results[0], Some((PeerLost, vec![20], true)), "{dead:?}");
    }
}

#[test]
fn a_receive_from_any_rank_reports_each_lost_sender_once() {
    for job in jobs(5) {
        let results =
            run(job.fault(Fault::crash(2)).fault(Fault::crash(4).at(2 * SECOND)), async |comm| {
                let mut seen = Vec::new();
                match comm.rank() {
                    0 => {
                        for _ in 0..4 {
                            let received = comm.receive_async([0u8], Source::Any, Tag::Any).await;
                            let outcome = received
                                .map(|(_, it)| it.rank)
                                .map_err(|it| it.error.blamed().to_vec());
                            seen.push((outcome, now().as_millis() / 100));
                        }
                    }
                    1 | 3 => {
                        sleep(comm.rank() as u32 * SECOND).await;
                        comm.send_async([0u8], 0, 0).await.unwrap();
                    }
                    _ => sleep(TIMEOUT).await,
                }
                seen
            });
        assert_eq!(results[0], [(Err(vec![2]), 0), (Ok(1), 10), (Err(vec![4]), 20), (Ok(3), 30)]);
    }
}

#[test]
fn a_receive_from_any_rank_tells_a_strangers_good_end_from_its_death() {
    // Of the ranks that have never spoken to rank 0, some end before it waits, and some as it begins to.
    for (job, per_node) in jobs(24).zip([24, 1, 24, 1, 8, 8]) {
        let results = run(job.ranks_per_node(per_node).fault(Fault::crash(12)), async |comm| {
            let (rank, mut seen) = (comm.rank() as u32, Vec::new());
            match rank {
                0 => {
                    for _ in 0..2 {
                        let received = comm.receive_async([0u8], Source::Any, Tag::Any).await;
                        seen.push(
                            received.map(|it| it.1.rank).map_err(|it| it.error.blamed().to_vec()),
                        );
                    }
                }
                5 | 13 => {
                    sleep(3 * SECOND).await;
                    if rank == 5 {
                        comm.send_async([0u8], 0, 0).await.unwrap();
                    }
                }
                _ if rank % 2 == 0 => sleep(20 * MS + rank * Duration::from_nanos(300)).await,
                _ => {}
            }
            seen
        });
        assert_eq!(results[0], [Err(vec![12]), Ok(5)]);
    }
}

#[test]
fn an_outage_is_ridden_out_up_to_the_timeout() {
    for outage in [Fault::break_link(1, 2).after_frames(5), Fault::refuse_connection(2, 0)] {
        for job in jobs(3) {
            let results = run(job.clone().fault(outage.clone().lasting(TIMEOUT - SECOND)), train);
            assert_eq!(results, vec![Some(vec![0, 1, 2]); 3]);
        }
    }
    for job in jobs(2) {
        let outage = Fault::break_link(0, 1).lasting(2 * TIMEOUT);
        for (error, time) in
            run(job.fault(outage), async |comm| (barrier(&comm).await.unwrap_err(), now()))
        {
            assert!(error.kind() == PeerLost && error.to_string().contains("is down"), "{error}");
            assert!((TIMEOUT..TIMEOUT + SECOND).contains(&time), "{time:?}");
        }
    }
}

#[test]
fn a_link_that_breaks_after_a_freeze_costs_one_of_its_ends() {
    for (job, frames) in jobs(5).zip([0, 1, 3, 9, 30, 60]) {
        let job = job.fault(Fault::freeze(4)).fault(Fault::break_link(3, 2).after_frames(frames));
        let finished = Some(vec![0, 1, 2]);
        assert_eq!(run(job, train), [finished.clone(), finished.clone(), finished, None]);
    }
}

#[test]
fn survivors_go_on_when_the_leader_dies_during_a_shrink() {
    for (job, frames) in jobs(8).cycle().zip(0..70) {
        let results = run(job.fault(Fault::crash(7)), async move |comm| {
            barrier(&comm).await.unwrap_err();
            if comm.rank() == 0 {
                inject(Fault::crash(0).after_frames(frames)).await;
            }
            // The old group is shrunk again if its successor turns out to hold the dead leader.
            loop {
                let successor = shrink(&comm).await.unwrap();
                if comm.rank() == 0 {
                    inject(Fault::crash(0)).await;
                }
                if barrier(&successor).await.is_ok() {
                    return (successor.job_ranks(), now() < SECOND);
                }
            }
        });
        assert_eq!(results, vec![(vec![1, 2, 3, 4, 5, 6], true); 6], "after {frames} frames");
    }
}

#[test]
fn a_rank_that_wakes_after_the_successor_has_ended_forms_no_other() {
    for (job, is_killed) in jobs(2).zip([true, true, false, false, true, false]) {
        let results = run(job.fault(Fault::freeze(1).lasting(5 * TIMEOUT)), async move |comm| {
            // This fills the link, so that no word of the successor gets through.
            comm.all_reduce_async(vec![0u8; 4 << 20], Op::Sum).await.unwrap_err();
            let went_on = shrink(&comm).await.is_ok();
            if is_killed && comm.rank() == 0 {
                inject(Fault::crash(0)).await;
            }
            went_on
        });
        assert_eq!(results, if is_killed { &[false][..] } else { &[true, false] });
    }
}

#[test]
fn a_shrink_without_a_majority_can_be_tried_again() {
    for job in jobs(3) {
        let outage = 2 * TIMEOUT + 10 * SECOND;
        let job = (0..2).fold(job, |job, rank| job.fault(Fault::partition([rank]).lasting(outage)));
        let results = run(job, async |comm| {
            barrier(&comm).await.unwrap_err();
            assert_eq!(shrink(&comm).await.unwrap_err().kind(), PeerLost);
            shrink(&comm).await.unwrap().job_ranks()
        });
        assert_eq!(results, [[0, 1, 2]; 3]);
    }
}

#[test]
fn a_successor_knows_the_last_call_that_all_had_finished() {
    for job in jobs(3) {
        let results = run(job, async |comm| {
            assert_eq!(comm.last_common_call(), None);
            barrier(&comm).await.unwrap();
            // The root finishes both, and rank 2 makes only one.
            for _ in 0..if comm.rank() == 2 { 1 } else { 2 } {
                _ = comm.broadcast_async([0u8], 0).await;
            }
            sleep(MS).await;
            shrink(&comm).await.unwrap().last_common_call()
        });
        assert_eq!(results, [Some(2); 3]);
    }
}

#[test]
fn a_shrink_leaves_out_the_ranks_that_it_is_told_to_at_once() {
    for job in jobs(4) {
        run(job, async |comm| {
            let options = Options::default();
            for wrong in [&[4][..], &[3, 2, 1, 0]] {
                let error = comm.shrink_without_async(wrong, &options).await.unwrap_err();
                assert_eq!(error.kind(), InvalidArgument);
            }
            barrier(&comm).await.unwrap();
            if comm.rank() == 1 {
                sleep(SECOND).await;
                return assert_eq!(shrink(&comm).await.unwrap_err().kind(), Aborted);
            }
            sleep(MS).await;
            let successor = comm.shrink_without_async(&[1], &options).await.unwrap();
            assert!(successor.job_ranks() == [0, 2, 3] && now() < 50 * MS);
            assert_eq!(shrink(&comm).await.unwrap_err().kind(), InvalidArgument);
            barrier(&successor).await.unwrap();
        });
    }
}

#[test]
fn after_a_timeout_a_late_rank_gets_one_second_and_a_silent_one_three() {
    for (job, has_frozen) in jobs(5).zip([false, true].repeat(3)) {
        let job = if has_frozen { job.fault(Fault::freeze(3).at(TIMEOUT - MS)) } else { job };
        let results = run(job, async |comm| {
            if comm.rank() == 4 {
                sleep(3 * TIMEOUT).await;
                return None;
            }
            barrier(&comm).await.unwrap_err();
            Some((shrink(&comm).await.unwrap().size(), (now() - TIMEOUT).as_secs()))
        });
        assert_eq!(results[0], Some(if has_frozen { (3, 3) } else { (4, 1) }));
    }
}

#[test]
fn a_busy_rank_is_waited_for_although_it_is_blamed_for_an_abort_or_a_cut_link() {
    for (job, is_cut) in jobs(3).zip([false, true].repeat(3)) {
        let outage = Fault::cut_link(1, 2).lasting(TIMEOUT + 100 * MS);
        let results = run(if is_cut { job.fault(outage) } else { job }, async move |comm| {
            if comm.rank() == 2 && !is_cut {
                comm.abort("on purpose");
            }
            barrier(&comm).await.and(barrier(&comm).await).unwrap_err();
            sleep(if comm.rank() == 2 { 5 * SECOND } else { MS }).await;
            shrink(&comm).await.unwrap().size()
        });
        assert_eq!(results, [3; 3]);
    }
}

#[test]
fn ranks_that_have_dropped_a_failed_group_do_not_count_and_its_shrink_is_then_forgotten() {
    for job in jobs(3) {
        run(job, async |comm| {
            for last in 0..3 {
                let side = comm.duplicate(&Options::default()).unwrap();
                side.abort("on purpose");
                if comm.rank() == last {
                    assert_eq!(shrink(&side).await.unwrap().job_ranks(), [last]);
                }
                drop(side);
                barrier(&comm).await.unwrap();
            }
            for _ in 0..3 {
                let side = comm.duplicate(&Options::default()).unwrap();
                barrier(&shrink(&side).await.unwrap()).await.unwrap();
            }
            assert!(now() < SECOND);
        });
    }
}

#[test]
fn a_job_that_is_stopped_during_a_shrink_has_its_timeout_again() {
    for job in jobs(3) {
        let stop = |rank| Fault::freeze(rank).at(SECOND).lasting(2 * TIMEOUT);
        let results = run((0..3).map(stop).fold(job, Simulation::fault), async |comm| {
            sleep(if comm.rank() == 2 { 2 * TIMEOUT + 5 * SECOND } else { MS }).await;
            shrink(&comm).await.unwrap().size()
        });
        assert_eq!(results, [3; 3]);
    }
}

#[test]
fn a_receive_from_any_rank_minds_only_how_its_own_groups_members_have_left_it() {
    for job in jobs(4) {
        run(job, async |comm| {
            let (rank, options) = (comm.rank(), Options::default());
            let side = comm.duplicate(&options).unwrap();
            if rank > 0 {
                sleep(rank as u32 * SECOND).await;
                if rank == 2 {
                    comm.subset(&[2], &options).unwrap().abort("on purpose");
                }
                drop(side);
                sleep(MS).await;
                if rank == 1 {
                    inject(Fault::crash(1)).await;
                }
                return sleep(TIMEOUT).await;
            }
            for (blamed, seconds) in [(&[2][..], 2), (&[1, 2, 3], 3)] {
                let error = side.receive_async([0u8], Source::Any, 0).await.unwrap_err().error;
                assert_eq!((error.blamed(), now().as_secs()), (blamed, seconds));
            }
            let alone = comm.subset(&[0], &options).unwrap();
            let error = alone.receive_async([0u8], Source::Any, 0).await.unwrap_err().error;
            assert_eq!(error.kind(), Deadline);
        });
    }
}
