//! Judges a run: each call gives the right result, or an error that names the right cause.

use std::time::Duration;

use allfold::{Collective, Error, ErrorKind, Reason};

use crate::rank::Entry;
use crate::run::Run;
use crate::scenario::{Action, Cause, FaultPlan, Reaction};

type Verdict = Result<(), String>;

fn require(holds: bool, problem: impl FnOnce() -> String) -> Verdict {
    if holds { Ok(()) } else { Err(problem()) }
}

impl Run {
    /// The first thing that allfold got wrong in this run.
    pub fn violation(&self) -> Option<String> {
        let check =
            |rank| self.check_rank(rank).map_err(|problem| format!("rank {rank}: {problem}"));
        self.simulation_error.clone().or_else(|| {
            let verdict = (0..self.scenario.ranks).try_for_each(check);
            verdict.and_then(|()| self.check_successor()).and_then(|()| self.check_mismatch()).err()
        })
    }

    /// A disagreement is reported by a call or at the group's end, and nothing else is.
    fn check_mismatch(&self) -> Verdict {
        let cause = self.scenario.fault_plan.as_ref().map(|fault_plan| &fault_plan.cause);
        let mut errors = self.histories.iter().flat_map(|history| history.errors());
        match (cause, &self.late_mismatch) {
            (Some(Cause::Disagreement(_)), None) => {
                require(errors.any(|(_, error)| error.kind() == ErrorKind::Mismatch), || {
                    "no rank has reported the disagreement".to_owned()
                })
            }
            (Some(Cause::Disagreement(_)), _) | (_, None) => Ok(()),
            (_, Some(mismatch)) => Err(format!("no ranks disagreed, but {mismatch}")),
        }
    }

    fn check_rank(&self, rank: usize) -> Verdict {
        let history = &self.histories[rank];
        require(history.data_errors.is_empty(), || history.data_errors[0].clone())?;
        require(history.finished_at.is_some() || self.stopped.contains(&rank), || {
            "it hangs".to_owned()
        })?;
        for entry in &history.entries {
            let verdict = match &entry.ended {
                Some((_, None)) => self.check_success(entry),
                Some((_, Some(error))) => self.check_error(rank, entry, error),
                None => Ok(()),
            };
            verdict.map_err(|problem| format!("{problem}, in {}", self.name(entry)))?;
        }
        Ok(())
    }

    /// A right result is not enough where the call promises that all its ranks made it.
    fn check_success(&self, entry: &Entry) -> Verdict {
        let (Some(number), Some((ended, _))) = (entry.step, &entry.ended) else { return Ok(()) };
        let step = &self.scenario.steps[number];
        let group = &self.scenario.groups[step.group];
        let Action::Collective(spec) = step.action else { return Ok(()) };
        let disagreement = self.scenario.fault_plan.as_ref().filter(|fault_plan| {
            matches!(fault_plan.cause, Cause::Disagreement(_))
                && fault_plan.step <= number
                && self.scenario.steps[fault_plan.step].group == step.group
        });
        let is_rooted = spec.collective.is_rooted()
            || matches!(disagreement, Some(&FaultPlan { cause: Cause::Disagreement(other), step, .. })
                if step == number && other.collective.is_rooted());
        require(disagreement.is_none() || is_rooted && !group.is_strict, || {
            "it succeeded although ranks had disagreed".to_owned()
        })?;
        let has_called = |&member: &usize| {
            let mut entries = self.histories[member].entries.iter();
            entries.any(|theirs| theirs.step == entry.step && theirs.began <= *ended)
        };
        let waits_for_all = group.is_strict || spec.collective == Collective::Barrier && !is_rooted;
        require(!waits_for_all || group.members.iter().all(has_called), || {
            "it succeeded before all ranks had called".to_owned()
        })
    }

    fn check_error(&self, rank: usize, entry: &Entry, error: &Error) -> Verdict {
        let fault_plan =
            self.scenario.fault_plan.as_ref().filter(|_| !self.scenario.must_succeed());
        let fault_plan =
            fault_plan.ok_or_else(|| format!("{:?} without a lasting fault", error.kind()))?;
        require(self.is_right_kind(fault_plan, entry, error.kind()), || {
            format!("{:?} is the wrong kind for this {}", error.kind(), fault_plan.cause.name())
        })?;
        require(self.are_right_culprits(fault_plan, rank, entry, error.culprits()), || {
            format!("wrong culprits for this {}: {:?}", fault_plan.cause.name(), error.culprits())
        })
    }

    fn is_right_kind(&self, fault_plan: &FaultPlan, entry: &Entry, kind: ErrorKind) -> bool {
        let own_kind = match fault_plan.cause {
            Cause::Crash | Cause::BreakLink(_) | Cause::RefuseConnection(_) => ErrorKind::PeerLost,
            Cause::Disagreement(_) => ErrorKind::Mismatch,
            Cause::Abort => ErrorKind::Aborted,
            _ => ErrorKind::Deadline,
        };
        let steps = &self.scenario.steps;
        let group = entry.step.map(|step| steps[step].group);
        // A fault in the use of one group must reach all of that group as what it is, unless a
        // member that has not heard of it leaves first, over an error in another group.
        let members = &self.scenario.groups[steps[fault_plan.step].group].members;
        let has_left_unaware = |&member: &usize| {
            let errors = Vec::from_iter(self.histories[member].errors());
            let is_elsewhere = |it: &Entry| it.step.map(|step| steps[step].group) != group;
            !errors.is_empty() && errors.iter().all(|(entry, _)| is_elsewhere(entry))
        };
        let is_direct = fault_plan.fault().is_none()
            && group == Some(steps[fault_plan.step].group)
            && !(kind == ErrorKind::PeerLost && members.iter().any(has_left_unaware));
        // Elsewhere a call may fail because of what a rank did after an error of its own.
        let follows_reaction = match (self.scenario.reaction, kind) {
            (Reaction::Leave | Reaction::Shrink, ErrorKind::PeerLost) => true,
            (Reaction::Stay, ErrorKind::Deadline) => true,
            // A member may never hear that it was counted in, across a link that is lost.
            (Reaction::Shrink, ErrorKind::Deadline) => group.is_none(),
            (Reaction::Shrink, ErrorKind::Aborted) => group == Some(0),
            _ => false,
        };
        let first_errors = self.histories.iter().flat_map(|history| history.errors());
        let has_precedent = || first_errors.into_iter().any(|(_, error)| error.kind() == own_kind);
        kind == own_kind || !is_direct && follows_reaction && has_precedent()
    }

    fn are_right_culprits(
        &self,
        fault_plan: &FaultPlan,
        rank: usize,
        entry: &Entry,
        culprits: &[usize],
    ) -> bool {
        let members = &self.scenario.groups[self.scenario.steps[fault_plan.step].group].members;
        let are_pair =
            |peer: usize| culprits == [fault_plan.rank.min(peer), fault_plan.rank.max(peer)];
        match &fault_plan.cause {
            // Two ranks have no majority.
            Cause::Disagreement(_) if members.len() == 2 => members.iter().any(|&it| are_pair(it)),
            &Cause::CutLink(peer) | &Cause::BreakLink(peer) | &Cause::RefuseConnection(peer) => {
                let is_an_end = culprits == [fault_plan.rank] || culprits == [peer];
                are_pair(peer)
                    || is_an_end
                        && (entry.step.is_none() || !self.can_prove_cut([fault_plan.rank, peer]))
            }
            // It is cut off from the switch too, and that has no rank to blame.
            Cause::Partition(side) if side.contains(&rank) && self.is_switch_blamed() => true,
            Cause::RefuseSends if rank == fault_plan.rank && self.is_switch_blamed() => true,
            Cause::Partition(side) => {
                let is_beyond = |culprit| side.contains(culprit) != side.contains(&rank);
                !culprits.is_empty() && culprits.iter().all(is_beyond)
            }
            // To a rank that cannot send, all others are silent.
            Cause::RefuseSends if rank == fault_plan.rank => !culprits.is_empty(),
            // A rank that wakes after the deadline may never hear why the others gave up.
            Cause::Freeze | Cause::Straggler if rank == fault_plan.rank && culprits.len() == 1 => {
                culprits == [rank] || self.histories[culprits[0]].errors().next().is_some()
            }
            // A trace does not follow a late async message, since its rank may not be waiting for
            // it.
            Cause::Straggler if culprits.len() == 1 && self.awaits_a_message(culprits[0]) => true,
            _ => culprits == [fault_plan.rank],
        }
    }

    fn is_switch_blamed(&self) -> bool {
        let mut errors = self.histories.iter().flat_map(|history| history.errors());
        errors.any(|(_, error)| error.reason() == Some(Reason::Aggregator))
    }

    /// Proving that a link is cut takes both of its ranks, and a third that has not ended.
    fn can_prove_cut(&self, ends: [usize; 2]) -> bool {
        let has_stayed = |rank: usize| self.histories[rank].errors().next().is_some();
        let mut thirds = (0..self.scenario.ranks).filter(|rank| !ends.contains(rank));
        ends.into_iter().all(has_stayed) && thirds.any(has_stayed)
    }

    fn awaits_a_message(&self, rank: usize) -> bool {
        self.histories[rank].entries.iter().any(|Entry { step, began, ended }| {
            let action = step.map(|step| self.scenario.steps[step].action);
            let waited = ended.as_ref().map_or(Duration::ZERO, |(time, _)| *time - *began);
            matches!(action, Some(Action::Messages { .. })) && waited > self.scenario.timeout / 2
        })
    }

    fn check_successor(&self) -> Verdict {
        let successor = |rank: usize| self.histories[rank].successor.as_ref();
        let ranks = 0..self.scenario.ranks;
        let went_on = |rank| Some((rank, successor(rank)?.as_ref().ok()?));
        // A successor that has ended before anyone else heard of it leaves no trace.
        let has_ended_before = |members: &[usize], rank: usize| {
            let time = self.histories[rank].shrunk_at;
            members.iter().all(|&it| self.histories[it].finished_at.is_some_and(|end| end < time))
        };
        for (rank, own) in ranks.clone().filter_map(went_on) {
            require(own.contains(&rank), || format!("rank {rank} went on with {own:?}"))?;
            for (other, theirs) in ranks.clone().filter_map(went_on) {
                let are_apart = || has_ended_before(own, other) || has_ended_before(theirs, rank);
                require(own == theirs || are_apart(), || {
                    format!("rank {rank} went on with {own:?}, and rank {other} with {theirs:?}")
                })?;
            }
        }
        let Some(fault_plan) = &self.scenario.fault_plan else { return Ok(()) };
        // While the links are sound, all healthy ranks that try must get through, if they can
        // outvote a rank that may be alive.
        let healthy = ranks.filter(|&rank| rank != fault_plan.rank && successor(rank).is_some());
        let least = match fault_plan.cause {
            Cause::Crash | Cause::Disagreement(_) | Cause::Abort => 1,
            Cause::Freeze | Cause::Straggler | Cause::RefuseSends => 2,
            _ => return Ok(()),
        };
        let has_failed = |&rank: &usize| {
            successor(rank).is_some_and(Result::is_err)
                || self.histories[rank].errors().any(|(entry, _)| entry.step.is_none())
        };
        match healthy.clone().find(has_failed) {
            Some(rank) if healthy.count() >= least => Err(format!("rank {rank} could not go on")),
            _ => Ok(()),
        }
    }
}
