//! A communicator, and how its calls are waited for: for real, or in a simulation.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::pin::pin;
use std::sync::{Arc, OnceLock};

use allfold::Communicator;
use allfold::gpu::{self, GpuOptions};
use pyo3::prelude::*;

use crate::array::{Array, Device};
use crate::error::{OrRaise, invalid};
use crate::interrupt::{self, Abort};
use crate::stream::Stream;
use crate::{exit, handoff};

pub struct Rank {
    comm: ManuallyDrop<Communicator>,
    pub is_simulated: bool,
    /// The ordinal of its GPU.
    gpu: OnceLock<usize>,
}

impl Rank {
    pub fn new(comm: Communicator) -> Self {
        let is_simulated = comm.backend() == "sim";
        exit::fail_after_a_mismatch();
        Self { comm: ManuallyDrop::new(comm), is_simulated, gpu: OnceLock::new() }
    }

    /// For a group that was made from this one.
    pub fn subgroup(&self, comm: Communicator) -> Self {
        let mut subgroup = Self::new(comm);
        subgroup.gpu.clone_from(&self.gpu);
        subgroup
    }

    /// Waits for a call that borrows no array, and that an abort would not end. Ctrl-C drops it.
    pub fn drive<T: Send>(
        &self,
        py: Python<'_>,
        call: impl Future<Output = allfold::Result<T>> + Send,
    ) -> PyResult<T> {
        if self.is_simulated {
            return handoff::finish(py, self, || call);
        }
        let mut call = pin!(call);
        loop {
            match py.detach(|| self.wait_for(&mut call, interrupt::PERIOD)) {
                Some(result) => return result.or_raise(),
                None => py.check_signals()?,
            }
        }
    }

    pub fn gpu(&self) -> Option<usize> {
        self.gpu.get().copied()
    }

    pub fn attach(
        self: &Arc<Self>,
        py: Python<'_>,
        device: usize,
        options: &GpuOptions,
    ) -> PyResult<()> {
        if self.is_simulated {
            return Err(invalid("a simulated rank has no GPU"));
        }
        let context = py.detach(|| gpu::context(device)).or_raise()?;
        interrupt::block(py, self.clone(), || self.attach_gpu(&context, options))?;
        _ = self.gpu.set(device);
        Ok(())
    }

    /// Attaches the GPU of `arrays` for a call on `stream`, unless there is one already.
    pub fn attach_for<'a>(
        self: &Arc<Self>,
        py: Python<'_>,
        stream: Stream,
        arrays: impl IntoIterator<Item = &'a Array>,
    ) -> PyResult<()> {
        if self.gpu().is_some() {
            return Ok(());
        }
        if stream.capture().is_some() {
            return Err(invalid(format_args!(
                "group {:?} has no GPU yet, and attaching one would spoil the graph that is being \
                 captured; call attach_gpu before the capture",
                self.name()
            )));
        }
        let ordinal = arrays.into_iter().find_map(|array| match array.location {
            Device::Gpu { ordinal, .. } => ordinal,
            Device::Host => None,
        });
        let unknown = || invalid("the array's GPU is not known, so call attach_gpu first");
        self.attach(py, ordinal.ok_or_else(unknown)?, &GpuOptions::default())
    }
}

impl Deref for Rank {
    type Target = Communicator;

    fn deref(&self) -> &Communicator {
        &self.comm
    }
}

impl Abort for Rank {
    fn abort(&self, reason: &str) {
        self.comm.abort(reason);
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        // SAFETY: nothing uses the field after this.
        let comm = unsafe { ManuallyDrop::take(&mut self.comm) };
        // It waits for peers, which may be threads that need the GIL.
        Python::try_attach(|py| py.detach(|| drop(comm)));
    }
}
