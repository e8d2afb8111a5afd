//! The driver's errors, the thread's current context, and what streams do without a kernel.

use std::mem::ManuallyDrop;
use std::ptr::null_mut;
use std::sync::Arc;

use allfold_gpu_core::{Address, Stream};
use allfold_transport_core::{Error, ErrorKind, Result};
use cudarc::driver::result::ctx;
use cudarc::driver::result::stream::{self, StreamKind};
use cudarc::driver::sys::{self, CUresult, CUstreamBatchMemOpParams, CUstreamBatchMemOpType};
use cudarc::driver::{CudaContext, DriverError};

/// Turns the driver's status into an error that says what could not be done.
pub(crate) trait Status<T> {
    fn or_cannot(self, action: impl std::fmt::Display) -> Result<T>;
}

impl<T> Status<T> for Result<T, DriverError> {
    fn or_cannot(self, action: impl std::fmt::Display) -> Result<T> {
        self.map_err(|error| failure(error, &action))
    }
}

impl Status<()> for CUresult {
    fn or_cannot(self, action: impl std::fmt::Display) -> Result<()> {
        self.result().or_cannot(action)
    }
}

#[cold]
fn failure(error: DriverError, action: &dyn std::fmt::Display) -> Error {
    let kind = match error.0 {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => ErrorKind::OutOfMemory,
        CUresult::CUDA_ERROR_INVALID_HANDLE | CUresult::CUDA_ERROR_INVALID_VALUE => {
            ErrorKind::InvalidArgument
        }
        _ => ErrorKind::Unavailable,
    };
    let cause = error.error_string().map_or("unknown error".into(), |it| it.to_string_lossy());
    let message = format!("CUDA cannot {action}: {cause} (error {})", error.0 as u32);
    Error::new(kind, message).with_source(error)
}

#[cold]
pub(crate) fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}

#[cold]
pub(crate) fn unavailable(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Unavailable, message)
}

pub(crate) fn handle(stream: Stream) -> sys::CUstream {
    stream.handle as sys::CUstream
}

/// Only this version of the call tells MIG instances apart.
pub(crate) fn uuid(device: sys::CUdevice) -> Result<[u8; 16]> {
    let mut uuid = sys::CUuuid { bytes: [0; 16] };
    // SAFETY: the driver writes one local.
    unsafe { sys::cuDeviceGetUuid_v2(&mut uuid, device) }.or_cannot("identify the GPU")?;
    Ok(bytemuck::cast(uuid.bytes))
}

/// When dropped, gives the thread back the context that it had.
#[must_use]
pub(crate) struct Restore(Option<sys::CUcontext>);

impl Restore {
    /// For use around cudarc's own calls, which leave their context current.
    pub fn current() -> Self {
        Self(ctx::get_current().ok().map(|current| current.unwrap_or(null_mut())))
    }
}

impl Drop for Restore {
    fn drop(&mut self) {
        if let Some(previous) = self.0 {
            // SAFETY: it is null, or was this thread's context a moment ago.
            unsafe { sys::cuCtxSetCurrent(previous) };
        }
    }
}

/// Keeps a context alive.
#[derive(Clone)]
pub(crate) struct Context(ManuallyDrop<Arc<CudaContext>>);

impl Context {
    pub fn new(context: &Arc<CudaContext>) -> Self {
        Self(ManuallyDrop::new(Arc::clone(context)))
    }

    /// Makes this the thread's context until the result is dropped.
    pub fn enter(&self) -> Result<Restore> {
        let mut restore = Restore::current();
        if restore.0 == Some(self.cu_ctx()) {
            restore.0 = None;
        } else {
            // SAFETY: `self` keeps the context alive.
            unsafe { sys::cuCtxSetCurrent(self.cu_ctx()) }.or_cannot("enter the GPU's context")?;
        }
        Ok(restore)
    }

    pub fn multiprocessors(&self) -> Result<u32> {
        let count = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
        Ok(self.attribute(count).or_cannot("describe the GPU")? as u32)
    }
}

impl std::ops::Deref for Context {
    type Target = CudaContext;

    fn deref(&self) -> &CudaContext {
        &self.0
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        let mut restore = Restore::current();
        restore.0.take_if(|current| *current == self.cu_ctx());
        // SAFETY: the field is not used again.
        unsafe { ManuallyDrop::drop(&mut self.0) };
    }
}

/// A stream of our own, which never waits for the default one.
pub(crate) struct OwnStream(pub Stream);

impl OwnStream {
    /// Makes one in the current context.
    pub fn new() -> Result<Self> {
        let stream = stream::create(StreamKind::NonBlocking).or_cannot("create a stream")?;
        Ok(Self(Stream::real(stream as u64)))
    }

    pub fn synchronize(&self) -> Result<()> {
        let _despite = DespiteCaptures::new();
        // SAFETY: the stream lives until `self` is dropped.
        unsafe { sys::cuStreamSynchronize(handle(self.0)) }.or_cannot("wait for a stream")
    }
}

impl Drop for OwnStream {
    fn drop(&mut self) {
        // SAFETY: the stream is ours, and is not used again.
        unsafe { sys::cuStreamDestroy_v2(handle(self.0)) };
    }
}

/// While it lasts, this thread may allocate and wait even though some stream is capturing.
pub(crate) struct DespiteCaptures(sys::CUstreamCaptureMode);

impl DespiteCaptures {
    pub fn new() -> Self {
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the driver swaps one local with this thread's mode.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) };
        Self(mode)
    }
}

impl Drop for DespiteCaptures {
    fn drop(&mut self) {
        // SAFETY: as above.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut self.0) };
    }
}

/// Stores `value` once all earlier work of the stream is visible.
pub(crate) fn write(address: Address, value: u32) -> CUstreamBatchMemOpParams {
    let mut operation = CUstreamBatchMemOpParams { pad: [0; 6] };
    operation.writeValue.operation = CUstreamBatchMemOpType::CU_STREAM_MEM_OP_WRITE_VALUE_32;
    operation.writeValue.address = address;
    operation.writeValue.__bindgen_anon_1.value = value;
    operation
}

/// Waits until the word has reached `value`, counting cyclically.
pub(crate) fn wait_for(address: Address, value: u32) -> CUstreamBatchMemOpParams {
    let mut operation = CUstreamBatchMemOpParams { pad: [0; 6] };
    operation.waitValue.operation = CUstreamBatchMemOpType::CU_STREAM_MEM_OP_WAIT_VALUE_32;
    operation.waitValue.address = address;
    operation.waitValue.__bindgen_anon_1.value = value;
    operation.waitValue.flags = sys::CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_GEQ as u32;
    operation
}

/// # Safety
///
/// The words that the operations name stay valid until the stream has passed them.
pub(crate) unsafe fn submit(
    stream: Stream,
    operations: &mut [CUstreamBatchMemOpParams],
) -> Result<()> {
    let count = operations.len() as u32;
    // SAFETY: the driver copies the operations, and the caller keeps their words.
    unsafe { sys::cuStreamBatchMemOp_v2(handle(stream), count, operations.as_mut_ptr(), 0) }
        .or_cannot("make a stream wait")
}
