//! The InfiniBand and RoCE back end of allfold: reliable connections through libibverbs.
//!
//! Only what the `allfold` crate re-exports is promised: the rest may change in any release.
//!
//! Each rank opens a [`VerbsEndpoint`], tells the others its offer, and turns the endpoint into a
//! [`VerbsTransport`]. Two ranks connect when either first needs it, with a queue pair on each
//! *rail*: a port of one, paired with a port of the other.
//!
//! A short frame is written into a ring of the receiver's. A long one is announced there, and the
//! receiver reads it over all rails. Traffic is not encrypted.
//!
//! Without the `verbs` feature, [`VerbsEndpoint::open`] always fails.

mod choice;
mod config;
mod endpoint;
#[cfg(fuzzing)]
pub mod fuzzing;
mod ibv;
mod lane;
mod limits;
mod link;
mod loans;
mod memory;
mod rail;
mod resources;
mod ring;
mod side;
mod totals;
mod transport;
mod wire;

pub use config::VerbsConfig;
pub use endpoint::VerbsEndpoint;
pub use totals::Totals;
pub use transport::VerbsTransport;

/// The longest payload of one frame, in bytes.
pub const MAX_PAYLOAD: usize = 256 << 10;

/// The most ports that a rank uses.
pub const MAX_RAILS: usize = 8;
