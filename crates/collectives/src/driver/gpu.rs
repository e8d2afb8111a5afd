//! The driver's call for GPU memory.

use std::sync::Arc;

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
    /// # Safety
    ///
    /// The requests' buffers are valid, and used by nothing else, from when the stream reaches the
    /// calls until it has passed them. At most one of them reduces.
    pub unsafe fn enqueue(
        &self,
        stream: Stream,
        mut calls: Vec<(&mut GpuGroup, Request)>,
        completion: &Arc<dyn Completion>,
    ) -> Result<()> {
        self.check_process()?;
        // The engine is not locked yet: this blocks if the stream's queue is full.
        // SAFETY: the caller's promise is passed on.
        let prepared = unsafe { prepare(stream, &mut calls) }?;
        let both = calls.iter().zip(prepared);
        let both = both.map(|((group, request), call)| (group.id, request.clone(), call)).collect();
        let mut state = self.enter()?;
        // SAFETY: each call is paired with its own request.
        let submitted = unsafe { state.engine.submit_on_gpu(both, completion) };
        self.shared.hand_over(state);
        submitted
    }
}
