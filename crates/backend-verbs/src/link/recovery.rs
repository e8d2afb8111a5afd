//! Brings a link's rails up, again after each failure, and reports how the link stands.
//!
//! `handshake` has the rounds that this follows. The transport delivers the messages and the ticks.

use std::fmt::Display;

use allfold_transport_core::Event;

use super::{Cause, Failure, Link, Stage};
use crate::connections::Connections;
use crate::handshake::{Handshake, Phase};
use crate::limits;
use crate::outage::Health;
use crate::qp::MIN_MTU;
use crate::rail::PortState;
use crate::resources::Resources;
use crate::select::MIN_MESSAGE_BYTES;
use crate::wire::{Limits, Message, Offer, Receipt, mark_offset};

/// On RoCE, the kernel takes up to a second to find a GID unreachable, and no link moves meanwhile.
/// So after that, no link tries the port again for this many ticks: more if it has another rail.
const REST_TICKS: u8 = 10;
const SPARE_REST_TICKS: u8 = 50;

/// What has gone wrong with a link's rails.
#[derive(Default)]
pub(super) struct History {
    /// A bit for each rail that has ever failed.
    failed: u32,
    /// A bit for each rail of whose loss the user was told, and not yet of its return.
    announced: u32,
    latest_cause: Cause,
}

impl Link {
    /// Gives the link its rails, all idle.
    pub fn start(&mut self, shared: &Resources, rails: usize, is_loop: bool) {
        (self.stage, self.is_loop) = (Stage::Connecting, is_loop);
        self.connections = Connections::new(rails, shared.byte_values);
    }

    /// Whether `rail` may get a queue pair now.
    pub fn may_try(&self, shared: &Resources, rail: usize) -> bool {
        let (port, is_retry) = (&shared.rails[rail], self.history.failed >> rail & 1 == 1);
        let is_resting =
            port.ticks_since_unreachable < self.rest_ticks() || self.connections.is_resting(rail);
        port.state == PortState::Up && !(is_retry && is_resting)
    }

    fn rest_ticks(&self) -> u8 {
        if self.connections.rails_up() == 0 { REST_TICKS } else { SPARE_REST_TICKS }
    }

    fn admit(&self, shared: &Resources, rail: usize) -> Result<(), Failure> {
        let port = &shared.rails[rail];
        let what = match &port.state {
            _ if self.may_try(shared, rail) => return Ok(()),
            PortState::Failed(cause) => return Err(Failure::Link(cause.clone())),
            PortState::Down => "the link is down",
            PortState::Up => "a GID could not be reached",
        };
        Err(Failure::Rail(rail, port.explain(what)))
    }

    /// Starts a round on an idle rail, or joins the peer's.
    pub fn offer(&mut self, shared: &mut Resources, rail: usize) -> Result<(), Failure> {
        self.admit(shared, rail)?;
        if self.eager_ring.address == 0 {
            self.eager_ring = shared.take_eager_ring().map_err(|it| self.shortage(rail, it))?;
        }
        let port = &mut shared.rails[rail];
        let address = self.connections.open(rail, port, self.peer, shared.ranks);
        let address = address.map_err(|error| {
            let limit = limits::describe_lock_limit();
            let what = format!("no queue pair can be made ({error}; memlock limit {limit})");
            self.shortage(rail, port.explain(what))
        })?;
        let (eager_ring, ring_pool) = (self.eager_ring, shared.first_pooled_ring());
        let offer = Offer { eager_ring, ring_pool, limits: self.own_limits(shared), address };
        shared.messages.push((self.peer, rail, Message::Offer(offer)));
        Ok(())
    }

    /// A lack of resources may pass, but a memlock limit that is too low for a new link will not.
    fn shortage(&self, rail: usize, cause: impl Display) -> Failure {
        match self.stage == Stage::Connecting && limits::is_lock_limit_reached() {
            true => Failure::Link(cause.to_string()),
            false => Failure::Rail(rail, cause.to_string()),
        }
    }

    fn own_limits(&self, shared: &Resources) -> Limits {
        let ports = || shared.rails[..self.connections.rails()].iter().map(|it| &it.selected);
        Limits {
            max_message_bytes: ports().fold(u32::MAX, |a, b| a.min(b.max_message_bytes as u32)),
            mtu: ports().fold(u32::MAX, |least, it| least.min(it.mtu)),
        }
    }

    pub fn handle_offer(
        &mut self,
        shared: &mut Resources,
        rail: usize,
        far: &Offer,
    ) -> Result<(), Failure> {
        match self.connections.phase(rail) {
            Some(Phase::Idle) => self.offer(shared, rail)?,
            Some(Phase::Offered) => self.admit(shared, rail)?,
            // It has crossed this end's `Closed`.
            Some(Phase::Closing) => return Ok(()),
            _ => return Err(Failure::Link("it offered a verbs queue pair twice".to_owned())),
        }
        let port = &mut shared.rails[rail];
        if let Err(cause) = self.connections.connect(rail, port, &far.address) {
            port.ticks_since_unreachable = 0;
            self.connections.rest(rail, self.rest_ticks());
            return Err(Failure::Rail(rail, cause));
        }
        if self.stage == Stage::Connecting {
            self.adopt(shared, far);
        }
        shared.messages.push((self.peer, rail, Message::Ready));
        Ok(())
    }

    /// Takes what every offer repeats. The limits suit all rails, since a request may move to any.
    fn adopt(&mut self, shared: &Resources, far: &Offer) {
        let (own, rails) = (self.own_limits(shared), &shared.rails[..self.connections.rails()]);
        let far_limit = far.limits.max_message_bytes.max(MIN_MESSAGE_BYTES as u32);
        self.max_message_bytes = own.max_message_bytes.min(far_limit) as usize;
        let mtu = own.mtu.min(far.limits.mtu.max(MIN_MTU)) as usize;
        self.max_read_bytes = match rails.iter().any(|it| it.selected.port.is_soft_roce) {
            true => self.max_message_bytes.min(mtu),
            false => self.max_message_bytes,
        };
        (self.connections.far_eager_ring, self.far_ring_pool) = (far.eager_ring, far.ring_pool);
    }

    #[cold]
    pub(super) fn complete_probe(&mut self, shared: &mut Resources, rail: usize) {
        if !self.connections.come_up(rail) {
            return;
        }
        self.stage = Stage::Open;
        if self.history.announced >> rail & 1 == 1 {
            self.history.announced &= !(1 << rail);
            self.announce(shared, rail, "is back");
        }
        self.report(shared);
    }

    fn announce(&self, shared: &mut Resources, rail: usize, news: &str) {
        let name = shared.rails[rail].explain(format_args!("the rail to rank {}", self.peer.0));
        shared.events.push(Event::Notice(format!("{name} {news}")));
    }

    /// Tells the peer what had arrived on `rail`, whose queue pair is gone and has been drained.
    pub fn send_receipt(&mut self, shared: &mut Resources, rail: usize, cause: Cause) {
        let mut receipt = Receipt { immediates: self.connections.take_immediates(rail), marks: 0 };
        if self.eager_ring.address != 0 {
            let mark = self.eager_ring.at(mark_offset(rail)).address as *mut u8;
            // SAFETY: the byte lies within our ring's area, and no queue pair writes to it now.
            unsafe {
                receipt.marks = mark.read_volatile();
                mark.write_volatile(0);
            }
        }
        // A port that is down is reported for all its links, and an only rail as an interruption.
        let is_news = shared.rails[rail].state == PortState::Up
            && self.connections.rails() > 1
            && self.history.announced >> rail & 1 == 0;
        if is_news {
            self.history.announced |= 1 << rail;
            self.announce(shared, rail, &format!("is down: {cause}"));
        }
        self.history.failed |= 1 << rail;
        self.history.latest_cause.clone_from(&cause);
        shared.messages.push((self.peer, rail, Message::Closed(receipt, cause)));
        self.report(shared);
    }

    /// Acts on the peer's receipt for a rail that is closing.
    pub fn handle_receipt(
        &mut self,
        shared: &mut Resources,
        rail: usize,
        receipt: Receipt,
    ) -> Result<(), Failure> {
        let actions = self
            .connections
            .settle(rail, receipt)
            .map_err(|what| Failure::Link(format!("{}, and {what}", self.history.latest_cause)))?;
        actions.into_iter().for_each(|action| self.run(shared, rail, action));
        self.report(shared);
        Ok(())
    }

    /// `outage` is the cause and `is_refused` of the out-of-band connection's, unless it has ended.
    pub fn handle_oob_outage(&mut self, shared: &mut Resources, outage: Option<(String, bool)>) {
        self.outage.out_of_band = outage;
        self.report(shared);
    }

    /// Whether something waits for an out-of-band message, or for a tick.
    #[inline]
    pub fn is_connecting(&self) -> bool {
        let awaits_message = |it: &Handshake| {
            matches!(it.phase(), Phase::Offered | Phase::Connected | Phase::Closing)
        };
        self.is_live()
            && (self.connections.rails_up() == 0
                || self.connections.handshakes().any(awaits_message))
    }

    fn report(&mut self, shared: &mut Resources) {
        let connections = &self.connections;
        let health = match self.stage {
            Stage::Ending | Stage::Ended => return,
            // A rank has no link to itself that its user knows of.
            _ if self.is_loop => return,
            Stage::Unused => Health::Unused,
            _ if connections.rails_up() > 0 => {
                match connections.handshakes().any(Handshake::awaits_receipt) {
                    true => Health::AwaitingReceipt,
                    false => Health::Up,
                }
            }
            _ if (self.history.failed.count_ones() as usize) < connections.rails() => {
                Health::Connecting
            }
            _ => Health::Down(&self.history.latest_cause),
        };
        shared.events.extend(self.outage.update(self.peer, health));
    }
}
