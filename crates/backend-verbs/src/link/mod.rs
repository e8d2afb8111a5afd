//! The link to one peer: its lanes, and its life from the first greeting to its end.

mod receiving;
mod sending;
#[cfg(test)]
mod tests;
mod transfers;

use allfold_transport_core::Peer;

use self::receiving::Inbox;
use self::sending::Outbox;
use self::transfers::Transfers;
use crate::ibv::{Operation, Place};
use crate::lane::{Duty, Lane, Work};
use crate::resources::Resources;
use crate::wire::{HOME_BYTES, Hello, Key, Notice};

/// A transfer is spread over rails only in pieces of at least this many bytes.
const MIN_STRIPE_BYTES: usize = 64 << 10;

/// Why a link must end.
pub(crate) type Cause = String;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stage {
    /// It waits for the peer's hello.
    Greeting,
    /// It can receive, and waits to hear that the peer can.
    Connected,
    Open,
    /// Its queue pairs have stopped, and their last completions are being read.
    Ending,
    Ended,
}

pub(crate) struct Link {
    peer: Peer,
    pub stage: Stage,
    lanes: Vec<Lane>,
    /// Where the next long transfer starts.
    next_lane: usize,
    pub home: Key,
    far_home: Key,
    /// A registered byte that never changes.
    filler: Place,
    far_loans: Key,
    outbox: Outbox,
    inbox: Inbox,
    transfers: Transfers,
    /// Whether it is in each of the transport's lists.
    pub is_due: bool,
    pub is_listed_readable: bool,
    pub is_listed_claimed: bool,
}

impl Link {
    pub fn new(peer: Peer) -> Self {
        Self {
            peer,
            stage: Stage::Greeting,
            lanes: Vec::new(),
            next_lane: 0,
            home: Key::default(),
            far_home: Key::default(),
            filler: Place::default(),
            far_loans: Key::default(),
            outbox: Outbox::new(),
            inbox: Inbox::new(),
            transfers: Transfers::default(),
            is_due: false,
            is_listed_readable: false,
            is_listed_claimed: false,
        }
    }

    /// Makes the queue pairs, and returns what the peer must be told.
    pub fn prepare(&mut self, shared: &mut Resources, rails: usize) -> Result<Hello, Cause> {
        self.home = shared.take_home().map_err(|error| error.to_string())?;
        self.filler = shared.sink.at(1).on(0);
        let mut hello = Hello { home: self.home, loans: shared.first_loan(), ..Hello::default() };
        for (index, rail) in shared.rails[..rails].iter_mut().enumerate() {
            let lane = Lane::new(rail, self.peer, index == 0, shared.ranks)?;
            hello.lanes[index] = lane.address(rail);
            self.lanes.push(lane);
        }
        Ok(hello)
    }

    pub fn connect(&mut self, shared: &Resources, far: &Hello) -> Result<(), Cause> {
        for ((lane, rail), address) in self.lanes.iter_mut().zip(&shared.rails).zip(&far.lanes) {
            lane.connect(rail, address)?;
        }
        (self.far_home, self.far_loans, self.stage) = (far.home, far.loans, Stage::Connected);
        Ok(())
    }

    pub fn is_live(&self) -> bool {
        !matches!(self.stage, Stage::Ending | Stage::Ended)
    }

    pub fn is_connecting(&self) -> bool {
        matches!(self.stage, Stage::Greeting | Stage::Connected)
    }

    /// The number of its queue pair on `rail`, if it has one there.
    pub fn queue_pair(&self, rail: usize) -> Option<u32> {
        self.lanes.get(rail).map(Lane::number)
    }

    /// Acts on a notice from the peer.
    #[inline]
    pub fn hear(&mut self, shared: &mut Resources, word: u32) -> Result<(), Cause> {
        let Some(lane) = self.lanes.first_mut() else { return Ok(()) };
        lane.use_receive();
        if lane.is_flooded() {
            return Err("it broke the verbs protocol by asking without taking answers".to_owned());
        }
        if self.stage == Stage::Connected {
            self.stage = Stage::Open;
        }
        let heard = Notice::decode(word).and_then(|notice| match notice {
            Notice::Frame(area, offset) => self.hear_frame(shared, area, offset),
            Notice::Report(report) => self.hear_report(shared, report),
            Notice::Parcel(place) => self.hear_parcel(shared, place),
            Notice::Receipt(place) => self.hear_receipt(shared, place),
            Notice::Lend(number) => self.hear_loan(number),
            Notice::Recall => self.hear_recall(),
            Notice::Return => self.hear_return(shared),
        });
        heard.ok_or_else(|| format!("it broke the verbs protocol with notice {word:#010x}"))
    }

    /// Does the duties of the requests on `rail` up to `number`.
    #[inline]
    pub fn complete(&mut self, shared: &mut Resources, rail: usize, number: u32) {
        while let Some(duty) = self.lanes.get_mut(rail).and_then(|it| it.next_complete(number)) {
            match duty {
                Duty::None | Duty::Confirm => {}
                Duty::GiveBack(block) => shared.outgoing.give_back(block),
                Duty::Fetch(frame) => self.complete_fetch(frame),
                Duty::Transfer(ticket) => self.complete_piece(shared, ticket),
            }
        }
    }

    /// Starts all that can start, and rings the doorbells.
    #[inline]
    pub fn advance(&mut self, shared: &mut Resources) -> Result<(), Cause> {
        if self.stage != Stage::Open {
            return Ok(());
        }
        self.send_held(shared);
        self.start_fetches(shared)?;
        self.start_transfers(shared)?;
        self.report_if_due();
        let Resources { rails, outgoing, .. } = shared;
        self.lanes.iter_mut().zip(rails).try_for_each(|(lane, rail)| lane.ring(rail, outgoing))
    }

    /// Whether something that was accepted needs another `advance`.
    pub fn has_backlog(&self) -> bool {
        let is_waiting = self.outbox.has_held() || self.transfers.has_waiting();
        self.is_live() && (is_waiting || self.lanes.iter().any(Lane::has_queued))
    }

    /// Whether the peer has all that was sent. If nothing else would tell, this asks.
    pub fn confirm_arrival(&mut self) -> bool {
        if self.lanes.first().is_some_and(Lane::ends_unsignalled) {
            self.push_empty(Operation::Write, Duty::Confirm);
        }
        let is_fetched = self.outbox.is_fetched() && self.transfers.are_finished();
        !self.is_live() || is_fetched && self.lanes.iter().all(Lane::is_idle)
    }

    fn notify(&mut self, notice: Notice) {
        self.push_empty(Operation::Notify(notice.encode()), Duty::None);
    }

    /// It writes a byte that nobody reads. After a write of none, Soft-RoCE fails the queue pair
    /// when it has to answer an earlier read again.
    fn push_empty(&mut self, operation: Operation, duty: Duty) {
        let (local, remote) = (self.filler, self.far_home.at(HOME_BYTES as u64 - 1).on(0));
        if let Some(lane) = self.lanes.first_mut() {
            lane.push(Work { operation, local, remote, len: 1, duty });
        }
    }

    /// Queues a transfer in pieces that the ports allow, over all rails if it is long. Returns how
    /// many requests that makes.
    fn stripe(
        &mut self,
        shared: &Resources,
        operation: Operation,
        [local, remote]: [Key; 2],
        len: usize,
        duty: Duty,
    ) -> usize {
        let is_short = len < MIN_STRIPE_BYTES;
        let share = len.div_ceil(self.lanes.len()).next_multiple_of(4096).max(MIN_STRIPE_BYTES);
        let (mut done, mut requests) = (0, 0);
        while done < len {
            // Atomics are short, and so all reach the target through its first device.
            let rail = if is_short { 0 } else { self.next_lane };
            self.next_lane = (self.next_lane + usize::from(!is_short)) % self.lanes.len();
            let lane = &mut self.lanes[rail];
            let limit = match operation {
                Operation::Read => lane.max_read_bytes,
                _ => lane.max_message_bytes,
            };
            let len = (len - done).min(share).min(limit);
            let [local, remote] = [local, remote].map(|key| key.at(done as u64).on(rail));
            lane.push(Work { operation, local, remote, len, duty });
            (done, requests) = (done + len, requests + 1);
            // A write is acknowledged before it has crossed the target's bus. Another device or a
            // CPU there could still see the old bytes, but not after a read through the same one.
            if matches!(operation, Operation::Write | Operation::WriteFromGpu) {
                let local = shared.sink.on(rail);
                lane.push(Work { operation: Operation::Read, local, remote, len: 1, duty });
                requests += 1;
            }
        }
        requests
    }

    pub fn stop(&mut self) {
        self.stage = Stage::Ending;
        self.lanes.iter_mut().for_each(Lane::stop);
    }

    /// Lets go of all but the frames that have arrived, and a claim.
    pub fn close(&mut self, shared: &mut Resources) {
        self.stage = Stage::Ended;
        self.lanes.drain(..).for_each(|lane| lane.close(&mut shared.outgoing));
        self.outbox.close(shared);
        self.close_inbox(shared);
        self.transfers = Transfers::default();
    }
}
