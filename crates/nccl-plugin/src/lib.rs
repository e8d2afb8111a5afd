//! A library that stock NCCL loads, and that carries its data over allfold's back ends.

#![expect(dead_code, reason = "no table names the entry points yet")]

mod boundary;
mod coll_net;
mod device;
mod log;
