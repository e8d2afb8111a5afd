//! Makes the ranks of a simulated job, whether it is the first or has grown.

use std::future::poll_fn;
use std::ops::ControlFlow;
use std::sync::{Arc, Weak};
use std::task::Poll;

use allfold_backend_sim::{self as backend, Transports, World, spawn_task};
use allfold_bootstrap::{Router, Settings};
use allfold_collectives::{GroupSpec, Placement, Topology};
use allfold_engine::{Driver, Mismatches, Parts, ProgressTask};
use allfold_transport_core::{Error, Peer, Result, Transport};
use rustix_futex_sync::Mutex;

use super::Fabric;
use super::compute::SimCompute;
use crate::communicator::origin::JobOrigin;
use crate::communicator::{Communicator, env_of, world_of};

pub(super) struct Job {
    pub world: World,
    pub ranks: backend::Job,
    placement: Placement,
    /// The seed, if ranks run their real progress threads.
    threads: Option<u64>,
    mismatches: Arc<Mismatches>,
    /// Each with its process.
    drivers: Mutex<Vec<(usize, Weak<Driver>)>>,
}

impl Job {
    pub fn first(world: &World, threads: Option<u64>) -> Self {
        let placement = Placement::blocks(world.ranks(), world.fabric().ranks_per_node);
        let (ranks, mismatches, drivers) = Default::default();
        Self { world: world.clone(), ranks, placement, threads, mismatches, drivers }
    }

    /// Another job in the same world.
    pub fn of_processes(&self, processes: Vec<usize>) -> Self {
        let (world, size) = (self.world.clone(), processes.len());
        let (ranks, per_node) = (world.add_job(processes), world.fabric().ranks_per_node);
        let placement = Placement::table((0..size).map(|rank| ranks.first_rank(rank) / per_node));
        let (mismatches, drivers) = Default::default();
        Self { world, ranks, placement, threads: self.threads, mismatches, drivers }
    }

    pub fn communicator(
        &self,
        rank: usize,
        settings: &Settings,
        origin: JobOrigin,
    ) -> Result<Communicator> {
        let (world, process) = (&self.world, self.ranks.process(rank));
        let spec = group_spec(world.fabric(), self.placement.clone(), rank, settings)?;
        let mut env = env_of(settings);
        env.mismatches = self.mismatches.clone();
        env.no_aggregator = env.no_aggregator.filter(|_| world.fabric().switch.is_none());
        let mut parts = Parts {
            transport: transport(world, &self.ranks, rank)?,
            compute: Box::new(SimCompute(world.clone())),
            clock: world.clock(),
            env,
            world: spec.clone(),
        };
        let (driver, group) = if let Some(seed) = self.threads {
            parts.env.oversubscribed = (seed ^ rank as u64).is_multiple_of(3);
            Driver::with_scheduler(parts, world.scheduler(process))?
        } else {
            let (driver, group, progress) = Driver::with_task(parts);
            spawn_task(process, drive(progress, world.clone()));
            (driver, group)
        };
        let driver = Arc::new(driver);
        self.drivers.lock().push((process, Arc::downgrade(&driver)));
        Ok(Communicator::new(driver, group, spec, "sim", origin))
    }

    /// Ends the groups of each process that `has_returned`. It may have kept a communicator.
    pub fn end_groups(&self, has_returned: impl Fn(usize) -> bool) {
        let drivers = std::mem::take(&mut *self.drivers.lock()).into_iter();
        let kept = drivers.filter(|it| has_returned(it.0)).filter_map(|it| it.1.upgrade());
        kept.for_each(|driver| driver.end_groups());
    }

    /// The first mismatch that no call has returned, on a process that `has_returned`.
    pub fn missed_mismatch(&self, has_returned: impl Fn(usize) -> bool) -> Option<Error> {
        self.mismatches.first_missed(|rank| has_returned(self.ranks.process(rank)))
    }
}

pub(super) fn group_spec(
    fabric: &Fabric,
    placement: Placement,
    rank: usize,
    settings: &Settings,
) -> Result<GroupSpec> {
    let topology = Topology::new(placement, fabric.link_facts(true), fabric.link_facts(false));
    let spec = world_of(settings, rank, topology);
    spec.check()?;
    Ok(spec)
}

/// Joins a rank's links with the routers that start-up would put between its back ends.
pub(super) fn transport(
    world: &World,
    job: &backend::Job,
    rank: usize,
) -> Result<Box<dyn Transport>> {
    let Transports { main, node, switch } = world.transports(job, rank);
    let mut transport: Box<dyn Transport> = Box::new(main);
    if let Some((node, peers)) = node {
        transport = Box::new(Router::new(Box::new(node), transport, peers)?);
    }
    if let Some(switch) = switch {
        let peer = Peer(job.size(world) as u32);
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
