//! What the simulator costs without payloads: a 1 MiB halving-doubling all-reduce on many ranks.

use std::time::{Duration, Instant};

use allfold::sim::Simulation;
use allfold::{Algorithm, Call, DataType, Op, Options};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("{:>6} {:>12} {:>9} {:>9} {:>8}", "ranks", "virtual", "wall", "CPU", "peak MB");
    // The peak is the process's, so the sizes rise.
    for ranks in [1 << 10, 1 << 12, 1 << 14] {
        let options = Options::default().algorithm(Algorithm::HalvingDoubling);
        let simulation = Simulation::new(ranks).options(options);
        let (start, cpu_before) = (Instant::now(), cpu_time()?);
        let timing = simulation.time(&Call::all_reduce(Op::Sum), DataType::F32, 1 << 20)?;
        let (wall, cpu) = (start.elapsed(), cpu_time()? - cpu_before);
        let (elapsed, peak) = (timing.elapsed, peak_bytes()? / 1_000_000);
        println!("{ranks:>6} {elapsed:>12.2?} {wall:>9.2?} {cpu:>9.2?} {peak:>8}");
    }
    Ok(())
}

/// For how long this thread has run, which other work on the machine does not add to.
fn cpu_time() -> std::io::Result<Duration> {
    Ok(Duration::from_nanos(number_after("", "/proc/thread-self/schedstat")?))
}

fn peak_bytes() -> std::io::Result<u64> {
    Ok(number_after("VmHWM:", "/proc/self/status")? * 1024)
}

fn number_after(label: &str, path: &str) -> std::io::Result<u64> {
    let text = std::fs::read_to_string(path)?;
    let word = text.split_once(label).and_then(|(_, rest)| rest.split_whitespace().next());
    let number = word.and_then(|word| word.parse().ok());
    number.ok_or_else(|| std::io::Error::other(format!("{path} lacks a number after {label:?}")))
}
