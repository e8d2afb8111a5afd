//! Passes control between the simulator and a rank's thread, so that only one of them runs.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::panic::resume_unwind;
use std::pin::{Pin, pin};
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use allfold::{Communicator, sim};
use pyo3::exceptions::PyBaseException;
use pyo3::prelude::*;
use rustix_futex_sync::{Condvar, Mutex};

use crate::error::{OrRaise, invalid};
use crate::interrupt::{Abort, PERIOD};

pub const ENDED: &str = "the simulation has ended";

pyo3::create_exception!(allfold._native, Stopped, PyBaseException, "Unwinds a stopped rank.");

thread_local! {
    /// On a rank's thread.
    static HANDOFF: RefCell<Option<Arc<Handoff>>> = const { RefCell::new(None) };
    /// On the simulator's.
    static SIGNALS_CHECKED: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// Why a rank has given control back.
enum Pause {
    /// Until its waker is woken, or at most until this time.
    Wait(Option<Duration>),
    /// Until the simulator's thread has run this.
    Run(Pin<Box<dyn Future<Output = ()> + Send>>),
    Inject(sim::Fault),
    Returned,
}

#[derive(Clone)]
struct Resumption {
    waker: Waker,
    now: Duration,
    peers: usize,
}

#[derive(Default)]
enum Runner {
    #[default]
    Simulator,
    Rank(Resumption),
    Paused(Pause),
    Ended,
}

#[derive(Default)]
pub struct Handoff {
    runner: Mutex<Runner>,
    passed: Condvar,
    comm: Mutex<Option<Communicator>>,
}

impl Handoff {
    /// What the simulator runs as the rank's code. Faults may name any of the first job's `peers`.
    pub async fn rank_task(self: Arc<Self>, comm: Communicator, peers: usize) {
        *self.comm.lock() = Some(comm);
        loop {
            let waker = poll_fn(|context| Poll::Ready(context.waker().clone())).await;
            match self.run_rank(Resumption { waker, now: sim::now(), peers }) {
                Pause::Returned => return,
                Pause::Run(work) => work.await,
                Pause::Inject(fault) => sim::inject(fault).await,
                Pause::Wait(until) => {
                    let mut alarm = until.map(|until| sim::sleep(until.saturating_sub(sim::now())));
                    let mut has_waited = false;
                    let woken = poll_fn(|context| {
                        let rang =
                            alarm.as_mut().is_some_and(|it| Pin::new(it).poll(context).is_ready());
                        let is_over = std::mem::replace(&mut has_waited, true) || rang;
                        if is_over { Poll::Ready(()) } else { Poll::Pending }
                    });
                    woken.await;
                }
            }
        }
    }

    /// Makes this thread the rank's, and waits until it may first run.
    pub fn take(self: &Arc<Self>, py: Python<'_>) -> PyResult<Communicator> {
        HANDOFF.set(Some(self.clone()));
        self.resume(py, None)?;
        let comm = self.comm.lock().take();
        comm.ok_or_else(|| invalid("the rank has a thread already"))
    }

    pub fn leave(&self) {
        self.pass(Runner::Paused(Pause::Returned));
    }

    pub fn end(&self) {
        self.pass(Runner::Ended);
    }

    /// Lets the rank run until it pauses, and answers signals meanwhile.
    fn run_rank(&self, resumption: Resumption) -> Pause {
        self.pass(Runner::Rank(resumption));
        loop {
            let waited = self.passed.wait_timeout_while(self.runner.lock(), PERIOD, |runner| {
                matches!(runner, Runner::Rank(_))
            });
            let mut runner = waited.0;
            let pause = match std::mem::take(&mut *runner) {
                Runner::Paused(pause) => Some(pause),
                running => {
                    *runner = running;
                    None
                }
            };
            drop(runner);
            answer_signals();
            if let Some(pause) = pause {
                return pause;
            }
        }
    }

    fn pass(&self, next: Runner) {
        let mut runner = self.runner.lock();
        if !matches!(*runner, Runner::Ended) {
            *runner = next;
        }
        drop(runner);
        self.passed.notify_all();
    }

    /// Gives control back for `pause`, if there is one, and waits until the rank may run again.
    fn resume(&self, py: Python<'_>, pause: Option<Pause>) -> PyResult<Resumption> {
        let resumption = py.detach(|| {
            pause.into_iter().for_each(|pause| self.pass(Runner::Paused(pause)));
            let is_away = |runner: &mut Runner| !matches!(runner, Runner::Rank(_) | Runner::Ended);
            let waited = self.passed.wait_while(self.runner.lock(), is_away);
            match &*waited {
                Runner::Rank(resumption) => Some(resumption.clone()),
                _ => None,
            }
        });
        resumption.ok_or_else(|| Stopped::new_err(ENDED))
    }
}

/// Now and then runs the signal handlers, and unwinds with the `PyErr` that one raises.
pub fn answer_signals() {
    if SIGNALS_CHECKED.get().is_none_or(|checked| checked.elapsed() >= PERIOD) {
        SIGNALS_CHECKED.set(Some(Instant::now()));
        if let Err(error) = Python::attach(|py| py.check_signals()) {
            resume_unwind(Box::new(error));
        }
    }
}

fn own_handoff() -> PyResult<Arc<Handoff>> {
    let handoff = HANDOFF.with_borrow(Clone::clone);
    handoff.ok_or_else(|| invalid("only a simulated rank's own thread can make this call"))
}

/// The virtual seconds since the simulation began.
#[pyfunction]
pub fn now(py: Python<'_>) -> PyResult<f64> {
    Ok(own_handoff()?.resume(py, None)?.now.as_secs_f64())
}

pub fn inject(py: Python<'_>, fault: sim::Fault) -> PyResult<()> {
    let handoff = own_handoff()?;
    fault.validate(handoff.resume(py, None)?.peers).or_raise()?;
    handoff.resume(py, Some(Pause::Inject(fault))).map(drop)
}

/// For a call that starts tasks, which only the simulator's own thread can do.
pub fn run_on_simulator<T: Send + 'static>(
    py: Python<'_>,
    call: impl Future<Output = T> + Send + 'static,
) -> PyResult<T> {
    let (handoff, (sender, output)) = (own_handoff()?, mpsc::channel());
    handoff.resume(py, None)?;
    handoff.resume(py, Some(Pause::Run(Box::pin(async move { _ = sender.send(call.await) }))))?;
    output.try_recv().map_err(|_| Stopped::new_err(ENDED))
}

/// Gives `None` after `limit` of virtual time.
pub fn wait_for<F: Future>(
    py: Python<'_>,
    mut future: Pin<&mut F>,
    limit: Option<Duration>,
) -> PyResult<Option<F::Output>> {
    let handoff = own_handoff()?;
    let mut resumption = handoff.resume(py, None)?;
    let until = limit.map(|limit| resumption.now.saturating_add(limit));
    loop {
        if let Poll::Ready(output) =
            future.as_mut().poll(&mut Context::from_waker(&resumption.waker))
        {
            return Ok(Some(output));
        }
        if until.is_some_and(|until| resumption.now >= until) {
            return Ok(None);
        }
        resumption = handoff.resume(py, Some(Pause::Wait(until)))?;
    }
}

/// Runs a call on `target` as if it were a blocking one.
#[cold]
pub fn finish<T, F: Future<Output = allfold::Result<T>>>(
    py: Python<'_>,
    target: &dyn Abort,
    start: impl FnOnce() -> F,
) -> PyResult<T> {
    own_handoff()?.resume(py, None)?;
    let ended = wait_for(py, pin!(start()), None).inspect_err(|_| target.abort(ENDED))?;
    ended.expect("there is no limit").or_raise()
}
