//! The TCP back end of allfold: non-blocking sockets and epoll, without threads.
//!
//! Only what the `allfold` crate re-exports is promised: the rest may change in any release.
//!
//! Each rank binds a [`TcpEndpoint`], tells the others its port, and turns the endpoint into a
//! [`TcpTransport`]. Two ranks share one connection for frames, so that data carries the
//! acknowledgements, and an idle one whose close is proof that a rank has left. They are dialled
//! when either rank first needs them and again after any failure, and must pass the [`handshake`].
//! Traffic is not encrypted.
//!
//! `connect` makes the connections, and `transport` drives each `link`. A link's `stream` carries
//! its bytes over one `connection` after another, and its `backlog` keeps those that may have to be
//! sent again: at most the kernel's send buffer, one frame and 32 KiB. Its `inbox` cuts them into
//! the format in `frame`. Both borrow buffers from `pool`. A link's `upkeep` replaces connections,
//! watches the `lifeline` and reports each `outage`. `socket` wraps the system calls, and `liveness`
//! detects silent hosts.

mod backlog;
mod connect;
mod connection;
mod endpoint;
mod frame;
#[cfg(fuzzing)]
pub mod fuzzing;
pub mod handshake;
mod inbox;
mod lifeline;
mod link;
mod liveness;
mod outage;
mod pool;
mod socket;
mod stream;
mod transport;
mod upkeep;

pub use connect::Addresses;
pub use endpoint::TcpEndpoint;
pub use transport::TcpTransport;

/// The longest payload of one frame, in bytes.
pub const MAX_PAYLOAD: usize = 256 << 10;

/// A [limit on outages](TcpTransport::limiting_outages) that a switch's restart fits into.
pub const OUTAGE_LIMIT: std::time::Duration = std::time::Duration::from_secs(60);
