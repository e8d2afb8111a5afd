//! Ranks that disagree, leave or never come give errors, not hangs.

use std::time::Duration;

use allfold::sim::Simulation;
use allfold::{Backend, ErrorKind, Op};

use crate::harness::{on_threads, options};

#[test]
fn ranks_that_reduce_different_lengths_all_fail() {
    for seed in 0..20 {
        let report = Simulation::new(4).seed(seed).run(|comm| async move {
            let len = if comm.rank() == 2 { 1000 } else { 998 };
            comm.all_reduce_async(vec![1.0f32; len], Op::Sum).await.unwrap_err().error.kind()
        });
        assert_eq!(report.unwrap().results, [ErrorKind::Mismatch; 4], "seed {seed}");
    }
}

#[test]
fn a_rank_that_leaves_is_named_by_all() {
    for backend in [Backend::Shm, Backend::Tcp] {
        on_threads(5, &options().backend(backend), |comm| {
            comm.barrier().ok();
            if comm.rank() != 3 {
                let error = comm.all_reduce(&mut vec![1u8; 1 << 20], Op::Sum).unwrap_err();
                assert_eq!(
                    (error.kind(), error.blamed()),
                    (ErrorKind::PeerLost, &[3][..]),
                    "{error}"
                );
            }
        });
    }
}

#[test]
fn a_late_peer_cannot_write_to_the_shared_buffer_of_a_failed_call() {
    let meeting = std::sync::Barrier::new(2);
    on_threads(2, &options().timeout(Duration::from_secs(2)), |comm| {
        let mut data = comm.allocate::<u32>(10_000).unwrap();
        data.fill(1);
        if comm.rank() == 0 {
            assert_eq!(
                comm.all_reduce(&mut data, Op::Sum).unwrap_err().kind(),
                ErrorKind::Deadline
            );
            meeting.wait();
            meeting.wait();
            assert!(data.iter().all(|&element| element == 1));
        } else {
            meeting.wait();
            assert!(comm.all_reduce(&mut data, Op::Sum).is_err());
            meeting.wait();
        }
    });
}
