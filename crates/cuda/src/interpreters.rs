//! The grid that a launch gives the kernel that runs its commands.

use allfold_gpu_core::Shape;

/// As in kernels/pass.cuh.
pub(crate) const THREADS: u32 = 512;
const WARPS: u32 = THREADS / 32;
/// One unit for each thread.
const BYTES_PER_BLOCK: usize = 16 * THREADS as usize;
/// Up to this length, one thread block finishes a command sooner than several, which must also
/// count how many of them are done.
const ONE_BLOCK_BYTES: usize = 3 * BYTES_PER_BLOCK;
/// A block runs commands up to this length side by side, a warp for each.
const ONE_WARP_BYTES: usize = BYTES_PER_BLOCK / WARPS as usize;
/// A persistent kernel polls the FIFO all the time, so it reads few commands at once.
const PERSISTENT_LOOKAHEAD: u32 = 4;

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Grid {
    teams: u32,
    team_blocks: u32,
    lookahead: u32,
}

impl Grid {
    /// It has at most `blocks`, or one.
    pub fn new(shape: &Shape, blocks: u32) -> Self {
        let workers = blocks.saturating_sub(1).max(1);
        let teams = match shape.bytes {
            ..=ONE_WARP_BYTES => 1,
            ..=ONE_BLOCK_BYTES if shape.share.is_some() => 1,
            _ => shape.width.clamp(1, WARPS.min(workers)),
        };
        let team_blocks = match shape.bytes {
            ..=ONE_BLOCK_BYTES => 1,
            bytes => bytes.div_ceil(BYTES_PER_BLOCK).min((workers / teams) as usize) as u32,
        };
        let lookahead =
            if shape.share.is_some() { PERSISTENT_LOOKAHEAD } else { WARPS.min(shape.depth + 1) };
        Self { teams, team_blocks, lookahead }
    }

    /// Several workers need one more block, which relays commands to them.
    pub fn blocks(self) -> u32 {
        let workers = self.teams * self.team_blocks;
        workers + u32::from(workers > 1)
    }
}
