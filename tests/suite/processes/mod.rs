//! What goes wrong between real processes, on shared memory and on TCP.

mod containers;
mod disagreement;
mod forks;
pub mod leftovers;
mod lost_ranks;
mod other_jobs;
mod signals;
mod start_up_waits;
mod strangers;
mod waiting;

use std::time::{Duration, Instant};

use allfold::{Communicator, Error, ErrorKind, Op};

use crate::harness::options;
use crate::job::{Job, say, supervise};

const BACKENDS: [&str; 2] = ["shm", "tcp"];
const SECOND: Duration = Duration::from_secs(1);

/// Starts a job of `size` ranks on each back end in turn, and gives it to `supervisor`.
fn on_each_backend(size: usize, rank_code: impl FnOnce(), supervisor: impl Fn(Job)) {
    let rank_code = || {
        // SAFETY: no handler is installed. A SIGPIPE now ends the rank, as it ends a C program.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        rank_code();
    };
    supervise(rank_code, || {
        for backend in BACKENDS {
            println!("on {backend}");
            supervisor(Job::local(size, &[("ALLFOLD_BACKEND", backend)]));
        }
    });
}

fn join() -> Communicator {
    Communicator::join(&options()).unwrap()
}

/// Runs `work`, which is meant to take `stated` and may take ten times that on a busy machine.
#[track_caller]
fn within<T>(stated: Duration, work: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let outcome = work();
    let (elapsed, place) = (start.elapsed(), std::panic::Location::caller());
    println!("{place} took {elapsed:?}");
    assert!(elapsed < 10 * stated, "it took {elapsed:?}");
    outcome
}

/// Reduces `len` elements, and checks the sums.
fn reduce(comm: &Communicator, len: usize) -> Result<(), Error> {
    let mut data: Vec<_> = (0..len).map(|index| (index + comm.rank()) as u32).collect();
    comm.all_reduce(&mut data, Op::Sum)?;
    let ranks = comm.size();
    let sums = (0..len).map(|index| (ranks * index + ranks * (ranks - 1) / 2) as u32);
    assert!(sums.eq(data));
    Ok(())
}

/// Says "reducing" once the job is under way, and goes on until a call fails.
fn reduce_until_failure(comm: &Communicator) -> Error {
    reduce(comm, 100_000).unwrap();
    say("reducing");
    std::iter::repeat_with(|| reduce(comm, 100_000)).find_map(Result::err).unwrap()
}

#[track_caller]
fn assert_blames(error: &Error, kind: ErrorKind, rank: usize) {
    assert_eq!((error.kind(), error.blamed()), (kind, &[rank][..]), "{error}");
    assert!(error.to_string().contains(&format!("rank {rank} (")), "{error}");
}
