//! The server's decisions: who is admitted, when an all-gather ends, and who is blamed.
//!
//! It has no sockets and no clock. Times count from the server's start.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use allfold_transport_core::{Error, Result, wording};

use super::message::{Registration, SAME_TOKEN};
use crate::launcher::identity::is_one_job;
use crate::support::error::failure;

/// How long a job that cannot start waits for its other ranks, so that they too learn why.
pub(super) const GRACE: Duration = Duration::from_secs(5);
pub(super) const MAX_NOTES: usize = 4;
const SAME_JOB: &str = "all ranks of a job need the same name, and the same ALLFOLD_JOB_ID if their \
                        schedulers' ids differ";

/// The answer to a process that registers.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Admission {
    Admitted,
    /// It belongs to the next start-up, and should try again.
    TryAgain,
    /// It belongs to another job, or to an earlier attempt.
    Refused(Error),
}

#[derive(Default)]
pub(super) struct MembershipTable {
    size: u32,
    attempt: u32,
    job: String,
    /// Why this start-up must make room for a newer one.
    superseded: Option<Error>,
    /// Who has claimed each rank.
    registrations: BTreeMap<u32, Vec<Registration>>,
    /// Whether a wrong proof is likelier to come from a host with another home than from a stranger.
    has_default_token: bool,
    /// Missing ranks whose claims have failed their proof, and when they first did.
    unproven: BTreeMap<u32, Duration>,
    arrivals: u32,
    largest_size: u32,
    left: BTreeSet<u32>,
    /// The entries of the exchange under way, each with the time at which its rank gives up.
    entries: BTreeMap<u32, (Vec<u8>, Duration)>,
    /// When the first rank gives up on that exchange.
    deadline: Option<Duration>,
    /// When it became certain that no more exchanges can finish.
    failed_at: Option<Duration>,
    /// Set by the first outcome. Whoever comes later belongs to the next start-up.
    closed: bool,
    /// Oldest first.
    pub(super) notes: Vec<String>,
}

impl MembershipTable {
    /// The table of rank 0's job. Its token may be the default one, from its user's file.
    pub(super) fn new(rank_0: &Registration, has_default_token: bool) -> Self {
        let Registration { size, attempt, job, .. } = rank_0.clone();
        Self { size, attempt, job, has_default_token, largest_size: size, ..Self::default() }
    }

    /// Takes note of a claim whose proof has failed.
    pub(super) fn refuse(&mut self, now: Duration, registration: &Registration) {
        let is_ours = is_one_job(&registration.job, &self.job)
            && (registration.size, registration.attempt) == (self.size, self.attempt);
        if self.has_default_token && is_ours && !self.registrations.contains_key(&registration.rank)
        {
            self.unproven.entry(registration.rank).or_insert(now);
        }
    }

    /// When to stop waiting, if every missing rank has come with another token.
    fn all_unproven_at(&self) -> Option<Duration> {
        let have_all_come = self.registrations.len() + self.unproven.len() == self.size as usize;
        Some(*have_all_come.then(|| self.unproven.values().max())?? + GRACE)
    }

    /// Answers a process that has proved the token.
    pub(super) fn admit(&mut self, now: Duration, registration: Registration) -> Admission {
        if !is_one_job(&registration.job, &self.job) {
            return Admission::Refused(self.refuse_other_job(&registration));
        }
        let (ours, theirs) = (self.attempt, registration.attempt);
        if theirs < ours {
            let rank = registration.rank as usize;
            return Admission::Refused(outdated(theirs, ours).blaming([rank]));
        }
        if theirs > ours {
            self.supersede(outdated(ours, theirs));
        }
        let is_servers_own = registration.rank == 0 && theirs == ours && !self.has_rank_0();
        if self.closed || (self.must_make_room() && !is_servers_own) {
            return Admission::TryAgain;
        }
        if registration.size != self.size || self.registrations.contains_key(&registration.rank) {
            self.failed_at.get_or_insert(now);
        }
        // Later ranks must also agree with what only this one knows.
        if registration.job.len() > self.job.len() {
            self.job.clone_from(&registration.job);
        }
        self.unproven.remove(&registration.rank);
        self.arrivals += 1;
        self.largest_size = self.largest_size.max(registration.size);
        self.registrations.entry(registration.rank).or_default().push(registration);
        Admission::Admitted
    }

    fn refuse_other_job(&mut self, registration: &Registration) -> Error {
        let (Registration { rank, process, job: theirs, .. }, ours) =
            (registration, self.job.clone());
        self.note(format!(
            "rank 0 of {ours} refused rank {rank} ({process}) of {theirs} ({SAME_JOB})"
        ));
        other_job(theirs, &ours)
    }

    /// Ends a start-up that still waits for ranks, because they now look for another rank 0.
    pub(super) fn supersede_in_store(&mut self) {
        let why = "several processes claim rank 0, and a later one has taken over the store. \
                   Give each job a store of its own, and each restart a higher ALLFOLD_ATTEMPT.";
        self.supersede(failure(why).blaming([0]));
    }

    fn supersede(&mut self, why: Error) {
        if !self.closed {
            self.superseded.get_or_insert(why);
        }
    }

    /// Others may register before the server's own rank does. It too must learn why they failed.
    fn has_rank_0(&self) -> bool {
        self.registrations.contains_key(&0)
    }

    /// After a rank has left, whoever comes may be its replacement, and must not share this fate.
    fn must_make_room(&self) -> bool {
        self.superseded.is_some() || !self.left.is_empty()
    }

    pub(super) fn submit(&mut self, now: Duration, rank: u32, entry: Vec<u8>, timeout: Duration) {
        let deadline = now.saturating_add(timeout);
        self.deadline = Some(self.deadline.map_or(deadline, |earlier| earlier.min(deadline)));
        self.entries.insert(rank, (entry, deadline));
    }

    pub(super) fn leave(&mut self, now: Duration, rank: u32) {
        self.left.insert(rank);
        self.failed_at.get_or_insert(now);
    }

    /// Forgets a rank that was cancelled, so that it may come again. Once all have met, it has left.
    pub(super) fn withdraw(&mut self, now: Duration, rank: u32) {
        if self.closed || self.failed_at.is_some() {
            return self.leave(now, rank);
        }
        self.arrivals -= u32::from(self.registrations.remove(&rank).is_some());
        self.entries.remove(&rank);
        self.deadline = self.entries.values().map(|&(_, deadline)| deadline).min();
    }

    /// Keeps something that may explain a missing rank. Strangers cause these, so none is fatal.
    pub(super) fn note(&mut self, note: String) {
        if self.notes.len() < MAX_NOTES && !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }

    /// When [`outcome`](Self::outcome) will have an answer even if nothing more happens.
    pub(super) fn next_deadline(&self) -> Option<Duration> {
        // Leaving between exchanges is how a start-up ends, so no wait means no failure.
        let deadline = self.deadline?;
        if !self.has_rank_0() {
            return Some(deadline);
        }
        if self.must_make_room() {
            return Some(Duration::ZERO);
        }
        let deadline = self.all_unproven_at().map_or(deadline, |at| at.min(deadline));
        let grace = if self.arrivals >= self.largest_size { Duration::ZERO } else { GRACE };
        Some(self.failed_at.map_or(deadline, |failed_at| deadline.min(failed_at + grace)))
    }

    /// What to tell every rank now, if anything: all the entries, or why the job cannot start.
    pub(super) fn outcome(&mut self, now: Duration) -> Option<Result<Vec<Vec<u8>>>> {
        let can_complete = self.failed_at.is_none() && self.superseded.is_none();
        let complete = can_complete && self.entries.len() == self.size as usize;
        if !complete && now < self.next_deadline()? {
            return None;
        }
        let error = (!complete).then(|| self.superseded.clone().unwrap_or_else(|| self.explain()));
        let entries = std::mem::take(&mut self.entries).into_values().map(|(it, _)| it).collect();
        (self.closed, self.deadline) = (true, None);
        Some(error.map_or(Ok(entries), Err))
    }

    fn explain(&self) -> Error {
        if self.failed_at.is_none() && self.all_unproven_at().is_some() {
            let ranks: Vec<_> = self.unproven.keys().map(|&rank| rank as usize).collect();
            let who = wording::ranks(&ranks);
            let message = format!("{who} came with a different token than rank 0: {SAME_TOKEN}.");
            return failure(message).blaming(ranks);
        }
        let mut faults = Vec::new();
        let mut blamed = BTreeSet::new();

        let claims = self.registrations.values().flatten();
        let sizes = claims.map(|claim| (claim.rank as usize, claim.size));
        if let Some((groups, minority)) = wording::disagreement(sizes) {
            faults.push(format!("the job's size is {groups}"));
            blamed.extend(minority);
        }

        let duplicates = self.registrations.iter().filter(|(_, claims)| claims.len() > 1);
        let mut duplicates = duplicates.map(|(&rank, claims)| (rank as usize, claims)).peekable();
        if let Some((_, claims)) = duplicates.peek() {
            let example = wording::list(claims.iter().map(|claim| format!("({})", claim.process)));
            let ranks: Vec<_> = duplicates.map(|(rank, _)| rank).collect();
            let such_as = if ranks.len() > 1 { ", such as" } else { ":" };
            let claimed = wording::ranks(&ranks);
            faults.push(format!("several processes claim {claimed}{such_as} {example}"));
            blamed.extend(ranks);
        }

        let mut report = |what: &str, applies: &dyn Fn(&u32) -> bool| {
            let ranks: Vec<_> = (0..self.size).filter(applies).map(|r| r as usize).collect();
            if !ranks.is_empty() {
                faults.push(format!("{} {what}", wording::ranks(&ranks)));
                blamed.extend(ranks);
            }
        };
        report("left during start-up", &|rank| self.left.contains(rank));
        let has_arrived = |rank: &u32| self.registrations.contains_key(rank);
        if self.failed_at.is_some() {
            report("had not arrived", &|rank| !has_arrived(rank));
        } else {
            report("did not arrive before the timeout", &|rank| !has_arrived(rank));
            report("stopped answering", &|it| has_arrived(it) && !self.entries.contains_key(it));
        }

        faults.extend(self.notes.iter().cloned());
        let (size, last) = (self.size, self.size - 1);
        let remedy =
            format!("Start one process for each rank from 0 to {last}, all with size {size}.");
        failure(format!("{}. {remedy}", faults.join("; "))).blaming(blamed)
    }
}

pub(super) fn other_job(theirs: &str, ours: &str) -> Error {
    failure(format!(
        "this process belongs to {theirs}, but found rank 0 of {ours}. Give each job an address \
         or a store of its own. If they are one job: {SAME_JOB}."
    ))
}

pub(super) fn outdated(old: u32, new: u32) -> Error {
    failure(format!(
        "this process belongs to attempt {old}, and the job has gone on to attempt {new}. \
         End it, or give every rank the same ALLFOLD_ATTEMPT or Options::attempt."
    ))
}
