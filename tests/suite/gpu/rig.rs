//! One rank's part in some cases, on a real or a simulated GPU.

use std::ops::Range;

use allfold::gpu::{Enqueued, Stream};
use allfold::{Collective, Communicator, DataType, RawBuffer};

use crate::cases::{Reference, hash};

/// The choice of memory that other processes can map.
const MAPPABLE: usize = 2;
const UNTOUCHED: u8 = 0xa5;
const TRAILING_GUARD_BYTES: usize = 64;

pub trait Rig {
    type Stream: Stream;
    type Memory;

    fn stream(&self) -> &Self::Stream;

    /// `choice` picks among the kinds of memory.
    fn upload(&self, bytes: &[u8], choice: usize) -> (Self::Memory, *mut u8);

    async fn download(&self, memory: &Self::Memory) -> Vec<u8>;
}

/// A buffer between guard bytes, and what it should hold in the end.
struct Watched<M> {
    memory: M,
    start: *mut u8,
    expected: Vec<u8>,
    /// The bytes that must be as expected.
    checked: Vec<Range<usize>>,
}

struct Staged<M> {
    input: Option<RawBuffer>,
    output: RawBuffer,
    buffers: Vec<Watched<M>>,
}

fn stage<R: Rig>(
    rig: &R,
    reference: &Reference,
    rank: usize,
    is_mappable: bool,
) -> Staged<R::Memory> {
    let case = &reference.case;
    let (size, mut buffers) = (case.data_type.size(), Vec::new());
    let [input, output] =
        [reference.input(rank), reference.output(rank)].map(Option::unwrap_or_default);
    // Each of `before` and `after` is an offset in elements, and the bytes there.
    let mut add = |len: usize, before: (usize, &[u8]), after: (usize, &[u8]), is_all_checked| {
        let choice = hash(!case.seed, rank, buffers.len()) as usize;
        let lead = [0, 1, 3, 64][choice % 4] * size;
        let place = |(at, bytes): (usize, &[u8])| lead + at * size..lead + at * size + bytes.len();
        let mut expected = vec![UNTOUCHED; lead + len * size + TRAILING_GUARD_BYTES];
        expected[place(before)].copy_from_slice(before.1);
        let (memory, start) =
            rig.upload(&expected, if is_mappable { MAPPABLE } else { choice / 4 });
        expected[place(after)].copy_from_slice(after.1);
        let inner = if is_all_checked { lead..lead + len * size } else { place(after) };
        let checked = vec![0..lead, inner, lead + len * size..expected.len()];
        buffers.push(Watched { memory, start, expected, checked });
        // SAFETY: the memory is kept, and left alone, until the stream has passed the call.
        move |part: Range<usize>| unsafe {
            RawBuffer::new(start.wrapping_add(lead + part.start * size), part.len(), case.data_type)
        }
    };
    let (input, output) = if case.collective == Collective::Barrier {
        (None, add(0, (0, &[]), (0, &[]), true)(0..0))
    } else if case.in_place.contains(rank) {
        let (len, source, target) = reference.in_place(rank);
        let is_all_checked = case.collective != Collective::ReduceScatter;
        let part = add(len, (source.start, &input), (target.start, &output), is_all_checked);
        match case.aliased.contains(rank) {
            true => (Some(part(source)), part(target)),
            false => (None, part(0..len)),
        }
    } else {
        let [from, to] = [&input, &output].map(|bytes| bytes.len() / size);
        let source = add(from, (0, &input), (0, &input), true)(0..from);
        (Some(source), add(to, (0, &[]), (0, &output), true)(0..to))
    };
    Staged { input, output, buffers }
}

/// Puts all the calls on the stream before it waits for any. Panics unless every output equals
/// its reference's, and all else is untouched.
pub async fn check<R: Rig>(
    comm: &Communicator,
    rig: &R,
    references: &[Reference],
    registers: bool,
) {
    let (rank, ranks) = (comm.rank(), comm.size());
    let stage = |it: &Reference| stage(rig, it, rank, registers && !it.case.seed.is_multiple_of(5));
    let (staged, mut registrations) = (Vec::from_iter(references.iter().map(stage)), Vec::new());
    for (staged, nth) in staged.iter().filter(|_| registers).flat_map(|it| [(it, 0), (it, 1)]) {
        let Watched { start, expected, .. } = staged.buffers.get(nth).unwrap_or(&staged.buffers[0]);
        // SAFETY: it is the whole buffer, which outlives its registration.
        let whole = unsafe { RawBuffer::new(*start, expected.len(), DataType::U8) };
        // All ranks fail if some memory cannot be mapped, and the call must be right all the same.
        registrations.push(comm.register_gpu_async(whole).await);
    }
    let enqueue = |(reference, staged): (&Reference, &Staged<_>)| -> Enqueued {
        let call = reference.case.call(reference.mode, rank, ranks);
        match staged.input {
            Some(input) => comm.enqueue(rig.stream(), &call, (input, staged.output)).unwrap(),
            None => comm.enqueue(rig.stream(), &call, staged.output).unwrap(),
        }
    };
    for call in references.iter().zip(&staged).map(enqueue).collect::<Vec<_>>() {
        call.await.unwrap();
    }
    for (Reference { case, mode, .. }, staged) in references.iter().zip(&staged) {
        for (nth, Watched { memory, expected, checked, .. }) in staged.buffers.iter().enumerate() {
            let got = rig.download(memory).await;
            let differing =
                checked.iter().find(|&part| got[part.clone()] != expected[part.clone()]);
            let wrong = differing.and_then(|part| part.clone().find(|&at| got[at] != expected[at]));
            assert_eq!(wrong, None, "rank {rank} of {ranks}, buffer {nth}: {mode:?}, {case:?}");
        }
    }
}
