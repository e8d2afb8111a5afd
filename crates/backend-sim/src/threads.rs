//! Simulated threads, on which blocking calls and the progress thread's own code run.
//!
//! Each is a coroutine within one of the [`Runner`](crate::Runner)'s tasks. It runs until it waits, and
//! the seed decides which runs next.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io;
use std::os::fd::BorrowedFd;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use allfold_transport_core::{Leader, Scheduler};
use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult, Yielder};

use crate::{Mutex, World};

/// The number of each rank's progress thread.
const BACKGROUND: usize = usize::MAX;
/// The most that a yield takes, and how often a thread is preempted just before it sleeps.
const LONGEST_YIELD_NS: u64 = 40_000;
const PREEMPTION_CHANCE: f64 = 0.25;
const MOST_SPARE_STACKS: usize = 128;

type Task = Pin<Box<dyn Future<Output = ()>>>;

struct Running {
    number: usize,
    yielder: *const Yielder<Waker, ()>,
    waker: Waker,
}

thread_local! {
    static RUNNING: RefCell<Option<Running>> = const { RefCell::new(None) };
    /// New threads with their ranks, until the runner takes them.
    static SPAWNED: RefCell<Vec<(usize, Task)>> = const { RefCell::new(Vec::new()) };
    /// Those of threads that have ended. Mapping a stack costs more than many a thread's whole life.
    static SPARE_STACKS: RefCell<Vec<DefaultStack>> = const { RefCell::new(Vec::new()) };
}

pub(crate) fn take_spawned() -> Vec<(usize, Task)> {
    SPAWNED.take()
}

/// As [`Runner::spawn_background`](crate::Runner::spawn_background), from within a task.
pub fn spawn_task(rank: usize, task: impl Future<Output = ()> + 'static) {
    SPAWNED.with_borrow_mut(|spawned| spawned.push((rank, Box::pin(task))));
}

/// Runs `work` on a new simulated thread of `rank`, and gives its result. The engine tells threads
/// apart by their `number`, and takes a rank's async code for thread 0.
///
/// Like the progress thread, it goes on while its rank straggles. A crash unwinds it.
pub fn spawn_thread<T: 'static, F: FnOnce() -> T + 'static>(
    rank: usize,
    number: usize,
    work: F,
) -> impl Future<Output = T> + use<T, F> {
    let ending = Rc::new((Cell::new(None), Cell::new(None::<Waker>)));
    let stack = SPARE_STACKS.with_borrow_mut(Vec::pop).unwrap_or_default();
    let mut coroutine = Coroutine::with_stack(stack, {
        let ending = ending.clone();
        move |yielder, waker| {
            RUNNING.set(Some(Running { number, yielder, waker }));
            ending.0.set(Some(work()));
            ending.1.take().into_iter().for_each(Waker::wake);
        }
    });
    spawn_task(rank, async move {
        let task = poll_fn(|context| {
            struct Stopped;
            impl Drop for Stopped {
                fn drop(&mut self) {
                    RUNNING.take();
                }
            }
            let _stopped = Stopped;
            match coroutine.resume(context.waker().clone()) {
                CoroutineResult::Yield(()) => Poll::Pending,
                CoroutineResult::Return(()) => Poll::Ready(()),
            }
        });
        task.await;
        SPARE_STACKS.with_borrow_mut(|spares| {
            spares.push(coroutine.into_stack());
            spares.truncate(MOST_SPARE_STACKS);
        });
    });
    poll_fn(move |context| {
        ending.1.set(Some(context.waker().clone()));
        ending.0.take().map_or(Poll::Pending, Poll::Ready)
    })
}

/// Blocks the simulated thread that calls this until `future` ends.
///
/// # Panics
///
/// Outside a simulated thread.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    let mut running = RUNNING.take().expect("only a simulated thread can block");
    let mut future = pin!(future);
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&running.waker))
        {
            RUNNING.set(Some(running));
            return output;
        }
        // SAFETY: `RUNNING` is set only while a coroutine runs, and to that one's own yielder.
        running.waker = unsafe { &*running.yielder }.suspend(());
    }
}

/// Something that threads wait for.
#[derive(Default)]
struct Signal {
    count: u64,
    wakers: Vec<Waker>,
}

/// The [`Scheduler`] of one rank.
struct Threads {
    world: World,
    rank: usize,
    doorbells: [Mutex<Signal>; 2],
    followers: Mutex<Signal>,
}

impl World {
    /// Gives the driver of `rank` simulated threads.
    pub fn scheduler(&self, rank: usize) -> Arc<dyn Scheduler> {
        let (doorbells, followers) = Default::default();
        Arc::new(Threads { world: self.clone(), rank, doorbells, followers })
    }
}

impl Threads {
    fn raise(signal: &Mutex<Signal>) {
        let mut signal = signal.lock();
        signal.count += 1;
        signal.wakers.drain(..).for_each(Waker::wake);
    }

    /// Waits until `signal` has another count than `seen`.
    fn wait(&self, signal: &Mutex<Signal>, seen: u64, limit: Option<Duration>) {
        if self.world.with(|network| network.rng.chance(PREEMPTION_CHANCE)) {
            self.yield_now();
        }
        let mut timer = limit.map(|it| self.world.sleep_until(self.world.now().saturating_add(it)));
        block_on(poll_fn(|context| {
            let mut signal = signal.lock();
            if signal.count != seen {
                return Poll::Ready(());
            }
            signal.wakers.retain(|it| !it.will_wake(context.waker()));
            signal.wakers.push(context.waker().clone());
            drop(signal);
            timer.as_mut().map_or(Poll::Pending, |timer| Pin::new(timer).poll(context))
        }));
    }
}

impl Scheduler for Threads {
    fn spawn(&self, work: Box<dyn FnOnce() + Send>) -> io::Result<()> {
        drop(spawn_thread(self.rank, BACKGROUND, work));
        Ok(())
    }

    /// Async code may drop the driver, and cannot wait. The runner lets the thread finish.
    fn join(&self) {}

    fn current(&self) -> usize {
        RUNNING.with_borrow(|running| running.as_ref().map_or(0, |it| it.number))
    }

    fn yield_now(&self) {
        let pause = Duration::from_nanos(1 + self.world.with(|it| it.rng.below(LONGEST_YIELD_NS)));
        block_on(self.world.sleep_until(self.world.now() + pause));
    }

    fn ring(&self, doorbell: Leader) {
        Self::raise(&self.doorbells[doorbell as usize]);
    }

    fn sleep(&self, doorbell: Leader, _: Option<BorrowedFd<'_>>, limit: Option<Duration>) {
        self.wait(&self.doorbells[doorbell as usize], 0, limit);
        self.doorbells[doorbell as usize].lock().count = 0;
    }

    fn follow(&self, unlock: &mut dyn FnMut(), limit: Duration) {
        let seen = self.followers.lock().count;
        unlock();
        self.wait(&self.followers, seen, Some(limit));
    }

    fn wake_followers(&self) {
        Self::raise(&self.followers);
    }
}
