//! Answers Ctrl-C while a call waits without the GIL.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;

use crate::error::OrRaise;

/// How often a waiting thread takes the GIL to run the signal handlers.
pub const PERIOD: Duration = Duration::from_millis(100);

/// What a blocking call is made on. Failing it is the only way to get the call's memory back.
pub trait Abort: Send + Sync {
    fn abort(&self, reason: &str);
}

thread_local! {
    static BLOCKED_ON: RefCell<Option<Arc<dyn Abort>>> = const { RefCell::new(None) };
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// Makes a blocking call without the GIL. If a signal handler raises meanwhile, so does this.
#[inline]
pub fn block<T: Send>(
    py: Python<'_>,
    target: Arc<dyn Abort>,
    call: impl FnOnce() -> allfold::Result<T> + Send,
) -> PyResult<T> {
    // A signal handler may make calls too.
    let outer = BLOCKED_ON.replace(Some(target));
    let result = py.detach(call);
    drop(BLOCKED_ON.replace(outer));
    RAISED.take().map_or_else(|| result.or_raise(), Err)
}

/// The hook of every job.
pub fn while_waiting() {
    // Python runs handlers on the main thread alone.
    let is_main = rustix::thread::gettid() == rustix::process::getpid();
    let Some(target) = BLOCKED_ON.with_borrow(Clone::clone).filter(|_| is_main) else { return };
    Python::try_attach(|py| {
        if let Err(error) = py.check_signals() {
            let name = error.get_type(py).name().map(|name| name.to_string()).unwrap_or_default();
            target.abort(&format!("it was interrupted by {name}"));
            BLOCKED_ON.take();
            RAISED.set(Some(error));
        }
    });
}
