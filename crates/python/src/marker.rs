//! Tells when a stream has passed a call, which may copy its result after it has ended.

use std::future::poll_fn;
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use allfold::gpu::cudarc::driver::CudaContext;
use allfold::gpu::cudarc::driver::sys::{self, CUresult};
use allfold::{Error, ErrorKind, Result};

use crate::rank::Rank;

/// Nothing wakes a task for an event, and the wait is that of one copy.
const PAUSE: Duration = Duration::from_micros(20);

/// A CUDA event. cudarc's own would change the thread's current context.
pub struct Marker {
    event: usize,
    context: Arc<CudaContext>,
}

impl Marker {
    /// `rank` has just put a call on `stream`.
    pub fn record(rank: &Rank, stream: usize) -> Result<Self> {
        let context = rank.gpu().expect("the call has used it").clone();
        let (mut event, flags) = (null_mut(), sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32);
        // SAFETY: the driver writes one local.
        check(within(&context, || unsafe { sys::cuEventCreate(&raw mut event, flags) }))?;
        let marker = Self { event: event.expose_provenance(), context };
        // SAFETY: the event is alive, and so is the stream.
        let record =
            |event| unsafe { sys::cuEventRecord(event, with_exposed_provenance_mut(stream)) };
        check(marker.apply(record)).map(|()| marker)
    }

    pub fn wait(self) -> Result<()> {
        // SAFETY: the event is alive.
        check(self.apply(|event| unsafe { sys::cuEventSynchronize(event) }))
    }

    pub async fn passed(self) -> Result<()> {
        // SAFETY: the event is alive.
        poll_fn(|context| match self.apply(|event| unsafe { sys::cuEventQuery(event) }) {
            CUresult::CUDA_ERROR_NOT_READY => {
                std::thread::sleep(PAUSE);
                context.waker().wake_by_ref();
                Poll::Pending
            }
            status => Poll::Ready(check(status)),
        })
        .await
    }

    fn apply(&self, call: impl FnOnce(sys::CUevent) -> CUresult) -> CUresult {
        within(&self.context, || call(with_exposed_provenance_mut(self.event)))
    }
}

impl Drop for Marker {
    fn drop(&mut self) {
        // SAFETY: the event is destroyed once. The driver keeps it while a stream needs it.
        _ = self.apply(|event| unsafe { sys::cuEventDestroy_v2(event) });
    }
}

fn within(context: &CudaContext, call: impl FnOnce() -> CUresult) -> CUresult {
    // SAFETY: the context is alive, and is popped again.
    match unsafe { sys::cuCtxPushCurrent_v2(context.cu_ctx()) } {
        CUresult::CUDA_SUCCESS => {}
        refused => return refused,
    }
    // Otherwise a look at an event would spoil any graph that is being captured, on any thread.
    let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    // SAFETY: the driver swaps one local.
    let mut swap_modes = || _ = unsafe { sys::cuThreadExchangeStreamCaptureMode(&raw mut mode) };
    swap_modes();
    let status = call();
    swap_modes();
    // SAFETY: the driver writes one temporary.
    _ = unsafe { sys::cuCtxPopCurrent_v2(&mut null_mut()) };
    status
}

fn check(status: CUresult) -> Result<()> {
    status.result().map_err(|error| {
        Error::new(ErrorKind::Unavailable, format!("cannot wait for the stream: {error}"))
    })
}
