//! RDMA: one-sided accesses and rendezvous transfers. Each takes effect at its own moment, and its
//! completion is reported one latency later.

use std::collections::BTreeMap;

use allfold_transport_core::{
    Access, Error, ErrorKind, Event, MemoryKind, Peer, Remote, Result, Span, Ticket,
};

use super::{Action, Carrier, Network, TransportId};

/// Sets the tickets of transfers apart from those of frames.
const TRANSFER_BIT: u64 = 1 << 62;

/// Memory that its rank has lent.
#[derive(Clone, Copy)]
struct LentSpan {
    rank: Peer,
    start: *mut u8,
    len: usize,
}

// SAFETY: the rank lends the bytes to the transport, on whichever thread.
unsafe impl Send for LentSpan {}

impl LentSpan {
    fn new(rank: Peer, span: Span) -> Self {
        Self { rank, start: span.start.cast_mut(), len: span.len }
    }
}

enum Operation {
    Access {
        registration: u64,
        offset: u64,
        access: Access,
    },
    /// A rendezvous send, to the posted receive with this ticket.
    Send(u64),
    /// A rendezvous receive, which waits for its send.
    PostedReceive,
}

struct Transfer {
    peer: Peer,
    local: LentSpan,
    operation: Operation,
    has_taken_effect: bool,
}

#[derive(Default)]
pub struct Transfers {
    /// All maps are ordered, so that no hash order can affect a run.
    registrations: BTreeMap<u64, LentSpan>,
    /// The owner of every registration so far, since a peer may import one that has ended.
    imports: BTreeMap<u64, Peer>,
    in_flight: BTreeMap<u64, Transfer>,
    /// Where registered GPU memory lies in this process, by its device address.
    dma_addresses: BTreeMap<usize, usize>,
    last_number: u64,
}

impl Transfers {
    fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number | TRANSFER_BIT
    }

    fn add(&mut self, local: LentSpan, peer: Peer, operation: Operation) -> Ticket {
        let number = self.next_number();
        self.in_flight.insert(number, Transfer { peer, local, operation, has_taken_effect: false });
        Ticket(number)
    }

    pub fn register(&mut self, rank: Peer, span: Span) -> Vec<u8> {
        let is_aligned = span.start.addr().is_multiple_of(64);
        assert!(is_aligned, "rank {} registered a misaligned span", rank.0);
        let number = self.next_number();
        self.registrations.insert(number, LentSpan::new(rank, span));
        self.imports.insert(number, rank);
        number.to_le_bytes().into()
    }

    pub fn register_device(&mut self, rank: Peer, span: Span, dma_address: u64) -> Vec<u8> {
        self.dma_addresses.insert(span.start.addr(), dma_address as usize);
        self.register(rank, self.dma_span(span))
    }

    /// The address that the NIC uses for `span`. Unregistered GPU memory keeps its device address.
    fn dma_span(&self, span: Span) -> Span {
        match self.dma_addresses.range(..=span.start.addr()).next_back() {
            Some((base, dma_address)) if span.kind == MemoryKind::Device => {
                let start = dma_address + (span.start.addr() - base);
                Span::host(std::ptr::with_exposed_provenance(start), span.len)
            }
            _ => span,
        }
    }

    pub fn unregister(&mut self, rank: Peer, span: Span) {
        let span = self.dma_span(span);
        self.registrations.retain(|_, it| (it.rank, it.start.cast_const()) != (rank, span.start));
    }

    pub fn can_use(&self, rank: Peer, span: Span) -> bool {
        let span = self.dma_span(span);
        let (start, end) = (span.start.addr(), span.start.addr() + span.len);
        let mut own = self.registrations.values().filter(|it| it.rank == rank);
        own.any(|it| it.start.addr() <= start && end <= it.start.addr() + it.len)
    }

    pub fn import(&self, peer: Peer, key: &[u8]) -> Result<Remote> {
        let number = key.try_into().map(u64::from_le_bytes).ok();
        let known = number.filter(|number| self.imports.get(number) == Some(&peer));
        known.map(Remote).ok_or_else(|| {
            Error::new(ErrorKind::Protocol, format!("rank {} gave a malformed key", peer.0))
        })
    }

    /// Returns whether the ticket is a transfer's. That transfer does nothing more.
    pub fn withdraw(&mut self, ticket: Ticket) -> bool {
        self.in_flight.remove(&ticket.0);
        ticket.0 & TRANSFER_BIT != 0
    }

    pub fn cancel_receive(&mut self, ticket: Ticket) -> bool {
        self.in_flight.remove(&ticket.0).is_none_or(|receive| receive.has_taken_effect)
    }

    /// Nothing touches the memory of a rank that has ended.
    pub fn forget_rank(&mut self, rank: Peer) {
        self.registrations.retain(|_, lent| lent.rank != rank);
        self.in_flight.retain(|_, transfer| transfer.local.rank != rank);
    }
}

impl Network {
    pub fn access(
        &mut self,
        rank: Peer,
        remote: Remote,
        offset: u64,
        access: Access,
        local: Span,
    ) -> Option<Ticket> {
        let may_use = self.has_ended(rank) || self.transfers.can_use(rank, local);
        assert!(may_use, "rank {} used unregistered memory", rank.0);
        let local = LentSpan::new(rank, self.transfers.dma_span(local));
        let operation = Operation::Access { registration: remote.0, offset, access };
        self.start_transfer(local, self.transfers.imports[&remote.0], operation)
    }

    /// Real back ends differ in whether they accept unregistered memory, so the seed decides.
    fn accepts_rendezvous(&mut self, rank: Peer, peer: Peer, span: Span) -> bool {
        self.wires.model(self.first(rank), self.first(peer)).has_rdma
            && (self.transfers.can_use(rank, span)
                || self.rng.chance(2.0 * self.noise.pending_chance))
    }

    pub fn post_receive(&mut self, rank: Peer, peer: Peer, span: Span) -> Option<Ticket> {
        self.accepts_rendezvous(rank, peer, span)
            .then(|| self.transfers.add(LentSpan::new(rank, span), peer, Operation::PostedReceive))
    }

    pub fn post_send(&mut self, rank: Peer, peer: Peer, tag: u64, span: Span) -> Option<Ticket> {
        self.accepts_rendezvous(rank, peer, span)
            .then(|| self.start_transfer(LentSpan::new(rank, span), peer, Operation::Send(tag)))?
    }

    fn start_transfer(
        &mut self,
        local: LentSpan,
        peer: Peer,
        operation: Operation,
    ) -> Option<Ticket> {
        let rank = local.rank;
        if self.is_link_down(rank, peer) || self.refuses_sends(rank) {
            return None;
        }
        let (from, to) = (self.first(rank), self.first(peer));
        let due_ns = self.wires.carry(from, to, local.len, self.clock.now_ns())
            + self.noise.jitter_ns(self.wires.latency_ns(from, to), &mut self.rng);
        let ticket = self.transfers.add(local, peer, operation);
        self.event_queue.schedule(due_ns, Action::Transfer(ticket.0));
        self.ranks[from.index()].traffic.bytes += local.len as u64;
        Some(ticket)
    }

    fn is_link_down(&mut self, rank: Peer, peer: Peer) -> bool {
        if self.has_ended(rank) {
            return true;
        }
        (rank != peer).then(|| self.endpoint(rank, peer)).is_some_and(|it| self.links[it].is_lost)
    }

    /// Lets a transfer take effect or, the second time, reports it.
    pub(super) fn advance_transfer(&mut self, number: u64) {
        let Some(transfer) = self.transfers.in_flight.get(&number) else { return };
        let Transfer { local: LentSpan { rank, .. }, peer, has_taken_effect, .. } = *transfer;
        if self.is_link_down(rank, peer) {
            return;
        }
        if self.links.find(rank, peer).is_some_and(|near| self.is_cut(near)) {
            return self.deferred.push(Action::Transfer(number));
        }
        if has_taken_effect {
            self.transfers.in_flight.remove(&number);
            return self
                .report(TransportId(rank, Carrier::Main), Event::SourceFree(Ticket(number)));
        }
        // The peer has lost the link, and this rank is about to be told.
        if self.is_link_down(peer, rank) {
            return;
        }
        if let Err(cause) = self.take_effect(number) {
            let near = self.endpoint(rank, peer);
            return self.abort(near, cause);
        }
        let due_ns =
            self.clock.now_ns() + self.wires.latency_ns(self.first(peer), self.first(rank));
        self.event_queue.schedule(due_ns, Action::Transfer(number));
    }

    fn take_effect(&mut self, number: u64) -> Result<(), &'static str> {
        let Transfers { in_flight, registrations, .. } = &mut self.transfers;
        let Transfer { local, operation, has_taken_effect, .. } =
            in_flight.get_mut(&number).expect("it was just seen");
        *has_taken_effect = true;
        let local = *local;
        match *operation {
            Operation::Access { registration, offset, access } => {
                let target =
                    registrations.get(&registration).ok_or("it refused a remote access")?;
                let end = offset as usize + local.len;
                assert!(end <= target.len, "an access lies outside its span");
                // SAFETY: both ranks have lent their memory, and the access lies within it.
                unsafe { perform(access, target.start.add(offset as usize), local) };
            }
            Operation::Send(tag) => {
                let Some(receive) = in_flight.get_mut(&tag) else { return Ok(()) };
                if receive.local.len != local.len || receive.peer != local.rank {
                    return Err("it named a receive that does not fit");
                }
                // SAFETY: both ranks have lent their memory, which is equally long.
                unsafe { receive.local.start.copy_from(local.start, local.len) };
                receive.has_taken_effect = true;
                self.event_queue.schedule(self.clock.now_ns(), Action::Transfer(tag));
            }
            Operation::PostedReceive => unreachable!("a receive is never scheduled"),
        }
        Ok(())
    }
}

/// # Safety
///
/// Both sides are valid for `local.len` bytes, and for an atomic access are aligned words.
unsafe fn perform(access: Access, target: *mut u8, local: LentSpan) {
    // SAFETY: the caller's promise.
    unsafe {
        let update = |change: &dyn Fn(u64) -> u64| {
            let earlier = target.cast::<u64>().read();
            target.cast::<u64>().write(change(earlier));
            local.start.cast::<u64>().write(earlier);
        };
        match access {
            Access::Put => target.copy_from(local.start, local.len),
            Access::Get => local.start.copy_from(target, local.len),
            Access::FetchAdd(amount) => update(&|word| word.wrapping_add(amount)),
            Access::CompareSwap { expected, new } => {
                update(&|word| if word == expected { new } else { word })
            }
        }
    }
}
