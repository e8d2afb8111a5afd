//! The transport on `nic.c`, which has what Soft-RoCE lacks: InfiniBand, and a NIC's refusals.
#![cfg(feature = "verbs")]

#[path = "../common/mod.rs"]
mod common;
mod failures;
mod gpu_direct;

use std::path::Path;
use std::process::Command;

use allfold_backend_verbs::{VerbsConfig, VerbsEndpoint};
use allfold_transport_core::Transport;
use allfold_transport_core::conformance::{self, Fixture};

const IS_LOADED: &str = "VERBS_MODEL_IS_LOADED";

struct Nics;

impl Fixture for Nics {
    fn connect(&mut self, ranks: usize) -> Vec<Box<dyn Transport>> {
        let open = |rank: usize| {
            let mut config = VerbsConfig::default();
            config.ports = Some(["nic0,nic1", "nic1,nic0"][rank % 2].to_owned());
            VerbsEndpoint::open(&config).unwrap()
        };
        common::join((0..ranks).map(open).collect())
    }
}

/// The binding loads libibverbs before `main`, so the model needs a new process.
fn run_again_on_the_model() {
    if !Path::new("/usr/include/infiniband/verbs.h").exists() {
        return allfold_test_support::skip("the InfiniBand model needs libibverbs-dev");
    }
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("verbs-model");
    std::fs::create_dir_all(&folder).unwrap();
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "-O1", "-Wall", "tests/model/nic.c", "-o"]);
    assert!(compiler.arg(folder.join("libibverbs.so.1")).status().unwrap().success());
    let mut again = Command::new(std::env::current_exe().unwrap());
    again.env(IS_LOADED, "1").env("LD_LIBRARY_PATH", folder);
    assert!(again.status().unwrap().success());
}

#[test]
fn a_model_of_infiniband_passes_every_check() {
    if std::env::var_os(IS_LOADED).is_none() {
        return run_again_on_the_model();
    }
    let lines = VerbsEndpoint::open(&VerbsConfig::default()).unwrap().describe();
    assert_eq!(
        lines[0],
        "nic0:1: InfiniBand, active, 400 Gb/s, MTU 4096, LID 11, partition 0x8005"
    );
    conformance::run(&mut Nics);
    gpu_direct::check(&mut Nics.connect(2));
    failures::a_port_comes_back_with_another_lid();
    failures::a_memlock_limit_that_is_reached_ends_a_new_link();
}
