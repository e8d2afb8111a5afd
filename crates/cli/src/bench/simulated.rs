//! Ranks in the simulator, which make async calls and measure virtual time.

use std::sync::Arc;
use std::time::Duration;

use allfold::sim::Simulation;
use allfold::{Communicator, Op, SharedBuffer};

use super::args::Memory;
use super::part::{Part, Shape};
use super::plan::Plan;
use super::rig::{Buffers, Rig};
use super::sweep;
use super::types::Number;
use crate::failure::Result;

pub fn run(plan: Plan, ranks_per_node: usize) -> Result {
    let simulation = Simulation::new(plan.ranks)
        .seed(0)
        .ranks_per_node(ranks_per_node)
        .options(plan.options.clone())
        .quiet();
    let plan = Arc::new(plan);
    let report = simulation.run(move |comm| {
        let plan = Arc::clone(&plan);
        async move { sweep::run::<Simulated>(&comm, &plan).await }
    })?;
    report.results.into_iter().collect()
}

struct Simulated;

impl Rig for Simulated {
    type Buffers<T: Number> = OwnedBuffers<T>;

    const SIMULATED: bool = true;

    fn buffers<T: Number>(_: &Communicator, plan: &Plan, _: usize) -> Result<OwnedBuffers<T>> {
        Ok(OwnedBuffers { memory: plan.memory, pair: None })
    }

    async fn barrier(comm: &Communicator) -> Result {
        Ok(comm.barrier_async().await.map_err(allfold::Error::from)?)
    }

    async fn combine(comm: &Communicator, value: u64, op: Op) -> Result<u64> {
        Ok(comm.all_reduce_async(vec![value], op).await.map_err(allfold::Error::from)?[0])
    }
}

/// Async calls take whole buffers, so each shape gets a pair of its own.
struct OwnedBuffers<T: Number> {
    memory: Memory,
    pair: Option<(Shape, Pair<T>)>,
}

enum Pair<T: Number> {
    Host(Vec<T>, Vec<T>),
    Shared(SharedBuffer<T>, SharedBuffer<T>),
}

impl<T: Number> Buffers<T> for OwnedBuffers<T> {
    fn slices(&mut self, comm: &Communicator, shape: Shape) -> Result<(&mut [T], &mut [T])> {
        let kept = self.pair.take().filter(|(old, _)| *old == shape);
        let zeros = |len| vec![T::nearest(0.0); len];
        let pair = match (kept, self.memory) {
            (Some((_, pair)), _) => pair,
            (None, Memory::Shared) => {
                Pair::Shared(comm.allocate(shape.input)?, comm.allocate(shape.output)?)
            }
            (None, _) => Pair::Host(zeros(shape.input), zeros(shape.output)),
        };
        Ok(match &mut self.pair.insert((shape, pair)).1 {
            Pair::Host(input, output) => (input, output),
            Pair::Shared(input, output) => (input, output),
        })
    }

    async fn time(&mut self, comm: &Communicator, part: &Part, times: u64) -> Result<Duration> {
        let (shape, mut pair) = self.pair.take().expect("`slices` comes first");
        let start = comm.now();
        for _ in 0..times {
            pair = match pair {
                Pair::Host(input, output) => {
                    let (input, output) = part.once(comm, input, output).await?;
                    Pair::Host(input, output)
                }
                Pair::Shared(input, output) => {
                    let (input, output) = part.once(comm, input, output).await?;
                    Pair::Shared(input, output)
                }
            };
        }
        self.pair = Some((shape, pair));
        Ok(comm.now() - start)
    }
}
