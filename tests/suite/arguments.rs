//! Bad arguments get a clear error, and leave the group working.

use allfold::{Backend, ErrorKind, Op};

use crate::harness::{on_threads, options};

#[test]
fn buffers_of_different_lengths() {
    on_threads(2, &options(), |comm| {
        let error = comm.all_reduce((&[1u8; 3], &mut [0u8; 4]), Op::Sum).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
        assert!(error.to_string().contains("input has 3 elements and the output has 4"), "{error}");

        let failed = comm.all_reduce_async((vec![1u8; 3], vec![2u8]), Op::Sum).wait().unwrap_err();
        assert_eq!(failed.buffers, (vec![1; 3], vec![2]));
        comm.barrier().unwrap();
    });
}

#[test]
fn a_bitwise_operator_on_floats() {
    on_threads(1, &options(), |comm| {
        let error = comm.all_reduce(&mut [1.0f32], Op::Xor).unwrap_err();
        assert_eq!(error.to_string(), "rank 0: all_reduce: xor works on integers, not on f32");
    });
}

#[test]
fn absurd_allocations() {
    for backend in [Backend::Shm, Backend::Tcp] {
        on_threads(2, &options().backend(backend), |comm| {
            for len in [usize::MAX, 1 << 59, 1 << 50] {
                assert_eq!(comm.allocate::<f64>(len).unwrap_err().kind(), ErrorKind::OutOfMemory);
            }
            assert_eq!(*comm.allocate::<f64>(3).unwrap(), [0.0; 3]);
        });
    }
}
