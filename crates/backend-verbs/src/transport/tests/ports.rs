//! Events of ports and queue pairs that come late, never, or for something else.

use allfold_transport_core::{Event, Transport};

use super::job::{Job, peer};
use super::{NOTHING, ONE_RAIL, TWO_RAILS, expect_news, interrupt_oob};
use crate::ibv::Fault;
use crate::ibv::model::Fabric;

#[test]
fn only_the_events_of_its_own_port_count() {
    let mut job = Job::warm(&["nic"; 3]);
    let device = job.ranks[1].device(0);
    Fabric::with(|fabric| {
        fabric.nic(device).gid_index = 5;
        fabric.raise(device, Fault::PortDown(2));
        fabric.raise(device, Fault::PortChanged(2));
    });
    job.deliver(0, 1, 8);
    assert_eq!(job.ranks[1].transport.shared.rails[0].selected.gid.index, 0);
    Fabric::with(|fabric| fabric.raise(device, Fault::PortChanged(1)));
    job.deliver(2, 1, 8);
    assert_eq!(job.news(1), NOTHING);
}

#[test]
fn a_port_whose_event_is_late_is_still_named_once() {
    // The first sign is a failed connection, a failed request, or the peer's word.
    for (is_warm, from, to) in [(false, 0, 1), (true, 0, 1), (true, 1, 0)] {
        let mut job = if is_warm { Job::warm(&TWO_RAILS) } else { Job::new(&TWO_RAILS, None) };
        Fabric::with(|fabric| fabric.nic(job.ranks[0].device(0)).is_down = true);
        job.deliver(from, to, 8);
        Fabric::with(|fabric| fabric.raise(job.ranks[0].device(0), Fault::PortDown(1)));
        job.pass_ticks(5);
        assert_eq!(job.news(0), ["RDMA port nic:1 is down"]);
    }
}

#[test]
fn a_queue_pair_that_stops_without_a_reason_is_replaced() {
    let mut job = Job::warm(&ONE_RAIL);
    Fabric::with(|fabric| fabric.stop(job.ranks[0].queue_pair(1, 0).unwrap()));
    job.pass_ticks(1);
    expect_news(&mut job, 0, &["interrupted 1: a queue pair has stopped", "resumed 1"]);
}

#[test]
fn a_link_is_interrupted_when_its_last_rail_fails() {
    let mut job = Job::warm(&TWO_RAILS);
    (0..2).for_each(|rail| job.set_port(1, rail, false));
    job.pass_ticks(5);
    expect_news(&mut job, 0, &["the rail to rank 1", "the rail to rank 1", "interrupted 1"]);
}

#[test]
fn a_port_that_rests_still_gives_a_new_link_its_first_try() {
    let mut job = Job::new(&["nic,soft"; 3], None);
    job.set_cable(1, 0, false);
    Fabric::with(|fabric| fabric.nic(job.ranks[0].device(1)).unreachable_gids = 1);
    assert!(!job.send(0, 1, 8));
    job.settle();
    job.deliver(0, 2, 8);
    assert!(job.ranks[0].has_all_rails_to(2));
    // A retry has to wait, on the second rail too.
    Fabric::with(|fabric| fabric.lose_answers(job.ranks[0].queue_pair(2, 1).unwrap(), 0));
    job.pass_ticks(5);
    assert!(!job.ranks[0].has_all_rails_to(2));
}

#[test]
fn a_caller_that_only_peeks_reads_the_out_of_band_channel_just_while_a_link_waits_for_it() {
    let peek_only = |job: &mut Job| {
        (0..12).find_map(|_| {
            job.carry();
            job.ranks[1].poll();
            job.take(1, 0)
        })
    };
    let mut job = Job::new(&TWO_RAILS, None);
    assert_eq!(peek_only(&mut job), None);
    assert!(job.ranks[0].has_all_rails_to(1));

    assert!(job.send(1, 0, 8) && job.send(0, 1, 9));
    Fabric::with(|fabric| fabric.stop(job.ranks[0].queue_pair(1, 0).unwrap()));
    assert_eq!(peek_only(&mut job), Some(8));
    assert_eq!((peek_only(&mut job), job.take(0, 1)), (None, Some(9)));

    // To look there takes a system call.
    let death = Event::Lost { peer: peer(1), cause: String::new(), hung_up: true };
    job.oob.network().tell(0, death);
    assert_eq!(peek_only(&mut job), None);
    assert_eq!(job.oob.network().events[&peer(0)].len(), 1);
}

#[test]
fn a_link_that_has_ended_reports_no_outage() {
    let mut job = Job::warm(&ONE_RAIL);
    job.ranks[0].transport.abort(peer(1), "on purpose");
    interrupt_oob(&mut job, 0, 1, true);
    assert_eq!(job.news(0), ["lost 1: on purpose"]);
}
