//! A library that stock NCCL loads, and that carries its data over allfold's back ends.

mod boundary;
mod coll_net;
mod contact;
mod device;
mod log;
mod net;

#[cfg(fuzzing)]
pub use net::fuzzing;
