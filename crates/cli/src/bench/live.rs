//! A rank that is this process, and makes blocking calls.

use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use allfold::{Communicator, Launch, Op};

use bytemuck::{cast_slice, cast_slice_mut};

use super::buffers::Buffers;
use super::part::Part;
use super::plan::Plan;
use super::rig::Rig;
use super::sweep;
use super::types::with_type;
use crate::failure::Result;
use crate::machine;

pub fn run(plan: &Plan) -> Result {
    // Before joining, so that the library's threads and memory follow. A job that spans hosts is
    // left to its launcher: two of its "hosts" may be containers on the same cores.
    if let Some(launch) = Launch::from_env()?.filter(Launch::is_local) {
        machine::pin(launch.rank, launch.size);
    }
    let comm = Communicator::join(&plan.options)?;
    match pin!(sweep::run::<Live>(&comm, plan)).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(outcome) => outcome,
        Poll::Pending => unreachable!("a live rig never suspends"),
    }
}

struct Live;

impl Rig for Live {
    const SIMULATED: bool = false;

    async fn time(
        comm: &Communicator,
        part: &Part,
        buffers: &mut Buffers,
        times: u64,
    ) -> Result<Duration> {
        let (element, (input, output)) = (buffers.element, buffers.pair(part));
        let start = Instant::now();
        with_type!(element, T => part.repeat::<T>(comm, cast_slice(input), cast_slice_mut(output), times))?;
        Ok(start.elapsed())
    }

    async fn barrier(comm: &Communicator) -> Result {
        Ok(comm.barrier()?)
    }

    async fn combine(comm: &Communicator, value: u64, op: Op) -> Result<u64> {
        let mut values = [value];
        comm.all_reduce(&mut values[..], op)?;
        Ok(values[0])
    }
}
