//! Whole transports on the model of a NIC, whose rails fail. `seeded` tries faults at random.

mod job;
mod oob;
mod ports;
mod requests;
mod seeded;
mod traffic;

use allfold_transport_core::{Access, Event, Header, Post, Rdma, Ticket, Transport};

use self::job::{Job, peer};
use self::traffic::Memory;
use crate::MAX_PAYLOAD;
use crate::ibv::Fault;
use crate::ibv::model::Fabric;
use crate::wire::{Message, Offer, Receipt, WINDOW};

const ONE_RAIL: [&str; 2] = ["nic"; 2];
const TWO_RAILS: [&str; 2] = ["nic,soft"; 2];
const NOTHING: [&str; 0] = [];

/// Requires each event that the rank has reported since, by how it starts.
#[track_caller]
fn expect_news(job: &mut Job, rank: usize, starts: &[&str]) {
    let news = job.news(rank);
    let are_alike = news.iter().zip(starts).all(|(event, start)| event.starts_with(start));
    assert!(are_alike && news.len() == starts.len(), "{news:#?}");
}

/// The rails that get requests when rank 0 sends rank 1 a short frame.
fn rails_of_a_frame(job: &mut Job) -> Vec<usize> {
    assert!(job.send(0, 1, 8) && job.ranks[0].transport.flush());
    let busy = Fabric::with(|fabric| fabric.busy_pairs());
    let is_busy =
        |&rail: &usize| job.ranks[0].queue_pair(1, rail).is_some_and(|it| busy.contains(&it));
    let rails = (0..2).filter(is_busy).collect();
    job.settle();
    assert_eq!(job.take(0, 1), Some(8));
    rails
}

fn interrupt_oob(job: &mut Job, rank: usize, other: usize, is_refused: bool) {
    job.is_oob_out = true;
    let outage = Event::Interrupted { peer: peer(other), cause: "no TCP".to_owned(), is_refused };
    job.oob.network().tell(rank, outage);
    job.settle();
}

fn resume_oob(job: &mut Job, rank: usize, other: usize) {
    job.is_oob_out = false;
    job.oob.network().tell(rank, Event::Resumed(peer(other)));
    job.settle();
}

/// Posts an access of rank 0 to the first word of rank 1. Its own first word is 7.
fn post_access(job: &mut Job, access: Access) -> (Ticket, [Memory; 2]) {
    let [(mut near, _), (far, key)] = [0, 1].map(|rank| Memory::new(job, rank));
    *near.word(0) = 7;
    let transport = &mut job.ranks[0].transport;
    let remote = transport.import(peer(1), &key).unwrap();
    // SAFETY: both sides are registered, and the caller keeps them.
    let post = unsafe { transport.access(remote, 0, access, near.span(0, 8)) };
    let Post::Pending(ticket) = post else { panic!("{post:?}") };
    transport.flush();
    (ticket, [near, far])
}

#[test]
fn an_outage_of_the_only_rail_is_reported_once_and_holds_a_bounded_amount() {
    type Switch = fn(&mut Job, usize, usize, bool);
    for (switch, cause) in
        [(Job::set_port as Switch, "the link went down"), (Job::set_cable, "the partner does not")]
    {
        let mut job = Job::warm(&ONE_RAIL);
        let objects = Fabric::with(|fabric| fabric.objects());
        switch(&mut job, 0, 0, false);
        let accepted = (0..1000).filter(|_| job.send(0, 1, 1)).count();
        assert!(job.pass_ticks(400));
        assert!((1..=WINDOW).contains(&accepted) && !job.send(0, 1, 1));
        assert!(!job.ranks[0].transport.flush() && !job.ranks[0].transport.is_drained());
        expect_news(&mut job, 0, &[&format!("interrupted 1: {cause}")]);
        expect_news(&mut job, 1, &[&format!("interrupted 0: at its end, {cause}")]);
        assert!(job.oob.network().stream(0, 1).sent < 100, "it did not back off");

        switch(&mut job, 0, 0, true);
        assert!(!job.pass_ticks(20), "the timer still runs");
        assert_eq!([job.news(0), job.news(1)], [["resumed 1"], ["resumed 0"]]);
        assert_eq!(std::iter::from_fn(|| job.take(0, 1)).count(), accepted);
        assert_eq!(Fabric::with(|fabric| fabric.objects()), objects);
    }
}

#[test]
fn a_port_is_reported_once_for_all_peers_and_its_traffic_moves_and_returns() {
    let mut job = Job::warm(&["nic,soft"; 3]);
    assert!(job.send(0, 1, MAX_PAYLOAD));
    job.set_port(0, 0, false);
    job.pass_ticks(40);
    assert_eq!(job.take(0, 1), Some(MAX_PAYLOAD));
    assert_eq!(rails_of_a_frame(&mut job), [1]);
    assert_eq!(job.news(0), ["RDMA port nic:1 is down"]);
    let remote = "the rail to rank 0 on RDMA port nic:1 is down: at its end, the link went down";
    expect_news(&mut job, 2, &[remote]);

    job.set_port(0, 0, true);
    job.pass_ticks(1);
    assert_eq!(job.news(0), ["RDMA port nic:1 is back"]);
    assert_eq!(job.news(2), ["the rail to rank 0 on RDMA port nic:1 is back"]);
    assert_eq!(rails_of_a_frame(&mut job), [0]);
}

#[test]
fn a_rail_that_is_out_at_first_use_takes_no_traffic_until_it_works() {
    for switch in [Job::set_port, Job::set_cable] {
        let mut job = Job::new(&TWO_RAILS, None);
        switch(&mut job, 1, 0, false);
        job.deliver(0, 1, MAX_PAYLOAD);
        job.pass_ticks(40);
        assert_eq!(rails_of_a_frame(&mut job), [1]);
        switch(&mut job, 1, 0, true);
        job.pass_ticks(20);
        assert_eq!(rails_of_a_frame(&mut job), [0]);
        let rail = "the rail to rank 1 on RDMA port nic:1 is";
        expect_news(&mut job, 0, &[&format!("{rail} down"), &format!("{rail} back")]);
    }
}

#[test]
fn a_port_rests_after_a_gid_could_not_be_reached_and_then_tries_its_other_links_first() {
    for (ports, rest) in [("nic", 10), ("nic,soft", 50)] {
        let mut job = Job::warm(&[ports; 3]);
        for to in [1, 2] {
            let pair = job.ranks[0].queue_pair(to, 0).unwrap();
            Fabric::with(|fabric| fabric.lose_answers(pair, 0));
        }
        Fabric::with(|fabric| fabric.nic(job.ranks[0].device(0)).unreachable_gids = 1);
        let mut returns = [None; 2];
        for tick in 0..100 {
            job.pass_ticks(1);
            for to in (1..3).filter(|&to| job.ranks[0].has_all_rails_to(to)) {
                returns[to - 1].get_or_insert(tick);
            }
        }
        let [first, second] = returns.map(Option::unwrap);
        assert!((rest..rest + 17).contains(&second) && first >= rest + 17, "{returns:?}");
    }
}

#[test]
fn a_lack_of_queue_pairs_at_first_use_passes() {
    let mut job = Job::new(&ONE_RAIL, None);
    Fabric::with(|fabric| fabric.nic(job.ranks[0].device(0)).refusals = 3);
    assert!(!job.send(0, 1, 8));
    job.pass_ticks(20);
    job.deliver(0, 1, 8);
    expect_news(&mut job, 0, &["interrupted 1: no queue pair can be made", "resumed 1"]);
}

#[test]
fn an_out_of_band_outage_counts_only_while_the_link_needs_the_channel() {
    let mut job = Job::new(&TWO_RAILS, None);
    interrupt_oob(&mut job, 0, 1, false);
    resume_oob(&mut job, 0, 1);
    assert!(job.ranks[0].transport.is_drained() && job.ranks[0].queue_pair(1, 0).is_none());
    interrupt_oob(&mut job, 0, 1, false);
    assert!(!job.send(0, 1, 8));
    resume_oob(&mut job, 0, 1);
    assert_eq!(job.news(0), ["interrupted 1: no TCP", "resumed 1"].repeat(2));

    interrupt_oob(&mut job, 0, 1, false);
    job.deliver(0, 1, MAX_PAYLOAD);
    assert_eq!(job.news(0), NOTHING);
    job.set_port(0, 1, false);
    job.settle();
    interrupt_oob(&mut job, 0, 1, true);
    resume_oob(&mut job, 0, 1);
    let port = "RDMA port soft:1 is down";
    assert_eq!(job.news(0), [port, "interrupted 1: no TCP", "refused 1: no TCP", "resumed 1"]);

    // A rail that is only being tried holds nothing up.
    job.set_port(0, 1, true);
    job.set_cable(0, 1, false);
    interrupt_oob(&mut job, 0, 1, false);
    Fabric::with(|fabric| fabric.nic(job.ranks[0].device(1)).refusals = 1);
    job.pass_ticks(20);
    expect_news(&mut job, 0, &["RDMA port soft:1 is back", "the rail to rank 1"]);
}

#[test]
fn a_death_is_reported_with_its_proof_whatever_the_link_was_doing() {
    let mut job = Job::new(&["nic"; 3], None);
    job.deliver(0, 1, 8);
    job.set_port(0, 0, false);
    job.settle();
    // Its offer comes together with its end.
    assert!(!job.send(2, 0, 8));
    job.carry();
    for rank in [1, 2] {
        let death = Event::Lost { peer: peer(rank), cause: "it ended".to_owned(), hung_up: true };
        job.oob.network().tell(0, death);
    }
    job.ranks[0].poll();
    expect_news(&mut job, 0, &["interrupted 1", "hung up 1: it ended", "hung up 2: it ended"]);
}

#[test]
fn quiesce_ends_a_link_that_cannot_finish() {
    let mut job = Job::warm(&ONE_RAIL);
    job.set_port(1, 0, false);
    let (ticket, [_near, mut far]) = post_access(&mut job, Access::Put);
    job.settle();
    job.ranks[0].transport.quiesce(ticket);
    job.set_port(1, 0, true);
    job.pass_ticks(20);
    expect_news(&mut job, 0, &["interrupted 1", "lost 1: a transfer that was given up"]);
    assert_eq!(*far.word(0), 0);
}

#[test]
fn a_signal_or_an_atomic_ends_its_link_only_if_the_rail_fails_as_it_passes() {
    // By how many of its requests arrive unanswered, the first of which is a mark.
    let cases = [
        (Access::Put, [true, false, false, true]),
        (Access::FetchAdd(7), [true, false, false, false]),
    ];
    for (access, survivals) in cases {
        for (unanswered, survives) in survivals.into_iter().enumerate() {
            let mut job = Job::warm(&ONE_RAIL);
            let (ticket, [_near, mut far]) = post_access(&mut job, access);
            let pair = job.ranks[0].queue_pair(1, 0).unwrap();
            Fabric::with(|fabric| fabric.lose_answers(pair, unanswered));
            let early = std::mem::take(far.word(0));
            job.pass_ticks(2);
            assert_eq!(job.ranks[0].freed == [ticket], survives);
            assert_eq!(early + *far.word(0), if unanswered == 1 { 0 } else { 7 });
            for rank in &job.ranks {
                assert_eq!(rank.lost.values().any(|it| it.ends_with("is unknown")), !survives);
            }
        }
    }
}

#[test]
fn atomics_wait_for_the_first_rail() {
    let mut job = Job::warm(&TWO_RAILS);
    job.set_cable(1, 0, false);
    let (ticket, [_near, mut far]) = post_access(&mut job, Access::FetchAdd(5));
    job.pass_ticks(20);
    job.deliver(0, 1, 8);
    assert_eq!(*far.word(0), 0);
    job.set_cable(1, 0, true);
    job.pass_ticks(20);
    assert_eq!((*far.word(0), &job.ranks[0].freed[..]), (5, &[ticket][..]));
}

#[test]
fn a_put_is_not_repeated_from_memory_that_is_no_longer_registered() {
    let mut job = Job::warm(&ONE_RAIL);
    job.set_cable(0, 0, false);
    let (_, [near, mut far]) = post_access(&mut job, Access::Put);
    job.settle();
    job.ranks[0].transport.unregister(near.span(0, 8));
    job.set_cable(0, 0, true);
    job.pass_ticks(20);
    assert!(job.ranks[0].lost.contains_key(&peer(1)) && *far.word(0) == 0);
}

#[test]
fn errors_that_are_not_the_paths_end_the_link() {
    let mut job = Job::warm(&TWO_RAILS);
    let (_, [_near, far]) = post_access(&mut job, Access::Get);
    job.ranks[1].transport.unregister(far.span(0, 8));
    job.settle();
    assert_eq!(job.news(0), ["lost 1: the partner refused the access on RDMA port nic:1"]);

    let mut job = Job::new(&["nic,soft", "nic,soft", "nic", "nic,soft"], None);
    (1..3).for_each(|to| job.deliver(0, to, 8));
    Fabric::with(|fabric| fabric.raise(job.ranks[0].device(1), Fault::Device("it is broken")));
    job.deliver(0, 2, 8);
    assert!(!job.send(0, 3, 8));
    job.settle();
    assert_eq!(
        job.news(0),
        [1, 3].map(|it| format!("lost {it}: it is broken on RDMA port soft:1"))
    );
}

#[test]
fn a_false_message_ends_the_link() {
    let closed = |immediates, marks| Message::Closed(Receipt { immediates, marks }, String::new());
    for ((stamp, payload), words) in [
        (closed(2, 0).encode(0), "account"),
        (closed(1, 1).encode(0), "account"),
        (Message::Offer(Offer::default()).encode(0), "twice"),
        (Message::Ready.encode(1), "malformed"),
        ((1, vec![0; 7]), "malformed"),
    ] {
        let mut job = Job::warm(&ONE_RAIL);
        let header = Header { stamp, ..Header::default() };
        job.oob.network().stream(1, 0).frames.push_back((header, payload));
        job.settle();
        assert!(job.ranks[0].lost[&peer(1)].contains(words), "{:?}", job.ranks[0].lost);
    }
}
