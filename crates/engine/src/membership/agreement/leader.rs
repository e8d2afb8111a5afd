//! A rank that leads: it collects the reports, and then runs ballots until one succeeds.

use std::collections::BTreeSet;
use std::time::Duration;

use super::roll::{Proposal, Roll};
use super::{Shortfall, Step, Wish};
use crate::control::{AgreementMessage as Message, Ballot, Role};

/// One ballot.
struct Round {
    ballot: Ballot,
    proposal: Proposal,
    /// The ballot whose successor has replaced the proposed one, since it may have been decided.
    adopted: Option<Ballot>,
    is_promised: bool,
    /// The voters that have yet to answer in this phase, and when the last one did.
    pending: BTreeSet<usize>,
    moved_at: Duration,
}

pub(super) struct Leader {
    grace: Duration,
    roll: Roll,
    round: Option<Round>,
    /// The latest ballot that has beaten one of this leader's, and when.
    beaten: Option<(Ballot, Duration)>,
    /// Set while it has no quorum, and nobody left to wait for.
    shortfall: Option<Shortfall>,
}

impl Leader {
    pub fn new(step: &mut Step, wish: &Wish) -> Self {
        (0..step.ranks).for_each(|rank| step.send(rank, Message::ReportRequest));
        let (grace, roll) = (wish.grace(), Roll::new(wish, step.now));
        Self { grace, roll, round: None, beaten: None, shortfall: None }
    }

    pub fn restart_clock(&mut self, now: Duration) {
        self.roll.restart_clock(now);
        self.round.iter_mut().for_each(|round| round.moved_at = now);
    }

    pub fn role(&self) -> Role {
        if self.shortfall.is_some() { Role::Stuck } else { Role::Leading }
    }

    pub fn shortfall(&self) -> Option<Shortfall> {
        self.shortfall
    }

    pub fn handle(&mut self, from: usize, answer: Message, now: Duration) {
        match (answer, &mut self.round) {
            (Message::Report(report), round) => {
                // A voter that has given up would not join the successor.
                round.take_if(|it| {
                    report.is_none() && !it.is_promised && it.pending.contains(&from)
                });
                self.roll.note(from, report, now);
            }
            (Message::Promise { ballot, accepted }, Some(round))
                if ballot == round.ballot && !round.is_promised =>
            {
                round.pending.remove(&from);
                round.moved_at = now;
                if let Some((earlier, successor)) = accepted.filter(|it| Some(it.0) > round.adopted)
                {
                    (round.adopted, round.proposal.successor) = (Some(earlier), successor);
                }
            }
            (Message::Accepted(ballot), Some(round))
                if ballot == round.ballot && round.is_promised =>
            {
                round.pending.remove(&from);
                round.moved_at = now;
            }
            (Message::Refusal(later), Some(round)) if later > round.ballot => {
                (self.round, self.beaten) = (None, Some((later, now)));
            }
            _ => {}
        }
    }

    /// Does what is due. It gives up at `deadline` if it has no quorum, or returns the next deadline.
    pub fn advance(&mut self, step: &mut Step, deadline: Duration) -> Result<Shortfall, Duration> {
        self.advance_round(step).map_or(Ok(()), Err)?;
        // The winner should be done by then. If it is not, the losers come back one by one.
        let pause = (self.grace / 8).mul_f64(1.0 + step.rank as f64 / step.ranks as f64);
        let (beaten_by, beaten_at) = self.beaten.unzip();
        let back_at = beaten_at.map(|time| time + pause).filter(|&time| time > step.now);
        self.shortfall = None;
        back_at.or_else(|| self.roll.awaits_until(step)).map_or(Ok(()), Err)?;
        match self.roll.propose(step) {
            Ok(proposal) => {
                let round =
                    step.promised.max(beaten_by.unwrap_or_default()).round.saturating_add(1);
                self.prepare(step, Ballot { round, leader: step.rank as u32 }, proposal);
                Err(step.now + self.grace)
            }
            Err(shortfall) => {
                self.shortfall = Some(shortfall);
                let soonest = self.roll.grace_ends();
                let give_up = if shortfall.can_grow { deadline.max(soonest) } else { soonest };
                if step.now < give_up { Err(give_up) } else { Ok(shortfall) }
            }
        }
    }

    fn prepare(&mut self, step: &mut Step, ballot: Ballot, proposal: Proposal) {
        for &voter in &proposal.voters {
            step.send(voter, Message::Prepare { ballot, absent: proposal.absent.clone() });
        }
        let (pending, moved_at) = (proposal.voters.clone(), step.now);
        self.round =
            Some(Round { ballot, proposal, adopted: None, is_promised: false, pending, moved_at });
    }

    /// Returns the next deadline, unless there is no ballot, or it has failed.
    fn advance_round(&mut self, step: &mut Step) -> Option<Duration> {
        let round = self.round.as_mut()?;
        let Round { ballot, proposal: Proposal { voters, successor, .. }, pending, .. } = round;
        match pending.first() {
            None if round.is_promised => {
                voters.iter().for_each(|&it| step.send(it, Message::Decision(successor.clone())));
            }
            None => {
                voters
                    .iter()
                    .for_each(|&it| step.send(it, Message::Accept(*ballot, successor.clone())));
                (*pending, round.is_promised) = (voters.clone(), true);
            }
            Some(&voter) if !step.can_reach(voter) => self.round = None,
            Some(_) if step.now >= round.moved_at + self.grace => {
                for &voter in &*pending {
                    self.roll.forget(voter);
                    step.send(voter, Message::ReportRequest);
                }
                self.round = None;
            }
            Some(_) => {}
        }
        self.round.as_ref().map(|round| round.moved_at + self.grace)
    }
}
