//! Ranks that wait leave the cores to others.

use std::time::Instant;

use allfold_test_support::keep_to_cores;

use super::{SECOND, join, on_each_backend};
use crate::harness::{cpu_time, is_full};
use crate::job::say;

#[test]
fn a_rank_that_waits_for_a_late_one_sleeps() {
    let rank_code = || {
        let comm = join();
        comm.barrier().unwrap();
        let (start, used) = (Instant::now(), cpu_time());
        if comm.rank() == 0 {
            std::thread::sleep(if is_full() { 5 * SECOND } else { SECOND });
        }
        comm.barrier().unwrap();
        say((cpu_time() - used).div_duration_f64(start.elapsed().max(SECOND)));
    };
    // Two ranks spin before they sleep, on any machine with two cores.
    on_each_backend(2, rank_code, |job| {
        let shares = [0, 1].map(|rank| job.hear(rank).parse::<f64>().unwrap());
        println!("shares of a core: {shares:?}");
        assert!(shares.iter().all(|&share| share < 0.05));
        job.finish(0..2);
    });
}

#[test]
fn sixteen_ranks_on_two_cores_do_not_spin() {
    let rank_code = || {
        keep_to_cores(2);
        let comm = join();
        comm.barrier().unwrap();
        let (start, used) = (Instant::now(), cpu_time());
        (0..1000).for_each(|_| comm.barrier().unwrap());
        say(format_args!("{} {:?}", (cpu_time() - used).as_secs_f64(), start.elapsed()));
    };
    // Other tests use the same cores, so the measure is the time that the ranks had them for.
    on_each_backend(16, rank_code, |job| {
        let reports: Vec<_> = (0..16).map(|rank| job.hear(rank)).collect();
        let seconds = reports.iter().map(|it| it.split(' ').next().unwrap().parse::<f64>());
        let per_core = seconds.map(Result::unwrap).sum::<f64>() / 2.0;
        println!("{per_core} s on each core; rank 0: {}", reports[0]);
        assert!(per_core < 10.0);
        job.finish(0..16);
    });
}
