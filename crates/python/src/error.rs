//! Errors as Python's exceptions.

use std::fmt::Display;

use allfold::{Error, ErrorKind};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

pub trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T, E: Into<Error>> OrRaise<T> for Result<T, E> {
    #[inline]
    fn or_raise(self) -> PyResult<T> {
        self.map_err(|error| exception(&error.into()))
    }
}

#[cold]
pub fn invalid(message: impl Display) -> PyErr {
    exception(&Error::new(ErrorKind::InvalidArgument, message.to_string()))
}

#[cold]
pub fn exception(error: &Error) -> PyErr {
    let class = match error.kind() {
        ErrorKind::InvalidArgument => "InvalidArgumentError",
        ErrorKind::Unavailable => "UnavailableError",
        ErrorKind::OutOfMemory => "OutOfMemoryError",
        ErrorKind::Startup => "StartupError",
        ErrorKind::PeerLost => "PeerLostError",
        ErrorKind::Mismatch => "MismatchError",
        ErrorKind::Deadline => "DeadlineError",
        ErrorKind::Aborted => "AbortedError",
        ErrorKind::Protocol => "ProtocolError",
        _ => "Error",
    };
    let make = |py: Python<'_>| {
        let value = py.import("allfold._errors")?.call_method1(class, (error.to_string(),))?;
        value.setattr("blamed", PyTuple::new(py, error.blamed())?)?;
        value.setattr("culprits", PyTuple::new(py, error.culprits())?)?;
        Ok(PyErr::from_value(value))
    };
    Python::attach(make).unwrap_or_else(|error: PyErr| error)
}
