//! allfold's own memory, offered by the buffer protocol.

use std::ffi::c_int;

use allfold::SharedBuffer;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyInt;

use crate::error::OrRaise;

/// Refuses a length that this process could never fill.
#[pyfunction]
pub fn require_memory(bytes: &Bound<'_, PyInt>) -> PyResult<()> {
    allfold::transport::ram::require(bytes.extract().unwrap_or(usize::MAX)).or_raise()
}

#[pyclass(frozen, module = "allfold._native")]
pub struct Allocation {
    address: usize,
    len: usize,
    _owner: Box<dyn Send + Sync>,
}

impl Allocation {
    pub fn new(mut buffer: SharedBuffer<u8>) -> Self {
        // SAFETY: a shared buffer's bytes stay in place when it moves.
        unsafe { Self::owned_by(&raw mut *buffer, buffer) }
    }

    /// # Safety
    ///
    /// The bytes can be read and written for as long as `owner` lives.
    pub unsafe fn owned_by(bytes: *mut [u8], owner: impl Send + Sync + 'static) -> Self {
        Self { address: bytes.expose_provenance(), len: bytes.len(), _owner: Box::new(owner) }
    }
}

#[pymethods]
impl Allocation {
    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let &Self { address, len, .. } = this.get();
        let start = std::ptr::with_exposed_provenance_mut(address);
        // SAFETY: Python gives a view to fill. It keeps `this` alive, and so the memory.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, len as isize, 0, flags) }
        {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}
