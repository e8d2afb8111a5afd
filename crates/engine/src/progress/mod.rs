//! Lends the engine a thread or a task.
//!
//! One lock owns the engine, and nobody sleeps with it. At most one thread *leads*: it makes progress
//! calls for all, spins, and sleeps on the transport. Other callers *follow*: they sleep until it wakes
//! them. The progress thread leads only while no caller does, and a caller takes over from it at once.
//! This is the Leader/Followers pattern of Schmidt, O'Ryan, Kircher, Pyarali and Buschmann (2000).
//!
//! | File | Job |
//! |---|---|
//! | `mod.rs`, `messages.rs`, `heaps.rs`, `gpu.rs`, `exit.rs` | The methods of [`Driver`] |
//! | `wait.rs`, `background.rs`, `task.rs` | The loops of a caller, the progress thread, and its stand-in |
//! | `shared.rs` | The lock |
//! | `leadership.rs`, `policy/` | State machines: who leads, and when it spins, polls and sleeps |
//!
//! Threads come from a [`Scheduler`], so the simulator and loom run all of this too.

mod background;
mod exit;
mod gpu;
mod heaps;
mod leadership;
mod messages;
mod policy;
mod shared;
mod task;
mod wait;

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use allfold_collectives::{Algorithm, Datapath, GroupSpec, Request, usable_timeout};
use allfold_reduce::Compute;
use allfold_transport_core::process::Origin;
use allfold_transport_core::{
    Channels, Clock, Error, ErrorKind, Result, Scheduler, SystemScheduler, Transport,
};

pub use self::exit::{end_jobs, end_program};
pub use self::heaps::Allocation;
use self::policy::SPINS_PER_RECEIVE;
use self::shared::{FailOnUnwind, Guard, Shared};
pub use self::task::ProgressTask;
use crate::completion::Completion;
use crate::dispatch::{Engine, Shrunk};
use crate::env::Env;
use crate::group_id::GroupId;
use crate::history::{CallRecord, Counters};
use crate::offload::OffloadStatus;

/// One rank's engine, for any number of threads to call into.
///
/// Dropping it waits for the calls in flight, because the peers still need this rank. In a forked
/// child every call is refused, and a drop does nothing.
pub struct Driver {
    origin: Origin,
    shared: Arc<Shared>,
    /// How many calls graphs have captured.
    captured_calls: AtomicU32,
}

/// What a [`Driver`] is made from.
pub struct Parts {
    /// The links to the job's other ranks.
    pub transport: Box<dyn Transport>,
    /// Does the copies and reductions.
    pub compute: Box<dyn Compute>,
    /// Tells the time.
    pub clock: Arc<dyn Clock>,
    /// Facts about this machine and the job.
    pub env: Env,
    /// The group of all ranks.
    pub world: GroupSpec,
}

impl Driver {
    /// A driver with a progress thread, and the group of all ranks.
    pub fn with_thread(parts: Parts) -> Result<(Self, GroupId)> {
        parts.world.check()?;
        let scheduler = Arc::new(SystemScheduler::new().map_err(no_thread)?);
        let fragment_bytes = parts.world.topology.chunking().fragment_bytes;
        let mismatches = parts.env.mismatches.clone();
        let (driver, world) = Self::new(parts, Some(scheduler), false);
        exit::track(&driver.shared, &mismatches);
        driver.shared.lock().engine.channels().reserve(fragment_bytes);
        driver.spawn().map(|()| (driver, world))
    }

    /// Makes a driver that runs on simulated threads.
    pub fn with_scheduler(parts: Parts, scheduler: Arc<dyn Scheduler>) -> Result<(Self, GroupId)> {
        let (driver, world) = Self::new(parts, Some(scheduler), true);
        driver.spawn().map(|()| (driver, world))
    }

    /// A simulated driver that has no thread and refuses blocking calls. Its owner polls the task.
    pub fn with_task(parts: Parts) -> (Self, GroupId, ProgressTask) {
        let (driver, world) = Self::new(parts, None, true);
        let task = ProgressTask::new(driver.shared.clone());
        (driver, world, task)
    }

    fn new(
        parts: Parts,
        scheduler: Option<Arc<dyn Scheduler>>,
        is_simulated: bool,
    ) -> (Self, GroupId) {
        let Parts { transport, compute, clock, mut env, world } = parts;
        env.is_simulated = is_simulated;
        let spins = if env.oversubscribed || is_simulated { 0 } else { SPINS_PER_RECEIVE };
        let (channels, published) = (Channels::new(transport), Vec::with_capacity(4));
        let datapath = Datapath { channels, compute, spins, published };
        let (engine, world) = Engine::new(datapath, env, clock.clone(), world);
        let shared = Arc::new(Shared::new(engine, clock, scheduler));
        (Self { origin: Origin::here(), shared, captured_calls: 0.into() }, world)
    }

    fn spawn(&self) -> Result<()> {
        let shared = self.shared.clone();
        self.shared.scheduler().spawn(Box::new(move || background::run(&shared))).map_err(no_thread)
    }

    /// Adds a group. Its key must be one that this rank has not used.
    pub fn open(&self, spec: GroupSpec) -> Result<GroupId> {
        spec.check()?;
        let mut state = self.enter()?;
        let group = state.engine.open(spec);
        self.shared.unlock_after_change(state);
        Ok(group)
    }

    /// Closes a group once its calls in flight have ended. No new call may be made on it.
    pub fn close(&self, group: GroupId) {
        let Ok(mut state) = self.lock() else { return };
        state.engine.close(group);
        self.shared.unlock_after_change(state);
    }

    /// How long a call of the group may go without progress. `None` in a forked child.
    pub fn timeout(&self, group: GroupId) -> Option<Duration> {
        self.inspect(|engine| Some(engine.group(group).spec().timeout))
    }

    /// Changes that, for the calls in flight too.
    pub fn set_timeout(&self, group: GroupId, timeout: Duration) -> Result<()> {
        let (timeout, mut state) = (usable_timeout(timeout)?, self.lock()?);
        state.engine.set_timeout(group, timeout);
        self.shared.unlock_and_wake(state);
        Ok(())
    }

    /// Counts this thread among those that make calls, before it has made one.
    pub fn note_caller(&self) {
        drop(self.enter());
    }

    /// Runs a call to its end on this thread.
    ///
    /// # Safety
    ///
    /// The request's buffers are valid, and used by nothing else, until this returns.
    pub unsafe fn run(&self, group: GroupId, request: &Request) -> Result<()> {
        self.block(|mut state| {
            // SAFETY: the call ends before `block` returns or unwinds.
            if state.leadership.is_vacant() && unsafe { state.engine.try_now(group, request) } {
                self.shared.unlock_after_call(state, false);
                return Ok(());
            }
            // SAFETY: as above.
            unsafe { self.run_queued(state, group, request) }
        })
    }

    /// Refuses a forked child, where the lock may be held by a thread that is not there.
    #[inline(always)]
    pub fn check_process(&self) -> Result<()> {
        if self.origin.is_inherited() { Err(inherited()) } else { Ok(()) }
    }

    #[inline(always)]
    fn lock(&self) -> Result<Guard<'_>> {
        self.check_process()?;
        Ok(self.shared.lock())
    }

    /// Locks the engine for a thread that makes calls.
    #[inline(always)]
    fn enter(&self) -> Result<Guard<'_>> {
        let mut state = self.lock()?;
        state.engine.note_caller(self.shared.thread());
        Ok(state)
    }

    /// Locks the engine for a blocking call. If that unwinds, every call in flight is failed first.
    #[inline(always)]
    fn block<T>(&self, call: impl FnOnce(Guard<'_>) -> Result<T>) -> Result<T> {
        self.check_blocking()?;
        let state = self.enter()?;
        let on_unwind = FailOnUnwind(&self.shared);
        let result = call(state);
        std::mem::forget(on_unwind);
        result.inspect_err(|error| self.acknowledge(error))
    }

    /// # Safety
    ///
    /// As for `run`.
    #[inline(never)]
    unsafe fn run_queued(
        &self,
        mut state: Guard<'_>,
        group: GroupId,
        request: &Request,
    ) -> Result<()> {
        // SAFETY: `wait_until` returns only once the call has ended.
        let sequence = unsafe { state.engine.submit(group, request.clone(), None) }?;
        self.shared
            .wait_until(state, |engine| engine.group(group).outcome(&request.signature, sequence))
    }

    /// Starts a call, which goes on in the background. An error here means that it did not start.
    ///
    /// # Safety
    ///
    /// The request's buffers are valid, and used by nothing else, until `completion` is called.
    pub unsafe fn start(
        &self,
        group: GroupId,
        request: Request,
        completion: Arc<dyn Completion>,
    ) -> Result<()> {
        let mut state = self.enter()?;
        // SAFETY: the caller's promise is the engine's. The clone keeps the last reference, whose
        // drop may run the user's code, from going while the engine is locked.
        let submitted = unsafe { state.engine.submit(group, request, Some(completion.clone())) };
        self.shared.unlock_and_wake(state);
        submitted.map(drop)
    }

    /// Drives the engine on this thread until `ended` is true of a call made with `start`.
    ///
    /// It is asked whenever a call has ended, and at least every 50 ms.
    pub fn wait(&self, ended: impl Fn() -> bool) -> Result<()> {
        self.check_process()?;
        if !self.shared.has_threads() && !ended() {
            return Err(cannot_block());
        }
        let on_unwind = FailOnUnwind(&self.shared);
        let result = self.shared.wait_until(self.shared.lock(), |_| ended().then_some(Ok(())));
        std::mem::forget(on_unwind);
        result
    }

    /// Fails a group on all its ranks, unless it has failed. This never waits for a peer.
    pub fn abort(&self, group: GroupId, reason: &str) {
        let Ok(mut state) = self.lock() else { return };
        state.engine.abort(group, reason);
        state.engine.acknowledge_failure(group);
        self.shared.unlock_and_wake(state);
    }

    /// Starts to agree with a group's other survivors on who goes on. Ranks that are not known to
    /// be gone are given `timeout` to take part, except for the `unwanted` ranks of the job.
    pub fn start_shrink(
        &self,
        group: GroupId,
        (timeout, unwanted): (Duration, &[usize]),
        completion: Arc<dyn Completion>,
    ) -> Result<()> {
        let mut state = self.enter()?;
        let started = state.engine.shrink(group, (timeout, unwanted), completion.clone());
        state.engine.acknowledge_failure(group);
        self.shared.unlock_and_wake(state);
        started
    }

    /// After a shrink that succeeded. `template` has the group's ranks, and the new options.
    pub fn open_successor(&self, group: GroupId, template: &GroupSpec) -> Result<Shrunk> {
        let mut state = self.enter()?;
        let shrunk = state.engine.open_successor(group, template);
        self.shared.unlock_after_change(state);
        shrunk
    }

    /// The group's latest collective calls, oldest first.
    pub fn recent_calls(&self, group: GroupId) -> Vec<CallRecord> {
        self.look_at_streams(false);
        self.inspect(|engine| engine.group(group).recent_calls())
    }

    /// Why the group has failed, if it has.
    pub fn failure(&self, group: GroupId) -> Option<Error> {
        self.inspect(|engine| engine.group(group).failure().cloned())
    }

    /// What this rank has done in the group.
    pub fn counters(&self, group: GroupId) -> Counters {
        self.look_at_streams(false);
        self.inspect(|engine| engine.counters(group))
    }

    /// Logs a warning.
    pub fn warn(&self, message: String) {
        let Ok(mut state) = self.lock() else { return };
        state.engine.services().warn(message);
        self.shared.unlock(state);
    }

    /// Whether it runs in a simulation.
    pub fn is_simulated(&self) -> bool {
        self.shared.is_simulated
    }

    /// Refuses a blocking call where nothing may block.
    #[inline]
    pub fn check_blocking(&self) -> Result<()> {
        if self.shared.has_threads() { Ok(()) } else { Err(cannot_block()) }
    }

    /// The algorithm of the group's last call that succeeded.
    pub fn last_algorithm(&self, group: GroupId) -> Option<Algorithm> {
        self.look_at_streams(false);
        self.inspect(|engine| engine.group(group).last_algorithm())
    }

    /// What the group has agreed about offload. `None` in a forked child.
    pub fn offload(&self, group: GroupId) -> Option<OffloadStatus> {
        self.inspect(|engine| Some(engine.group(group).offload_status()))
    }

    /// The bytes that this rank holds for frames in transit.
    pub fn transport_bytes(&self) -> usize {
        self.inspect(|engine| engine.channels().held_bytes())
    }

    /// A forked child sees nothing.
    fn inspect<T: Default>(&self, look: impl FnOnce(&mut Engine) -> T) -> T {
        self.lock().map(|mut state| look(&mut state.engine)).unwrap_or_default()
    }

    /// The time on the engine's clock.
    pub fn now(&self) -> Duration {
        self.shared.clock.now()
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        if self.origin.is_inherited() {
            // The thread is not in this process, and may have left the engine half changed.
            return std::mem::forget(self.shared.clone());
        }
        let mut state = self.shared.lock();
        state.closing = true;
        state.engine.close_all();
        if std::thread::panicking() {
            state.engine.fail_all("it panicked");
        }
        self.shared.unlock_and_wake(state);
        // The progress thread itself may drop the last handle, along with a call's buffers.
        if self.shared.has_threads() {
            self.shared.scheduler().join();
        }
    }
}

#[cold]
fn inherited() -> Error {
    let message = "this process is a fork of the one that made the communicator, and only that one \
                   can use it; a child may join a job of its own";
    Error::new(ErrorKind::InvalidArgument, message)
}

#[cold]
fn cannot_block() -> Error {
    let message = "a blocking call would stop the whole simulation; use its async form";
    Error::new(ErrorKind::InvalidArgument, message)
}

fn no_thread(error: std::io::Error) -> Error {
    Error::from_source(ErrorKind::Unavailable, "cannot start the progress thread", error)
}
