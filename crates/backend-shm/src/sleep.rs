//! Going to sleep without missing a wake-up.
//!
//! The sleeper announces itself and then looks for work. A peer publishes work and then looks for
//! a sleeper. With a full fence in the middle of each, at least one of them sees the other.

use crate::atomic::{AtomicU32, Ordering, fence};

/// A link got a new frame.
pub const FRAME: u32 = 1;
/// A link got room back.
pub const ROOM: u32 = 2;

/// Set while a rank sleeps. Its line stays in every peer's cache for as long as it does not.
#[derive(Default)]
#[repr(C, align(128))]
pub struct Asleep(AtomicU32);

/// Which of [`FRAME`] and [`ROOM`] on one link should wake the rank.
#[derive(Default)]
#[repr(C, align(128))]
pub struct Interest(AtomicU32);

impl Interest {
    pub fn set(&self, reasons: u32) {
        self.0.store(reasons, Ordering::Relaxed);
    }
}

impl Asleep {
    /// Call this after setting the interests, and look for work once more afterwards.
    pub fn announce(&self) {
        self.0.swap(1, Ordering::AcqRel);
        fence(Ordering::SeqCst);
    }

    pub fn withdraw(&self) {
        self.0.swap(0, Ordering::AcqRel);
    }

    /// Whether the caller must ring the doorbell for `reasons`. Needs [`after_publishing`] first.
    #[inline]
    pub fn take_wake_up(&self, interest: &Interest, reasons: u32) -> bool {
        self.0.load(Ordering::Acquire) != 0
            && interest.0.load(Ordering::Relaxed) & reasons != 0
            && self.0.swap(0, Ordering::AcqRel) != 0
    }
}

/// The peer's half of the fence. One call covers any number of links.
#[inline]
pub fn after_publishing() {
    fence(Ordering::SeqCst);
}
