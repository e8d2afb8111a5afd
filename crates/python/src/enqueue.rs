//! Calls on CUDA streams.

use allfold::gpu::{Enqueued, RawStream, without_acknowledging};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::array::{Array, Device};
use crate::call::{Call, Value};
use crate::caller::{Caller, Reply};
use crate::error::{OrRaise, invalid};
use crate::group::Group;
use crate::rank::Rank;
use crate::stream::Stream;
use crate::{Object, interrupt, late_kernels};

impl Stream {
    /// The stream of a call on these arrays, or `None` if they are in host memory.
    #[inline]
    pub fn choose(
        named: Option<Self>,
        array: &Array,
        other: Option<&Array>,
    ) -> PyResult<Option<Self>> {
        match (array.location, other.unwrap_or(array).location) {
            (Device::Host, Device::Host) if named.is_none() => Ok(None),
            (Device::Host, Device::Host) => Err(invalid("a call on host memory takes no stream")),
            (Device::Gpu { stream: first, .. }, Device::Gpu { stream: second, .. }) => {
                let chosen = named.or(first).or(second).unwrap_or(Self::DEFAULT);
                if first.into_iter().chain(second).any(|ready| ready != chosen) {
                    return Err(invalid("an array names another stream than that of the call"));
                }
                Ok(Some(chosen))
            }
            _ => Err(invalid("one array is in host memory, and the other in CUDA memory")),
        }
    }

    /// The stream of a batch, what `read` makes of each of its `calls`, and the arrays that it has kept.
    pub fn for_batch<C, T>(
        named: Option<Object>,
        calls: &[C],
        read: impl Fn(&C, Option<Self>, &mut Vec<Array>) -> PyResult<T>,
    ) -> PyResult<(Self, Vec<T>, Vec<Array>)> {
        let (mut stream, mut arrays) = (Self::named(named)?, Vec::new());
        let read_all = |stream, arrays: &mut _| {
            calls.iter().map(|call| read(call, stream, arrays)).collect::<PyResult<_>>()
        };
        let mut entries = read_all(stream, &mut arrays)?;
        if stream.is_none()
            && let Some(side) = arrays.iter().find_map(Array::side_stream)
        {
            // The other arrays must be made ready for it.
            (stream, arrays) = (Some(side), Vec::new());
            entries = read_all(stream, &mut arrays)?;
        }
        let stream = stream.unwrap_or(Self::DEFAULT);
        for array in &arrays {
            if array.location == Device::Host {
                return Err(invalid("a batch takes only arrays in CUDA memory"));
            }
            Self::choose(Some(stream), array, None)?;
        }
        Ok((stream, entries, arrays))
    }
}

impl Caller<'_, Rank> {
    /// Has `enqueue` put a call on `stream`. It may use `arrays` until it ends, and then gives `value`.
    pub fn perform_on(
        &self,
        stream: Stream,
        arrays: impl IntoIterator<Item = Array>,
        value: Value,
        enqueue: impl FnOnce(&Rank, &RawStream) -> allfold::Result<Enqueued> + Send,
    ) -> Reply {
        let Self { py, ref rank, waits, .. } = *self;
        if waits {
            interrupt::block(py, rank.clone(), || enqueue(rank, &stream.raw())?.wait())
                .inspect_err(|_| late_kernels::keep(rank, arrays.into_iter().collect()))?;
            return value.into_python(py);
        }
        // A stream that is full blocks.
        let call = py.detach(|| enqueue(rank, &stream.raw())).or_raise()?;
        Call::enqueued(rank, arrays.into_iter().collect(), call, value).into_py_any(py)
    }
}

#[pymethods]
impl Group {
    fn check_stream(&self, py: Python<'_>, stream: Option<Object>, waits: bool) -> Reply {
        let stream = Stream::named(stream)?.unwrap_or(Stream::DEFAULT);
        self.caller(py, waits)?.perform_on(stream, [], Value::Nothing, |rank, on| rank.check_on(on))
    }

    /// A `check_stream` that raises no failure of the group, whose streams therefore stay held.
    fn pass_stream(&self, py: Python<'_>, stream: Object) -> PyResult<()> {
        let (rank, stream) = (self.open()?, Stream::of(stream)?);
        interrupt::block(py, rank.clone(), || {
            _ = without_acknowledging(true, || rank.check_on(&stream.raw())?.wait());
            Ok(())
        })
    }
}
