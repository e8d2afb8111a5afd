//! The checks that every back end must pass.

mod common;

use allfold_transport_core::conformance::Fixture;
use allfold_transport_core::{Transport, conformance_tests};

struct Loopback;

impl Fixture for Loopback {
    fn connect(&mut self, ranks: usize) -> Vec<Box<dyn Transport>> {
        let (transports, _) = common::job(common::LOOPBACK, ranks);
        transports.into_iter().map(|transport| Box::new(transport) as _).collect()
    }
}

conformance_tests!(Loopback);
