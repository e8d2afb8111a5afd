//! A link's connection on each rail, and which of them carries each request.

use std::io;

use allfold_transport_core::Peer;

use crate::MAX_RAILS;
use crate::handshake::{Handshake, Phase};
use crate::ibv::Operation;
use crate::qp::Qp;
use crate::rail::Rail;
use crate::wire::{Address, DUMMY_OFFSET, Key, MAX_IMMEDIATES, Receipt, mark_offset};
use crate::work::{CompletionAction, SEND_DEPTH, SendQueue, Work};

/// Beyond those that the peer has yet to handle, some have only not been seen to complete.
const MAX_UNCONFIRMED: usize = MAX_IMMEDIATES + MAX_RAILS * SEND_DEPTH;

/// It has one queue pair after another.
#[derive(Default)]
struct Connection {
    handshake: Handshake,
    qp: Option<Qp>,
    completion_queue: Option<usize>,
    sends: SendQueue,
    /// The immediates that this round's queue pair has taken.
    immediates: u16,
}

#[derive(Default)]
pub(crate) struct Connections {
    by_rail: Vec<Connection>,
    /// A bit for each rail that is up.
    up: u32,
    /// The rail after that of the latest piece of a long transfer.
    next_stripe: u32,
    /// Requests that wait for a rail to come up.
    stranded: Vec<Work>,
    /// The immediates among all requests.
    unconfirmed: usize,
    /// Registered bytes that never change. Each has its offset for its value.
    byte_values: Key,
    /// Where the peer takes marks and dummy bytes.
    pub far_eager_ring: Key,
}

impl Connections {
    pub fn new(rails: usize, byte_values: Key) -> Self {
        let connection = |_| Connection { sends: SendQueue::new(), ..Connection::default() };
        Self { by_rail: (0..rails).map(connection).collect(), byte_values, ..Self::default() }
    }

    pub fn rails(&self) -> usize {
        self.by_rail.len()
    }

    #[inline]
    pub fn rails_up(&self) -> usize {
        self.up.count_ones() as usize
    }

    pub fn handshakes(&self) -> impl Iterator<Item = &Handshake> {
        self.by_rail.iter().map(|it| &it.handshake)
    }

    /// `None` if the link has no such rail.
    pub fn phase(&self, rail: usize) -> Option<Phase> {
        self.by_rail.get(rail).map(|it| it.handshake.phase())
    }

    /// The number of the queue pair on `rail`, if there is one.
    pub fn queue_pair(&self, rail: usize) -> Option<u32> {
        Some(self.by_rail.get(rail)?.qp.as_ref()?.pair.number())
    }

    /// Returns whether a round is due on `rail`.
    pub fn tick(&mut self, rail: usize) -> bool {
        self.by_rail.get_mut(rail).is_some_and(|it| it.handshake.tick())
    }

    /// See [`Handshake::rest`].
    pub fn rest(&mut self, rail: usize, ticks: u8) {
        self.by_rail[rail].handshake.rest(ticks);
    }

    pub fn is_resting(&self, rail: usize) -> bool {
        self.by_rail[rail].handshake.is_resting()
    }

    /// Starts a round on an idle rail, and returns the address to offer.
    pub fn open(
        &mut self,
        rail: usize,
        port: &mut Rail,
        peer: Peer,
        ranks: usize,
    ) -> io::Result<Address> {
        let connection = &mut self.by_rail[rail];
        let qp = Qp::new(port, peer, &mut connection.completion_queue, ranks)?;
        connection.handshake.step_to(Phase::Offered);
        connection.sends.has_write_fence = port.selected.port.is_soft_roce;
        Ok(connection.qp.insert(qp).address(port))
    }

    /// Takes the peer's offer on a rail that has made its own.
    pub fn connect(&mut self, rail: usize, port: &Rail, far: &Address) -> Result<(), String> {
        let connection = &mut self.by_rail[rail];
        connection.qp.as_mut().expect("it was offered").connect(port, far)?;
        connection.handshake.step_to(Phase::Connected);
        Ok(())
    }

    /// The peer can receive on `rail`.
    pub fn probe(&mut self, rail: usize) {
        if self.by_rail[rail].handshake.step_to(Phase::Probing) {
            let probe = self.dummy_write(Operation::Write, CompletionAction::Probe);
            self.by_rail[rail].sends.push(probe);
        }
    }

    /// The probe on `rail` has completed. Returns false if the rail has failed since.
    pub fn come_up(&mut self, rail: usize) -> bool {
        let is_up = self.by_rail[rail].handshake.step_to(Phase::Up);
        self.up |= u32::from(is_up) << rail;
        std::mem::take(&mut self.stranded).into_iter().for_each(|work| self.route(None, work));
        is_up
    }

    /// Has the queue pair on `rail` take no more packets. Returns false if the rail was closing.
    pub fn stop(&mut self, rail: usize) -> bool {
        let Some(connection) = self.by_rail.get_mut(rail) else { return false };
        self.up &= !(1 << rail);
        connection.qp.iter_mut().for_each(|qp| qp.pair.stop());
        connection.handshake.close()
    }

    /// Afterwards, nothing touches memory through `rail`.
    pub fn destroy(&mut self, rail: usize) {
        self.by_rail[rail].qp = None;
    }

    /// The immediates that have come on `rail` in this round.
    pub fn take_immediates(&mut self, rail: usize) -> u16 {
        std::mem::take(&mut self.by_rail[rail].immediates)
    }

    /// Ends the round of a closing rail, and moves what has not arrived to another. Returns the
    /// completion actions of the rest.
    pub fn settle(
        &mut self,
        rail: usize,
        receipt: Receipt,
    ) -> Result<Vec<CompletionAction>, &'static str> {
        let settlement = self.by_rail[rail].sends.settle(receipt)?;
        self.by_rail[rail].handshake.end_round();
        settlement.to_repeat.into_iter().for_each(|work| self.route(None, work));
        Ok(settlement.complete.iter().map(|work| self.retire(work)).collect())
    }

    /// It writes a byte that nobody reads. After a write of none, Soft-RoCE fails the queue pair
    /// when it has to answer an earlier read again.
    #[inline]
    pub fn dummy_write(&self, operation: Operation, action: CompletionAction) -> Work {
        let remote = self.far_eager_ring.at(DUMMY_OFFSET);
        Work { operation, local: self.byte_values, remote, len: 1, action }
    }

    /// The rail for the next piece of a long transfer, unless none is up.
    pub fn next_stripe(&mut self) -> Option<usize> {
        let rail = lowest(self.up >> self.next_stripe << self.next_stripe).or(lowest(self.up))?;
        self.next_stripe = rail as u32 + 1;
        Some(rail)
    }

    /// Queues `work` on `rail`, or else on the first that is up.
    #[inline]
    pub fn push(&mut self, rail: Option<usize>, work: Work) {
        self.unconfirmed += usize::from(work.is_immediate());
        self.route(rail, work);
    }

    #[inline]
    fn route(&mut self, rail: Option<usize>, work: Work) {
        // Atomics exclude each other only within one device, so all go through the target's first.
        let rail = if work.is_atomic() { lowest(self.up & 1) } else { rail.or(lowest(self.up)) };
        let Some(rail) = rail else { return self.stranded.push(work) };
        if !work.is_fetch() && !work.is_word_put() {
            return self.by_rail[rail].sends.push(work);
        }
        if work.is_atomic() || work.is_word_put() {
            self.push_mark(rail);
        }
        // The writes that it waits for may have no completion of their own.
        if work.is_fetch() && self.by_rail[rail].sends.would_hold_fetch() {
            let signal = self.dummy_write(Operation::Write, CompletionAction::Signal);
            self.by_rail[rail].sends.push(signal);
        }
        self.by_rail[rail].sends.push(work);
        // An atomic needs no second mark: to know that it has arrived would not bring back its result.
        if work.is_word_put() {
            self.push_mark(rail);
        }
    }

    fn push_mark(&mut self, rail: usize) {
        let mark = self.far_eager_ring.at(mark_offset(rail));
        self.by_rail[rail].sends.push_mark(self.byte_values, mark);
    }

    /// Counts an immediate. Returns false if more wait to be sent than a peer that keeps to the
    /// protocol can be owed.
    #[inline]
    pub fn use_receive(&mut self, rail: usize) -> bool {
        let connection = &mut self.by_rail[rail];
        connection.immediates = connection.immediates.wrapping_add(1);
        connection.qp.iter_mut().for_each(Qp::use_receive);
        self.unconfirmed <= MAX_UNCONFIRMED
    }

    /// Rings the doorbells. An error comes with its rail.
    #[inline]
    pub fn post(&mut self) -> Result<(), (usize, io::Error)> {
        // First, since whatever is posted may let the peer send more, on any rail.
        for (rail, connection) in self.by_rail.iter_mut().enumerate() {
            let Some(qp) = &mut connection.qp else { continue };
            qp.replenish().map_err(|error| (rail, error))?;
        }
        for (rail, Connection { qp, sends, .. }) in self.by_rail.iter_mut().enumerate() {
            let Some(qp) = qp else { continue };
            qp.post(sends, rail).map_err(|error| (rail, error))?;
        }
        Ok(())
    }

    /// The action of the oldest request on `rail`, if the completion of `number` covers it.
    #[inline]
    pub fn next_complete(&mut self, rail: usize, number: u32) -> Option<CompletionAction> {
        let work = self.by_rail.get_mut(rail)?.sends.next_complete(number)?;
        Some(self.retire(&work))
    }

    #[inline]
    fn retire(&mut self, work: &Work) -> CompletionAction {
        self.unconfirmed -= usize::from(work.is_immediate());
        work.action
    }

    /// Every request that is not known to be complete.
    pub fn work(&mut self) -> impl Iterator<Item = &mut Work> {
        self.by_rail.iter_mut().flat_map(|it| it.sends.work()).chain(&mut self.stranded)
    }

    /// Whether a request waits for anything but a device.
    #[inline]
    pub fn has_backlog(&self) -> bool {
        let waits = |Connection { qp, sends, .. }: &Connection| match qp {
            Some(_) => sends.has_unposted(),
            None => !sends.is_empty(),
        };
        !self.stranded.is_empty() || self.by_rail.iter().any(waits)
    }

    /// Whether the peer has had every request. If nothing else would tell, this asks.
    pub fn confirm_arrival(&mut self) -> bool {
        let signal = self.dummy_write(Operation::Write, CompletionAction::Signal);
        for connection in self.by_rail.iter_mut().filter(|it| it.sends.ends_unsignalled()) {
            connection.sends.push(signal);
        }
        self.work().all(|work| matches!(work.action, CompletionAction::Probe))
    }
}

#[inline]
fn lowest(rails: u32) -> Option<usize> {
    (rails != 0).then(|| rails.trailing_zeros() as usize)
}
