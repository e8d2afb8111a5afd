//! The UCX back end of allfold. It loads UCP, 1.13 or later, when an endpoint is first opened.
//!
//! Only what the `allfold` crate re-exports is promised: the rest may change in any release.
//!
//! Each rank opens a [`UcxEndpoint`] and turns it into a [`UcxTransport`]. Frames travel as active
//! messages, whole buffers as tagged ones, and one-sided accesses as UCP's own. A second transport,
//! the *side*, carries the workers' addresses and tells when a peer has gone.

mod context;
mod endpoint;
mod ffi;
#[cfg(fuzzing)]
pub mod fuzzing;
mod library;
mod link;
mod loan;
#[cfg(any(test, fuzzing))]
mod model;
mod parcel;
mod signals;
mod transport;
mod worker;
mod workers;

pub use endpoint::{UcxConfig, UcxEndpoint};
pub use transport::UcxTransport;
