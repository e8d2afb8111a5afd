//! How the survivors of a failed group agree on its one successor. Nothing here sends or waits.
//!
//! It is Paxos (Lamport, "Paxos Made Simple", 2001), with quorums that change as ranks end. Any rank
//! that is in `shrink` may lead. It collects a report from each rank, and those that take part
//! become its *voters*. They must be a *quorum*: more than half of the ranks that none of them knows
//! to be gone, or half with the lowest of them. The tie-break is from Jajodia and Mutchler, "Dynamic
//! Voting Algorithms for Maintaining the Consistency of a Replicated Database" (1990). Every voter
//! must then promise, and accept.
//!
//! Paxos needs any two quorums to share a rank. Discounting the gone could break that: a quorum
//! decides, some of it dies, and the ranks that it left out become a majority of the rest. So before
//! it promises, a voter *shuns* every other rank that may be alive, and those never count it as
//! gone. Of two sets of voters that share no rank, each therefore counts all of the other as alive,
//! and only one can be a quorum. No part of this depends on a timeout.
//!
//! This file is a voter. `attempt.rs` is one call of `shrink`, with its `wish`, and decides whether
//! to lead. `leader.rs` runs the ballots, and `roll.rs` chooses their voters and what they propose.

mod attempt;
mod leader;
mod roll;
#[cfg(test)]
mod tests;
mod wish;

use std::collections::BTreeSet;
use std::time::Duration;

use self::attempt::Attempt;
pub(crate) use self::roll::Shortfall;
pub(crate) use self::wish::Wish;
use crate::control::{AgreementMessage as Message, Ballot, Report, Role, Successor};

/// What this rank's links say of another.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Presence {
    Unknown,
    /// Its link has ended, but it may be alive.
    OutOfReach,
    /// It has ended or closed the group.
    Gone,
}

pub(crate) trait Links {
    /// If nothing is known, this makes sure to hear when that changes.
    fn presence(&mut self, rank: usize) -> Presence;
    /// The ranks whose links have ended.
    fn lost(&self) -> Vec<usize>;
}

/// What the engine must do, in this order.
#[derive(Debug, PartialEq)]
pub(crate) enum Output {
    Send(usize, Message),
    Shun(usize),
}

/// How an attempt has ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Outcome {
    /// This rank is in the [`Agreement::successor`].
    Member,
    LeftOut,
    /// Another attempt may succeed. Only a leader knows how many took part.
    NoQuorum(Option<Shortfall>),
}

/// What each step of an attempt reads and writes.
struct Step<'a> {
    rank: usize,
    ranks: usize,
    now: Duration,
    /// The latest ballot that this rank has promised.
    promised: Ballot,
    links: &'a mut dyn Links,
    shunned_by: &'a BTreeSet<usize>,
    outputs: &'a mut Vec<Output>,
}

impl Step<'_> {
    fn presence(&mut self, rank: usize) -> Presence {
        match (rank != self.rank).then(|| self.links.presence(rank)) {
            Some(Presence::Gone) if self.shunned_by.contains(&rank) => Presence::OutOfReach,
            presence => presence.unwrap_or(Presence::Unknown),
        }
    }

    fn can_reach(&mut self, rank: usize) -> bool {
        self.presence(rank) == Presence::Unknown
    }

    fn send(&mut self, rank: usize, message: Message) {
        self.outputs.push(Output::Send(rank, message));
    }
}

/// One rank's part, from the first message about the group until that is closed.
#[derive(Default)]
pub(crate) struct Agreement {
    rank: usize,
    ranks: usize,
    promised: Ballot,
    accepted: Option<(Ballot, Successor)>,
    decided: Option<Successor>,
    is_left_out: bool,
    shuns: BTreeSet<usize>,
    shunned_by: BTreeSet<usize>,
    /// The ranks that have asked for this one's role, and the role that they were told.
    followers: BTreeSet<usize>,
    role: Role,
    /// The same for its report.
    leaders: BTreeSet<usize>,
    report: Option<Report>,
    attempt: Option<Attempt>,
    outputs: Vec<Output>,
}

impl Agreement {
    pub fn new(rank: usize, ranks: usize) -> Self {
        Self { rank, ranks, ..Self::default() }
    }

    pub fn successor(&self) -> Option<&Successor> {
        self.decided.as_ref()
    }

    /// Starts an attempt, in place of any that is running.
    pub fn begin(&mut self, wish: Wish, now: Duration) {
        self.attempt = Some(Attempt::new(self.rank, wish, &self.leaders, now));
    }

    /// This rank has been stopped, so nobody's silence has been measured.
    pub fn restart_clock(&mut self, now: Duration) {
        self.attempt.iter_mut().for_each(|attempt| attempt.restart_clock(now));
    }

    pub fn take_outputs(&mut self) -> Vec<Output> {
        std::mem::take(&mut self.outputs)
    }

    pub fn handle(&mut self, from: usize, message: Message, now: Duration) {
        use Message::*;
        let answer = match (message, &self.decided) {
            (Ping | ReportRequest | Prepare { .. } | Accept(..), Some(successor)) => {
                Decision(successor.clone())
            }
            (_, Some(_)) => return,
            (Ping, _) => {
                self.followers.insert(from);
                Pong(self.role)
            }
            (ReportRequest, _) => {
                self.leaders.insert(from);
                self.attempt.iter_mut().for_each(|attempt| attempt.note_leader(from, now));
                self.report_at(now)
            }
            (Prepare { ballot, .. } | Accept(ballot, _), _) if ballot < self.promised => {
                Refusal(self.promised)
            }
            (Prepare { ballot, absent }, _) => {
                self.promised = ballot;
                absent.into_iter().for_each(|rank| self.shun(rank as usize));
                Promise { ballot, accepted: self.accepted.clone() }
            }
            (Accept(ballot, successor), _) => {
                (self.promised, self.accepted) = (ballot, Some((ballot, successor)));
                Accepted(ballot)
            }
            (Shunned, _) => return self.shunned_by.extend([from]),
            (LeftOut, _) => return self.is_left_out = true,
            (Decision(successor), _) => return self.decide(successor),
            (answer, _) => {
                return self.attempt.as_mut().map_or((), |it| it.handle(from, answer, now));
            }
        };
        self.outputs.push(Output::Send(from, answer));
    }

    /// Does what is due. Returns how the attempt has ended, or else its next deadline.
    pub fn advance(
        &mut self,
        links: &mut dyn Links,
        now: Duration,
    ) -> Option<Result<Outcome, Duration>> {
        loop {
            let attempt = self.attempt.as_mut()?;
            let Self { rank, ranks, promised, .. } = *self;
            let (shunned_by, outputs) = (&self.shunned_by, &mut self.outputs);
            let step = &mut Step { rank, ranks, now, promised, links, shunned_by, outputs };
            let state = match self.is_left_out {
                true => Ok(Outcome::LeftOut),
                false if self.decided.is_some() => Ok(Outcome::Member),
                false => attempt.advance(step).map(Outcome::NoQuorum),
            };
            let shown = state.is_err().then(|| (attempt.role(), attempt.report(step)));
            self.attempt.take_if(|_| state.is_ok());
            self.publish(shown.unwrap_or_default(), now);
            if !self.handle_own_messages(now) || state.is_ok() {
                return Some(state);
            }
        }
    }

    /// Returns whether there were any.
    fn handle_own_messages(&mut self, now: Duration) -> bool {
        let rank = self.rank;
        let is_own = |output: &mut Output| matches!(*output, Output::Send(to, _) if to == rank);
        let own = Vec::from_iter(self.outputs.extract_if(.., is_own));
        let has_any = !own.is_empty();
        for output in own {
            if let Output::Send(_, message) = output {
                self.handle(rank, message, now);
            }
        }
        has_any
    }

    /// Tells those who have asked of what has changed.
    fn publish(&mut self, (role, report): (Role, Option<Report>), now: Duration) {
        if self.decided.is_some() {
            return;
        }
        if std::mem::replace(&mut self.role, role) != role {
            let pong = |&rank| Output::Send(rank, Message::Pong(role));
            self.outputs.extend(self.followers.iter().map(pong));
        }
        if self.report != report {
            self.report = report;
            let message = self.report_at(now);
            self.outputs.extend(self.leaders.iter().map(|&it| Output::Send(it, message.clone())));
        }
    }

    fn report_at(&self, now: Duration) -> Message {
        let time_left = self.attempt.as_ref().map(|it| it.time_left(now));
        Message::Report(self.report.clone().zip(time_left))
    }

    fn shun(&mut self, rank: usize) {
        if rank < self.ranks && rank != self.rank && self.shuns.insert(rank) {
            self.outputs.extend([Output::Shun(rank), Output::Send(rank, Message::Shunned)]);
        }
    }

    /// The leader may not reach all who wait, so each rank passes the news on.
    fn decide(&mut self, mut successor: Successor) {
        successor.left_out.sort_unstable();
        let is_left_out = |rank: usize| successor.left_out.binary_search(&(rank as u32)).is_ok();
        for &rank in &(&(&self.followers | &self.leaders) | &self.shuns) {
            let message = match is_left_out(rank) {
                true => Message::LeftOut,
                false => Message::Decision(successor.clone()),
            };
            self.outputs.extend((rank != self.rank).then_some(Output::Send(rank, message)));
        }
        self.is_left_out |= is_left_out(self.rank);
        self.decided = Some(successor);
    }
}
