//! Virtual time, counted in nanoseconds since the world began.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use allfold_transport_core::Clock;

/// Durations saturate at 292 years, which leaves room to add delays to them.
pub fn nanos(duration: Duration) -> u64 {
    duration.as_nanos().min(u128::from(u64::MAX / 2)) as u64
}

/// Lives outside the world's lock, so that reading it is cheap and keeps no world alive.
#[derive(Debug, Default)]
pub struct VirtualClock(AtomicU64);

impl VirtualClock {
    pub fn now_ns(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }

    /// Only the holder of the world's lock moves the clock.
    pub fn advance_to(&self, time_ns: u64) {
        self.0.store(time_ns.max(self.now_ns()), Ordering::Relaxed);
    }
}

impl Clock for VirtualClock {
    fn now(&self) -> Duration {
        Duration::from_nanos(self.now_ns())
    }
}
