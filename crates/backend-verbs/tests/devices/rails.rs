//! Transfers in pieces: over several ports, and within a port's limit.

use allfold_backend_verbs::MAX_PAYLOAD;
use allfold_transport_core::conformance::run_check;
use allfold_transport_core::{Access, Peer, Post, Span};

use crate::support::*;

const CHECKS: [&str; 4] = [
    "sends_and_commits_share_one_order",
    "puts_and_gets_move_just_their_bytes",
    "atomics_of_all_ranks_exclude_each_other",
    "whole_buffers_pass_unread_frames",
];

#[test]
fn two_rails_keep_the_contract() {
    CHECKS.iter().for_each(|check| run_check(check, &mut Ports(TWO_RAILS)));
}

#[test]
fn both_rails_carry_bytes() {
    let mut job = job(TWO_RAILS, 2);
    (0..2).for_each(|rail| use_rail(&mut job, rail));
    let before = [0, 1].map(sent_by);
    (0..8).for_each(|_| deliver(&mut job, 0, 1, MAX_PAYLOAD));
    for (device, [bytes, _]) in before.into_iter().enumerate() {
        assert!(sent_by(device)[0] - bytes >= 4 * MAX_PAYLOAD, "rxe{device} carried too little");
    }
}

#[test]
fn ranks_with_unequal_ports_use_those_that_both_have() {
    let mut job = job(Setup { ports: ["rxe0,rxe1", "rxe2"], ..ONE_RAIL }, 2);
    assert_eq!(job[0].transport.link(Peer(1)), job[1].transport.link(Peer(0)));
    deliver(&mut job, 0, 1, MAX_PAYLOAD);
    deliver(&mut job, 1, 0, MAX_PAYLOAD);
}

#[test]
fn transfers_are_split_at_the_limit() {
    // Each piece is a packet of its own, where a whole one would have 4096 bytes.
    let mut job = job(Setup { max_message_bytes: Some(1000), ..ONE_RAIL }, 2);
    let [_, packets] = sent_by(0);
    deliver(&mut job, 0, 1, 200_000);
    assert!(sent_by(0)[1] - packets >= 200);
    [5000, 5000, 968, 969, 2100].into_iter().for_each(|len| deliver(&mut job, 0, 1, len));

    let ((source, _), (target, key)) = (job[0].register(200_000), job[1].register(200_000));
    source.copy_from_slice(&pattern(200_000));
    let [_, packets] = sent_by(0);
    let rdma = job[0].transport.rdma().unwrap();
    let remote = rdma.import(Peer(1), &key).unwrap();
    // SAFETY: both sides are registered for good, and as long.
    let post = unsafe { rdma.access(remote, 0, Access::Put, Span::from(&*source)) };
    let Post::Pending(ticket) = post else { panic!("{post:?}") };
    until(&mut job, |job| job[0].has_freed(ticket).then_some(()));
    assert!(target == source && sent_by(0)[1] - packets >= 200);
}

#[test]
fn soft_roce_reads_one_packet_at_a_time() {
    let mut job = job(ONE_RAIL, 2);
    let [_, packets] = sent_by(1);
    deliver(&mut job, 0, 1, MAX_PAYLOAD);
    let requests = sent_by(1)[1] - packets;
    assert!(requests >= MAX_PAYLOAD / 4096, "the reader sent only {requests} packets");
}

#[test]
#[ignore = "slow on an emulated machine"]
fn two_rails_with_short_messages_pass_every_check() {
    let setup = Setup { max_message_bytes: Some(10_000), ..TWO_RAILS };
    allfold_transport_core::conformance::run(&mut Ports(setup));
}
