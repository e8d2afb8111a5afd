//! One call of `shrink`: whom this rank follows, when it leads, and what it reports.
//!
//! Several leaders do no harm, but each talks to all ranks. So a rank leads only if none of its
//! *contacts* gives it hope. Those are a few lower ranks, and any leader that has spoken to it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use allfold_collectives::doublings;

use super::leader::Leader;
use super::{Presence, Shortfall, Step, Wish};
use crate::control::{AgreementMessage as Message, Report, Role};

/// After its timeout an attempt goes on for this many graces, so that leaders can take over.
const LAST_GRACES: u32 = 8;
/// Every rank tries its links to the suspects, so only a few can be.
const MOST_SUSPECTS: usize = 4;

#[derive(Default)]
struct Contact {
    /// It may be followed. Otherwise it is only a suspect, whose link is being tried.
    is_candidate: bool,
    /// Its last answer, and when that came.
    heard: Option<(Role, Duration)>,
    /// Only one ping is out at a time, so that none pile up behind a frozen rank.
    pinged_at: Option<Duration>,
}

pub(super) struct Attempt {
    rank: usize,
    wish: Wish,
    since: Duration,
    contacts: BTreeMap<usize, Contact>,
    leader: Option<Leader>,
}

impl Attempt {
    pub fn new(rank: usize, mut wish: Wish, leaders: &BTreeSet<usize>, now: Duration) -> Self {
        wish.suspects.truncate(MOST_SUSPECTS);
        let mut contacts =
            BTreeMap::from_iter(wish.suspects.iter().map(|&it| (it, Contact::default())));
        let lower = doublings(rank + 1).map(|distance| rank - distance);
        for candidate in lower.chain(leaders.iter().copied()) {
            contacts.entry(candidate).or_default().is_candidate = true;
        }
        contacts.remove(&rank);
        Self { rank, wish, since: now, contacts, leader: None }
    }

    pub fn restart_clock(&mut self, now: Duration) {
        self.since = now;
        for contact in self.contacts.values_mut() {
            contact.pinged_at = contact.pinged_at.map(|_| now);
        }
        self.leader.iter_mut().for_each(|leader| leader.restart_clock(now));
    }

    pub fn time_left(&self, now: Duration) -> Duration {
        (self.since + self.wish.timeout).saturating_sub(now)
    }

    pub fn role(&self) -> Role {
        self.leader.as_ref().map_or(Role::Following, Leader::role)
    }

    pub fn note_leader(&mut self, rank: usize, now: Duration) {
        if rank != self.rank {
            let contact = self.contacts.entry(rank).or_default();
            (contact.is_candidate, contact.heard) = (true, Some((Role::Leading, now)));
        }
    }

    pub fn handle(&mut self, from: usize, answer: Message, now: Duration) {
        match (answer, self.contacts.get_mut(&from), &mut self.leader) {
            (Message::Pong(role), Some(contact), _) => {
                (contact.heard, contact.pinged_at) = (Some((role, now)), None)
            }
            (answer, _, Some(leader)) => leader.handle(from, answer, now),
            _ => {}
        }
    }

    /// When a suspect's silence is reported. That is well before a leader stops waiting for it.
    fn report_due(&self) -> Duration {
        self.since + self.wish.grace() / 2
    }

    /// `None` until the links to the suspects have been tried.
    pub fn report(&self, step: &mut Step) -> Option<Report> {
        let mut report = self.wish.report.clone();
        for &rank in &self.wish.suspects {
            if self.contacts.get(&rank).is_some_and(|it| it.heard.is_none()) && step.can_reach(rank)
            {
                report.silent.push(rank as u32);
            }
        }
        if !report.silent.is_empty() && step.now < self.report_due() {
            return None;
        }
        for rank in step.links.lost() {
            match step.presence(rank) {
                Presence::Gone => report.gone.push(rank as u32),
                _ => report.lost.push(rank as u32),
            }
        }
        Some(report)
    }

    /// Does what is due. It gives up with what it knows of the votes, or returns the next deadline.
    pub fn advance(&mut self, step: &mut Step) -> Result<Option<Shortfall>, Duration> {
        let deadline = self.since + self.wish.timeout;
        let give_up = deadline + LAST_GRACES * self.wish.grace();
        if step.now >= give_up {
            return Ok(self.leader.as_ref().and_then(Leader::shortfall));
        }
        let following = if self.leader.is_none() { self.follow(step) } else { None };
        let wake_at = match following {
            Some(wake_at) => wake_at,
            None => {
                let leader = self.leader.get_or_insert_with(|| Leader::new(step, &self.wish));
                match leader.advance(step, deadline) {
                    Ok(shortfall) => return Ok(Some(shortfall)),
                    Err(wake_at) => wake_at,
                }
            }
        };
        let report_due = Some(self.report_due()).filter(|&due| due > step.now);
        Err(wake_at.min(report_due.unwrap_or(give_up)))
    }

    /// Pings the contacts. Returns when to look again, unless this rank should lead.
    fn follow(&mut self, step: &mut Step) -> Option<Duration> {
        let grace = self.wish.grace();
        // Ranks begin at different times. Those that wait for a lower one take over one by one.
        let head_start =
            self.since + grace / 2 + (grace / 2).mul_f64(self.rank as f64 / step.ranks as f64);
        let mut wake_at = None;
        for (&rank, contact) in &mut self.contacts {
            if !step.can_reach(rank) {
                continue;
            }
            let (role, heard_at) = contact.heard.unzip();
            let gives_hope = contact.is_candidate
                && (role == Some(Role::Leading)
                    || role == Some(Role::Following) && rank < self.rank);
            let next_ping = heard_at.map_or(step.now, |time| time + grace / 2);
            if contact.pinged_at.is_none()
                && step.now >= next_ping
                && (gives_hope || role.is_none())
            {
                contact.pinged_at = Some(step.now);
                step.send(rank, Message::Ping);
            }
            let is_expected = contact.is_candidate
                && matches!(role, None | Some(Role::Idle))
                && !self.wish.suspects.contains(&rank)
                && !self.wish.report.unwanted.contains(&(rank as u32));
            let until = match gives_hope {
                true => Some(contact.pinged_at.map_or(next_ping, |time| time + grace)),
                false => is_expected.then_some(head_start),
            };
            wake_at = wake_at.into_iter().chain(until.filter(|&until| until > step.now)).min();
        }
        wake_at
    }
}
