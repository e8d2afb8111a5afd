//! Ranks that are threads of this process.

use std::sync::OnceLock;
use std::thread;

use allfold::{Communicator, Options};

use crate::failure::{Failure, Result};

/// Runs `work` for each rank, and gives the failure that came first.
pub fn on_threads(
    ranks: usize,
    options: &Options,
    work: impl Fn(&Communicator) -> Result + Sync,
) -> Result {
    let first_failure = OnceLock::new();
    let run = |comm: Communicator| {
        if let Err(failure) = work(&comm) {
            let cause = failure.to_string();
            let _ = first_failure.set(failure);
            comm.abort(&cause);
        }
    };
    thread::scope(|scope| -> Result {
        for comm in Communicator::threads(ranks, options)? {
            let thread = thread::Builder::new().name(format!("rank {}", comm.rank()));
            thread.spawn_scoped(scope, || run(comm)).map_err(Failure::cannot("start a thread"))?;
        }
        Ok(())
    })?;
    first_failure.into_inner().map_or(Ok(()), Err)
}
