//! DLPack. The capsule is kept and not consumed, so its own destructor frees the tensor.

use std::ffi::c_void;

use allfold::DataType;
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyCapsule, PyDict};

use super::{Array, Device, Kind, Owner, contiguous_len};
use crate::error::invalid;
use crate::stream::Stream;

const MAJOR_VERSION: u32 = 1;

const CPU: i32 = 1;
const CUDA: i32 = 2;
const CUDA_HOST: i32 = 3;
const CUDA_MANAGED: i32 = 13;

/// In place of a consumer's stream.
const NO_WAIT: i64 = -1;

const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;

/// `DLTensor`, with which `DLManagedTensor` begins.
#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    dimensions: i32,
    type_code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    major: u32,
    minor: u32,
    manager: *mut c_void,
    deleter: *mut c_void,
    flags: u64,
    tensor: Tensor,
}

/// Such an array may offer the buffer protocol, only to refuse it.
pub fn is_on_gpu(object: &Bound<'_, PyAny>) -> bool {
    let device = object.call_method0("__dlpack_device__").and_then(|it| it.extract::<(i32, i32)>());
    matches!(device, Ok((CUDA | CUDA_MANAGED, _)))
}

pub fn read(object: &Bound<'_, PyAny>, stream: Option<Stream>) -> PyResult<Array> {
    let refuse = |cause| invalid(format_args!("the array does not share its memory: {cause}"));
    let object = &detached(object)?;
    let device = object.call_method0(intern!(object.py(), "__dlpack_device__")).map_err(refuse)?;
    let (location, consumer) = match device.extract()? {
        (CPU | CUDA_HOST, _) => (Device::Host, None),
        (CUDA | CUDA_MANAGED, ordinal) => {
            let (stream, told) = consumer(object, stream)?;
            (Device::Gpu { ordinal: Some(ordinal), stream: Some(stream) }, Some(told))
        }
        (other, _) => {
            return Err(invalid(format_args!(
                "the array is on DLPack's device type {other}, and allfold takes host and CUDA memory"
            )));
        }
    };
    let capsule = export(object, consumer).map_err(refuse)?.cast_into::<PyCapsule>()?;
    let (tensor, flags) = if capsule.is_valid_checked(Some(c"dltensor")) {
        // SAFETY: a capsule of this name holds a `DLManagedTensor` for as long as it lives.
        (unsafe { capsule.pointer_checked(Some(c"dltensor"))?.cast::<Tensor>().as_ref() }, 0)
    } else {
        let pointer = capsule.pointer_checked(Some(c"dltensor_versioned"))?;
        // SAFETY: likewise, and every version begins with its number.
        let major = unsafe { pointer.cast::<u32>().read() };
        // A producer need not give the version that it was asked for.
        if major != MAJOR_VERSION {
            return Err(invalid(format_args!(
                "the array comes in version {major} of DLPack, and allfold reads {MAJOR_VERSION}"
            )));
        }
        // SAFETY: this is the layout of that version.
        let versioned = unsafe { pointer.cast::<Versioned>().as_ref() };
        (&versioned.tensor, versioned.flags)
    };
    let axes = |first: *const i64| {
        // SAFETY: the shape, and any strides, have a number for each dimension.
        (!first.is_null())
            .then(|| unsafe { std::slice::from_raw_parts(first, tensor.dimensions as usize) })
    };
    Ok(Array {
        address: tensor.data.expose_provenance() + tensor.byte_offset as usize,
        len: contiguous_len(axes(tensor.shape).unwrap_or_default(), axes(tensor.strides), 1)?,
        kind: kind_of(tensor)?,
        location,
        is_writable: flags & (READ_ONLY | IS_COPIED) == 0,
        _owner: Owner::Object(capsule.into_any().unbind()),
    })
}

/// PyTorch's capsule keeps a tensor but not the storage that it had, and drops a lazy negation.
fn detached<'py>(object: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let py = object.py();
    let Some(is_negated) = object.getattr_opt(intern!(py, "is_neg"))? else {
        return Ok(object.clone());
    };
    if is_negated.call0()?.is_truthy()? {
        return Err(invalid("the tensor is a negated view; pass tensor.resolve_neg()"));
    }
    if object.getattr(intern!(py, "requires_grad"))?.is_truthy()? {
        return Err(invalid("the tensor requires a gradient; pass tensor.detach()"));
    }
    object.call_method0(intern!(py, "detach"))
}

/// The stream that will use the array, and what its producer is told of that.
///
/// A producer makes that stream wait for its own current one. If only one of the two is in a capture, the
/// wait spoils it, except that a side stream joins the producer's.
fn consumer(object: &Bound<'_, PyAny>, named: Option<Stream>) -> PyResult<(Stream, i64)> {
    static CAPTURING: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let found = CAPTURING.import(object.py(), "allfold._producers", "capturing_stream")?;
    let found = found.call1((object,))?;
    let capturing = Stream::named(Some(&found).filter(|it| !it.is_none()))?;
    let stream = named.or(capturing).unwrap_or(Stream::DEFAULT);
    match capturing {
        Some(_) if stream == Stream::DEFAULT => Err(invalid(
            "a graph is being captured, which the default stream cannot join; leave out `stream`",
        )),
        None if stream.capture().is_some() => Ok((stream, NO_WAIT)),
        _ => Ok((stream, stream.for_protocols() as i64)),
    }
}

/// The producer makes `consumer` wait for its own work on the array.
fn export<'py>(object: &Bound<'py, PyAny>, consumer: Option<i64>) -> PyResult<Bound<'py, PyAny>> {
    let py = object.py();
    let (method, keywords) = (intern!(py, "__dlpack__"), PyDict::new(py));
    if let Some(consumer) = consumer {
        keywords.set_item("stream", consumer)?;
    }
    keywords.set_item("max_version", (MAJOR_VERSION, 0))?;
    object.call_method(method, (), Some(&keywords)).or_else(|error| {
        if !error.is_instance_of::<PyTypeError>(py) {
            return Err(error);
        }
        // The producer is older than version 1.
        keywords.del_item("max_version")?;
        object.call_method(method, (), Some(&keywords))
    })
}

fn kind_of(&Tensor { type_code, bits, lanes, .. }: &Tensor) -> PyResult<Kind> {
    let letter = match (type_code, bits, lanes) {
        _ if (usize::from(bits) * usize::from(lanes)) % 8 != 0 => {
            return Err(invalid(format_args!("elements of {bits} bits are not whole bytes")));
        }
        (4, 16, 1) => return Ok(Kind::Number(DataType::BF16)),
        (10, 8, 1) => return Ok(Kind::Number(DataType::F8E4M3)),
        (12, 8, 1) => return Ok(Kind::Number(DataType::F8E5M2)),
        (0, _, 1) => b'i',
        (1, _, 1) => b'u',
        (2, _, 1) => b'f',
        (5, _, 1) => b'c',
        (6, _, 1) => b'b',
        _ => b'V',
    };
    Ok(Kind::new(letter, usize::from(bits) * usize::from(lanes) / 8, false, &(type_code, lanes)))
}
