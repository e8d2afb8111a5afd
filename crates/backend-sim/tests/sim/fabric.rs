//! Fabric files, and what frames contend for.

use std::time::Duration;

use allfold_backend_sim::{Fabric, Noise, Wires, World};
use allfold_transport_core::{Peer, Post};

use crate::support::{send, settle, take};

fn fabric(body: &str) -> Fabric {
    Fabric::from_toml(&format!("version = 1\n{body}")).unwrap()
}

#[test]
fn files_read_alike_however_they_were_saved() {
    let text =
        "version = 1\n[network]\nlatency = \"1.5 \u{b5}s\" # one way\nbandwidth = '400Gb/s'\n";
    let plain = Fabric::from_toml(text).unwrap();
    assert_eq!(plain.between_nodes.latency, Duration::from_nanos(1500));
    assert_eq!(plain.between_nodes.bytes_per_second, 50e9);
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    for saved in [windows, text.replace('\n', "\r"), text.trim_end().to_owned()] {
        assert_eq!(Fabric::from_toml(&saved).unwrap(), plain);
    }
}

#[test]
fn fabrics_survive_being_written() {
    let presets = Fabric::preset_names().map(|name| Fabric::preset(name).unwrap());
    for fabric in presets.chain([Fabric::default(), fabric("[node]\nlatency = \"1234567 ns\"")]) {
        assert_eq!(Fabric::from_toml(&fabric.to_toml()).unwrap(), fabric);
    }
}

#[test]
fn a_file_can_change_a_preset() {
    let mut expected = Fabric::preset("h100").unwrap();
    (expected.rails, expected.library) = (4, None);
    assert_eq!(fabric("preset = \"h100\"\nlibrary = false\n[network]\nrails = 4"), expected);
}

#[test]
fn a_wrong_file_gets_its_line_and_cause() {
    let cases = [
        ("version = 2\n[new]", "line 1: version 2 is newer"),
        ("[node]\nranks = 2", "line 1: a fabric file must start with `version = 1`"),
        (
            "version = 1\n[node]\nlatancy = 1",
            "line 3: unknown key \"latancy\" in [node]; did you mean \"latency\"?",
        ),
        ("version = 1\n[netwrok]", "line 2: unknown key \"netwrok\"; did you mean \"network\"?"),
        ("version = 1\nrails = 2", "line 2: unknown key \"rails\"; it belongs in [network]"),
        (
            "version = 1\n[node]\nbandwidth = \"4 gb/s\"",
            "line 3: node.bandwidth has the unknown unit",
        ),
        ("version = 1\r\n\r\n[node]\r\nbandwidth = \"0 GB/s\"", "line 4: node.bandwidth is zero"),
        ("version = 1\n[node]\nlatency = 2", "line 3: node.latency must be a time with its unit"),
        ("version = 1\n[node]\nlatency = \"-2 us\"", "line 3: node.latency cannot be negative"),
        ("version = 1\n[node]\nlatency = 2 us", "line 3: \"latency = 2 us\" is not TOML"),
        ("version = 1\n[tree]\nlevels = 4", "line 3: tree.levels must be from 2 to 3, not 4"),
        ("version = 1\n[switch]\noperators = [\"summ\"]", "line 3: switch.operators cannot be"),
        ("version = 1\npreset = \"polars\"", "line 2: \"polars\" is not a preset; did you mean"),
    ];
    for (text, expected) in cases {
        let message = Fabric::from_toml(text).unwrap_err().to_string();
        assert!(message.starts_with(expected), "{message}");
    }
}

/// When the last of some frames of 50,000 bytes arrives. Each takes 4,000 ns on a rail.
fn last_arrival_ns(body: &str, frames: &[(u32, u32)]) -> u64 {
    let mut wires = Wires::new(fabric(body), 16);
    frames.iter().map(|&(from, to)| wires.carry(Peer(from), Peer(to), 50_000, 0)).max().unwrap()
}

#[test]
fn frames_queue_at_senders_receivers_and_uplinks() {
    assert_eq!(last_arrival_ns("", &[(0, 1), (2, 3)]), 2000 + 4000);
    assert_eq!(last_arrival_ns("", &[(0, 1), (2, 1)]), 2000 + 8000);
    assert_eq!(last_arrival_ns("node.ranks = 2", &[(0, 2), (1, 4)]), 2000 + 8000);
    assert_eq!(
        last_arrival_ns("node.ranks = 2\nnetwork.rails = 2", &[(0, 2), (1, 4)]),
        2000 + 4000
    );
    let tree = "[tree]\nlevels = 3\nnodes_per_leaf = 2\nleaves_per_pod = 2\noversubscription = 2";
    assert_eq!(last_arrival_ns(tree, &[(0, 1), (1, 0)]), 2000 + 4000);
    assert_eq!(last_arrival_ns(tree, &[(0, 2), (1, 3)]), 2600 + 8000);
    assert_eq!(last_arrival_ns(tree, &[(0, 4)]), 3200 + 4000);
}

#[test]
fn the_switch_follows_the_last_rank_and_has_no_port_to_fill() {
    let to_switch: Vec<_> = (0..16).map(|rank| (rank, 16)).collect();
    assert_eq!(last_arrival_ns("[switch]", &to_switch), (2000 + 400 + 2000) / 2 + 4000);

    let world = World::new(3, fabric("node.ranks = 2\n[switch]"), Noise::NONE, 0);
    let (mut rank, mut switch) = (world.transport(2), world.transport(3));
    assert_eq!(send(&mut rank, 3, b""), Post::Done);
    settle(&world);
    assert_eq!((take(&mut switch, 2), world.now().as_nanos()), (Some(vec![]), 1200));
}
