//! Which errors a rank's caller has been given.

use std::cell::Cell;
use std::time::Duration;

use allfold_transport_core::{Channels, Error, ErrorKind, Peer};

const CAUSES_KEPT: usize = 16;
/// How much later than the first a group may fail by the same fault.
const SAME_FAULT_WITHIN: Duration = Duration::from_secs(1);

thread_local! {
    /// Within [`without_acknowledging`], whether the binding's caller is blocked.
    static UNACKNOWLEDGED: Cell<Option<bool>> = const { Cell::new(None) };
}

/// Runs `look` without counting the errors that it takes as given to the caller. That is for a
/// binding which keeps them until its own caller asks. `waits` says whether that caller is blocked.
pub fn without_acknowledging<T>(waits: bool, look: impl FnOnce() -> T) -> T {
    struct Restore(Option<bool>);
    impl Drop for Restore {
        fn drop(&mut self) {
            UNACKNOWLEDGED.set(self.0);
        }
    }
    let _restore = Restore(UNACKNOWLEDGED.replace(Some(waits)));
    look()
}

/// Whether a poll on this thread means that the caller waits for the call.
pub fn caller_is_blocked() -> bool {
    UNACKNOWLEDGED.get().unwrap_or(true)
}

/// Whether they tell of one group's failure, or of one rank's end, which fails many groups.
fn have_one_cause(one: &Error, other: &Error) -> bool {
    one.culprits() == other.culprits()
        && (one.shares_group_with(other) || is_loss(one) && is_loss(other))
}

fn is_loss(error: &Error) -> bool {
    error.kind() == ErrorKind::PeerLost
}

struct Reported {
    number: u64,
    /// Failures that come later have another cause.
    until: Duration,
    given_at: Duration,
    error: Error,
}

#[derive(Default)]
pub(super) struct ReportedErrors {
    /// How many errors have been given.
    pub count: u64,
    /// The latest of each cause.
    latest: Vec<Reported>,
}

impl ReportedErrors {
    pub fn add(&mut self, error: &Error, channels: &Channels, now: Duration) {
        if UNACKNOWLEDGED.get().is_some() {
            return;
        }
        self.count += 1;
        // Any error but a group's failure or a rank's end concerns one call.
        if !error.shares_group_with(error) && !is_loss(error) {
            return;
        }
        self.latest.retain(|it| !have_one_cause(&it.error, error));
        self.latest.drain(..(self.latest.len() + 1).saturating_sub(CAUSES_KEPT));
        // A rank that has only dropped a group can still be lost to others, but it ends only once.
        let has_ended = |&rank: &usize| channels.is_lost(Peer(rank as u32));
        let is_final = !error.culprits().is_empty() && error.culprits().iter().all(has_ended);
        let until = if is_final { Duration::MAX } else { now + SAME_FAULT_WITHIN };
        self.latest.push(Reported {
            number: self.count,
            until,
            given_at: now,
            error: error.clone(),
        });
    }

    /// When the caller was last given an error with the same cause as `failure`.
    pub fn last_given(&self, failure: &Error) -> Option<Duration> {
        self.latest
            .iter()
            .filter(|it| have_one_cause(&it.error, failure))
            .map(|it| it.given_at)
            .max()
    }

    /// Whether the caller has been given an error with the same cause as `failure`, since it had
    /// been given `count` errors.
    pub fn cover(&self, (failure, failed_at): (&Error, Duration), count: u64) -> bool {
        self.latest.iter().any(|given| {
            given.number > count
                && failed_at <= given.until
                && have_one_cause(&given.error, failure)
        })
    }
}
