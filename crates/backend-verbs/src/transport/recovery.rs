//! Acts on what happens to rails: the devices' events, the peers' messages, and the timer.

use allfold_transport_core::oob::OobEvent;
use allfold_transport_core::{Event, Peer};

use super::progress::Ending;
use super::{DUE, VerbsTransport};
use crate::handshake::Phase;
use crate::ibv::{Fault, Status};
use crate::link::{Cause, Failure, Stage};
use crate::rail::PortState;
use crate::wire::Message;

impl VerbsTransport {
    /// Tries every rail of a link that nothing had needed.
    #[cold]
    pub(super) fn start(&mut self, peer: Peer) {
        let rails = self.rails_to(peer);
        let link = self.links.add_to(DUE, peer);
        link.start(&self.shared, rails, peer == self.me);
        let offers = (0..rails).filter_map(|rail| link.offer(&mut self.shared, rail).err());
        self.failures.extend(offers.map(|failure| (peer, failure)));
        self.recover();
    }

    /// Deals with all failures, and sends all messages. No completion is being handled meanwhile.
    #[cold]
    pub(super) fn recover(&mut self) {
        while self.needs_recovery() {
            self.is_dirty = true;
            // A flush has a reason, which another completion or the device may give.
            for (peer, rail) in std::mem::take(&mut self.flushed) {
                self.take_faults(rail);
                self.fail_queue_pair(peer, rail, Status::Path("a queue pair has stopped"));
            }
            // A link that must end is not first reported as interrupted.
            let fatal = self.failures.iter().position(|it| matches!(it.1, Failure::Link(_)));
            if let Some(index) = fatal.or((!self.failures.is_empty()).then_some(0)) {
                match self.failures.remove(index) {
                    (peer, Failure::Link(cause)) => self.end(peer, cause, Ending::Failed),
                    (peer, Failure::Rail(rail, cause)) => self.close_rail(peer, rail, cause, true),
                }
                continue;
            }
            for (peer, rail, message) in std::mem::take(&mut self.shared.messages) {
                if peer == self.me {
                    self.handle_message(peer, rail, message);
                } else if self.links.get(peer).is_live() {
                    let (kind, payload) = message.encode(rail);
                    self.oob.send(peer, kind, &payload);
                }
            }
        }
    }

    #[inline]
    pub(super) fn needs_recovery(&self) -> bool {
        !self.failures.is_empty() || !self.flushed.is_empty() || !self.shared.messages.is_empty()
    }

    /// Ends this end's part in the rail's round, unless it has already.
    fn close_rail(&mut self, peer: Peer, rail: usize, cause: Cause, is_own_failure: bool) {
        let connections = &mut self.links.add_to(DUE, peer).connections;
        let was_up = connections.phase(rail) == Some(Phase::Up);
        if connections.stop(rail) {
            // A device that has failed must be known of before its objects are destroyed.
            self.take_faults(rail);
            // Some devices discard a queue pair's completions with it, and others may add to them
            // until then.
            self.take_completions();
            self.links.get(peer).connections.destroy(rail);
            self.take_completions();
            // The port may be why, and its event may not have come yet.
            if was_up || is_own_failure {
                self.check_port(rail);
            }
            self.links.get(peer).send_receipt(&mut self.shared, rail, cause);
        }
        self.flushed.retain(|&it| it != (peer, rail));
        self.failures
            .retain(|it| !matches!(*it, (to, Failure::Rail(on, _)) if (to, on) == (peer, rail)));
    }

    /// Notes the failure of a link's queue pair, for the next recovery.
    #[cold]
    pub(super) fn fail_queue_pair(&mut self, peer: Peer, rail: usize, status: Status) {
        let port = &self.shared.rails[rail];
        match status {
            Status::Flushed if self.flushed.last() == Some(&(peer, rail)) => {}
            Status::Flushed => self.flushed.push((peer, rail)),
            Status::Path(what) => {
                self.failures.push((peer, Failure::Rail(rail, port.explain(what))))
            }
            Status::Fatal(what) => self.failures.push((peer, Failure::Link(port.explain(what)))),
        }
    }

    /// The peers whose queue pair on `rail` is `only` that one, or else any.
    fn peers_on(&self, rail: usize, only: Option<u32>) -> Vec<Peer> {
        let number = |peer| self.links.find(peer)?.connections.queue_pair(rail);
        let is_meant = |&peer: &Peer| number(peer).is_some_and(|it| it == only.unwrap_or(it));
        self.links.peers().iter().copied().filter(is_meant).collect()
    }

    pub(super) fn take_faults(&mut self, rail: usize) {
        let own_port = self.shared.rails[rail].selected.port.number;
        while let Some(fault) = self.shared.rails[rail].device.next_fault() {
            match fault {
                Fault::Device(what) => self.fail_device(rail, what),
                Fault::QueuePair(number, status) => {
                    for peer in self.peers_on(rail, Some(number)) {
                        self.fail_queue_pair(peer, rail, status);
                    }
                }
                Fault::PortDown(port) if port == own_port => self.lose_port(rail),
                Fault::PortChanged(port) if port == own_port => self.check_port(rail),
                Fault::PortDown(_) | Fault::PortChanged(_) => {}
            }
        }
    }

    /// Ends every link that has the rail: its completions may be lost, and no memory can be
    /// registered any more.
    #[cold]
    pub(super) fn fail_device(&mut self, rail: usize, what: &str) {
        let cause = self.shared.rails[rail].explain(what);
        for &peer in self.links.peers() {
            if self.links.find(peer).is_some_and(|link| rail < link.connections.rails()) {
                self.failures.push((peer, Failure::Link(cause.clone())));
            }
        }
        self.shared.rails[rail].state = PortState::Failed(cause);
    }

    /// Follows the addresses of a port that is up. Only a tick finds that one is back, so its links
    /// have all failed by then.
    fn check_port(&mut self, rail: usize) {
        let port = &mut self.shared.rails[rail];
        if port.state == PortState::Up && !port.refresh() {
            self.lose_port(rail);
        }
    }

    fn lose_port(&mut self, rail: usize) {
        if self.shared.rails[rail].state != PortState::Up {
            return;
        }
        self.set_port(rail, PortState::Down, "is down");
        for peer in self.peers_on(rail, None) {
            self.fail_queue_pair(peer, rail, Status::Path("the link went down"));
        }
        self.ticker.set();
    }

    fn set_port(&mut self, rail: usize, state: PortState, news: &str) {
        let port = &mut self.shared.rails[rail];
        (port.state, port.ticks_since_unreachable) = (state, u8::MAX);
        let notice = format!("RDMA port {} {news}", port.selected.port);
        // The loss of an only port is reported by its links.
        if self.shared.rails.len() > 1 {
            self.shared.events.push(Event::Notice(notice));
        }
    }

    /// Looks at the ports that are down, and tries the rails whose wait is over. Returns whether
    /// a tick was wanted.
    #[cold]
    pub(crate) fn tick(&mut self) -> bool {
        if !self.ticker.take_tick() {
            return false;
        }
        self.recover();
        let mut needs_another = false;
        for rail in 0..self.shared.rails.len() {
            let port = &mut self.shared.rails[rail];
            let is_back = port.state == PortState::Down && port.refresh();
            if is_back {
                self.set_port(rail, PortState::Up, "is back");
            }
            let port = &mut self.shared.rails[rail];
            port.ticks_since_unreachable = port.ticks_since_unreachable.saturating_add(1);
            needs_another |= port.state == PortState::Down;
            for index in 0..self.links.peers().len() {
                let peer = self.links.peers()[index];
                let link = self.links.get(peer);
                let is_idle = link.connections.phase(rail) == Some(Phase::Idle);
                let is_due = link.connections.tick(rail) || is_back && is_idle;
                if is_due && link.may_try(&self.shared, rail) {
                    let failure = link.offer(&mut self.shared, rail).err();
                    self.failures.extend(failure.map(|failure| (peer, failure)));
                }
                needs_another |= link.connections.phase(rail) == Some(Phase::Idle);
            }
        }
        if needs_another {
            self.ticker.set();
        }
        self.recover();
        true
    }

    #[cold]
    pub(super) fn poll_oob(&mut self) {
        let events = self.oob.poll();
        // A peer that has left is not worth a queue pair, nor an interruption.
        let is_end = |event: &OobEvent| matches!(event, OobEvent::Failed(_) | OobEvent::Lost(..));
        let ended = Vec::from_iter(events.iter().filter(|it| is_end(&it.1)).map(|it| it.0));
        for (peer, event) in events {
            self.is_dirty = true;
            let ending = Ending::Reported { hung_up: false };
            match event {
                OobEvent::Failed(cause) => {
                    self.end(peer, format!("its end of the link failed: {cause}"), ending);
                }
                OobEvent::Lost(cause, hung_up) => {
                    self.end(peer, cause, Ending::Reported { hung_up })
                }
                _ if ended.contains(&peer) => {}
                OobEvent::Message(kind, payload) => match Message::decode(kind, &payload) {
                    Some((rail, message)) if rail < self.rails_to(peer) => {
                        self.handle_message(peer, rail, message);
                    }
                    _ => self.end(peer, "it sent a malformed verbs message".into(), Ending::Failed),
                },
                OobEvent::Outage(event) => {
                    let outage = match event {
                        Event::Interrupted { cause, is_refused, .. } => Some((cause, is_refused)),
                        _ => None,
                    };
                    self.links.get(peer).handle_oob_outage(&mut self.shared, outage);
                }
            }
            self.recover();
        }
        self.oob.arm();
    }

    fn handle_message(&mut self, peer: Peer, rail: usize, message: Message) {
        let (link, shared) = self.activate(peer);
        if link.stage == Stage::Ended {
            return;
        }
        let outcome = match message {
            Message::Offer(offer) => link.handle_offer(shared, rail, &offer),
            Message::Ready => return link.connections.probe(rail),
            Message::Closed(receipt, cause) => {
                self.close_rail(peer, rail, format!("at its end, {cause}"), false);
                self.ticker.set();
                self.links.get(peer).handle_receipt(&mut self.shared, rail, receipt)
            }
        };
        self.failures.extend(outcome.err().map(|failure| (peer, failure)));
    }
}
