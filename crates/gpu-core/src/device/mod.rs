//! *Device-driven* calls: one kernel does the whole call, and the host takes no part.
//!
//! Each block of a call's buffers is cut into *stripes*. A *worker* is the share of one thread block:
//! it runs the call's `program` on every so manyth stripe, and talks only to the worker with the same
//! number on each peer. So thread blocks never wait for each other.
//!
//! Messages travel in `rings` of slots in the receiver's memory. The kernel counts the calls itself,
//! so a graph can replay it. It turns to the host only after a long wait, through a `board`.

mod board;
mod program;
mod rings;

use std::sync::Arc;

use allfold_transport_core::Result;

pub use self::board::{Board, Control, Logged, Report, State};
pub use self::program::{Message, Operand, Pass, Phase, PhaseKind, Place, Program, Variant};
pub use self::rings::Rings;
use crate::handles::{Address, Stream};

/// One rank's end of a group's links.
#[derive(Debug, Clone, Copy)]
pub struct Endpoint {
    /// Its number in the group.
    pub rank: usize,
    /// How its memory is laid out, which is alike on all ranks.
    pub rings: Rings,
    /// That device memory.
    pub memory: Address,
    /// Its [`Board`], in pinned memory.
    pub board: Address,
    /// All the group's kernels run on one GPU, so their fences need reach no further.
    pub is_local: bool,
}

/// What a rank tells its peers of its buffers, in a call that may use windows.
#[derive(Debug, Clone, Default)]
pub struct Offer {
    /// The call uses windows if all ranks have the same token, and that is not 0.
    pub token: u64,
    /// By rank: what is added, cyclically, to the addresses of this rank's input and output, for that
    /// rank to find them. It is empty if that is always 0.
    pub shifts: Vec<[u64; 2]>,
}

/// A program, and what differs each time that it is run.
#[derive(Debug, Clone)]
pub struct DeviceCall {
    /// What the kernel does.
    pub program: Arc<Program>,
    /// The input and the output.
    pub buffers: [Address; 2],
    /// All that the ranks must agree on. The kernel [chains](chain) it to those of earlier calls.
    pub hash: u64,
    /// Names a captured call in the board's log. It is 0 for any other.
    pub id: u32,
    /// Read only if the program has a windowed variant.
    pub offer: Offer,
}

/// The calls that one launch makes on one group. A worker runs them in order, but workers do not wait
/// for each other, so no call may touch what another writes.
#[derive(Debug, Clone)]
pub struct Section {
    /// The group's links.
    pub endpoint: Endpoint,
    /// No call has used them, so their memory must be cleared first.
    pub is_new: bool,
    /// There is at least one.
    pub calls: Vec<DeviceCall>,
    /// So many of the group's calls must have ended first, because they are on another stream.
    pub after: Option<u64>,
}

impl Section {
    /// How many workers have anything to do.
    pub fn workers(&self) -> u32 {
        self.calls.iter().map(|call| call.program.workers).max().unwrap_or(1)
    }
}

/// A kernel that runs some [`Section`]s side by side. Dropping it calls no driver.
pub trait DeviceLaunch: Send + Sync {
    /// Puts it on `stream`, which it was made for. This blocks only while that stream's queue is full.
    ///
    /// # Safety
    ///
    /// This value, the endpoints and their peers' memory last until the calls have ended. The calls'
    /// buffers are valid, and used by nothing else, while the stream is at the kernel.
    unsafe fn enqueue(&self, stream: Stream) -> Result<()>;
}

/// The history hash after a call with this hash. It is a bijection of `history`, so ranks that have
/// differed once differ for good.
#[inline]
pub fn chain(history: u64, call: u64) -> u64 {
    (history.rotate_left(23) ^ call).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}
