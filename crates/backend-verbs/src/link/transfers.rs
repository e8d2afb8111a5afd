//! One-sided accesses and rendezvous transfers. They use neither the ring nor the window of frames.

use std::collections::VecDeque;

use allfold_transport_core::Ticket;
use rustc_hash::FxHashMap;

use super::{Cause, Link};
use crate::ibv::Operation;
use crate::resources::Resources;
use crate::wire::{EAGER_RING_BYTES, Extent, Immediate, Key, RTS_BYTES, RTS_SLOTS, Rts};
use crate::work::{CompletionAction, Work};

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
    /// The slot of the RTS that it answers.
    rts: Option<usize>,
}

#[derive(Default)]
pub(super) struct Transfers {
    /// Accesses are split only once the link is open, when the peer's limit is known.
    waiting: VecDeque<Waiting>,
    running: FxHashMap<Ticket, Running>,
    /// The destinations of rendezvous transfers. The tag of each is its ticket.
    expected: FxHashMap<Ticket, Extent>,
    unannounced: VecDeque<(Ticket, Rts)>,
    /// By their RTS slot at the peer.
    announced: [Option<Ticket>; RTS_SLOTS],
}

impl Transfers {
    pub fn has_waiting(&self) -> bool {
        !self.waiting.is_empty() || !self.unannounced.is_empty()
    }

    pub fn are_finished(&self) -> bool {
        !self.has_waiting() && self.running.is_empty() && self.announced == [None; RTS_SLOTS]
    }
}

fn rts_offset(slot: usize) -> u64 {
    (EAGER_RING_BYTES + slot * RTS_BYTES) as u64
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

    /// Keeps the CPU from reading the source of any put that is queued, or may be repeated.
    pub fn forbid_inline_puts(&mut self) {
        self.connections.work().for_each(Work::forbid_inline);
        for it in self.transfers.waiting.iter_mut().filter(|it| it.operation == Operation::Write) {
            it.operation = Operation::WriteNotInline;
        }
    }

    pub fn expect_rts(&mut self, ticket: Ticket, destination: Extent) {
        self.transfers.expected.insert(ticket, destination);
    }

    /// Returns whether the receive was waiting for its RTS.
    pub fn forget_expected(&mut self, ticket: Ticket) -> bool {
        self.transfers.expected.remove(&ticket).is_some()
    }

    pub fn send_rendezvous(&mut self, ticket: Ticket, rts: Rts) {
        self.transfers.unannounced.push_back((ticket, rts));
    }

    /// Whether the device or the peer may still touch the memory of `ticket`.
    pub fn uses(&self, ticket: Ticket) -> bool {
        let Transfers { waiting, running, expected, unannounced, announced } = &self.transfers;
        self.outbox.uses(ticket)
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
            let requests =
                self.stripe(shared, operation, keys, len, CompletionAction::Transfer(ticket));
            self.transfers.running.insert(ticket, Running { requests, rts: None });
        }
        let Transfers { unannounced, announced, .. } = &mut self.transfers;
        while let Some(&(ticket, rts)) = unannounced.front()
            && let Some(slot) = announced.iter().position(Option::is_none)
        {
            let buffer = shared.outgoing.demand(&shared.rails, RTS_BYTES);
            let buffer = buffer.map_err(|error| error.to_string())?;
            // SAFETY: the buffer is ours, aligned and long enough.
            unsafe { (buffer.address as *mut Rts).write(rts) };
            let work = Work {
                operation: Operation::Notify(self.sequence.number(Immediate::Rts(slot))),
                local: shared.outgoing.local(buffer),
                remote: self.connections.far_eager_ring.at(rts_offset(slot)),
                len: size_of::<Rts>(),
                action: CompletionAction::FreeBuffer(buffer),
            };
            self.connections.push(None, work);
            announced[slot] = Some(ticket);
            unannounced.pop_front();
        }
        Ok(())
    }

    pub(super) fn handle_rts(&mut self, shared: &Resources, slot: usize) -> Option<()> {
        let address = (self.eager_ring.address + rts_offset(slot)) as *const Rts;
        // SAFETY: the slot is aligned and lies within our memory, and any bits are an RTS.
        let Rts { source, tag } = unsafe { address.read_volatile() };
        let ticket = Ticket(tag);
        let Some(destination) = self.transfers.expected.remove(&ticket) else {
            self.notify(Immediate::Fin(slot));
            return Some(());
        };
        (source.len == destination.len).then_some(())?;
        let (keys, len) = ([destination.key, source.key], destination.len as usize);
        let requests =
            self.stripe(shared, Operation::Read, keys, len, CompletionAction::Transfer(ticket));
        self.transfers.running.insert(ticket, Running { requests, rts: Some(slot) });
        Some(())
    }

    pub(super) fn handle_fin(&mut self, shared: &mut Resources, slot: usize) -> Option<()> {
        self.transfers.announced[slot].take().map(|ticket| shared.freed.push(ticket))
    }

    pub(super) fn complete_piece(&mut self, shared: &mut Resources, ticket: Ticket) {
        let running = self.transfers.running.get_mut(&ticket).expect("it has a request");
        running.requests -= 1;
        if let Running { requests: 0, rts } = *running {
            self.transfers.running.remove(&ticket);
            shared.freed.push(ticket);
            if let Some(slot) = rts {
                self.notify(Immediate::Fin(slot));
            }
        }
    }
}
