//! Calls in flight, which keep their arrays alive.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use allfold::gpu::Enqueued;
use allfold::{Communicator, Envelope, Error, ErrorKind};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyTimeoutError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyType;
use rustix_futex_sync::Mutex;

use crate::array::{Array, type_name};
use crate::error::OrRaise;
use crate::interrupt::{self, Abort};
use crate::options::duration;
use crate::queue::Queue;
use crate::rank::Rank;
use crate::{handoff, late_kernels};

/// What a call gives.
#[derive(Clone)]
pub enum Value {
    Nothing,
    Number(u64),
    Message { rank: usize, tag: u32, len: usize, data_type: allfold::DataType },
    Bytes(Arc<Vec<u8>>, Envelope),
}

/// `PyBytes::new` panics where memory runs out.
fn copy<'py>(py: Python<'py>, bytes: &[u8]) -> PyResult<Bound<'py, PyAny>> {
    let (start, len) = (bytes.as_ptr().cast(), bytes.len() as isize);
    // SAFETY: Python copies the slice, and gives a new reference or sets an exception.
    unsafe { Bound::from_owned_ptr_or_err(py, pyo3::ffi::PyBytes_FromStringAndSize(start, len)) }
}

impl From<Envelope> for Value {
    fn from(Envelope { rank, tag, len, data_type, .. }: Envelope) -> Self {
        Self::Message { rank, tag, len, data_type }
    }
}

impl Value {
    pub fn into_python(self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        static ENVELOPE: PyOnceLock<Py<PyType>> = PyOnceLock::new();
        match self {
            Self::Nothing => Ok(py.None()),
            Self::Number(number) => number.into_py_any(py),
            Self::Message { rank, tag, len, data_type } => {
                let class = ENVELOPE.import(py, "allfold._types", "Envelope")?;
                Ok(class.call1((rank, tag, len, type_name(data_type)))?.unbind())
            }
            Self::Bytes(bytes, envelope) => {
                (copy(py, &bytes)?, Self::from(envelope).into_python(py)?).into_py_any(py)
            }
        }
    }
}

pub async fn then<T, E: Into<Error>>(
    call: impl Future<Output = Result<T, E>>,
    value: impl FnOnce(T) -> Value,
) -> allfold::Result<Value> {
    call.await.map(value).map_err(Into::into)
}

/// Passes a call's wake-ups on to all who wait for it.
#[derive(Default)]
struct Notifier {
    wakeups: AtomicU64,
    listeners: Mutex<Vec<Waker>>,
}

impl Notifier {
    /// Ready if there have been more than `seen` wake-ups. If not, `waker` gets the next.
    fn listen(&self, seen: u64, waker: &Waker) -> Poll<()> {
        let mut listeners = self.listeners.lock();
        if self.wakeups.load(Ordering::Acquire) != seen {
            return Poll::Ready(());
        }
        listeners.push(waker.clone());
        Poll::Pending
    }
}

impl Wake for Notifier {
    fn wake(self: Arc<Self>) {
        self.wakeups.fetch_add(1, Ordering::Release);
        let listeners = std::mem::take(&mut *self.listeners.lock());
        listeners.into_iter().for_each(Waker::wake);
    }
}

enum Work {
    Future(Pin<Box<dyn Future<Output = allfold::Result<Value>> + Send>>),
    /// To poll it has the progress thread poll the GPU until it ends.
    Enqueued(Enqueued, Value),
}

impl Future for Work {
    type Output = allfold::Result<Value>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        match self.get_mut() {
            Self::Future(work) => work.as_mut().poll(context),
            Self::Enqueued(call, value) => Pin::new(call).poll(context).map_ok(|()| value.clone()),
        }
    }
}

/// The order of the fields is that in which they must be dropped.
struct Running {
    work: Work,
    arrays: Vec<Array>,
    /// Weak, so that a heap can be closed before its finished calls have been polled.
    target: Weak<dyn Abort>,
    rank: Arc<Rank>,
    /// How many threads and tasks wait for it.
    waiters: usize,
}

impl Running {
    fn abort(&self, reason: &str) {
        self.target.upgrade().iter().for_each(|target| target.abort(reason));
    }
}

enum State {
    Running(Running),
    Ended(allfold::Result<Value>),
}

#[pyclass(frozen, weakref, module = "allfold._native")]
pub struct Call {
    state: Mutex<State>,
    notifier: Arc<Notifier>,
    /// The count of wake-ups when the call was last found running.
    seen: AtomicU64,
    /// Dropping its future undoes it.
    can_withdraw: AtomicBool,
    /// Frees the streams that its error holds. Only raising the error may do that.
    acknowledge: OnceLock<Box<Acknowledge>>,
    #[pyo3(get)]
    is_on_stream: bool,
}

type Acknowledge = dyn Fn(&Error) + Send + Sync;
type Polled = Result<allfold::Result<Value>, (Arc<Rank>, u64)>;

impl Call {
    /// `work` may use the memory of `arrays` until it ends. It was made on `target`, in the job of
    /// `rank`.
    pub fn new(
        rank: &Arc<Rank>,
        target: Arc<dyn Abort>,
        arrays: Vec<Array>,
        work: impl Future<Output = allfold::Result<Value>> + Send + 'static,
    ) -> Self {
        Self::of(rank, target, arrays, Work::Future(Box::pin(work)))
    }

    /// For a call on a stream, which then gives `value`.
    pub fn enqueued(rank: &Arc<Rank>, arrays: Vec<Array>, call: Enqueued, value: Value) -> Self {
        Self::of(rank, rank.clone(), arrays, Work::Enqueued(call, value)).on_stream()
    }

    /// Says that a stream runs it, so that it needs no waker once it has been dropped.
    pub fn on_stream(mut self) -> Self {
        self.is_on_stream = true;
        self
    }

    fn of(rank: &Arc<Rank>, target: Arc<dyn Abort>, arrays: Vec<Array>, work: Work) -> Self {
        let running = Running {
            work,
            arrays,
            target: Arc::downgrade(&target),
            rank: rank.clone(),
            waiters: 0,
        };
        let (notifier, seen, can_withdraw, acknowledge) = Default::default();
        let state = Mutex::new(State::Running(running));
        Self { state, notifier, seen, can_withdraw, acknowledge, is_on_stream: false }
    }

    /// For work that lets go of its memory when it is dropped.
    pub fn allow_withdrawal(&self) {
        self.can_withdraw.store(true, Ordering::Relaxed);
    }

    /// Gives the result, or else the call's rank and the count of wake-ups.
    fn poll_once(&self) -> Polled {
        let polled = self.poll(|running, context| Pin::new(&mut running.work).poll(context));
        polled.inspect_err(|&(_, seen)| self.seen.store(seen, Ordering::Relaxed))
    }

    /// As `poll_once`, for a caller that does not wait. A call on a stream gives no wake-up for this.
    fn look(&self) -> Polled {
        if self.is_on_stream
            && let State::Running(running) = &*self.state.lock()
            && matches!(&running.work, Work::Enqueued(call, _) if !call.is_finished())
        {
            return Err((running.rank.clone(), self.seen.load(Ordering::Relaxed)));
        }
        self.poll_once()
    }

    fn poll(
        &self,
        poll: impl FnOnce(&mut Running, &mut Context<'_>) -> Poll<allfold::Result<Value>>,
    ) -> Polled {
        let mut state = self.state.lock();
        let running = match &mut *state {
            State::Running(running) => running,
            State::Ended(result) => return Ok(result.clone()),
        };
        let seen = self.notifier.wakeups.load(Ordering::Acquire);
        let waker = Waker::from(self.notifier.clone());
        let waits = running.waiters > 0;
        let poll = || poll(running, &mut Context::from_waker(&waker));
        let Poll::Ready(result) = allfold::gpu::without_acknowledging(waits, poll) else {
            return Err((running.rank.clone(), seen));
        };
        if result.is_err() {
            _ = self.acknowledge.set(Box::new(running.rank.acknowledger()));
        }
        let runs_python_when_dropped = std::mem::replace(&mut *state, State::Ended(result.clone()));
        drop(state);
        if let State::Running(Running { work: Work::Enqueued(..), arrays, rank, .. }) =
            runs_python_when_dropped
            && result.is_err()
        {
            late_kernels::keep(&rank, arrays);
        }
        // The call may have ended just before its own wake-up, which it then never gives.
        waker.wake();
        Ok(result)
    }

    fn result(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<allfold::Result<Value>> {
        let limit = timeout.map(|seconds| duration("timeout", seconds)).transpose()?;
        self.begin_wait();
        let result = self.wait_at_most(py, limit);
        self.end_wait();
        result
    }

    fn wait_at_most(
        &self,
        py: Python<'_>,
        limit: Option<Duration>,
    ) -> PyResult<allfold::Result<Value>> {
        let mut give_up = None;
        loop {
            let (rank, seen) = match self.poll_once() {
                Ok(result) => return Ok(result),
                Err(running) => running,
            };
            let now = rank.now();
            let left =
                limit.map(|it| give_up.get_or_insert(now.saturating_add(it)).saturating_sub(now));
            if left == Some(Duration::ZERO) {
                let seconds = limit.unwrap_or_default().as_secs_f64();
                let message = format!("the call is still running after {seconds} s");
                return Err(PyTimeoutError::new_err(message));
            }
            let mut woken = pin!(poll_fn(|context| self.notifier.listen(seen, context.waker())));
            if rank.is_simulated {
                handoff::wait_for(py, woken, left)?;
            } else {
                let period = left.map_or(interrupt::PERIOD, |left| left.min(interrupt::PERIOD));
                py.detach(|| rank.wait_for(&mut woken, period));
                py.check_signals()?;
            }
            if self.notifier.wakeups.load(Ordering::Acquire) == seen {
                // Or the wakers of waits that have timed out would pile up.
                self.notifier.wake_by_ref();
            }
        }
    }
}

#[pymethods]
impl Call {
    fn done(&self) -> bool {
        self.look().is_ok()
    }

    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Py<PyAny>> {
        let result = self.result(py, timeout)?;
        if let (Err(error), Some(acknowledge)) = (&result, self.acknowledge.get()) {
            py.detach(|| acknowledge(error));
        }
        result.or_raise()?.into_python(py)
    }

    /// Returns when it has ended or `seconds` have passed. A message's timeout does not run meanwhile.
    fn pass_time(&self, py: Python<'_>, seconds: f64) -> PyResult<()> {
        match self.wait_at_most(py, Some(duration("timeout", seconds)?)) {
            Err(error) if !error.is_instance_of::<PyTimeoutError>(py) => Err(error),
            _ => Ok(()),
        }
    }

    /// Counts one more who waits for it. The engine learns of that at the next poll.
    fn begin_wait(&self) {
        if let State::Running(running) = &mut *self.state.lock() {
            running.waiters += 1;
        }
    }

    /// This takes no result, so a receive can still be withdrawn.
    fn end_wait(&self) {
        _ = self.poll(|running, _| {
            running.waiters = running.waiters.saturating_sub(1);
            match running.waiters {
                0 => Communicator::stop_waiting(Pin::new(&mut running.work)),
                _ => Poll::Pending,
            }
        });
    }

    fn failed(&self) -> bool {
        matches!(self.look(), Ok(Err(_)))
    }

    fn cancel(&self) -> bool {
        let mut state = self.state.lock();
        if !self.can_withdraw.load(Ordering::Relaxed) || matches!(*state, State::Ended(_)) {
            return false;
        }
        let cancelled = Error::new(ErrorKind::Aborted, "the call was cancelled");
        let _runs_python_when_dropped =
            std::mem::replace(&mut *state, State::Ended(Err(cancelled)));
        drop(state);
        self.notifier.wake_by_ref();
        true
    }

    /// Says that nobody wants the result. Gives whether the caller must still keep this alive.
    fn detach(&self) -> bool {
        !self.cancel() && self.look().is_err_and(|(rank, _)| !rank.is_simulated)
    }

    /// Puts `token` on `queue` once, when the call may have ended since it was last polled.
    fn notify(&self, queue: &Queue, token: u64) {
        let waker = queue.waker(token);
        // So far it may only have been looked at.
        let has_ended = self.is_on_stream && self.poll_once().is_ok();
        if has_ended || self.notifier.listen(self.seen.load(Ordering::Relaxed), &waker).is_ready() {
            waker.wake();
        }
    }

    fn leave(&self, py: Python<'_>, failure: Option<&str>) -> PyResult<()> {
        if let Some(reason) = failure
            && !self.cancel()
            && !self.done()
            && let State::Running(running) = &*self.state.lock()
        {
            running.abort(reason);
        }
        self.cancel();
        self.result(py, None).map(drop)
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        if self.cancel() || self.done() {
            return;
        }
        let ended = State::Ended(Ok(Value::Nothing));
        let state = std::mem::replace(&mut *self.state.lock(), ended);
        match state {
            State::Running(running) if running.rank.is_simulated => running.abort(handoff::ENDED),
            // The engine still uses the arrays. Only an interpreter that is ending gets here.
            running => std::mem::forget(running),
        }
    }
}
