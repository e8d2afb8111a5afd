//! What a rank brings to an attempt.

use std::time::Duration;

use crate::control::Report;

/// How long a running engine may take to answer, and a blamed rank to take part.
const GRACE: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Default)]
pub(crate) struct Wish {
    /// How long a rank that nothing speaks against may take to join in.
    pub timeout: Duration,
    /// The group has failed by a timeout, so an outage has had its time to heal.
    pub has_timed_out: bool,
    /// The ranks that may be lost, or at one end of a broken link.
    pub suspects: Vec<usize>,
    /// What it says of links is filled in as the attempt goes on.
    pub report: Report,
}

impl Wish {
    pub(super) fn grace(&self) -> Duration {
        GRACE.min(self.timeout)
    }
}
