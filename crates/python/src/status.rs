//! Ends the process with a failure if a mismatch was never raised.

use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering};

use pyo3::prelude::*;

/// The process that has printed a mismatch of its own. A forked child is another.
static FAILING: AtomicU32 = AtomicU32::new(0);

/// For a mismatch that Python code has found, and that no call has raised.
#[pyfunction]
pub fn fail_at_exit() {
    FAILING.store(std::process::id(), Ordering::Relaxed);
}

/// Ends the groups that are left. Gives whether any has had a mismatch that was never raised.
pub fn end_jobs() -> bool {
    allfold::end_jobs() || FAILING.load(Ordering::Relaxed) == std::process::id()
}

/// Python ignores what its own exit handlers raise, so this one runs once the interpreter has ended.
pub fn fail_after_a_mismatch() {
    extern "C" fn handler() {
        if end_jobs() {
            fail_unless_failing();
        }
    }
    static REGISTERED: Once = Once::new();
    // SAFETY: ranks are made with the GIL held, and the handler does not use the interpreter.
    REGISTERED.call_once(|| _ = unsafe { pyo3::ffi::Py_AtExit(Some(handler)) });
}

/// Only `exit` knows the status. After Ctrl-C Python dies of the signal, and never gets there.
#[cfg(target_env = "gnu")]
fn fail_unless_failing() {
    use std::ffi::{c_int, c_void};

    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), with: *mut c_void) -> c_int;
        fn exit(status: c_int) -> !;
    }
    extern "C" fn handler(status: c_int, _: *mut c_void) {
        if status as u8 == 0 {
            // SAFETY: glibc lets a handler exit again. It runs the rest, and takes the last status.
            unsafe { exit(1) }
        }
    }
    // SAFETY: Python never unloads this library, and the handler ignores its argument.
    if unsafe { on_exit(handler, std::ptr::null_mut()) } != 0 {
        std::process::exit(1);
    }
}

#[cfg(not(target_env = "gnu"))]
fn fail_unless_failing() {
    std::process::exit(1);
}
