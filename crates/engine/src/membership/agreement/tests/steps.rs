//! Single steps of a leader and a voter, in orders that whole runs seldom reach.

use std::collections::BTreeSet;
use std::time::Duration;

use super::super::attempt::Attempt;
use super::super::leader::Leader;
use super::super::roll::Roll;
use super::super::{Agreement, Links, Outcome, Output, Presence, Step};
use super::{no_quorum, wish};
use crate::control::{AgreementMessage as Message, Ballot, Report, Role, Successor};

const NOW: Duration = Duration::from_secs(100);
const MS: Duration = Duration::from_millis(1);

/// The links of a rank that has proof of the end of these ranks.
struct Ended(Vec<usize>);

impl Links for Ended {
    fn presence(&mut self, rank: usize) -> Presence {
        if self.0.contains(&rank) { Presence::Gone } else { Presence::Unknown }
    }

    fn lost(&self) -> Vec<usize> {
        Vec::new()
    }
}

/// One step of rank 2 of 4. Returns also what it sends.
fn step<T>(now: Duration, work: impl FnOnce(&mut Step) -> T) -> (T, Vec<Output>) {
    let (links, shunned_by, mut outputs) = (&mut Ended(Vec::new()), &BTreeSet::new(), Vec::new());
    let (rank, ranks, promised) = (2, 4, Ballot::default());
    let result =
        work(&mut Step { rank, ranks, now, promised, links, shunned_by, outputs: &mut outputs });
    (result, outputs)
}

fn ballot(round: u32, leader: u32) -> Ballot {
    Ballot { round, leader }
}

fn taking_part() -> Message {
    Message::Report(Some((Report::default(), wish().timeout)))
}

/// The deadline of a leader, and the first thing that it sends.
fn advance(leader: &mut Leader, now: Duration) -> (Duration, Option<Output>) {
    let (state, outputs) = step(now, |step| leader.advance(step, NOW + wish().timeout));
    (state.unwrap_err() - now, outputs.into_iter().next())
}

/// A leader that has asked all ranks for their promises.
fn preparing() -> Leader {
    let mut leader = step(NOW, |step| Leader::new(step, &wish())).0;
    (0..4).for_each(|rank| leader.handle(rank, taking_part(), NOW));
    assert!(matches!(advance(&mut leader, NOW).1, Some(Output::Send(_, Message::Prepare { .. }))));
    leader
}

fn promise(leader: &mut Leader, ranks: impl IntoIterator<Item = usize>) {
    for rank in ranks {
        leader.handle(rank, Message::Promise { ballot: ballot(1, 2), accepted: None }, NOW);
    }
}

#[test]
fn a_beaten_leader_pauses_by_its_rank_and_then_outbids_the_winner() {
    let mut leader = preparing();
    for stale in [ballot(1, 1), ballot(1, 2)] {
        leader.handle(0, Message::Refusal(stale), NOW);
        assert_eq!(advance(&mut leader, NOW), (1000 * MS, None));
    }
    leader.handle(0, Message::Refusal(ballot(5, 0)), NOW);
    let (pause, sent) = advance(&mut leader, NOW);
    assert_eq!((pause, sent), (125 * MS * 3 / 2, None));
    let prepare = Message::Prepare { ballot: ballot(6, 2), absent: Vec::new() };
    assert_eq!(advance(&mut leader, NOW + pause).1, Some(Output::Send(0, prepare)));
}

#[test]
fn only_acceptances_of_its_own_ballot_decide() {
    let mut leader = preparing();
    (0..4).for_each(|rank| leader.handle(rank, Message::Accepted(ballot(1, 2)), NOW));
    assert_eq!(advance(&mut leader, NOW).1, None);
    promise(&mut leader, 0..4);
    assert!(matches!(advance(&mut leader, NOW).1, Some(Output::Send(_, Message::Accept(..)))));
    for (accepted, decides) in [(ballot(0, 2), false), (ballot(1, 2), true)] {
        (0..4).for_each(|rank| leader.handle(rank, Message::Accepted(accepted), NOW));
        assert_eq!(advance(&mut leader, NOW).1.is_some(), decides);
    }
}

#[test]
fn a_ballot_is_dropped_only_for_a_voter_that_gives_up_before_its_promise() {
    for (rank, report, goes_on) in [
        (3, Message::Report(None), false),
        (0, Message::Report(None), true),
        (3, taking_part(), true),
    ] {
        let mut leader = preparing();
        promise(&mut leader, [0]);
        leader.handle(rank, report, NOW);
        promise(&mut leader, 1..4);
        let accepts =
            matches!(advance(&mut leader, NOW).1, Some(Output::Send(_, Message::Accept(..))));
        assert_eq!(accepts, goes_on);
    }
}

#[test]
fn a_leader_without_a_quorum_knows_how_many_it_lacks() {
    let mut leader = step(NOW, |step| Leader::new(step, &wish())).0;
    leader.handle(2, taking_part(), NOW);
    step(NOW + wish().timeout, |step| leader.advance(step, NOW)).0.unwrap();
    assert_eq!(Outcome::NoQuorum(leader.shortfall()), no_quorum(1, 4, true));
}

#[test]
fn a_leader_counts_on_its_voters_proofs() {
    let mut roll = Roll::new(&wish(), NOW);
    for (rank, gone) in [(2, vec![]), (3, vec![0, 1])] {
        roll.note(rank, Some((Report { gone, ..Report::default() }, wish().timeout)), NOW);
    }
    assert!(step(NOW, |step| roll.propose(step)).0.is_ok_and(|it| it.absent.is_empty()));
}

#[test]
fn a_first_answer_renews_the_wait_for_others_until_two_graces_after_the_timeout() {
    for (ms, is_renewed) in [(1999, true), (2000, false)] {
        let (mut roll, now) = (Roll::new(&wish(), NOW), NOW + wish().timeout + ms * MS);
        roll.note(0, None, now);
        assert_eq!(roll.grace_ends() > now, is_renewed);
    }
}

#[test]
fn a_rank_follows_a_higher_leader_for_as_long_as_that_answers() {
    let mut attempt = Attempt::new(2, super::suspecting(&[0, 1]), &BTreeSet::new(), NOW);
    attempt.note_leader(3, NOW);
    for (ms, is_pinged, role) in
        [(0, false, Role::Following), (500, true, Role::Following), (1500, false, Role::Leading)]
    {
        let outputs = step(NOW + ms * MS, |step| attempt.advance(step)).1;
        assert_eq!(
            (outputs.contains(&Output::Send(3, Message::Ping)), attempt.role()),
            (is_pinged, role)
        );
    }
}

#[test]
fn a_rank_that_has_shunned_this_one_never_counts_as_gone() {
    for (is_shunned, expected) in [(false, Outcome::Member), (true, no_quorum(1, 2, false))] {
        let (mut agreement, links) = (Agreement::new(1, 2), &mut Ended(vec![0]));
        if is_shunned {
            agreement.handle(0, Message::Shunned, NOW);
        }
        agreement.begin(wish(), NOW);
        let outcome =
            [NOW, NOW + 1000 * MS].into_iter().find_map(|now| agreement.advance(links, now)?.ok());
        assert_eq!(outcome, Some(expected));
    }
}

#[test]
fn a_decision_is_passed_to_all_who_wait_for_it() {
    let mut agreement = Agreement::new(0, 5);
    let prepare = Message::Prepare { ballot: ballot(1, 1), absent: vec![0, 3, 4, 5] };
    for (rank, message) in [
        (1, Message::ReportRequest),
        (1, Message::Ping),
        (2, Message::Ping),
        (3, Message::Ping),
        (1, prepare),
    ] {
        agreement.handle(rank, message, NOW);
    }
    agreement.take_outputs();
    let decision = Message::Decision(Successor { left_out: vec![0, 3, 4], last_common_call: 0 });
    agreement.handle(1, decision.clone(), NOW);
    let expected =
        [(1, decision.clone()), (2, decision), (3, Message::LeftOut), (4, Message::LeftOut)];
    assert_eq!(agreement.take_outputs(), expected.map(|(rank, it)| Output::Send(rank, it)));
    agreement.begin(wish(), NOW);
    assert_eq!(agreement.advance(&mut Ended(Vec::new()), NOW), Some(Ok(Outcome::LeftOut)));
}
