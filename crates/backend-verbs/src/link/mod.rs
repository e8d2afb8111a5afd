//! The link to one peer, from its first use to its end. It outlives its queue pairs.
//!
//! `sending` and `receiving` move frames. `transfers` does one-sided and rendezvous transfers.
//! `recovery` connects the rails, and replaces those that fail.

mod receiving;
mod recovery;
mod sending;
#[cfg(test)]
mod tests;
mod transfers;

use allfold_transport_core::Peer;

use self::receiving::Inbox;
use self::recovery::History;
use self::sending::Outbox;
use self::transfers::Transfers;
use crate::connections::Connections;
use crate::ibv::Operation;
use crate::outage::Outage;
use crate::resources::Resources;
use crate::sequence::Sequence;
use crate::wire::{Immediate, Key};
use crate::work::{CompletionAction, Work};

/// A transfer is spread over rails only in pieces of at least this many bytes.
const MIN_STRIPE_BYTES: usize = 64 << 10;

/// Why a link or a queue pair must end.
pub(crate) type Cause = String;

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Failure {
    /// The queue pair on this rail must be replaced.
    Rail(usize, Cause),
    Link(Cause),
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Stage {
    /// Only its out-of-band connection has been heard of.
    #[default]
    Unused,
    /// No rail has been up yet.
    Connecting,
    /// It accepts frames, even while no rail is up.
    Open,
    /// Its queue pairs have stopped, and their last completions are being read.
    Ending,
    Ended,
}

#[derive(Default)]
pub(crate) struct Link {
    peer: Peer,
    is_loop: bool,
    pub stage: Stage,
    pub connections: Connections,
    pub sequence: Sequence,
    max_message_bytes: usize,
    max_read_bytes: usize,
    /// Its address is zero until the link has one.
    pub eager_ring: Key,
    far_ring_pool: Key,
    outbox: Outbox,
    inbox: Inbox,
    transfers: Transfers,
    history: History,
    outage: Outage,
}

impl Link {
    pub fn new(peer: Peer) -> Self {
        Self { peer, outbox: Outbox::new(), inbox: Inbox::new(), ..Self::default() }
    }

    pub fn is_live(&self) -> bool {
        !matches!(self.stage, Stage::Ending | Stage::Ended)
    }

    /// Takes an immediate from the peer, and acts on all whose turn has come.
    #[inline]
    pub fn handle_immediate(
        &mut self,
        shared: &mut Resources,
        rail: usize,
        word: u32,
    ) -> Result<(), Cause> {
        if self.stage == Stage::Ended {
            return Ok(());
        }
        if !self.connections.use_receive(rail) {
            return Err("it broke the verbs protocol by asking without taking answers".to_owned());
        }
        if self.sequence.take_in_order(word) {
            return self.act_on(shared, word);
        }
        self.handle_out_of_order(shared, word)
    }

    #[cold]
    fn handle_out_of_order(&mut self, shared: &mut Resources, word: u32) -> Result<(), Cause> {
        if !self.sequence.keep(word) {
            return Err(violation(word));
        }
        while let Some(word) = self.sequence.next_kept() {
            self.act_on(shared, word)?;
        }
        Ok(())
    }

    #[inline]
    fn act_on(&mut self, shared: &mut Resources, word: u32) -> Result<(), Cause> {
        let handled = Immediate::decode(word).and_then(|immediate| match immediate {
            Immediate::Frame(kind, offset) => self.handle_frame(shared, kind, offset),
            Immediate::Ack(ack) => self.handle_ack(shared, ack),
            Immediate::Rts(slot) => self.handle_rts(shared, slot),
            Immediate::Fin(slot) => self.handle_fin(shared, slot),
            Immediate::Grant(number) => self.handle_grant(number),
            Immediate::Recall => self.handle_recall(),
            Immediate::Return => self.handle_return(shared),
        });
        handled.ok_or_else(|| violation(word))
    }

    /// Runs the completion actions of the requests on `rail` up to `number`.
    #[inline]
    pub fn complete(&mut self, shared: &mut Resources, rail: usize, number: u32) {
        while let Some(action) = self.connections.next_complete(rail, number) {
            self.run(shared, rail, action);
        }
    }

    #[inline]
    fn run(&mut self, shared: &mut Resources, rail: usize, action: CompletionAction) {
        match action {
            CompletionAction::None | CompletionAction::Mark | CompletionAction::Signal => {}
            CompletionAction::Probe => self.complete_probe(shared, rail),
            CompletionAction::FreeBuffer(buffer) => shared.outgoing.give_back(buffer),
            CompletionAction::Fetch(frame) => self.complete_fetch(frame),
            CompletionAction::Transfer(ticket) => self.complete_piece(shared, ticket),
        }
    }

    /// Starts all that can start, and rings the doorbells.
    #[inline]
    pub fn advance(&mut self, shared: &mut Resources) -> Result<(), Failure> {
        if self.stage == Stage::Open {
            self.send_held(shared);
            self.start_fetches(shared).map_err(Failure::Link)?;
            self.start_transfers(shared).map_err(Failure::Link)?;
            self.ack_if_due();
        }
        self.connections.post().map_err(|(rail, error)| {
            let what = format_args!("work cannot be posted ({error})");
            Failure::Rail(rail, shared.rails[rail].explain(what))
        })
    }

    /// Whether something that was accepted needs another `advance`.
    pub fn has_backlog(&self) -> bool {
        self.outbox.has_held() || self.transfers.has_waiting() || self.connections.has_backlog()
    }

    /// Whether the peer has all that was sent. If nothing else would tell, this asks.
    pub fn confirm_arrival(&mut self) -> bool {
        self.connections.confirm_arrival()
            && self.outbox.is_fetched()
            && self.transfers.are_finished()
    }

    fn notify(&mut self, immediate: Immediate) {
        let operation = Operation::Notify(self.sequence.number(immediate));
        let work = self.connections.dummy_write(operation, CompletionAction::None);
        self.connections.push(None, work);
    }

    /// Queues a transfer in pieces that the ports allow, over all rails if it is long. Returns how
    /// many requests that makes.
    fn stripe(
        &mut self,
        shared: &Resources,
        operation: Operation,
        [local, remote]: [Key; 2],
        len: usize,
        action: CompletionAction,
    ) -> usize {
        let share = len.div_ceil(self.connections.rails_up().max(1));
        let limit = share.next_multiple_of(4096).max(MIN_STRIPE_BYTES).min(match operation {
            Operation::Read => self.max_read_bytes,
            _ => self.max_message_bytes,
        });
        let (mut done, mut requests) = (0, 0);
        while done < len {
            let rail = if len < MIN_STRIPE_BYTES { None } else { self.connections.next_stripe() };
            let len = (len - done).min(limit);
            let [local, remote] = [local, remote].map(|key| key.at(done as u64));
            self.connections.push(rail, Work { operation, local, remote, len, action });
            (done, requests) = (done + len, requests + 1);
            // A write is acknowledged before it has crossed the target's bus. Another device or a
            // CPU there could still see the old bytes, but not after a read through the same one.
            if matches!(operation, Operation::Write | Operation::WriteNotInline) {
                let (operation, local) = (Operation::Read, shared.sink);
                self.connections.push(rail, Work { operation, local, remote, len: 1, action });
                requests += 1;
            }
        }
        requests
    }

    pub fn stop(&mut self) {
        self.stage = Stage::Ending;
        (0..self.connections.rails()).for_each(|rail| _ = self.connections.stop(rail));
    }

    /// Lets go of all but the frames that have arrived, and a claim.
    pub fn close(&mut self, shared: &mut Resources) {
        self.stage = Stage::Ended;
        let mut connections = std::mem::take(&mut self.connections);
        (0..connections.rails()).for_each(|rail| connections.destroy(rail));
        for work in connections.work() {
            if let CompletionAction::FreeBuffer(buffer) = work.action {
                shared.outgoing.give_back(buffer);
            }
        }
        self.outbox.close(shared);
        self.close_inbox(shared);
        self.transfers = Transfers::default();
    }
}

#[cold]
fn violation(word: u32) -> Cause {
    format!("it broke the verbs protocol with immediate {word:#010x}")
}
