//! Simulated launches. The commands of a kernel run one by one, in any order that they allow.

use std::sync::Arc;

use allfold_gpu_core::{Address, Arithmetic, Command, Launch, Shape};
use allfold_reduce::{Compute, DataType, Finish, HostCompute, Kernel, Operands};

use crate::{Mutex, Rng};

struct Waiting {
    number: u64,
    kernel: u32,
    after: u64,
    command: Command,
}

#[derive(Default)]
struct Progress {
    shape: Shape,
    has_arrived: bool,
    is_dropped: bool,
    posted: u64,
    kernels_started: u32,
    kernels_ended: u32,
    kernels_run: u32,
    /// The commands that have yet to run, oldest first.
    waiting: Vec<Waiting>,
}

impl Progress {
    fn completed(&self) -> u64 {
        self.waiting.first().map_or(self.posted, |it| it.number)
    }

    /// The kernel that takes commands.
    fn current_kernel(&self) -> u32 {
        assert!(self.kernels_ended < self.shape.kernels, "the launch has no kernel left");
        self.kernels_ended
    }
}

/// What a launch shares with its stream.
#[derive(Clone)]
pub struct Fifo(Arc<Mutex<Progress>>);

/// What a [`Fifo::step`] did.
pub enum Step {
    /// It made progress.
    Moved,
    /// It waits for the host.
    Held,
    /// The stream has passed the launch.
    Passed,
}

impl Fifo {
    /// An empty one.
    pub fn new(shape: Shape) -> Self {
        assert!(shape.depth <= Shape::MAX_DEPTH, "a launch asked for too deep a FIFO");
        Self(Arc::new(Mutex::new(Progress { shape, ..Progress::default() })))
    }

    /// One that its stream has reached.
    pub(super) fn arrived(shape: Shape) -> Self {
        let fifo = Self::new(shape);
        fifo.0.lock().has_arrived = true;
        fifo
    }

    /// Has the stream do the next thing that it can.
    ///
    /// # Safety
    ///
    /// `locate` gives where the CPU can read and write so many bytes at an address.
    pub unsafe fn step(
        &self,
        rng: &mut Rng,
        locate: impl FnMut(Address, usize) -> *mut u8,
    ) -> Step {
        let progress = &mut *self.0.lock();
        let (shape, kernel, completed) =
            (progress.shape, progress.kernels_run, progress.completed());
        if !std::mem::replace(&mut progress.has_arrived, true) {
            return Step::Moved;
        }
        if kernel == shape.kernels {
            return if progress.is_dropped { Step::Passed } else { Step::Held };
        }
        let is_ready = |&at: &usize| {
            let waiting = &progress.waiting[at];
            waiting.kernel == kernel && waiting.after <= completed
        };
        let ready = Vec::from_iter((0..progress.waiting.len()).filter(is_ready));
        if ready.is_empty() && kernel < progress.kernels_ended {
            progress.kernels_run += 1;
        } else if !ready.is_empty() && kernel < progress.kernels_started.max(progress.kernels_ended)
        {
            let chosen = progress.waiting.remove(ready[rng.below(ready.len() as u64) as usize]);
            // SAFETY: the caller's promise is passed on.
            unsafe { run_command(&chosen.command, shape.data_type, locate) };
        } else {
            return Step::Held;
        }
        Step::Moved
    }
}

/// The host's side of a launch.
pub struct SimLaunch<F: Fn()> {
    /// What it posts to.
    pub fifo: Fifo,
    /// Has the stream read the FIFO.
    pub wake_stream: F,
}

impl<F: Fn()> SimLaunch<F> {
    fn change(&self, change: impl FnOnce(&mut Progress)) {
        change(&mut self.fifo.0.lock());
        (self.wake_stream)();
    }
}

// SAFETY: the stream counts a command as complete only after it has run it.
unsafe impl<F: Fn() + Send> Launch for SimLaunch<F> {
    fn has_arrived(&self) -> bool {
        self.fifo.0.lock().has_arrived
    }

    unsafe fn post(&mut self, command: &Command, after: u64) -> Option<u64> {
        let mut progress = self.fifo.0.lock();
        let (number, kernel, shape) = (progress.posted, progress.current_kernel(), progress.shape);
        let is_persistent = shape.share.is_some();
        assert!(after == 0 || is_persistent, "only a persistent launch's commands may wait");
        if number - progress.completed() >= shape.depth.into() {
            assert!(is_persistent, "a kernel that waits for all its commands has no room");
            return None;
        }
        progress.waiting.push(Waiting { number, kernel, after, command: command.clone() });
        progress.posted += 1;
        drop(progress);
        (self.wake_stream)();
        Some(number)
    }

    fn start_kernel(&mut self) {
        self.change(|progress| {
            assert!(progress.shape.share.is_some(), "only a persistent launch may spin");
            progress.kernels_started = progress.current_kernel() + 1;
        });
    }

    fn end_kernel(&mut self) {
        self.change(|progress| progress.kernels_ended = progress.current_kernel() + 1);
    }

    fn stop(&mut self) {
        self.change(|progress| progress.kernels_ended = progress.shape.kernels);
    }

    fn completed(&mut self) -> u64 {
        self.fifo.0.lock().completed()
    }
}

impl<F: Fn()> Drop for SimLaunch<F> {
    fn drop(&mut self) {
        self.change(|it| (it.kernels_ended, it.is_dropped) = (it.shape.kernels, true));
    }
}

/// Runs a command with the CPU's kernels.
///
/// # Safety
///
/// `locate` gives where the CPU can read and write so many bytes at an address.
pub(super) unsafe fn run_command(
    command: &Command,
    data_type: Option<DataType>,
    mut locate: impl FnMut(Address, usize) -> *mut u8,
) {
    let [read, written] = command.lengths();
    let sources = Vec::from_iter(command.sources.iter().map(|&it| locate(it, read).cast_const()));
    let destinations = Vec::from_iter(command.destinations.iter().map(|&it| locate(it, written)));
    if command.bytes == 0 {
        return;
    }
    let operands = Operands::new(&sources, &destinations, command.bytes);
    let data_type = || data_type.expect("the launch has a type");
    // SAFETY: the caller vouches for each operand, and a command's are equal or do not overlap.
    unsafe {
        match command.arithmetic {
            None => HostCompute.copy(&operands),
            Some(Arithmetic::Reduce { operator, divisor }) => {
                let kernel = Kernel::new(data_type(), operator).expect("the operator suits it");
                HostCompute.reduce(kernel, &operands, Finish { divisor });
            }
            Some(Arithmetic::Convert(conversion)) => {
                let count = command.bytes / conversion.wider_size();
                let partial_type = conversion.partial_type();
                assert_eq!(partial_type, data_type(), "a launch converts only its own type");
                HostCompute.convert(&conversion, sources[0], destinations[0], count);
            }
        }
    }
}
