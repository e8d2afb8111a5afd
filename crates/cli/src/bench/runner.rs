//! What a sweep needs from a rank, whether it is real or simulated.

use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use allfold::{Communicator, Error, Op};
use bytemuck::{cast_slice, cast_slice_mut};

use super::bench_heap::Heap;
use super::buffers::Buffers;
use super::rank_call::RankCall;
use crate::failure::Result;
use crate::memory::{Allocator, Region, Span};
use crate::types::with_type;

/// Makes a sweep's calls. The methods are async for the simulator.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Runner {
    /// Makes blocking calls or puts calls on its stream, and never suspends.
    #[default]
    Live,
    /// As `Live`, but times the replays of a CUDA graph. The ranks meet before those, unless only one
    /// makes calls.
    Graph { meets: bool },
    /// Makes async calls and measures virtual time, which needs no repeating.
    Simulated,
}

impl Runner {
    /// Makes the call `times` times, and times just that.
    pub async fn time(
        self,
        comm: &Communicator,
        rank_call: &RankCall,
        buffers: &mut Buffers,
        times: u64,
    ) -> Result<Duration> {
        match self {
            Self::Live => return time_live(comm, rank_call, buffers, times),
            Self::Graph { meets } => return time_graph((comm, meets), rank_call, buffers, times),
            Self::Simulated => {}
        }
        let start = comm.now();
        if let Some(transfer) = buffers.transfer(rank_call) {
            // SAFETY: as below.
            unsafe { transfer.repeat_async(times) }.await?;
            return Ok(comm.now() - start);
        }
        let (data_type, (input, output)) = (buffers.element.data_type(), buffers.pair(rank_call));
        // SAFETY: the buffers stay borrowed until each call has ended. This future is dropped
        // early only when the simulation is over, and then no call advances again.
        let [input, output] = [input, output].map(|region| unsafe { region.raw(data_type) });
        for _ in 0..times {
            rank_call.once(comm, input, output).await?;
        }
        Ok(comm.now() - start)
    }

    pub async fn barrier(self, comm: &Communicator) -> Result {
        Ok(match self {
            Self::Live | Self::Graph { .. } => comm.barrier(),
            Self::Simulated => comm.barrier_async().await.map_err(Error::from),
        }?)
    }

    pub async fn open_heap(
        self,
        comm: &Communicator,
        memory: &Allocator,
        bytes: usize,
    ) -> Result<Heap> {
        match self {
            Self::Live | Self::Graph { .. } => Heap::open(comm, memory, bytes),
            Self::Simulated => Ok(Heap::Host(comm.symmetric_heap_async(bytes).await?.into())),
        }
    }

    pub async fn close_heap(self, heap: Heap) -> Result {
        match (self, heap) {
            (Self::Simulated, Heap::Host(heap)) => Ok(heap.close_async().await?),
            (_, heap) => heap.close(),
        }
    }

    /// Reduces one number over the ranks.
    pub async fn combine(self, comm: &Communicator, value: u64, op: Op) -> Result<u64> {
        if self == Self::Simulated {
            return Ok(comm.all_reduce_async(vec![value], op).await.map_err(Error::from)?[0]);
        }
        let mut values = [value];
        comm.all_reduce(&mut values[..], op)?;
        Ok(values[0])
    }
}

fn time_live(
    comm: &Communicator,
    rank_call: &RankCall,
    buffers: &mut Buffers,
    times: u64,
) -> Result<Duration> {
    if let Some(transfer) = buffers.transfer(rank_call) {
        let start = Instant::now();
        transfer.repeat(times)?;
        return Ok(start.elapsed());
    }
    let (element, pair) = (buffers.element, buffers.pair(rank_call));
    let start = Instant::now();
    match pair {
        (Region::Host(input), Region::Host(output)) => {
            with_type!(element, T => rank_call.repeat::<T>(comm, cast_slice(input), cast_slice_mut(output), times))?;
        }
        (input, output @ Region::Gpu(Span { gpu, .. }))
        | (input @ Region::Gpu(Span { gpu, .. }), output) => {
            // SAFETY: the buffers stay borrowed until the stream has passed every call.
            let [input, output] = [input, output].map(|it| unsafe { it.raw(element.data_type()) });
            gpu.run(rank_call.enqueue(comm, &gpu.stream, (input, output), times))?;
        }
    }
    Ok(start.elapsed())
}

fn time_graph(
    (comm, meets): (&Communicator, bool),
    rank_call: &RankCall,
    buffers: &mut Buffers,
    times: u64,
) -> Result<Duration> {
    if let Some(transfer) = buffers.transfer(rank_call) {
        return transfer.time_in_graph(comm, times);
    }
    let (data_type, (input, output)) = (buffers.element.data_type(), buffers.pair(rank_call));
    let ((Region::Gpu(Span { gpu, .. }), _) | (_, Region::Gpu(Span { gpu, .. }))) =
        (&input, &output)
    else {
        unreachable!("a graph needs GPU memory");
    };
    let gpu = *gpu;
    // SAFETY: the buffers stay borrowed until the graph is gone.
    let [input, output] = [input, output].map(|it| unsafe { it.raw(data_type) });
    let enqueue = |calls| {
        Ok(rank_call
            .enqueue(comm, &gpu.stream, (input, output), calls)
            .try_for_each(|it| it.map(drop))?)
    };
    gpu.time_in_graph((comm, times), enqueue, || Ok(if meets { comm.barrier() } else { Ok(()) }?))
}

/// Runs work that uses no simulated runner.
pub fn run_now<T>(work: impl Future<Output = T>) -> T {
    match pin!(work).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(outcome) => outcome,
        Poll::Pending => unreachable!("a live runner never suspends"),
    }
}
