//! One-sided accesses and whole buffers. They use neither the ring nor the window of frames.

use std::collections::VecDeque;

use allfold_transport_core::Ticket;
use rustc_hash::FxHashMap;

use super::{Cause, Link};
use crate::ibv::Operation;
use crate::lane::{Duty, Work};
use crate::resources::Resources;
use crate::wire::{Extent, HOME_RING_BYTES, Key, Notice, PARCEL_BYTES, PARCELS, Parcel};

/// The accesses that a link holds before it refuses more.
const MAX_ACCESSES: usize = 256;

struct Waiting {
    ticket: Ticket,
    operation: Operation,
    keys: [Key; 2],
    len: usize,
}

struct Running {
    requests: usize,
    /// The place of the parcel that it reads.
    parcel: Option<usize>,
}

#[derive(Default)]
pub(super) struct Transfers {
    /// Accesses are split only once the link is open, when the peer's limit is known.
    waiting: VecDeque<Waiting>,
    running: FxHashMap<Ticket, Running>,
    /// The destinations of whole buffers. The tag of each is its ticket.
    expected: FxHashMap<Ticket, Extent>,
    unannounced: VecDeque<(Ticket, Parcel)>,
    /// By their place in the peer's home.
    announced: [Option<Ticket>; PARCELS],
}

impl Transfers {
    pub fn has_waiting(&self) -> bool {
        !self.waiting.is_empty() || !self.unannounced.is_empty()
    }

    pub fn are_finished(&self) -> bool {
        !self.has_waiting() && self.running.is_empty() && self.announced == [None; PARCELS]
    }
}

fn parcel_offset(place: usize) -> u64 {
    (HOME_RING_BYTES + place * PARCEL_BYTES) as u64
}

impl Link {
    /// `keys` are the local side and the peer's. Returns whether there was room.
    pub fn access(
        &mut self,
        ticket: Ticket,
        operation: Operation,
        keys: [Key; 2],
        len: usize,
    ) -> bool {
        let Transfers { waiting, running, .. } = &self.transfers;
        let has_room = self.is_live() && waiting.len() + running.len() < MAX_ACCESSES;
        if has_room {
            self.transfers.waiting.push_back(Waiting { ticket, operation, keys, len });
        }
        has_room
    }

    pub fn expect_whole(&mut self, ticket: Ticket, destination: Extent) {
        self.transfers.expected.insert(ticket, destination);
    }

    /// Returns whether the receive was waiting for its parcel.
    pub fn forget_expected(&mut self, ticket: Ticket) -> bool {
        self.transfers.expected.remove(&ticket).is_some()
    }

    pub fn send_whole(&mut self, ticket: Ticket, parcel: Parcel) {
        self.transfers.unannounced.push_back((ticket, parcel));
    }

    /// Whether the device or the peer may still touch the memory of `ticket`.
    pub fn uses(&self, ticket: Ticket) -> bool {
        let Transfers { waiting, running, expected, unannounced, announced } = &self.transfers;
        self.outbox.lends(ticket)
            || running.contains_key(&ticket)
            || expected.contains_key(&ticket)
            || announced.contains(&Some(ticket))
            || waiting.iter().any(|it| it.ticket == ticket)
            || unannounced.iter().any(|&(its, _)| its == ticket)
    }

    #[inline]
    pub(super) fn start_transfers(&mut self, shared: &mut Resources) -> Result<(), Cause> {
        while let Some(Waiting { ticket, operation, keys, len }) =
            self.transfers.waiting.pop_front()
        {
            let requests = self.stripe(shared, operation, keys, len, Duty::Transfer(ticket));
            self.transfers.running.insert(ticket, Running { requests, parcel: None });
        }
        let Transfers { unannounced, announced, .. } = &mut self.transfers;
        while let Some(&(ticket, parcel)) = unannounced.front()
            && let Some(place) = announced.iter().position(Option::is_none)
        {
            let block = shared.outgoing.demand(&shared.rails, PARCEL_BYTES);
            let block = block.map_err(|error| error.to_string())?;
            // SAFETY: the block is ours, aligned and long enough.
            unsafe { (block.address as *mut Parcel).write(parcel) };
            self.lanes[0].push(Work {
                operation: Operation::Notify(Notice::Parcel(place).encode()),
                local: shared.outgoing.local(block).on(0),
                remote: self.far_home.at(parcel_offset(place)).on(0),
                len: size_of::<Parcel>(),
                duty: Duty::GiveBack(block),
            });
            announced[place] = Some(ticket);
            unannounced.pop_front();
        }
        Ok(())
    }

    pub(super) fn hear_parcel(&mut self, shared: &Resources, place: usize) -> Option<()> {
        let address = (self.home.address + parcel_offset(place)) as *const Parcel;
        // SAFETY: the place is aligned and lies within our home, and any bits are a parcel.
        let Parcel { source, tag } = unsafe { address.read_volatile() };
        let ticket = Ticket(tag);
        let Some(destination) = self.transfers.expected.remove(&ticket) else {
            self.notify(Notice::Receipt(place));
            return Some(());
        };
        (source.len == destination.len).then_some(())?;
        let (keys, len) = ([destination.key, source.key], destination.len as usize);
        let requests = self.stripe(shared, Operation::Read, keys, len, Duty::Transfer(ticket));
        self.transfers.running.insert(ticket, Running { requests, parcel: Some(place) });
        Some(())
    }

    pub(super) fn hear_receipt(&mut self, shared: &mut Resources, place: usize) -> Option<()> {
        self.transfers.announced[place].take().map(|ticket| shared.freed.push(ticket))
    }

    pub(super) fn complete_piece(&mut self, shared: &mut Resources, ticket: Ticket) {
        let running = self.transfers.running.get_mut(&ticket).expect("it has a request");
        running.requests -= 1;
        if let Running { requests: 0, parcel } = *running {
            self.transfers.running.remove(&ticket);
            shared.freed.push(ticket);
            if let Some(place) = parcel {
                self.notify(Notice::Receipt(place));
            }
        }
    }
}
