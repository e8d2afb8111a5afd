//! Which earlier failure explains a rank's leaving or lateness, and for how long.

use ErrorKind::*;

use super::super::log::loss_grace;
use super::super::peers::End;
use super::*;
use crate::control::Goodbye;

const CASCADE: Duration = Duration::from_secs(10);

fn lost(rank: &Rank, group: &GroupSpec) -> Error {
    rank.failures.lost(&Env::default(), group, 1, "why")
}

#[test]
fn a_cascade_lasts_ten_seconds() {
    let mut rank = Rank::of(4);
    let failure = rank.failure(Aborted, &[0]);
    assert!(!rank.failures.are_recent() && rank.failures.note(&failure));
    rank.pass(CASCADE);
    assert!(rank.failures.are_recent() && !rank.failures.note(&failure));
    rank.pass(MS);
    assert!(!rank.failures.are_recent() && rank.failures.note(&failure));
    for kind in [Deadline, PeerLost] {
        let mut rank = Rank::of(4);
        rank.failures.note_own(rank.failure(kind, &[0]));
        assert_eq!(rank.failures.are_recent(), kind == Deadline);
        rank.pass(CASCADE + MS);
        assert!(!rank.failures.are_recent());
    }
}

#[test]
fn a_failure_is_a_reason_to_leave_from_when_the_program_can_act_on_it() {
    type Later = fn(&mut FailureLog, Duration);
    let cases: [(Later, [bool; 2]); 5] = [
        (|_, _| {}, [false, true]),
        (|log, _| log.note_returned(&Error::new(Aborted, "")), [true, true]),
        (|log, _| log.note_returned(&Error::new(InvalidArgument, "")), [false, true]),
        (|log, now| log.note_waiting(now), [true, true]),
        (
            |log, now| {
                log.note_call();
                log.note_waiting(now);
            },
            [false, false],
        ),
    ];
    for (later, expected) in cases {
        let mut rank = Rank::of(4);
        let before = rank.failures.activity();
        rank.failures.note_own(rank.failure(Aborted, &[0]));
        rank.pass(2 * CASCADE);
        later(&mut rank.failures, rank.clock.now());
        let log = &rank.failures;
        let reasons = [log.reason_to_leave(before), log.reason_to_be_late(before, SECOND)];
        assert_eq!(reasons.map(|it| it.is_some()), expected);
    }
}

#[test]
fn a_goodbye_names_a_failure_unless_some_group_has_gone_on_from_it() {
    let mut rank = Rank::of(4);
    let (failure, before) = (rank.failure(Aborted, &[0]), rank.failures.activity());
    rank.failures.note_own(failure.clone());
    let after = rank.failures.activity();
    assert_eq!(rank.failures.goodbye([before].into_iter()), Some(Goodbye::After(failure)));
    assert_eq!(rank.failures.goodbye([before, after].into_iter()), Some(Goodbye::Done));
    rank.failures.note_cut_short();
    assert_eq!(rank.failures.goodbye([after].into_iter()), None);
}

#[test]
fn a_lost_send_is_reported_unless_the_program_has_failed_anyway() {
    let (mut log, error) = (Rank::of(4).failures, Error::new(PeerLost, ""));
    log.note_lost_send(&error);
    assert!(log.take_lost_send().is_some());
    log.note_lost_send(&error);
    log.note_cut_short();
    assert!(log.take_lost_send().is_none());
}

#[test]
fn a_failed_message_is_a_reason_only_if_a_rank_was_missing() {
    for (kind, blamed, expected) in
        [(PeerLost, Some(1), true), (Mismatch, Some(1), false), (Deadline, None, false)]
    {
        let mut rank = Rank::of(4);
        let (group, before) = (rank.group(), rank.failures.activity());
        rank.failures.note_failed_message(&group, &group.blame(Error::new(kind, ""), blamed));
        assert_eq!(rank.failures.reason_to_leave(before).is_some(), expected);
        // Any timeout excuses the calls that were not made, until the program goes on.
        let excuses = [before, rank.failures.activity()].map(|it| rank.failures.may_cut_short(it));
        assert_eq!(excuses, [kind != Mismatch, false]);
    }
}

#[test]
fn the_jobs_latest_failure_stands_in_only_for_a_reason_that_could_not_be_told() {
    let culprit = |ranks, change: fn(&mut Rank)| {
        let mut rank = Rank::of(ranks);
        rank.failures.note(&rank.failure(Aborted, &[0]));
        change(&mut rank);
        lost(&rank, &rank.group()).culprits()[0]
    };
    assert_eq!([64, 65].map(|ranks| culprit(ranks, |_| {})), [1, 0]);
    assert_eq!(culprit(65, |rank| _ = rank.lose(1, false)), 1);
    assert_eq!(culprit(65, |rank| rank.pass(CASCADE + MS)), 1);
    assert_eq!(culprit(65, |rank| rank.calls.groups[0].opened_at = START + MS), 1);
    assert_eq!(culprit(4, |rank| rank.failures.peers.entry(Peer(1)).end = Some(End::Presumed)), 0);
}

#[test]
fn a_reason_to_leave_explains_a_loss_at_once_while_its_group_is_open() {
    let mut rank = Rank::of(4);
    let (group, side) = (rank.group(), rank.calls.groups[1].clone());
    let is_explained = |rank: &Rank| {
        [rank.failures.has_reason(&group, 1), rank.failures.can_explain_loss(&group, 1)]
    };
    assert_eq!(is_explained(&rank), [false; 2]);
    for key in [WORLD, SIDE] {
        rank.failures.peers.note_leaving(key, Peer(1), rank.failure(Aborted, &[1]));
    }
    assert_eq!(is_explained(&rank), [true; 2]);
    assert_eq!(lost(&rank, &side).kind(), Aborted);
    assert_eq!(lost(&rank, &group).to_string(), "rank 1 was lost: why.");
    rank.failures.peers.forget_group(WORLD);
    assert_eq!(is_explained(&rank), [false; 2]);
}

#[test]
fn an_abort_after_a_failure_without_culprits_blames_the_rank_that_aborts() {
    let mut rank = Rank::of(4);
    let (group, before) = (rank.group(), rank.failures.activity());
    rank.failures.note_own(rank.failure(Deadline, &[]));
    let error = rank.failures.aborted(&Env::default(), (&group, before), "why");
    assert_eq!((error.culprits(), error.root_kind()), (&[2][..], Aborted));
}

#[test]
fn a_late_rank_is_excused_by_a_group_that_has_failed_during_the_wait() {
    for (is_of_message, ago, culprit) in
        [(false, SECOND, 0), (true, SECOND, 1), (false, 3 * SECOND, 1)]
    {
        let mut rank = Rank::of(4);
        let mut failure = rank.failure(PeerLost, &[0]);
        failure.is_of_message = is_of_message;
        rank.failures.note_own(failure);
        rank.pass(ago);
        let error = rank.failures.late(&Env::default(), &rank.group(), 1, 2 * SECOND);
        assert_eq!(error.culprits(), [culprit]);
    }
}

#[test]
fn a_loss_waits_for_its_explanation_well_within_the_timeout() {
    let mut group = Rank::of(4).group();
    group.timeout = 100 * MS;
    assert_eq!(loss_grace(&group), 50 * MS);
}
