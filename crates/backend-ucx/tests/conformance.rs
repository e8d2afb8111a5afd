//! The checks that every back end must pass, on the transports that `UCX_TLS` allows.

mod common;

use allfold_transport_core::conformance::Fixture;
use allfold_transport_core::{Transport, conformance_tests};

struct OneProcess;

impl Fixture for OneProcess {
    fn connect(&mut self, ranks: usize) -> Vec<Box<dyn Transport>> {
        common::job(ranks)
    }
}

conformance_tests!(OneProcess);
