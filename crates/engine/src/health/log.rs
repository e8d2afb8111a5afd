//! This rank's failures, and whom to blame when a peer has gone.
//!
//! Ranks leave after a failure, and that fails more groups: a *cascade*. Their peers should blame its
//! first cause, and not the ranks that left. So such a rank says why it leaves. One that ends without
//! a word is itself at fault, whatever else has happened lately.

use std::sync::Arc;
use std::time::Duration;

use allfold_collectives::GroupSpec;
use allfold_transport_core::{Clock, Error, ErrorKind};

use super::peers::{End, PeerLog, Record};
use crate::control::{Failure, Goodbye};
use crate::env::Env;

/// A failure is no reason to leave any later than this, counted from when the program can act on it.
const CASCADE: Duration = Duration::from_secs(10);
/// Among this many ranks, one that finds a fault or leaves a group tells all the others itself. The
/// news then gets through however many of them have gone.
pub(crate) const TOLD_DIRECTLY: usize = 64;
pub(super) const LONGEST_GRACE: Duration = Duration::from_millis(200);

/// How long a loss waits for news of a failure behind it, or for a sign that only a link is lost.
pub(super) fn loss_grace(group: &GroupSpec) -> Duration {
    LONGEST_GRACE.min(group.timeout / 2)
}

/// The log's epoch when this rank made a group, or its last collective in it. To do either once it
/// has been told of a failure is to go on from that.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Activity(u64);

pub(crate) struct FailureLog {
    clock: Arc<dyn Clock>,
    job_size: usize,
    /// The first failure of the latest cascade, and when this rank heard of it.
    first: Option<(Failure, Duration)>,
    /// The last failure of one of this rank's own groups or messages.
    own: Option<(Failure, Duration)>,
    /// When the program was last told of that, or still waited for the calls that it had made before.
    told_at: Duration,
    /// The program has made no call since then.
    has_paused: bool,
    /// Grows with each such failure, and whenever the program is told of one.
    epoch: u64,
    /// The program is ending early, because of a failure that is not allfold's.
    is_cut_short: bool,
    /// A receive from any rank has timed out. That blames nobody, but the program may end over it.
    has_waited_in_vain: bool,
    /// The first async send to fail since the program was last told of a failure.
    lost_send: Option<Error>,
    pub peers: PeerLog,
}

impl FailureLog {
    pub fn new(clock: Arc<dyn Clock>, job_size: usize) -> Self {
        let (first, own, told_at, has_paused, epoch, is_cut_short, lost_send, peers) =
            Default::default();
        Self {
            clock,
            job_size,
            first,
            own,
            told_at,
            has_paused,
            epoch,
            is_cut_short,
            has_waited_in_vain: false,
            lost_send,
            peers,
        }
    }

    /// Returns whether the failure begins a new cascade.
    pub fn note(&mut self, failure: &Failure) -> bool {
        let now = self.clock.now();
        let is_new_cascade = self.first.as_ref().is_none_or(|&(_, heard)| now > heard + CASCADE);
        if is_new_cascade {
            self.first = Some((failure.clone(), now));
        }
        is_new_cascade
    }

    pub fn note_own(&mut self, failure: Failure) {
        self.own = Some((failure, self.clock.now()));
        self.begin_epoch();
    }

    /// A call has returned `error`. The program may only now act on a failure that came earlier.
    pub fn note_returned(&mut self, error: &Error) {
        if error.kind() != ErrorKind::InvalidArgument {
            self.lost_send = None;
            self.begin_epoch();
        }
    }

    fn begin_epoch(&mut self) {
        (self.epoch, self.told_at, self.has_paused) = (self.epoch + 1, self.clock.now(), true);
    }

    #[inline]
    pub fn note_call(&mut self) {
        self.has_paused = false;
    }

    /// Calls are in flight. A program may wait for all that it has made before it acts on an error.
    pub fn note_waiting(&mut self, now: Duration) {
        if self.has_paused {
            self.told_at = now;
        }
    }

    #[inline]
    pub fn activity(&self) -> Activity {
        Activity(self.epoch)
    }

    pub fn note_cut_short(&mut self) {
        self.is_cut_short = true;
    }

    /// Whether a failure may be why this rank makes no more calls in a group.
    pub fn may_cut_short(&self, activity: Activity) -> bool {
        self.is_cut_short
            || self.has_waited_in_vain && activity != self.activity()
            || self.earlier_failure(activity, Duration::MAX).is_some()
    }

    #[cold]
    pub fn note_lost_send(&mut self, error: &Error) {
        self.lost_send.get_or_insert_with(|| error.clone());
    }

    /// Takes the error of a failed async send that the program has not been told of. There is none
    /// if the program is ending because of a failure of its own.
    pub fn take_lost_send(&mut self) -> Option<Error> {
        self.lost_send.take().filter(|_| !self.is_cut_short)
    }

    pub fn note_failed_message(&mut self, group: &GroupSpec, error: &Error) {
        let is_absence = matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::Deadline);
        if is_absence && !error.culprits().is_empty() {
            let mut failure = Failure::new(group, error);
            failure.is_of_message = true;
            self.note_own(failure);
        } else if error.kind() == ErrorKind::Deadline {
            self.has_waited_in_vain = true;
            self.begin_epoch();
        }
    }

    /// Whether a message should wait to learn why the link to `rank` has ended.
    #[cold]
    pub fn awaits_explanation(&mut self, group: &GroupSpec, rank: usize) -> bool {
        let until = self.clock.now() + loss_grace(group);
        !self.can_explain_loss(group, rank) && self.peers.delay_for(group.peer(rank), until)
    }

    /// A failure of this rank's own that may be why it gives up on a group now.
    pub fn reason_to_leave(&self, activity: Activity) -> Option<&Failure> {
        self.earlier_failure(activity, Duration::ZERO)
    }

    /// What this rank says as it leaves the job, with these groups still open.
    pub fn goodbye(&self, mut groups: impl Iterator<Item = Activity>) -> Option<Goodbye> {
        match self.reason_to_leave(Activity::default()) {
            Some(failure) if groups.all(|it| self.reason_to_leave(it).is_some()) => {
                Some(Goodbye::After(failure.clone()))
            }
            _ => (!self.is_cut_short).then_some(Goodbye::Done),
        }
    }

    /// A failure that may be why this rank has not made a call that another has `waited` for.
    fn earlier_failure(&self, activity: Activity, waited: Duration) -> Option<&Failure> {
        let (failure, _) = self.own.as_ref()?;
        let has_gone_on = activity == self.activity();
        (!has_gone_on && self.clock.now() - self.told_at <= waited.saturating_add(CASCADE))
            .then_some(failure)
    }

    /// The same, for a rank that is asked why it is late. One that has made no call at all since a
    /// failure has that reason however long ago it was.
    pub fn reason_to_be_late(&self, activity: Activity, waited: Duration) -> Option<&Failure> {
        self.earlier_failure(activity, if self.has_paused { Duration::MAX } else { waited })
    }

    /// Whether some rank may be unable to take what this one sends.
    pub fn are_recent(&self) -> bool {
        let is_recent = |time: Duration| self.clock.now() <= time + CASCADE;
        let has_timed_out = |(own, time): &(Failure, _)| {
            own.to_error().kind() == ErrorKind::Deadline && is_recent(*time)
        };
        self.first.as_ref().is_some_and(|&(_, heard)| is_recent(heard))
            || self.own.as_ref().is_some_and(has_timed_out)
    }

    /// The failure after which `rank` left `group`.
    fn before_loss(&self, group: &GroupSpec, rank: usize) -> Option<&Failure> {
        let record = self.peers.get(group.peer(rank));
        let said = record.and_then(|Record { reasons_to_leave, goodbye, .. }| {
            reasons_to_leave.get(&group.parent_key.unwrap_or(group.key)).or(match goodbye {
                Some(Goodbye::After(failure)) => Some(failure),
                _ => None,
            })
        });
        // Where it could not tell this rank, the job's latest failure is all there is to go by.
        let is_unheard = match record.and_then(|it| it.end.filter(|_| it.goodbye.is_none())) {
            Some(end) => end == End::Presumed,
            None => {
                group.topology.ranks > TOLD_DIRECTLY && record.is_none_or(|it| it.lost_at.is_none())
            }
        };
        let first = self.first.as_ref().filter(|&&(_, heard)| {
            is_unheard && group.opened_at <= heard && self.clock.now() <= heard + CASCADE
        });
        said.or(first.map(|(failure, _)| failure))
    }

    /// The members that have left `group` before their work was done, in that order. Each comes with
    /// when its link ended, unless it has only closed the group.
    pub fn casualties<'a>(
        &'a self,
        group: &'a GroupSpec,
    ) -> impl Iterator<Item = (usize, Option<Duration>)> {
        self.peers.casualties().iter().filter_map(|&peer| {
            let (rank, record) = (group.find(peer)?, self.peers.get(peer)?);
            let is_casualty =
                record.reasons_to_leave.contains_key(&group.key) || record.is_casualty();
            is_casualty.then_some((rank, record.lost_at))
        })
    }

    /// The first of those whose process has ended, and when this rank saw that.
    pub fn first_dead(&self, group: &GroupSpec) -> Option<(usize, Duration)> {
        let has_ended = |rank| self.peers.get(group.peer(rank)).is_some_and(|it| it.end.is_some());
        self.casualties(group)
            .find_map(|(rank, lost_at)| Some((rank, lost_at?)).filter(|_| has_ended(rank)))
    }

    /// Whether `rank` has said that it leaves `group` because of a failure.
    pub fn has_reason(&self, group: &GroupSpec, rank: usize) -> bool {
        self.peers
            .get(group.peer(rank))
            .is_some_and(|it| it.reasons_to_leave.contains_key(&group.key))
    }

    /// Whether the link to `rank` has ended while both ranks were alive.
    fn is_cut(&self, group: &GroupSpec, rank: usize) -> bool {
        let (own, peer) = (group.peer(group.rank), group.peer(rank));
        let is_named = |it: &(Failure, _)| it.0.is_cut_between(own.index(), peer.index());
        self.peers.get(peer).filter(|it| it.lost_at.is_some()).is_some_and(|record| {
            record.end.is_none() && (record.is_alive || self.first.as_ref().is_some_and(is_named))
        })
    }

    /// Whether waiting can bring no better account of why `rank` has gone. If it has left in good
    /// order, the others may yet finish the calls that it made, and find the mismatch.
    pub fn can_explain_loss(&self, group: &GroupSpec, rank: usize) -> bool {
        let is_dead = |it: &Record| it.end.is_some() && it.goodbye != Some(Goodbye::Done);
        self.job_size <= 2
            || self.peers.get(group.peer(rank)).is_some_and(is_dead)
            || self.is_cut(group, rank)
            || self.before_loss(group, rank).is_some()
    }

    /// The error for a `group` that this rank aborts.
    pub fn aborted(
        &self,
        env: &Env,
        (group, activity): (&GroupSpec, Activity),
        reason: &str,
    ) -> Error {
        const MAX_REASON_CHARS: usize = 4096;
        let who = env.describe(group, group.rank);
        let message = format!("{who} aborted it: {reason:.MAX_REASON_CHARS$}");
        match self.reason_to_leave(activity) {
            Some(failure) if !failure.culprits.is_empty() => {
                let message = format!("{}. Then {message}", failure.quote().trim_end_matches('.'));
                following(failure, Error::new(ErrorKind::Aborted, message), group, group.rank)
            }
            _ => group.blame(Error::new(ErrorKind::Aborted, message), [group.rank]),
        }
    }

    /// The error for a wait for `rank` that has timed out before it could be traced.
    #[cold]
    pub fn late(&self, env: &Env, group: &GroupSpec, rank: usize, timeout: Duration) -> Error {
        let late = env.late(group, rank, timeout);
        if let Some(outage) = self.peers.outage(group.peer(rank)) {
            let message = format!("{late} The link to it is down: {}.", outage.cause);
            let error = Error::new(ErrorKind::PeerLost, message).rooted_in(ErrorKind::Deadline);
            return group.blame(error, [rank]);
        }
        // A group that failed during the wait may be what held the rank up.
        let began = self.clock.now().saturating_sub(timeout).max(group.opened_at);
        match self.own.as_ref().filter(|(failure, time)| !failure.is_of_message && began <= *time) {
            Some((failure, _)) => {
                let message = format!("{late} Before that, {}", failure.quote());
                following(failure, Error::new(ErrorKind::Deadline, message), group, rank)
            }
            None => late,
        }
    }

    /// The error for a rank of `group` that has gone.
    #[cold]
    pub fn lost(&self, env: &Env, group: &GroupSpec, rank: usize, cause: &str) -> Error {
        if self.is_cut(group, rank) {
            let ends = [rank.min(group.rank), rank.max(group.rank)];
            let [one, other] = ends.map(|end| env.describe(group, end));
            let message =
                format!("the link between {one} and {other} is cut, and both are alive: {cause}.");
            return group.blame(Error::new(ErrorKind::PeerLost, message), ends);
        }
        let lost = format!("{} was lost: {cause}.", env.describe(group, rank));
        match self.before_loss(group, rank) {
            // The group's failure is still on its way.
            Some(failure) if failure.is_of(group) => failure.to_error(),
            Some(failure) if failure.culprits != [group.peer(rank).index()] => {
                let message = format!("{lost} Before that, {}", failure.quote());
                following(failure, Error::new(ErrorKind::PeerLost, message), group, rank)
            }
            failure => {
                let root_kind = failure.map_or(ErrorKind::PeerLost, Failure::root_kind);
                group.blame(Error::new(ErrorKind::PeerLost, lost).rooted_in(root_kind), [rank])
            }
        }
    }
}

/// Has `error` blame the culprits of the `failure` that has led `rank` to cause it.
fn following(failure: &Failure, error: Error, group: &GroupSpec, rank: usize) -> Error {
    group.trace_to(error.rooted_in(failure.root_kind()), failure.culprits.clone(), Some(rank))
}
