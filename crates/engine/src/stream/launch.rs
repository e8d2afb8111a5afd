//! A call's handle on a launch. Calls that must advance together on one stream share a launch.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use allfold_gpu_core::{Command, Gpu, Launch, Shape, Stream};
use allfold_transport_core::Result;
use rustix_futex_sync::Mutex;

/// A GPU cannot wake the engine. So that polls again after this share of the time that a wait has
/// lasted, within these bounds.
const PAUSE_SHARE: u32 = 64;
const SHORTEST_PAUSE: Duration = Duration::from_micros(1);
pub(super) const LONGEST_PAUSE: Duration = Duration::from_millis(1);

/// When to next poll a GPU that has kept this rank waiting `since` then.
pub(crate) fn next_poll(since: Duration, now: Duration) -> Duration {
    now + ((now - since) / PAUSE_SHARE).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)
}

struct Shared {
    launch: Box<dyn Launch>,
    is_persistent: bool,
    kernels_left: u32,
    /// How many calls may yet post a command.
    unfinished: usize,
    /// The number of the current kernel's last command, if it has one.
    last: Option<u64>,
}

impl Shared {
    fn end_kernel(&mut self) {
        if self.last.take().is_some() {
            self.launch.end_kernel();
            self.kernels_left -= 1;
        }
    }
}

/// A handle on a launch, which numbers this call's commands from 0. The stream is held until every
/// handle is dropped.
#[derive(Clone)]
pub(crate) struct LaunchHandle {
    shared: Arc<Mutex<Shared>>,
    has_arrived: bool,
    is_finished: bool,
    /// The launch's numbers for this call's commands that were not complete at the last poll.
    running: VecDeque<u64>,
    completed: u64,
}

impl LaunchHandle {
    /// Puts a launch for so many `calls` on `stream`. Each takes a clone of the unused handle.
    pub fn enqueue(gpu: &dyn Gpu, stream: Stream, shape: &Shape, calls: usize) -> Result<Self> {
        Ok(Self::new(gpu.launch(stream, shape)?, shape, calls))
    }

    pub fn new(launch: Box<dyn Launch>, shape: &Shape, calls: usize) -> Self {
        let (is_persistent, kernels_left) = (shape.share.is_some(), shape.kernels);
        let shared = Shared { launch, is_persistent, kernels_left, unfinished: calls, last: None };
        let (shared, running) = (Arc::new(Mutex::new(shared)), VecDeque::new());
        Self { shared, has_arrived: false, is_finished: false, running, completed: 0 }
    }

    pub fn has_arrived(&mut self) -> bool {
        self.has_arrived = self.has_arrived || self.shared.lock().launch.has_arrived();
        self.has_arrived
    }

    /// Adds a command that starts once the first `after` are complete. Returns whether there was
    /// room.
    ///
    /// # Safety
    ///
    /// As for [`Launch::post`].
    pub unsafe fn post(&mut self, command: &Command, after: u64) -> bool {
        let awaited = after.checked_sub(self.completed + 1).map(|at| self.running[at as usize]);
        let mut shared = self.shared.lock();
        // SAFETY: the caller's promise is the launch's.
        let number = unsafe { shared.launch.post(command, awaited.map_or(0, |it| it + 1)) };
        shared.last = number.or(shared.last);
        self.running.extend(number);
        number.is_some()
    }

    /// Has a persistent launch run what has been posted. Call it whenever no command follows for
    /// now.
    ///
    /// A launch has several kernels where a spinning one would keep another process from the GPU.
    /// Each then ends as soon as it has caught up. Until then it collects commands, which saves
    /// kernels and switches between processes. The last kernel must serve all that is left.
    pub fn pause(&mut self) {
        let shared = &mut *self.shared.lock();
        let Some(last) = shared.last.filter(|_| shared.is_persistent) else { return };
        match shared.kernels_left > 1 && shared.launch.completed() > last {
            true => shared.end_kernel(),
            false => shared.launch.start_kernel(),
        }
    }

    /// Says that this call posts no more.
    pub fn finish(&mut self) {
        if std::mem::replace(&mut self.is_finished, true) {
            return;
        }
        let shared = &mut *self.shared.lock();
        shared.unfinished -= 1;
        if shared.unfinished == 0 {
            shared.last = None;
            shared.launch.stop();
        } else if !shared.is_persistent {
            shared.end_kernel();
        } else if shared.last.is_some() {
            shared.launch.start_kernel();
        }
    }

    /// How many of this call's commands are complete.
    pub fn completed(&mut self) -> u64 {
        if !self.running.is_empty() {
            let in_all = self.shared.lock().launch.completed();
            while self.running.front().is_some_and(|&number| number < in_all) {
                self.running.pop_front();
                self.completed += 1;
            }
        }
        self.completed
    }

    /// Whether all of them are.
    pub fn is_idle(&mut self) -> bool {
        self.completed();
        self.running.is_empty()
    }
}
