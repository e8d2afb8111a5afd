//! Runs the example's rank code in the simulator, where a crash that lasts is followed by a restart.

use std::time::Duration;

use allfold::sim::{Fault, Report, Simulation};

use super::*;

type Outcome = Report<Result<Vec<f32>>>;

fn simulate(seed: u64, faults: &[Fault]) -> Outcome {
    let (ranks, ranks_per_node) = (ranks(seed), 1 + seed as usize % 3);
    let job = Simulation::new(ranks).ranks_per_node(ranks_per_node).seed(seed).options(options());
    let job = faults.iter().cloned().fold(job, Simulation::fault);
    job.run(|comm| train(comm, |_| {})).unwrap_or_else(|error| panic!("{faults:?}: {error}"))
}

fn ranks(seed: u64) -> usize {
    3 + seed as usize % 4
}

fn seeds() -> std::ops::Range<u64> {
    0..if std::env::var_os("FULL_TESTS").is_some() { 1500 } else { 150 }
}

/// A number below `limit` that depends on nothing but the arguments.
fn draw(seed: u64, purpose: u64, limit: u64) -> u64 {
    let mix = |bits: u64| (bits ^ (bits >> 31)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mix(mix(mix(seed + 1) ^ purpose)) >> 32) % limit
}

/// A crash of some rank within its first `frames` frames, and its restart within 20 ms.
fn crash(seed: u64, number: u64, frames: u64) -> Fault {
    let draw = |purpose, limit| draw(seed, 3 * number + purpose, limit);
    let crash = Fault::crash(draw(0, ranks(seed) as u64) as usize);
    crash.after_frames(draw(1, frames)).lasting(Duration::from_micros(draw(2, 20_000)))
}

/// Requires the weights of a run without faults, and returns whether every rank has them. One that
/// crashes after the last step is not taken back.
fn check(seed: u64, faults: &[Fault]) -> bool {
    let bits = |it: &[f32]| Vec::from_iter(it.iter().map(|weight| weight.to_bits()));
    let expected = bits(simulate(seed, &[]).results[0].as_ref().unwrap());
    let report = simulate(seed, faults);
    assert!(report.stopped.len() <= faults.len(), "seed {seed}");
    for result in &report.results {
        let weights = result.as_ref().unwrap_or_else(|error| panic!("seed {seed}: {error}"));
        assert!(bits(weights) == expected, "seed {seed}: the weights differ");
    }
    report.stopped.is_empty() && report.fault_times.iter().all(Option::is_some)
}

#[test]
fn a_crash_at_any_point_changes_no_bit() {
    let replaced = seeds().filter(|&seed| check(seed, &[crash(seed, 0, 70)])).count();
    assert!(replaced > seeds().count() / 3, "only {replaced} ranks were replaced");
}

#[test]
fn nor_does_a_second_crash_during_the_recovery() {
    let faults = |seed| [crash(seed, 0, 20), crash(seed, 1, 120)];
    let replaced = seeds().filter(|&seed| check(seed, &faults(seed))).count();
    assert!(replaced > seeds().count() / 3, "only {replaced} pairs were replaced");
}

/// A newcomer sends no frame before it is admitted, so this crashes it at a time instead.
#[test]
fn nor_does_the_crash_of_a_newcomer_on_its_way_in() {
    for seed in seeds() {
        let crash = Fault::crash(seed as usize % ranks(seed)).lasting(Duration::from_millis(1));
        let again = crash.clone().at(Duration::from_micros(draw(seed, 0, 5000)));
        check(seed, &[crash, again]);
    }
}

#[test]
fn a_seed_replays_exactly() {
    let faults = [crash(7, 0, 20)];
    assert!(simulate(7, &faults) == simulate(7, &faults));
}
