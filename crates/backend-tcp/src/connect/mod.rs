//! Makes authenticated connections, so that both ranks take the same one whichever side dials.
//!
//! The listening side decides. It accepts a connection that authenticates, in the place of any that
//! it has, and gives up its own dial. When two proofs cross on the wire, the lower rank's dial wins:
//! the higher rank accepts it, while the lower rank holds its answer back in case its own dial still
//! fails. BGP resolves such collisions in a like way (RFC 4271, section 6.8). The proof of a dial
//! that was given up may still arrive, and is known by its serial number.
//!
//! `dial` makes outgoing connections, `acceptor` takes incoming ones, and `pending` runs the
//! handshake on either. Each ends in an `outcome`.

mod acceptor;
mod dial;
mod outcome;
mod pending;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use allfold_transport_core::Peer;
use allfold_transport_core::process::CloseOnFork;
use rustix::event::epoll;
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use self::acceptor::Acceptor;
use self::dial::{Caller, Dial};
pub(crate) use self::outcome::{Connected, Outcome, Unreached, backoff};
use self::pending::PendingConnection;
use crate::handshake::{Member, Purpose, Terms};
use crate::socket::Poller;

/// Gives the addresses at which a peer may listen, best first.
pub type Addresses = Box<dyn Fn(Peer) -> Vec<SocketAddr> + Send>;

// Tokens in the epoll set. All sockets of a dial have its slot's token, which is below these.
const TIMER: u64 = 1 << 33;
const LISTENER: u64 = TIMER + 1;
const FIRST_PENDING: u64 = TIMER + 2;

const EVENTS_PER_ADVANCE: usize = 256;

/// The place of one of a link's two connections.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Slot(pub Peer, pub Purpose);

impl Slot {
    /// Its name in an epoll set.
    pub fn token(self) -> u64 {
        u64::from(self.0.0) << 1 | u64::from(self.1 == Purpose::Lifeline)
    }

    #[inline]
    pub fn from_token(token: u64) -> Option<Self> {
        let purpose = if token & 1 == 0 { Purpose::Data } else { Purpose::Lifeline };
        Some(Self(Peer(u32::try_from(token >> 1).ok()?), purpose))
    }
}

pub(crate) struct Connector {
    pub member: Member,
    addresses: Addresses,
    /// Readable while `advance` has work.
    pub poller: Poller,
    ready: Vec<epoll::Event>,
    timer: CloseOnFork,
    /// When the timer fires, if it is set.
    timer_deadline: Option<Instant>,
    acceptor: Acceptor,
    dials: BTreeMap<Slot, Dial>,
    /// The serial number of this rank's last attempt.
    serial: u64,
    /// The serial number up to which the peer's attempts are void.
    void: BTreeMap<Slot, u64>,
    /// Higher ranks' connections that wait for the verdict on this rank's dial.
    deferred: BTreeMap<Slot, PendingConnection>,
    forbidden: BTreeSet<Peer>,
    shunned: BTreeSet<Peer>,
    outcomes: Vec<(Slot, Outcome)>,
}

impl Connector {
    pub fn new(listener: CloseOnFork, member: Member, addresses: Addresses) -> io::Result<Self> {
        let poller = Poller::new()?;
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer = CloseOnFork::open(|| time::timerfd_create(TimerfdClockId::Monotonic, flags))?;
        poller.add(&timer, TIMER)?;
        Ok(Self {
            member,
            addresses,
            acceptor: Acceptor::new(listener, member, &poller)?,
            poller,
            ready: Vec::with_capacity(EVENTS_PER_ADVANCE),
            timer,
            timer_deadline: None,
            dials: BTreeMap::new(),
            serial: 0,
            void: BTreeMap::new(),
            deferred: BTreeMap::new(),
            forbidden: BTreeSet::new(),
            shunned: BTreeSet::new(),
            outcomes: Vec::new(),
        })
    }

    /// Dials after `delay` and until there is a connection, unless it is doing so.
    pub fn dial(&mut self, slot: Slot, delay: Duration, now: Instant) {
        if !self.dials.contains_key(&slot) {
            self.dials.insert(slot, Dial::new((self.addresses)(slot.0), now + delay));
            self.wake_by(Some(now + delay), now);
        }
    }

    /// Stops a dial, unless the peer may have accepted it.
    pub fn cancel(&mut self, slot: Slot) {
        if !self.dials.get(&slot).is_some_and(Dial::awaits_verdict) {
            self.dials.remove(&slot);
        }
    }

    /// Gives up on `peer`, and declines its connections from now on.
    pub fn forbid(&mut self, peer: Peer) {
        self.forbidden.insert(peer);
        for slot in [Purpose::Data, Purpose::Lifeline].map(|purpose| Slot(peer, purpose)) {
            self.dials.remove(&slot);
            self.deferred.remove(&slot).and_then(|deferred| deferred.conclude(None));
        }
    }

    /// Has every later connection say that `peer` is shunned, and gives up the dial for a lifeline
    /// that would not. Returns false if that was done before.
    pub fn shun(&mut self, peer: Peer) -> bool {
        let is_new = self.shunned.insert(peer);
        if is_new {
            self.dials.remove(&Slot(peer, Purpose::Lifeline));
            self.deferred.remove(&Slot(peer, Purpose::Lifeline));
        }
        is_new
    }

    pub fn advance(&mut self, now: Instant) -> Vec<(Slot, Outcome)> {
        self.poller.collect(&mut self.ready);
        let mut is_due = self.timer_deadline.is_some_and(|deadline| deadline <= now);
        for index in 0..self.ready.len() {
            let token = self.ready[index].data.u64();
            if let Some(slot) = Slot::from_token(token) {
                self.advance_dial(slot, now);
            } else if token == TIMER {
                is_due = true;
            } else if token == LISTENER {
                self.acceptor.accept(&self.poller, now);
            } else if let Some(pending) = self.acceptor.advance(token) {
                self.accept_or_decline(pending);
            }
        }
        // Timeouts come last, so that no peer times out because this rank was slow to poll.
        if is_due {
            self.timer_deadline = None;
            let _ = rustix::io::read(&self.timer, &mut [0; 8]);
            self.acceptor.expire(now);
            let is_due = |dial: &Dial| dial.deadline().is_some_and(|deadline| deadline <= now);
            let due = self.dials.iter().filter(|(_, dial)| is_due(dial)).map(|(&slot, _)| slot);
            Vec::from_iter(due).into_iter().for_each(|slot| self.advance_dial(slot, now));
            self.wake_by(self.dials.values().filter_map(Dial::deadline).min(), now);
        }
        self.wake_by(self.acceptor.deadline(), now);
        std::mem::take(&mut self.outcomes)
    }

    fn terms(&self, Slot(peer, purpose): Slot, dialler_port: u16) -> Terms {
        let is_shunning = self.shunned.contains(&peer);
        Terms { purpose, serial: self.serial, is_shunning, dialler_port }
    }

    fn advance_dial(&mut self, slot: Slot, now: Instant) {
        let (member, terms, token) = (self.member, self.terms(slot, 0), slot.token());
        let Some(dial) = self.dials.get_mut(&slot) else { return };
        let mut caller = Caller { member, peer: slot.0, terms, poller: &self.poller, token };
        let outcome = dial.advance(&mut caller, now);
        self.serial = caller.terms.serial;
        let (deadline, awaits_verdict) = (dial.deadline(), dial.awaits_verdict());
        self.wake_by(deadline, now);
        if let Some(outcome) = outcome {
            self.report(slot, outcome);
        }
        if !awaits_verdict && let Some(deferred) = self.deferred.remove(&slot) {
            self.accept_or_decline(deferred);
        }
    }

    /// Decides on a connection whose dialler has proved itself.
    fn accept_or_decline(&mut self, mut pending: PendingConnection) {
        let Some((peer, theirs)) = pending.handshake.peer() else { return };
        let slot = Slot(peer, theirs.purpose);
        let ours = self.terms(slot, pending.dialler_port);
        if self.forbidden.contains(&peer) {
            pending.conclude(None);
        } else if self.void.get(&slot).is_some_and(|&void| theirs.serial <= void) {
            tracing::debug!(rank = self.member.me.0, peer = peer.0, "dropped a void dial");
        } else if self.member.me < peer && self.dials.get(&slot).is_some_and(Dial::awaits_verdict) {
            // Nothing is read from it while it waits, so its hang-up must not keep waking us.
            if pending.socket.watch(epoll::EventFlags::ONESHOT).is_ok() {
                self.deferred.insert(slot, pending);
            }
        } else if let Some(connected) = pending.conclude(Some(ours)) {
            let (rank, address) =
                (self.member.me.0, rustix::net::getpeername(&connected.socket).ok());
            tracing::debug!(rank, peer = peer.0, ?address, purpose = ?slot.1, "accepted a peer");
            self.report(slot, Outcome::Connected(connected));
        }
    }

    fn report(&mut self, slot: Slot, outcome: Outcome) {
        if let Outcome::Connected(Connected { theirs, .. }) = &outcome {
            self.dials.remove(&slot);
            self.void.insert(slot, theirs.serial);
        }
        self.outcomes.push((slot, outcome));
    }

    /// Brings the timer forward to `deadline`. Firing with nothing due does no harm.
    pub fn wake_by(&mut self, deadline: Option<Instant>, now: Instant) {
        let Some(deadline) = deadline else { return };
        if self.timer_deadline.is_none_or(|timer_deadline| deadline < timer_deadline) {
            // A delay of zero would stop the timer.
            let delay = deadline.saturating_duration_since(now).max(Duration::from_nanos(1));
            let it_value = Timespec::try_from(delay).unwrap_or_default();
            let setting = Itimerspec { it_interval: Timespec::default(), it_value };
            let outcome = time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &setting);
            self.timer_deadline = outcome.ok().map(|_| deadline);
        }
    }
}
