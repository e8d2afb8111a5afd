//! Start-up: from options and a launcher to a connected transport.
//!
//! Only what the `allfold` crate re-exports is promised: the rest may change in any release.
//! Each module uses only those below it:
//!
//! | Module | Its job |
//! |---|---|
//! | `join` | The entry points, which take a rank through the steps below. |
//! | [`growth`] | Admits newcomers, and starts a new job of them and a group's members. |
//! | `aggregator` | Serves in-network reduction, and links a job to it. |
//! | [`plugin`] | Lends the choice of a network to the NCCL plugin. |
//! | `select` | Chooses and connects the back ends, alike on all ranks. |
//! | `router` | Makes one transport of two, such as shared memory and a network. |
//! | `rendezvous` | Finds rank 0, proves the token, and all-gathers bytes through it. |
//! | `launcher` | Learns the job from torchrun, mpirun, mpiexec or srun. |
//! | `options` | Merges the user's choices with the environment. |
//! | `store` | Key-value stores in which rank 0 publishes its address. |
//! | `net` | IP addresses and sockets. |
//! | `support` | Threads, errors and encoding. |

#![allow(missing_docs, reason = "most of it is public only for `allfold`")]

#[cfg_attr(not(feature = "in-network"), path = "aggregator/absent.rs")]
mod aggregator;
pub mod growth;
mod join;
mod launcher;
mod net;
mod options;
pub mod plugin;
mod rendezvous;
mod router;
mod select;
mod store;
mod support;

pub use aggregator::*;
pub use join::{join, threads};
pub use launcher::Launch;
pub use options::{Backend, Environment, LogLevel, Options, Settings, parse_timeout};
pub use router::Router;
pub use select::Joined;
pub use select::rdma::describe;
pub use select::user_transport::adopt;
pub use store::{FileStore, Store};
pub use support::cancellation::{Cancellation, in_background};
pub use support::error::{invalid, require_same};

/// What the fuzzer needs of start-up's insides.
#[cfg(fuzzing)]
pub mod fuzzing {
    pub use crate::launcher::fuzzing::*;
    pub use crate::launcher::pmi::{Client, Connection, MAX_LINE_BYTES};
    pub use crate::rendezvous::fuzzing::*;
    pub use crate::select::fuzzing::*;
    pub use crate::store::MAX_VALUE_BYTES;
    pub use crate::store::torch::{Server, TorchStore};
    pub use crate::support::text::from_hex;
}
