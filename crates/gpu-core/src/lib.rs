//! What allfold needs of a GPU, real or simulated.
//!
//! Only what the `allfold` crate re-exports is promised: the rest may change in any release.
//!
//! Between GPUs that map each other, a call is one kernel that needs no host: see `device`. Any other
//! call is *proxied*: the engine steers it.
//!
//! Such a call returns before it knows what its peers will bring, so it cannot yet say what its kernel
//! must do. Nor can another thread launch that kernel later: while the caller frees memory or loads
//! a module, the driver holds every launch until all streams are idle, and one of them waits for
//! that very kernel. So a call puts all that it will need on the stream at once, as a [`Launch`],
//! and the engine controls that through plain stores to memory.
//!
//! `gpu` has the device, `launch` and `command` what proxied calls run on it, `rma` what one-sided
//! calls do, and `graph` what a capture needs. `handles` names memory and streams.

mod command;
pub mod device;
mod gpu;
mod graph;
mod handles;
mod launch;
mod rma;

pub use command::{Arithmetic, Command};
pub use gpu::{Allocation, Export, Gpu, Identity, Memory, Scope};
pub use graph::{CheckedStream, Event, SavedLaunch};
pub use handles::{Address, Stream};
pub use launch::{Launch, Shape};
pub use rma::{Action, CompletionFlags, CopyStream, Memcpy, RmaOp};
