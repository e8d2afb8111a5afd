//! Timings, which need a GPU that nothing else uses.

use std::time::{Duration, Instant};

use allfold_cuda::CudaGpu;
use allfold_gpu_core::{Arithmetic, Command, Gpu, Shape};
use allfold_reduce::{DataType, Operator};

use crate::fixture::{Fixture, ONE_COPY, post, until};

fn median_seconds(rounds: usize, mut round: impl FnMut()) -> f64 {
    let mut times = Vec::new();
    for _ in 0..rounds {
        let start = Instant::now();
        round();
        times.push(start.elapsed());
    }
    times.sort();
    times[rounds / 2].as_secs_f64()
}

/// Sums two buffers into both.
fn sum(first: u64, second: u64, bytes: usize) -> Command {
    let arithmetic = Some(Arithmetic::Reduce { operator: Operator::Sum, divisor: None });
    let both = || [first, second].into_iter().collect();
    Command { sources: both(), destinations: both(), bytes, arithmetic }
}

#[test]
#[ignore = "a timing"]
fn a_large_pass_keeps_up_with_the_driver_s_copy() {
    let Some(fixture) = Fixture::new() else { return };
    const BYTES: usize = 1 << 30;
    let buffers = [(); 2].map(|()| fixture.gpu.allocate(BYTES).unwrap());
    let (first, second) = (buffers[0].address(), buffers[1].address());
    let rate = |passes: usize, seconds: f64| (passes * BYTES) as f64 / seconds / 1e9;
    let copy = || {
        // SAFETY: both buffers are ours.
        unsafe { fixture.copy(first, second, BYTES) };
        fixture.synchronize();
    };
    let driver = rate(2, median_seconds(9, copy));
    let ours = median_seconds(9, || fixture.run(&Command::copy(first, second, BYTES), None));
    println!("copy: driver {driver:.0} GB/s, kernel {:.0} GB/s", rate(2, ours));
    let rates = DataType::ALL.map(|data_type| {
        let command = sum(first, second, BYTES);
        let ours = rate(4, median_seconds(9, || fixture.run(&command, Some(data_type))));
        println!("sum of {data_type}: {ours:.0} GB/s, {:.0}%", 100.0 * ours / driver);
        ours
    });
    assert!(rates[DataType::F32 as usize] >= 0.9 * driver);
}

#[test]
#[ignore = "a timing"]
fn a_persistent_launch_fills_the_bus() {
    let Some(fixture) = Fixture::new() else { return };
    const BYTES: usize = 256 << 20;
    let (device, host) = (fixture.gpu.allocate(BYTES).unwrap(), fixture.gpu.pin(BYTES).unwrap());
    let (out, back) = ((host.address(), device.address()), (device.address(), host.address()));
    let mut shares = Vec::new();
    for (name, ways) in [("out", [out, out]), ("in", [back, back]), ("both ways", [out, back])] {
        let driver = median_seconds(3, || {
            for (at, (to, from)) in [0, BYTES as u64 / 2].into_iter().zip(ways) {
                // SAFETY: both buffers are ours.
                unsafe { fixture.copy(to + at, from + at, BYTES / 2) };
            }
            fixture.synchronize();
        });
        let mut best = 0.0_f64;
        for (bytes, depth) in [(128 << 10, 8), (1 << 20, 1), (1 << 20, 8)] {
            let ours = median_seconds(3, || {
                let mut launch =
                    fixture.launch(Shape { bytes, depth, width: 2, share: Some(8), ..ONE_COPY });
                launch.start_kernel();
                for index in 0..BYTES / bytes {
                    let ((to, from), at) = (ways[index % 2], (index * bytes) as u64);
                    until(|| {
                        post(&mut launch, &Command::copy(to + at, from + at, bytes), false)
                            .is_some()
                    });
                }
                until(|| launch.completed() == (BYTES / bytes) as u64);
            });
            let [rate, theirs] = [ours, driver].map(|seconds| BYTES as f64 / seconds / 1e9);
            println!(
                "{name}, {depth} x {bytes} B: {rate:.1} GB/s (driver, in series: {theirs:.1})"
            );
            best = best.max(rate / theirs);
        }
        shares.push(best);
    }
    assert!(shares.iter().all(|&share| share > 0.8), "{shares:?}");
}

#[test]
#[ignore = "a timing"]
fn a_small_launch_is_quick() {
    let Some(fixture) = Fixture::new() else { return };
    let gpu: &CudaGpu = &fixture.gpu;
    let buffers = [(); 2].map(|()| gpu.allocate(16 << 20).unwrap());
    let (first, second) = (buffers[0].address(), buffers[1].address());
    let report = |what: &str, round: &mut dyn FnMut()| {
        let microseconds = median_seconds(301, round) * 1e6;
        println!("{what}: {microseconds:.2} us");
        microseconds
    };
    report("export", &mut || assert!(gpu.export(first, 8).is_ok()));
    report("check_stream", &mut || _ = gpu.check_stream(fixture.stream).unwrap());
    let sizes = [
        (8, 1),
        (8, 16),
        (8, 256),
        (8192, 256),
        (24 << 10, 1),
        (64 << 10, 1),
        (1 << 20, 1),
        (4 << 20, 1),
        (16 << 20, 1),
    ];
    let rounds = sizes.map(|(bytes, depth)| {
        let shape = Shape { data_type: Some(DataType::F32), bytes, depth, ..ONE_COPY };
        let mut posting = Duration::MAX;
        let round = report(&format!("a round of {depth} x {bytes} B"), &mut || {
            let mut launch = fixture.launch(shape);
            until(|| launch.has_arrived());
            let start = Instant::now();
            for index in 0..u64::from(depth) {
                let command =
                    sum(first + bytes as u64 * index, second + bytes as u64 * index, bytes);
                post(&mut launch, &command, index + 1 == depth.into()).unwrap();
            }
            posting = posting.min(start.elapsed());
            until(|| launch.completed() >= depth.into());
        });
        println!("    of which posting: {posting:.2?}");
        round
    });
    let mut launches = Vec::new();
    let mut launch = || launches.push(fixture.launch(ONE_COPY));
    println!("launch, with a new FIFO: {:.2} us", median_seconds(51, &mut launch) * 1e6);
    launches.clear();
    fixture.synchronize();
    println!("launch: {:.2} us", median_seconds(51, || drop(fixture.launch(ONE_COPY))) * 1e6);
    assert!(rounds[0] < 30.0);
}
