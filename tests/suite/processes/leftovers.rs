//! However a job ends, it leaves no file, thread, descriptor or mapping behind.

use std::collections::BTreeSet;
use std::fs;
use std::time::Instant;

use allfold::{Communicator, Op, Options};
use rustix::process::Signal;

use super::{BACKENDS, SECOND, join, on_each_backend, reduce, reduce_until_failure};
use crate::harness::options;
use crate::hosts::Hosts;
use crate::job::{Job, free_port, supervise};

pub fn listing(folder: &str) -> BTreeSet<String> {
    let name = |entry: fs::DirEntry| entry.file_name().into_string().unwrap();
    fs::read_dir(folder).unwrap().flatten().map(name).collect()
}

fn holdings() -> (BTreeSet<String>, BTreeSet<String>, usize) {
    let mappings = fs::read_to_string("/proc/self/maps").unwrap().matches("memfd:").count();
    (listing("/proc/self/fd"), listing("/proc/self/task"), mappings)
}

#[track_caller]
pub fn assert_leaves_nothing(work: impl FnOnce()) {
    let before = holdings();
    work();
    // The kernel lists a thread for a moment after it has been joined.
    let start = Instant::now();
    while holdings().1 != before.1 && start.elapsed() < 10 * SECOND {
        std::thread::sleep(SECOND / 100);
    }
    assert_eq!(holdings(), before);
}

#[test]
fn a_process_gets_back_all_that_a_job_held() {
    let rank_code = || {
        assert_leaves_nothing(|| {
            let comm = join();
            let mut shared = comm.allocate::<u32>(100_000).unwrap();
            comm.duplicate(&Options::default()).unwrap().all_reduce(&mut shared, Op::Sum).unwrap();
            drop(comm.barrier_async());
        });
        assert_leaves_nothing(|| {
            let comm = join();
            reduce(&comm, 100_000 + comm.rank()).unwrap_err();
        });
        assert_leaves_nothing(|| {
            let panicking = std::panic::catch_unwind(|| {
                let comm = join();
                let _in_flight = comm.duplicate(&Options::default()).unwrap().barrier_async();
                std::panic::resume_unwind(Box::new("planned"))
            });
            assert!(panicking.is_err_and(|payload| payload.downcast_ref() == Some(&"planned")));
        });
    };
    on_each_backend(3, rank_code, |job| job.finish(0..3));
}

#[test]
fn a_start_that_fails_leaves_nothing() {
    let rank_code = || {
        let hasty = options().timeout(SECOND / 2);
        assert_leaves_nothing(|| drop(Communicator::join(&hasty).unwrap_err()));
    };
    supervise(rank_code, || {
        let port = free_port();
        let rank = |rank| Job::local_rank(rank, 3, port);
        Job::start([0, 1].map(rank)).finish(0..2);
    });
}

#[test]
fn killed_ranks_leave_no_file_and_no_listener() {
    let rank_code = || {
        std::env::set_current_dir("/dev/shm").unwrap();
        let comm = join();
        let _shared = comm.allocate::<u32>(100_000).unwrap();
        reduce_until_failure(&comm);
    };
    supervise(rank_code, || {
        for backend in BACKENDS {
            let Some(hosts) = Hosts::new(&["eth0"]) else { return };
            hosts.run(0, "mount -t tmpfs tmpfs /dev/shm");
            let job = Job::start((0..3).map(|rank| {
                let mut command = hosts.rank(0, rank, 3);
                command.envs([("ALLFOLD_BACKEND", backend), ("TMPDIR", "/dev/shm")]);
                command
            }));
            job.expect(0..3, "reducing");
            (0..3).for_each(|rank| job.signal(rank, Signal::KILL));
            drop(job);
            hosts.run(0, r#"left=$(ls -A /dev/shm; ss -Hltx); echo "$left"; [ -z "$left" ]"#);
        }
    });
}
