//! What a sweep needs from a rank, whether it is a process or simulated.

use std::time::Duration;

use allfold::{Communicator, Op};

use super::operation::{Call, Shape};
use super::plan::Plan;
use super::types::Number;
use crate::failure::Result;

/// A way to run calls. The methods are async for the simulator's sake; a live rig never suspends.
pub trait Rig {
    type Buffers<T: Number>: Buffers<T>;

    /// Whether times are virtual, and so need no repeating.
    const SIMULATED: bool;

    /// Buffers with room for the `largest` shape.
    fn buffers<T: Number>(
        comm: &Communicator,
        plan: &Plan,
        largest: Shape,
    ) -> Result<Self::Buffers<T>>;

    async fn barrier(comm: &Communicator) -> Result;

    /// Reduces one number over the ranks.
    async fn combine(comm: &Communicator, value: u64, op: Op) -> Result<u64>;
}

pub trait Buffers<T> {
    /// The input and the output. A new shape may lose their contents.
    fn slices(&mut self, comm: &Communicator, shape: Shape) -> Result<(&mut [T], &mut [T])>;

    /// Makes the call `times` times, with the shape last given to `slices`, and times just that.
    async fn time(&mut self, comm: &Communicator, call: &Call, times: u64) -> Result<Duration>;
}
