//! Keeps the arrays of a failed call on a stream until its kernel has ended.
//!
//! A device-driven kernel waits for its error to be taken, so it ends after its call. An allocator that
//! knows nothing of its stream could give the memory away before then.

use pyo3::prelude::*;

use crate::array::Array;
use crate::rank::Rank;

pub fn keep(rank: &Rank, arrays: Vec<Array>) {
    let are_running = rank.late_kernels();
    if arrays.is_empty() || !are_running() {
        return;
    }
    Python::attach(|py| {
        let keeper = Py::new(py, Keeper { _arrays: arrays, are_running: Box::new(are_running) })?;
        py.import("allfold._watcher")?.call_method1("keep", (keeper,)).map(drop)
    })
    .unwrap_or_default();
}

/// Looks like a call on a stream to `_watcher.py`, which drops it once it is done.
#[pyclass(frozen, module = "allfold._native")]
struct Keeper {
    _arrays: Vec<Array>,
    are_running: Box<dyn Fn() -> bool + Send + Sync>,
}

#[pymethods]
impl Keeper {
    #[classattr]
    fn is_on_stream() -> bool {
        true
    }

    fn done(&self) -> bool {
        !(self.are_running)()
    }
}
