//! Testing your own rank code on the simulator.
//!
//! The code under test is a distributed sort. It uses the async calls, so the same function runs
//! in a real job and in a simulation. Each seed gives a cluster, data and network timing of its
//! own, and gives the same ones every time, so a failure can be replayed. The last test kills a rank
//! in mid-sort.
//!
//! ```text
//! cargo test --example simulation_test         # many seeds
//! cargo run --example simulation_test -- 17    # replay one
//! ```

use allfold::sim::{Report, Simulation};
use allfold::{Call, Communicator, Op, Result};

/// Sorts keys across the ranks: each gets a sorted share, below those of the ranks after it.
async fn sort(comm: &Communicator, mut keys: Vec<u32>) -> Result<Vec<u32>> {
    keys.sort_unstable();
    let [largest] = comm.all_reduce_async([keys.last().copied().unwrap_or(0)], Op::Max).await?;

    // Each rank takes an equal range of values, and first learns how many keys will come.
    let range = u64::from(largest) / comm.size() as u64 + 1;
    let mut outgoing = vec![0u64; comm.size()];
    for &key in &keys {
        outgoing[(u64::from(key) / range) as usize] += 1;
    }
    let (outgoing, incoming) = comm.all_to_all_async((outgoing, vec![0; comm.size()])).await?;

    let lengths = |counts: Vec<u64>| Vec::from_iter(counts.into_iter().map(|count| count as usize));
    let (outgoing, incoming) = (lengths(outgoing), lengths(incoming));
    let call = Call::all_to_all().counts(&outgoing).receive_counts(&incoming);
    let (_, mut share) = comm.start(&call, (keys, vec![0; incoming.iter().sum()])).await?;
    share.sort_unstable();
    Ok(share)
}

/// The keys that a rank starts with. Some ranks have none.
fn keys(seed: u64, rank: usize) -> Vec<u32> {
    let mix = |bits: u64| (bits ^ (bits >> 31)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let start = mix(mix(seed) ^ rank as u64);
    (0..start % 5 * 300).map(|index| (mix(mix(start ^ index)) >> 32) as u32).collect()
}

/// Sorts on the cluster that `seed` stands for, and panics if the result is wrong.
fn check(seed: u64) -> Result<Report<Vec<u32>>> {
    let (ranks, ranks_per_node) = (1 + seed as usize % 11, 1 + seed as usize % 4);
    let simulation = Simulation::new(ranks).ranks_per_node(ranks_per_node).seed(seed);
    let report = simulation.run(|comm| async move {
        let share = sort(&comm, keys(seed, comm.rank())).await;
        share.unwrap_or_else(|error| panic!("seed {seed}: {error}"))
    })?;

    let mut expected: Vec<u32> = (0..ranks).flat_map(|rank| keys(seed, rank)).collect();
    expected.sort_unstable();
    assert!(report.results.concat() == expected, "seed {seed}: the keys are not sorted");
    Ok(report)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let seed = std::env::args().nth(1).map_or(Ok(7), |text| text.parse());
    let seed = seed.map_err(|_| "the seed must be a whole number")?;
    let report = check(seed)?;
    let shares: Vec<usize> = report.results.iter().map(Vec::len).collect();
    println!("seed {seed}: shares of {shares:?} keys, after {:?} of virtual time", report.elapsed);
    Ok(())
}

#[test]
fn the_keys_end_up_sorted_whatever_the_seed() -> Result<()> {
    (0..100).try_for_each(|seed| check(seed).map(drop))
}

#[test]
fn a_seed_replays_exactly() -> Result<()> {
    assert!(check(7)? == check(7)?);
    Ok(())
}

#[test]
fn the_survivors_of_a_crash_sort_their_own_keys() -> Result<()> {
    use allfold::sim::Fault;

    for seed in 0..50 {
        let victim = seed as usize % 5;
        let crash = Fault::crash(victim).after_frames(seed % 4);
        let report = Simulation::new(5).seed(seed).fault(crash).run(|comm| async move {
            let own = keys(seed, comm.rank());
            let error = sort(&comm, own.clone()).await.expect_err("a rank's keys are missing");
            assert_eq!(error.blamed(), [victim], "seed {seed}: {error}");
            let survivors = comm.shrink_async(&allfold::Options::default()).await?;
            sort(&survivors, own).await
        })?;

        assert_eq!(report.stopped, [victim], "seed {seed}");
        let survivors = report.by_rank().map(|(rank, _)| rank);
        let mut expected: Vec<u32> = survivors.flat_map(|rank| keys(seed, rank)).collect();
        expected.sort_unstable();
        let shares = report.results.into_iter().collect::<Result<Vec<_>>>()?;
        assert!(shares.concat() == expected, "seed {seed}: the keys are not sorted");
    }
    Ok(())
}
