//! Rewrites a reduction to work on a widened or scaled copy of its input, a stripe at a time.

use allfold_reduce::DataType;

use crate::algorithms::{Algorithm, Seat};
use crate::call::Collective;
use crate::op::OpKind;
use crate::schedule::Buffer::{Input, Output, Staging};
use crate::schedule::{Blocks, Index, Operand, Round, Schedule, Step, StepKind};
use crate::signature::Signature;
use crate::spec::GroupSpec;

/// The type in which a call must be staged, if it cannot work on the caller's elements as they are.
pub(crate) fn staging_type(
    signature: &Signature,
    algorithm: Algorithm,
    spec: &GroupSpec,
) -> Option<DataType> {
    let scales = signature.op == OpKind::ScaledSum;
    let widens = (spec.wide || spec.reproducible)
        && signature.collective.reduces()
        && signature.op.rounds()
        && matches!(signature.data_type, DataType::F16 | DataType::BF16)
        // Within one step, partial results are f32 anyway.
        && (scales || !algorithm.reduces_in_one_step());
    if widens { Some(DataType::F32) } else { scales.then_some(signature.data_type) }
}

/// `schedule`, run in place on the staging buffer between a conversion into it and one out of it.
pub(crate) fn staged(mut schedule: Schedule, seat: &Seat) -> Schedule {
    let scatters = seat.collective == Collective::ReduceScatter;
    let loops = schedule.rounds.iter_mut().flat_map(|round| &mut round.loops);
    let steps = loops.flat_map(|looped| &mut looped.steps);
    for operand in steps.flat_map(|step| step.sources.iter_mut().chain(&mut step.destinations)) {
        let Operand::Local(blocks) = operand else { continue };
        match blocks.buffer {
            Output if scatters => *blocks = Staging.block(seat.rank),
            Input | Output => blocks.buffer = Staging,
            _ => {}
        }
    }

    let convert = |from: Blocks, to| Step { kind: StepKind::Convert, ..Step::copy(from, to) };
    let (mut first, mut last) = (Round::default(), Round::default());
    if scatters {
        let each = Index::cycle(0, 1, seat.ranks);
        first.repeat(seat.ranks, [convert(Input.block(each), Staging.block(each))]);
        last.step(convert(Staging.block(seat.rank), Output.block(0)));
    } else {
        let parts = schedule.parts;
        first.step(convert(Input.blocks(0, parts), Staging.blocks(0, parts)));
        if seat.collective == Collective::AllReduce || seat.rank == seat.root {
            last.step(convert(Staging.blocks(0, parts), Output.blocks(0, parts)));
        }
    }
    schedule.rounds.insert(0, first);
    schedule.rounds.push(last);
    schedule.striped()
}
