//! What a simulated rank's thread calls.

use std::future::pending;
use std::pin::pin;
use std::sync::Arc;

use pyo3::prelude::*;

use super::Fault;
use crate::group::Group;
use crate::options::duration;
use crate::rank::Rank;
use crate::turns::{self, Turns};

/// Lets this many seconds of virtual time pass.
#[pyfunction]
pub fn sleep(py: Python<'_>, seconds: f64) -> PyResult<()> {
    turns::wait_for(py, pin!(pending::<()>()), Some(duration("a sleep", seconds)?)).map(drop)
}

/// The virtual seconds since the simulation began.
#[pyfunction]
pub fn now(py: Python<'_>) -> PyResult<f64> {
    Ok(turns::now(py)?.as_secs_f64())
}

/// Adds a fault from within a rank, such as just before the call that it should hit.
#[pyfunction]
pub fn inject(py: Python<'_>, fault: Fault) -> PyResult<()> {
    turns::inject(py, fault.0)
}

#[pyclass(frozen, module = "allfold._native")]
pub struct Seat(pub Arc<Turns>);

#[pymethods]
impl Seat {
    /// Makes this thread the rank's, and waits for its first turn.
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
