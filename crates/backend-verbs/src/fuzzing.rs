//! What the fuzzer needs of this crate's insides. Its cards are a model, which works when told to.

use allfold_transport_core::Peer;

use crate::VerbsTransport;
use crate::ibv::model::Fabric;
use crate::loans::Loans;
use crate::wire::{Area, HOME_BYTES, HOME_RING_BYTES, LOAN_BYTES, Notice, PARCEL_BYTES};

/// Has one of the busy queue pairs carry out up to `requests`.
pub fn advance_one(pair: usize, requests: usize) {
    Fabric::with(|fabric| {
        let busy = fabric.busy_pairs();
        if let Some(index) = pair.checked_rem(busy.len()) {
            (0..requests).all(|_| fabric.advance(busy[index]));
        }
    });
}

/// Carries out all that can be. Returns whether there was anything.
pub fn advance_all() -> bool {
    Fabric::with(|fabric| {
        let pairs = fabric.busy_pairs().into_iter();
        pairs.map(|pair| (0..).take_while(|_| fabric.advance(pair)).count()).sum::<usize>() > 0
    })
}

/// Whether a notice has found no receive since this was last asked.
pub fn has_lacked_receive() -> bool {
    Fabric::with(|fabric| std::mem::take(&mut fabric.has_lacked_receive))
}

/// Whether these bytes lie within one registration.
pub fn is_registered(start: *const u8, len: usize) -> bool {
    Fabric::with(|fabric| fabric.is_registered(start as u64, len))
}

/// Leaves a new transport one loan, so that its links compete.
pub fn keep_one_loan(transport: &mut VerbsTransport) {
    transport.shared.loans = Loans::new(1);
}

/// Does what the card of `from` can: writes `bytes` where `word` points, and hands `word` over.
pub fn forge(transport: &mut VerbsTransport, from: Peer, word: u32, bytes: &[u8]) {
    let Some(link) = &transport.links[from.index()] else { return };
    let Some(pair) = link.queue_pair(0).filter(|&it| Fabric::with(|all| all.can_notify(it))) else {
        return;
    };
    let (area, len, offset) = match Notice::decode(word) {
        Some(Notice::Frame(Area::Loan, offset)) => {
            (transport.shared.first_loan(), LOAN_BYTES, offset)
        }
        Some(Notice::Frame(Area::Home, offset)) => (link.home, HOME_BYTES, offset),
        Some(Notice::Parcel(place)) => {
            (link.home, HOME_BYTES, HOME_RING_BYTES + place * PARCEL_BYTES)
        }
        _ => (link.home, HOME_BYTES, 0),
    };
    if let Some(room) = len.checked_sub(offset) {
        let start = area.at(offset as u64).address as *mut u8;
        // SAFETY: the bytes lie in memory of the transport's that is open to this peer.
        unsafe { start.copy_from(bytes.as_ptr(), bytes.len().min(room)) };
    }
    Fabric::with(|fabric| fabric.notify(pair, word));
}
