//! What a simulated rank's thread calls.

use std::future::pending;
use std::pin::pin;
use std::sync::Arc;

use pyo3::prelude::*;

use super::Fault;
use crate::group::Group;
use crate::handoff::{self, Handoff};
use crate::options::duration;
use crate::rank::Rank;

/// Lets this many seconds of virtual time pass.
#[pyfunction]
pub fn sleep(py: Python<'_>, seconds: f64) -> PyResult<()> {
    handoff::wait_for(py, pin!(pending::<()>()), Some(duration("a sleep", seconds)?)).map(drop)
}

/// Adds a fault from within a rank, such as just before the call that it should hit.
#[pyfunction]
pub fn inject(py: Python<'_>, fault: Fault) -> PyResult<()> {
    handoff::inject(py, fault.0)
}

#[pyclass(frozen, module = "allfold._native")]
pub struct RankThread(pub Arc<Handoff>);

#[pymethods]
impl RankThread {
    /// Makes this thread the rank's, and waits until it may first run.
    fn take(&self, py: Python<'_>) -> PyResult<Group> {
        Ok(Rank::new(self.0.take(py)?).into())
    }

    /// Says that the rank's function has returned.
    fn leave(&self) {
        self.0.leave();
    }

    /// Has the rank's thread raise `Stopped` wherever it waits.
    fn end(&self) {
        self.0.end();
    }
}
