//! Ends the process with a failure if a mismatch was never raised.

use std::sync::Once;

use pyo3::prelude::*;

/// Python ignores what its own exit handlers raise, so this one runs once the interpreter has ended.
pub fn fail_after_a_mismatch() {
    extern "C" fn handler() {
        if allfold::end_jobs() {
            std::process::exit(1);
        }
    }
    static REGISTERED: Once = Once::new();
    // SAFETY: ranks are made with the GIL held, and the handler does not use the interpreter.
    REGISTERED.call_once(|| _ = unsafe { pyo3::ffi::Py_AtExit(Some(handler)) });
}

/// Says that the program will see no more errors.
#[pyfunction]
pub fn end_program() {
    allfold::end_program();
}

/// Ends the groups that are left. Gives whether any has had a mismatch that was never raised.
#[pyfunction]
pub fn end_jobs(py: Python<'_>) -> bool {
    py.detach(allfold::end_jobs)
}
