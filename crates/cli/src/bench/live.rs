//! A rank that is this process, and makes blocking calls.

use std::ops::{Deref, DerefMut};
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use allfold::{Communicator, Op};

use super::args::Memory;
use super::part::{Part, Shape};
use super::plan::Plan;
use super::rig::{Buffers, Rig};
use super::sweep;
use super::types::Number;
use crate::failure::{Failure, Result};
use crate::{machine, variable};

const PAGE_BYTES: usize = 4096;

pub fn run(plan: &Plan) -> Result {
    // Before joining, so that the library's threads and memory follow. A job that spans hosts is
    // left to its launcher: two of its "hosts" may be containers on the same cores.
    let number = |name| variable(name)?.parse().ok();
    if let (Some(rank), Some(ranks)) = (number("LOCAL_RANK"), number("LOCAL_WORLD_SIZE"))
        && number("WORLD_SIZE") == Some(ranks)
    {
        machine::pin(rank, ranks);
    }
    let comm = Communicator::join(&plan.options)?;
    match pin!(sweep::run::<Live>(&comm, plan)).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(outcome) => outcome,
        Poll::Pending => unreachable!("a live rig never suspends"),
    }
}

struct Live;

impl Rig for Live {
    type Buffers<T: Number> = LiveBuffers<T>;

    const SIMULATED: bool = false;

    fn buffers<T: Number>(
        comm: &Communicator,
        plan: &Plan,
        largest: usize,
    ) -> Result<LiveBuffers<T>> {
        let allocate = || -> Result<Storage<T>> {
            Ok(match plan.memory {
                Memory::Shared => Box::new(comm.allocate::<T>(largest)?),
                _ => Box::new(PageAligned::new(largest)?),
            })
        };
        Ok(LiveBuffers { input: allocate()?, output: allocate()? })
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

type Storage<T> = Box<dyn DerefMut<Target = [T]>>;

/// Allocated once; each size uses their beginning.
struct LiveBuffers<T> {
    input: Storage<T>,
    output: Storage<T>,
}

impl<T: Number> Buffers<T> for LiveBuffers<T> {
    fn slices(&mut self, _: &Communicator, shape: Shape) -> Result<(&mut [T], &mut [T])> {
        Ok((&mut self.input[..shape.input], &mut self.output[..shape.output]))
    }

    async fn time(&mut self, comm: &Communicator, part: &Part, times: u64) -> Result<Duration> {
        let (input, output) = self.slices(comm, part.shape)?;
        let start = Instant::now();
        part.repeat(comm, input, output, times)?;
        Ok(start.elapsed())
    }
}

/// Ordinary heap memory that starts on a page boundary.
struct PageAligned<T> {
    elements: Vec<T>,
    padding: usize,
}

impl<T: Number> PageAligned<T> {
    fn new(len: usize) -> Result<Self> {
        let mut elements = Vec::<T>::new();
        elements
            .try_reserve_exact(len + PAGE_BYTES / size_of::<T>())
            .map_err(Failure::cannot(format_args!("allocate {len} elements")))?;
        let padding = elements.as_ptr().addr().wrapping_neg() % PAGE_BYTES / size_of::<T>();
        elements.resize(padding + len, T::nearest(0.0));
        Ok(Self { elements, padding })
    }
}

impl<T> Deref for PageAligned<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.elements[self.padding..]
    }
}

impl<T> DerefMut for PageAligned<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.elements[self.padding..]
    }
}
