//! The class behind `allfold.Communicator`. `collectives.rs` and `messages.rs` add its calls.

use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use allfold::{Communicator, Launch, OffloadStatus};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use rustix_futex_sync::Mutex;

use crate::allocation::Allocation;
use crate::caller::Caller;
use crate::error::{OrRaise, invalid};
use crate::integer::{Integer, number, numbers};
use crate::options::{Scope, duration, parse, parse_gpu};
use crate::rank::Rank;
use crate::{Object, handoff, interrupt};

type Keywords<'a, 'py> = &'a Bound<'py, PyDict>;

#[pyclass(frozen, weakref, module = "allfold._native")]
pub struct Group(Mutex<Option<Arc<Rank>>>);

impl From<Rank> for Group {
    fn from(rank: Rank) -> Self {
        Self(Mutex::new(Some(Arc::new(rank))))
    }
}

struct Unpark(std::thread::Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

#[pyfunction]
pub fn join(py: Python<'_>, options: Keywords) -> PyResult<Group> {
    let mut joining = Box::pin(Communicator::join_async(&parse(options, Scope::Job)?));
    let waker = Waker::from(Arc::new(Unpark(std::thread::current())));
    loop {
        if let Poll::Ready(comm) = joining.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Ok(Rank::new(comm.or_raise()?).into());
        }
        py.detach(|| std::thread::park_timeout(interrupt::PERIOD));
        if let Err(interruption) = py.check_signals() {
            // This cancels the start-up, whose store may need the GIL to tidy up.
            py.detach(|| drop(joining));
            return Err(interruption);
        }
    }
}

/// The rank and the size that a launcher has given this process.
#[pyfunction]
pub fn launched(py: Python<'_>) -> PyResult<Option<(usize, usize)>> {
    Ok(py.detach(Launch::from_env).or_raise()?.map(|launch| (launch.rank, launch.size)))
}

#[pyfunction]
pub fn threads(py: Python<'_>, ranks: Integer, options: Keywords) -> PyResult<Vec<Group>> {
    let (ranks, options) = (number("the number of ranks", ranks)?, parse(options, Scope::Links)?);
    let ranks = py.detach(|| Communicator::threads(ranks, &options)).or_raise()?;
    Ok(ranks.into_iter().map(|comm| Rank::new(comm).into()).collect())
}

impl Group {
    #[inline]
    pub fn open(&self) -> PyResult<Arc<Rank>> {
        let rank = self.0.lock().clone();
        rank.ok_or_else(|| invalid("the communicator is closed"))
    }

    #[inline]
    pub fn caller<'py>(&self, py: Python<'py>, waits: bool) -> PyResult<Caller<'py, Rank>> {
        let rank = self.open()?;
        Ok(Caller { py, target: rank.clone(), rank, waits })
    }
}

#[pymethods]
impl Group {
    #[getter]
    fn rank(&self) -> PyResult<usize> {
        Ok(self.open()?.rank())
    }

    #[getter]
    fn size(&self) -> PyResult<usize> {
        Ok(self.open()?.size())
    }

    #[getter]
    fn name(&self) -> PyResult<String> {
        Ok(self.open()?.name().into())
    }

    #[getter]
    fn backend(&self) -> PyResult<String> {
        Ok(self.open()?.backend().into())
    }

    fn split(
        &self,
        colour: Option<Integer>,
        key: Integer,
        options: Keywords,
    ) -> PyResult<Option<Self>> {
        let (caller, options) = (self.caller(options.py(), true)?, parse(options, Scope::Group)?);
        let (rank, key) = (&caller.rank, number("the key", key)?);
        let colour = colour.map(|colour| number("the colour", colour)).transpose()?;
        let comm = caller.finish(
            || rank.split(colour, key, &options),
            || rank.split_async(colour, key, &options),
        )?;
        Ok(comm.map(|comm| rank.subgroup(comm).into()))
    }

    fn subset(&self, ranks: Object, options: Keywords) -> PyResult<Self> {
        let (rank, options) = (self.open()?, parse(options, Scope::Group)?);
        // Among more than the group has, one is unknown or is listed twice.
        let ranks = numbers("a rank", ranks, rank.size())?;
        Ok(rank.subgroup(rank.subset(&ranks, &options).or_raise()?).into())
    }

    fn shrink(&self, without: Object, options: Keywords) -> PyResult<Self> {
        let (py, rank, options) = (options.py(), self.open()?, parse(options, Scope::Group)?);
        let without = numbers("a rank", without, rank.size())?;
        let comm = rank.drive(py, rank.shrink_without_async(&without, &options))?;
        Ok(rank.subgroup(comm).into())
    }

    fn last_common_call(&self) -> PyResult<Option<u64>> {
        Ok(self.open()?.last_common_call())
    }

    fn grow(&self, newcomers: Integer, options: Keywords) -> PyResult<Self> {
        let (py, rank, options) = (options.py(), self.open()?, parse(options, Scope::Job)?);
        let newcomers = number("the number of newcomers", newcomers)?;
        let comm = if rank.is_simulated {
            let rank = rank.clone();
            let grow = async move { rank.grow_async(newcomers, &options).await };
            handoff::run_on_simulator(py, grow)?.or_raise()?
        } else {
            rank.drive(py, rank.grow_async(newcomers, &options))?
        };
        Ok(Rank::new(comm).into())
    }

    fn newcomers(&self) -> PyResult<Vec<usize>> {
        Ok(self.open()?.newcomers().to_vec())
    }

    fn allocate(&self, size: Integer) -> PyResult<Allocation> {
        self.open()?.allocate(number("the size", size)?).map(Allocation::new).or_raise()
    }

    fn attach_gpu(&self, device: Integer, options: Keywords) -> PyResult<()> {
        self.open()?.attach(options.py(), number("the device", device)?, &parse_gpu(options)?)
    }

    fn gpu(&self) -> PyResult<Option<usize>> {
        Ok(self.open()?.gpu())
    }

    fn gpu_route(&self, rank: Integer) -> PyResult<String> {
        Ok(self.open()?.gpu_route(number("the rank", rank)?).or_raise()?.to_string())
    }

    fn gpu_direct(&self) -> PyResult<()> {
        self.open()?.gpu_direct().or_raise()
    }

    fn trim_gpu(&self, py: Python<'_>) -> PyResult<()> {
        self.open().map(|rank| py.detach(|| rank.trim_gpu()))
    }

    fn timeout(&self) -> PyResult<f64> {
        Ok(self.open()?.timeout().as_secs_f64())
    }

    fn set_timeout(&self, seconds: f64) -> PyResult<()> {
        self.open()?.set_timeout(duration("the timeout", seconds)?).or_raise()
    }

    fn note_caller(&self) {
        self.open().iter().for_each(|rank| rank.note_caller());
    }

    fn job_ranks(&self) -> PyResult<Vec<usize>> {
        Ok(self.open()?.job_ranks())
    }

    fn last_algorithm(&self) -> PyResult<Option<&'static str>> {
        Ok(self.open()?.last_algorithm().map(|algorithm| algorithm.name()))
    }

    fn offload(&self) -> PyResult<(&'static str, Option<String>)> {
        Ok(match self.open()?.offload() {
            OffloadStatus::Off => ("off", None),
            OffloadStatus::Taken => ("taken", None),
            OffloadStatus::ShortCalls { reason, .. } => ("short calls", Some(reason)),
            OffloadStatus::Refused { reason, .. } => ("refused", Some(reason)),
            _ => ("undecided", None),
        })
    }

    fn recent_calls(&self) -> PyResult<Vec<String>> {
        Ok(self.open()?.recent_calls().iter().map(ToString::to_string).collect())
    }

    fn abort(&self, reason: &str) {
        let rank = self.0.lock().clone();
        rank.iter().for_each(|rank| rank.abort(reason));
    }

    fn is_released(&self) -> bool {
        self.0.lock().is_none()
    }

    /// The group closes once its calls in flight have ended.
    fn release(&self) {
        let _waits_when_dropped = self.0.lock().take();
    }

    /// Comes before any `leave`, so that ranks which exit together do not wait for each other.
    fn begin_leaving(&self, py: Python<'_>, has_failed: bool) {
        if let Ok(rank) = self.open() {
            py.detach(|| rank.begin_leaving(has_failed));
        }
    }

    fn leave(&self, py: Python<'_>, failure: Option<&str>) -> PyResult<()> {
        // A daemon thread may keep the job from closing, which would have flushed.
        let has_sent = self.open().is_ok_and(|rank| rank.counters().messages_sent > 0);
        let flush = || allfold::gpu::without_acknowledging(true, || self.flush(py, true).map(drop));
        let flushed = (has_sent && failure.is_none()).then(flush);
        self.release();
        flushed.unwrap_or(Ok(()))
    }
}
