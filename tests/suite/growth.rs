//! Groups of real processes take in newcomers, on shared memory and on TCP.

mod cluster;

use std::sync::Arc;
use std::time::{Duration, Instant};

use allfold::{Communicator, ErrorKind, FileStore, Offload, OffloadStatus, Options};
use rustix::process::Signal;

use self::cluster::{Cluster, MOMENT, NEWCOMER, describe, on_each_backend, rank_code};
use crate::harness::{TIMEOUT, aggregator, on_threads, options};
use crate::hosts::{Hosts, MASTER_PORT};
use crate::job::{free_port, supervise};

/// Kills ranks 0 and 1 of three in turn, and replaces each.
fn replace_two_ranks(mut cluster: Cluster) {
    cluster.kill(0);
    let early = cluster.replace(0, 3);
    cluster.job.tell([1, 2], "shrink");
    cluster.expect_job([1, 2], "[]");
    cluster.job.tell([1, 2], "grow 1");
    cluster.expect_job([early, 1, 2], "[0]");

    cluster.kill(1);
    cluster.job.tell([early, 2], "shrink");
    cluster.expect_job([early, 2], "[0]");
    cluster.job.tell([early, 2], "grow 1 async");
    std::thread::sleep(MOMENT);
    let late = cluster.replace(1, 3);
    cluster.expect_job([early, late, 2], "[1]");
    cluster.finish([early, late, 2]);
}

#[test]
fn replacements_take_the_places_of_the_dead_and_nothing_leaks() {
    on_each_backend(3, replace_two_ranks);
}

#[test]
fn replacements_find_the_job_through_its_store() {
    supervise(rank_code, || {
        let folder = tempfile::tempdir().unwrap();
        let store = [("ALLFOLD_STORE", folder.path().to_str().unwrap()), ("ALLFOLD_TOKEN", "")];
        replace_two_ranks(Cluster::new(3, &store));
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    });
}

#[test]
fn one_rank_grows_and_a_spare_newcomer_waits_for_the_next_time() {
    on_each_backend(1, |mut cluster| {
        let (first, second) = (cluster.replace(2, 3), cluster.replace(1, 3));
        cluster.job.tell([0], "grow 2");
        cluster.expect_job([0, second, first], "[1, 2]");

        let spares = [cluster.add(), cluster.add()];
        cluster.job.tell(0..3, "grow 1");
        (0..3).for_each(|process| assert!(cluster.job.hear(process).ends_with("of 4, new [3]")));
        // One of them is still joining, and obeys this once it has.
        cluster.job.tell(0..3, "grow 1");
        cluster.job.tell(spares, "grow 1 within 60000");
        (0..3).for_each(|process| assert!(cluster.job.hear(process).ends_with("of 5, new [4]")));
        let mut answers = spares.map(|process| cluster.job.hear(process));
        answers.sort();
        assert_eq!(answers, ["3 of 4, new [3]", "4 of 5, new [4]"]);
    });
}

#[test]
fn without_a_newcomer_the_group_goes_on_and_can_try_again() {
    on_each_backend(2, |mut cluster| {
        let patient = cluster.replace(2, 4);
        cluster.job.tell(0..2, "grow 2 within 700");
        cluster.expect_error(0..2, "Startup []", "of 2 newcomers came before the timeout");
        cluster.expect_usable(0..2);
        cluster.job.tell(0..2, "grow 1");
        cluster.expect_job([0, 1, patient], "[2]");
        cluster.finish(0..3);
    });
}

#[test]
fn a_newcomer_that_dies_while_it_waits_is_replaced_by_the_next() {
    on_each_backend(2, |mut cluster| {
        cluster.job.tell(0..2, "grow 2");
        let doomed = cluster.replace(2, 4);
        std::thread::sleep(MOMENT);
        cluster.kill(doomed);
        let (third, fourth) = (cluster.replace(2, 4), cluster.add());
        cluster.expect_job([0, 1, third, fourth], "[2, 3]");
        cluster.finish([0, 1, third, fourth]);
    });
}

/// Has a growth by two wait for a newcomer that froze after it applied. If it froze before that,
/// the growth waits for its application. Returns it and the other newcomer.
fn freeze_a_newcomer(cluster: &mut Cluster, command: &str) -> (usize, usize) {
    cluster.job.tell(0..2, command);
    let frozen = cluster.replace(2, 4);
    std::thread::sleep(MOMENT);
    cluster.job.signal(frozen, Signal::STOP);
    (frozen, cluster.replace(3, 4))
}

#[test]
fn a_newcomer_that_freezes_fails_one_growth_and_joins_the_next() {
    on_each_backend(2, |mut cluster| {
        let (frozen, other) = freeze_a_newcomer(&mut cluster, "grow 2 within 1500");
        cluster.expect_error(0..2, "Startup []", "before the timeout");
        cluster.expect_usable(0..2);
        cluster.job.signal(frozen, Signal::CONT);
        cluster.job.tell(0..2, "grow 2");
        cluster.expect_job([0, 1, frozen, other], "[2, 3]");
        cluster.finish(0..4);
    });
}

#[test]
fn a_newcomer_that_dies_during_start_up_costs_no_timeout() {
    on_each_backend(2, |mut cluster| {
        let (frozen, other) = freeze_a_newcomer(&mut cluster, "grow 2");
        std::thread::sleep(MOMENT);
        cluster.kill(frozen);
        let (next, since) = (cluster.replace(2, 4), Instant::now());
        let answers = [0, 1].map(|process| cluster.job.hear(process));
        assert!(since.elapsed() < TIMEOUT / 3);
        // On a busy machine it may have died before the other came.
        if answers[0].starts_with("Startup") {
            assert!(answers.iter().all(|it| it.contains("left during start-up")), "{answers:?}");
            cluster.job.tell(0..2, "grow 2");
            cluster.expect_job([0, 1, next, other], "[2, 3]");
        } else {
            cluster.job.expect([next], "2 of 4, new [2, 3]");
            cluster.job.expect([other], "3 of 4, new [2, 3]");
        }
        cluster.finish([0, 1, next, other]);
    });
}

fn lose_a_waiting_member(mut cluster: Cluster, victim: usize) {
    let survivors = Vec::from_iter((0..3).filter(|&it| it != victim));
    cluster.job.tell(0..3, "grow 2");
    let waiting = cluster.replace(3, 4);
    std::thread::sleep(MOMENT);
    cluster.kill(victim);
    cluster.expect_error(survivors.clone(), &format!("PeerLost [{victim}]"), "grow");
    cluster.job.tell(survivors.clone(), "shrink");
    cluster.expect_job(survivors.clone(), "[]");
    cluster.job.tell(survivors.clone(), "grow 1");
    let all = survivors.into_iter().chain([waiting]);
    cluster.expect_job(all.clone(), "[2]");
    cluster.finish(all);
}

#[test]
fn the_death_of_rank_0_ends_the_wait_and_another_takes_its_port() {
    on_each_backend(3, |cluster| lose_a_waiting_member(cluster, 0));
}

#[test]
fn the_death_of_another_member_ends_the_wait() {
    on_each_backend(3, |cluster| lose_a_waiting_member(cluster, 2));
}

#[test]
fn a_frozen_rank_0_fails_the_old_group_and_the_newcomer_finds_the_next() {
    supervise(rank_code, || {
        let folder = tempfile::tempdir().unwrap();
        let mut cluster = Cluster::new(3, &[("ALLFOLD_STORE", folder.path().to_str().unwrap())]);
        cluster.job.tell(0..3, "timeout 3000");
        cluster.job.expect(0..3, "set");
        let waiting = cluster.add();
        cluster.job.tell(0..3, "grow 2 within 60000");
        std::thread::sleep(2 * MOMENT);
        cluster.job.signal(0, Signal::STOP);
        cluster.expect_error(1..3, "Deadline [0]", "grow");
        cluster.job.tell(1..3, "shrink");
        cluster.expect_job(1..3, "[]");
        cluster.job.tell(1..3, "grow 1 within 60000");
        cluster.expect_job([1, 2, waiting], "[2]");
    });
}

#[test]
fn a_member_that_cancels_frees_the_others_and_the_port() {
    on_each_backend(3, |mut cluster| {
        for canceller in [0, 2] {
            let others = (0..3).filter(|&it| it != canceller);
            cluster.job.tell(others.clone(), "grow 1");
            cluster.job.tell([canceller], "cancel");
            cluster.job.expect([canceller], "cancelled");
            cluster.expect_error(others, &format!("Aborted [{canceller}]"), "cancelled");
            cluster.expect_usable(0..3);
        }
        cluster.job.tell(0..3, "grow 1");
        cluster.add();
        cluster.expect_job(0..4, "[3]");
        cluster.finish(0..4);
    });
}

#[test]
fn only_newcomers_of_this_job_get_in_and_they_take_its_options() {
    supervise(rank_code, || {
        let mut cluster = Cluster::new(2, &[("ALLFOLD_BACKEND", "tcp"), ("ALLFOLD_ATTEMPT", "1")]);
        cluster.job.tell(0..2, "grow 1");
        for (variables, words) in [
            (&[NEWCOMER, ("ALLFOLD_TOKEN", "another")][..], "has a different token"),
            (&[NEWCOMER, ("ALLFOLD_JOB_ID", "another")], "Give each job an address"),
            (&[NEWCOMER, ("ALLFOLD_ATTEMPT", "0")], "belongs to attempt 0"),
            (&[NEWCOMER, ("ALLFOLD_ATTEMPT", "2")], "belongs to attempt 2"),
            (&[], "set ALLFOLD_NEWCOMER=1"),
        ] {
            let refused = cluster.start(1, 2, variables);
            cluster.expect_error([refused], "Startup", words);
        }
        let rank_0 = cluster.start(0, 2, &[]);
        cluster.expect_error([rank_0], "Startup", "set ALLFOLD_NEWCOMER=1");
        let differs = [NEWCOMER, ("ALLFOLD_BACKEND", "shm"), ("ALLFOLD_ALGORITHM", "ring")];
        let twin = cluster.start(0, 2, &differs);
        cluster.expect_job([0, 1, twin], "[2]");
        cluster.finish([0, 1, twin]);
    });
}

#[test]
fn a_newcomer_that_nobody_takes_says_so() {
    let options = Options::default().newcomer(true).token("test").timeout(MOMENT);
    let error =
        Communicator::join(&options.address(format!("127.0.0.1:{}", free_port()))).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Startup);
    assert!(error.to_string().contains("Check that the job calls grow"), "{error}");
    let error = Communicator::join(&Options::default().newcomer(true)).unwrap_err();
    assert!(error.to_string().contains("need a place to meet"), "{error}");
}

#[test]
fn bad_arguments_leave_the_group_working() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = Options::default().address(taken.local_addr().unwrap().to_string());
    on_threads(3, &options().token("test"), |comm| {
        let (plain, is_odd) = (Options::default(), comm.rank() == 1);
        for (count, options, kind, words) in [
            (0, &plain, ErrorKind::InvalidArgument, "newcomers, not 0"),
            (usize::MAX, &plain, ErrorKind::InvalidArgument, "it can take 1 to"),
            (comm.rank() % 2, &plain, ErrorKind::Mismatch, "the number of newcomers is"),
            (1, &plain.clone().strict(is_odd), ErrorKind::Mismatch, "the strict option is"),
            (1, &plain.clone().timeout(Duration::ZERO), ErrorKind::InvalidArgument, "timeout"),
            (1, &plain, ErrorKind::InvalidArgument, "a job of threads"),
            (1, &taken, ErrorKind::Startup, "cannot take newcomers at 127.0.0.1"),
        ] {
            let error = comm.grow(count, options).unwrap_err();
            assert!(error.kind() == kind && error.to_string().contains(words), "{error}");
            assert_eq!(error.blamed(), if kind == ErrorKind::Mismatch { &[1][..] } else { &[] });
            describe(&comm).unwrap();
        }
        comm.close().unwrap();
    });
}

#[test]
fn a_subgroup_grows_through_a_store_and_keeps_its_name_and_its_aggregator() {
    let folder = tempfile::tempdir().unwrap();
    let place = options().store(Arc::new(FileStore::new(folder.path()))).interface("lo");
    let base = options().aggregator(aggregator()).backend(allfold::Backend::Tcp);
    let check = |comm: Communicator| {
        assert_eq!((comm.name(), comm.backend()), ("pair", "tcp"));
        assert_eq!(comm.offload(), OffloadStatus::Taken);
        describe(&comm).unwrap()
    };
    std::thread::scope(|scope| {
        let newcomer = place.clone().newcomer(true).aggregator(aggregator());
        let newcomer = scope.spawn(move || check(Communicator::join(&newcomer).unwrap()));
        let answers = on_threads(3, &base, |comm| {
            let pair = Options::default().name("pair").offload(Offload::Required);
            let pair = comm.split((comm.rank() > 0).then_some(0), 0, &pair).unwrap()?;
            Some(check(pair.grow(1, &place).unwrap()))
        });
        assert_eq!(answers[1..], [0, 1].map(|rank| Some(format!("{rank} of 3, new [2]"))));
        assert_eq!(newcomer.join().unwrap(), "2 of 3, new [2]");
    });
}

#[test]
fn an_abort_ends_the_wait() {
    let place = Options::default().address(format!("127.0.0.1:{}", free_port()));
    on_threads(2, &options().token("test"), |comm| {
        let error = std::thread::scope(|scope| {
            if comm.rank() == 1 {
                scope.spawn(|| (std::thread::sleep(MOMENT), comm.abort("enough")));
            }
            comm.grow(1, &place).unwrap_err()
        });
        assert_eq!((error.kind(), error.blamed()), (ErrorKind::Aborted, &[1][..]), "{error}");
        assert!(error.to_string().contains("enough"), "{error}");
    });
}

#[test]
fn rank_0_on_another_host_needs_an_address_of_its_own() {
    supervise(rank_code, || {
        let Some(hosts) = Hosts::new(&["eth0", "eth0"]) else { return };
        let mut cluster = Cluster::new(0, &[]);
        cluster.job = hosts.start(&[0, 1, 1]);
        cluster.job.tell(0..3, "join");
        cluster.expect_job(0..3, "[]");
        cluster.kill(0);
        cluster.job.tell(1..3, "shrink");
        cluster.expect_job(1..3, "[]");
        cluster.job.tell(1..3, "grow 1");
        cluster.expect_error(1..3, "Startup []", "it runs on another host");

        let mut newcomer = hosts.rank(0, 0, 3);
        newcomer.envs([NEWCOMER, ("MASTER_ADDR", &Hosts::address(1))]);
        cluster.job.add(newcomer);
        cluster.job.tell([3], "join");
        cluster.job.tell(1..3, format!("grow 1 at {}:{MASTER_PORT}", Hosts::address(1)));
        cluster.expect_job([3, 1, 2], "[0]");
        cluster.finish(1..4);
    });
}
