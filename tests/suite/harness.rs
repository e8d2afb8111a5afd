//! Ways to run rank code.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::sync::OnceLock;
use std::time::Duration;

use allfold::sim::{Fabric, SwitchModel};
use allfold::{Aggregator, AggregatorOptions, Communicator, DataType, Options};
use proptest::strategy::{Strategy, ValueTree};
use proptest::test_runner::{Config, RngSeed, TestRunner};
use rustix::time::{ClockId, clock_gettime};

use crate::job::{Job, supervise};

/// Long enough for a loaded machine, short enough that a hang fails the test.
pub const TIMEOUT: Duration = Duration::from_secs(60);

pub fn options() -> Options {
    Options::default().timeout(TIMEOUT)
}

/// The address of an aggregator that all tests share, and the processes that they start.
pub fn aggregator() -> String {
    static SHARED: OnceLock<Aggregator> = OnceLock::new();
    let start = || Aggregator::start("127.0.0.1:0", &AggregatorOptions::default()).unwrap();
    std::env::var("TEST_AGGREGATOR")
        .unwrap_or_else(|_| SHARED.get_or_init(start).address().to_string())
}

/// A fabric whose switch can reduce anything.
pub fn switched_fabric() -> Fabric {
    let (mut fabric, mut switch) = (Fabric::default(), SwitchModel::default());
    (switch.data_types, switch.operators) =
        (DataType::ALL.into(), allfold_reduce::Operator::ALL.into());
    switch.slots = 1;
    fabric.switch = Some(switch);
    fabric
}

/// Whether this is `scripts/test --full`.
pub fn is_full() -> bool {
    std::env::var_os("FULL_TESTS").is_some()
}

/// Seeded, with `cases` cases, or twenty times as many under `scripts/test --full`.
pub fn config(cases: u32) -> Config {
    let cases = if is_full() { 20 * cases } else { cases };
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

fn runner(cases: u32, seed: impl Hash) -> TestRunner {
    let rng_seed = RngSeed::Fixed(BuildHasherDefault::<DefaultHasher>::new().hash_one(seed));
    TestRunner::new(Config { rng_seed, ..config(cases) })
}

/// A property test within a loop, where each `seed` gives other cases.
pub fn for_cases<S: Strategy>(cases: u32, seed: impl Hash, strategy: S, test: impl Fn(S::Value)) {
    let outcome = runner(cases, seed).run(&strategy, |case| {
        test(case);
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
}

/// The same values in every process.
pub fn samples<S: Strategy>(strategy: S, count: usize, seed: impl Hash) -> Vec<S::Value> {
    let mut runner = runner(0, seed);
    (0..count).map(|_| strategy.new_tree(&mut runner).unwrap().current()).collect()
}

/// The most memory that this process has held, with what it shares.
pub fn peak_resident_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    peak.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
}

/// How long all threads of this process have run.
pub fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap()
}

/// Runs `rank_code` on a thread for each rank.
pub fn on_threads<T: Send>(
    ranks: usize,
    options: &Options,
    rank_code: impl Fn(Communicator) -> T + Sync,
) -> Vec<T> {
    let rank_code = &rank_code;
    std::thread::scope(|scope| {
        let comms = Communicator::threads(ranks, options).unwrap().into_iter();
        let threads: Vec<_> = comms.map(|comm| scope.spawn(move || rank_code(comm))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Runs the current test again as each rank of a job, once for each of `sizes`. In those
/// processes, it calls `rank_code` with the job's size.
pub fn on_processes(sizes: impl IntoIterator<Item = usize>, rank_code: impl FnOnce(usize)) {
    let rank_code = || rank_code(std::env::var("WORLD_SIZE").unwrap().parse().unwrap());
    let run = |size| Job::local(size, &[("TEST_AGGREGATOR", &aggregator())]).finish(0..size);
    supervise(rank_code, || sizes.into_iter().for_each(run));
}
