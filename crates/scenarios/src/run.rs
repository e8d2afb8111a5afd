//! Runs a scenario, and tells what happened.

use std::cell::RefCell;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::time::Duration;

use allfold::sim::{Fabric, Simulation, TraceEvent, sleep};
use allfold::{Error, LogLevel, Options};
use futures_lite::FutureExt;

use crate::history::{Entry, History};
use crate::oracle::{Verdict, judge};
use crate::rank::{Injected, Rank};
use crate::scenario::Scenario;

/// What came of a [`Scenario`]. It prints as the scenario and what each rank got.
#[derive(Debug)]
pub struct Run {
    pub(crate) scenario: Rc<Scenario>,
    pub(crate) histories: Vec<History>,
    /// The ranks that a fault stopped for good.
    pub(crate) stopped: Vec<usize>,
    /// When each fault began, if it did.
    pub(crate) fault_times: Vec<Option<Duration>>,
    /// Why the simulation itself did not end well.
    pub(crate) simulation_error: Option<String>,
    /// The mismatch that a group ended with, if no call had returned it.
    pub(crate) late_mismatch: Option<Error>,
    pub(crate) verdict: Verdict,
    /// A hash of every event on the fabric.
    pub trace_digest: u64,
    /// Those events, after [`Scenario::run_traced`].
    pub trace: Vec<TraceEvent>,
}

/// One call of one rank.
#[derive(Debug)]
pub struct Span<'a> {
    /// The rank, in the job.
    pub rank: usize,
    /// The call, in words.
    pub name: String,
    /// When it was made.
    pub began: Duration,
    /// When the rank saw it end, if it did.
    pub ended: Option<Duration>,
    /// Why it failed.
    pub error: Option<&'a Error>,
}

impl Scenario {
    /// Runs the job on this thread. A panic within it counts as a violation.
    pub fn run(self) -> Run {
        self.run_with(|simulation| simulation)
    }

    /// The same run, with its [`trace`](Run::trace).
    pub fn run_traced(self) -> Run {
        self.run_with(Simulation::record_trace)
    }

    /// A rank that has not finished by then hangs.
    pub(crate) fn time_limit(&self) -> Duration {
        200 * self.timeout
    }

    fn run_with(self, adapt: impl FnOnce(Simulation) -> Simulation) -> Run {
        let mut fabric = Fabric::default();
        fabric.ranks_per_node = self.ranks_per_node;
        fabric.has_gpu_direct = true;
        fabric.switch = Some(Default::default());
        fabric.within_node.max_payload = self.frame_bytes;
        fabric.between_nodes.max_payload = self.frame_bytes;
        let options = Options::default().timeout(self.timeout).log(LogLevel::Off);
        let simulation = Simulation::new(self.ranks).seed(self.noise_seed).fabric(fabric);
        let simulation =
            adapt(simulation.options(options).threads(self.has_threads).keep_mismatch());

        let scenario = Rc::new(self);
        let histories: Vec<Rc<RefCell<History>>> =
            (0..scenario.ranks).map(|_| Rc::default()).collect();
        let injected = Injected::default();
        let simulate = || {
            simulation.run(|comm| {
                let (rank, scenario) = (comm.rank(), scenario.clone());
                // A hang ends here, and not at the simulation's limit, so that it has a trace.
                let hang = sleep(scenario.time_limit());
                let (history, injected) = (histories[rank].clone(), injected.clone());
                Rank { scenario, rank, history, injected, gpu: None }.run(comm).or(hang)
            })
        };
        // Stalls are the point here, so their warnings are noise.
        let ended = tracing::dispatcher::with_default(&tracing::Dispatch::none(), || {
            catch_unwind(AssertUnwindSafe(simulate))
        });
        let mut histories: Vec<_> = histories.iter().map(|history| history.take()).collect();
        histories.iter_mut().for_each(History::check_returned_buffers);
        let (stopped, verdict, simulation_error, late_mismatch, trace_digest, trace) =
            Default::default();
        let mut run = Run {
            fault_times: vec![None; scenario.faults.len()],
            scenario,
            histories,
            stopped,
            verdict,
            simulation_error,
            late_mismatch,
            trace_digest,
            trace,
        };
        match ended {
            Ok(Ok(report)) => {
                let mut times = report.fault_times.into_iter();
                for (fault, aborted_at) in injected.take() {
                    run.fault_times[fault] = aborted_at.or_else(|| times.next().flatten());
                }
                (run.stopped, run.trace) = (report.stopped, report.trace);
                (run.trace_digest, run.late_mismatch) = (report.trace_digest, report.mismatch);
            }
            Ok(Err(error)) => run.simulation_error = Some(error.to_string()),
            Err(panic) => {
                let text = panic.downcast_ref::<String>().map(String::as_str);
                let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
                run.simulation_error = Some(format!("a panic: {text}"));
            }
        }
        run.verdict = judge(&run);
        run
    }
}

impl Run {
    /// The scenario that was run.
    pub fn scenario(&self) -> &Scenario {
        &self.scenario
    }

    /// The first thing that allfold got wrong in this run.
    pub fn violation(&self) -> Option<String> {
        self.verdict.violation.clone()
    }

    /// Every call of every rank.
    pub fn spans(&self) -> impl Iterator<Item = Span<'_>> {
        self.histories.iter().enumerate().flat_map(move |(rank, history)| {
            history.entries.iter().map(move |entry @ Entry { began, ended, .. }| Span {
                rank,
                name: self.name(entry),
                began: *began,
                ended: ended.as_ref().map(|(time, _)| *time),
                error: ended.as_ref().and_then(|(_, error)| error.as_ref()),
            })
        })
    }

    pub(crate) fn name(&self, entry: &Entry) -> String {
        entry.step.map_or("a successor's call".to_owned(), |number| {
            let step = &self.scenario.steps[number];
            format!("step {number} on g{}: {}", step.group, step.action)
        })
    }
}

impl fmt::Display for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.scenario)?;
        for (number, time) in self.fault_times.iter().enumerate() {
            time.iter().try_for_each(|time| writeln!(f, "fault {number} began at {time:?}"))?;
        }
        for (rank, history) in self.histories.iter().enumerate() {
            let ended = history.entries.iter().filter_map(|entry| entry.ended.as_ref());
            let successes = ended.filter(|(_, error)| error.is_none()).count();
            let status = match history.finished_at.is_some() {
                _ if self.stopped.contains(&rank) => ", stopped by a fault",
                true => "",
                false => ", never finished",
            };
            writeln!(
                f,
                "rank {rank}: {successes} of {} calls succeeded{status}",
                history.entries.len()
            )?;
            for entry in &history.entries {
                if let Some((time, Some(error))) = &entry.ended {
                    let (name, culprits) = (self.name(entry), error.culprits());
                    writeln!(f, "  at {time:?}, {name}: culprits {culprits:?}, {error:?}")?;
                }
            }
            for (time, result) in history.shrinks.iter().filter_map(|shrink| shrink.ended.as_ref())
            {
                match result {
                    Ok(it) => writeln!(f, "  at {time:?}, went on with ranks {:?}", it.members),
                    Err(error) => writeln!(f, "  at {time:?}, did not go on: {error:?}"),
                }?;
            }
        }
        self.verdict.exemptions.iter().try_for_each(|it| writeln!(f, "exemption: {}", it.name()))
    }
}
