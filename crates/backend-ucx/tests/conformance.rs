//! The checks that every back end must pass: on the transports of `UCX_TLS` if that is set, and
//! otherwise on shared memory and then on TCP.

mod common;

use std::io::Write;
use std::process::Command;

use allfold_transport_core::Transport;
use allfold_transport_core::conformance::{self, Fixture};

struct OneProcess;

impl Fixture for OneProcess {
    fn connect(&mut self, ranks: usize) -> Vec<Box<dyn Transport>> {
        common::job(ranks)
    }
}

#[test]
fn every_check_passes() {
    if std::env::var_os("UCX_TLS").is_some() {
        println!("{}", common::open().unwrap().describe().join("\n"));
        return conformance::run(&mut OneProcess);
    }
    if let Err(error) = common::open() {
        // Unlike `eprintln!`, this is not swallowed by the test harness.
        _ = writeln!(std::io::stderr(), "skipped the checks on UCX: {error}");
        return;
    }
    for (transports, devices) in [("sm", "all"), ("tcp", "lo")] {
        let mut again = Command::new(std::env::current_exe().unwrap());
        again.envs([("UCX_TLS", transports), ("UCX_NET_DEVICES", devices)]);
        assert!(again.status().unwrap().success(), "on {transports}");
    }
}
