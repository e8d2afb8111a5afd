//! All that differs between the operations. A new one is a variant and an arm in each `match`.

use allfold::{Buffer, Communicator, Op};
use clap::ValueEnum;

use super::pattern::Pattern;
use super::types::{Number, Reduction};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Operation {
    #[value(alias = "all_reduce")]
    AllReduce,
}

/// Elements in each of a rank's buffers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Shape {
    pub input: usize,
    pub output: usize,
}

impl Shape {
    /// The count that a size stands for: that of the larger buffer.
    pub fn count(self) -> usize {
        self.input.max(self.output)
    }
}

impl Operation {
    /// The largest shape whose buffers have at most `count` elements.
    pub fn shape(self, count: usize) -> Shape {
        match self {
            Self::AllReduce => Shape { input: count, output: count },
        }
    }

    /// Bus bandwidth over algorithm bandwidth: the share of the buffer that must cross each link.
    pub fn bus_factor(self, ranks: usize) -> f64 {
        let others = (ranks - 1) as f64 / ranks as f64;
        match self {
            Self::AllReduce => 2.0 * others,
        }
    }

    /// The output to expect when each rank's input is its `Pattern::of_rank`.
    pub fn expected<T: Number>(self, reduction: Reduction, ranks: usize) -> Pattern<T> {
        match self {
            Self::AllReduce => Pattern::reduced(reduction, ranks),
        }
    }
}

/// One call, but for its buffers. In place, it uses only the output buffer.
#[derive(Clone)]
pub struct Call {
    pub operation: Operation,
    pub op: Op,
    pub shape: Shape,
    pub in_place: bool,
}

impl Call {
    /// Makes the call `times` times. Each arm has its own loop, to keep the `match` out of it.
    pub fn repeat<T: Number>(
        &self,
        comm: &Communicator,
        input: &[T],
        output: &mut [T],
        times: u64,
    ) -> Result<(), allfold::Error> {
        let op = || self.op.clone();
        match (self.operation, self.in_place) {
            (Operation::AllReduce, false) => {
                (0..times).try_for_each(|_| comm.all_reduce((input, &mut *output), op()))
            }
            (Operation::AllReduce, true) => {
                (0..times).try_for_each(|_| comm.all_reduce(&mut *output, op()))
            }
        }
    }

    /// Makes the call once, asynchronously, and gives back the buffers.
    pub async fn once<B: Buffer + Send + 'static>(
        &self,
        comm: &Communicator,
        input: B,
        output: B,
    ) -> Result<(B, B), allfold::Error> {
        let op = self.op.clone();
        Ok(match (self.operation, self.in_place) {
            (Operation::AllReduce, false) => comm.all_reduce_async((input, output), op).await?,
            (Operation::AllReduce, true) => (input, comm.all_reduce_async(output, op).await?),
        })
    }
}
