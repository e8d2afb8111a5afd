//! The driver's call for GPU memory.

use std::sync::{Arc, MutexGuard};

use allfold_gpu_core::Stream;
use allfold_transport_core::Result;

use super::Driver;
use crate::call::Completion;
use crate::gpu::{GpuGroup, prepare};
use crate::request::Request;

impl Driver {
    /// Puts calls of different groups on `stream`, where they advance together. `completion` is
    /// called once for each. An error here means that none has started.
    ///
    /// A group's lock keeps its calls in the same order on their streams and in its queue.
    ///
    /// # Safety
    ///
    /// The requests' buffers are valid, and used by nothing else, from when the stream reaches the
    /// calls until it has passed them. At most one of them reduces.
    pub unsafe fn enqueue(
        &self,
        stream: Stream,
        mut calls: Vec<(MutexGuard<'_, GpuGroup>, Request)>,
        completion: &Arc<dyn Completion>,
    ) -> Result<()> {
        self.check_process()?;
        let admit = |id, request: &_| self.lock()?.engine.admit_on_gpu(id, request);
        // The engine is not locked yet: this blocks if the stream's queue is full.
        // SAFETY: the caller's promise is passed on.
        let prepared = unsafe { prepare(stream, &mut calls, admit) }?;
        let both = calls.iter().zip(prepared);
        let both = both.map(|((group, request), call)| (group.id, request.clone(), call)).collect();
        let mut state = self.enter()?;
        // SAFETY: each call is paired with its own request.
        let submitted = unsafe { state.engine.submit_on_gpu(both, completion) };
        // Unlocking may run a waker, and that may make the next call.
        let _requests: Vec<_> = calls.into_iter().map(|(_, request)| request).collect();
        self.shared.hand_over(state);
        submitted
    }
}
