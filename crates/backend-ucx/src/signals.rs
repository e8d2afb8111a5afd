//! When it is loaded, UCX takes the fault signals, `SIGHUP` and the thread's signal stack.

use std::mem::zeroed;
use std::ptr::{null, null_mut};

/// Runs `load`, and then puts back the handlers that it changed, and this thread's signal stack.
pub fn keeping_handlers<T>(load: impl FnOnce() -> T) -> T {
    let handlers: Vec<_> = (1..=libc::SIGRTMAX()).map(|signal| (signal, action(signal))).collect();
    // SAFETY: all zeroes is a valid stack to be overwritten.
    let mut stack = unsafe { zeroed() };
    // SAFETY: this only reads the setting.
    unsafe { libc::sigaltstack(null(), &mut stack) };
    let loaded = load();
    for (signal, earlier) in handlers {
        if action(signal).sa_sigaction != earlier.sa_sigaction {
            // SAFETY: this is what the process had installed.
            unsafe { libc::sigaction(signal, &earlier, null_mut()) };
        }
    }
    // SAFETY: as above.
    unsafe { libc::sigaltstack(&stack, null_mut()) };
    loaded
}

/// All zeroes for the signals that the C library keeps to itself.
fn action(signal: libc::c_int) -> libc::sigaction {
    // SAFETY: all zeroes is a valid action, and the call only reads the setting.
    unsafe {
        let mut action = zeroed();
        libc::sigaction(signal, null(), &mut action);
        action
    }
}
