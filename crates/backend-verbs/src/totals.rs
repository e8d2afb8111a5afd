//! Counts of the work that registered buffers are meant to save.

use std::sync::atomic::{AtomicU64, Ordering};

static STAGED_BYTES: AtomicU64 = AtomicU64::new(0);
static REGISTRATIONS: AtomicU64 = AtomicU64::new(0);

/// What all the verbs transports of this process have done since it started.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Totals {
    /// Payload bytes that were sent from the back end's buffers, or received into them.
    pub staged_bytes: u64,
    /// Registrations of memory with a device.
    pub registrations: u64,
}

impl Totals {
    /// The counts so far.
    pub fn now() -> Self {
        Self {
            staged_bytes: STAGED_BYTES.load(Ordering::Relaxed),
            registrations: REGISTRATIONS.load(Ordering::Relaxed),
        }
    }
}

pub(crate) fn count_staged(bytes: usize) {
    STAGED_BYTES.fetch_add(bytes as u64, Ordering::Relaxed);
}

pub(crate) fn count_registration() {
    REGISTRATIONS.fetch_add(1, Ordering::Relaxed);
}
