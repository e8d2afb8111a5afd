//! Keeps the engine looking at kernels now and then while calls come, so that no call has to wake it.

use std::time::Duration;

/// How often the engine looks at kernels that nobody waits for. It is soon enough to name a fault.
pub(crate) const LOOK_PERIOD: Duration = Duration::from_millis(20);

#[derive(Default)]
pub(crate) struct Looks {
    /// When the engine will look next, if it will.
    due: Option<Duration>,
    has_new_calls: bool,
}

impl Looks {
    /// Returns whether the engine will look by itself.
    pub fn note_call(&mut self) -> bool {
        self.has_new_calls = true;
        self.due.is_some()
    }

    pub fn wake_at(&mut self, now: Duration) -> Option<Duration> {
        if self.due.is_none_or(|due| now >= due) {
            self.due = std::mem::take(&mut self.has_new_calls).then_some(now + LOOK_PERIOD);
        }
        self.due
    }
}
