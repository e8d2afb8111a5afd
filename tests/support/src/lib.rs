//! What the tests of all of allfold's crates share.

#![forbid(unsafe_code)]

use std::fmt::Display;
use std::io::Write;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// Reports that the running test lacks its hardware or rights. The test should then return.
///
/// Rust's harness would count it as passed, so `scripts/check-skips` looks for this line.
pub fn skip(reason: impl Display) {
    let thread = std::thread::current();
    let line = format!("\nSKIPPED {}: {reason}\n", thread.name().unwrap_or("a test"));
    // The harness captures `eprintln!`, but not this.
    _ = std::io::stderr().write_all(line.as_bytes());
}

/// Binds this thread, and those that it starts, to the first `count` of its cores.
pub fn keep_to_cores(count: usize) {
    let (allowed, mut kept) = (sched_getaffinity(None).unwrap(), CpuSet::new());
    let cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
    cores.take(count).for_each(|core| kept.set(core));
    sched_setaffinity(None, &kept).unwrap();
}
