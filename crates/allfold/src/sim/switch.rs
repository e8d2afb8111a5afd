//! The aggregator in a simulated fabric's switches.

use std::future::poll_fn;
use std::task::Poll;

use allfold_backend_sim::{Job, Runner, World};
use allfold_in_network::{Limits, QuotaTable, Server, Upstream};
use allfold_transport_core::Arm;

/// Starts it, if the fabric has one.
pub(super) fn spawn(world: &World, runner: &mut Runner) {
    if let Some(serve) = server(world, &Job::default()) {
        runner.spawn_background(world.ranks(), serve);
    }
}

/// The task that serves one `job`.
pub(super) fn server(world: &World, job: &Job) -> Option<impl Future<Output = ()> + use<>> {
    let switch = world.fabric().switch.clone()?;
    let mut limits = Limits::default();
    (limits.groups, limits.streaming_trees) = (switch.groups, switch.streaming_trees);
    (limits.low_latency_bytes, limits.slots) = (switch.low_latency_bytes, switch.slots);
    (limits.data_types, limits.operators) = (switch.data_types, switch.operators);
    // It stands for all the switches of a tree.
    limits.memory_bytes = usize::MAX;
    let transport = Box::new(world.transport_in(job, job.size(world)));
    let mut server = Server::new(transport, Upstream::None, QuotaTable::new(limits), 0);
    Some(poll_fn(move |context| {
        while server.progress() || server.arm(context.waker()) == Arm::WorkPending {}
        Poll::Pending
    }))
}
