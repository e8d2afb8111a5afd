//! The routers that join a rank's transports keep the contract of `Transport`.
//!
//! Seeds miss a skipped flush or quiesce, because the engine soon polls anyway. These tests do not.

use std::task::Waker;

use allfold_backend_sim::{Fabric, Noise, SwitchModel, World};
use allfold_transport_core::conformance::{self, Fixture};
use allfold_transport_core::{Arm, Header, Peer, Post, Span, Transport};

use super::job::transport;

/// Rank 0 reaches these by shared memory, by the network, and by its link to the switch.
const PEERS: [Peer; 3] = [Peer(1), Peer(2), Peer(4)];

fn world(ranks: usize, per_node: usize, noise: Noise, seed: u64) -> World {
    let mut fabric = Fabric::default();
    (fabric.ranks_per_node, fabric.switch) = (per_node, Some(SwitchModel::default()));
    fabric.between_nodes.max_payload = 4096;
    World::new(ranks, fabric, noise, seed)
}

struct Routed(World, u64);

impl Fixture for Routed {
    fn connect(&mut self, ranks: usize) -> Vec<Box<dyn Transport>> {
        self.1 += 1;
        // The spare rank makes even a pair part of a job on two nodes.
        self.0 = world(ranks + 1, self.0.fabric().ranks_per_node, Noise::default(), self.1);
        (0..ranks).map(|rank| transport(&self.0, &Default::default(), rank).unwrap()).collect()
    }

    fn pass_time(&mut self) {
        self.0.step();
    }
}

#[test]
fn routed_transports_conform() {
    // Ranks 0 and 1 use the network and its RDMA in the first, and shared memory in the second.
    for per_node in [1, 2] {
        conformance::run(&mut Routed(world(0, per_node, Noise::NONE, 0), 0));
    }
}

/// For each of `peers`: rank 0 sends it a byte, and `act` must then make that byte arrive.
fn delivers(noise: Noise, peers: &[Peer], act: impl Fn(&mut dyn Transport, Post, *mut u8)) {
    for &peer in peers {
        let (world, mut byte) = (world(4, 2, noise, 0), 7);
        let (mut sender, source) =
            (transport(&world, &Default::default(), 0).unwrap(), &raw mut byte);
        let mut receiver = match peer.index() {
            4 => Box::new(world.transport(4)),
            rank => transport(&world, &Default::default(), rank).unwrap(),
        };
        // SAFETY: `byte` outlives the transport, and changes only after its ticket has ended.
        let post = unsafe { sender.send(peer, &Header::default(), Span::host(source, 1)) };
        act(&mut *sender, post, source);
        while world.step() {}
        let frame = receiver.peek(Peer(0), 0).unwrap_or_else(|| panic!("{peer:?} got nothing"));
        // SAFETY: the payload is one byte, and is lent until its release.
        assert_eq!(unsafe { frame.payload.read() }, 7, "{peer:?}");
    }
}

#[test]
fn flush_and_arm_send_what_any_back_end_holds() {
    let mut noise = Noise::NONE;
    noise.hold_chance = 1.0;
    delivers(noise, &PEERS, |sender, _, _| assert!(sender.flush()));
    delivers(noise, &PEERS, |sender, _, _| assert_eq!(sender.arm(Waker::noop()), Arm::Armed));
    delivers(noise, &PEERS[1..], |sender, _, _| {
        // Shared memory then has an event, so the caller will not sleep.
        sender.abort(Peer(1), "a test");
        assert_eq!(sender.arm(Waker::noop()), Arm::WorkPending);
    });
}

#[test]
fn a_pending_send_on_any_back_end_is_undrained_until_it_is_quiesced() {
    let mut noise = Noise::NONE;
    noise.pending_chance = 1.0;
    delivers(noise, &PEERS, |sender, post, source| {
        let Post::Pending(ticket) = post else { panic!("{post:?}") };
        assert!(!sender.is_drained());
        sender.quiesce(ticket);
        // SAFETY: the byte is the test's again.
        unsafe { source.write(8) };
        assert!(sender.is_drained());
    });
}
