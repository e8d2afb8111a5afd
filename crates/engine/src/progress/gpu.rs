//! The driver's calls for GPU memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use allfold_gpu_core::{Gpu, Stream};
use allfold_transport_core::{DmaBufExport, Error, Result};

use super::Driver;
use crate::completion::Completion;
use crate::group_id::GroupId;
use crate::replay::Captured;
use crate::stream::{Chunk, Launching, Mark, Registrar, prepare_on_device, prepare_proxied};

/// Counts a thread that is making a call, and is told of its group's failure if there is one.
struct Caller(Arc<AtomicU32>);

impl Caller {
    fn new(callers: &Arc<AtomicU32>) -> Self {
        callers.fetch_add(1, Ordering::SeqCst);
        Self(callers.clone())
    }
}

impl Drop for Caller {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::SeqCst);
    }
}

/// What a graph keeps of a launch. That keeps the rank in its job, and the launch's groups open.
struct Capture {
    driver: Arc<Driver>,
    id: u32,
}

impl Drop for Capture {
    fn drop(&mut self) {
        let Ok(mut state) = self.driver.lock() else { return };
        state.engine.forget_capture(self.id);
        self.driver.shared.unlock_and_wake(state);
    }
}

impl Driver {
    /// Puts calls on a stream as one launch, in which those of different groups advance together.
    /// `completion` is called once for each. An error here means that none has started, or that their
    /// group has failed.
    ///
    /// # Safety
    ///
    /// The requests' buffers are valid, and used by nothing else, whenever the stream or a replay is at
    /// the calls. No call touches what another writes, and all that reduce have one type.
    pub unsafe fn enqueue(
        self: &Arc<Self>,
        mut launching: Launching<'_>,
        completion: &Arc<dyn Completion>,
    ) -> Result<()> {
        self.check_process()?;
        if launching.on.is_capturing {
            let calls = launching.calls.len();
            // SAFETY: the caller's promise is passed on.
            let captured = unsafe { self.capture_calls(&mut launching) };
            drop(launching);
            self.wake();
            return captured.map(|()| (0..calls).for_each(|_| completion.clone().complete(Ok(()))));
        }
        let callers = Vec::from_iter(launching.groups.iter().map(|it| Caller::new(&it.callers)));
        // SAFETY: the caller's promise is passed on.
        let must_wake = unsafe {
            match launching.is_device_driven {
                true => self.enqueue_on_device(&mut launching, callers, completion),
                false => self.enqueue_proxied(&mut launching, callers, completion).map(|()| true),
            }
        };
        // Unlocking may run a waker, and that may make the next call.
        drop(launching);
        if !matches!(must_wake, Ok(false)) {
            self.wake();
        }
        must_wake.map(drop)
    }

    /// # Safety
    ///
    /// As for `enqueue`.
    unsafe fn enqueue_proxied(
        &self,
        it: &mut Launching<'_>,
        _callers: Vec<Caller>,
        completion: &Arc<dyn Completion>,
    ) -> Result<()> {
        // The engine is not locked yet: this blocks if the stream's queue is full.
        let (shape, saved) = prepare_proxied(self, it)?;
        let launch = it.launch(&shape)?;
        let calls = it
            .requests()
            .zip(saved)
            .map(|((id, it), saved)| (id, it, saved.with_launch(launch.clone())));
        let (calls, mut state) = (calls.collect(), self.enter()?);
        // SAFETY: each call is paired with its own request.
        unsafe { state.engine.submit_proxied(calls, completion) }?;
        state.policy.note_gpu_call();
        Ok(())
    }

    /// Returns whether the engine must be woken.
    ///
    /// # Safety
    ///
    /// As for `enqueue`.
    unsafe fn enqueue_on_device(
        &self,
        it: &mut Launching<'_>,
        callers: Vec<Caller>,
        completion: &Arc<dyn Completion>,
    ) -> Result<bool> {
        let (launch, calls) = prepare_on_device(it)?;
        let links = it.calls.iter().map(|(at, _)| it.groups[*at].links());
        let calls = it
            .requests()
            .zip(links)
            .zip(calls)
            .map(|(((id, it), links), call)| (id, links, it, call));
        // A kernel cannot be taken back, so its calls are admitted first.
        let must_wake = self.enter()?.engine.submit_on_device(calls.collect(), completion)?;
        // SAFETY: the engine keeps all that the kernel uses, and the caller lends the buffers.
        if let Err(error) = unsafe { launch.enqueue(it.on.stream) } {
            let engine = &mut self.lock()?.engine;
            for (at, _) in &it.calls {
                it.groups[*at].links().launched.fetch_sub(1, Ordering::SeqCst);
                engine.abort(it.groups[*at].id(), &error.to_string());
                engine.acknowledge_failure(it.groups[*at].id());
            }
            return Err(error);
        }
        it.groups.iter_mut().for_each(|group| group.note_stream(it.on));
        drop(callers);
        for (at, request) in &it.calls {
            if it.groups[*at].links().board().control().is_stopped {
                self.lock()?.engine.group(it.groups[*at].id()).admit(&request.signature)?;
            }
        }
        Ok(must_wake)
    }

    /// # Safety
    ///
    /// As for `enqueue`.
    unsafe fn capture_calls(self: &Arc<Self>, it: &mut Launching<'_>) -> Result<()> {
        let (gpu, grace) = (it.gpus().gpu().clone(), it.gpus().config().error_grace);
        let (id, stream) = (self.capture_ids(it.calls.len()), it.on.stream);
        it.first_id = id;
        it.follow_earlier_captures()?;
        if it.is_device_driven {
            let (launch, calls) = prepare_on_device(it)?;
            let links = it.calls.iter().map(|(at, _)| it.groups[*at].links().clone());
            let calls = it
                .requests()
                .zip(links)
                .zip(calls)
                .map(|(((id, it), links), call)| (id, links, it, call));
            self.capture((&*gpu, stream, grace), id, || Ok(Captured::Device(calls.collect())))?;
            // SAFETY: the graph keeps all that the kernel uses, and the caller lends the buffers.
            unsafe { launch.enqueue(stream) }?;
            it.groups.iter_mut().for_each(|group| group.note_stream(it.on));
        } else {
            let (shape, saved) = prepare_proxied(&**self, it)?;
            let calls = it.requests().zip(saved).map(|((id, it), saved)| (id, it, saved)).collect();
            let save = || Ok(Captured::Proxied(gpu.save_launch(stream, &shape)?, shape, calls));
            self.capture((&*gpu, stream, grace), id, save)?;
        }
        it.note_captured()
    }

    /// The first of so many new ids for captured calls. None is 0.
    pub(crate) fn capture_ids(&self, calls: usize) -> u32 {
        self.captured_calls.fetch_add(calls as u32, Ordering::Relaxed) + 1
    }

    /// Keeps what `save` puts in the graph that `stream` is capturing, for as long as that lasts. The
    /// engine must be woken afterwards.
    pub(crate) fn capture(
        self: &Arc<Self>,
        (gpu, stream, error_grace): (&dyn Gpu, Stream, Duration),
        id: u32,
        save: impl FnOnce() -> Result<Captured>,
    ) -> Result<()> {
        gpu.keep_with_graph(stream, Box::new(Capture { driver: self.clone(), id }))?;
        let captured = save()?;
        self.enter()?.engine.capture(id, captured, error_grace)
    }

    /// Ends `completion` once `stream` has passed all that is on it, or with the failure of `group`, or
    /// with an error that some stream waits for the program to take.
    pub fn check(
        &self,
        group: GroupId,
        (gpu, stream): (&dyn Gpu, Stream),
        completion: &Arc<dyn Completion>,
    ) -> Result<()> {
        self.check_process()?;
        self.lock()?.engine.group(group).failure().cloned().map_or(Ok(()), Err)?;
        let (mark, mut state) = (Mark::new(gpu, stream)?, self.enter()?);
        state.engine.add_check(group, mark, completion.clone());
        state.policy.note_gpu_call();
        self.shared.unlock_and_wake(state);
        Ok(())
    }

    /// Gives what tells whether the kernels of the calls that have failed so far have yet to end.
    pub fn late_kernels(&self) -> impl Fn() -> bool + Send + Sync + use<> {
        let are_running = self.lock().map(|state| state.engine.late_kernels());
        move || are_running.as_ref().is_ok_and(|are_running| are_running())
    }

    pub(crate) fn wake(&self) {
        self.lock().into_iter().for_each(|state| self.shared.unlock_and_wake(state));
    }

    /// Ends the calls on streams that have ended on their GPU. If the caller `waits` for another, the
    /// engine looks out for that from now on.
    pub fn look_at_streams(&self, waits: bool) {
        let Ok(mut state) = self.lock() else { return };
        let has_moved = state.engine.retire_kernels();
        if waits && state.engine.hurry() || has_moved && state.engine.needs_attention() {
            self.shared.unlock_and_wake(state);
        } else {
            self.shared.unlock(state);
        }
    }

    /// Says that the caller is being given `error`, so that the streams which it holds may go on.
    #[cold]
    pub fn acknowledge(&self, error: &Error) {
        let Ok(mut state) = self.lock() else { return };
        let is_holding = state.engine.holds().0.are_holding();
        if state.engine.acknowledge(error) {
            let services = state.engine.services();
            services.env.mismatches.note_returned(error);
            services.failures.note_returned(error);
        }
        if is_holding {
            self.shared.unlock_and_wake(state);
        }
    }
}

impl Registrar for Driver {
    fn register(&self, chunk: &Arc<Chunk>, dma_buf: Option<&DmaBufExport>) -> Result<Vec<u8>> {
        // SAFETY: the engine keeps the chunk from here until it has unregistered it.
        let key = self.with_rdma(|rdma| unsafe { rdma.register(chunk.span(), dma_buf) })??;
        self.lock()?.engine.holds().0.note_registered(chunk.clone());
        Ok(key)
    }

    fn unregister_unused(&self) {
        let Ok(mut state) = self.lock() else { return };
        state.engine.retire_kernels();
        state.engine.check_holds(self.now());
        self.shared.unlock_and_wake(state);
    }
}
