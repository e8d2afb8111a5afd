//! The InfiniBand and RoCE back end of allfold: reliable connections through libibverbs.
//!
//! Only what the `allfold` crate re-exports is promised: the rest may change in any release.
//!
//! Each rank opens a [`VerbsEndpoint`], tells the others its capabilities, and turns the endpoint
//! into a [`VerbsTransport`]. Two ranks connect when either first needs it, with a queue pair on
//! each *rail*: a port of one, paired with a port of the other.
//!
//! A short frame is written into a ring of the receiver's, as in Liu et al., "High Performance
//! RDMA-Based MPI Implementation over InfiniBand", 2003. A long one is announced there, and the
//! receiver reads it over all rails, as in Sur et al., "RDMA Read Based Rendezvous Protocol for MPI
//! over InfiniBand", 2006. Traffic is not encrypted.
//!
//! - Devices: `ibv` binds the library, `select` picks ports by `config`, and `rail` opens one.
//! - The protocol: `wire` has its formats, `link` runs it for a peer, and `transport` for a rank.
//! - Rails that fail and return: a link's `connections` each have one `qp` after another, in the
//!   rounds of `handshake`, which `ticker` paces. `work` keeps requests until they have arrived,
//!   `sequence` keeps immediates in order, and `outage` says what to report.
//! - Memory: `resources` holds the pools of `memory` and `ring_pool`, within `limits`. `ring` is
//!   a sender's view of a ring.
//!
//! Without the `verbs` feature, [`VerbsEndpoint::open`] always fails.

mod config;
mod connections;
mod endpoint;
#[cfg(fuzzing)]
pub mod fuzzing;
mod handshake;
mod ibv;
mod limits;
mod link;
mod memory;
mod outage;
mod qp;
mod rail;
mod resources;
mod ring;
mod ring_pool;
mod select;
mod sequence;
mod ticker;
mod transport;
mod wire;
mod work;

pub use config::VerbsConfig;
pub use endpoint::VerbsEndpoint;
pub use transport::VerbsTransport;

/// The longest payload of one frame, in bytes.
pub const MAX_PAYLOAD: usize = 256 << 10;

/// The most ports that a rank uses.
pub const MAX_RAILS: usize = 8;
