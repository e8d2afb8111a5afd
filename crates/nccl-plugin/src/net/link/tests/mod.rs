//! Channels on the simulator, which does all that a transport may.

mod protocol_errors;
#[path = "../../../../tests/net/proxy.rs"]
#[expect(dead_code, reason = "the library's tests use the rest")]
mod proxy;

use std::collections::BTreeSet;

use allfold::Backend;
use allfold_backend_sim::{Fabric, Fault, Noise, Rng, World};
use allfold_nccl_abi::Opaque;

use self::proxy::{Outcome, Proxy, TaggedBuffer};
use super::*;
use crate::net::buffer::{Direction, Region};
use crate::net::connection::{Connection, Request};

const CHANNELS: u64 = 3;

struct Simulated(*mut Connection, Direction, Option<Region>);

impl proxy::End for Simulated {
    fn register(&mut self, memory: &mut [u8]) {
        // SAFETY: the memory outlives the connection.
        self.2 = Some(unsafe { (*self.0).register(memory.as_ptr(), memory.len()) });
    }

    fn start(&mut self, group: &[TaggedBuffer]) -> Outcome<Option<Opaque>> {
        let is_pinned = self.2.is_some_and(|region| region.is_pinned);
        let group = group.iter().map(|&(start, len, tag)| Buffer { start, len, tag, is_pinned });
        // SAFETY: the memory outlives the connection.
        let request = unsafe { (*self.0).start(self.1, group.collect()) };
        request.map(|it| Some(it).filter(|it| !it.is_null())).map_err(|error| error.to_string())
    }

    fn test(&mut self, request: Opaque) -> Outcome<Option<Vec<usize>>> {
        // SAFETY: `start` gave it.
        let lens = unsafe { &*request.cast::<Request>() }.test();
        lens.map(|lens| lens.map(|lens| lens.to_vec())).map_err(|error| error.to_string())
    }
}

impl Drop for Simulated {
    fn drop(&mut self) {
        // SAFETY: `Connection::into_opaque` boxed it.
        drop(unsafe { Box::from_raw(self.0) });
    }
}

fn proxy(channel: Channel, direction: Direction, seed: u64) -> Proxy<Simulated> {
    let connection = Connection::new(direction, Backend::Verbs, "a peer".into(), channel);
    let end = Simulated(connection.into_opaque().cast(), direction, None);
    Proxy::new(end, direction == Direction::Out, seed, 12, 40_000)
}

/// Runs the ends in a seeded order, closes each when it is done, and names what has happened. Those
/// of `closed_early` close early.
fn run(seed: u64, fault: Option<Fault>, closed_early: Option<u64>) -> BTreeSet<&'static str> {
    let mut fabric = Fabric::default();
    fabric.ranks_per_node = 1;
    fabric.between_nodes.max_payload = 4096;
    fabric.between_nodes.has_rdma = !seed.is_multiple_of(4);
    let world = World::new(2, fabric, Noise::default(), seed);
    let sending = Arc::new(Mutex::new(Link::new(Box::new(world.transport(0)), SENDER)));
    let receiving = Arc::new(Mutex::new(Link::new(Box::new(world.transport(1)), RECEIVER)));
    while !sending.lock().is_open().unwrap() {
        receiving.lock().is_open().unwrap();
        world.step();
    }
    let may_fail = fault.is_some();
    fault.into_iter().for_each(|fault| world.add_fault(fault));

    let mut ends = Vec::new();
    for index in 0..CHANNELS {
        let (out, seed) = (Channel::open(sending.clone()), seed * CHANNELS + index);
        let into = Channel::accept(receiving.clone(), out.number).unwrap();
        ends.push((index, proxy(out, Direction::Out, seed)));
        ends.push((index, proxy(into, Direction::In, seed)));
    }
    let (mut rng, mut seen) = (Rng::new(seed), BTreeSet::new());
    for _ in 0..1_000_000 {
        if ends.is_empty() {
            assert!(sending.lock().io.transfers.is_empty(), "seed {seed}");
            return seen;
        }
        let at = rng.below(ends.len() as u64) as usize;
        let closes_early = closed_early == Some(ends[at].0);
        let has_ended = match ends[at].1.step() {
            Ok(is_done) => is_done || (closes_early && rng.chance(0.01)),
            Err(error) => {
                // A transfer that is given up may take its link with it.
                assert!(may_fail || closed_early.is_some(), "seed {seed}: {error}");
                assert!(error.contains("a peer"), "seed {seed}: {error}");
                seen.insert(if closes_early {
                    "a closed end's peer failed"
                } else {
                    "an end failed"
                });
                true
            }
        };
        if has_ended {
            ends.swap_remove(at);
        }
        seen.extend((!sending.lock().io.transfers.is_empty()).then_some("a buffer went by RDMA"));
        let link = sending.lock();
        for (_, (channel, _)) in &link.io.pending {
            assert!(matches!(link.ends.get(channel), Some((_, None))), "seed {seed}");
            seen.insert("a frame was pending");
        }
        drop(link);
        if closed_early.is_some() {
            // The close message goes out only with the link's later calls.
            let _ = (sending.lock().is_open(), receiving.lock().is_open());
        }
        world.step();
    }
    panic!("seed {seed} has stalled");
}

fn seeds() -> std::ops::Range<u64> {
    0..if std::env::var_os("FULL_TESTS").is_some() { 3000 } else { 60 }
}

#[test]
fn every_message_reaches_its_own_buffer() {
    let seen: BTreeSet<_> = seeds().flat_map(|seed| run(seed, None, None)).collect();
    assert_eq!(seen, ["a buffer went by RDMA", "a frame was pending"].into());
}

#[test]
fn a_broken_link_fails_its_channels_and_stalls_none() {
    let fault = |seed| Some(Fault::break_link(0, 1).after_frames(1 + seed % 90));
    let seen: BTreeSet<_> = seeds().flat_map(|seed| run(seed, fault(seed), None)).collect();
    assert!(seen.contains("an end failed"));
}

#[test]
fn an_end_that_closes_early_fails_its_peer() {
    let seen: BTreeSet<_> = seeds().flat_map(|seed| run(seed, None, Some(0))).collect();
    assert!(seen.contains("a closed end's peer failed"));
}

#[test]
fn an_empty_message_does_not_take_the_place_of_a_cancelled_one() {
    let world = World::new(2, Fabric::default(), Noise::default(), 0);
    let sending = Arc::new(Mutex::new(Link::new(Box::new(world.transport(0)), SENDER)));
    let receiving = Arc::new(Mutex::new(Link::new(Box::new(world.transport(1)), RECEIVER)));
    let mut memory = [[0; 8]; 2];
    let [sent, received] =
        memory.each_mut().map(|it| Buffer { start: it.as_mut_ptr(), len: 8, ..Buffer::EMPTY });
    // Both wait at the sender, since its link is not open yet.
    let mut out = Channel::open(sending.clone());
    out.start(0, &[sent]);
    out.start(1, &[Buffer::EMPTY]);
    out.cancel();
    let mut into = Channel::accept(receiving, out.number).unwrap();
    into.start(0, &[received]);
    let outcome = (0..1000).find_map(|_| {
        sending.lock().is_open().unwrap();
        world.step();
        into.test(0).transpose()
    });
    assert_eq!(outcome.unwrap().unwrap_err().kind(), ErrorKind::PeerLost);
}
