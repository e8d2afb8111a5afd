//! What a call puts on its stream.

use allfold_reduce::DataType;

use crate::command::Command;

/// What a [`Launch`] must be ready for.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Shape {
    /// How many kernels it has. There may be none.
    pub kernels: u32,
    /// The type that its commands may reduce. With `None` they only copy.
    pub data_type: Option<DataType>,
    /// The length of its longest command.
    pub bytes: usize,
    /// At least so many commands may be posted and not complete, up to
    /// [`MAX_DEPTH`](Self::MAX_DEPTH).
    pub depth: u32,
    /// How many commands are worth running side by side.
    pub width: u32,
    /// `Some(n)` if the kernels are *persistent*: they may start before their last command is
    /// posted, and commands may wait for each other. Such kernels use `1 / n` of the device. With
    /// `None`, a kernel uses all of it.
    pub share: Option<u32>,
    /// Whatever its share, a kernel has no more thread blocks than this.
    pub most_blocks: Option<u32>,
    /// The first kernel may start with the stream's arrival and spin, unless it takes the whole
    /// device. That hides the time that a kernel takes to start, and keeps other processes from the
    /// GPU.
    pub starts_early: bool,
}

impl Shape {
    /// The most [`depth`](Self::depth).
    pub const MAX_DEPTH: u32 = 256;
}

/// A stretch of a stream that the engine controls. No method, nor the drop, calls the driver.
///
/// The stream first reports that it has *arrived*. Then it waits to start each kernel, which runs
/// the commands posted for it, and at last for this value to be dropped. No kernel runs while the
/// stream waits, so other processes on the GPU lose no time to it.
///
/// A drop, at any moment, [stops](Self::stop) it first.
///
/// # Safety
///
/// Callers use a call's buffers once it has arrived, and free the operands of a command once it is
/// complete. Neither may be reported early.
pub unsafe trait Launch: Send {
    /// Whether all that was put on the stream before this has finished.
    fn has_arrived(&self) -> bool;

    /// Adds a command to the current kernel, which must exist, and returns its number. Numbers
    /// grow, but not always by one. `None` if there is no room.
    ///
    /// It starts once all commands numbered below `after` are complete. Otherwise the commands of
    /// one kernel run in any order, or at once.
    ///
    /// # Safety
    ///
    /// From then until it is complete, its operands are valid for kernels, and nothing else writes
    /// its sources or touches its destinations.
    unsafe fn post(&mut self, command: &Command, after: u64) -> Option<u64>;

    /// Lets the current kernel of a persistent launch start. It then spins, waiting for commands.
    fn start_kernel(&mut self);

    /// Lets the current kernel, which has a command, run to its end.
    fn end_kernel(&mut self);

    /// Lets the commands that were posted run, and all remaining kernels do nothing more.
    fn stop(&mut self);

    /// All commands numbered below this are complete. The CPU and all GPUs see what they wrote.
    fn completed(&mut self) -> u64;
}
