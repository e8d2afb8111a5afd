//! A group has at most one successor, whatever happens, and a connected majority gets one.

use allfold::ErrorKind;

use super::{Check, Exemption, Judge, require};
use crate::history::{Shrink, Successor};
use crate::scenario::Cause;

impl Judge<'_> {
    pub(super) fn check_successors(&self) -> Check {
        let mut members = Vec::from_iter(0..self.scenario.ranks);
        for generation in 0.. {
            let shrinks = self.run.histories.iter().enumerate().filter_map(|(rank, history)| {
                Some((rank, history.shrinks.iter().rfind(|it| it.generation == generation)?))
            });
            let shrinks = Vec::from_iter(shrinks);
            let successor = shrinks.iter().find_map(|(_, shrink)| shrink.successor());
            self.check_majority(&members, &shrinks)?;
            let Some(successor) = successor else { break };
            check_successor(successor, &members, &shrinks)?;
            members.clone_from(&successor.members);
        }
        Ok(())
    }

    /// Whether no fault keeps `rank` from the other such ranks.
    fn is_sound(&self, rank: usize) -> bool {
        self.faults.iter().all(|(plan, _)| match &plan.cause {
            Cause::Abort | Cause::Disagreement(_) => true,
            Cause::Partition(side) => {
                side.contains(&rank) == (2 * side.len() > self.scenario.ranks)
            }
            _ => plan.rank != rank && plan.peer() != Some(rank),
        })
    }

    fn may_be_left_out(&self, rank: usize) -> bool {
        let is_blamed = self.errors().any(|(.., error)| error.culprits() == [rank]);
        let is_named = self.errors().any(|(.., error)| error.culprits().contains(&rank));
        let has_timed_out =
            self.errors().any(|(.., error)| error.root_kind() == ErrorKind::Deadline);
        let is_hit = self.scenario.faults.iter().any(|plan| {
            let is_on_a_side = matches!(plan.cause, Cause::Partition(_));
            plan.duration.is_some()
                && (plan.rank == rank || plan.peer() == Some(rank) || is_on_a_side)
        });
        self.exempt(Exemption::LeftOutInPassing, is_hit && (has_timed_out || is_named))
            || self.exempt(Exemption::LeftOutForBlame, is_blamed && has_timed_out)
    }

    /// `shrinks` has each rank's last attempt on the group of these `members`.
    fn check_majority(&self, members: &[usize], shrinks: &[(usize, &Shrink)]) -> Check {
        let sound = Vec::from_iter(shrinks.iter().filter(|(rank, _)| self.is_sound(*rank)));
        // Only the end of a rank that the others can hear of, and that has never voted, is sure to count.
        let is_gone = |&rank: &usize| {
            let mut own =
                self.faults.iter().filter(|(plan, _)| plan.rank == rank && plan.fault().is_some());
            let has_crashed =
                self.faults.len() == 1 && own.any(|(plan, _)| matches!(plan.cause, Cause::Crash));
            let history = &self.run.histories[rank];
            has_crashed || self.is_sound(rank) && history.shrinks.is_empty()
        };
        let alive = members.iter().filter(|rank| !is_gone(rank)).count();
        if 2 * sound.len() <= alive {
            return Ok(());
        }
        for (rank, shrink) in &sound {
            require(shrink.successor().is_some() || self.may_be_left_out(*rank), || {
                format!("rank {rank} could not go on")
            })?;
            let history = &self.run.histories[*rank];
            let is_last = history.shrinks.last().is_some_and(|last| std::ptr::eq(last, *shrink));
            let has_failed = history.entries.last().is_some_and(|entry| entry.error().is_some());
            require(!(is_last && has_failed && shrink.successor().is_some()), || {
                format!("every successor of rank {rank} failed")
            })?;
        }
        // A broken link costs one of its ends, and not both.
        if let [(plan, _)] = self.faults[..]
            && let ends = Vec::from_iter(
                shrinks.iter().filter(|it| [Some(plan.rank), plan.peer()].contains(&Some(it.0))),
            )
            && ends.len() == 2
        {
            let has_gone_on = ends.iter().any(|(_, shrink)| shrink.successor().is_some());
            let may_be_left_out = |it: &&(usize, _)| self.may_be_left_out(it.0);
            require(
                has_gone_on || self.has_several_faults() && ends.iter().any(may_be_left_out),
                || "both ends of a link were left out".to_owned(),
            )?;
        }
        Ok(())
    }
}

fn check_successor(successor: &Successor, before: &[usize], shrinks: &[(usize, &Shrink)]) -> Check {
    let Successor { members, last_common_call } = successor;
    for (rank, theirs) in shrinks.iter().filter_map(|(rank, it)| Some((rank, it.successor()?))) {
        require(theirs == successor && members.contains(rank), || {
            format!("rank {rank} went on with {theirs:?}, and another with {successor:?}")
        })?;
    }
    let calls = |member| Some(shrinks.iter().find(|(rank, _)| rank == member)?.1.calls);
    let calls: Option<Vec<_>> = members.iter().map(calls).collect();
    require(calls.is_some() && members.iter().all(|it| before.contains(it)), || {
        format!("{members:?} has a rank that took no part")
    })?;
    let least = calls.into_iter().flatten().min();
    require(*last_common_call == least, || {
        format!("the last common call is {least:?}, not {last_common_call:?}")
    })
}
