//! One rank's part in a case.

use allfold::{Call, Collective, Communicator, RawBuffer, Result};

use super::{Memory, Reference, hash};

/// Makes this rank's call. If that succeeds, panics unless its output equals the reference's and
/// all else is untouched: its input, a buffer that it has no use for, and the guards of each.
pub async fn check(comm: &Communicator, reference: &Reference) -> Result<()> {
    let (case, rank) = (&reference.case, comm.rank());
    let blocking = case.blocking.contains(rank) && comm.backend() != "sim";
    if case.collective == Collective::Barrier {
        return if blocking { comm.barrier() } else { Ok(comm.barrier_async().await?) };
    }
    let call = case.call(reference.mode, rank, comm.size());
    let (input, output) = (reference.input(rank), reference.output(rank));
    let choice = |which| hash(!case.seed, rank, which) as usize;
    let memory = |len, which| {
        let sharer = case.shared.contains(rank).then_some(comm);
        Memory::new(case.data_type, len, [0, 1, 3, 64][choice(which) % 4], sharer)
    };
    let compare = |name: &str, got: &Memory, expected: &Memory| {
        if let Some(difference) = got.difference(expected) {
            let (ranks, mode, algorithm) = (comm.size(), reference.mode, comm.last_algorithm());
            panic!(
                "rank {rank} of {ranks}, {name}: {difference}; {algorithm:?}, {mode:?}, {case:?}"
            );
        }
    };

    if case.in_place.contains(rank) {
        let (len, source, target) = reference.in_place(rank);
        let mut buffer = memory(len, 0);
        buffer.write(source.start, &input.unwrap_or_default());
        let mut expected = buffer.copy();
        // SAFETY: the buffer is left alone until the call has ended.
        let [whole, from, to] =
            [0..len, source, target.clone()].map(|part| unsafe { buffer.raw(part) });
        match case.aliased.contains(rank) {
            true => perform(comm, &call, blocking, Some(from), to).await?,
            false => perform(comm, &call, blocking, None, whole).await?,
        }
        if case.collective == Collective::ReduceScatter {
            // The other blocks may hold anything.
            expected.write(0, buffer.read(0..len));
        }
        expected.write(target.start, &output.unwrap_or_default());
        compare("buffer", &buffer, &expected);
    } else {
        let len = |bytes: &Option<Vec<u8>>| match bytes {
            Some(bytes) => bytes.len() / case.data_type.size(),
            None => [0, 5, case.len][choice(2) % 3],
        };
        let (mut source, target) = (memory(len(&input), 0), memory(len(&output), 1));
        source.write(0, &input.unwrap_or_default());
        let (unchanged, mut expected) = (source.copy(), target.copy());
        // SAFETY: the buffers are left alone until the call has ended.
        let [from, to] = [&source, &target].map(|buffer| unsafe { buffer.raw(buffer.whole()) });
        perform(comm, &call, blocking, Some(from), to).await?;
        expected.write(0, &output.unwrap_or_default());
        compare("input", &source, &unchanged);
        compare("output", &target, &expected);
    }
    Ok(())
}

async fn perform(
    comm: &Communicator,
    call: &Call,
    blocking: bool,
    input: Option<RawBuffer>,
    output: RawBuffer,
) -> Result<()> {
    match (input, blocking) {
        (None, true) => comm.run(call, output),
        (Some(input), true) => comm.run(call, (input, output)),
        (None, false) => Ok(comm.start(call, output).await.map(|_| ())?),
        (Some(input), false) => Ok(comm.start(call, (input, output)).await.map(|_| ())?),
    }
}
