//! Bad arguments get a clear error, and leave the group working.

use allfold::sim::{Fault, Gpu, Simulation};
use allfold::{
    Backend, Call, Collective, Communicator, DataType, ErrorKind, Op, RawBuffer, Result,
};

use crate::cases::{Memory, call, has_blocks};
use crate::harness::{on_threads, options};

/// One rank of three, the only one to make bad calls.
struct Caller<'a>(&'a Communicator);

const RANK: usize = 1;

impl Caller<'_> {
    /// `call` is refused, blocking or not, with an error that names the call and has `cause`.
    #[track_caller]
    fn refuses(&self, call: &Call, input: Option<RawBuffer>, output: RawBuffer, cause: &str) {
        let results: [Result<()>; 2] = match input {
            None => [
                self.0.run(call, output),
                self.0.start(call, output).wait().map(|_| ()).map_err(Into::into),
            ],
            Some(input) => [
                self.0.run(call, (input, output)),
                self.0.start(call, (input, output)).wait().map(|_| ()).map_err(Into::into),
            ],
        };
        for error in results.map(Result::unwrap_err) {
            let (text, start) = (error.to_string(), format!("rank {RANK}: {}", call.collective()));
            assert_eq!(error.kind(), ErrorKind::InvalidArgument, "{text}");
            assert!(text.starts_with(&start) && text.contains(cause), "{text}");
        }
    }

    /// As `refuses`, on separate buffers of these lengths, which must stay untouched.
    #[track_caller]
    fn refuses_lengths(&self, call: &Call, input: Option<usize>, output: usize, cause: &str) {
        let buffers =
            [input.unwrap_or(0), output].map(|len| Memory::new(DataType::F32, len, 0, None));
        let before = buffers[1].copy();
        // SAFETY: the buffers outlive the calls.
        let [from, to] = buffers.each_ref().map(|buffer| unsafe { buffer.raw(buffer.whole()) });
        self.refuses(call, input.map(|_| from), to, cause);
        assert_eq!(buffers[1].difference(&before), None);
    }
}

/// Has one rank make `bad_calls`, and shows that they took no place in the group's order.
fn with_caller(bad_calls: impl Fn(Caller) + Sync) {
    on_threads(3, &options(), |comm| {
        if comm.rank() == RANK {
            bad_calls(Caller(&comm));
        }
        let mut data = [comm.rank() as u8 + 1];
        comm.all_reduce(&mut data, Op::Sum).unwrap();
        assert_eq!(data, [6]);
    });
}

/// The sum or movement of each collective that `filter` accepts, with the caller as its root.
fn calls(filter: impl Fn(Collective) -> bool) -> impl Iterator<Item = Call> {
    let with_data = Collective::ALL.iter().copied().filter(|&each| each != Collective::Barrier);
    with_data.filter(move |&each| filter(each)).map(|each| call(each, Op::Sum, RANK))
}

#[test]
fn lengths_that_do_not_fit() {
    with_caller(|caller| {
        for call in calls(|_| true) {
            caller.refuses_lengths(&call, Some(6), 7, "the output has 7 elements");
            caller.refuses_lengths(&call, Some(6), 0, "the output has 0 elements");
        }
        for call in calls(has_blocks) {
            caller.refuses_lengths(&call, None, 7, "7 elements do not divide");
        }
    });
}

#[test]
fn a_refused_async_call_hands_its_buffers_back() {
    with_caller(|Caller(comm)| {
        let failed = comm.all_reduce_async((vec![1u8; 3], vec![2u8]), Op::Sum).wait().unwrap_err();
        assert_eq!(failed.buffers, (vec![1; 3], vec![2]));
    });
}

#[test]
fn a_root_outside_the_group() {
    with_caller(|caller| {
        for &collective in Collective::ALL.iter().filter(|each| each.is_rooted()) {
            for root in [3, 1 << 32, usize::MAX] {
                let cause = format!("the root is {root}, but the group has 3 ranks");
                caller.refuses_lengths(&call(collective, Op::Sum, root), None, 3, &cause);
            }
        }
    });
}

#[test]
fn counts_that_do_not_fit() {
    with_caller(|caller| {
        for call in calls(has_blocks) {
            let with = |counts: &[usize]| call.clone().counts(counts);
            caller.refuses_lengths(&with(&[]), None, 0, "0 counts for 3 ranks");
            caller.refuses_lengths(&with(&[1, 2]), None, 3, "2 counts for 3 ranks");
            caller.refuses_lengths(&with(&[1; 4]), None, 4, "4 counts for 3 ranks");
            caller.refuses_lengths(&with(&[1, 2, 3]), None, 9, "the buffer has 9 elements");
            caller.refuses_lengths(&with(&[1, 2, 3]), Some(9), 6, "the input has 9 elements");
        }
        for call in calls(|collective| !has_blocks(collective)) {
            caller.refuses_lengths(&call.counts(&[1; 3]), None, 3, "takes no counts");
        }
        let gather = Call::all_gather().counts(&[1; 3]).receive_counts(&[1; 3]);
        caller.refuses_lengths(&gather, None, 3, "only all_to_all takes receive counts");

        let swap =
            |received: &[usize]| Call::all_to_all().counts(&[1, 2, 3]).receive_counts(received);
        caller.refuses_lengths(&swap(&[3, 2]), Some(6), 5, "2 counts for 3 ranks");
        caller.refuses_lengths(&swap(&[2, 1, 3]), Some(6), 6, "sends itself 2 elements");
        caller.refuses_lengths(&swap(&[3, 2, 1]), None, 6, "in place");
        let only_received = Call::all_to_all().receive_counts(&[1; 3]);
        caller.refuses_lengths(&only_received, Some(3), 3, "the counts sent");
    });
}

#[test]
fn counts_that_overflow() {
    with_caller(|caller| {
        // Their sums wrap to 3, as elements or as bytes, in 64 bits or in 32.
        let too_large = "more than any buffer can hold";
        for (counts, cause) in [
            ([usize::MAX, 2, 2], too_large),
            ([1 << 63, 3, 1 << 63], too_large),
            ([1 << 62, 3, 0], too_large),
            ([1 << 32, 3, 0], "4294967299"),
        ] {
            for call in calls(has_blocks) {
                caller.refuses_lengths(&call.counts(&counts), None, 3, cause);
            }
        }
    });
}

#[test]
fn an_operator_that_does_not_suit_the_type() {
    with_caller(|caller| {
        let integers = Memory::new(DataType::I32, 3, 0, None);
        for &collective in Collective::ALL.iter().filter(|each| each.reduces()) {
            for (op, cause) in [
                (Op::And, "and works on integers, not on f32"),
                (Op::Or, "or works on integers, not on f32"),
                (Op::Xor, "xor works on integers, not on f32"),
                (Op::custom(|_: &mut [u32], _: &[u32]| {}), "the operator takes u32, not f32"),
            ] {
                caller.refuses_lengths(&call(collective, op, 0), None, 3, cause);
            }
            for factor in [0.5, f64::NAN, f64::INFINITY, 1e30] {
                // SAFETY: the buffer outlives the calls.
                let buffer = unsafe { integers.raw(0..3) };
                let call = call(collective, Op::ScaledSum(factor), 0);
                caller.refuses(&call, None, buffer, "whole number");
            }
        }
    });
}

#[test]
fn raw_buffers_that_overlap_but_are_not_in_place() {
    with_caller(|caller| {
        let memory = Memory::new(DataType::F32, 12, 0, None);
        for call in calls(|_| true) {
            let places = match call.collective() {
                Collective::AllGather | Collective::Gather => [(0..2, 0..6), (5..7, 0..6)],
                Collective::ReduceScatter | Collective::Scatter => [(0..6, 4..6), (1..7, 0..2)],
                _ => [(0..6, 1..7), (5..11, 0..6)],
            };
            for (input, output) in places {
                // SAFETY: the memory outlives the calls.
                let [input, output] = [input, output].map(|part| unsafe { memory.raw(part) });
                caller.refuses(&call, Some(input), output, "overlap");
            }
        }
    });
}

#[test]
fn raw_buffers_that_cannot_be() {
    with_caller(|caller| {
        let mut memory = [0u64; 8];
        let start = memory.as_mut_ptr().cast::<u8>();
        // SAFETY: each is within `memory`, which outlives the calls, or is refused unread.
        let raw = |start, len, data_type| unsafe { RawBuffer::new(start, len, data_type) };
        let good = raw(start.wrapping_add(32), 3, DataType::F32);
        for call in calls(|_| true) {
            for (bad, cause) in [
                (raw(start.wrapping_add(2), 3, DataType::F32), "not aligned for f32"),
                (raw(std::ptr::null_mut(), 3, DataType::F32), "cannot lie at 0x0"),
                (raw(start, 3 << 61, DataType::F32), "cannot lie at"),
            ] {
                caller.refuses(&call, None, bad, cause);
                caller.refuses(&call, Some(bad), good, cause);
                caller.refuses(&call, Some(good), bad, cause);
            }
            let other_type = raw(start, 3, DataType::U32);
            caller.refuses(&call, Some(other_type), good, "the input is u32 and the output is f32");
        }
    });
}

#[test]
fn an_empty_raw_buffer_may_be_null() {
    on_threads(3, &options(), |comm| {
        // SAFETY: there is no memory to use.
        let empty = unsafe { RawBuffer::new(std::ptr::null_mut(), 0, DataType::F64) };
        for call in calls(|_| true) {
            comm.run(&call, empty).unwrap();
            comm.run(&call, (empty, empty)).unwrap();
        }
        comm.barrier().unwrap();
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

#[test]
fn absurd_sizes_in_a_simulation() {
    let report = Simulation::new(2).ranks_per_node(2).run(|comm| async move {
        // Address space is all that these would take at first.
        for bytes in [1 << 45, usize::MAX] {
            let gpu = Gpu::open(&comm, 0);
            gpu.limit_memory([usize::MAX; 2]);
            let errors = [
                comm.allocate::<u8>(bytes).err(),
                comm.symmetric_heap_async(bytes).await.err(),
                gpu.allocate::<u8>(bytes).err(),
            ];
            assert_eq!(errors.map(|it| it.unwrap().kind()), [ErrorKind::OutOfMemory; 3]);
        }
        comm.all_reduce_async(vec![1u8], Op::Sum).await.unwrap()
    });
    assert_eq!(report.unwrap().results, [[2], [2]]);
}

#[test]
fn absurd_simulations() {
    let two = || Simulation::new(2);
    let seeded = (0..30).map(|seed| two().fault(Fault::seeded(seed, usize::MAX, u64::MAX)));
    let others = [Simulation::new(usize::MAX), two().fault(Fault::partition(0..))];
    for simulation in seeded.chain(others) {
        let error = simulation.run(|_| async {}).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
        assert!(error.to_string().len() < 500);
    }
    for call in calls(|it| it != Collective::Barrier) {
        let error = two().time(&call, DataType::F32, usize::MAX).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument, "{error}");
    }
}
