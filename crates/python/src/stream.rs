//! A CUDA stream, as Python names it.

use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::OnceLock;

use allfold::gpu::RawStream;
use allfold::gpu::cudarc::driver::sys::{self, CUstreamCaptureStatus};
use pyo3::prelude::*;

use crate::error::invalid;

/// Nothing in `sys` may be called unless this succeeds.
pub fn load_driver() -> &'static allfold::Result<()> {
    static LOADED: OnceLock<allfold::Result<()>> = OnceLock::new();
    LOADED.get_or_init(|| allfold::gpu::devices().map(drop))
}

/// The number of the capture that a stream is in, if any.
#[pyfunction]
pub fn capture_of(stream: &Bound<'_, PyAny>) -> PyResult<Option<u64>> {
    Ok(Stream::of(stream)?.capture())
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Stream(usize);

impl Stream {
    pub const DEFAULT: Self = Self(0);
    /// `CU_STREAM_LEGACY`, the driver's other name for the default stream.
    const LEGACY: usize = 1;

    pub fn of(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let handle = if let Ok(handle) = object.extract() {
            handle
        } else if let Some(protocol) = object.getattr_opt("__cuda_stream__")? {
            let pair = if protocol.is_callable() { protocol.call0()? } else { protocol };
            pair.extract::<(i64, usize)>()?.1
        } else if let Some(handle) =
            object.getattr_opt("cuda_stream")?.or(object.getattr_opt("ptr")?)
        {
            handle.extract()?
        } else {
            return Err(invalid(format_args!("{} is no CUDA stream", object.repr()?)));
        };
        Ok(if handle == Self::LEGACY { Self::DEFAULT } else { Self(handle) })
    }

    #[inline]
    pub fn named(object: Option<&Bound<'_, PyAny>>) -> PyResult<Option<Self>> {
        object.map(Self::of).transpose()
    }

    /// The array protocols forbid 0.
    pub fn for_protocols(self) -> usize {
        self.0.max(Self::LEGACY)
    }

    /// The number of the capture that it is in, even if that has been spoilt.
    pub fn capture(self) -> Option<u64> {
        if self == Self::DEFAULT || load_driver().is_err() {
            return None;
        }
        let none = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let (stream, mut status, mut id) = (with_exposed_provenance_mut(self.0), none, 0);
        // SAFETY: the caller has named this stream, and the driver writes two locals. The call that
        // follows reports a stream that cannot be used.
        _ = unsafe {
            let (graph, nodes, count) = (null_mut(), null_mut(), null_mut());
            sys::cuStreamGetCaptureInfo_v2(stream, &mut status, &mut id, graph, nodes, count)
        };
        (status != none).then_some(id)
    }

    pub fn raw(self) -> RawStream {
        // SAFETY: the caller has named this stream for the call that is being made.
        unsafe { RawStream::new(with_exposed_provenance_mut(self.0)) }
    }
}
