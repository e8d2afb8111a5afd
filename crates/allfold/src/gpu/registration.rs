//! Long-lived buffers that the other processes of a host may work in.

use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering;

use allfold_engine::Registered;
use allfold_gpu_core::Export;
use allfold_transport_core::Result;
use allfold_transport_core::process::Origin;
use bytemuck::Zeroable;

use super::Registrable;
use crate::call_mode::CallMode;
use crate::communicator::Communicator;
use crate::groups::refusal;

/// Keeps a buffer of each rank [registered](Communicator::register_gpu).
///
/// Dropping it unmaps the other ranks' buffers from this process, which may wait for the device as a
/// free does. While a call is on a stream, that is left to a later call or to
/// [`trim_gpu`](Communicator::trim_gpu). A buffer that its owner frees is really freed once every
/// rank of its host has unmapped it.
#[must_use = "the buffer is registered only until this is dropped"]
pub struct Registration {
    registered: ManuallyDrop<Registered>,
    origin: Origin,
}

impl Communicator {
    /// Registers a long-lived buffer of each rank, of any length. Every rank must call it, like a
    /// collective.
    ///
    /// Ranks that are processes of one host pass data through slots, which takes an extra copy. If
    /// the buffers of a call all lie in registered ones, their kernels work straight in those instead.
    /// That holds for this group and its subgroups, for up to 16 ranks and for even counts.
    ///
    /// The other processes map the whole allocation that holds the buffer. They cannot map managed
    /// memory, that of cudarc's `alloc`, or PyTorch's expandable segments, and then this fails.
    pub fn register_gpu(&self, buffer: impl Registrable) -> Result<Registration> {
        CallMode::block(self, self.register(buffer, CallMode::Blocking))
    }

    /// The async form of [`register_gpu`](Self::register_gpu). It starts when it is first polled.
    pub async fn register_gpu_async(&self, buffer: impl Registrable) -> Result<Registration> {
        self.register(buffer, CallMode::Async).await
    }

    async fn register(&self, buffer: impl Registrable, mode: CallMode) -> Result<Registration> {
        let register = async {
            let gpus = self.gpus()?;
            let nth = self.gpu.registrations.fetch_add(1, Ordering::Relaxed);
            let place = buffer.place();
            let export = place.clone().and_then(|(start, bytes)| match bytes {
                0 => Ok(Export::zeroed()),
                _ => Registered::export(gpus, &self.spec, start, bytes),
            });
            let exports = self.gather_or_fail(export, "register a buffer", mode).await?;
            let registered = Registered::new(gpus, (&self.spec, nth), &exports, place?.1);
            let own = registered.as_ref().map(|it| it.mappings(&self.spec)).map_err(Clone::clone);
            let mappings = self.gather_or_fail(own, "map the buffers", mode).await?;
            let registered = registered.inspect(|it| it.confirm(&self.spec, &mappings))?;
            Ok(Registration { registered: ManuallyDrop::new(registered), origin: Origin::here() })
        };
        register.await.map_err(|error| refusal(error, &self.spec, "register_gpu"))
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // A forked child can neither call CUDA nor take its parent's locks.
        if !self.origin.is_inherited() {
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.registered) };
        }
    }
}

impl fmt::Debug for Registration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Registration").finish_non_exhaustive()
    }
}
