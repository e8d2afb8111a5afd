//! A communicator, and how its calls are waited for: for real, or in a simulation.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use allfold::Communicator;
use allfold::gpu::{self, GpuOptions};
use pyo3::prelude::*;

use crate::caller::Caller;
use crate::error::{OrRaise, invalid};
use crate::interrupt::{self, Abort};

pub struct Rank {
    comm: ManuallyDrop<Communicator>,
    pub is_simulated: bool,
    has_gpu: AtomicBool,
}

impl Rank {
    pub fn new(comm: Communicator) -> Self {
        let is_simulated = comm.backend() == "sim";
        Self { comm: ManuallyDrop::new(comm), is_simulated, has_gpu: false.into() }
    }

    /// For a group that was made from this one.
    pub fn heir(&self, comm: Communicator) -> Self {
        let heir = Self::new(comm);
        heir.has_gpu.store(self.has_gpu(), Ordering::Relaxed);
        heir
    }

    #[inline]
    pub fn caller(self: Arc<Self>, py: Python<'_>, waits: bool) -> Caller<'_, Self> {
        Caller { py, target: self.clone(), rank: self, waits }
    }

    #[inline]
    pub fn finish<T: Send, F: Future<Output = allfold::Result<T>>>(
        self: &Arc<Self>,
        py: Python<'_>,
        blocking: impl FnOnce() -> allfold::Result<T> + Send,
        simulated: impl FnOnce() -> F,
    ) -> PyResult<T> {
        self.clone().caller(py, true).finish(blocking, simulated)
    }

    pub fn has_gpu(&self) -> bool {
        self.has_gpu.load(Ordering::Relaxed)
    }

    pub fn attach(self: &Arc<Self>, py: Python<'_>, device: usize) -> PyResult<()> {
        if self.is_simulated {
            return Err(invalid("a simulated rank has no GPU"));
        }
        let context = py.detach(|| gpu::context(device)).or_raise()?;
        interrupt::block(py, self.clone(), || self.attach_gpu(&context, &GpuOptions::default()))?;
        self.has_gpu.store(true, Ordering::Relaxed);
        Ok(())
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
