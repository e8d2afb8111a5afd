//! What a call puts on its stream.

use allfold_reduce::DataType;

use crate::command::Command;

/// What a [`Launch`] must be ready for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Shape {
    /// How many kernels it has. There may be none.
    pub turns: u32,
    /// The type that its commands may reduce. With `None` they only copy.
    pub data_type: Option<DataType>,
    /// The length of its longest command.
    pub bytes: usize,
    /// How many commands may be posted and not complete, up to [`MAX_ROOM`](Self::MAX_ROOM).
    pub room: u32,
    /// A turn starts at its first command, and spins for the later ones. Otherwise it starts when
    /// its last has been posted, and may use the whole device.
    pub is_fed: bool,
    /// The first turn may start with the stream's arrival and spin, if its kernel is small. That
    /// hides the time that a kernel takes to start, and keeps other processes from the GPU.
    pub starts_early: bool,
    /// The stream waits after the last turn too.
    pub holds_stream: bool,
}

impl Shape {
    /// The most [`room`](Self::room).
    pub const MAX_ROOM: u32 = 256;
}

/// A stretch of a stream that the engine steers. No method, nor the drop, calls the driver.
///
/// The stream first reports that it has *arrived*. Then it waits for each *turn*, a kernel that runs
/// the commands posted for it, and at last for this value to be dropped. Unless its [`Shape`] says
/// so, no kernel runs while it waits, and other processes on the GPU lose no time to it.
///
/// A drop, at any moment, lets the commands that were posted run and the remaining turns do nothing.
pub trait Launch: Send {
    /// Whether all that was put on the stream before this has finished.
    fn has_arrived(&self) -> bool;

    /// Adds a command to the current turn, and ends that turn if `ends_turn`. Returns `false`, and
    /// does nothing, if there is no room. A turn must be left.
    ///
    /// The commands of one turn may run in any order, or at once.
    ///
    /// # Safety
    ///
    /// The command's operands are valid for kernels from when the stream arrives until the command
    /// is complete, and nothing else writes its sources or touches its destinations meanwhile.
    unsafe fn post(&mut self, command: &Command, ends_turn: bool) -> bool;

    /// How many commands, from the first on, are complete. The CPU and all GPUs see what they wrote.
    fn completed(&mut self) -> u64;
}
