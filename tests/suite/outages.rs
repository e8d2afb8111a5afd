//! Jobs of real processes on a network that fails for a while: they go on, and compute the same.

use std::sync::atomic::{AtomicU32, Ordering};
use std::thread::sleep;
use std::time::{Duration, Instant};

use allfold::{Communicator, ErrorKind, Op};
use rustix::process::Signal;

use crate::harness::options;
use crate::hosts::{Hosts, skip};
use crate::job::{Job, listen, say, supervise};

/// Longer than it takes to notice a silent connection, and to give up the first dial beside it.
const LONG: Duration = Duration::from_secs(5);
const SHORT: Duration = Duration::from_millis(300);

/// Makes checked all-reduces of all lengths. Each word of the supervisor is answered once a whole
/// call has followed it on every rank, and "end" ends them.
fn reduce_until_told() {
    static ASKED: AtomicU32 = AtomicU32::new(0);
    std::thread::spawn(|| {
        while listen() != "end" {
            ASKED.fetch_add(1, Ordering::Relaxed);
        }
        ASKED.store(u32::MAX, Ordering::Relaxed);
    });
    let comm = Communicator::join(&options()).unwrap();
    let (rank, size, mut answered) = (comm.rank() as u64, comm.size() as u64, 0);
    for (call, len) in (0..).zip([1, 300, 20_000, 1 << 19].into_iter().cycle()) {
        let mut data = Vec::from_iter((0..len).map(|at| (at + call) * (rank + 1)));
        comm.all_reduce(&mut data, Op::Sum).unwrap();
        assert!(data.into_iter().eq((0..len).map(|at| (at + call) * size * (size + 1) / 2)));
        let mut asked = [ASKED.load(Ordering::Relaxed)];
        comm.all_reduce(&mut asked, Op::Min).unwrap();
        match asked {
            [u32::MAX] => return comm.close().unwrap(),
            [asked] if std::mem::replace(&mut answered, asked) < asked => say("reducing"),
            _ => {}
        }
    }
}

fn expect_progress(job: &Job) {
    job.tell(0..3, "report");
    job.expect(0..3, "reducing");
}

/// Three ranks on these hosts outlast `faults`.
fn outlast(variables: &[(&str, &str)], host_of: [usize; 3], faults: impl FnOnce(&Hosts, &Job)) {
    supervise(reduce_until_told, || {
        let Some(hosts) = Hosts::new(&["eth0"; 3]) else { return };
        let job = Job::start((0..3).map(|rank| {
            let mut command = hosts.rank(host_of[rank], rank, 3);
            command.envs(variables.iter().copied());
            command
        }));
        expect_progress(&job);
        faults(&hosts, &job);
        expect_progress(&job);
        job.tell(0..3, "end");
        job.finish(0..3);
    });
}

const RESET: &str = "ss --kill --no-header --tcp state established";

/// Resets the connections that `host` has.
fn reset(hosts: &Hosts, host: usize) {
    if hosts.command(host, "sh").args(["-c", RESET]).output().unwrap().stdout.is_empty() {
        skip("the kernel does not let `ss --kill` reset a socket");
    }
}

/// Resets the connections of the first `among` hosts, also while their links resume.
fn reset_often(hosts: &Hosts, job: &Job, among: usize) {
    reset(hosts, 0);
    for round in 0..10 {
        hosts.run(round % among, &format!("for _ in 1 2 3; do {RESET} >/dev/null 2>&1; done"));
        expect_progress(job);
    }
}

#[test]
fn an_interface_goes_down_and_a_cable_is_pulled() {
    outlast(&[], [0, 1, 2], |hosts, job| {
        hosts.run(1, "ip link set eth0 down");
        sleep(LONG);
        hosts.run(1, "ip link set eth0 up");
        expect_progress(job);
        for outage in [SHORT, LONG] {
            hosts.set_cable(2, false);
            sleep(outage);
            hosts.set_cable(2, true);
            expect_progress(job);
        }
    });
}

#[test]
fn connections_are_reset_again_and_again() {
    outlast(&[], [0, 1, 2], |hosts, job| reset_often(hosts, job, 3));
}

#[test]
fn a_reset_is_heard_at_one_end_only() {
    outlast(&[], [0, 1, 2], |hosts, _| {
        hosts.set_cable(1, false);
        sleep(SHORT);
        reset(hosts, 1);
        hosts.set_cable(1, true);
    });
}

#[test]
fn a_stopped_rank_keeps_what_its_reset_connections_held() {
    outlast(&[], [0, 1, 2], |hosts, job| {
        job.signal(1, Signal::STOP);
        sleep(SHORT);
        reset(hosts, 1);
        sleep(SHORT);
        job.signal(1, Signal::CONT);
    });
}

#[test]
fn ucx_outlasts_resets_of_its_out_of_band_connections() {
    if !crate::ucx::is_installed() {
        return skip("UCX is not installed");
    }
    let variables = [("ALLFOLD_BACKEND", "ucx"), ("UCX_TLS", "sm")];
    outlast(&variables, [0; 3], |hosts, job| reset_often(hosts, job, 1));
}

#[test]
fn a_pair_is_first_used_during_an_outage() {
    // In a job this large, only neighbours connect at start-up.
    const SIZE: usize = 17;
    const PAIR: [usize; 2] = [3, 9];
    let rank_code = || {
        let comm = Communicator::join(&options()).unwrap();
        say("joined");
        listen();
        if let Some(at) = PAIR.iter().position(|&rank| rank == comm.rank()) {
            let mut heard = [0];
            comm.send(&[at as u8 + 1], PAIR[1 - at], 0).unwrap();
            comm.receive(&mut heard, PAIR[1 - at], 0).unwrap();
            assert_eq!(heard, [2 - at as u8]);
        }
        comm.barrier().unwrap();
        comm.close().unwrap();
    };
    supervise(rank_code, || {
        let Some(hosts) = Hosts::new(&["eth0"; 2]) else { return };
        let job = hosts.start(&Vec::from_iter((0..SIZE).map(|rank| usize::from(rank == PAIR[1]))));
        job.expect(0..SIZE, "joined");
        hosts.run(1, "ip link set eth0 down");
        job.tell(0..SIZE, "go");
        sleep(LONG);
        hosts.run(1, "ip link set eth0 up");
        // No rank may linger for a link to one that has ended meanwhile.
        let healed_at = Instant::now();
        job.finish(0..SIZE);
        assert!(healed_at.elapsed() < 8 * LONG);
    });
}

#[test]
fn a_rank_that_is_killed_before_its_first_call_leaves_proof() {
    let rank_code = || {
        let comm = Communicator::join(&options()).unwrap();
        say("joined");
        listen();
        let error = comm.barrier().unwrap_err();
        assert_eq!((error.kind(), error.blamed()), (ErrorKind::PeerLost, &[1][..]), "{error}");
        // One rank of two is no majority, unless the other is known to have ended.
        assert_eq!(comm.shrink(&options()).unwrap().size(), 1);
    };
    supervise(rank_code, || {
        let job = Job::local(2, &[("ALLFOLD_BACKEND", "tcp")]);
        job.expect(0..2, "joined");
        job.signal(1, Signal::KILL);
        job.tell([0], "go");
        job.finish([0]);
    });
}

#[test]
fn ranks_that_cannot_reach_each_other_fail_at_start_up() {
    let rank_code = || {
        let joined = Communicator::join(&options().timeout(2 * LONG));
        say(joined.unwrap_err());
    };
    supervise(rank_code, || {
        let Some(hosts) = Hosts::new(&["eth0"; 3]) else { return };
        hosts.cut([1, 2]);
        let job = hosts.start(&[0, 1, 2]);
        for error in [0, 1, 2].map(|rank| job.hear(rank)) {
            let named = "cannot connect to rank 2 over TCP: it could not be reached at 192.0.2.3";
            assert!(error.contains("on rank 1 (node1") && error.contains(named), "{error}");
        }
        job.finish(0..3);
    });
}
