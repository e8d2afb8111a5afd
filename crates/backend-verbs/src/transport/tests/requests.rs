//! Where requests go, and what they hold until they are complete.

use allfold_transport_core::{Access, Rdma, Ticket, Transport};

use super::job::{Job, peer};
use super::traffic::Memory;
use super::{NOTHING, ONE_RAIL, TWO_RAILS};
use crate::MAX_PAYLOAD;
use crate::ibv::Operation;
use crate::ibv::model::Fabric;
use crate::wire::{EAGER_BYTES, Key};
use crate::work::{CompletionAction, SEND_DEPTH, SendQueue, Work};

#[test]
fn a_long_put_is_spread_over_the_rails_that_are_up() {
    let mut job = Job::warm(&TWO_RAILS);
    let [(near, _), (_far, key)] = [0, 1].map(|rank| Memory::new(&mut job, rank));
    let remote = job.ranks[0].transport.import(peer(1), &key).unwrap();
    for (is_up, rails) in [(true, 2), (false, 1), (true, 2)] {
        job.set_port(1, 1, is_up);
        job.pass_ticks(1);
        let transport = &mut job.ranks[0].transport;
        // SAFETY: both sides are registered, and the put ends before they do.
        _ = unsafe { transport.access(remote, 0, Access::Put, near.span(0, MAX_PAYLOAD)) };
        transport.flush();
        assert_eq!(Fabric::with(|fabric| fabric.busy_pairs().len()), rails);
        job.settle();
    }
    assert_eq!(job.ranks[0].freed.len(), 3);
}

#[test]
fn a_frame_that_waits_for_a_receipt_is_not_flushed_and_keeps_no_queue_pair() {
    let mut job = Job::warm(&TWO_RAILS);
    assert!(job.send(0, 1, 8) && job.ranks[0].transport.flush());
    job.is_oob_out = true;
    job.set_cable(0, 0, false);
    job.settle();
    assert!(!job.ranks[0].transport.flush() && job.ranks[0].queue_pair(1, 0).is_none());
}

#[test]
fn past_the_budget_a_link_waits_only_for_a_buffer_that_is_sure_to_come_back() {
    let mut job = Job::warm(&ONE_RAIL);
    // This gets it a pooled ring.
    job.deliver(0, 1, 5000);
    job.ranks[0].transport.shared.outgoing.budget_bytes = 0;
    assert!(job.send(0, 1, 5000) && !job.send(0, 1, 5000));
    job.settle();
    assert_eq!(job.take(0, 1), Some(5000));
    // More than may ever be unconfirmed, of which most complete unseen.
    (0..1000).for_each(|_| job.deliver(0, 1, 192));
    assert_eq!(job.news(0), NOTHING);
}

#[test]
fn requests_are_flushed_once_they_are_posted_and_drained_once_they_are_complete() {
    let mut job = Job::warm(&ONE_RAIL);
    assert!(job.send(0, 1, 8) && job.ranks[0].transport.flush());
    assert!(!job.ranks[0].transport.is_drained());
    job.settle();
    assert!(job.ranks[0].transport.is_drained());

    let [(near, _), (_far, key)] = [0, 1].map(|rank| Memory::new(&mut job, rank));
    let transport = &mut job.ranks[0].transport;
    let remote = transport.import(peer(1), &key).unwrap();
    for count in 1..=SEND_DEPTH + 1 {
        // SAFETY: both sides are registered, and the model never carries the gets out.
        _ = unsafe { transport.access(remote, 0, Access::Get, near.span(0, 8)) };
        assert_eq!(transport.flush(), count <= SEND_DEPTH);
    }
}

#[test]
fn only_the_requests_that_must_be_are_signalled() {
    let mut job = Job::new(&["nic"], None);
    let shared = &mut job.ranks[0].transport.shared;
    let buffer = CompletionAction::FreeBuffer(shared.outgoing.demand(&shared.rails, 1).unwrap());
    let work = |operation, len, action| Work {
        operation,
        local: Key::default(),
        remote: Key::default(),
        len,
        action,
    };
    let signalled = |batch: &[Work]| {
        let mut queue = SendQueue::new();
        batch.iter().for_each(|&work| queue.push(work));
        let requests = queue.next_batch(0, 0, 100).unwrap();
        Vec::from_iter(requests.filter(|it| it.is_signalled).map(|it| it.id))
    };
    let idle = work(Operation::Write, 1, CompletionAction::None);
    let [inline, short, long] =
        [100, EAGER_BYTES, EAGER_BYTES + 1].map(|len| work(Operation::Write, len, buffer));
    let atomic = work(Operation::FetchAdd(1), 8, CompletionAction::Transfer(Ticket(1)));
    assert_eq!(signalled(&[idle; 32]), [15, 31]);
    assert_eq!(signalled(&[inline, idle]), []);
    assert_eq!(signalled(&[short, short, idle]), [2]);
    assert_eq!(signalled(&[long, atomic, idle]), [0, 1]);
}

#[test]
fn on_soft_roce_a_fetch_waits_for_the_writes_before_it() {
    let work = |operation| {
        let (key, action) = (Key::default(), CompletionAction::Signal);
        Work { operation, local: key, remote: key, len: 8, action }
    };
    let mut queue = SendQueue::new();
    queue.has_write_fence = true;
    let (write, add) = (Operation::Write, Operation::FetchAdd(1));
    [write, Operation::Read, add, write, add].into_iter().for_each(|it| queue.push(work(it)));
    for (count, last) in [(1, 0), (3, 3), (1, 4)] {
        assert_eq!(queue.next_batch(0, 0, 0).unwrap().count(), count);
        assert!(queue.next_batch(0, 0, 0).is_none());
        while queue.next_complete(last).is_some() {}
    }
    assert!(queue.is_empty());
}
