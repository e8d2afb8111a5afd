//! Jobs on several hosts: shared memory and TCP together, and links that are cut.

use std::time::{Duration, Instant};

use allfold::{Algorithm, Collective, Communicator, ErrorKind, Op};
use futures_lite::future::block_on;
use rustix::process::Signal;

use crate::cases::{Mode, Reference, Setting, algorithms, cases, check};
use crate::harness::{is_full, options, samples};
use crate::hosts::Hosts;
use crate::job::{listen, say, supervise};

#[test]
fn shared_memory_and_tcp_together_give_right_results() {
    let rank_code = || {
        let settings = Setting::all().into_iter();
        for setting in settings.filter(|setting| setting.mode == Mode::Plain || is_full()) {
            let Some(comm) = setting.unless_refused(5, Communicator::join(&setting.options()))
            else {
                continue;
            };
            assert_eq!(comm.backend(), "shm+tcp");
            for &collective in Collective::ALL {
                if setting.algorithm.is_none_or(|it| algorithms(collective).contains(&it)) {
                    let seed = (collective, setting.algorithm);
                    for case in samples(cases(&[collective], 20_000), 2, seed) {
                        let reference = Reference::new(case, setting.mode, comm.size());
                        block_on(check(&comm, &reference)).unwrap();
                    }
                }
            }
            comm.close().unwrap();
        }
    };
    supervise(rank_code, || {
        let Some(hosts) = Hosts::new(&["eth0", "ens5", "ib0"]) else { return };
        hosts.add_dead_end(1, "docker0", "198.51.100.1/24");
        hosts.start(&[0, 1, 0, 1, 2]).finish(0..5);
    });
}

/// Reduces around a ring until that fails, and tells the error.
fn reduce_until_cut(timeout: Duration) {
    let comm = Communicator::join(&options().algorithm(Algorithm::Ring)).unwrap();
    let ring = comm.duplicate(&options().timeout(timeout)).unwrap();
    let mut data = vec![0u32; 1 << 18];
    // Every pair has a link from here on.
    comm.duplicate(&options().algorithm(Algorithm::Direct)).unwrap().barrier().unwrap();
    say("reducing");
    let error = std::iter::repeat_with(|| ring.all_reduce(&mut data, Op::Sum));
    let error = error.filter_map(Result::err).next().unwrap();
    assert!(matches!(error.kind(), ErrorKind::Deadline | ErrorKind::PeerLost), "{error:?}");
    say(format_args!("{:?} {error}", error.blamed()));
    listen();
}

/// The error of each of three ranks, each on its own host, and how long the last took.
fn errors_after(cut: impl FnOnce(&Hosts)) -> Option<([String; 3], Duration)> {
    let hosts = Hosts::new(&["eth0"; 3])?;
    let job = hosts.start(&[0, 1, 2]);
    job.expect(0..3, "reducing");
    cut(&hosts);
    let start = Instant::now();
    let errors = [0, 1, 2].map(|rank| job.hear(rank));
    let elapsed = start.elapsed();
    println!("after {elapsed:?}: {errors:#?}");
    job.tell(0..3, "end");
    job.finish(0..3);
    Some((errors, elapsed))
}

fn a_host_goes_down(timeout: Duration, limit: Duration) {
    let supervisor = || {
        let Some((errors, elapsed)) = errors_after(|hosts| hosts.set_link(2, false)) else {
            return;
        };
        for error in &errors[..2] {
            assert!(error.starts_with("[2]") && error.contains("rank 2 (node2"), "{error}");
        }
        // From where it stands, the others have gone.
        assert!(errors[2].contains("rank 2") && !errors[2].starts_with("[]"), "{}", errors[2]);
        assert!(elapsed < limit);
    };
    supervise(|| reduce_until_cut(timeout), supervisor);
}

fn a_pair_is_cut(timeout: Duration, limit: Duration) {
    let supervisor = || {
        let Some((errors, elapsed)) = errors_after(|hosts| hosts.cut([1, 2])) else { return };
        for error in errors {
            assert!(error.starts_with("[1, 2]"), "{error}");
            assert!(error.contains("rank 1 (node1") && error.contains("rank 2 (node2"), "{error}");
        }
        assert!(elapsed < limit);
    };
    supervise(|| reduce_until_cut(timeout), supervisor);
}

/// A rank has an eighth of it to answer, which must be enough on a busy machine.
const SHORT: Duration = Duration::from_secs(8);
const LONG: Duration = Duration::from_secs(600);

#[test]
fn a_host_whose_link_goes_down_is_named_at_the_deadline() {
    a_host_goes_down(SHORT, 10 * SHORT);
}

#[test]
fn a_cut_between_two_hosts_names_both_at_the_deadline() {
    a_pair_is_cut(SHORT, 10 * SHORT);
}

/// Rank 0 sends more than the sockets hold, while `hold_up` keeps it from rank 1.
fn a_broadcast_outlasts(hold_up: impl FnOnce(&Hosts, &crate::job::Job)) {
    let rank_code = || {
        let comm = Communicator::join(&options().timeout(LONG)).unwrap();
        comm.barrier().unwrap();
        let mut data = vec![comm.rank() as u8 + 1; 16 << 20];
        say("ready");
        listen();
        comm.broadcast(&mut data, 0).unwrap();
        assert!(data.iter().all(|&byte| byte == 1));
        comm.close().unwrap();
    };
    supervise(rank_code, || {
        let Some(hosts) = Hosts::new(&["eth0"; 2]) else { return };
        hosts.run(1, "echo 4096 8192 8192 >/proc/sys/net/ipv4/tcp_rmem");
        let job = hosts.start(&[0, 1]);
        job.expect(0..2, "ready");
        hold_up(&hosts, &job);
        job.finish(0..2);
    });
}

#[test]
fn a_link_that_comes_back_in_time_does_no_harm() {
    a_broadcast_outlasts(|hosts, job| {
        hosts.set_link(1, false);
        job.tell(0..2, "go");
        std::thread::sleep(Duration::from_secs(1));
        hosts.set_link(1, true);
    });
}

#[test]
#[ignore = "waits for longer than a link may be silent"]
fn a_stopped_rank_with_a_full_window_is_not_taken_for_a_dead_link() {
    a_broadcast_outlasts(|_, job| {
        job.signal(1, Signal::STOP);
        job.tell(0..2, "go");
        std::thread::sleep(Duration::from_secs(100));
        job.signal(1, Signal::CONT);
    });
}
