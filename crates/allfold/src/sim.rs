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
//! Rank code must use the async calls, and may await nothing that depends on real time or I/O.

use std::cell::RefCell;
use std::future::poll_fn;
use std::ops::ControlFlow;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

pub use allfold_backend_sim::{Fabric, LinkModel};
use allfold_backend_sim::{Noise, Runner, World};
use allfold_collectives::{Driver, Parts, Placement, Progress, Topology};
use allfold_reduce::HostCompute;
use allfold_transport_core::{Error, ErrorKind, Result};

use crate::communicator::Communicator;
use crate::options::{Options, Settings, invalid};

/// The most ranks that a simulation takes.
pub const MAX_RANKS: usize = 1 << 16;

/// A simulated job, ready to [`run`](Self::run).
#[derive(Debug, Clone)]
#[must_use]
pub struct Simulation {
    ranks: usize,
    seed: u64,
    fabric: Fabric,
    noise: Noise,
    options: Options,
}

/// What a simulation did.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report<T> {
    /// What each rank's code returned, in rank order.
    pub results: Vec<T>,
    /// The virtual time at which the last rank returned.
    pub elapsed: Duration,
    /// A hash of every event on the fabric. Two runs with the same one went the same way.
    pub trace_digest: u64,
    /// The payload bytes that each rank sent.
    pub bytes_sent: Vec<u64>,
}

impl Simulation {
    /// `ranks` ranks, each on a node of its own, with seed 0.
    pub fn new(ranks: usize) -> Self {
        let (fabric, noise, options) = Default::default();
        Self { ranks, seed: 0, fabric, noise, options }
    }

    /// Sets the seed that decides every delay, refusal and order of events.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Sets the cluster's links and its ranks per node.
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

    /// Runs `rank_code` once for each rank, until all have returned. A rank's panic is passed on.
    ///
    /// Fails if the simulation is ill-formed, or if a rank awaits something that can never happen.
    pub fn run<F>(&self, mut rank_code: impl FnMut(Communicator) -> F) -> Result<Report<F::Output>>
    where
        F: Future + 'static,
    {
        let Self { ranks, seed, .. } = *self;
        if !(1..=MAX_RANKS).contains(&ranks) {
            return Err(invalid(format!("a simulation has 1 to {MAX_RANKS} ranks, not {ranks}")));
        }
        self.fabric.validate()?;
        let settings = self.options.resolve_without_environment()?;
        let world = World::new(ranks, self.fabric.clone(), self.noise, seed);
        let mut runner = Runner::new(&world);
        let returned = Rc::new(RefCell::new(Vec::with_capacity(ranks)));
        for rank in 0..ranks {
            let (comm, progress) = self.communicator(&world, rank, &settings)?;
            runner.spawn(rank, drive(progress, world.clone()));
            let (code, returned) = (rank_code(comm), returned.clone());
            runner.spawn(rank, async move {
                let result = code.await;
                returned.borrow_mut().push((rank, result));
            });
        }
        let _ = runner.run_until(|| returned.borrow().len() == ranks);

        let mut returned = returned.take();
        returned.sort_by_key(|(rank, _)| *rank);
        if returned.len() < ranks {
            let is_stuck = |rank: &usize| returned.binary_search_by_key(rank, |(r, _)| *r).is_err();
            let stuck: Vec<_> = (0..ranks).filter(is_stuck).collect();
            let message = format!(
                "with seed {seed}, rank {} awaits something that never happens in the simulation",
                stuck[0]
            );
            return Err(Error::new(ErrorKind::Deadline, message).blaming(stuck));
        }
        Ok(Report {
            results: returned.into_iter().map(|(_, result)| result).collect(),
            elapsed: world.now(),
            trace_digest: world.trace_digest(),
            bytes_sent: (0..ranks).map(|rank| world.traffic(rank).bytes).collect(),
        })
    }

    fn communicator(
        &self,
        world: &World,
        rank: usize,
        settings: &Settings,
    ) -> Result<(Communicator, Progress)> {
        let Self { ranks, fabric, .. } = self;
        let placement = Placement::blocks(*ranks, fabric.ranks_per_node);
        let topology = Topology::new(placement, fabric.link_facts(true), fabric.link_facts(false));
        let spec = settings.world(rank, topology);
        spec.check()?;
        let (driver, group, progress) = Driver::with_task(Parts {
            transport: Box::new(world.transport(rank)),
            compute: Box::new(HostCompute),
            clock: world.clock(),
            host: settings.host(),
            world: spec.clone(),
        });
        Ok((Communicator::new(Arc::new(driver), group, spec, "sim"), progress))
    }
}

/// Does for one rank what the progress thread does in a process.
async fn drive(mut progress: Progress, world: World) {
    let mut alarm = None;
    poll_fn(|context| {
        let ControlFlow::Continue(come_back) = progress.poll(context.waker()) else {
            return Poll::Ready(());
        };
        // An alarm cannot be cancelled, so a new one is set only if it is the next to ring.
        alarm = alarm.filter(|&alarm| alarm > world.now());
        if let Some(come_back) = come_back.filter(|&time| alarm.is_none_or(|alarm| time < alarm)) {
            world.wake_at(come_back, context.waker().clone());
            alarm = Some(come_back);
        }
        Poll::Pending
    })
    .await;
}
