//! When frames arrive, and that a seed decides it.

use std::collections::HashSet;
use std::time::Duration;

use allfold_backend_sim::{Fabric, Noise, TraceKind, World};
use allfold_transport_core::{Event, Peer, Post, Transport};

use crate::support::{events, pair, run_ring, send, settle, take};

fn noisy_ring(seed: u64, is_recorded: bool) -> World {
    let world = World::new(8, Fabric::default(), Noise::default(), seed);
    if is_recorded {
        world.record_trace();
    }
    run_ring(&world, 100, &[7; 100]);
    world
}

#[test]
fn a_seed_gives_one_run() {
    assert_eq!(noisy_ring(1, true).take_trace(), noisy_ring(1, true).take_trace());
    assert_eq!(noisy_ring(1, true).trace_digest(), noisy_ring(1, false).trace_digest());
    let digests: HashSet<_> = (0..50).map(|seed| noisy_ring(seed, false).trace_digest()).collect();
    assert_eq!(digests.len(), 50);
}

#[test]
fn default_noise_takes_every_rare_branch() {
    use TraceKind::*;
    let trace: Vec<_> = (0..4).flat_map(|seed| noisy_ring(seed, true).take_trace()).collect();
    for kind in [Full, Refused, Held, SourceRead, Lost, Ended] {
        assert!(trace.iter().any(|event| event.kind == kind), "no {kind:?}");
    }
    assert!(trace.iter().any(|event| event.kind == Shrunk && event.len == 1));
}

/// When each frame arrives, in nanoseconds, if rank 0 posts all of `frames` at once.
fn arrivals(noise: Noise, frames: &[(u32, &'static [u8])]) -> Vec<(usize, u128)> {
    let mut fabric = Fabric::default();
    fabric.ranks_per_node = 2;
    let world = World::new(4, fabric, noise, 1);
    world.record_trace();
    let mut sender = world.transport(0);
    for &(to, bytes) in frames {
        assert_eq!(send(&mut sender, to, bytes), Post::Done);
    }
    settle(&world);
    let bytes: usize = frames.iter().map(|(_, bytes)| bytes.len()).sum();
    let traffic = world.traffic(0);
    assert_eq!((traffic.frames, traffic.bytes), (frames.len() as u64, bytes as u64));
    let arrived = world.take_trace().into_iter().filter(|event| event.kind == TraceKind::Arrived);
    arrived.map(|event| (event.to, event.time.as_nanos())).collect()
}

#[test]
fn times_follow_the_model() {
    let long: &[u8] = &[0; 50_000];
    let times = |frames: &[_]| arrivals(Noise::NONE, frames);
    // Latency plus length over rate, within a node and between nodes.
    assert_eq!(times(&[(1, long)]), [(1, 200 + 5000)]);
    assert_eq!(times(&[(2, long)]), [(2, 2000 + 4000)]);
    // Frames to different peers share the port, and short ones are spaced by the overhead.
    assert_eq!(times(&[(2, long), (3, long)]), [(2, 6000), (3, 10_000)]);
    assert_eq!(times(&[(2, b""), (3, b"")]), [(2, 2000), (3, 2250)]);
}

#[test]
fn jitter_reorders_frames_between_links() {
    let mut noise = Noise::NONE;
    noise.jitter = 2.0;
    let frames = [(2, &b""[..]), (3, b"")].repeat(20);
    let order = arrivals(noise, &frames).into_iter().map(|(to, _)| to as u32);
    assert!(order.ne(frames.iter().map(|&(to, _)| to)));
}

#[test]
fn a_loss_arrives_behind_the_frames_on_the_wire() {
    let (world, mut a, mut b) = pair(Noise::NONE);
    assert_eq!(send(&mut a, 1, &[1; 50_000]), Post::Done);
    drop(a);
    assert!(world.step());
    assert!(matches!(events(&mut b)[..], [Event::Readable(Peer(0)), Event::Lost { .. }]));
    assert_eq!(take(&mut b, 0), Some(vec![1; 50_000]));
}

#[test]
fn a_peer_that_ended_earlier_is_lost_on_first_use() {
    let (world, a, mut b) = pair(Noise::NONE);
    drop(a);
    settle(&world);
    assert_eq!(events(&mut b), []);
    assert!(b.peek(Peer(0), 0).is_none());
    settle(&world);
    assert!(matches!(events(&mut b)[..], [Event::Lost { peer: Peer(0), .. }]));
}

#[test]
fn a_ring_of_32768_ranks_takes_one_hop() {
    let world = World::new(32_768, Fabric::default(), Noise::NONE, 1);
    run_ring(&world, 4, b"");
    assert_eq!(world.now(), Duration::from_nanos(2000 + 3 * 250));
}
