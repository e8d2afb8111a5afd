//! A rank that is this process, and makes blocking calls.

use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use allfold::{Communicator, Launch, Op, SymmetricHeap};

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
    finish(sweep::run::<Live>(&comm, plan))
}

/// Runs work that uses no rig but [`Live`].
pub fn finish<T>(work: impl Future<Output = T>) -> T {
    match pin!(work).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(outcome) => outcome,
        Poll::Pending => unreachable!("a live rig never suspends"),
    }
}

pub struct Live;

impl Rig for Live {
    const SIMULATED: bool = false;

    async fn time(
        comm: &Communicator,
        part: &Part,
        buffers: &mut Buffers,
        times: u64,
    ) -> Result<Duration> {
        if let Some(transfer) = buffers.transfer(part) {
            let start = Instant::now();
            transfer.repeat(times)?;
            return Ok(start.elapsed());
        }
        let (element, (input, output)) = (buffers.element, buffers.pair(part));
        let start = Instant::now();
        with_type!(element, T => part.repeat::<T>(comm, cast_slice(input), cast_slice_mut(output), times))?;
        Ok(start.elapsed())
    }

    async fn barrier(comm: &Communicator) -> Result {
        Ok(comm.barrier()?)
    }

    async fn open_heap(comm: &Communicator, bytes: usize) -> Result<SymmetricHeap> {
        Ok(comm.symmetric_heap(bytes)?)
    }

    async fn close_heap(heap: SymmetricHeap) -> Result {
        Ok(heap.close()?)
    }

    async fn combine(comm: &Communicator, value: u64, op: Op) -> Result<u64> {
        let mut values = [value];
        comm.all_reduce(&mut values[..], op)?;
        Ok(values[0])
    }
}
