//! Faults of the network and of peers.

use std::time::Duration;

use allfold_backend_verbs::MAX_PAYLOAD;
use allfold_transport_core::conformance::run_check;
use allfold_transport_core::{Access, Peer, Post, Span};

use crate::support::*;

#[test]
fn packet_loss_changes_no_result() {
    let _loss = Fault::inject(
        "for port in sw0 sw1; do tc qdisc add dev $port root netem loss 2%; done",
        "for port in sw0 sw1; do tc qdisc del dev $port root; done",
    );
    for check in [
        "all_ends_can_connect_at_once",
        "puts_and_gets_move_just_their_bytes",
        "atomics_of_all_ranks_exclude_each_other",
        "whole_buffers_pass_unread_frames",
    ] {
        run_check(check, &mut Ports(ONE_RAIL));
    }
    assert!(!shell("tc -s qdisc show dev sw1").contains("dropped 0,"), "no packet was lost");
}

#[test]
fn a_downed_link_is_a_loss_that_names_the_port() {
    // The second rail fails, and only one end has work on it.
    let mut job = job(Setup { ack_timeout: Some(Duration::from_millis(300)), ..TWO_RAILS }, 2);
    deliver(&mut job, 0, 1, MAX_PAYLOAD);
    let _cut = Fault::inject("ip link set sw3 down", "ip link set sw3 up; sleep 1");
    _ = send(&mut job, 0, 1, &pattern(MAX_PAYLOAD));
    until(&mut job, |job| job.iter().all(|rank| rank.loss().is_some()).then_some(()));
    for (rank, other) in [(0, 1), (1, 0)] {
        let (peer, cause) = job[rank].loss().unwrap();
        assert!(peer == Peer(other) && cause.contains("RDMA port rxe3:1"), "{cause}");
    }
    assert!(job[1].transport.peek(Peer(0), 0).is_none(), "half a frame was delivered");
}

#[test]
fn an_access_to_unregistered_memory_ends_only_its_link() {
    let mut job = job(ONE_RAIL, 3);
    let ((source, _), (target, key)) = (job[0].register(4096), job[1].register(4096));
    source.fill(1);
    job[1].transport.rdma().unwrap().unregister(Span::from(&*target));
    let rdma = job[0].transport.rdma().unwrap();
    let remote = rdma.import(Peer(1), &key).unwrap();
    // SAFETY: neither side is ever freed.
    let post = unsafe { rdma.access(remote, 0, Access::Put, Span::from(&*source)) };
    let Post::Pending(ticket) = post else { panic!("{post:?}") };
    until(&mut job, |job| job[0].loss().map(drop));
    let (peer, cause) = job[0].loss().unwrap();
    assert!(peer == Peer(1) && cause.contains("RDMA port rxe"), "{cause}");
    assert!(!job[0].has_freed(ticket) && target.iter().all(|&byte| byte == 0));
    deliver(&mut job, 0, 2, 8);
}

#[test]
fn a_forked_child_leaves_the_links_alone() {
    let mut job = job(ONE_RAIL, 2);
    deliver(&mut job, 0, 1, MAX_PAYLOAD);
    // SAFETY: the child only drops its copies and exits, and no other test runs meanwhile.
    let status = unsafe {
        let (child, mut status) = (libc::fork(), -1);
        if child == 0 {
            let dropped = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| drop(job)));
            libc::_exit(dropped.is_err().into());
        }
        libc::waitpid(child, &mut status, 0);
        status
    };
    assert_eq!(status, 0);
    for len in [8, 5000, MAX_PAYLOAD - 1] {
        deliver(&mut job, 0, 1, len);
        deliver(&mut job, 1, 0, len);
    }
}
