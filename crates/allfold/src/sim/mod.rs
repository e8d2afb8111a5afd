//! Runs your rank code on a simulated cluster, from an ordinary test.
//!
//! The real executor moves real data, over links that delay, reorder and refuse as a seed decides.
//! Time is virtual, everything runs on the calling thread, and the same seed gives the same run.
//!
//! ```
//! use allfold::Op;
//! use allfold::sim::Simulation;
//!
//! for seed in 0..10 {
//!     let report = Simulation::new(5).seed(seed).run(|comm| async move {
//!         comm.all_reduce_async(vec![comm.rank() as u32; 3], Op::Sum).await.unwrap()
//!     })?;
//!     assert_eq!(report.results, vec![vec![10; 3]; 5], "seed {seed}");
//! }
//! # Ok::<(), allfold::Error>(())
//! ```
//!
//! Rank code must use the async calls, and may await nothing that depends on real time or I/O. It
//! can [`sleep`] in virtual time, and a [`Fault`] shows how it copes with trouble:
//!
//! ```
//! use allfold::Op;
//! use allfold::sim::{Fault, Simulation};
//!
//! let report = Simulation::new(4).fault(Fault::crash(2)).run(|comm| async move {
//!     comm.all_reduce_async(vec![1.0f32; 8], Op::Sum).await.unwrap_err().error
//! })?;
//! assert_eq!(report.stopped, [2]);
//! assert!(report.results.iter().all(|error| error.blamed() == [2]));
//! # Ok::<(), allfold::Error>(())
//! ```

// `current` is what rank code can ask, and `report` has the results. `compute`, `gpu` and `switch`
// stand in for hardware, and `timing` times one collective without its data. `job` makes the ranks,
// and with `growth` a group takes in those that wait in the `lobby` after a restart.
mod compute;
mod current;
mod gpu;
mod growth;
#[cfg(test)]
mod growth_tests;
mod job;
mod lobby;
#[cfg(test)]
mod reducer_tests;
mod report;
#[cfg(test)]
mod routing_tests;
mod switch;
mod timing;

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

pub use allfold_backend_sim::{Fabric, Fault};
#[doc(hidden)]
pub use allfold_backend_sim::{LinkModel, SwitchModel, TraceEvent, TraceKind};
use allfold_backend_sim::{Noise, Outcome, Runner, World};
use allfold_bootstrap::{Options, Settings, invalid};
use allfold_collectives::{GroupSpec, Placement};
use allfold_transport_core::{Error, ErrorKind, Result};

pub use self::current::{inject, now, sleep};
pub use self::gpu::{Gpu, GpuBuffer, Graph, Stream};
use self::growth::SimOrigin;
use self::job::Job;
use self::lobby::Lobby;
pub use self::report::Report;
pub use self::timing::Timing;
use crate::communicator::Communicator;

const MAX_RANKS: usize = 1 << 16;
/// The virtual time in which groups compare their last calls, once all ranks have returned.
const SHUTDOWN_TIME: Duration = Duration::from_secs(2);
const DEFAULT_TIME_LIMIT: Duration = Duration::from_secs(24 * 60 * 60);

/// A simulated job, ready to [`run`](Self::run).
#[derive(Debug, Clone)]
#[must_use]
pub struct Simulation {
    ranks: usize,
    seed: u64,
    fabric: Fabric,
    noise: Noise,
    options: Options,
    faults: Vec<Fault>,
    time_limit: Duration,
    records_trace: bool,
    has_threads: bool,
    late_mismatch: LateMismatch,
}

/// What becomes of a mismatch that is found only when its group ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum LateMismatch {
    Fails,
    IsReported,
    /// The run stops before its groups end.
    Skipped,
}

impl Simulation {
    /// `ranks` ranks, up to 65,536, each on a node of its own, with seed 0.
    pub fn new(ranks: usize) -> Self {
        let (fabric, noise, options, faults, records_trace, has_threads) = Default::default();
        let (time_limit, late_mismatch) = (DEFAULT_TIME_LIMIT, LateMismatch::Fails);
        Self {
            ranks,
            seed: 0,
            fabric,
            noise,
            options,
            faults,
            time_limit,
            records_trace,
            has_threads,
            late_mismatch,
        }
    }

    /// Sets the seed that decides every delay, refusal and order of events.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Sets the cluster's links and its ranks per node. To change the latter, call
    /// [`ranks_per_node`](Self::ranks_per_node) after this.
    pub fn fabric(self, fabric: Fabric) -> Self {
        Self { fabric, ..self }
    }

    /// Puts this many consecutive ranks on each node, where they share memory.
    pub fn ranks_per_node(mut self, ranks: usize) -> Self {
        self.fabric.ranks_per_node = ranks;
        self
    }

    /// Sets the group's options. No `ALLFOLD_*` variable affects a simulation.
    pub fn options(self, options: Options) -> Self {
        Self { options, ..self }
    }

    /// Turns off the seeded delays and refusals, so that times follow from the fabric alone.
    pub fn quiet(self) -> Self {
        Self { noise: Noise::NONE, ..self }
    }

    /// Adds a fault. Rank code can add more with [`inject`].
    ///
    /// The number after the last rank names the fabric's switch.
    pub fn fault(mut self, fault: Fault) -> Self {
        self.faults.push(fault);
        self
    }

    /// Sets the virtual time after which a run counts as hung. The default is a day.
    pub fn time_limit(self, time_limit: Duration) -> Self {
        Self { time_limit, ..self }
    }

    /// Keeps every event on the fabric, for `Report::trace`.
    #[doc(hidden)]
    pub fn record_trace(self) -> Self {
        Self { records_trace: true, ..self }
    }

    /// Runs each rank's real progress thread, and lets rank code block within `spawn_thread`.
    #[doc(hidden)]
    pub fn threads(self, has_threads: bool) -> Self {
        Self { has_threads, ..self }
    }

    /// Keeps a mismatch that no call has returned from failing the run, and puts it in
    /// `Report::mismatch`.
    #[doc(hidden)]
    pub fn keep_mismatch(self) -> Self {
        Self { late_mismatch: LateMismatch::IsReported, ..self }
    }

    /// Runs `rank_code` once for each rank, until each has returned or a fault has stopped it for
    /// good. A rank's panic is passed on. After a crash that [lasts](Fault::lasting) only a while, it
    /// runs again for that rank if [`grow_async`](Communicator::grow_async) admits it.
    ///
    /// Fails if the simulation is ill-formed, if a rank awaits something that can never happen, at
    /// the [`time_limit`](Self::time_limit), or if a group ends with a mismatch that no call has
    /// returned.
    pub fn run<F>(&self, rank_code: impl FnMut(Communicator) -> F) -> Result<Report<F::Output>>
    where
        F: Future + 'static,
    {
        self.run_with_switch(switch::spawn, rank_code)
    }

    fn run_with_switch<F: Future + 'static>(
        &self,
        spawn_switch: impl FnOnce(&World, &mut Runner),
        mut rank_code: impl FnMut(Communicator) -> F,
    ) -> Result<Report<F::Output>> {
        let Self { ranks, seed, .. } = *self;
        let settings = self.settings()?;
        let world = World::new(ranks, self.fabric.clone(), self.noise, seed);
        let _entered = current::Entered::new(&world, seed);
        if self.records_trace {
            world.record_trace();
        }
        let mut runner = Runner::new(&world);
        runner.set_time_limit(self.time_limit);
        spawn_switch(&world, &mut runner);
        let returned = Rc::new(RefCell::new(Vec::from_iter((0..ranks).map(|_| None))));
        let job = Arc::new(Job::first(&world, self.has_threads.then_some(seed)));
        let lobby = Lobby::new(&job, settings);
        let mut spawn = |runner: &mut Runner, rank: usize, process, comm| {
            let (code, returned) = (rank_code(comm), returned.clone());
            let (world, lobby) = (world.clone(), lobby.clone());
            runner.spawn(process, async move {
                let result = code.await;
                // A fault may have begun within this very poll.
                if !world.has_stopped(process) {
                    returned.borrow_mut()[rank] = Some(result);
                    lobby.note_exit(rank);
                }
            });
        };
        for rank in 0..ranks {
            let (job, settings, lobby) =
                (job.clone(), lobby.settings.clone(), Arc::downgrade(&lobby));
            let origin = SimOrigin { lobby, job, rank, launch_rank: Some(rank as u32), settings };
            let comm = origin.communicator(&[])?;
            if !self.has_threads {
                runner.adopt_spawned();
            }
            spawn(&mut runner, rank, rank, comm);
        }
        self.faults.iter().for_each(|fault| world.add_fault(fault.clone()));

        // The latest process of each rank whose code has begun.
        let mut processes = Vec::from_iter(0..ranks);
        let is_running = |processes: &[usize], rank: usize| {
            returned.borrow()[rank].is_none() && !world.has_stopped(processes[rank])
        };
        let (outcome, first_running) = loop {
            let mut first_running = 0;
            let outcome = runner.run_until(|| {
                lobby.settings.while_waiting.inspect(|hook| hook());
                let running = (first_running..ranks).find(|&rank| is_running(&processes, rank));
                first_running = running.unwrap_or(ranks);
                first_running == ranks || lobby.has_admitted()
            });
            if !lobby.has_admitted() {
                break (outcome, first_running);
            }
            for (process, comm) in lobby.take_admitted() {
                let rank = world.first_rank(process);
                processes[rank] = process;
                spawn(&mut runner, rank, process, comm);
            }
        };
        if outcome != Outcome::Done {
            let problem = match outcome {
                Outcome::TimedOut => {
                    format!("is still running at the time limit of {:?}", self.time_limit)
                }
                _ => "awaits something that never happens in the simulation".to_owned(),
            };
            let message = format!("with seed {seed}, rank {first_running} {problem}");
            let running = (0..ranks).filter(|&rank| is_running(&processes, rank));
            return Err(Error::new(ErrorKind::Deadline, message).blaming(running));
        }
        let returned = returned.take();
        let mut report = Report {
            stopped: (0..ranks).filter(|&rank| returned[rank].is_none()).collect(),
            results: returned.into_iter().flatten().collect(),
            fault_times: world.fault_times(),
            elapsed: world.now(),
            trace_digest: world.trace_digest(),
            trace: world.take_trace(),
            bytes_sent: (0..ranks).map(|rank| world.traffic(rank).bytes).collect(),
            mismatch: None,
        };
        if self.late_mismatch != LateMismatch::Skipped {
            let has_returned = |process| {
                let rank = world.first_rank(process);
                processes[rank] == process && report.result(rank).is_some()
            };
            let jobs = lobby.jobs();
            jobs.iter().for_each(|job| job.end_groups(has_returned));
            runner.set_time_limit(world.now().saturating_add(SHUTDOWN_TIME));
            _ = runner.run();
            report.mismatch = jobs.iter().find_map(|job| job.missed_mismatch(has_returned));
        }
        match report.mismatch.clone().filter(|_| self.late_mismatch == LateMismatch::Fails) {
            Some(mismatch) => Err(mismatch.within(format_args!("with seed {seed}"))),
            None => Ok(report),
        }
    }

    /// The group's settings, unless the simulation is ill-formed.
    fn settings(&self) -> Result<Settings> {
        let ranks = self.ranks;
        if !(1..=MAX_RANKS).contains(&ranks) {
            return Err(invalid(format!("a simulation has 1 to {MAX_RANKS} ranks, not {ranks}")));
        }
        self.fabric.validate()?;
        let peers = ranks + usize::from(self.fabric.switch.is_some());
        self.faults.iter().try_for_each(|fault| fault.validate(peers))?;
        self.options.resolve_without_environment()
    }

    fn group_spec(&self, rank: usize, settings: &Settings) -> Result<GroupSpec> {
        let placement = Placement::blocks(self.ranks, self.fabric.ranks_per_node);
        job::group_spec(&self.fabric, placement, rank, settings)
    }
}
