//! A buffer in CUDA memory that the other processes of its host may work in.

use allfold::gpu;
use pyo3::prelude::*;
use rustix_futex_sync::Mutex;

use crate::array::{Access, Array};
use crate::error::invalid;
use crate::group::Group;
use crate::stream::Stream;
use crate::{Object, interrupt};

#[pyclass(frozen, module = "allfold._native")]
pub struct Registration(Mutex<Option<(gpu::Registration, Array)>>);

#[pymethods]
impl Registration {
    #[new]
    fn new(group: &Group, array: Object) -> PyResult<Self> {
        let (py, rank) = (array.py(), group.open()?);
        let array = Array::of(array, Access::Read, None)?;
        let Some(stream) = Stream::choose(None, &array, None)? else {
            return Err(invalid("only an array in CUDA memory can be registered"));
        };
        rank.attach_for(py, stream, [&array])?;
        // SAFETY: registering touches no element.
        let raw = unsafe { array.raw() };
        let registration = interrupt::block(py, rank.clone(), || rank.register_gpu(raw))?;
        Ok(Self(Mutex::new(Some((registration, array)))))
    }

    fn close(&self, py: Python<'_>) {
        let kept = self.0.lock().take();
        if let Some((registration, _array)) = kept {
            // It may wait for the device.
            py.detach(|| drop(registration));
        }
    }
}
