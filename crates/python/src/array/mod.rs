//! The memory of Python's arrays, by whichever protocol each has: [`buffer`], [`dlpack`] or
//! [`cuda`]. [`kind`] describes their elements.

mod buffer;
mod cuda;
mod dlpack;
mod kind;

use allfold::RawBuffer;
use pyo3::intern;
use pyo3::prelude::*;

pub use self::kind::{Kind, type_name};
use crate::error::invalid;
use crate::stream::Stream;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Device {
    /// Memory that the CPU can use.
    Host,
    /// `stream` is the one on which its owner says that it is ready.
    Gpu { ordinal: Option<usize>, stream: Option<Stream> },
}

#[expect(dead_code, reason = "they are held to keep the memory alive")]
enum Owner {
    View(buffer::View),
    Object(Py<PyAny>),
}

/// Contiguous elements, which stay where they are while this lives.
pub struct Array {
    address: usize,
    len: usize,
    pub kind: Kind,
    pub location: Device,
    is_writable: bool,
    _owner: Owner,
}

impl Array {
    /// `stream` is the one that will use it, if the caller has named one.
    #[inline]
    pub fn of(object: &Bound<'_, PyAny>, access: Access, stream: Option<Stream>) -> PyResult<Self> {
        let array = if let Ok(raw) = object.cast_exact::<Raw>() {
            Self { _owner: Owner::Object(object.clone().unbind()), ..raw.get().0 }
        } else if buffer::is_offered(object) {
            buffer::read(object).or_else(|error| match dlpack::is_on_gpu(object) {
                true => dlpack::read(object, stream),
                false => Err(error),
            })?
        } else {
            Self::without_buffer(object, stream)?
        };
        if access == Access::Write && !array.is_writable {
            return Err(invalid(
                "the array is read-only, and this call writes it; pass a copy, or give `out`",
            ));
        }
        Ok(array)
    }

    /// A call's input and output. If one names a stream, the other is made ready for it.
    #[inline]
    pub fn pair(
        input: &Bound<'_, PyAny>,
        output: &Bound<'_, PyAny>,
        stream: Option<Stream>,
    ) -> PyResult<(Self, Self)> {
        let read = |stream| {
            Ok((Self::of(input, Access::Read, stream)?, Self::of(output, Access::Write, stream)?))
        };
        let pair = read(stream)?;
        match pair.0.side_stream().or(pair.1.side_stream()) {
            Some(named) if stream.is_none() => read(Some(named)),
            _ => Ok(pair),
        }
    }

    pub fn side_stream(&self) -> Option<Stream> {
        match self.location {
            Device::Gpu { stream, .. } => stream.filter(|&stream| stream != Stream::DEFAULT),
            Device::Host => None,
        }
    }

    fn without_buffer(object: &Bound<'_, PyAny>, stream: Option<Stream>) -> PyResult<Self> {
        let py = object.py();
        if object.hasattr(intern!(py, "__dlpack__"))? {
            return dlpack::read(object, stream);
        }
        if let Some(interface) = object.getattr_opt(intern!(py, "__cuda_array_interface__"))? {
            return cuda::read(object, &interface);
        }
        Err(invalid(format_args!(
            "a {} is no array: it needs the buffer protocol, __dlpack__ or __cuda_array_interface__",
            object.get_type().name()?
        )))
    }

    /// Its length in the elements that travel.
    pub fn wire_len(&self) -> usize {
        self.len.saturating_mul(self.kind.parts())
    }

    pub fn bytes(&self) -> *mut [u8] {
        let len = self.len.saturating_mul(self.kind.bytes());
        let start = std::ptr::with_exposed_provenance_mut(self.address);
        let start = if len == 0 { std::ptr::dangling_mut() } else { start };
        std::ptr::slice_from_raw_parts_mut(start, len)
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        let [a, b] =
            [self, other].map(|it| it.address..it.address.saturating_add(it.bytes().len()));
        a.start.max(b.start) < a.end.min(b.end)
    }

    /// # Safety
    ///
    /// `self` outlives the calls that are given this, and is writable if they write it.
    #[inline]
    pub unsafe fn raw(&self) -> RawBuffer {
        let start = std::ptr::with_exposed_provenance_mut(self.address);
        // SAFETY: the owner keeps the memory in place. As with any extension that releases the GIL,
        // it is up to the program not to use it meanwhile.
        unsafe { RawBuffer::new(start, self.wire_len(), self.kind.wire_type()) }
    }
}

/// The number of elements, if they lie in row-major order without gaps. `unit` is a stride of one.
fn contiguous_len(shape: &[i64], strides: Option<&[i64]>, unit: i64) -> PyResult<usize> {
    if shape.contains(&0) {
        return Ok(0);
    }
    let mut len = 1i64;
    for (axis, &extent) in shape.iter().enumerate().rev() {
        let stride = strides.map(|strides| strides.get(axis).copied());
        if extent > 1 && stride.is_some_and(|stride| stride != len.checked_mul(unit)) {
            return Err(strided());
        }
        let longer = len.checked_mul(extent).filter(|&len| len > 0);
        len = longer.ok_or_else(|| invalid(format_args!("no array has the shape {shape:?}")))?;
    }
    Ok(len as usize)
}

fn masked() -> PyErr {
    invalid("the array has a mask, which would be lost")
}

fn strided() -> PyErr {
    invalid(
        "the array is strided or transposed; pass a contiguous copy, as numpy.ascontiguousarray makes",
    )
}

/// An array that a framework's adapter vouches for.
#[pyclass(frozen, module = "allfold._native")]
pub struct Raw(Array);

#[pymethods]
impl Raw {
    #[new]
    fn new(
        owner: Py<PyAny>,
        address: usize,
        size: usize,
        dtype: &str,
        device: i64,
    ) -> PyResult<Self> {
        let gpu = |ordinal| Device::Gpu { ordinal: Some(ordinal), stream: None };
        let location = usize::try_from(device).map_or(Device::Host, gpu);
        let (kind, _owner) = (Kind::named(dtype)?, Owner::Object(owner));
        Ok(Self(Array { address, len: size, kind, location, is_writable: true, _owner }))
    }
}
