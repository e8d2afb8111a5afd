//! Training that outlives its ranks: fail, shrink, restore the state, and take a replacement.
//!
//! Rank 1 dies halfway, and the launcher starts it again as a newcomer. The weights end up with the
//! same bits as without the fault. `tests.rs` runs the same [`train`] in the simulator, with crashes
//! at any point.
//!
//! ```text
//! cargo build --example recovery
//! allfold run --ranks 4 --respawn 1 target/debug/examples/recovery
//! cargo test --example recovery
//! ```

#[cfg(test)]
mod tests;

use allfold::{Communicator, Op, Options, Result};

const STEPS: u64 = 20;
const WEIGHTS: usize = 256;
const MOST_FAILURES: usize = 10;

/// What every rank has a copy of.
struct Model {
    steps: u64,
    weights: Vec<f32>,
}

impl Model {
    /// It changes nothing unless its call succeeds.
    async fn step(&mut self, comm: &Communicator) -> Result<()> {
        // This stands for the rank's own batch.
        let target = |index| ((index + comm.rank()) as f32 * 0.1 + self.steps as f32).sin();
        let gradients = self.weights.iter().enumerate().map(|(index, it)| it - target(index));
        let average = comm.all_reduce_async(Vec::from_iter(gradients), Op::Average).await?;
        self.weights.iter_mut().zip(average).for_each(|(it, gradient)| *it -= 0.1 * gradient);
        self.steps += 1;
        Ok(())
    }

    /// Copies the model of the rank that has got furthest. The last call before a failure may have
    /// succeeded on only some ranks, and a newcomer has made no step at all.
    async fn restore(&mut self, comm: &Communicator) -> Result<()> {
        let steps = comm.all_gather_async(vec![self.steps; comm.size()]).await?;
        let furthest = (0..comm.size()).max_by_key(|&rank| steps[rank]).unwrap_or(0);
        self.weights = comm.broadcast_async(self.weights.clone(), furthest).await?;
        self.steps = steps[furthest];
        Ok(())
    }
}

/// What each rank runs, whether it is there from the start or is a newcomer.
async fn train(mut comm: Communicator, after_step: impl Fn(u64)) -> Result<Vec<f32>> {
    let (ranks, mut model) = (comm.size(), Model { steps: 0, weights: vec![0.0; WEIGHTS] });
    let mut failures = 0;
    while let Err(error) = resume(&mut comm, ranks, &mut model, &after_step).await {
        failures += 1;
        if failures > MOST_FAILURES {
            return Err(error);
        }
        eprintln!("going on after: {error}");
        comm = comm.shrink_async(&Options::default()).await?;
    }
    Ok(model.weights)
}

/// Fills the job up to `ranks` ranks, and trains to the end. Any call may fail.
async fn resume(
    comm: &mut Communicator,
    ranks: usize,
    model: &mut Model,
    after_step: impl Fn(u64),
) -> Result<()> {
    model.restore(comm).await?;
    if model.steps < STEPS && comm.size() < ranks {
        *comm = comm.grow_async(ranks - comm.size(), &Options::default()).await?;
        // The newcomers meet this call with the one above.
        model.restore(comm).await?;
    }
    while model.steps < STEPS {
        model.step(comm).await?;
        after_step(model.steps);
    }
    // No rank may leave while another could still need its model.
    Ok(comm.barrier_async().await?)
}

fn options() -> Options {
    // The bits of a sum then depend on nothing but its inputs.
    Options::default().reproducible(true)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let comm = Communicator::join(&options())?;
    let (rank, is_doomed) = (comm.rank(), comm.rank() == 1 && !comm.is_newcomer());
    let training = train(comm, |steps| {
        if is_doomed && steps == STEPS / 2 {
            std::process::abort();
        }
    });
    let weights = tokio::runtime::Builder::new_current_thread().build()?.block_on(training)?;
    let checksum = weights.iter().fold(0u32, |sum, it| sum.rotate_left(1) ^ it.to_bits());
    println!("rank {rank} has finished, with checksum {checksum:08x}");
    Ok(())
}
