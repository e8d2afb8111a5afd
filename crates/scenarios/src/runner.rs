//! Runs a scenario on the simulator, and has it judged.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;

use allfold::sim::{Fabric, Simulation, sleep};
use allfold::{LogLevel, Options};
use futures_lite::FutureExt;

use crate::history::History;
use crate::oracle::judge;
use crate::rank::{Injected, Rank};
use crate::run::Run;
use crate::scenario::Scenario;

impl Scenario {
    /// Runs the job on this thread. A panic within it counts as a violation.
    pub fn run(self) -> Run {
        self.run_with(|simulation| simulation)
    }

    /// The same run, with its [`trace`](Run::trace).
    pub fn run_traced(self) -> Run {
        self.run_with(Simulation::record_trace)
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
