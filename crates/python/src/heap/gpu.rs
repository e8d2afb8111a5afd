//! One-sided calls on CUDA streams.

use std::sync::Arc;

use allfold::gpu::{self, RawStream};
use allfold::{DataType, RawBuffer};
use pyo3::prelude::*;

use super::{OpenHeap, Span, parse_signal, until};
use crate::Object;
use crate::allocation::Allocation;
use crate::array::{Access, Array};
use crate::call::{Call, Value, then};
use crate::error::{OrRaise, invalid};
use crate::group::Group;
use crate::integer::{Integer, number};
use crate::interrupt::{self, Abort};
use crate::rank::Rank;
use crate::stream::Stream;

impl Abort for gpu::GpuHeap {
    fn abort(&self, reason: &str) {
        self.abort(reason);
    }
}

#[pyclass(frozen, weakref, module = "allfold._native")]
pub struct GpuHeap(OpenHeap<gpu::GpuHeap>);

/// The bytes of an array that is copied to or from the start of `span`.
///
/// # Safety
///
/// As for [`Array::raw`].
unsafe fn bytes_of(array: &Array, span: &Span) -> PyResult<RawBuffer> {
    span.check_fits(array)?;
    // SAFETY: the caller's promise is the buffer's.
    Ok(unsafe { RawBuffer::new(array.bytes().cast(), array.bytes().len(), DataType::U8) })
}

/// Keeps `arrays` until the copies that have just been put on `stream` have taken effect.
fn following(
    (heap, rank): (Arc<gpu::GpuHeap>, Arc<Rank>),
    stream: Stream,
    arrays: Vec<Array>,
) -> Call {
    // A quiet would wait for the calls that were made before the capture.
    if stream.capture().is_some() {
        return Call::new(&rank, heap, arrays, async { Ok(Value::Nothing) });
    }
    let work = then(heap.quiet_async(), |()| Value::Nothing);
    Call::new(&rank, heap, arrays, work).on_stream()
}

impl GpuHeap {
    /// Has `enqueue` copy between `array` and `span`. The `Call` ends once that has taken effect.
    fn copy(
        &self,
        (array, access, stream): (Object, Access, Option<Object>),
        span: &Span,
        enqueue: impl FnOnce(&gpu::GpuHeap, &RawStream, RawBuffer) -> allfold::Result<()> + Send,
    ) -> PyResult<Call> {
        let (py, (heap, rank), stream) = (array.py(), self.0.open()?, Stream::named(stream)?);
        let array = Array::of(array, access, stream)?;
        let stream = Stream::choose(stream, &array, None)?;
        let stream = stream.ok_or_else(|| invalid("a gpu_heap takes arrays in CUDA memory"))?;
        // SAFETY: the array allows this access, and the `Call` keeps it.
        let raw = unsafe { bytes_of(&array, span) }?;
        py.detach(|| enqueue(&heap, &stream.raw(), raw)).or_raise()?;
        Ok(following((heap, rank), stream, vec![array]))
    }
}

#[pymethods]
impl GpuHeap {
    #[new]
    fn new(py: Python<'_>, group: &Group, size: Integer) -> PyResult<Self> {
        let (rank, size) = (group.open()?, number("the size", size)?);
        let heap = rank.drive(py, rank.gpu_heap_async(size))?;
        Ok(Self(OpenHeap::new(heap, rank)))
    }

    fn allocate(&self, size: Integer, dtype: &str) -> PyResult<Span> {
        let (heap, _) = self.0.open()?;
        Span::allocate(
            (size, dtype),
            |name, size, len| heap.allocate_as(name, size, len),
            |len| heap.allocate(len),
        )
    }

    /// Gives the address of `span`, and an object that keeps the heap open.
    fn local(&self, span: &Span) -> PyResult<(u64, Allocation)> {
        let open = self.0.open()?;
        let address = open.0.address(span.bytes).or_raise()?;
        // SAFETY: it offers no bytes.
        Ok((address, unsafe { Allocation::owned_by(&mut [], open) }))
    }

    fn put(
        &self,
        array: Object,
        target: &Span,
        rank: Integer,
        signal: Option<(Bound<'_, Span>, u64, bool)>,
        stream: Option<Object>,
    ) -> PyResult<Call> {
        let (rank, signal) =
            (number("the rank", rank)?, signal.as_ref().map(parse_signal).transpose()?);
        self.copy((array, Access::Read, stream), target, |heap, on, source| match signal {
            None => heap.put_on(on, source, target.bytes, rank),
            Some((word, how)) => heap.put_signal_on(on, source, target.bytes, rank, word, how),
        })
    }

    fn get(
        &self,
        out: Object,
        source: &Span,
        rank: Integer,
        stream: Option<Object>,
    ) -> PyResult<Call> {
        let rank = number("the rank", rank)?;
        self.copy((out, Access::Write, stream), source, |heap, on, out| {
            heap.get_on(on, out, source.bytes, rank)
        })
    }

    /// Each of `copies` says whether it is a put, and has its array, the other end and that one's rank.
    fn batch(
        &self,
        py: Python<'_>,
        copies: Vec<(bool, Bound<'_, PyAny>, Bound<'_, Span>, Integer)>,
        stream: Option<Object>,
    ) -> PyResult<Call> {
        let (heap, rank) = self.0.open()?;
        let (stream, copies, arrays) = Stream::for_batch(stream, &copies, |copy, stream, kept| {
            let (is_put, ref array, ref span, rank) = *copy;
            let access = if is_put { Access::Read } else { Access::Write };
            let array = Array::of(array, access, stream)?;
            // SAFETY: the array allows this access, and the `Call` keeps it.
            let raw = unsafe { bytes_of(&array, span.get()) }?;
            kept.push(array);
            Ok((is_put, raw, span.get().bytes, number("the rank", rank)?))
        })?;
        let enqueue = || {
            let on = stream.raw();
            let mut batch = heap.batch_on(&on);
            for (is_put, raw, span, rank) in copies {
                if is_put {
                    batch.put(raw, span, rank)
                } else {
                    batch.get(raw, span, rank)
                };
            }
            batch.enqueue()
        };
        py.detach(enqueue).or_raise()?;
        Ok(following((heap, rank), stream, arrays))
    }

    fn wait_until(
        &self,
        py: Python<'_>,
        word: &Span,
        comparison: &str,
        value: u64,
        stream: Option<Object>,
    ) -> PyResult<()> {
        let (word, until, (heap, _rank)) =
            (word.word()?, until(comparison, value)?, self.0.open()?);
        let stream = Stream::named(stream)?.unwrap_or(Stream::DEFAULT);
        py.detach(|| heap.wait_until_on(&stream.raw(), word, until)).or_raise()
    }

    fn quiet(&self, py: Python<'_>) -> PyResult<()> {
        let (heap, _rank) = self.0.open()?;
        interrupt::block(py, heap.clone(), || heap.quiet())
    }

    fn barrier(&self, py: Python<'_>) -> PyResult<()> {
        let (heap, _rank) = self.0.open()?;
        interrupt::block(py, heap.clone(), || heap.barrier())
    }

    fn abort(&self, reason: &str) -> PyResult<()> {
        self.0.open().map(|(heap, _)| heap.abort(reason))
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.0.take()?.map_or(Ok(()), |(heap, rank)| rank.drive(py, heap.close_async()))
    }

    fn leave(&self, py: Python<'_>, failure: Option<&str>) {
        if failure.is_none() {
            _ = self.quiet(py);
        }
        self.0.release();
    }
}
