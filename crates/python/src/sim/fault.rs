//! `allfold.sim.Fault`.

use allfold::sim;
use pyo3::prelude::*;

use super::MOST_RANKS;
use crate::Object;
use crate::error::invalid;
use crate::integer::{Integer, number, numbers};
use crate::options::duration;

/// Something that goes wrong. It begins at once and never heals, unless you say otherwise.
#[pyclass(frozen, eq, from_py_object, module = "allfold.sim")]
#[derive(Clone, PartialEq)]
pub struct Fault(pub sim::Fault);

#[pymethods]
impl Fault {
    /// The rank is killed. With `lasting`, it then starts again as a newcomer.
    #[staticmethod]
    fn crash(rank: Integer) -> PyResult<Self> {
        Ok(Self(sim::Fault::crash(number("the rank", rank)?)))
    }

    /// Nothing of the rank runs, as after SIGSTOP.
    #[staticmethod]
    fn freeze(rank: Integer) -> PyResult<Self> {
        Ok(Self(sim::Fault::freeze(number("the rank", rank)?)))
    }

    /// The rank's own code does not run, but its calls in flight go on.
    #[staticmethod]
    fn straggler(rank: Integer) -> PyResult<Self> {
        Ok(Self(sim::Fault::straggler(number("the rank", rank)?)))
    }

    /// The rank resumes `delay` seconds late from each wait.
    #[staticmethod]
    fn slow(rank: Integer, delay: f64) -> PyResult<Self> {
        Ok(Self(sim::Fault::slow(number("the rank", rank)?, duration("the delay", delay)?)))
    }

    /// Every link between these ranks and the rest goes silent.
    #[staticmethod]
    fn partition(ranks: Object) -> PyResult<Self> {
        let ranks = numbers("a rank", ranks, MOST_RANKS)?;
        if ranks.len() > MOST_RANKS {
            return Err(invalid(format_args!("a partition lists at most {MOST_RANKS} ranks")));
        }
        Ok(Self(sim::Fault::partition(ranks)))
    }

    /// The link goes silent, and neither end is told.
    #[staticmethod]
    fn cut_link(rank: Integer, peer: Integer) -> PyResult<Self> {
        Ok(Self(sim::Fault::cut_link(number("the rank", rank)?, number("the peer", peer)?)))
    }

    /// The link ends, as when a connection is reset.
    #[staticmethod]
    fn break_link(rank: Integer, peer: Integer) -> PyResult<Self> {
        Ok(Self(sim::Fault::break_link(number("the rank", rank)?, number("the peer", peer)?)))
    }

    /// The link ends if it is first used while this lasts.
    #[staticmethod]
    fn refuse_connection(rank: Integer, peer: Integer) -> PyResult<Self> {
        let (rank, peer) = (number("the rank", rank)?, number("the peer", peer)?);
        Ok(Self(sim::Fault::refuse_connection(rank, peer)))
    }

    /// The rank finds no room on any link.
    #[staticmethod]
    fn refuse_sends(rank: Integer) -> PyResult<Self> {
        Ok(Self(sim::Fault::refuse_sends(number("the rank", rank)?)))
    }

    /// The rank cannot allocate memory that it shares with its node.
    #[staticmethod]
    fn refuse_memory(rank: Integer) -> PyResult<Self> {
        Ok(Self(sim::Fault::refuse_memory(number("the rank", rank)?)))
    }

    /// A fault of any kind among `ranks` ranks, within its rank's first `frames` frames.
    #[staticmethod]
    fn seeded(seed: u64, ranks: Integer, frames: Integer) -> PyResult<Self> {
        let (ranks, frames) = (number("ranks", ranks)?, number::<u64>("frames", frames)?);
        Ok(Self(sim::Fault::seeded(seed, ranks, frames.max(1))))
    }

    /// Begins at this virtual time, in seconds.
    fn at(&self, time: f64) -> PyResult<Self> {
        Ok(Self(self.0.clone().at(duration("the time", time)?)))
    }

    /// Begins once the rank that was named first has sent this many more frames.
    fn after_frames(&self, frames: Integer) -> PyResult<Self> {
        Ok(Self(self.0.clone().after_frames(number("frames", frames)?)))
    }

    /// Heals this many seconds after it began.
    fn lasting(&self, seconds: f64) -> PyResult<Self> {
        Ok(Self(self.0.clone().lasting(duration("the duration", seconds)?)))
    }

    fn __repr__(&self) -> String {
        format!("<Fault: {}>", self.0)
    }
}
