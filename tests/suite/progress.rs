//! Calls advance without being polled, and from several threads.

use std::time::{Duration, Instant};

use allfold::{Backend, Op};

use crate::harness::{TIMEOUT, on_threads, options};

#[test]
fn an_async_call_ends_without_a_poll() {
    for backend in [Backend::Shm, Backend::Tcp] {
        on_threads(3, &options().backend(backend), |comm| {
            std::thread::sleep(Duration::from_millis(60 * comm.rank() as u64));
            let pending = comm.all_reduce_async(vec![1u32; 1 << 20], Op::Sum);
            let started = Instant::now();
            while !pending.is_finished() {
                assert!(started.elapsed() < TIMEOUT);
                std::thread::sleep(Duration::from_millis(1));
            }
            assert_eq!(pending.wait().unwrap(), vec![3; 1 << 20]);
        });
    }
}

#[test]
fn threads_can_share_a_communicator() {
    on_threads(2, &options(), |comm| {
        std::thread::scope(|scope| {
            for thread in 0..4 {
                let comm = &comm;
                scope.spawn(move || {
                    for _ in 0..300 {
                        let mut data = vec![1u64; 500];
                        match thread % 2 {
                            0 => comm.all_reduce(&mut data, Op::Sum).unwrap(),
                            _ => data = comm.all_reduce_async(data, Op::Sum).wait().unwrap(),
                        }
                        assert_eq!(data, [2; 500]);
                    }
                });
            }
        });
    });
}

#[test]
fn dropping_a_communicator_lets_its_calls_finish() {
    on_threads(2, &options(), |comm| {
        let pending = comm.all_reduce_async(vec![1u8; 5 << 20], Op::Sum);
        if comm.rank() == 1 {
            assert_eq!(pending.wait().unwrap(), vec![2; 5 << 20]);
        }
    });
}
