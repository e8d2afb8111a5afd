//! Stored fabric files keep their meaning.

use std::time::Duration;

use allfold::DataType;
use allfold::sim::{Fabric, LinkModel};

fn text(name: &str) -> String {
    String::from_utf8(super::fixture(&format!("fabric/{name}.toml"))).unwrap()
}

fn fabric(name: &str) -> Fabric {
    Fabric::from_toml(&text(name)).unwrap()
}

fn ns<const N: usize>(times: [Duration; N]) -> [u128; N] {
    times.map(|time| time.as_nanos())
}

fn link(it: LinkModel) -> ([u128; 2], f64, [usize; 3], bool) {
    let sizes = [it.max_payload, it.frames_in_flight, it.capacity];
    (ns([it.latency, it.overhead]), it.bytes_per_second, sizes, it.has_rdma)
}

#[test]
fn the_links_and_switches_of_version_1_keep_their_meaning() {
    let it = fabric("v1/every-key");
    assert_eq!((it.ranks_per_node, it.rails), (4, 2));
    assert_eq!((it.has_contention, it.has_gpu_direct), (false, true));
    assert_eq!(link(it.within_node), ([700, 30], 107_374_182_400.0, [32_768, 6, 48], true));
    assert_eq!(link(it.between_nodes), ([1500, 120], 50e9, [16_384, 12, 96], false));

    let tree = it.tree.unwrap();
    assert_eq!((tree.levels, tree.nodes_per_leaf, tree.leaves_per_pod), (3, 2, 3));
    assert_eq!((tree.oversubscription, tree.core_oversubscription), (1.5, 4.0));
    assert_eq!(ns([tree.hop_latency]), [250]);

    let switch = it.switch.unwrap();
    assert_eq!(ns([switch.latency, switch.streaming_latency]), [350, 3000]);
    assert_eq!((switch.bytes_per_second, switch.low_latency_bytes), (Some(20e9), 512));
    assert_eq!((switch.groups, switch.streaming_trees, switch.slots), (5, 1, 7));
    assert_eq!(switch.data_types, [DataType::I32, DataType::BF16, DataType::F32]);
    assert_eq!(Vec::from_iter(switch.operators.iter().map(|it| it.name())), ["sum", "max"]);
}

#[test]
fn the_library_of_version_1_keeps_its_meaning() {
    let it = fabric("v1/every-key").library.unwrap();
    assert_eq!((it.kind.name(), ns([it.call]), it.cache_bytes), ("ucc", [4000], 2 << 20));
    assert_eq!(it.reduced_bytes_per_second, Some(9e9));
    assert_eq!(it.uncached_bytes_per_second, Some(5e9));
    assert_eq!(it.node_switch_bytes_per_second, Some(300e9));
    assert_eq!((it.tree_efficiency, it.direct_efficiency), (0.6, 0.8));
    let [quick, bulk] = [it.quick, it.bulk]
        .map(|it| (ns([it.node_hop, it.network_hop, it.ring_step]), it.efficiency, it.chunk_bytes));
    assert_eq!(quick, ([10, 20, 600], 0.4, 8192));
    assert_eq!(bulk, ([1000, 4000, 700], 0.95, 1_000_000));
}

#[test]
fn what_a_file_of_version_1_leaves_out_keeps_its_meaning() {
    assert_eq!(fabric("v1/defaults"), fabric("v1/defaults-spelled-out"));

    let mut expected = Fabric::preset("h100").unwrap();
    (expected.rails, expected.library) = (4, None);
    assert_eq!(fabric("v1/from-a-preset"), expected);
}

#[test]
fn a_later_version_is_refused_by_its_number_and_not_by_its_keys() {
    let later = text("v1/every-key").replace("\nversion = 1\n", "\nunheard_of = 1\nversion = 99\n");
    let error = Fabric::from_toml(&later).unwrap_err();
    assert!(error.to_string().contains("version 99 is newer"), "{error}");
}
