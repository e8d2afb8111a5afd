//! What a sweep needs from a rank, whether it is a process or simulated.

use std::time::Duration;

use allfold::{Communicator, Op};

use super::part::{Part, Shape};
use super::plan::Plan;
use super::types::Number;
use crate::failure::Result;

/// A way to run calls. The methods are async for the simulator's sake; a live rig never suspends.
pub trait Rig {
    type Buffers<T: Number>: Buffers<T>;

    /// Whether times are virtual, and so need no repeating.
    const SIMULATED: bool;

    /// Buffers with room for `largest` elements each.
    fn buffers<T: Number>(
        comm: &Communicator,
        plan: &Plan,
        largest: usize,
    ) -> Result<Self::Buffers<T>>;

    async fn barrier(comm: &Communicator) -> Result;

    /// Reduces one number over the ranks.
    async fn combine(comm: &Communicator, value: u64, op: Op) -> Result<u64>;
}

pub trait Buffers<T> {
    /// The input and the output. A new shape may lose their contents.
    fn slices(&mut self, comm: &Communicator, shape: Shape) -> Result<(&mut [T], &mut [T])>;

    /// The elements that this rank contributes.
    fn source(&mut self, comm: &Communicator, part: &Part) -> Result<&mut [T]> {
        let (input, output) = self.slices(comm, part.shape)?;
        let buffer = if part.in_place { output } else { input };
        Ok(&mut buffer[part.source.elements.clone()])
    }

    /// Makes the call `times` times, with the shape last given to `slices`, and times just that.
    async fn time(&mut self, comm: &Communicator, part: &Part, times: u64) -> Result<Duration>;
}
