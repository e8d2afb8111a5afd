//! An error must have the kind of a fault that has begun, and name that fault's ranks.

use std::time::Duration;

use allfold::{Error, ErrorKind, Reason};

use super::{Check, Exemption, Judge, require};
use crate::history::Entry;
use crate::scenario::{Action, Cause, FaultPlan, MessageSpec, Reaction};

impl FaultPlan {
    /// The far end, if it is the fault of one link.
    pub(super) fn peer(&self) -> Option<usize> {
        match self.cause {
            Cause::CutLink(peer) | Cause::BreakLink(peer) | Cause::RefuseConnection(peer) => {
                Some(peer)
            }
            _ => None,
        }
    }

    fn is_of_kind(&self, kind: ErrorKind) -> bool {
        match self.cause {
            Cause::Crash => kind == ErrorKind::PeerLost,
            // While a link is down, the ranks that wait behind its ends may time out first.
            Cause::BreakLink(_) | Cause::RefuseConnection(_) => {
                kind == ErrorKind::PeerLost
                    || kind == ErrorKind::Deadline && self.duration.is_some()
            }
            Cause::Disagreement(_) => kind == ErrorKind::Mismatch,
            Cause::Abort => kind == ErrorKind::Aborted,
            _ => kind == ErrorKind::Deadline,
        }
    }
}

impl Judge<'_> {
    pub(super) fn check_error(
        &self,
        rank: usize,
        entry: &Entry,
        (time, error): (Duration, &Error),
    ) -> Check {
        let faults = self.faults.iter().filter(|(_, began)| *began <= time).map(|fault| fault.0);
        let (kind, culprits) = (error.kind(), error.culprits());
        require(faults.clone().next().is_some(), || format!("{kind:?} without a lasting fault"))?;
        let hides_a_mismatch = kind == ErrorKind::Deadline
            && self.has_several_faults()
            && self.disagreement().is_some();
        let is_right_kind = faults.clone().any(|plan| self.is_right_kind(plan, entry, kind))
            || self.exempt(Exemption::HiddenMismatch, hides_a_mismatch);
        require(is_right_kind, || format!("{kind:?} is the wrong kind"))?;
        let are_right = faults.clone().any(|plan| self.are_right_culprits(plan, rank, culprits))
            || faults.clone().any(|plan| self.are_exempt_culprits(plan, (rank, entry), culprits))
            || self.exempt(Exemption::FromAny, self.is_from_any(entry, culprits))
            || self.exempt(Exemption::WentOn, matches!(culprits, &[it] if self.has_gone_on(it)))
            || self.exempt(
                Exemption::Unheard,
                matches!(culprits, &[it] if self.has_left_unheard(it, time)),
            )
            || self.exempt(Exemption::SpreadLate, self.were_right_elsewhere(entry, time, culprits))
            || self.exempt(Exemption::Passing, self.are_passing_culprits(rank, time, culprits))
            || self
                .exempt(Exemption::HeldUp, matches!(culprits, &[it] if self.was_held_up(it, time)));
        require(are_right, || format!("wrong culprits: {culprits:?}"))?;
        check_blamed(&entry.members, error)
    }

    fn is_right_kind(&self, plan: &FaultPlan, entry: &Entry, kind: ErrorKind) -> bool {
        let group = self.group(entry);
        // A fault in the use of one group must reach all of that group as what it is, unless a
        // member that has not heard of it leaves first, over an error in another group.
        let has_left_unaware = |&member: &usize| {
            let errors = Vec::from_iter(self.run.histories[member].errors());
            let is_elsewhere = |it: &Entry| self.group(it) != group || self.is_in_own_group(it);
            !errors.is_empty() && errors.iter().all(|(entry, _)| is_elsewhere(entry))
        };
        let is_direct = plan.fault().is_none()
            && !self.has_several_faults()
            && group == self.scenario.group_of(plan)
            && !self.is_in_own_group(entry)
            && !(kind == ErrorKind::PeerLost && entry.members.iter().any(has_left_unaware));
        // Elsewhere a call may fail because of what a rank did after an error of its own.
        let follows_reaction = match (self.scenario.reaction, kind) {
            (_, ErrorKind::PeerLost) => true,
            (Reaction::Stay, ErrorKind::Deadline) => true,
            // A member may never hear that it was counted in, across a link that is lost.
            // Nor does a member that shrinks ever make a group that the others wait in.
            (Reaction::Shrink, ErrorKind::Deadline) => {
                group.is_none()
                    || self
                        .errors()
                        .any(|(_, it, _, error)| self.is_in_own_group(it) && error.kind() == kind)
            }
            (Reaction::Shrink, ErrorKind::Aborted) => group == Some(0),
            _ => false,
        };
        let has_precedent = || self.errors().any(|(.., error)| plan.is_of_kind(error.kind()));
        plan.is_of_kind(kind) || !is_direct && follows_reaction && has_precedent()
    }

    /// Whether the step makes a group of its own, which fails by itself.
    pub(super) fn is_in_own_group(&self, entry: &Entry) -> bool {
        matches!(self.action(entry), Some(Action::Heap { .. } | Action::Split))
    }

    fn are_right_culprits(&self, plan: &FaultPlan, rank: usize, culprits: &[usize]) -> bool {
        let are_pair = |peer: usize| culprits == [plan.rank.min(peer), plan.rank.max(peer)];
        let members = self.scenario.group_of(plan).map(|it| &self.scenario.groups[it].members[..]);
        match (&plan.cause, members) {
            // Two ranks have no majority.
            (Cause::Disagreement(_), Some(&[one, other])) => are_pair(one) || are_pair(other),
            (Cause::Partition(side), _) => {
                let is_beyond = |culprit| side.contains(culprit) != side.contains(&rank);
                !culprits.is_empty() && culprits.iter().all(is_beyond)
            }
            // To a rank that cannot send, all others are silent.
            (Cause::RefuseSends, _) if rank == plan.rank => !culprits.is_empty(),
            _ => plan.peer().map_or(culprits == [plan.rank], are_pair),
        }
    }

    fn are_exempt_culprits(
        &self,
        plan: &FaultPlan,
        (rank, entry): (usize, &Entry),
        culprits: &[usize],
    ) -> bool {
        let is_switch_blamed =
            || self.errors().any(|(.., it)| it.reason() == Some(Reason::Aggregator));
        match (&plan.cause, plan.peer(), culprits) {
            (_, Some(peer), &[end]) if end == plan.rank || end == peer => {
                self.exempt(Exemption::OneEnd, !self.can_prove_cut([plan.rank, peer], entry))
            }
            (Cause::Partition(side), ..) if side.contains(&rank) => {
                self.exempt(Exemption::Switch, is_switch_blamed())
            }
            (Cause::RefuseSends, ..) if rank == plan.rank => {
                self.exempt(Exemption::Switch, is_switch_blamed())
            }
            (Cause::Freeze | Cause::Straggler, _, &[culprit]) if rank == plan.rank => self
                .exempt(Exemption::WokeLate, self.run.histories[culprit].errors().next().is_some()),
            (Cause::Straggler, _, &[culprit]) => {
                self.exempt(Exemption::AsyncMessage, self.awaits_a_message(culprit))
            }
            (Cause::Disagreement(_), ..) => self.exempt(
                Exemption::HiddenMismatch,
                self.has_several_faults() && culprits.contains(&plan.rank),
            ),
            _ => false,
        }
    }

    /// Whether they are the ranks of a fault that is harmless by itself, and had begun by `time`.
    fn are_passing_culprits(&self, rank: usize, time: Duration, culprits: &[usize]) -> bool {
        self.scenario.faults.iter().zip(&self.run.fault_times).any(|(plan, began)| {
            let is_named =
                [Some(plan.rank), plan.peer()].iter().flatten().any(|it| culprits.contains(it));
            plan.duration.is_some()
                && self.scenario.is_harmless(plan)
                && began.is_some_and(|began| began <= time)
                && (self.are_right_culprits(plan, rank, culprits) || is_named)
        })
    }

    /// Whether one of several faults has kept `rank` in a call for much of a timeout, and had passed
    /// by `time`.
    fn was_held_up(&self, rank: usize, time: Duration) -> bool {
        let (timeout, entries) = (self.scenario.timeout, &self.run.histories[rank].entries);
        let faults = self.scenario.faults.iter().zip(&self.run.fault_times);
        let mut ends = faults.filter_map(|(plan, &began)| Some(began? + plan.duration?));
        self.has_several_faults()
            && ends.any(|healed| {
                let waited_it_out = |it: &Entry| {
                    it.began + timeout / 4 < healed
                        && it.ended.as_ref().is_some_and(|end| healed <= end.0)
                };
                healed <= time && entries.iter().any(waited_it_out)
            })
    }

    /// Whether `rank` has left after an error, when a link or a rank may have taken no more frames.
    fn has_left_unheard(&self, rank: usize, time: Duration) -> bool {
        let history = &self.run.histories[rank];
        let mut begun =
            self.scenario.faults.iter().zip(&self.run.fault_times).filter(|it| it.1.is_some());
        self.has_several_faults()
            && history.errors().next().is_some()
            && history.finished_at.is_some_and(|finished| finished <= time)
            && begun.any(|(plan, _)| {
                plan.peer().is_some()
                    || matches!(
                        plan.cause,
                        Cause::Freeze | Cause::RefuseSends | Cause::Partition(_)
                    )
            })
    }

    /// Whether some rank could rightly blame them while a fault cut it off, which has healed.
    fn were_right_elsewhere(&self, entry: &Entry, time: Duration, culprits: &[usize]) -> bool {
        let has_healed = |(plan, began): &&(&FaultPlan, Duration)| {
            matches!(plan.cause, Cause::Partition(_) | Cause::RefuseSends)
                && plan.duration.is_some_and(|it| *began + it <= time)
        };
        self.faults.iter().filter(has_healed).any(|(plan, _)| {
            (0..self.scenario.ranks).any(|rank| {
                self.are_right_culprits(plan, rank, culprits)
                    || self.are_exempt_culprits(plan, (rank, entry), culprits)
            })
        })
    }

    pub(super) fn has_gone_on(&self, rank: usize) -> bool {
        let entries = self.run.histories[rank].entries.iter();
        let mut later = entries.skip_while(|it| it.error().is_none()).skip(1);
        (self.scenario.gpus.is_some() || self.scenario.has_threads)
            && later.any(|it| !matches!(self.action(it), Some(Action::Messages(_))))
    }

    fn is_from_any(&self, entry: &Entry, culprits: &[usize]) -> bool {
        let is_from_any = |it: &Entry| {
            matches!(self.action(it), Some(Action::Messages(MessageSpec { is_from_any: true, .. })))
        };
        let has_waited =
            |&rank: &usize| self.run.histories[rank].errors().any(|(it, _)| is_from_any(it));
        // To a trace that rank is a straggler, and so is one whose async message waits behind it.
        let is_behind_one = |&rank: &usize| {
            self.awaits_a_message(rank) && (0..self.scenario.ranks).any(|it| has_waited(&it))
        };
        is_from_any(entry)
            || !culprits.is_empty() && culprits.iter().all(|it| has_waited(it) || is_behind_one(it))
    }

    /// A rank has stayed if it was still there to fail, in the same stage as `entry`.
    fn can_prove_cut(&self, ends: [usize; 2], entry: &Entry) -> bool {
        let has_stayed = |rank: usize| {
            self.run.histories[rank]
                .errors()
                .any(|(it, _)| it.step.is_none() == entry.step.is_none())
        };
        let mut thirds = (0..self.scenario.ranks).filter(|rank| !ends.contains(rank));
        !self.has_several_faults() && ends.into_iter().all(has_stayed) && thirds.any(has_stayed)
    }

    fn awaits_a_message(&self, rank: usize) -> bool {
        self.run.histories[rank].entries.iter().any(|entry| {
            let waited =
                entry.ended.as_ref().map_or(Duration::ZERO, |(time, _)| *time - entry.began);
            matches!(self.action(entry), Some(Action::Messages(_)))
                && waited > self.scenario.timeout / 2
        })
    }
}

/// The culprits that are `members` are blamed. If none is, one member answers for them.
fn check_blamed(members: &[usize], error: &Error) -> Check {
    let (blamed, culprits) = (error.blamed(), error.culprits());
    let expected = Vec::from_iter((0..members.len()).filter(|&it| culprits.contains(&members[it])));
    let is_right = match blamed {
        &[one] if expected.is_empty() => one < members.len() && !culprits.is_empty(),
        _ => blamed == expected && blamed.is_empty() == culprits.is_empty(),
    };
    require(is_right, || format!("the culprits {culprits:?} do not fit the blamed {blamed:?}"))
}
