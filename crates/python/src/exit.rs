//! Python's exit: the end of its jobs, and no crash from a thread that is left.

use std::ffi::{c_int, c_void};

use pyo3::prelude::*;

/// Runs `work`, which calls Python on a thread that may outlive the interpreter.
///
/// Before 3.14, a Python that is exiting calls `pthread_exit` on any thread that wants the GIL. That
/// unwinds the stack, and both Rust and C++ bindings such as torch's then abort the process. This
/// makes the thread sleep for good instead, as later Pythons do.
pub fn outliving_python<T>(work: impl FnOnce() -> T) -> T {
    /// Room for glibc's `_pthread_cleanup_buffer`, or musl's `__ptcb`.
    type Buffer = [usize; 4];
    unsafe extern "C" {
        fn _pthread_cleanup_push(
            at: *mut Buffer,
            run: extern "C" fn(*mut c_void),
            with: *mut c_void,
        );
        fn _pthread_cleanup_pop(at: *mut Buffer, execute: c_int);
    }
    extern "C" fn sleep_for_good(_: *mut c_void) {
        loop {
            std::thread::sleep(std::time::Duration::MAX);
        }
    }
    struct Handler(*mut Buffer);
    impl Drop for Handler {
        fn drop(&mut self) {
            // SAFETY: it is this thread's newest handler, and its buffer is ours again once popped.
            unsafe {
                _pthread_cleanup_pop(self.0, 0);
                drop(Box::from_raw(self.0));
            }
        }
    }
    // glibc runs a handler whose buffer is not on the stack before it unwinds the first frame.
    let handler = Handler(Box::into_raw(Box::default()));
    // SAFETY: the C library has the buffer until `handler` is dropped, on this thread.
    unsafe { _pthread_cleanup_push(handler.0, sleep_for_good, std::ptr::null_mut()) };
    work()
}

/// Says that the program will see no more errors.
#[pyfunction]
pub fn end_program() {
    allfold::end_program();
}

#[pyfunction]
pub fn end_jobs(py: Python<'_>) -> bool {
    py.detach(crate::status::end_jobs)
}
