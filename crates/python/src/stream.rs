//! Calls on CUDA streams.

use std::sync::Arc;

use allfold::gpu::cudarc::driver::result;
use allfold::gpu::{Enqueued, RawStream};
use allfold::{Error, ErrorKind};
use pyo3::prelude::*;

use crate::array::{Array, Place};
use crate::call::{Call, Value};
use crate::error::{OrRaise, invalid};
use crate::interrupt;
use crate::rank::Rank;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Stream(usize);

impl Stream {
    pub const DEFAULT: Self = Self(0);
    /// The driver's other name for the default stream.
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

    /// The stream of a call on these arrays, or `None` if they are in host memory.
    #[inline]
    pub fn choose(
        named: Option<Self>,
        array: &Array,
        other: Option<&Array>,
    ) -> PyResult<Option<Self>> {
        match (array.place, other.unwrap_or(array).place) {
            (Place::Host, Place::Host) if named.is_none() => Ok(None),
            (Place::Host, Place::Host) => Err(invalid("a call on host memory takes no stream")),
            (Place::Gpu { stream: first, .. }, Place::Gpu { stream: second, .. }) => {
                if named.is_none() && first.zip(second).is_some_and(|(a, b)| a != b) {
                    return Err(invalid("the two arrays are on different streams, so name one"));
                }
                Ok(named.or(first).or(second).or(Some(Self::DEFAULT)))
            }
            _ => Err(invalid("one array is in host memory, and the other in CUDA memory")),
        }
    }

    /// The array protocols forbid 0.
    pub fn for_protocols(self) -> usize {
        self.0.max(Self::LEGACY)
    }

    pub fn raw(self) -> RawStream {
        // SAFETY: the caller has named this stream for the call that is being made.
        unsafe { RawStream::new(std::ptr::with_exposed_provenance_mut(self.0)) }
    }

    /// Has `enqueue` put a call on this stream. It may use `arrays` until that call ends.
    pub fn start(
        self,
        py: Python<'_>,
        rank: &Arc<Rank>,
        (arrays, value): (Vec<Array>, Value),
        enqueue: impl FnOnce(&RawStream) -> allfold::Result<Enqueued> + Send,
    ) -> PyResult<Call> {
        // A stream that is full blocks.
        let call = py.detach(|| enqueue(&self.raw())).or_raise()?;
        Ok(Call::new(rank, rank.clone(), arrays, async { call.await.map(|()| value) }))
    }

    /// The same, and waits until its results are in memory.
    pub fn run(
        self,
        py: Python<'_>,
        rank: &Arc<Rank>,
        enqueue: impl FnOnce(&RawStream) -> allfold::Result<Enqueued> + Send,
    ) -> PyResult<()> {
        interrupt::block(py, rank.clone(), || {
            let ended = enqueue(&self.raw())?.wait();
            ended.and(self.synchronise())
        })
    }

    pub fn synchronise(self) -> allfold::Result<()> {
        let stream = std::ptr::with_exposed_provenance_mut(self.0);
        // SAFETY: as in `raw`, and a call has just used it.
        unsafe { result::stream::synchronize(stream) }.map_err(|error| {
            Error::new(ErrorKind::Unavailable, format!("cannot wait for the stream: {error}"))
        })
    }
}
