//! Puts one-sided calls on a stream, or in the graph that it is capturing.

use std::sync::Arc;

use allfold_gpu_core::{Action, Address, CheckedStream, Memcpy, RmaOp, Shape, Stream};
use allfold_transport_core::Result;

use super::HeapAccess;
use crate::completion::Completion;
use crate::progress::Driver;
use crate::replay::Captured;
use crate::rma::{Deferred, Holding, OneSided, OpTracker, SavedOp, Staged, StreamOpKind, explain};
use crate::stream::LaunchHandle;

/// A shorter copy is one thread block's, and its report costs nothing.
const UNREPORTED_BYTES: u64 = 16 << 10;

impl HeapAccess {
    /// Puts puts, gets or a wait on a stream. A failure after this returns is the heap's.
    ///
    /// # Safety
    ///
    /// Their buffers are valid, and used by nothing else, whenever the stream or a replay is at them.
    /// If there are several, none has a signal or waits.
    pub unsafe fn enqueue(
        &self,
        driver: &Arc<Driver>,
        on: CheckedStream,
        calls: &[OneSided],
    ) -> Result<()> {
        let explain = |call, error| explain(error, call, &self.spec);
        let enqueue = || {
            calls.iter().try_for_each(|call| self.check(call).map_err(|it| explain(call, it)))?;
            let mut copies = Vec::new();
            for call in calls {
                let tracker = self.tracker_if_agreed(driver, call);
                let is_plain = tracker.is_some() && self.action(call).is_none();
                if is_plain
                    && (calls.len() > 1
                        || on.is_capturing
                        || self.copy_of(call).bytes > UNREPORTED_BYTES)
                {
                    copies.push(self.copy_of(call));
                    continue;
                }
                // SAFETY: the caller's promise is passed on.
                let enqueued = unsafe {
                    match (tracker, on.is_capturing) {
                        (Some(tracker), false) => self.launch(driver, tracker, on.stream, call),
                        (Some(_), true) => self.capture_kernel(driver, on.stream, call),
                        (None, false) => self.hold_stream(driver, on.stream, call, None),
                        (None, true) => self.capture_hold(driver, on.stream, call),
                    }
                };
                enqueued.map_err(|it| explain(call, it))?;
            }
            // SAFETY: the caller lends the buffers, and the heaps are freed only once released.
            unsafe { self.enqueue_copies(on, &copies) }.map_err(|it| explain(&calls[0], it))
        };
        enqueue().inspect_err(|error| driver.acknowledge(error))
    }

    /// Has the calls so far tell of their end, for a quiet that is about to wait for that.
    pub fn ask_for_reports(&self) -> Result<()> {
        self.tracker.iter().try_for_each(|tracker| self.trails.lock().report(tracker))
    }

    fn mapped_tracker(&self) -> &Arc<OpTracker> {
        self.tracker.as_ref().expect("kernels reach the heap")
    }

    /// # Safety
    ///
    /// As for `Gpu::enqueue_copies`.
    unsafe fn enqueue_copies(&self, on: CheckedStream, copies: &[Memcpy]) -> Result<()> {
        if copies.is_empty() {
            return Ok(());
        }
        let tracker = self.mapped_tracker();
        tracker.check()?;
        if on.is_capturing {
            self.keep_heaps(on.stream, ())?;
        }
        // SAFETY: the caller's promise is passed on.
        unsafe { self.gpu.enqueue_copies(on.stream, copies) }?;
        if on.is_capturing { Ok(()) } else { self.trails.lock().extend((&*self.gpu, tracker), on) }
    }

    /// Has the graph keep the memory that its kernels use, and `more`.
    fn keep_heaps(&self, stream: Stream, more: impl Send + 'static) -> Result<()> {
        let heaps = (self.own.clone(), self.mappings.clone(), self.tracker.clone());
        self.gpu.keep_with_graph(stream, Box::new((more, heaps, self.gpu.clone())))
    }

    /// # Safety
    ///
    /// As for `enqueue`, and the call has been checked.
    unsafe fn launch(
        &self,
        driver: &Driver,
        tracker: &OpTracker,
        stream: Stream,
        call: &OneSided,
    ) -> Result<()> {
        // SAFETY: the caller lends the buffer, and the heaps are freed only once released.
        let op = unsafe {
            tracker.enqueue_rma(&*self.gpu, stream, self.copy_of(call), self.action(call))
        }?;
        let OneSided::Wait { .. } = call else { return Ok(()) };
        driver.add_stream_op(self.id, (*call, StreamOpKind::KernelWait(op)), None)
    }

    /// # Safety
    ///
    /// As for `launch`.
    unsafe fn capture_kernel(
        &self,
        driver: &Arc<Driver>,
        stream: Stream,
        call: &OneSided,
    ) -> Result<()> {
        let (copy, action) = (self.copy_of(call), self.action(call));
        let OneSided::Wait { .. } = call else {
            // SAFETY: the caller's promise is passed on.
            return unsafe { self.capture_rma(stream, copy, action) };
        };
        let wait = self.mapped_tracker().reserve_for_graph()?;
        let flags = self.mapped_tracker().flags(wait.op);
        self.capture(driver, stream, call, || Ok(SavedOp::KernelWait(wait)))?;
        // SAFETY: the graph keeps the heap and the tracker.
        unsafe { self.gpu.enqueue_rma(stream, &RmaOp { copy, action, flags }) }
    }

    /// Captures an RMA operation that the engine need not watch.
    ///
    /// # Safety
    ///
    /// As for `launch`.
    unsafe fn capture_rma(
        &self,
        stream: Stream,
        copy: Memcpy,
        action: Option<(Address, Action)>,
    ) -> Result<()> {
        let op = self.mapped_tracker().reserve_for_graph()?;
        let flags = self.mapped_tracker().flags(op.op);
        self.keep_heaps(stream, op)?;
        // SAFETY: the caller lends the buffer, and the graph keeps the rest.
        unsafe { self.gpu.enqueue_rma(stream, &RmaOp { copy, action, flags }) }
    }

    fn capture(
        &self,
        driver: &Arc<Driver>,
        stream: Stream,
        call: &OneSided,
        save: impl FnOnce() -> Result<SavedOp>,
    ) -> Result<()> {
        self.keep_heaps(stream, ())?;
        let save = || Ok(Captured::OneSided(self.id, *call, save()?));
        let captured =
            driver.capture((&*self.gpu, stream, self.error_grace), driver.capture_ids(1), save);
        driver.wake();
        captured
    }

    /// As `hold_stream`, in a graph.
    ///
    /// # Safety
    ///
    /// As for `launch`.
    unsafe fn capture_hold(
        &self,
        driver: &Arc<Driver>,
        stream: Stream,
        call: &OneSided,
    ) -> Result<()> {
        let (shape, holding) = self.holding(call);
        let save = || Ok(SavedOp::Launch(self.gpu.save_launch(stream, &shape)?, shape, holding));
        self.capture(driver, stream, call, save)?;
        let Some(tracker) = self.tracker_for(call) else { return Ok(()) };
        let mut actions =
            [Some(tracker.awaiting_health()), self.action(call)].into_iter().flatten();
        // SAFETY: they copy nothing, and their words are the tracker's or a heap's.
        actions.try_for_each(|action| unsafe {
            self.capture_rma(stream, Memcpy::default(), Some(action))
        })
    }

    /// Leaves a call to the engine: it is staged, or [`Deferred`] until its mapped target agrees.
    ///
    /// # Safety
    ///
    /// As for `launch`.
    pub(super) unsafe fn hold_stream(
        &self,
        driver: &Driver,
        stream: Stream,
        call: &OneSided,
        completion: Option<&Arc<dyn Completion>>,
    ) -> Result<()> {
        let (shape, holding) = self.holding(call);
        let launch = LaunchHandle::enqueue(&*self.gpu, stream, &shape, 1)?;
        let Some(tracker) = self.tracker_for(call) else {
            return driver.add_stream_op(self.id, (*call, holding.with_launch(launch)), completion);
        };
        let op = tracker.reserve()?;
        let kind = StreamOpKind::Defer(Deferred::new(launch, self.copy_of(call), Some(op)));
        driver.add_stream_op(self.id, (*call, kind), completion)?;
        // A blocking call has no signal, and nothing behind it.
        if completion.is_some() {
            return Ok(());
        }
        let mut actions = [Some(tracker.awaiting(op)), self.action(call)].into_iter().flatten();
        // SAFETY: they copy nothing, and their words are the tracker's or a heap's.
        actions.try_for_each(|action| unsafe {
            tracker.enqueue_rma(&*self.gpu, stream, Memcpy::default(), Some(action)).map(drop)
        })
    }

    /// The launch of a call that no kernel can do alone, and what the engine does in it.
    fn holding(&self, call: &OneSided) -> (Shape, Holding) {
        let (start, len) = call.buffer();
        let shape = |len| Shape {
            most_blocks: Some(self.max_blocks),
            ..Staged::shape(len, self.is_time_sliced)
        };
        let bytes_left = self.bytes.checked_sub(start.addr().wrapping_sub(self.address() as usize));
        match call {
            _ if self.tracker_for(call).is_some() => {
                (Shape { bytes: len, ..shape(len.min(1)) }, Holding::Defer(self.copy_of(call)))
            }
            OneSided::Wait { .. } => (shape(0), Holding::HostWait),
            OneSided::Put { .. } if bytes_left.is_some_and(|it| (1..=it).contains(&len)) => {
                (shape(0), Holding::DirectPut)
            }
            _ => (shape(len), Holding::Stage),
        }
    }
}
