//! What the fuzzer needs of this crate's insides. Its NICs are a model, which works when told to.

use allfold_transport_core::Peer;

use crate::VerbsTransport;
use crate::ibv::model::Fabric;
use crate::ring_pool::RingPool;
use crate::wire::{
    EAGER_AREA_BYTES, EAGER_RING_BYTES, Immediate, NUMBER_SHIFT, POOLED_RING_BYTES, RTS_BYTES,
    RingKind,
};

/// Has one of the busy queue pairs carry out up to `requests`.
pub fn advance_one(pair: usize, requests: usize) {
    Fabric::with(|fabric| {
        let busy = fabric.busy_pairs();
        if let Some(index) = pair.checked_rem(busy.len()) {
            (0..requests).all(|_| fabric.advance(busy[index]));
        }
    });
}

/// Fails the queue pair to `peer` on `rail`, after up to `unanswered` more requests have arrived.
pub fn fail_pair(transport: &VerbsTransport, peer: Peer, rail: usize, unanswered: usize) {
    if let Some(pair) = transport.links.find(peer).and_then(|it| it.connections.queue_pair(rail)) {
        Fabric::with(|fabric| fabric.lose_answers(pair, unanswered));
    }
}

/// Takes the port of `rail` down and up again, if there is one.
pub fn flap(transport: &VerbsTransport, rail: usize) {
    if let Some(rail) = transport.shared.rails.get(rail) {
        Fabric::with(|fabric| [false, true].map(|is_up| fabric.set_port(rail.device.0, is_up)));
    }
}

/// Lets the transport's timer expire. Returns whether it was set.
pub fn tick(transport: &mut VerbsTransport) -> bool {
    transport.tick()
}

/// Carries out all that can be. Returns whether there was anything.
pub fn advance_all() -> bool {
    Fabric::with(|fabric| {
        let pairs = fabric.busy_pairs().into_iter();
        pairs.map(|pair| (0..).take_while(|_| fabric.advance(pair)).count()).sum::<usize>() > 0
    })
}

/// Whether an immediate has found no receive since this was last asked.
pub fn has_lacked_receive() -> bool {
    Fabric::with(|fabric| std::mem::take(&mut fabric.has_lacked_receive))
}

/// Whether these bytes lie within one registration.
pub fn is_registered(start: *const u8, len: usize) -> bool {
    Fabric::with(|fabric| fabric.is_registered(start as u64, len))
}

/// Leaves a new transport one pooled ring, so that its links compete.
pub fn keep_one_pooled_ring(transport: &mut VerbsTransport) {
    transport.shared.ring_pool = RingPool::new(1);
}

/// Does what the NIC of `from` can: writes `bytes` where `word` points, and hands `word` over.
/// Its number counts from the one that is expected.
pub fn forge(transport: &mut VerbsTransport, from: Peer, word: u32, bytes: &[u8]) {
    let Some(link) = transport.links.find(from) else { return };
    let pair = link.connections.queue_pair(0);
    let Some(pair) = pair.filter(|&it| Fabric::with(|all| all.can_notify(it))) else { return };
    let word = word.wrapping_add(u32::from(link.sequence.expected) << NUMBER_SHIFT);
    let (base, len, offset) = match Immediate::decode(word) {
        Some(Immediate::Frame(RingKind::Pooled, offset)) => {
            (transport.shared.first_pooled_ring(), POOLED_RING_BYTES, offset)
        }
        Some(Immediate::Frame(RingKind::Eager, offset)) => {
            (link.eager_ring, EAGER_AREA_BYTES, offset)
        }
        Some(Immediate::Rts(slot)) => {
            (link.eager_ring, EAGER_AREA_BYTES, EAGER_RING_BYTES + slot * RTS_BYTES)
        }
        _ => (link.eager_ring, EAGER_AREA_BYTES, 0),
    };
    if let Some(room) = len.checked_sub(offset) {
        let start = base.at(offset as u64).address as *mut u8;
        // SAFETY: the bytes lie in memory of the transport's that is open to this peer.
        unsafe { start.copy_from(bytes.as_ptr(), bytes.len().min(room)) };
    }
    Fabric::with(|fabric| fabric.notify(pair, word));
}
