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
// stand in for hardware, and `timing` times one collective without its data.
mod compute;
mod current;
mod gpu;
#[cfg(test)]
mod reducer_tests;
mod report;
#[cfg(test)]
mod routing_tests;
mod switch;
mod timing;

use std::cell::RefCell;
use std::future::poll_fn;
use std::ops::ControlFlow;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

pub use allfold_backend_sim::{Fabric, Fault};
#[doc(hidden)]
pub use allfold_backend_sim::{LinkModel, SwitchModel, TraceEvent, TraceKind};
use allfold_backend_sim::{Noise, Outcome, Runner, Transports, World};
use allfold_bootstrap::{Options, Router, Settings, invalid};
use allfold_collectives::{GroupSpec, Placement, Topology};
use allfold_engine::{Driver, Mismatches, Parts, ProgressTask};
use allfold_transport_core::{Error, ErrorKind, Peer, Result, Transport};

use self::compute::SimCompute;
pub use self::current::{inject, now, sleep};
pub use self::gpu::{Gpu, GpuBuffer, Stream};
pub use self::report::Report;
pub use self::timing::Timing;
use crate::communicator::{Communicator, env_of, world_of};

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
    /// good. A rank's panic is passed on.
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
        let (mismatches, mut drivers) = (Arc::default(), Vec::new());
        for rank in 0..ranks {
            let comm = self.communicator((&world, &mut runner), rank, &settings, &mismatches)?;
            drivers.push(Arc::downgrade(&comm.driver));
            let (code, returned, world) = (rank_code(comm), returned.clone(), world.clone());
            runner.spawn(rank, async move {
                let result = code.await;
                // A fault may have begun within this very poll.
                if !world.has_stopped(rank) {
                    returned.borrow_mut()[rank] = Some(result);
                }
            });
        }
        self.faults.iter().for_each(|fault| world.add_fault(fault.clone()));
        let is_running =
            |&rank: &usize| returned.borrow()[rank].is_none() && !world.has_stopped(rank);
        let mut first_running = 0;
        let outcome = runner.run_until(|| {
            settings.while_waiting.inspect(|hook| hook());
            first_running = (first_running..ranks).find(is_running).unwrap_or(ranks);
            first_running == ranks
        });
        if outcome != Outcome::Done {
            let problem = match outcome {
                Outcome::TimedOut => {
                    format!("is still running at the time limit of {:?}", self.time_limit)
                }
                _ => "awaits something that never happens in the simulation".to_owned(),
            };
            let message = format!("with seed {seed}, rank {first_running} {problem}");
            return Err(
                Error::new(ErrorKind::Deadline, message).blaming((0..ranks).filter(is_running))
            );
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
            // A rank may have returned its communicator, or leaked it.
            let kept = report.by_rank().filter_map(|(rank, _)| drivers[rank].upgrade());
            kept.for_each(|driver| driver.end_groups());
            runner.set_time_limit(world.now().saturating_add(SHUTDOWN_TIME));
            _ = runner.run();
            report.mismatch = mismatches.first_missed(|rank| report.result(rank).is_some());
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
        let Self { ranks, fabric, .. } = self;
        let placement = Placement::blocks(*ranks, fabric.ranks_per_node);
        let topology = Topology::new(placement, fabric.link_facts(true), fabric.link_facts(false));
        let spec = world_of(settings, rank, topology);
        spec.check()?;
        Ok(spec)
    }

    fn communicator(
        &self,
        (world, runner): (&World, &mut Runner),
        rank: usize,
        settings: &Settings,
        mismatches: &Arc<Mismatches>,
    ) -> Result<Communicator> {
        let spec = self.group_spec(rank, settings)?;
        let mut env = env_of(settings);
        env.mismatches = mismatches.clone();
        env.no_aggregator = env.no_aggregator.filter(|_| self.fabric.switch.is_none());
        let mut parts = Parts {
            transport: transport(world, rank)?,
            compute: Box::new(SimCompute(world.clone())),
            clock: world.clock(),
            env,
            world: spec.clone(),
        };
        let (driver, group) = if self.has_threads {
            parts.env.oversubscribed = (self.seed ^ rank as u64).is_multiple_of(3);
            Driver::with_scheduler(parts, world.scheduler(rank))?
        } else {
            let (driver, group, progress) = Driver::with_task(parts);
            runner.spawn_background(rank, drive(progress, world.clone()));
            (driver, group)
        };
        let origin = allfold_bootstrap::growth::Origin::without_rendezvous(settings.clone(), rank);
        Ok(Communicator::new(Arc::new(driver), group, spec, "sim", origin.into()))
    }
}

/// Joins a rank's links with the routers that start-up would put between its back ends.
fn transport(world: &World, rank: usize) -> Result<Box<dyn Transport>> {
    let Transports { main, node, switch } = world.transports(rank);
    let mut transport: Box<dyn Transport> = Box::new(main);
    if let Some((node, peers)) = node {
        transport = Box::new(Router::new(Box::new(node), transport, peers)?);
    }
    if let Some(switch) = switch {
        let peer = Peer(world.ranks() as u32);
        transport = Box::new(Router::beside(transport, Box::new(switch), peer)?);
    }
    Ok(transport)
}

/// Does for one rank what the progress thread does in a process.
async fn drive(mut progress: ProgressTask, world: World) {
    let mut timer = None;
    poll_fn(|context| {
        let ControlFlow::Continue(deadline) = progress.poll(context.waker()) else {
            return Poll::Ready(());
        };
        // A timer cannot be cancelled, so a new one is set only if it would fire first.
        timer = timer.filter(|&timer| timer > world.now());
        if let Some(deadline) = deadline.filter(|&time| timer.is_none_or(|timer| time < timer)) {
            world.wake_at(deadline, context.waker().clone());
            timer = Some(deadline);
        }
        Poll::Pending
    })
    .await;
}
