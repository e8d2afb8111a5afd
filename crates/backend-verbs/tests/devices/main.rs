//! The transport on the Soft-RoCE machine's devices. One thread drives all ranks.

#[path = "../common/mod.rs"]
mod common;
mod failures;
mod memory;
mod rails;
mod support;

mod conformance {
    use allfold_transport_core::conformance_tests;

    use crate::support::{ONE_RAIL, Ports};

    conformance_tests!(Ports(ONE_RAIL));
}
