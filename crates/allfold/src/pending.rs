//! Calls in flight, which own their buffers.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use allfold_engine::{CallId, Completion, Driver, caller_is_blocked};
use allfold_transport_core::{Error, Result};
use rustix_futex_sync::Mutex;

use crate::waiting::gives_up;

/// A call in flight. Await it on any executor, or [`wait`](Self::wait), to get its buffers back.
///
/// The call took its place in the group's order when it was made, and advances whether or not this
/// is polled. Dropping this detaches the call: it still runs to its end, because the peers need
/// it, and its buffers are dropped then.
///
/// ```
/// use allfold::{Communicator, Op};
///
/// let comm = Communicator::from_env()?;
/// let gradients = comm.all_reduce_async(vec![1.0f32; 1024], Op::Average);
/// let steps = comm.all_reduce_async(([7u64], [0]), Op::Max);
/// // Both advance while this thread does something else.
/// assert_eq!(steps.wait()?, ([7], [7]));
/// assert_eq!(gradients.wait()?[0], 1.0);
/// # Ok::<(), allfold::Error>(())
/// ```
#[must_use = "the call goes on, but its result and its buffers are lost"]
pub struct Pending<B> {
    shared: Arc<Shared<B>>,
    driver: Arc<Driver>,
    /// It is pending once, even if it has ended.
    must_yield: bool,
    /// For a send or a receive, whose timeout runs only while it is waited for.
    message: Option<Message>,
}

struct Message {
    group_key: u64,
    id: CallId,
    /// What the engine was last told.
    is_awaited: bool,
}

struct Shared<B> {
    /// The engine has pointers into these, so they are left alone until there is a result.
    buffers: Mutex<Option<B>>,
    status: Mutex<Status>,
}

#[derive(Default)]
struct Status {
    result: Option<Result<()>>,
    waker: Option<Waker>,
    is_awaited: bool,
}

impl<B: Send> Completion for Shared<B> {
    fn complete(self: Arc<Self>, result: Result<()>) {
        let status = Status { result: Some(result), ..Status::default() };
        let Status { waker, .. } = std::mem::replace(&mut *self.status.lock(), status);
        waker.into_iter().for_each(Waker::wake);
    }

    fn is_awaited(&self) -> bool {
        self.status.lock().is_awaited
    }
}

impl<B: Send + 'static> Pending<B> {
    /// Puts `buffers` where they will stay, and has `start` begin a call on them. They are alive
    /// and unused until the completion is called, or until `start` fails.
    pub(crate) fn start(
        driver: &Arc<Driver>,
        buffers: B,
        start: impl FnOnce(&mut B, Arc<dyn Completion>) -> Result<()>,
    ) -> Self {
        let shared = Arc::new(Shared { buffers: Mutex::new(None), status: Mutex::default() });
        let started = start(shared.buffers.lock().insert(buffers), shared.clone());
        if started.is_err() {
            shared.clone().complete(started);
        }
        Self { shared, driver: driver.clone(), must_yield: false, message: None }
    }

    /// In a simulation, a loop of calls that end at once would let no other rank run.
    pub(crate) fn yielding(mut self) -> Self {
        self.must_yield = self.driver.is_simulated();
        self
    }

    /// For a send or a receive, with its id if it is in flight.
    pub(crate) fn of_message(mut self, group_key: u64, id: Option<CallId>) -> Self {
        self.message = id.map(|id| Message { group_key, id, is_awaited: false });
        self
    }
}

impl<B> Pending<B> {
    /// Whether the call has ended, so that awaiting it would not wait.
    pub fn is_finished(&self) -> bool {
        self.result().is_some()
    }

    /// Blocks until the call ends, and helps it along meanwhile.
    ///
    /// # Panics
    ///
    /// In a simulation, where nothing may block, if the call has not ended.
    pub fn wait(mut self) -> Result<B, Failed<B>> {
        self.note_wait(true);
        if self.driver.check_process().is_ok() {
            self.shared.status.lock().is_awaited = true;
        }
        if let Err(error) = self.driver.wait(|| self.is_finished())
            && !self.is_finished()
        {
            panic!("{error}");
        }
        self.take().expect("the call has ended")
    }

    pub(crate) fn driver(&self) -> &Driver {
        &self.driver
    }

    fn note_wait(&mut self, is_awaited: bool) {
        if let Some(Message { group_key, id, is_awaited: ref mut was_awaited }) = self.message
            && std::mem::replace(was_awaited, is_awaited) != is_awaited
            && !self.is_finished()
        {
            self.driver.note_wait(group_key, id, is_awaited);
        }
    }

    fn result(&self) -> Option<Result<()>> {
        match self.driver.check_process() {
            Ok(()) => self.shared.status.lock().result.clone(),
            refused => Some(refused),
        }
    }

    pub(crate) fn take(&self) -> Option<Result<B, Failed<B>>> {
        let result = self.result()?;
        let buffers = self.shared.buffers.lock().take().expect("a call gives its result once");
        Some(match result {
            Ok(()) => Ok(buffers),
            Err(error) => {
                self.driver.acknowledge(&error);
                Err(Failed { error, buffers })
            }
        })
    }
}

impl<B> Future for Pending<B> {
    type Output = Result<B, Failed<B>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if gives_up(context) {
            self.note_wait(false);
            return Poll::Pending;
        }
        if std::mem::take(&mut self.must_yield) {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        if !self.is_finished() {
            self.note_wait(caller_is_blocked());
            let status = &mut *self.shared.status.lock();
            (status.waker, status.is_awaited) =
                (Some(context.waker().clone()), caller_is_blocked());
        }
        self.take().map_or(Poll::Pending, Poll::Ready)
    }
}

impl<B> Drop for Pending<B> {
    fn drop(&mut self) {
        self.note_wait(false);
    }
}

impl<B> fmt::Debug for Pending<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").field("finished", &self.is_finished()).finish()
    }
}

/// An async call that failed, with its buffers. `?` turns it into its [`Error`].
#[non_exhaustive]
pub struct Failed<B> {
    /// Why it failed.
    pub error: Error,
    /// The call's buffers. An output may hold anything.
    pub buffers: B,
}

impl<B> From<Failed<B>> for Error {
    fn from(failed: Failed<B>) -> Self {
        failed.error
    }
}

impl<B> fmt::Debug for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<B> fmt::Display for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<B> std::error::Error for Failed<B> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.error.source()
    }
}
