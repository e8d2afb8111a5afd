//! A forked child can neither use its parent's job nor harm it.

use std::os::unix::process::CommandExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;

use allfold::{Communicator, Error, ErrorKind, Op, Options};
use futures_lite::future::block_on;
use rustix::process::{Pid, Signal, WaitOptions, waitpid};

use super::strangers::own_ports;
use super::{SECOND, assert_blames, join, on_each_backend, reduce, reduce_until_failure, within};
use crate::harness::{on_threads, options};
use crate::job::{listen, say};

/// Runs `work` in a child. The parent gets `kept` back, and the child's `work` gets a copy.
fn fork<T>(kept: T, work: impl FnOnce(T)) -> (T, Pid) {
    // SAFETY: the child leaves by `_exit`, and the test's other threads hold no lock that it needs.
    match Pid::from_raw(unsafe { libc::fork() }) {
        Some(child) => (kept, child),
        // SAFETY: neither call touches memory. The alarm ends a child that hangs.
        None => unsafe {
            libc::alarm(60);
            libc::_exit(catch_unwind(AssertUnwindSafe(|| work(kept))).is_err().into())
        },
    }
}

#[track_caller]
fn assert_succeeds(child: Pid) {
    let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0), "{status:?}");
}

#[track_caller]
fn assert_refused<T, E: Into<Error>>(outcome: Result<T, E>) {
    let error: Error = outcome.err().expect("the call went through").into();
    assert_eq!(error.kind(), ErrorKind::InvalidArgument);
    assert!(error.to_string().contains("fork"), "{error}");
}

fn assert_every_call_is_refused(comm: &Communicator) {
    let inherit = Options::default();
    assert_refused(comm.barrier());
    assert_refused(comm.all_reduce_async(vec![1u8], Op::Sum).wait());
    assert_refused(comm.send(&[1u8], 1 - comm.rank(), 0));
    assert_refused(block_on(comm.receive_async(vec![1u8], 1 - comm.rank(), 0)));
    assert_refused(comm.try_probe(1 - comm.rank(), 0));
    assert_refused(comm.flush());
    assert_refused(comm.allocate::<u8>(1));
    assert_refused(comm.duplicate(&inherit));
    assert_refused(comm.split(Some(0), 0, &inherit));
    assert_refused(comm.shrink(&inherit));
    comm.abort("this must not reach the parent's group");
    assert!(comm.recent_calls().is_empty());
}

#[test]
fn a_child_that_drops_all_it_inherited_does_no_harm() {
    let rank_code = || {
        let comm = join();
        let mut shared = comm.allocate::<u32>(10_000).unwrap();
        shared.fill(7);
        let subgroup = comm.duplicate(&Options::default()).unwrap();
        let other = 1 - comm.rank();
        let receives = [0, 1].map(|tag| comm.receive_async(vec![0u8], other, tag));
        reduce(&comm, 1000).unwrap();

        let (kept, child) = fork((comm, subgroup, shared, receives), |(comm, _, _, [first, _])| {
            assert_every_call_is_refused(&comm);
            assert_refused(first.wait());
        });
        assert_succeeds(child);

        let (comm, subgroup, mut shared, receives) = kept;
        subgroup.all_reduce(&mut shared, Op::Sum).unwrap();
        assert!(shared.iter().all(|&sum| sum == 14));
        for (tag, receive) in (0..).zip(receives) {
            comm.send(&[9u8], other, tag).unwrap();
            assert_eq!(receive.wait().unwrap().0, [9]);
        }
    };
    on_each_backend(2, rank_code, |job| job.finish(0..2));
}

#[test]
fn children_come_and_go_while_another_thread_is_in_calls() {
    let rank_code = || {
        let comm = join();
        std::thread::scope(|scope| {
            let forker = scope.spawn(|| {
                for _ in 0..20 {
                    assert_succeeds(fork(&comm, assert_every_call_is_refused).1);
                    assert!(Command::new("true").status().unwrap().success());
                    let mut forks_first = Command::new("true");
                    // SAFETY: the closure does nothing.
                    unsafe { forks_first.pre_exec(|| Ok(())) };
                    assert!(forks_first.status().unwrap().success());
                }
            });
            let mut is_done = [0];
            while is_done == [0] {
                reduce(&comm, 50_000).unwrap();
                is_done = [u8::from(forker.is_finished())];
                comm.all_reduce(&mut is_done, Op::Min).unwrap();
            }
        });
    };
    on_each_backend(2, rank_code, |job| job.finish(0..2));
}

#[test]
fn a_child_starts_a_job_of_its_own() {
    let rank_code = || {
        let (comm, child) = fork(join(), |inherited| {
            on_threads(2, &options(), |comm| reduce(&comm, 1000).unwrap());
            assert_refused(inherited.barrier());
        });
        assert_succeeds(child);
        reduce(&comm, 1000).unwrap();
    };
    on_each_backend(2, rank_code, |job| job.finish(0..2));
}

#[test]
fn a_living_child_does_not_hide_that_its_parent_was_killed() {
    let rank_code = || {
        let comm = join();
        reduce(&comm, 100_000).unwrap();
        if comm.rank() == 2 {
            // It lives until the supervisor tells it otherwise.
            fork((), |()| say(listen()));
        }
        assert_blames(&reduce_until_failure(&comm), ErrorKind::PeerLost, 2);
        say("named");
    };
    on_each_backend(4, rank_code, |job| {
        job.expect(0..4, "reducing");
        job.signal(2, Signal::KILL);
        within(SECOND, || job.expect([0, 1, 3], "named"));
        job.tell([2], "alive");
        job.expect([2], "alive");
        job.finish([0, 1, 3]);
    });
}

#[test]
fn a_living_child_does_not_keep_its_parents_listener() {
    let rank_code = || {
        let comm = join();
        if comm.rank() == 1 {
            fork((), |()| drop(std::io::stdin().lines().next()));
        }
        say("ready");
        // On TCP, this is when rank 0 first dials.
        if comm.rank() == 0 {
            listen();
            assert_blames(&within(SECOND, || comm.barrier()).unwrap_err(), ErrorKind::PeerLost, 1);
        } else {
            std::thread::sleep(60 * SECOND);
        }
    };
    on_each_backend(2, rank_code, |job| {
        job.expect(0..2, "ready");
        job.signal(1, Signal::KILL);
        job.tell([0], "go");
        job.finish([0]);
    });
}

#[test]
fn a_child_forked_during_start_up_does_not_keep_the_port() {
    let rank_code = || {
        if listen() == "late" {
            return (0..2).for_each(|_| reduce(&join(), 10).unwrap());
        }
        let starting = std::thread::spawn(join);
        while own_ports().is_empty() {
            std::thread::sleep(SECOND / 100);
        }
        fork((), |()| drop(std::io::stdin().lines().next()));
        say("forked");
        reduce(&starting.join().unwrap(), 10).unwrap();
        reduce(&join(), 10).unwrap();
    };
    on_each_backend(2, rank_code, |job| {
        job.tell([0], "early");
        job.expect([0], "forked");
        job.tell([1], "late");
        job.finish(0..2);
    });
}
