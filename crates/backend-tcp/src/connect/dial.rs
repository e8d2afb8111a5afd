//! Tries a peer's addresses until one answers. They race with staggered starts, as in Happy
//! Eyeballs (RFC 8305, section 5), and each that fails is tried again after a pause.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use allfold_transport_core::{JobKey, Peer};
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;

use super::outcome::{Outcome, Unreached, backoff};
use super::pending::{Failure, PendingConnection};
use crate::connection::{Connection, Hangup};
use crate::handshake::{Handshake, Member, Refusal, Terms};
use crate::liveness::{self, CHECK_PERIOD, KeepAlive};
use crate::socket::{self, Poller, Socket};

/// The RFC's Connection Attempt Delay.
const STAGGER: Duration = Duration::from_millis(250);

/// How long a host may take to accept a connection: the kernel's first SYN and its second, after
/// which it would pause for longer. The handshake then has no limit while the host answers: a rank
/// that is slow is late, not lost, and that is for the caller's deadline to judge.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// A listener hangs up on a dialler that is slow to prove itself, so this many hang-ups in a row
/// are no failure. More are taken for another program at the port.
const HANGUPS: u32 = 4;

/// What a new attempt is made of.
pub(super) struct Caller<'a> {
    pub member: Member,
    pub peer: Peer,
    /// Each attempt takes the next serial number, and gives its own port.
    pub terms: Terms,
    pub poller: &'a Poller,
    pub token: u64,
}

struct Route {
    address: SocketAddr,
    attempt: Option<PendingConnection>,
    /// When to start the next attempt, or to look at this one.
    due: Instant,
    tries: u32,
    hangups: u32,
    /// Why the last attempt failed, and whether that was a refusal.
    failure: Option<(String, bool)>,
}

pub(super) struct Dial {
    routes: Vec<Route>,
    /// When to say that there is no address, if there is none.
    unaddressed: Option<Instant>,
}

impl Dial {
    pub fn new(addresses: Vec<SocketAddr>, start: Instant) -> Self {
        let unaddressed = addresses.is_empty().then_some(start);
        let route = |(address, number)| {
            let due = start + STAGGER * number;
            Route { address, attempt: None, due, tries: 0, hangups: 0, failure: None }
        };
        Self { routes: addresses.into_iter().zip(0..).map(route).collect(), unaddressed }
    }

    /// Whether the peer may have accepted one of the attempts already.
    pub fn awaits_verdict(&self) -> bool {
        self.routes.iter().any(Route::awaits_verdict)
    }

    /// When `advance` has work that no socket will announce.
    pub fn deadline(&self) -> Option<Instant> {
        let awaits_verdict = self.awaits_verdict();
        let running = self.routes.iter().filter(|it| it.awaits_verdict() == awaits_verdict);
        running.map(|route| route.due).chain(self.unaddressed).min()
    }

    /// Gives what has come of it. After [`Outcome::Unreached`] it goes on trying.
    pub fn advance(&mut self, caller: &mut Caller<'_>, now: Instant) -> Option<Outcome> {
        if self.unaddressed.take_if(|due| *due <= now).is_some() {
            return Some(Outcome::NoAddress);
        }
        let mut has_failed = false;
        for index in 0..self.routes.len() {
            // The peer takes each proof for the end of the connection before it, so one goes at a
            // time. The others are not read meanwhile, and must not keep waking this rank.
            if self.awaits_verdict() && !self.routes[index].awaits_verdict() {
                let held = self.routes[index].attempt.as_mut();
                let _ = held.map(|it| it.socket.watch(EventFlags::ONESHOT));
                continue;
            }
            match self.routes[index].advance(caller, now) {
                Ok(None) => {}
                Ok(connected) => return connected,
                Err(Failure::Refused(Refusal::Declined)) => return Some(Outcome::Declined),
                Err(failure) => {
                    has_failed |= self.routes[index].fail(failure, now);
                    let untried = self.routes.iter_mut().find(|route| route.tries == 0);
                    untried.into_iter().for_each(|route| route.due = now);
                }
            }
        }
        self.unreached().filter(|_| has_failed).map(Outcome::Unreached)
    }

    /// `None` until every address has failed.
    fn unreached(&self) -> Option<Unreached> {
        let failures = self.routes.iter().map(|route| route.failure.as_ref());
        let (causes, refusals): (Vec<_>, Vec<_>) =
            failures.collect::<Option<Vec<_>>>()?.into_iter().cloned().unzip();
        Some(Unreached {
            cause: format!("it could not be reached at {}", causes.join("; or at ")),
            is_refused: refusals.contains(&true),
            is_refused_everywhere: !refusals.contains(&false),
        })
    }
}

impl Route {
    fn awaits_verdict(&self) -> bool {
        self.attempt.as_ref().is_some_and(|it| it.handshake.awaits_verdict())
    }

    fn advance(
        &mut self,
        caller: &mut Caller<'_>,
        now: Instant,
    ) -> Result<Option<Outcome>, Failure> {
        let attempt = match &mut self.attempt {
            Some(attempt) => attempt,
            None if now < self.due => return Ok(None),
            None => {
                (self.tries, self.due) = (self.tries.saturating_add(1), now + CHECK_PERIOD);
                let attempt = caller.start(self.address, now);
                self.attempt.insert(attempt.map_err(|error| Failure::Hangup(error.into()))?)
            }
        };
        attempt.advance()?;
        if let Some((peer, _)) = attempt.handshake.peer() {
            let (rank, address, purpose) = (caller.member.me.0, self.address, caller.terms.purpose);
            tracing::debug!(rank, peer = peer.0, %address, ?purpose, "dialled a peer");
            let connected = self.attempt.take().and_then(PendingConnection::into_connected);
            return Ok(connected.map(Outcome::Connected));
        }
        if self.due <= now {
            self.due = now + CHECK_PERIOD;
            // Only a socket that is still connecting has no room for a hello.
            let is_silent = match attempt.socket.interest() {
                EventFlags::OUT => attempt.started + CONNECT_TIMEOUT <= now,
                _ => liveness::is_stalled(&attempt.socket, false),
            };
            if is_silent {
                return Err(Failure::Hangup(Errno::TIMEDOUT.into()));
            }
        }
        Ok(None)
    }

    /// Gives the attempt up, and says whether that counts as a failure of the address.
    fn fail(&mut self, failure: Failure, now: Instant) -> bool {
        // The time that the attempt took is part of the pause.
        self.due = self.give_up().unwrap_or(now) + backoff(self.tries);
        let is_hangup = matches!(
            failure,
            Failure::Hangup(Hangup::Closed | Hangup::Failed(Errno::CONNRESET | Errno::PIPE))
        );
        self.hangups = if is_hangup { self.hangups.saturating_add(1) } else { 0 };
        if (1..=HANGUPS).contains(&self.hangups) {
            return false;
        }
        let is_refusal = is_hangup
            || matches!(
                failure,
                Failure::Refused(_) | Failure::Hangup(Hangup::Failed(Errno::CONNREFUSED))
            );
        self.failure = Some((format!("{}: {failure}", self.address), is_refusal));
        true
    }

    /// Returns when the attempt began. The peer may have taken it for a lifeline, so it is reset.
    fn give_up(&mut self) -> Option<Instant> {
        self.attempt.take().inspect(|it| it.socket.reset()).map(|it| it.started)
    }
}

impl Drop for Route {
    fn drop(&mut self) {
        self.give_up();
    }
}

impl Caller<'_> {
    fn start(&mut self, address: SocketAddr, now: Instant) -> Result<PendingConnection, Errno> {
        let socket = Socket::new(socket::dial(address)?, self.poller, self.token)?;
        KeepAlive::HANDSHAKE.apply(&socket)?;
        self.terms.serial += 1;
        let dialler_port = socket.local_port()?;
        let terms = Terms { dialler_port, ..self.terms };
        let handshake = Handshake::dial(self.member, self.peer, terms, JobKey::random().0);
        Ok(PendingConnection { socket, handshake, dialler_port, started: now })
    }
}
