//! `allfold._native`. The package beside this folder gives it names, types and documentation.
//!
//! - `group` is the class behind a communicator, and `rank` the communicator in it. They make the
//!   calls of `collectives`, `messages`, `batch`, `heap` and `registration`.
//! - `array`, `integer`, `options` and `stream` are arguments; `allocation` and `error`, results.
//! - `caller` picks a call's form. `interrupt` blocks, `call` holds a call in flight, `enqueue`
//!   puts one on a CUDA stream, and `handoff` waits in a simulation, which `sim` runs.
//! - `queue` tells a Python thread that a call has ended.
//! - `exit` ends the jobs when Python exits.

mod allocation;
mod array;
mod batch;
mod call;
mod caller;
mod collectives;
mod enqueue;
mod error;
mod exit;
mod group;
mod handoff;
mod heap;
mod integer;
mod interrupt;
mod late_kernels;
mod messages;
mod options;
mod queue;
mod rank;
mod registration;
mod sim;
mod stream;

use std::ffi::OsString;

use pyo3::prelude::*;

type Object<'a, 'py> = &'a Bound<'py, PyAny>;

#[pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        allocation::{Allocation, require_memory},
        array::Raw,
        call::Call,
        command,
        exit::{end_jobs, end_program, fail_at_exit},
        group::{Group, join, launched, threads},
        handoff::{Stopped, now},
        heap::{GpuHeap, Heap, Span},
        queue::Queue,
        registration::Registration,
        sim::{Fault, RankThread, Simulation, inject, sleep},
        stream::capture_of,
    };

    #[pymodule_export]
    #[expect(non_upper_case_globals)]
    const __version__: &str = env!("CARGO_PKG_VERSION");
}

#[pyfunction]
fn command(py: Python<'_>, program: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
    // SAFETY: only `allfold.__main__` calls this, once, in a process that does nothing else.
    py.detach(|| unsafe { allfold_cli::run(program, arguments) })
}
