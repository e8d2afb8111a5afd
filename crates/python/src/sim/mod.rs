//! Python functions as the ranks of a simulation.
//!
//! A plain function cannot be suspended, so each rank has a thread. The simulator polls a task
//! for it, which lets that thread run until it would wait. `handoff.rs` switches between them.
//! `thread.rs` has what a rank's thread calls, and `fault.rs` is `allfold.sim.Fault`.

mod fault;
mod thread;

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use allfold::Communicator;
use allfold::sim::Fabric;
use pyo3::prelude::*;
use pyo3::types::PyDict;

pub use self::fault::Fault;
pub use self::thread::{RankThread, inject, sleep};
use crate::Object;
use crate::error::{OrRaise, invalid};
use crate::handoff::{Handoff, answer_signals};
use crate::integer::{Integer, number};
use crate::options::{Scope, duration, parse};

/// Each rank takes a thread.
const MOST_RANKS: usize = 4096;
const MOST_FAULTS: usize = 1 << 20;
const MOST_FABRIC_BYTES: u64 = 1 << 20;

/// The ranks that have returned, each with its last process; the virtual seconds; the trace's digest.
type Outcome = (Vec<(usize, usize)>, f64, u64);

#[pyclass(frozen, module = "allfold._native")]
pub struct Simulation {
    plan: allfold::sim::Simulation,
    ranks: usize,
}

#[pymethods]
impl Simulation {
    #[new]
    fn new(
        ranks: Integer,
        seed: i128,
        faults: Object,
        fabric: Option<PathBuf>,
        ranks_per_node: Option<Integer>,
        time_limit: Option<f64>,
        options: &Bound<'_, PyDict>,
    ) -> PyResult<Self> {
        let ranks = number("the number of ranks", ranks)?;
        if !(1..=MOST_RANKS).contains(&ranks) {
            return Err(invalid(format_args!(
                "a simulation has 1 to {MOST_RANKS} ranks, not {ranks}"
            )));
        }
        let seed =
            seed.try_into().map_err(|_| invalid(format_args!("the seed cannot be {seed}")))?;
        // While every rank waits, only the simulator runs, and that can take long.
        let options = parse(options, Scope::Group)?.while_waiting(answer_signals);
        let mut plan = allfold::sim::Simulation::new(ranks).seed(seed).options(options);
        if let Some(name) = fabric {
            plan = plan.fabric(load(&name)?);
        }
        if let Some(count) = ranks_per_node {
            plan = plan.ranks_per_node(number("ranks_per_node", count)?);
        }
        if let Some(seconds) = time_limit {
            plan = plan.time_limit(duration("time_limit", seconds)?);
        }
        for (index, fault) in faults.try_iter()?.enumerate() {
            if index == MOST_FAULTS {
                return Err(invalid(format_args!(
                    "a simulation takes at most {MOST_FAULTS} faults"
                )));
            }
            plan = plan.fault(fault?.extract::<Fault>()?.0);
        }
        Ok(Self { plan, ranks })
    }

    /// Calls `start` with the rank and the handle of each process, to give it a thread and a number.
    /// A rank that restarts has a further process.
    fn run(&self, py: Python<'_>, start: Py<PyAny>) -> PyResult<Outcome> {
        let process = |comm: Communicator| {
            let handoff = Arc::new(Handoff::default());
            let arguments = (comm.rank(), RankThread(handoff.clone()));
            let started = Python::attach(|py| start.call1(py, arguments)?.extract::<usize>(py));
            let number = started.unwrap_or_else(|error| resume_unwind(Box::new(error)));
            let task = handoff.rank_task(comm, self.ranks);
            async move {
                task.await;
                number
            }
        };
        let run = || self.plan.run(process);
        let report = match py.detach(|| catch_unwind(AssertUnwindSafe(run))) {
            Ok(report) => report.or_raise()?,
            // The run unwinds with what a signal handler, or `start`, has raised.
            Err(payload) => return Err(*payload.downcast().unwrap_or_else(|it| resume_unwind(it))),
        };
        let returned = report.by_rank().map(|(rank, &process)| (rank, process)).collect();
        Ok((returned, report.elapsed.as_secs_f64(), report.trace_digest))
    }
}

/// A file, or else a preset.
fn load(name: &Path) -> PyResult<Fabric> {
    if !name.is_file() {
        let preset = Fabric::preset(&name.to_string_lossy());
        return preset.map_err(|error| invalid(format_args!("no file has that name, and {error}")));
    }
    let refuse =
        |cause: &dyn std::fmt::Display| invalid(format_args!("{}, {cause}", name.display()));
    if name.metadata().is_ok_and(|file| file.len() > MOST_FABRIC_BYTES) {
        return Err(refuse(&"it is longer than 1 MiB"));
    }
    let text = std::fs::read_to_string(name).map_err(|error| refuse(&error))?;
    Fabric::from_toml(&text).map_err(|error| refuse(&error))
}
