//! Data-parallel training of a small neural network.
//!
//! Every rank holds the same weights and its own examples. As soon as the backward pass has one
//! layer's gradient, it starts averaging that over the ranks and goes on to the next layer.
//!
//! ```text
//! cargo run --release --example data_parallel
//! allfold run --ranks 4 -- target/release/examples/data_parallel
//! ```

use allfold::{Communicator, Op, Result};

/// The inputs, two hidden layers and the output.
const WIDTHS: [usize; 4] = [2, 32, 32, 1];
const EXAMPLES_PER_RANK: usize = 64;
const STEPS: usize = 300;
const LEARNING_RATE: f32 = 0.1;

fn main() -> Result<()> {
    // Under a launcher, this joins the job. Alone, it is a group of one.
    let comm = Communicator::from_env()?;
    let (_, losses) = train(&comm)?;
    if comm.rank() == 0 {
        println!("ranks: {}, back end: {}", comm.size(), comm.backend());
        for (step, loss) in losses.iter().enumerate().step_by(STEPS / 10) {
            println!("step {step:3}: loss {loss:.5}");
        }
    }
    Ok(())
}

/// Returns the trained layers, and the loss over all ranks' examples before each step.
fn train(comm: &Communicator) -> Result<(Vec<Layer>, Vec<f32>)> {
    let mut random = Random(comm.rank() as u64);
    let mut layers: Vec<Layer> =
        WIDTHS.windows(2).map(|widths| Layer::new(widths[0], widths[1], &mut random)).collect();
    // Each rank drew other weights. All start from those of rank 0.
    for layer in &mut layers {
        comm.broadcast(&mut layer.weights, 0)?;
    }
    let inputs = random.values(EXAMPLES_PER_RANK * WIDTHS[0], 1.0);
    let targets: Vec<f32> = inputs.chunks(WIDTHS[0]).map(|input| input[0] * input[1]).collect();

    let losses = (0..STEPS).map(|_| step(comm, &mut layers, &inputs, &targets));
    let losses = losses.collect::<Result<_>>()?;
    Ok((layers, losses))
}

/// One step of gradient descent on the mean squared error, which it returns.
fn step(comm: &Communicator, layers: &mut [Layer], inputs: &[f32], targets: &[f32]) -> Result<f32> {
    let mut activations = vec![inputs.to_vec()];
    for (index, layer) in layers.iter().enumerate() {
        activations.push(layer.forward(&activations[index]));
    }
    let errors = activations[layers.len()].iter().zip(targets).map(|(got, wanted)| got - wanted);
    let examples = targets.len() as f32;
    let loss = errors.clone().map(|error| error * error).sum::<f32>() / examples;
    let loss = comm.all_reduce_async([loss], Op::Average);

    // Each call takes its gradient and advances in the background, while this thread computes.
    let mut slopes: Vec<f32> = errors.map(|error| 2.0 * error / examples).collect();
    let mut averaging = Vec::new();
    for (layer, activations) in layers.iter().zip(activations.windows(2)).rev() {
        let gradient;
        (gradient, slopes) = layer.backward(&activations[0], &activations[1], &slopes);
        averaging.push(comm.all_reduce_async(gradient, Op::Average));
    }

    // All ranks get the same bits, so their weights never drift apart.
    for (layer, pending) in layers.iter_mut().rev().zip(averaging) {
        for (weight, slope) in layer.weights.iter_mut().zip(pending.wait()?) {
            *weight -= LEARNING_RATE * slope;
        }
    }
    Ok(loss.wait()?[0])
}

/// A dense layer with a tanh activation. A batch is its examples' values, one after another.
#[derive(Debug, PartialEq)]
struct Layer {
    inputs: usize,
    /// For each output, a weight for each input and then a bias.
    weights: Vec<f32>,
}

impl Layer {
    fn new(inputs: usize, outputs: usize, random: &mut Random) -> Self {
        let limit = (3.0 / inputs as f32).sqrt();
        Self { inputs, weights: random.values((inputs + 1) * outputs, limit) }
    }

    fn forward(&self, batch: &[f32]) -> Vec<f32> {
        let output = |row: &[f32], input: &[f32]| {
            let sum: f32 = row.iter().zip(input).map(|(weight, value)| weight * value).sum();
            (sum + row[self.inputs]).tanh()
        };
        let rows = || self.weights.chunks(self.inputs + 1);
        batch.chunks(self.inputs).flat_map(|input| rows().map(|row| output(row, input))).collect()
    }

    /// From the loss's slopes at the outputs, gives those at the weights and at the inputs.
    fn backward(&self, batch: &[f32], outputs: &[f32], slopes: &[f32]) -> (Vec<f32>, Vec<f32>) {
        let (mut at_weights, mut at_inputs) =
            (vec![0.0; self.weights.len()], vec![0.0; batch.len()]);
        let rows = self.weights.len() / (self.inputs + 1);
        for (index, (output, slope)) in outputs.iter().zip(slopes).enumerate() {
            let slope = slope * (1.0 - output * output);
            let (example, row) = (index / rows * self.inputs, index % rows * (self.inputs + 1));
            for input in 0..self.inputs {
                at_weights[row + input] += slope * batch[example + input];
                at_inputs[example + input] += slope * self.weights[row + input];
            }
            at_weights[row + self.inputs] += slope;
        }
        (at_weights, at_inputs)
    }
}

/// A seeded generator, so that the example needs no other crate.
struct Random(u64);

impl Random {
    /// `len` values between `-limit` and `limit`.
    fn values(&mut self, len: usize, limit: f32) -> Vec<f32> {
        let next = || {
            self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            ((self.0 >> 40) as f32 / (1 << 23) as f32 - 1.0) * limit
        };
        std::iter::repeat_with(next).take(len).collect()
    }
}

#[test]
fn the_loss_falls_and_the_ranks_agree() -> Result<()> {
    for ranks in [1, 3] {
        let comms = Communicator::threads(ranks, &allfold::Options::default())?;
        let threads = comms.into_iter().map(|comm| std::thread::spawn(move || train(&comm)));
        let threads: Vec<_> = threads.collect();
        let results = threads.into_iter().map(|thread| thread.join().unwrap());
        let results = results.collect::<Result<Vec<_>>>()?;

        let (_, losses) = &results[0];
        let (first, last) = (losses[0], losses[STEPS - 1]);
        assert!(last < first / 10.0, "on {ranks} ranks, the loss went from {first} to {last}");
        assert!(results.iter().all(|result| *result == results[0]));
    }
    Ok(())
}
