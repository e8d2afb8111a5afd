use std::time::Duration;

use allfold_transport_core::Leader::{self, Background, Caller};

use super::{Idleness, Policy, TICK, WaitAction};

const MICROSECOND: Duration = Duration::from_micros(1);
const SHORT: Option<Duration> = Some(Duration::from_micros(1499));
const LONG: Option<Duration> = Some(Duration::from_micros(1500));

/// How many of a caller's `waits` spin, if each ends in that `sleep`.
fn spins(policy: &mut Policy, waits: usize, sleep: Option<Duration>) -> usize {
    let spins = |_: &usize| {
        let decide = policy.decide(&mut Idleness::default(), Caller, false, true);
        sleep.inspect(|&slept| policy.note_sleep(slept, None));
        decide == WaitAction::Spin
    };
    (0..waits).filter(spins).count()
}

/// A policy whose caller will skip the spin of its next waits.
fn skipping() -> Policy {
    let mut policy = Policy::default();
    spins(&mut policy, 200, SHORT);
    policy
}

#[test]
fn spinning_stops_while_it_holds_up_the_answer_and_then_resumes() {
    let policy = &mut Policy::default();
    assert_eq!(spins(policy, 255, SHORT), 8);
    assert_eq!(spins(policy, 1280, SHORT), 10);
    assert_eq!(spins(policy, 1000, None), 1000);
    assert_eq!(spins(policy, 2, SHORT), 2);
}

#[test]
fn a_late_peer_a_timer_or_a_lone_miss_changes_nothing() {
    let policy = &mut Policy::default();
    assert_eq!(spins(policy, 100, LONG), 100);
    for _ in 0..100 {
        assert_eq!(spins(policy, 1, SHORT) + spins(policy, 1, None), 2);
    }
    for _ in 0..100 {
        assert_eq!(spins(policy, 1, None), 1);
        policy.note_sleep(MICROSECOND, Some(MICROSECOND));
    }
}

#[test]
fn a_leader_polls_once_in_sixteen_idle_calls_and_at_once_after_a_sleep() {
    let (mut policy, mut idle) = (Policy::default(), Idleness::default());
    let mut polls = |idle: &mut Idleness, calls| {
        Vec::from_iter(
            (1..=calls).filter(|_| policy.decide(idle, Caller, false, true) == WaitAction::Poll),
        )
    };
    assert_eq!(polls(&mut idle, 40), [16, 32]);
    idle.poll_next();
    assert_eq!(polls(&mut idle, 17), [1, 17]);
    assert_eq!(policy.decide(&mut idle, Caller, true, true), WaitAction::Moved);
    assert_eq!(
        policy.decide(&mut idle, Background, false, false),
        WaitAction::Poll,
        "nothing to spin for"
    );
}

#[test]
fn only_a_caller_skips_its_spin_and_not_while_a_gpu_call_may_come() {
    let mut policy = skipping();
    let decide =
        |policy: &mut Policy, leader| policy.decide(&mut Idleness::default(), leader, false, true);
    assert_eq!(
        (decide(&mut policy, Caller), decide(&mut policy, Background)),
        (WaitAction::Poll, WaitAction::Spin)
    );
    policy.note_gpu_call();
    policy.begin_sleep(Caller, None, true);
    assert_eq!(decide(&mut policy, Caller), WaitAction::Spin);
    policy.begin_sleep(Caller, None, false);
    assert_eq!(decide(&mut policy, Caller), WaitAction::Poll);
}

#[test]
fn each_kind_of_wait_has_its_spin_budget() {
    let budget = |policy: &Policy, leader: Leader, idle: &mut Idleness| {
        (0..).find(|&micros| policy.is_budget_spent(idle, leader, TICK + micros * MICROSECOND))
    };
    let (mut policy, idle) = (Policy::default(), &mut Idleness::default());
    assert_eq!(budget(&policy, Caller, idle), Some(500));
    assert_eq!(budget(&policy, Background, idle), Some(50));
    assert!(policy.is_budget_spent(idle, Caller, 2 * TICK));
    idle.restart_budget();
    assert!(!policy.is_budget_spent(idle, Caller, 2 * TICK));
    policy.note_gpu_call();
    assert_eq!(budget(&policy, Background, &mut Idleness::default()), Some(2000));
}

#[test]
fn a_caller_wakes_at_each_tick_and_the_progress_thread_only_for_timers() {
    let limit = |leader, due| Policy::default().begin_sleep(leader, due, true);
    assert_eq!(
        [None, SHORT, Some(2 * TICK)].map(|due| limit(Caller, due)),
        [Some(TICK), SHORT, Some(TICK)]
    );
    assert_eq!([None, Some(2 * TICK)].map(|due| limit(Background, due)), [None, Some(2 * TICK)]);

    let (idle, start) = (&mut Idleness::default(), 3 * TICK);
    assert!(!idle.is_past_tick(start, start + TICK - MICROSECOND));
    assert!(idle.is_past_tick(start + TICK, start + TICK));
    assert!(idle.take_tick(start + TICK) && !idle.take_tick(start + TICK));
    assert!(!idle.take_tick(start + 2 * TICK - MICROSECOND) && idle.take_tick(start + 2 * TICK));
}
