//! The job's latest failure. Ranks leave after a failure, and their peers should blame its cause.

use std::sync::Arc;
use std::time::Duration;

use allfold_transport_core::{Clock, Error, ErrorKind, Peer};
use rustc_hash::FxHashMap;

use crate::control::Failure;
use crate::host::Host;
use crate::spec::GroupSpec;

/// A rank that leaves within this time of a failure is taken to leave because of it.
const AFTERMATH: Duration = Duration::from_secs(10);
/// How much later than a loss the word of its cause may come.
const SLOWEST_NEWS: Duration = Duration::from_secs(1);

pub(crate) struct Troubles {
    clock: Arc<dyn Clock>,
    /// The first failure of the latest spell, and when this rank heard of it.
    first: Option<(Failure, Duration)>,
    /// The last failure of one of this rank's own groups.
    own: Option<(Failure, Duration)>,
    lost_at: FxHashMap<Peer, Duration>,
}

impl Troubles {
    pub fn new(clock: Arc<dyn Clock>) -> Self {
        Self { clock, first: None, own: None, lost_at: FxHashMap::default() }
    }

    /// Returns whether the failure begins a new spell, and so is news.
    pub fn note(&mut self, failure: &Failure) -> bool {
        let now = self.clock.now();
        let is_news = self.first.as_ref().is_none_or(|&(_, heard)| now > heard + AFTERMATH);
        if is_news {
            self.first = Some((failure.clone(), now));
        }
        is_news
    }

    pub fn note_own(&mut self, failure: Failure) {
        self.own = Some((failure, self.clock.now()));
    }

    pub fn note_loss(&mut self, peer: Peer) {
        self.lost_at.insert(peer, self.clock.now());
    }

    /// A failure that may be why this rank has not made a call that another has `waited` for.
    pub fn excuse(&self, waited: Duration) -> Option<&Failure> {
        let (failure, time) = self.own.as_ref()?;
        (self.clock.now() - *time <= waited.saturating_add(AFTERMATH)).then_some(failure)
    }

    /// Whether some rank may be unable to take what this one sends.
    pub fn has_had_any(&self) -> bool {
        self.first.is_some()
    }

    /// The failure after which `rank` left `group`. A group that was made later is a fresh start.
    pub fn before_loss(&self, group: &GroupSpec, rank: usize) -> Option<&Failure> {
        let (failure, heard) = self.first.as_ref()?;
        let lost = self.lost_at.get(&group.peer(rank)).copied().unwrap_or(self.clock.now());
        let follows = *heard <= lost + SLOWEST_NEWS && lost <= *heard + AFTERMATH;
        (follows && group.opened_at <= *heard).then_some(failure)
    }

    /// The error for a rank of `group` that has gone.
    #[cold]
    pub fn lost(&self, host: &Host, group: &GroupSpec, rank: usize, cause: &str) -> Error {
        let lost = format!("{} was lost: {cause}.", host.describe(group, rank));
        match self.before_loss(group, rank) {
            Some(failure) if failure.culprits != [group.peer(rank).index()] => {
                let message = format!("{lost} Before that, {}", failure.quote());
                let error = Error::new(ErrorKind::PeerLost, message);
                group.trace_to(error, failure.culprits.clone(), Some(rank))
            }
            _ => group.blame(Error::new(ErrorKind::PeerLost, lost), [rank]),
        }
    }
}
