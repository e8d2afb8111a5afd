//! Calls on GPU memory, which are ordered on the caller's stream.
//!
//! - `attached` knows the ranks' GPUs and routes, which `peer_check` has tried.
//! - `enqueue` has the calls of one launch. `naming` says how the history has them.
//! - If their kernel can do all, they are `device`-driven, and `drive` makes their launch.
//! - For any other, `proxy` makes a `plan` by `chunking`, leases the call's `memory` from the `pool`,
//!   and puts a `launch` on the stream. The call then joins its group's queue.
//! - Once the stream has reached it, the executor runs the `call`. Its work goes through a `queue`
//!   of commands, or to the CPU for a `custom_op`.
//! - Data travels in the slots of a `link`, or in `windows`: buffers that are `registered`,
//!   and so in the `registry`. `access` says whose kernels may be in this rank's memory.
//! - A failed call keeps a `hold` on its stream until its error has been `reported`. `holds` has
//!   all of those, and `checks` wait for a stream or for such an error.

mod access;
mod attached;
mod call;
mod checks;
mod chunking;
mod custom_op;
mod device;
mod drive;
mod enqueue;
mod hold;
mod holds;
mod launch;
mod link;
mod memory;
mod naming;
mod peer_check;
mod plan;
mod pool;
mod proxy;
mod queue;
mod registered;
mod registry;
mod reported;
mod windows;

pub(crate) use self::access::AccessFlags;
pub use self::attached::{AttachedGpus, GpuConfig, GpuInfo, Route};
pub(crate) use self::call::{CallContext, GpuCall, SavedCall};
pub(crate) use self::checks::{Checks, Mark};
pub(crate) use self::device::{
    Connection, DeviceCall, DeviceLinks, KernelWait, LOOK_PERIOD, Looks,
};
pub(crate) use self::drive::prepare as prepare_on_device;
pub use self::enqueue::{GpuGroup, Launching};
pub(crate) use self::hold::{Blocker, StreamHold};
pub(crate) use self::holds::StreamHolds;
pub(crate) use self::launch::{LaunchHandle, next_poll};
pub use self::pool::Pool;
pub(crate) use self::pool::{Chunk, PAGE_BYTES, Registrar};
pub(crate) use self::proxy::prepare as prepare_proxied;
pub use self::registered::Registered;
pub use self::reported::{caller_is_blocked, without_acknowledging};
