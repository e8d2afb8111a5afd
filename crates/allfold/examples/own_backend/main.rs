//! A back end of your own: [`queues`] implements it, and this file checks it and runs a job on it.
//!
//! ```text
//! cargo run --example own_backend
//! ```

mod queues;
#[cfg(test)]
mod tests;

use allfold::conformance::{self, Outcome};
use allfold::{Communicator, Op, Options, Result};

use self::queues::Queues;

/// Runs the conformance suite, and returns how many checks passed.
fn conform() -> Result<usize> {
    let mut passed = 0;
    for name in conformance::names() {
        match conformance::run(name, |ranks| Ok(Queues::connect(ranks)))? {
            Outcome::Passed => passed += 1,
            Outcome::Failed(reason) => panic!("{name}: {reason}"),
            other => println!("{name}: {other:?}"),
        }
    }
    Ok(passed)
}

/// Runs a job with a thread for each rank.
fn job<T: Send>(ranks: usize, code: impl Fn(Communicator) -> Result<T> + Sync) -> Vec<Result<T>> {
    let run = |rank, queues| code(Communicator::over(queues, rank, ranks, &Options::default())?);
    std::thread::scope(|scope| {
        let endpoints = Queues::connect(ranks).into_iter().enumerate();
        let threads = endpoints.map(|(rank, queues)| scope.spawn(move || run(rank, queues)));
        Vec::from_iter(threads).into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn sum_of_ranks(comm: Communicator) -> Result<Vec<u32>> {
    let mut data = vec![comm.rank() as u32; 50_000];
    comm.all_reduce(&mut data, Op::Sum)?;
    comm.close().map(|()| data)
}

fn main() -> Result<()> {
    println!("{} checks passed", conform()?);
    for (rank, sums) in job(4, sum_of_ranks).into_iter().enumerate() {
        println!("rank {rank} has {}", sums?[0]);
    }
    Ok(())
}
