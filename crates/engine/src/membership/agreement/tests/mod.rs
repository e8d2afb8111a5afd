//! What the agreement promises, case by case, and then under seeded faults.

mod model;
mod steps;

use std::ops::Range;
use std::time::Duration;

use self::model::Event::*;
use self::model::When::*;
use self::model::{Model, TIMEOUT};
use super::{Outcome, Shortfall, Wish};
use crate::control::Report;

const AT_ONCE: Range<u64> = 0..50;
const AFTER_A_GRACE: Range<u64> = 1000..1050;
const AT_THE_TIMEOUT: Range<u64> = 20_000..20_050;

fn wish() -> Wish {
    Wish { timeout: TIMEOUT, ..Wish::default() }
}

fn suspecting(suspects: &[usize]) -> Wish {
    Wish { suspects: suspects.to_vec(), ..wish() }
}

fn reporting(report: Report) -> Wish {
    Wish { report, ..wish() }
}

impl Model {
    fn begin(&mut self, ms: u64, ranks: impl IntoIterator<Item = usize>, wish: &Wish) -> &mut Self {
        ranks.into_iter().for_each(|rank| _ = self.add(AtMs(ms), Begin(rank, wish.clone())));
        self
    }

    fn partition(&mut self, ms: u64, side: &[usize]) -> &mut Self {
        for other in (0..self.ranks.len()).filter(|other| !side.contains(other)) {
            side.iter().for_each(|&rank| _ = self.add(AtMs(ms), Cut(rank, other)));
        }
        self
    }

    /// Runs, and checks that all ranks but those `left_out` have gone on together, within these times.
    #[track_caller]
    fn expect(&mut self, left_out: &[u32], ms: Range<u64>) -> &mut Self {
        let successors = self.run().successors();
        assert_eq!(Vec::from_iter(successors.iter().map(|it| &it.left_out[..])), [left_out]);
        for rank in (0..self.ranks.len()).filter(|&rank| !left_out.contains(&(rank as u32))) {
            if !self.ranks[rank].is_gone {
                self.expect_of(rank, Outcome::Member, ms.clone());
            }
        }
        self
    }

    #[track_caller]
    fn expect_of(&mut self, rank: usize, expected: Outcome, ms: Range<u64>) -> &mut Self {
        let &(outcome, time) = self.ranks[rank].outcomes.last().expect("its attempt has ended");
        let is_right = outcome == expected && ms.contains(&(time.as_millis() as u64));
        assert!(is_right, "rank {rank}: {outcome:?} at {time:?}");
        self
    }
}

fn no_quorum(voters: usize, alive: usize, can_grow: bool) -> Outcome {
    Outcome::NoQuorum(Some(Shortfall { voters, alive, can_grow }))
}

/// Runs a case under several orders of its messages.
fn case(ranks: usize, run: impl Fn(&mut Model) -> &mut Model) {
    (0..8).for_each(|seed| _ = run(&mut Model::new(ranks, seed)));
}

#[test]
fn the_dead_do_not_count_against_a_quorum() {
    case(4, |it| {
        it.add(AtMs(0), Kill(0)).add(AtMs(0), Close(1)).add(AtMs(0), Kill(2));
        it.begin(0, [3], &wish()).expect(&[0, 1, 2], AT_ONCE)
    });
}

#[test]
fn one_voters_proof_is_enough() {
    case(5, |it| {
        for dead in 2..5 {
            it.add(AtMs(0), Cut(0, dead)).add(AtMs(0), Kill(dead));
        }
        it.begin(1, [0, 1], &wish()).expect(&[2, 3, 4], 1..50)
    });
}

#[test]
fn half_is_enough_only_with_the_lowest_rank() {
    case(2, |it| {
        it.add(AtMs(0), Freeze(1)).begin(0, [0], &suspecting(&[1])).expect(&[1], AFTER_A_GRACE)
    });
    case(2, |it| {
        it.add(AtMs(0), Freeze(0)).begin(0, [1], &suspecting(&[0])).run();
        it.expect_of(1, no_quorum(1, 2, true), AT_THE_TIMEOUT)
    });
}

#[test]
fn a_rank_that_can_reach_nobody_gives_up_soon() {
    case(3, |it| {
        it.add(AtMs(0), Break(2, 0)).add(AtMs(0), Break(2, 1)).begin(0, 0..3, &wish());
        it.expect(&[2], AT_ONCE).expect_of(2, no_quorum(1, 3, false), AFTER_A_GRACE)
    });
}

#[test]
fn a_rank_is_waited_for_unless_it_has_been_late_or_is_a_silent_suspect() {
    let late = reporting(Report { late: vec![0], ..Report::default() });
    for (others, left_out, ms) in
        [(suspecting(&[0]), &[][..], 5000..5050), (late, &[0], 1600..1750)]
    {
        case(3, |it| {
            it.begin(0, [1, 2], &others).begin(5000, [0], &wish()).expect(left_out, ms.clone())
        });
    }
    for (others, ms) in [(suspecting(&[2]), AFTER_A_GRACE), (wish(), AT_THE_TIMEOUT)] {
        case(3, |it| {
            it.add(AtMs(0), Freeze(2)).add(AtMs(30_000), Thaw(2)).begin(30_000, [2], &wish());
            it.begin(0, [0, 1], &others).expect(&[2], ms.clone());
            it.expect_of(2, Outcome::LeftOut, 30_000..30_050)
        });
    }
}

#[test]
fn after_a_timeout_no_silent_rank_is_waited_for_long() {
    let wish = Wish { has_timed_out: true, ..suspecting(&[3]) };
    case(5, |it| it.partition(0, &[3, 4]).begin(0, 0..5, &wish).expect(&[3, 4], 3000..3050));
    case(5, |it| {
        it.add(AtMs(0), Freeze(3)).begin(0, 0..3, &wish).begin(9000, [4], &wish);
        it.expect(&[3], 9500..9550)
    });
}

#[test]
fn all_come_back_from_a_partition_that_heals_before_a_decision() {
    case(6, |it| {
        for (rank, blamed) in [2, 3, 4, 5, 0, 1].into_iter().enumerate() {
            let report = Report { late: vec![blamed as u32], ..Report::default() };
            it.begin(0, [rank], &Wish { has_timed_out: true, report, ..suspecting(&[blamed]) });
        }
        it.partition(0, &[0, 1]).partition(0, &[2, 3]).add(AtMs(8000), Heal);
        it.expect(&[], 8000..8050)
    });
}

#[test]
fn the_first_timeout_to_end_holds_for_a_leader_that_comes_late() {
    case(4, |it| {
        it.add(AtMs(0), Freeze(3)).begin(0, [1, 2], &wish()).begin(300, [0], &wish());
        it.expect(&[3], AT_THE_TIMEOUT)
    });
}

#[test]
fn an_unwanted_rank_is_not_waited_for() {
    let without = reporting(Report { unwanted: vec![0], ..Report::default() });
    case(3, |it| it.begin(0, [1, 2], &without).expect(&[0], AT_ONCE));
    case(3, |it| it.begin(0, [0, 2], &wish()).begin(0, [1], &without).expect(&[0], AT_ONCE));
}

#[test]
fn the_last_common_call_is_the_least_among_the_members() {
    case(4, |it| {
        for (rank, calls) in [8, 7, 9, 2].into_iter().enumerate() {
            it.begin(
                0,
                [rank],
                &reporting(Report { calls, unwanted: vec![3], ..Report::default() }),
            );
        }
        assert_eq!(it.expect(&[3], AT_ONCE).successors()[0].last_common_call, 7);
        it
    });
}

#[test]
fn one_end_of_a_broken_link_is_left_out() {
    case(4, |it| it.add(AtMs(0), Break(1, 2)).begin(0, 0..4, &wish()).expect(&[2], AT_ONCE));
    case(4, |it| {
        it.add(AtMs(0), Cut(1, 3)).begin(0, 0..4, &suspecting(&[1, 3])).expect(&[3], 1500..1550)
    });
    case(4, |it| it.begin(0, 0..4, &suspecting(&[1, 3])).expect(&[], AT_ONCE));
    case(5, |it| {
        it.add(AtMs(0), Break(1, 2)).add(AtMs(0), Break(1, 4));
        it.begin(0, 0..5, &wish()).expect(&[1], AT_ONCE)
    });
}

#[test]
fn another_leader_takes_over() {
    let job = |it: &mut Model| _ = it.begin(0, 0..4, &wish()).begin(3000, [4], &wish());
    case(5, |it| {
        job(it);
        it.add(AtMs(2000), Kill(0)).expect(&[0], 3000..3050)
    });
    case(5, |it| {
        job(it);
        it.add(AtMs(2000), Freeze(0)).expect(&[0], AT_THE_TIMEOUT)
    });
}

#[test]
fn a_leader_that_reaches_few_does_not_hold_back_the_rest() {
    case(5, |it| {
        it.add(AtMs(0), Break(0, 3)).add(AtMs(0), Break(0, 4)).add(AtMs(0), Break(0, 2));
        it.begin(0, 0..5, &wish()).expect(&[0], AT_ONCE)
    });
}

#[test]
fn an_attempt_without_a_quorum_can_be_made_again() {
    case(3, |it| {
        it.ranks.iter_mut().for_each(|rank| rank.retries = 1);
        it.partition(0, &[0]).partition(0, &[1]).add(AtMs(25_000), Heal).begin(0, 0..3, &wish());
        assert!(it.expect(&[], 25_000..25_500).ranks.iter().all(|rank| rank.outcomes.len() == 2));
        it
    });
}

#[test]
fn a_rank_that_has_given_up_is_not_counted_in() {
    let brief = Wish { timeout: Duration::from_secs(2), ..wish() };
    case(3, |it| {
        it.begin(0, [0], &brief).begin(5000, [1, 2], &wish()).expect(&[0], 25_000..25_050)
    });
}

#[test]
fn a_stopped_job_has_its_whole_timeout_again() {
    case(3, |it| {
        for rank in 0..3 {
            it.add(AtMs(5000), Freeze(rank)).add(AtMs(60_000), Thaw(rank));
        }
        it.begin(0, [0, 1], &wish()).begin(75_000, [2], &wish()).expect(&[], 75_000..75_050);
        assert_eq!(it.leaders.len(), 1);
        it
    });
}

#[test]
fn the_end_of_a_successor_lets_no_other_form() {
    for end in [Kill, Close] {
        case(5, |it| {
            it.partition(0, &[3, 4]).begin(0, 0..3, &suspecting(&[3, 4]));
            it.add(AtMs(2000), end(0)).add(AtMs(2000), end(1)).add(AtMs(2000), end(2));
            it.add(AtMs(3000), Heal).begin(3000, [3, 4], &wish()).expect(&[3, 4], AFTER_A_GRACE)
        });
    }
}

#[test]
fn a_large_group_has_one_leader_and_few_messages() {
    let (mut model, ranks) = (Model::new(200, 0), 200);
    for rank in 1..ranks {
        let ms = model.below(400) as u64;
        model.begin(ms, [rank], &wish());
    }
    model.add(AtMs(0), Kill(0)).expect(&[0], 0..450);
    assert_eq!(Vec::from_iter(model.leaders), [1]);
    assert!(model.delivered < 40 * ranks as u64, "{}", model.delivered);
}

#[test]
fn survivors_go_on_whenever_a_rank_is_killed_or_frozen() {
    for (moment, victim) in (0..70).flat_map(|moment| [(moment, 0), (moment, 2)]) {
        for (fault, longest) in [(Kill(victim), 1.0), (Freeze(victim), 22.0)] {
            let mut model = Model::new(4, moment);
            model.begin(0, 0..4, &wish()).add(AfterMessages(moment), fault).run();
            assert_eq!(model.successors().len(), 1);
            for rank in (0..4).filter(|&rank| rank != victim) {
                model.expect_of(rank, Outcome::Member, 0..(longest * 1e3) as u64);
            }
        }
    }
}

#[test]
fn there_is_never_a_second_successor() {
    let seeds = if std::env::var_os("FULL_TESTS").is_some() { 300_000 } else { 6000 };
    let (mut with_successor, mut with_refusals) = (0, 0);
    for seed in 0..seeds {
        let ranks = 2 + seed as usize % 6;
        let mut model = Model::new(ranks, seed);
        for rank in 0..ranks {
            model.ranks[rank].retries = model.below(3);
            let suspects = Vec::from_iter((0..model.below(3)).map(|_| model.below(ranks)));
            let calls = model.below(100) as u64;
            let wish = Wish { suspects, ..reporting(Report { calls, ..Report::default() }) };
            let ms = [0, 0, 0, 1, 1000, 21_000][model.below(6)];
            model.begin(ms, [rank], &wish);
        }
        for _ in 0..model.below(10) {
            let rank = model.below(ranks);
            let other = (rank + 1 + model.below(ranks - 1)) % ranks;
            let when = match model.below(3) {
                0 => AtMs([0, 0, 1000, 1001, 20_001, 25_000][model.below(6)]),
                _ => AfterMessages(model.below(25 * ranks) as u64),
            };
            let faults =
                [Kill(rank), Close(rank), Freeze(rank), Thaw(rank), Break(rank, other), Heal];
            match faults.get(model.below(9)) {
                Some(fault) => _ = model.add(when, fault.clone()),
                None => (0..ranks)
                    .filter(|&it| it != rank && (it == other || seed & 1 == 1))
                    .for_each(|it| _ = model.add(when, Cut(rank, it))),
            }
        }
        model.add(AtMs(30_000), Heal);
        (0..ranks).for_each(|rank| _ = model.add(AtMs(30_000), Thaw(rank)));
        model.run();
        let successors = model.successors();
        assert!(successors.len() <= 1, "seed {seed}: {successors:?}");
        assert!(
            model.ranks.iter().all(|it| it.is_gone || it.is_frozen || !it.outcomes.is_empty()),
            "seed {seed}"
        );
        with_successor += successors.len() as u64;
        with_refusals += u64::from(model.refusals > 0);
    }
    assert!(with_successor > seeds / 2 && with_refusals > 0, "{with_successor} {with_refusals}");
}
