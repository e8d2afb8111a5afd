//! Runs the ranks' tasks on one thread, and moves time when none of them can go on.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use allfold_transport_core::Peer;

use crate::network::TaskState;
use crate::threads::take_spawned;
use crate::time::nanos;
use crate::{Mutex, Noise, Rng, World};

/// Tasks run in no time, so one that keeps waking itself would stop the clock. After this many
/// polls of one task at one moment, each further poll costs `SPIN_NS`.
const FREE_POLLS: u32 = 1000;
const SPIN_NS: u64 = 1000;

/// Why a [`Runner`] stopped.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[must_use]
pub enum Outcome {
    /// The condition holds.
    Done,
    /// No task is ready and no event is due, so nothing will ever happen.
    Stalled,
    /// Virtual time has reached the limit.
    TimedOut,
}

type ReadyTasks = Mutex<Vec<usize>>;

/// A task's waker. It does not own the task, so the world can hold it without forming a cycle.
struct TaskWaker {
    task: usize,
    is_queued: AtomicBool,
    ready: Arc<ReadyTasks>,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.is_queued.swap(true, Ordering::AcqRel) {
            self.ready.lock().push(self.task);
        }
    }
}

struct Task {
    rank: usize,
    is_background: bool,
    /// When the task of a slow rank goes on, if it has been woken.
    resumes_at: Option<Duration>,
    future: Pin<Box<dyn Future<Output = ()>>>,
    task_waker: Arc<TaskWaker>,
    waker: Waker,
    /// The moment of its latest poll, and how many polls it has had at that moment.
    polled_at: Duration,
    polls: u32,
}

/// The tasks of a [`World`]. Those that are ready run in an order drawn from the world's seed, or
/// without noise in the order of spawning.
///
/// Dropping the runner drops its unfinished tasks.
pub struct Runner {
    world: World,
    tasks: Vec<Option<Task>>,
    unfinished: usize,
    ready: Arc<ReadyTasks>,
    /// Without noise, the ready tasks that have yet to run in this pass, last first.
    pass: Option<Vec<usize>>,
    rng: Rng,
    limit_ns: u64,
}

impl Runner {
    /// A runner with no tasks and no time limit.
    pub fn new(world: &World) -> Self {
        Self {
            world: world.clone(),
            tasks: Vec::new(),
            unfinished: 0,
            ready: Arc::default(),
            pass: world.with(|network| network.noise == Noise::NONE).then(Vec::new),
            rng: Rng::new(world.with(|network| network.rng.next_u64())),
            limit_ns: u64::MAX,
        }
    }

    /// Keeps virtual time from passing `limit`. A run that timed out can go on under a later one.
    pub fn set_time_limit(&mut self, limit: Duration) {
        self.limit_ns = nanos(limit);
    }

    /// Adds a task that belongs to `rank`. A rank may have several.
    pub fn spawn(&mut self, rank: usize, future: impl Future<Output = ()> + 'static) {
        self.add(rank, false, Box::pin(future));
    }

    /// Adds a task that goes on while its rank straggles or is slow, like a progress thread.
    pub fn spawn_background(&mut self, rank: usize, future: impl Future<Output = ()> + 'static) {
        self.add(rank, true, Box::pin(future));
    }

    /// Adds the tasks and threads that have been spawned without it. A run does so by itself.
    pub fn adopt_spawned(&mut self) {
        take_spawned().into_iter().for_each(|(rank, task)| self.add(rank, true, task));
    }

    fn add(&mut self, rank: usize, is_background: bool, future: Pin<Box<dyn Future<Output = ()>>>) {
        let ranks = self.world.with(|network| network.ranks.len());
        assert!(rank < ranks, "there is no rank {rank} in a world of {ranks}");
        let (task, ready) = (self.tasks.len(), self.ready.clone());
        let task_waker = Arc::new(TaskWaker { task, is_queued: AtomicBool::new(false), ready });
        let waker = Waker::from(task_waker.clone());
        waker.wake_by_ref();
        self.world.with(|network| network.ranks[rank].tasks.push(waker.clone()));
        self.tasks.push(Some(Task {
            rank,
            is_background,
            resumes_at: None,
            future,
            task_waker,
            waker,
            polled_at: Duration::ZERO,
            polls: 0,
        }));
        self.unfinished += 1;
    }

    /// Runs until every task has finished. A task's panic passes through.
    pub fn run(&mut self) -> Outcome {
        self.drive(|runner| runner.unfinished == 0)
    }

    /// Runs until `condition`, which is asked after every poll and step. A task's panic passes
    /// through.
    pub fn run_until(&mut self, mut condition: impl FnMut() -> bool) -> Outcome {
        self.drive(|_| condition())
    }

    fn drive(&mut self, mut condition: impl FnMut(&Self) -> bool) -> Outcome {
        loop {
            self.adopt_spawned();
            if condition(self) {
                return Outcome::Done;
            }
            let stop = match self.pick() {
                Some(task) => self.poll(task),
                None => self.advance(None),
            };
            if let Some(outcome) = stop {
                return if condition(self) { Outcome::Done } else { outcome };
            }
        }
    }

    fn pick(&mut self) -> Option<usize> {
        if let Some(pass) = &mut self.pass {
            if pass.is_empty() {
                std::mem::swap(pass, &mut self.ready.lock());
                pass.sort_unstable_by(|a, b| b.cmp(a));
            }
            return pass.pop();
        }
        let mut ready = self.ready.lock();
        let count = ready.len() as u64;
        (count > 0).then(|| ready.swap_remove(self.rng.below(count) as usize))
    }

    fn poll(&mut self, index: usize) -> Option<Outcome> {
        let task = self.tasks[index].as_mut()?;
        task.task_waker.is_queued.swap(false, Ordering::AcqRel);
        let now = self.world.now();
        let rank = Peer(task.rank as u32);
        let is_killed =
            match self.world.with(|network| network.task_state(rank, task.is_background)) {
                TaskState::Suspended => return None,
                TaskState::Delayed(delay) if task.resumes_at.is_none() => {
                    let resumes_at = *task.resumes_at.insert(now.saturating_add(delay));
                    self.world.wake_at(resumes_at, task.waker.clone());
                    return None;
                }
                TaskState::Delayed(_) if task.resumes_at > Some(now) => return None,
                state => matches!(state, TaskState::Killed),
            };
        task.resumes_at = None;
        if is_killed || task.future.as_mut().poll(&mut Context::from_waker(&task.waker)).is_ready()
        {
            self.tasks[index] = None;
            self.unfinished -= 1;
            return None;
        }
        task.polls = if task.polled_at == now { task.polls.saturating_add(1) } else { 0 };
        task.polled_at = now;
        if task.polls < FREE_POLLS {
            return None;
        }
        task.polled_at += Duration::from_nanos(SPIN_NS);
        self.advance(Some(nanos(now) + SPIN_NS))
    }

    /// Moves time to `target_ns`, or else to the next event, as far as the limit allows.
    fn advance(&mut self, target_ns: Option<u64>) -> Option<Outcome> {
        self.world.with(|network| {
            let Some(target_ns) = target_ns.or_else(|| network.next_due_ns()) else {
                return Some(Outcome::Stalled);
            };
            network.advance_to(target_ns.min(self.limit_ns));
            (target_ns > self.limit_ns).then_some(Outcome::TimedOut)
        })
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        // After a panic, the next simulation must not start the threads of this one.
        take_spawned();
    }
}
