//! Links that are down or have ended, and the third ranks that are asked about them.

use allfold_transport_core::Event;

use super::super::indirect::{IndirectProbes, NO_WAIT};
use super::super::peers::End;
use super::*;
use crate::control::{Goodbye, WaitId};

impl Rank {
    fn interrupt(&mut self, peer: u32, is_refused: bool) -> Vec<Action> {
        let event = Event::Interrupted { peer: Peer(peer), cause: "a reset".into(), is_refused };
        self.act(|it, input| it.handle_outage(input, event)).1
    }

    fn resume(&mut self, peer: u32) -> Vec<Action> {
        self.act(|it, input| it.handle_outage(input, Event::Resumed(Peer(peer)))).1
    }

    fn ends_link(&mut self) -> bool {
        self.check().iter().any(|it| matches!(it, Action::EndLink(..)))
    }

    fn culprits_of_loss(&self, rank: usize) -> Vec<usize> {
        self.failures.lost(&Env::default(), &self.group(), rank, "why").culprits().to_vec()
    }
}

#[test]
fn an_outage_is_logged_once_after_a_second_and_once_at_its_end() {
    let mut rank = Rank::of(4);
    rank.interrupt(1, false);
    assert!(rank.check().is_empty());
    rank.pass(SECOND);
    let down =
        "rank 2: the link to rank 1 is down: a reset. Calls wait for it, up to their timeouts.";
    assert_eq!(warnings(&rank.check()), [down]);
    assert!(rank.check().is_empty());
    assert!(matches!(warnings(&rank.resume(1))[..], [it] if it.contains("has resumed after 1.0s")));
    rank.interrupt(1, false);
    assert!(matches!(warnings(&rank.resume(1))[..], [it] if it.ends_with("because a reset.")));
    rank.lose(1, false);
    rank.interrupt(1, false);
    assert!(rank.resume(1).is_empty());
}

#[test]
fn a_link_ends_once_it_is_refused_and_a_witness_has_seen_the_end() {
    for is_refused_first in [false, true] {
        let mut rank = Rank::of(20);
        assert!(rank.interrupt(9, false).is_empty());
        let mut steps: [&dyn Fn(&mut Rank); 2] =
            [&|rank| _ = rank.hear(8, Control::Ended { rank: 9, goodbye: None }), &|rank| {
                assert_eq!(relays(&rank.interrupt(9, true)), [10, 8]);
                assert!(rank.interrupt(9, true).is_empty());
            }];
        steps.rotate_left(usize::from(is_refused_first));
        let ends = steps.map(|step| {
            step(&mut rank);
            rank.ends_link()
        });
        assert_eq!(ends, [false, true]);
        rank.hear(8, Control::Ended { rank: 20, goodbye: None });
        assert!(rank.failures.peers.get(Peer(20)).is_none());
    }
}

#[test]
fn a_rank_that_leaves_waits_only_for_a_link_whose_far_end_may_need_it() {
    let reasons: [fn(&mut Rank); 3] = [
        |rank| rank.failures.peers.note_shunned(Peer(1)),
        |rank| rank.failures.peers.note_goodbye(Peer(1), Goodbye::Done),
        |rank| _ = rank.hear(0, Control::Ended { rank: 1, goodbye: None }),
    ];
    for reason in reasons {
        let mut rank = Rank::of(4);
        rank.interrupt(1, false);
        assert!(rank.failures.peers.awaits_a_link());
        reason(&mut rank);
        assert!(!rank.failures.peers.awaits_a_link());
    }
}

#[test]
fn only_a_rank_that_has_gone_before_its_work_was_done_is_a_casualty() {
    let mut rank = Rank::of(8);
    rank.failures.peers.note_goodbye(Peer(0), Goodbye::Done);
    rank.failures.peers.entry(Peer(1)).end = Some(End::Presumed);
    for (peer, has_proof) in [(0, true), (1, false), (3, false), (4, true)] {
        rank.lose(peer, has_proof);
    }
    let group = rank.group();
    assert_eq!(Vec::from_iter(rank.failures.casualties(&group).map(|it| it.0)), [3, 4]);
    assert_eq!(rank.failures.first_dead(&group), Some((4, START)));
}

#[test]
fn a_stranger_is_a_casualty_only_on_a_witnesss_word() {
    let mut rank = Rank::of(20);
    for peer in [3, 9] {
        rank.lose(peer, true);
    }
    for expected in [&[10, 8][..], &[]] {
        assert_eq!([3, 9].map(|it| rank.failures.peers.confirm_casualty(Peer(it))), [true, false]);
        assert_eq!(relays(&rank.check()), expected);
    }
    rank.hear(8, Control::Ended { rank: 9, goodbye: None });
    assert!(rank.failures.peers.confirm_casualty(Peer(9)));
}

#[test]
fn third_ranks_are_asked_once_and_only_about_a_link_that_has_ended_without_proof() {
    for (loss, expected) in [(None, &[][..]), (Some(true), &[]), (Some(false), &[3, 0])] {
        let mut rank = Rank::of(4);
        rank.wait(WORLD, 1, true);
        if let Some(has_proof) = loss {
            rank.failures.peers.note_goodbye(Peer(1), Goodbye::Done);
            rank.lose(1, has_proof);
        }
        let mut check = || rank.act(|it, input| it.check_collective(input, WORLD, Some("why")));
        let (due, actions) = check();
        assert_eq!((due, &relays(&actions)[..]), (Some(START + 200 * MS), expected));
        assert!(check().1.is_empty());
    }
}

#[test]
fn relays_are_the_witnesses_and_then_the_next_ranks_that_are_in_reach() {
    let mut rank = Rank::of(20);
    rank.failures.peers.note_shunned(Peer(3));
    rank.interrupt(4, false);
    rank.lose(5, true);
    rank.lose(9, false);
    let group = rank.group();
    assert!(rank.failures.awaits_explanation(&group, 9));
    assert_eq!(relays(&rank.check()), [10, 8, 6]);
    assert_eq!(relays(&rank.lose(10, true)), [8, 6, 7]);
    assert_eq!(rank.act(|it, input| it.check_links(input)).0, Some(START + 200 * MS));
    rank.pass(200 * MS);
    rank.check();
    assert!(!rank.failures.awaits_explanation(&group, 9));
    assert!(rank.lose(8, true).is_empty());

    let actions = IndirectProbes::new(Peer(19), 20).send(Peer(12), NO_WAIT, &Default::default());
    assert_eq!(relays(&actions), [13, 11, 0]);
}

#[test]
fn a_probe_is_kept_until_it_is_answered_or_replaced_or_its_group_closes() {
    let wait = |key, number| WaitId { key, number };
    let kept = |change: &dyn Fn(&mut IndirectProbes)| {
        let mut probes = IndirectProbes::new(Peer(0), 4);
        for (target, wait) in [(1, NO_WAIT), (2, NO_WAIT), (1, wait(WORLD, 1)), (1, wait(SIDE, 1))]
        {
            probes.send(Peer(target), wait, &Default::default());
        }
        change(&mut probes);
        let taken = probes.take_through(Peer(3));
        assert!(taken.iter().all(|it| it.relay == 3));
        Vec::from_iter(taken.iter().map(|it| (it.target, it.wait.key)))
    };
    let send = |target, wait| {
        move |it: &mut IndirectProbes| _ = it.send(Peer(target), wait, &Default::default())
    };
    assert_eq!(kept(&send(1, NO_WAIT)), [(2, 0), (1, WORLD), (1, SIDE), (1, 0)]);
    assert_eq!(kept(&send(2, wait(WORLD, 2))), [(1, 0), (2, 0), (1, SIDE), (2, WORLD)]);
    assert_eq!(kept(&|it| it.forget_group(SIDE)), [(1, 0), (2, 0), (1, WORLD)]);
    let answer = IndirectProbe {
        asker: 0,
        relay: 2,
        target: 1,
        wait: NO_WAIT,
        is_lost: false,
        is_answer: true,
    };
    assert_eq!(kept(&|it| it.note_answer(&answer)), [(2, 0), (1, WORLD), (1, SIDE)]);
}

#[test]
fn a_relay_tells_of_an_end_only_those_that_have_asked() {
    let mut rank = Rank::of(4);
    assert!(rank.lose(0, true).is_empty());
    let probe = IndirectProbe {
        asker: 1,
        relay: 2,
        target: 3,
        wait: NO_WAIT,
        is_lost: false,
        is_answer: false,
    };
    rank.hear(1, Control::IndirectProbe(probe));
    assert!(matches!(
        rank.lose(3, true)[..],
        [Action::Send(Peer(1), Control::Ended { rank: 3, .. })]
    ));
}

#[test]
fn a_link_is_cut_if_its_far_end_is_heard_of_after_it_has_ended() {
    let asks = IndirectProbe {
        asker: 1,
        relay: 0,
        target: 2,
        wait: NO_WAIT,
        is_lost: true,
        is_answer: false,
    };
    let answers = IndirectProbe { asker: 2, target: 1, is_answer: true, ..asks };
    for (before, after, expected) in [
        (Some(asks), None, &[1, 2][..]),
        (None, Some(answers), &[1, 2]),
        (Some(answers), None, &[1]),
    ] {
        let mut rank = Rank::of(4);
        before.map(|probe| rank.hear(0, Control::IndirectProbe(probe)));
        rank.lose(1, false);
        after.map(|probe| rank.hear(0, Control::IndirectProbe(probe)));
        assert_eq!(rank.culprits_of_loss(1), expected);
    }
}
