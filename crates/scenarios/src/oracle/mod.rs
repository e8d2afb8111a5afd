//! Judges a run: each call gives the right result, or in good time an error that names the right
//! cause. It reads only typed facts, never a message.
//!
//! This file checks results. `errors.rs` checks kinds and blame, `times.rs` the times that the manual
//! promises, and `successors.rs` recovery. Whatever they let pass that is not plainly right is an
//! [`Exemption`], and is counted.

mod errors;
mod successors;
mod times;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::time::Duration;

use allfold::{Collective, Error, ErrorKind};

use crate::history::Entry;
use crate::run::Run;
use crate::scenario::{Action, Cause, FaultPlan, Moment, Scenario};
use crate::verdict::{Exemption, Verdict};

type Check = Result<(), String>;

fn require(holds: bool, problem: impl FnOnce() -> String) -> Check {
    if holds { Ok(()) } else { Err(problem()) }
}

struct Judge<'a> {
    run: &'a Run,
    scenario: &'a Scenario,
    /// The faults that have begun and may fail a call, with when they began.
    faults: Vec<(&'a FaultPlan, Duration)>,
    exemptions: RefCell<BTreeSet<Exemption>>,
}

pub fn judge(run: &Run) -> Verdict {
    let scenario = &*run.scenario;
    let faults = scenario.faults.iter().zip(&run.fault_times).filter_map(|(plan, &began)| {
        let mut calls = run.histories[plan.rank].entries.iter();
        let began = match plan.cause {
            Cause::Disagreement(_) => {
                calls.find(|it| it.step.map(Moment::Step) == Some(plan.moment))?.began
            }
            _ => began?,
        };
        (!scenario.is_harmless(plan)).then_some((plan, began))
    });
    let judge = Judge { run, scenario, faults: faults.collect(), exemptions: RefCell::default() };
    let violation = run.simulation_error.clone().or_else(|| judge.check().err());
    Verdict { violation, exemptions: judge.exemptions.into_inner() }
}

impl<'a> Judge<'a> {
    fn check(&self) -> Check {
        for rank in 0..self.scenario.ranks {
            self.check_rank(rank).map_err(|problem| format!("rank {rank}: {problem}"))?;
        }
        self.check_mismatch()?;
        self.check_successors()?;
        self.check_times()
    }

    /// Counts the exemption if it `applies`, and returns that.
    fn exempt(&self, exemption: Exemption, applies: bool) -> bool {
        self.exemptions.borrow_mut().extend(applies.then_some(exemption));
        applies
    }

    /// Harmless ones count too.
    fn has_several_faults(&self) -> bool {
        self.run.fault_times.iter().flatten().count() + usize::from(self.disagreement().is_some())
            > 1
    }

    /// Every failed call of every rank, with the rank and the time.
    fn errors(&self) -> impl Iterator<Item = (usize, &'a Entry, Duration, &'a Error)> + use<'a> {
        self.run.histories.iter().enumerate().flat_map(|(rank, history)| {
            history
                .entries
                .iter()
                .filter_map(move |it| it.error().map(|(time, error)| (rank, it, time, error)))
        })
    }

    fn action(&self, entry: &Entry) -> Option<Action> {
        Some(self.scenario.steps[entry.step?].action)
    }

    fn group(&self, entry: &Entry) -> Option<usize> {
        Some(self.scenario.steps[entry.step?].group)
    }

    fn disagreement(&self) -> Option<&'a FaultPlan> {
        self.faults
            .iter()
            .map(|fault| fault.0)
            .find(|it| matches!(it.cause, Cause::Disagreement(_)))
    }

    /// A disagreement is reported by a call or at the group's end, and nothing else is.
    fn check_mismatch(&self) -> Check {
        match (self.disagreement(), &self.run.late_mismatch) {
            (Some(_), None) => {
                let is_reported =
                    self.errors().any(|(.., error)| error.kind() == ErrorKind::Mismatch);
                require(
                    is_reported
                        || self.exempt(Exemption::HiddenMismatch, self.has_several_faults()),
                    || "no rank has reported the disagreement".to_owned(),
                )
            }
            (Some(_), _) | (_, None) => Ok(()),
            (_, Some(mismatch)) => {
                let has_gone_on = (0..self.scenario.ranks).any(|rank| self.has_gone_on(rank));
                require(self.exempt(Exemption::WentOn, has_gone_on), || {
                    format!("no ranks disagreed, but {mismatch}")
                })
            }
        }
    }

    fn check_rank(&self, rank: usize) -> Check {
        let history = &self.run.histories[rank];
        require(history.data_errors.is_empty(), || history.data_errors[0].clone())?;
        require(history.finished_at.is_some() || self.run.stopped.contains(&rank), || {
            "it hangs".to_owned()
        })?;
        for entry in &history.entries {
            let verdict = match &entry.ended {
                Some((ended, None)) => self.check_success(entry, *ended),
                Some((ended, Some(error))) => self.check_error(rank, entry, (*ended, error)),
                None => Ok(()),
            };
            verdict.map_err(|problem| format!("{problem}, in {}", self.run.name(entry)))?;
        }
        Ok(())
    }

    /// A right result is not enough where the call promises that all its ranks made it.
    fn check_success(&self, entry: &Entry, ended: Duration) -> Check {
        let (Some(number), Some(Action::Collective(spec))) = (entry.step, self.action(entry))
        else {
            return Ok(());
        };
        let group = &self.scenario.groups[self.scenario.steps[number].group];
        let disagreement = self.disagreement().filter(|plan| {
            matches!(plan.moment, Moment::Step(step) if step <= number)
                && self.scenario.group_of(plan) == self.group(entry)
        });
        let is_rooted = spec.collective.is_rooted()
            || matches!(disagreement, Some(&FaultPlan { cause: Cause::Disagreement(other), moment, .. })
                if moment == Moment::Step(number) && other.collective.is_rooted());
        require(disagreement.is_none() || is_rooted && !group.is_strict, || {
            "it succeeded although ranks had disagreed".to_owned()
        })?;
        let has_called = |&member: &usize| {
            let mut entries = self.run.histories[member].entries.iter();
            entries.any(|theirs| theirs.step == entry.step && theirs.began <= ended)
        };
        let waits_for_all = group.is_strict || spec.collective == Collective::Barrier && !is_rooted;
        require(!waits_for_all || group.members.iter().all(has_called), || {
            "it succeeded before all ranks had called".to_owned()
        })
    }
}
