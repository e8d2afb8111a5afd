use allfold_backend_sim::Noise;
use allfold_transport_core::{conformance, conformance_tests};

use crate::support::Sim;

conformance_tests!(Sim::new(2, Noise::default(), 0));

#[test]
fn conforms_without_noise() {
    for ranks_per_node in [1, 32] {
        conformance::run(&mut Sim::new(ranks_per_node, Noise::NONE, 0));
    }
}

#[test]
fn conforms_under_many_seeds() {
    for seed in 1..=12 {
        println!("seed {seed}");
        conformance::run(&mut Sim::new(1 + seed as usize % 3, Noise::default(), seed));
    }
}

#[test]
fn conforms_with_links_of_one_frame() {
    let mut sim = Sim::new(2, Noise::default(), 0);
    let mut fabric = sim.world.fabric().clone();
    fabric.within_node.capacity = 1;
    fabric.between_nodes.capacity = 1;
    sim.world = allfold_backend_sim::World::new(0, fabric, Noise::NONE, 0);
    conformance::run(&mut sim);
}
