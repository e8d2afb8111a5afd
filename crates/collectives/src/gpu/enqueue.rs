//! What the caller's thread does for a call: it puts all that may be needed on the stream.

use std::sync::MutexGuard;

use allfold_gpu_core::{Address, Export, Gpu, Memory, Scope, Shape, Stream};
use allfold_transport_core::Result;
use bytemuck::Zeroable;

use super::pass::Pass;
use super::pipeline::Pipeline;
use super::{GpuCall, GpuGroup, Turns, Way};
use crate::call::Collective;
use crate::group_id::GroupId;
use crate::op::OpKind;
use crate::request::Request;
use crate::schedule::Buffer::{Input, Output};

/// A pipeline's kernel spins only in its last turn. Each turn takes two places in the stream's
/// queue, so there are many only where spinning would keep another process from the GPU.
const MOST_TURNS: usize = 4;
const MOST_TIME_SLICED_TURNS: usize = 33;
const PIPELINE_ROOM: usize = 16;
/// What a kernel is sized for when only the peers know how long its commands are.
const UNKNOWN_BYTES: usize = 64 << 20;

/// A buffer that peers cannot reach, and the memory that stands in for it.
struct Detour {
    spare: Box<dyn Memory>,
    original: Address,
    bytes: usize,
    is_input: bool,
    is_output: bool,
}

struct Preparation<'a> {
    gpu: &'a dyn Gpu,
    stream: Stream,
    shape: Shape,
    detours: Vec<Detour>,
}

/// Puts calls on `stream` that then advance together. Only one of them may reduce.
/// `admit` is asked first if a call that is refused later would leave an output changed.
///
/// # Safety
///
/// The requests' buffers are valid, and used by nothing else, from when the stream reaches the
/// calls until it has passed them.
pub(crate) unsafe fn prepare(
    stream: Stream,
    calls: &mut [(MutexGuard<'_, GpuGroup>, Request)],
    admit: impl Fn(GroupId, &Request) -> Result<()>,
) -> Result<Vec<GpuCall>> {
    let Some(gpu) = calls.first().map(|(group, _)| group.gpu.clone()) else {
        return Ok(Vec::new());
    };
    let shape = Shape {
        turns: 0,
        data_type: None,
        bytes: 0,
        room: 0,
        is_fed: false,
        starts_early: false,
        holds_stream: false,
    };
    let mut preparation = Preparation { gpu: &*gpu, stream, shape, detours: Vec::new() };
    let ways = calls.iter_mut().map(|(group, request)| {
        let (rank, collective) = (group.spec.rank, request.signature.collective);
        let way = preparation.add(group, request);
        way.map_err(|error| error.within(format_args!("rank {rank}: {collective}")))
    });
    let ways = ways.collect::<Result<Vec<_>>>()?;

    let Preparation { shape, detours, .. } = preparation;
    if detours.iter().any(|detour| detour.is_output) {
        calls.iter().try_for_each(|(group, request)| admit(group.id, request))?;
    }
    for Detour { spare, original, bytes, .. } in detours.iter().filter(|it| it.is_input) {
        // SAFETY: the caller lends the one, and the other is borrowed for this stream.
        unsafe { gpu.copy(stream, spare.address(), *original, *bytes) }?;
    }
    let share = Turns::share(gpu.launch(stream, &shape)?, &shape);
    for Detour { spare, original, bytes, .. } in detours.iter().filter(|it| it.is_output) {
        // SAFETY: as above.
        unsafe { gpu.copy(stream, *original, spare.address(), *bytes) }?;
    }
    Ok(ways.into_iter().map(|way| GpuCall { turns: share(), way }).collect())
}

/// The launch of a call that only copies `pieces` of at most `bytes`, and holds its stream.
pub(crate) fn pipeline_shape(pieces: usize, bytes: usize, is_time_sliced: bool) -> Shape {
    let most = if is_time_sliced { MOST_TIME_SLICED_TURNS } else { MOST_TURNS };
    let (turns, room) = (most.min(pieces) as u32, PIPELINE_ROOM.min(pieces) as u32);
    Shape {
        turns,
        data_type: None,
        bytes,
        room,
        is_fed: true,
        starts_early: false,
        holds_stream: true,
    }
}

impl Preparation<'_> {
    fn add(&mut self, group: &mut GpuGroup, request: &Request) -> Result<Way> {
        let signature = &request.signature;
        if signature.collective == Collective::Barrier {
            self.shape.holds_stream = true;
            return Ok(Way::Barrier(false));
        }
        let bytes = [Input, Output].map(|buffer| request.used_bytes(buffer, &group.spec));
        let mut exports = [(Export::zeroed(), Scope::Host); 2];
        for (at, name) in ["the input", "the output"].into_iter().enumerate() {
            if bytes[at] > 0 {
                let exported = self.gpu.export(request.addresses()[at], bytes[at]);
                exports[at] = exported.map_err(|error| error.within(name))?;
            }
        }

        let Some(sharing) = group.sharing.clone().filter(|_| signature.op != OpKind::Custom) else {
            let pipeline = Pipeline::new(request, group)?;
            let most = if group.is_time_sliced { MOST_TIME_SLICED_TURNS } else { MOST_TURNS };
            self.add_turns(most.min(pipeline.pieces() + 1), PIPELINE_ROOM, pipeline.piece_bytes());
            self.shape.is_fed = true;
            return Ok(Way::Pipeline(pipeline));
        };
        let is_all_to_all = signature.collective == Collective::AllToAll;
        if !sharing.duties.is_empty() {
            let each = if is_all_to_all { group.spec.topology.ranks } else { 1 };
            let others = if request.knows_all_counts() { 0 } else { UNKNOWN_BYTES };
            self.add_turns(1, sharing.duties.len() * each, bytes[0].max(bytes[1]).max(others));
            self.shape.starts_early = !group.is_time_sliced;
            if signature.collective.reduces() {
                self.shape.data_type = Some(signature.data_type);
            }
        }
        self.shape.holds_stream |= sharing.scope > Scope::Rank || sharing.duties.is_empty();

        let [(mut input, input_scope), (mut output, output_scope)] = exports;
        let is_one = (input.address, bytes[0]) == (output.address, bytes[1]) && bytes[0] > 0;
        // A block could be overwritten before its reader has come.
        let crosses = is_one && is_all_to_all;
        let lies_in_one = is_one && !crosses && input_scope < sharing.scope;
        if input_scope < sharing.scope || crosses {
            input = self.detour(input.address, bytes[0], (true, lies_in_one))?;
        }
        if lies_in_one {
            output = input;
        } else if output_scope < sharing.scope {
            output = self.detour(output.address, bytes[1], (false, true))?;
        }
        Ok(Way::Pass(Pass::new(sharing, [input, output])))
    }

    fn add_turns(&mut self, turns: usize, room: usize, bytes: usize) {
        let shape = &mut self.shape;
        shape.turns += turns as u32;
        shape.room = Shape::MAX_ROOM.min(shape.room + room as u32);
        shape.bytes = shape.bytes.max(bytes);
    }

    fn detour(
        &mut self,
        original: Address,
        bytes: usize,
        (is_input, is_output): (bool, bool),
    ) -> Result<Export> {
        let spare = self.gpu.borrow(self.stream, bytes).map_err(|error| {
            error.within("the peers cannot use the buffer itself, and it cannot be copied")
        })?;
        let (export, _) = self.gpu.export(spare.address(), bytes)?;
        self.detours.push(Detour { spare, original, bytes, is_input, is_output });
        Ok(export)
    }
}
