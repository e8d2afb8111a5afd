//! The checks that every back end must pass: on the transports of `UCX_TLS` if that is set, and
//! otherwise on shared memory and then on TCP.

mod common;

use std::io::Write;
use std::process::Command;
use std::task::Waker;
use std::time::{Duration, Instant};

use allfold_transport_core::conformance::{self, Fixture};
use allfold_transport_core::{Access, Arm, Event, Peer, Post, Span, Transport};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

struct OneProcess;

impl Fixture for OneProcess {
    fn connect(&mut self, ranks: usize) -> Vec<Box<dyn Transport>> {
        common::job(ranks)
    }
}

/// A rank that is busy with one peer peeks, and does not poll.
fn a_rank_that_looks_at_one_link_serves_the_others() {
    let (mut word, source) = ([0u8; 8], [7u8; 8]);
    let [mut target, _bystander, mut origin] = common::job(3).try_into().ok().unwrap();
    // SAFETY: the word outlives the transports.
    let key = unsafe { target.rdma().unwrap().register(Span::host(word.as_mut_ptr(), 8)) };
    let remote = origin.rdma().unwrap().import(Peer(0), &key.unwrap()).unwrap();
    let deadline = Instant::now() + Duration::from_secs(60);
    // The first put makes the link, which takes polls.
    for target_polls in [true, false] {
        let (mut post, mut events) = (Post::TryAgain, Vec::new());
        while !matches!(post, Post::Pending(ticket) if events.contains(&Event::SourceFree(ticket)))
        {
            assert!(Instant::now() < deadline, "a put is not served");
            if post == Post::TryAgain {
                let rdma = origin.rdma().unwrap();
                // SAFETY: the source outlives the transports.
                post = unsafe { rdma.access(remote, 0, Access::Put, Span::from(&source[..])) };
            }
            origin.poll(&mut events);
            assert!(target.peek(Peer(1), 0).is_none());
            if target_polls {
                target.poll(&mut Vec::new());
            }
        }
    }
    drop(target);
    assert_eq!(word, source);
}

/// UCX itself does not sleep while a queue is full, or a connection unanswered.
fn a_rank_sleeps_while_a_stopped_peer_takes_nothing() {
    let (mut memory, source) = (vec![0u8; 16 << 20], vec![7u8; 16 << 20]);
    let [mut target, mut origin] = common::job(2).try_into().ok().unwrap();
    // SAFETY: the memory outlives the transports.
    let key = unsafe { target.rdma().unwrap().register(Span::host(memory.as_mut_ptr(), 16 << 20)) };
    let remote = origin.rdma().unwrap().import(Peer(0), &key.unwrap()).unwrap();
    let deadline = Instant::now() + Duration::from_secs(60);
    // SAFETY: so does the source.
    while unsafe { origin.rdma().unwrap().access(remote, 0, Access::Put, Span::from(&source[..])) }
        == Post::TryAgain
    {
        assert!(Instant::now() < deadline, "a put is not taken");
        [&mut target, &mut origin].into_iter().for_each(|it| it.poll(&mut Vec::new()));
    }
    let mut quiet_in_a_row = 0;
    while quiet_in_a_row < 100 {
        assert!(Instant::now() < deadline, "the rank cannot sleep");
        origin.poll(&mut Vec::new());
        let is_armed = origin.arm(Waker::noop()) == Arm::Armed;
        let watched = PollFd::from_borrowed_fd(origin.descriptor().unwrap(), PollFlags::IN);
        let is_quiet = is_armed && poll(&mut [watched], Some(&Timespec::default())) == Ok(0);
        quiet_in_a_row = if is_quiet { quiet_in_a_row + 1 } else { 0 };
    }
}

#[test]
fn every_check_passes() {
    if std::env::var_os("UCX_TLS").is_some() {
        println!("{}", common::open().unwrap().describe().join("\n"));
        a_rank_that_looks_at_one_link_serves_the_others();
        a_rank_sleeps_while_a_stopped_peer_takes_nothing();
        return conformance::run(&mut OneProcess);
    }
    if let Err(error) = common::open() {
        // Unlike `eprintln!`, this is not swallowed by the test harness.
        _ = writeln!(std::io::stderr(), "skipped the checks on UCX: {error}");
        return;
    }
    // Without a rendezvous, UCX never ends a receive whose sender has stopped halfway.
    let settings = [("sm", "all", "auto"), ("sm", "all", "inf"), ("tcp", "lo", "auto")];
    for (transports, devices, threshold) in settings {
        let mut again = Command::new(std::env::current_exe().unwrap());
        again.envs([("UCX_TLS", transports), ("UCX_NET_DEVICES", devices)]);
        again.env("UCX_RNDV_THRESH", threshold);
        assert!(again.status().unwrap().success(), "on {transports}, from {threshold} bytes");
    }
}
