//! Follows RMA operations without calling CUDA: each reports to a *cell* of pinned memory.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use allfold_gpu_core::{Action, Address, CompletionFlags, Gpu, Memcpy, Memory, RmaOp, Stream};
use allfold_transport_core::{Error, ErrorKind, Result};
use rustix_futex_sync::Mutex;

/// As many as the queues of 32 streams hold.
const CELLS: usize = 1 << 15;
/// The word that stops waits follows the cells, on a cache line of its own.
const STOP: usize = CELLS + 32;
const BYTES: usize = (STOP + 1) * size_of::<u64>();

/// Names an RMA operation.
#[derive(Clone, Copy)]
pub(crate) struct OpId {
    number: u64,
    cell: usize,
}

#[derive(Default)]
struct State {
    /// Oldest first. Some may have ended.
    in_flight: VecDeque<OpId>,
    free_cells: Vec<usize>,
    ops: u64,
    failure: Option<Error>,
}

pub(crate) struct OpTracker {
    pinned: Arc<dyn Memory>,
    /// Laid out alike.
    device: Arc<dyn Memory>,
    /// This lock is never held across a call to the driver.
    state: Mutex<State>,
}

impl OpTracker {
    pub fn new(gpu: &dyn Gpu) -> Result<Self> {
        let (pinned, device) = (gpu.pin(BYTES)?, gpu.allocate_zeroed(BYTES)?);
        // SAFETY: it is host memory of that length, and ours alone.
        unsafe { (pinned.address() as *mut u8).write_bytes(0, BYTES) };
        let state = State { free_cells: (0..CELLS).rev().collect(), ..State::default() };
        Ok(Self { pinned: pinned.into(), device: device.into(), state: Mutex::new(state) })
    }

    fn word(&self, cell: usize) -> &AtomicU64 {
        // SAFETY: the word lies in our pinned memory.
        unsafe { AtomicU64::from_ptr(at(&*self.pinned, cell) as _) }
    }

    pub fn has_begun(&self, op: OpId) -> bool {
        self.word(op.cell).load(Ordering::Acquire) >= 2 * op.number - 1
    }

    pub fn has_ended(&self, op: OpId) -> bool {
        self.word(op.cell).load(Ordering::Acquire) >= 2 * op.number
    }

    /// How many RMA operations there have been, and how many from the first on have ended.
    pub fn progress(&self) -> (u64, u64) {
        let state = &mut *self.state.lock();
        while let Some(op) = state.in_flight.front().filter(|&&it| self.has_ended(it)) {
            state.free_cells.push(op.cell);
            state.in_flight.pop_front();
        }
        (state.ops, state.in_flight.front().map_or(state.ops, |it| it.number - 1))
    }

    pub fn check(&self) -> Result<()> {
        self.state.lock().failure.clone().map_or(Ok(()), Err)
    }

    /// Refuses later RMA operations.
    pub fn fail(self: &Arc<Self>, failure: &Error) -> StoppedWaits {
        self.state.lock().failure = Some(failure.clone());
        StoppedWaits(self.clone())
    }

    /// # Safety
    ///
    /// The copy's ranges and the word are valid for kernels until `stream` has passed the RMA
    /// operation.
    pub unsafe fn enqueue_rma(
        &self,
        gpu: &dyn Gpu,
        stream: Stream,
        copy: Memcpy,
        action: Option<(Address, Action)>,
    ) -> Result<OpId> {
        let op = self.reserve()?;
        // SAFETY: the caller's promise, and the tracker's memory outlives all its RMA operations.
        let enqueued =
            unsafe { gpu.enqueue_rma(stream, &RmaOp { copy, action, flags: self.flags(op) }) };
        enqueued.map(|()| op).inspect_err(|_| self.end(op))
    }

    pub fn flags(&self, op: OpId) -> CompletionFlags {
        let (pinned, device) = (&*self.pinned, &*self.device);
        CompletionFlags {
            status: at(pinned, op.cell),
            done: 2 * op.number,
            counter: at(device, op.cell),
            stop: at(pinned, STOP),
            has_stopped: at(device, STOP),
        }
    }

    /// Names an RMA operation in a graph, which has its cell until the result is dropped.
    pub fn reserve_for_graph(self: &Arc<Self>) -> Result<CapturedOp> {
        let op = self.reserve()?;
        self.state.lock().in_flight.retain(|it| it.number != op.number);
        Ok(CapturedOp { tracker: self.clone(), op })
    }

    /// What an RMA operation does to keep all later signals back if the heap has failed.
    pub fn awaiting_health(&self) -> (Address, Action) {
        (at(&*self.pinned, STOP), Action::Await { low: 0, span: 0 })
    }

    /// Whether the replay that [`take_wait`](CapturedOp::take_wait) found is over.
    pub fn has_passed(&self, op: OpId) -> bool {
        self.word(op.cell).load(Ordering::Acquire) != 0
    }

    /// Ends an RMA operation that no kernel runs.
    pub fn end(&self, op: OpId) {
        self.word(op.cell).store(2 * op.number, Ordering::Release);
    }

    /// What an RMA operation does to wait for the end of `op`.
    pub fn awaiting(&self, op: OpId) -> (Address, Action) {
        let low = 2 * op.number;
        (at(&*self.pinned, op.cell), Action::Await { low, span: u64::MAX - low })
    }

    /// Names a new RMA operation, which must come to an end unless the heap fails.
    pub fn reserve(&self) -> Result<OpId> {
        let State { in_flight, free_cells, ops, failure } = &mut *self.state.lock();
        failure.clone().map_or(Ok(()), Err)?;
        if free_cells.is_empty() {
            in_flight.retain(|&op| {
                let has_ended = self.has_ended(op);
                free_cells.extend(has_ended.then_some(op.cell));
                !has_ended
            });
        }
        let Some(cell) = free_cells.pop() else {
            let message = format!("{CELLS} of its calls are waiting on streams already");
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        };
        *ops += 1;
        let op = OpId { number: *ops, cell };
        in_flight.push_back(op);
        Ok(op)
    }
}

/// An RMA operation that may run again and again.
pub(crate) struct CapturedOp {
    tracker: Arc<OpTracker>,
    pub op: OpId,
}

impl CapturedOp {
    /// Whether a replay has begun to wait. This clears its cell, which tells that wait from the next.
    pub fn take_wait(&self) -> bool {
        let (cell, waiting) = (self.tracker.word(self.op.cell), 2 * self.op.number - 1);
        cell.load(Ordering::Relaxed) == waiting
            && cell.compare_exchange(waiting, 0, Ordering::AcqRel, Ordering::Relaxed).is_ok()
    }
}

impl Drop for CapturedOp {
    fn drop(&mut self) {
        self.tracker.state.lock().free_cells.push(self.op.cell);
    }
}

/// The waits of a heap that has failed. They give up when this is dropped.
pub(crate) struct StoppedWaits(Arc<OpTracker>);

impl Drop for StoppedWaits {
    fn drop(&mut self) {
        self.0.word(STOP).store(1, Ordering::SeqCst);
    }
}

fn at(memory: &dyn Memory, cell: usize) -> Address {
    memory.address() + (cell * size_of::<u64>()) as u64
}

impl Drop for OpTracker {
    fn drop(&mut self) {
        let (ops, ended) = self.progress();
        if ended < ops {
            // A kernel that has yet to run will write to both.
            std::mem::forget((self.pinned.clone(), self.device.clone()));
        }
    }
}
