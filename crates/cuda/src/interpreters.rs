//! The kernels that run turns, and the grid that each launch gives them.

use allfold_gpu_core::Shape;
use allfold_reduce::DataType;
use allfold_transport_core::Result;

use crate::driver::Context;
use crate::module::{Function, Module};

/// As in kernels/pass.cuh.
pub(crate) const THREADS: u32 = 512;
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

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Grid {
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
    pub fn blocks(self) -> u32 {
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

    pub fn choose(&self, shape: &Shape) -> (Function, Grid) {
        let (function, resident) = self.functions[shape.data_type.map_or(0, |it| it as usize + 1)];
        (function, Grid::new(shape, resident))
    }
}
