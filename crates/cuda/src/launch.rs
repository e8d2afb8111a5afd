//! Putting a launch on a stream, and steering it.
//!
//! ```text
//! write arrived, wait for gate 0 | kernel | wait for gate 1 | kernel | ... | wait for the drop
//! ```

use std::mem::ManuallyDrop;
use std::sync::Arc;

use allfold_gpu_core::{Address, Command, Launch, Shape, Stream};
use allfold_reduce::DataType;
use allfold_transport_core::Result;
use cudarc::driver::sys::{self, CUstreamBatchMemOpParams, CUstreamBatchMemOpType};

use crate::driver::{Context, Status, handle, invalid, lock};
use crate::gpu::Shared;
use crate::module::{Function, Module};
use crate::record::Record;
use crate::slot::Slot;

/// As in kernels/pass.cuh.
const THREADS: u32 = 512;
const WARPS: u32 = THREADS / 32;
/// One unit for each thread.
const BYTES_PER_BLOCK: usize = 16 * THREADS as usize;
/// A fed kernel runs this many commands at once, so that both directions of the bus are busy.
const FED_TEAMS: u32 = 4;
const FED_BLOCKS_PER_TEAM: u32 = 6;
/// One block does this much sooner than several can share a command and count themselves out.
const ONE_BLOCK_BYTES: usize = 3 * BYTES_PER_BLOCK;
/// A block runs commands up to this length side by side, a warp for each.
const ONE_WARP_BYTES: usize = BYTES_PER_BLOCK / WARPS as usize;
/// From this much room on, longer commands run side by side too.
const ROOM_FOR_TEAMS: u32 = 8;
/// So many fed kernels fit on the device. Each may spin until another has made progress.
const FED_AT_ONCE: u32 = 16;
/// Gates are compared cyclically, in 32 bits.
const MAX_TURNS: u32 = 1 << 20;

/// The parameter of a kernel, as in kernels/turn.cu.
#[repr(C)]
struct Turn {
    ring: Address,
    mirror: Address,
    done: Address,
    counters: Address,
    cursors: Address,
    first_tag: u64,
    slot_mask: u32,
    number: u32,
    is_last: u32,
    grid: Grid,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Grid {
    teams: u32,
    team_blocks: u32,
    ring_window: u32,
    mirror_window: u32,
}

impl Grid {
    /// Its blocks wait for each other, so there are no more than are `resident` at once.
    fn new(shape: &Shape, resident: u32) -> Self {
        let resident = if shape.is_fed { resident / FED_AT_ONCE } else { resident };
        let (room, workers) = (shape.room.max(1), resident.saturating_sub(1).max(1));
        let wanted = match shape.bytes {
            ..=ONE_BLOCK_BYTES => 1,
            bytes => bytes.div_ceil(BYTES_PER_BLOCK).min(workers as usize) as u32,
        };
        let window = room.min(WARPS);
        let (team_blocks, teams, ring_window, mirror_window) = if shape.is_fed {
            // A block reports once for each window, and the host waits for every command.
            (wanted.min(FED_BLOCKS_PER_TEAM), room.min(FED_TEAMS), room.min(FED_TEAMS), 1)
        } else if room >= ROOM_FOR_TEAMS && shape.bytes > ONE_WARP_BYTES {
            (wanted, window, window, window)
        } else {
            (wanted, 1, window, window)
        };
        let teams = 1 << teams.min(workers / team_blocks).ilog2();
        Self { teams, team_blocks, ring_window, mirror_window }
    }

    /// Several workers need one more block, which relays commands to them.
    fn blocks(self) -> u32 {
        let workers = self.teams * self.team_blocks;
        workers + u32::from(workers > 1)
    }
}

/// The kernels that run turns.
pub(crate) struct Interpreters {
    /// The one that only copies, then one for each type, with how many blocks fill the device.
    functions: Vec<(Function, u32)>,
    _module: Module,
}

impl Interpreters {
    /// Loads them into `context`, which is current.
    pub fn load(context: &Context) -> Result<Self> {
        let module = Module::load(include_str!("../kernels/turn.ptx"))?;
        let names = ["copy"].into_iter().chain(DataType::ALL.map(DataType::name));
        let functions = names.map(|name| {
            let function = module.function(&format!("turn_{name}"))?;
            Ok((function, function.resident_blocks(context, THREADS)?))
        });
        Ok(Self { functions: functions.collect::<Result<_>>()?, _module: module })
    }

    fn choose(&self, shape: &Shape) -> (Function, Grid) {
        let (function, resident) = self.functions[shape.data_type.map_or(0, |it| it as usize + 1)];
        (function, Grid::new(shape, resident))
    }
}

pub(crate) struct CudaLaunch {
    shared: Arc<Shared>,
    record: ManuallyDrop<Record>,
    shape: Shape,
    first_tag: u64,
    /// How many turns have had their last command.
    ended_turns: u32,
    is_enqueued: bool,
}

impl CudaLaunch {
    pub fn new(shared: &Arc<Shared>, stream: Stream, shape: &Shape) -> Result<Self> {
        if shape.room > Shape::MAX_ROOM || shape.turns > MAX_TURNS {
            return Err(invalid(format!(
                "a launch has at most {MAX_TURNS} turns and room for {} commands, not {} and {}",
                Shape::MAX_ROOM,
                shape.turns,
                shape.room
            )));
        }
        let _restore = shared.context.enter()?;
        let slots = Record::slots_for(shape.room);
        let mut record = match shared.admit(slots) {
            Some(record) => record,
            None => {
                let mut spoiled = Vec::new();
                Record::new(slots, stream, &mut spoiled)
                    .inspect_err(|_| lock(&shared.records).fail(spoiled))?
            }
        };
        record.begin(shape.turns);
        let mut launch = Self {
            shared: Arc::clone(shared),
            first_tag: record.posted,
            record: ManuallyDrop::new(record),
            shape: *shape,
            ended_turns: 0,
            is_enqueued: false,
        };
        // After a failure, the drop opens the gates that did reach the stream.
        launch.enqueue(stream)?;
        launch.is_enqueued = true;
        Ok(launch)
    }

    fn enqueue(&self, stream: Stream) -> Result<()> {
        let (record, shape) = (&*self.record, &self.shape);
        let wait = |turn| wait_for(record.gate(), record.first_gate.wrapping_add(turn));
        let gates = shape.turns + u32::from(shape.holds_stream);
        let (function, grid) = self.shared.interpreters.choose(shape);
        let is_gated = gates > 0 && !(shape.starts_early && shape.turns > 0 && grid.blocks() == 1);
        let mut start = [write(record.arrived(), record.first_gate), wait(0)];
        // SAFETY: a record is freed only after the device has been idle.
        unsafe { submit(stream, &mut start[..if is_gated { 2 } else { 1 }]) }?;

        for number in 0..shape.turns {
            let turn = Turn {
                ring: record.ring(),
                mirror: record.mirror(),
                done: record.done(),
                counters: record.counters(),
                cursors: record.cursors(),
                first_tag: self.first_tag,
                slot_mask: record.slots() as u32 - 1,
                number,
                is_last: (number + 1 == shape.turns).into(),
                grid,
            };
            // SAFETY: the record is not reused until the last turn has reported its last command.
            unsafe { function.launch(stream, grid.blocks(), THREADS, &turn) }?;
            if number + 1 < gates {
                // SAFETY: as for the first gate.
                unsafe { submit(stream, &mut [wait(number + 1)]) }?;
            }
        }
        Ok(())
    }
}

impl Launch for CudaLaunch {
    fn has_arrived(&self) -> bool {
        self.record.has_arrived()
    }

    unsafe fn post(&mut self, command: &Command, ends_turn: bool) -> bool {
        assert!(self.ended_turns < self.shape.turns, "the launch has no turn left");
        let record = &mut *self.record;
        if record.posted - record.completed() >= self.shape.room.into() {
            return false;
        }
        record.post(Slot::new(command, self.shape.data_type, ends_turn));
        if ends_turn || self.shape.is_fed {
            record.open(record.first_gate.wrapping_add(self.ended_turns));
        }
        self.ended_turns += u32::from(ends_turn);
        true
    }

    fn completed(&mut self) -> u64 {
        self.record.completed() - self.first_tag
    }
}

impl Drop for CudaLaunch {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let mut record = unsafe { ManuallyDrop::take(&mut self.record) };
        if self.ended_turns < self.shape.turns {
            record.post(Slot::stop());
        }
        record.open(record.last_gate);
        let mut records = lock(&self.shared.records);
        if self.is_enqueued { records.retire(record) } else { records.fail(record.into_blocks()) }
    }
}

/// Stores `value` once all earlier work of the stream is visible.
fn write(address: Address, value: u32) -> CUstreamBatchMemOpParams {
    let mut operation = CUstreamBatchMemOpParams { pad: [0; 6] };
    operation.writeValue.operation = CUstreamBatchMemOpType::CU_STREAM_MEM_OP_WRITE_VALUE_32;
    operation.writeValue.address = address;
    operation.writeValue.__bindgen_anon_1.value = value;
    operation
}

/// Waits until the word has reached `value`, counting cyclically.
fn wait_for(address: Address, value: u32) -> CUstreamBatchMemOpParams {
    let mut operation = CUstreamBatchMemOpParams { pad: [0; 6] };
    operation.waitValue.operation = CUstreamBatchMemOpType::CU_STREAM_MEM_OP_WAIT_VALUE_32;
    operation.waitValue.address = address;
    operation.waitValue.__bindgen_anon_1.value = value;
    operation.waitValue.flags = sys::CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_GEQ as u32;
    operation
}

/// # Safety
///
/// The words that the operations name stay valid until the stream has passed them.
unsafe fn submit(stream: Stream, operations: &mut [CUstreamBatchMemOpParams]) -> Result<()> {
    let count = operations.len() as u32;
    // SAFETY: the driver copies the operations, and the caller keeps their words.
    unsafe { sys::cuStreamBatchMemOp_v2(handle(stream), count, operations.as_mut_ptr(), 0) }
        .or_cannot("make a stream wait")
}
