//! The CUDA array interface.

use allfold::gpu::cudarc::driver::sys;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::{Array, Device, Kind, Owner, contiguous_len, masked};
use crate::error::{OrRaise, invalid};
use crate::integer::numbers;
use crate::stream::{Stream, load_driver};

/// As in NumPy and CuPy.
const MOST_DIMENSIONS: usize = 64;

pub fn read(object: &Bound<'_, PyAny>, interface: &Bound<'_, PyAny>) -> PyResult<Array> {
    let interface = interface.cast::<PyDict>()?;
    let optional = |key| PyResult::Ok(interface.get_item(key)?.filter(|value| !value.is_none()));
    let required = |key| {
        optional(key)?.ok_or_else(|| invalid(format_args!("__cuda_array_interface__ has no {key}")))
    };
    if optional("mask")?.is_some() {
        return Err(masked());
    }
    let typestr: String = required("typestr")?.extract()?;
    let bytes = typestr.get(2..).and_then(|digits| digits.parse().ok());
    let (&[order, letter @ (b'b' | b'i' | b'u' | b'f' | b'c' | b'S' | b'V'), ..], Some(bytes)) =
        (typestr.as_bytes(), bytes)
    else {
        return Err(invalid(format_args!("allfold has no type {typestr:?}")));
    };
    let is_swapped = order == if cfg!(target_endian = "little") { b'>' } else { b'<' };
    let shape = axes(&required("shape")?)?;
    let strides = optional("strides")?.map(|it| axes(&it)).transpose()?;
    let len = contiguous_len(&shape, strides.as_deref(), bytes as i64)?;
    let (address, is_read_only): (usize, bool) = required("data")?.extract()?;
    let stream = optional("stream")?.map(|it| Stream::of(&it)).transpose()?;
    Ok(Array {
        address,
        len,
        kind: Kind::new(letter, bytes, is_swapped, &typestr),
        location: Device::Gpu { ordinal: ordinal_of(address)?, stream },
        is_writable: !is_read_only,
        _owner: Owner::Object(object.clone().unbind()),
    })
}

fn axes(given: &Bound<'_, PyAny>) -> PyResult<Vec<i64>> {
    let axes = numbers("an extent or a stride", given, MOST_DIMENSIONS)?;
    if axes.len() > MOST_DIMENSIONS {
        return Err(invalid(format_args!("an array has at most {MOST_DIMENSIONS} dimensions")));
    }
    Ok(axes)
}

/// An empty array has no address, and so no GPU.
fn ordinal_of(address: usize) -> PyResult<Option<usize>> {
    load_driver().clone().or_raise()?;
    let (mut ordinal, attribute) =
        (-1i32, sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
    // SAFETY: the driver is loaded, and writes one integer.
    _ = unsafe { sys::cuPointerGetAttribute((&raw mut ordinal).cast(), attribute, address as u64) };
    Ok(usize::try_from(ordinal).ok())
}
