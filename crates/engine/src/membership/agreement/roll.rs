//! A leader's roll of reports: whom it still waits for, who votes, and who goes on.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::{Presence, Step, Wish};
use crate::control::{Report, Successor};

pub(super) struct Proposal {
    pub voters: BTreeSet<usize>,
    /// The other ranks that may be alive.
    pub absent: Vec<u32>,
    pub successor: Successor,
}

/// Voters that are no quorum.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Shortfall {
    pub voters: usize,
    /// The ranks that may be alive, the voters included.
    pub alive: usize,
    /// The leader might yet hear from one of the others.
    pub can_grow: bool,
}

/// After a timeout, this many graces of silence are enough for a rank that was not blamed.
const SILENT_GRACES: u32 = 3;

pub(super) struct Roll {
    wish: Wish,
    /// When the leader began, or heard again from ranks that had been silent.
    since: Duration,
    /// Each rank that has answered. If it takes part: its report, and when its timeout ends.
    answers: BTreeMap<usize, Option<(Report, Duration)>>,
    /// Those times, with their ranks. The first holds for all.
    deadlines: BTreeSet<(Duration, usize)>,
    /// The ranks that a report has called late, and those that one has called gone or unwanted.
    late: BTreeSet<u32>,
    unawaited: BTreeSet<u32>,
    /// When a report last came that names a link as silent.
    silence_reported_at: Duration,
    /// No rank below this number is waited for.
    settled: usize,
}

impl Roll {
    pub fn new(wish: &Wish, now: Duration) -> Self {
        let (answers, deadlines, late, unawaited, silence_reported_at, settled) =
            Default::default();
        let (wish, since) = (wish.clone(), now);
        Self { wish, since, answers, deadlines, late, unawaited, silence_reported_at, settled }
    }

    pub fn restart_clock(&mut self, now: Duration) {
        self.since = now;
        self.deadlines.clear();
    }

    /// When every rank has had time to answer.
    pub fn grace_ends(&self) -> Duration {
        self.since + self.wish.grace()
    }

    pub fn note(&mut self, rank: usize, report: Option<(Report, Duration)>, now: Duration) {
        // An outage may just have ended, and then other ranks are about to answer too.
        let is_in_time = now < self.deadline() + 2 * self.wish.grace();
        if !self.answers.contains_key(&rank) && now >= self.grace_ends() && is_in_time {
            (self.since, self.settled) = (now, 0);
        }
        self.forget(rank);
        let entry = report.map(|(report, time_left)| {
            let deadline = now.saturating_add(time_left);
            self.deadlines.insert((deadline, rank));
            self.silence_reported_at =
                if report.silent.is_empty() { self.silence_reported_at } else { now };
            self.late.extend(&report.late);
            self.unawaited.extend(report.gone.iter().chain(&report.unwanted));
            (report, deadline)
        });
        self.answers.insert(rank, entry);
    }

    /// The rank counts as one that has not answered.
    pub fn forget(&mut self, rank: usize) {
        if let Some(Some((_, deadline))) = self.answers.remove(&rank) {
            self.deadlines.remove(&(deadline, rank));
            self.settled = self.settled.min(rank);
        }
    }

    fn deadline(&self) -> Duration {
        self.deadlines.first().map_or(self.since + self.wish.timeout, |first| first.0)
    }

    /// Until when to wait for a `rank` that takes no part yet.
    fn deadline_for(&self, rank: usize) -> Duration {
        let is_silent = !self.answers.contains_key(&rank);
        // A suspect that answers is not at fault for being busy, unless it was late before.
        if self.late.contains(&(rank as u32)) || is_silent && self.wish.suspects.contains(&rank) {
            return self.grace_ends();
        }
        let silence_ends = self.since + SILENT_GRACES * self.wish.grace();
        let until = self.deadline().max(self.grace_ends());
        if is_silent && self.wish.has_timed_out { until.min(silence_ends) } else { until }
    }

    /// Until when to wait for the next rank that has yet to take part, if there is one.
    pub fn awaits_until(&mut self, step: &mut Step) -> Option<Duration> {
        while self.settled < step.ranks {
            let (rank, until) = (self.settled, self.deadline_for(self.settled));
            let is_awaited = !matches!(self.answers.get(&rank), Some(Some(_)))
                && !self.unawaited.contains(&(rank as u32))
                && step.now < until;
            if is_awaited && step.can_reach(rank) {
                return Some(until);
            }
            self.settled += 1;
        }
        // After an outage, the links do not all come back at once.
        let until = self.silence_reported_at.max(self.since) + self.wish.grace();
        let is_heard = |&rank: &u32| matches!(self.answers.get(&(rank as usize)), Some(Some(_)));
        let mut reports = self.answers.values().flatten().map(|(report, _)| report);
        (step.now < until && reports.any(|report| report.silent.iter().any(is_heard)))
            .then_some(until)
    }

    pub fn propose(&self, step: &mut Step) -> Result<Proposal, Shortfall> {
        let reports = self.answers.iter().filter_map(|(&rank, it)| Some((rank, &it.as_ref()?.0)));
        let mut voters: BTreeMap<_, _> = reports.filter(|it| step.can_reach(it.0)).collect();
        let said_gone = named(&voters, |report| &report.gone);
        voters.retain(|rank, _| !said_gone.contains(rank));
        // Only a voter's word counts: any other rank may know of a successor that it does not tell.
        let gone = named(&voters, |report| &report.gone);
        let ranks = 0..step.ranks;
        let may_be_alive =
            |rank: &usize| !gone.contains(rank) && step.presence(*rank) != Presence::Gone;
        let alive = Vec::from_iter(ranks.clone().filter(may_be_alive));
        let absent = Vec::from_iter(alive.iter().copied().filter(|it| !voters.contains_key(it)));
        let has_lowest = alive.first().is_some_and(|lowest| voters.contains_key(lowest));
        if voters.len() + usize::from(has_lowest) <= absent.len()
            || !voters.contains_key(&step.rank)
        {
            let can_grow = absent.iter().any(|&rank| step.can_reach(rank));
            return Err(Shortfall { voters: voters.len(), alive: alive.len(), can_grow });
        }
        let members = connected_part(&voters);
        let left_out = ranks.filter(|rank| !members.contains(rank));
        let successor = Successor {
            left_out: left_out.map(|rank| rank as u32).collect(),
            last_common_call: members.iter().map(|rank| voters[rank].calls).min().unwrap_or(0),
        };
        let absent = absent.into_iter().map(|rank| rank as u32).collect();
        Ok(Proposal { voters: voters.into_keys().collect(), absent, successor })
    }
}

type Reports<'a> = BTreeMap<usize, &'a Report>;

fn named(reports: &Reports, list: impl Fn(&Report) -> &Vec<u32>) -> BTreeSet<usize> {
    reports.values().flat_map(|report| list(report)).map(|&rank| rank as usize).collect()
}

/// The wanted voters, without one end of each broken link: with both, the successor would fail too.
fn connected_part(voters: &Reports) -> BTreeSet<usize> {
    let unwanted = named(voters, |report| &report.unwanted);
    let mut members =
        BTreeSet::from_iter(voters.keys().copied().filter(|it| !unwanted.contains(it)));
    let mut broken = BTreeSet::new();
    for (&rank, report) in voters {
        let others = report.lost.iter().chain(&report.silent).map(|&other| other as usize);
        broken.extend(others.map(|other| [rank.min(other), rank.max(other)]));
    }
    loop {
        broken.retain(|ends| ends.iter().all(|end| members.contains(end)));
        let mut counts = BTreeMap::<usize, usize>::new();
        broken.iter().flatten().for_each(|&end| *counts.entry(end).or_default() += 1);
        let Some((worst, _)) = counts.into_iter().max_by_key(|&(_, count)| count) else {
            return members;
        };
        members.remove(&worst);
    }
}
