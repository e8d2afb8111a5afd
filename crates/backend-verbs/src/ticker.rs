//! The timer that paces new attempts. It runs only while something is down.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use allfold_transport_core::process::CloseOnFork;
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

const STILL: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };
/// On the model of a NIC, time passes only when it is told to.
const TICK: Timespec =
    if cfg!(any(test, fuzzing)) { STILL } else { Timespec { tv_sec: 0, tv_nsec: 100_000_000 } };

pub(crate) struct Ticker {
    timer: CloseOnFork,
    is_set: bool,
}

impl Ticker {
    pub fn new() -> io::Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer = CloseOnFork::open(|| time::timerfd_create(TimerfdClockId::Monotonic, flags))?;
        Ok(Self { timer, is_set: false })
    }

    /// Has the descriptor turn readable after one tick, unless one is already on its way.
    pub fn set(&mut self) {
        if !std::mem::replace(&mut self.is_set, true) {
            let setting = Itimerspec { it_interval: STILL, it_value: TICK };
            _ = time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &setting);
        }
    }

    /// Returns whether it was set.
    pub fn take_tick(&mut self) -> bool {
        _ = rustix::io::read(&self.timer, &mut [0; 8]);
        std::mem::take(&mut self.is_set)
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.timer.as_fd()
    }
}
