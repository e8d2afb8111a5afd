//! Faults of the network and of peers.

use std::time::Duration;

use allfold_backend_verbs::MAX_PAYLOAD;
use allfold_transport_core::conformance::run_check;
use allfold_transport_core::{Access, Event, Peer, Post, Span};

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
fn a_rail_that_is_cut_where_no_port_sees_it_is_left_and_used_again() {
    let mut job = job(Setup { ack_timeout: Some(Duration::from_millis(300)), ..TWO_RAILS }, 2);
    use_rail(&mut job, 1);
    let cut =
        Fault::inject("tc qdisc add dev sw2 root netem loss 100%", "tc qdisc del dev sw2 root");
    [8, 5000, MAX_PAYLOAD].into_iter().for_each(|len| deliver(&mut job, 0, 1, len));
    drop(cut);
    use_rail(&mut job, 0);
    until(&mut job, |job| job.iter().all(|rank| rank.events.len() >= 2).then_some(()));
    for (rank, name) in job.iter().zip(["rank 1 on RDMA port rxe0:1", "rank 0 on RDMA port rxe2:1"])
    {
        let [Event::Notice(down), Event::Notice(back)] = &rank.events[..] else {
            panic!("{:?}", rank.events)
        };
        assert!(down.contains(&format!("{name} is down")), "{down}");
        assert!(back.contains(&format!("{name} is back")), "{back}");
    }
}

#[test]
fn the_only_rail_comes_back_with_its_gid_at_another_index() {
    let mut job = job(ONE_RAIL, 2);
    deliver(&mut job, 0, 1, 8);
    let payload = pattern(MAX_PAYLOAD);
    assert_eq!(send(&mut job, 0, 1, &payload), Post::Done);
    let _move = Fault::inject(
        "ip link set eth1 down; ip address del 192.0.2.2/24 dev eth1",
        "ip -4 address flush dev eth1; ip address add 192.0.2.2/24 dev eth1; ip link set eth1 up; sleep 1",
    );
    until(&mut job, |job| job.iter().all(|rank| !rank.events.is_empty()).then_some(()));
    shell(
        "ip address add 169.254.1.1/32 dev eth1; ip link set eth1 up; sleep 0.5
         ip address add 192.0.2.2/24 dev eth1",
    );
    expect(&mut job, 0, 1, &payload);
    let gid = shell("cat /sys/class/infiniband/rxe1/ports/1/gids/1");
    assert!(!gid.contains("c000:0202"), "the GID has kept its index");
    until(&mut job, |job| job.iter().all(|rank| rank.events.len() >= 2).then_some(()));
    for Rank { events, .. } in &job {
        let [Event::Interrupted { cause, .. }, Event::Resumed(_)] = &events[..] else {
            panic!("{events:?}")
        };
        assert!(cause.contains("on RDMA port rxe"), "{cause}");
    }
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
