//! Which errors a rank's caller has been given.

use std::cell::Cell;
use std::time::Duration;

use allfold_transport_core::{Error, ErrorKind};

const CAUSES_KEPT: usize = 16;
/// How much later than the first a group may fail by the same fault.
const SLOWEST_ECHO: Duration = Duration::from_secs(1);

thread_local! {
    /// Within [`unseen`], whether it waits.
    static UNSEEN: Cell<Option<bool>> = const { Cell::new(None) };
}

/// Runs `look` without counting the errors that it takes as given to the caller. That is for a
/// binding which keeps them until its own caller asks. It `waits` if that caller is blocked.
pub fn unseen<T>(waits: bool, look: impl FnOnce() -> T) -> T {
    struct Restore(Option<bool>);
    impl Drop for Restore {
        fn drop(&mut self) {
            UNSEEN.set(self.0);
        }
    }
    let _restore = Restore(UNSEEN.replace(Some(waits)));
    look()
}

/// Whether a poll on this thread means that the caller waits for the call.
pub fn poll_is_a_wait() -> bool {
    UNSEEN.get().unwrap_or(true)
}

/// One rank's end fails many groups, each in its own words.
fn have_one_cause(one: &Error, other: &Error) -> bool {
    one.culprits() == other.culprits() && (!one.culprits().is_empty() || one.kind() == other.kind())
}

struct Given {
    number: u64,
    at: Duration,
    error: Error,
}

#[derive(Default)]
pub(super) struct Notices {
    /// How many errors have been given.
    pub count: u64,
    /// The latest of each cause and kind.
    latest: Vec<Given>,
}

impl Notices {
    pub fn add(&mut self, error: &Error, now: Duration) {
        if UNSEEN.get().is_some() {
            return;
        }
        self.latest
            .retain(|it| !have_one_cause(&it.error, error) || it.error.kind() != error.kind());
        self.latest.drain(..(self.latest.len() + 1).saturating_sub(CAUSES_KEPT));
        self.count += 1;
        self.latest.push(Given { number: self.count, at: now, error: error.clone() });
    }

    /// Whether the caller knows of `failure`, in calls that it made when it had `count` errors.
    pub fn cover(&self, (failure, failed_at): (&Error, Duration), count: u64) -> bool {
        self.latest.iter().filter(|it| it.number > count && have_one_cause(&it.error, failure)).any(
            |given| {
                // A rank that is late once may be late again, but it is lost only once.
                let is_lost =
                    [failure, &given.error].iter().all(|it| it.kind() == ErrorKind::PeerLost);
                is_lost || failed_at <= given.at + SLOWEST_ECHO
            },
        )
    }
}
