//! Keeps a link's two connections alive, and decides when the link has ended and what that proves.

use std::time::{Duration, Instant};

use allfold_transport_core::{Event, Peer};

use crate::connect::{Connected, Connector, Outcome, Slot, Unreached, backoff};
use crate::connection::{Connection, Hangup};
use crate::handshake::{Purpose, Refusal};
use crate::lifeline::{End, Lifeline};
use crate::liveness::{self, CHECK_PERIOD, KeepAlive};
use crate::outage::Outage;
use crate::pool::Pool;
use crate::socket::{Poller, Socket};
use crate::stream::{Fault, Stream};

/// How long a rank leaves the dialling to a peer that is at it, so that their dials seldom cross.
const HEAD_START: Duration = Duration::from_millis(250);

/// The kernel of a peer that has left goes on sending what it holds, and then closes the data
/// connection. The link waits for that only while no pause is longer than this, which allows for a
/// lost packet.
const LAST_BYTES_PAUSE: Duration = Duration::from_millis(300);

/// A peer may take this many checks to see that a stalled connection works again. If it replaces the
/// connection meanwhile, that is no new outage.
const SETTLING_CHECKS: u32 = 3;

/// What all links of a rank share.
pub(crate) struct Shared {
    pub pool: Pool,
    pub connector: Connector,
    pub poller: Poller,
    /// What the next poll reports.
    pub events: Vec<Event>,
    pub outage_limit: Option<Duration>,
}

enum Phase {
    Unused,
    /// It has yet to carry frames, and the peer may be dialling.
    Opening,
    Open,
    /// The peer has ended it, and its last bytes may be on their way.
    Ending {
        cause: String,
        hung_up: bool,
        deadline: Instant,
    },
    Ended,
}

pub(crate) struct Upkeep {
    peer: Peer,
    phase: Phase,
    lifeline: Lifeline,
    outage: Option<Outage>,
    /// At the last check, the data connection got no answers.
    is_stalled: bool,
    /// Counts down from the last check that found it stalled.
    settling_checks: u32,
    /// How many connections have failed since the link last worked at a check.
    breaks: u32,
}

impl Upkeep {
    pub fn new(peer: Peer) -> Self {
        let lifeline = Lifeline::default();
        Self {
            peer,
            phase: Phase::Unused,
            lifeline,
            outage: None,
            is_stalled: false,
            settling_checks: 0,
            breaks: 0,
        }
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        matches!(self.phase, Phase::Open)
    }

    #[inline]
    pub fn has_ended(&self) -> bool {
        matches!(self.phase, Phase::Ended)
    }

    /// When `tend` has work that no socket will announce.
    pub fn deadline(&self) -> Option<Instant> {
        match self.phase {
            Phase::Ending { deadline, .. } => Some(deadline),
            _ => self.outage.as_ref()?.deadline(),
        }
    }

    /// Lets the peer dial first.
    pub fn expect_dial(&mut self) {
        if let Phase::Unused = self.phase {
            self.phase = Phase::Opening;
        }
    }

    /// Does what the state of the connections calls for. Call it after each other method.
    pub fn tend(&mut self, stream: &mut Stream<Socket>, shared: &mut Shared, now: Instant) {
        // No frame passes before both ends have a lifeline, so a link that was used gets its proof.
        if self.lifeline.socket().is_some() || self.is_over() {
            stream.resume(&mut shared.pool);
        }
        match stream.take_fault() {
            Some(Fault::Fatal(cause)) => self.end(cause, false, stream, shared),
            Some(Fault::Hangup(hangup)) if !self.is_over() => {
                self.breaks += 1;
                self.interrupt(hangup.to_string(), now);
            }
            _ => {}
        }
        match &mut self.phase {
            Phase::Ended => {}
            Phase::Ending { cause, hung_up, deadline } => {
                let saved = stream.save();
                if saved == Ok(true) {
                    *deadline = now + LAST_BYTES_PAUSE;
                }
                if saved.is_err() || stream.connection().is_none() || *deadline <= now {
                    let (cause, hung_up) = (std::mem::take(cause), *hung_up);
                    self.end(cause, hung_up, stream, shared);
                }
            }
            _ => {
                self.dial(stream, &mut shared.connector, now);
                self.report(stream, &mut shared.events, now);
            }
        }
    }

    fn is_over(&self) -> bool {
        matches!(self.phase, Phase::Ending { .. } | Phase::Ended)
    }

    fn dial(&self, stream: &Stream<Socket>, connector: &mut Connector, now: Instant) {
        let delay = if let Phase::Opening = self.phase { HEAD_START } else { backoff(self.breaks) };
        let needs_data = stream.connection().is_none() || self.is_stalled;
        let needs_lifeline = self.lifeline.socket().is_none();
        for (purpose, needs) in [(Purpose::Lifeline, needs_lifeline), (Purpose::Data, needs_data)] {
            match needs {
                true => connector.dial(Slot(self.peer, purpose), delay, now),
                false => connector.cancel(Slot(self.peer, purpose)),
            }
        }
    }

    fn report(&mut self, stream: &Stream<Socket>, events: &mut Vec<Event>, now: Instant) {
        if self.carries(stream) {
            self.phase = Phase::Open;
            if let Some(outage) = self.outage.take() {
                events.extend(outage.end());
                self.lifeline.keep_alive(KeepAlive::LIFELINE);
            }
        } else if let Some(outage) = &mut self.outage {
            events.extend(outage.report(now));
        }
    }

    fn carries(&self, stream: &Stream<Socket>) -> bool {
        stream.is_up() && !self.is_stalled
    }

    fn interrupt(&mut self, cause: String, now: Instant) -> &mut Outage {
        self.outage.get_or_insert_with(|| Outage::begin(self.peer, cause, now))
    }

    /// Takes what the connector has for this link.
    pub fn handle_outcome(
        &mut self,
        (purpose, outcome): (Purpose, Outcome),
        stream: &mut Stream<Socket>,
        shared: &mut Shared,
        now: Instant,
    ) {
        const NO_ADDRESS: &str = "it has no address to connect to";
        match outcome {
            Outcome::Connected(connected) if self.is_over() => connected.socket.reset(),
            _ if self.is_over() => {}
            Outcome::Connected(connected) => self.adopt(purpose, connected, stream, shared, now),
            Outcome::Declined => {
                self.begin_ending(Refusal::Declined.to_string(), false, shared, now)
            }
            // A lifeline that is missing holds no frame up.
            _ if self.carries(stream) => {}
            Outcome::NoAddress if matches!(self.phase, Phase::Unused) => {
                self.end(NO_ADDRESS.to_owned(), false, stream, shared);
            }
            Outcome::NoAddress => _ = self.interrupt(NO_ADDRESS.to_owned(), now),
            Outcome::Unreached(Unreached { cause, is_refused_everywhere: true, .. })
                if shared.outage_limit.is_some() && !self.is_open() =>
            {
                self.end(cause, false, stream, shared);
            }
            // No proof will come, and to wait for the timeout would only delay the error.
            Outcome::Unreached(Unreached { cause, is_refused: true, .. })
                if self.lifeline.is_closed_by_proxy() =>
            {
                let cause = format!("its connection through a proxy closed, and {cause}");
                self.begin_ending(cause, false, shared, now);
            }
            Outcome::Unreached(Unreached { cause, is_refused, .. }) => {
                let has_lifeline = self.lifeline.socket().is_some();
                let outage = self.interrupt(cause.clone(), now);
                match (is_refused, has_lifeline) {
                    (true, false) => outage.refuse(cause, now),
                    (true, true) => self.lifeline.keep_alive(KeepAlive::DOUBTED_LIFELINE),
                    (false, _) => {}
                }
            }
        }
    }

    fn adopt(
        &mut self,
        purpose: Purpose,
        mut connected: Connected,
        stream: &mut Stream<Socket>,
        shared: &mut Shared,
        now: Instant,
    ) {
        self.expect_dial();
        let (socket, is_lifeline) = (&mut connected.socket, purpose == Purpose::Lifeline);
        let keep_alive = if is_lifeline { KeepAlive::LIFELINE } else { KeepAlive::DATA };
        let moved = socket.move_to(&shared.poller, Slot(self.peer, purpose).token());
        if let Err(error) = moved.and_then(|()| keep_alive.apply(&socket)) {
            socket.reset();
            self.breaks += 1;
            self.interrupt(Hangup::Failed(error).to_string(), now);
        } else if is_lifeline {
            self.lifeline.attach(connected);
        } else {
            if stream.is_up() && (self.is_stalled || self.settling_checks == 0) {
                self.interrupt("its connection had to be made again".to_owned(), now);
            }
            stream.attach(connected.socket, &mut shared.pool);
            (self.is_stalled, self.settling_checks) = (false, 0);
        }
    }

    /// Acts on what has come on the lifeline.
    pub fn handle_lifeline(&mut self, shared: &mut Shared, now: Instant) {
        let (cause, hung_up) = match self.lifeline.check() {
            None => return,
            Some(End::Broken) => return self.breaks += 1,
            Some(End::Aborted) => (Refusal::Declined.to_string(), false),
            Some(End::Closed) => (Hangup::Closed.to_string(), !self.lifeline.is_shunned()),
        };
        self.begin_ending(cause, hung_up, shared, now);
    }

    /// Looks for a silent network. Call it every [`CHECK_PERIOD`].
    pub fn check(&mut self, stream: &mut Stream<Socket>, shared: &mut Shared) {
        stream.give_back(&mut shared.pool);
        self.is_stalled =
            stream.connection().is_some_and(|it| liveness::is_stalled(it, self.is_stalled));
        self.settling_checks = match self.is_stalled {
            true => SETTLING_CHECKS + 1,
            false => self.settling_checks.saturating_sub(1),
        };
        if self.carries(stream) {
            self.breaks = 0;
        } else if let (Some(outage), Some(limit)) = (&mut self.outage, shared.outage_limit)
            && let Some(cause) = outage.outlast(CHECK_PERIOD, limit)
        {
            self.end(cause, false, stream, shared);
        }
    }

    pub fn shun(&mut self) {
        self.lifeline.shun();
    }

    fn begin_ending(&mut self, cause: String, hung_up: bool, shared: &mut Shared, now: Instant) {
        shared.connector.forbid(self.peer);
        self.lifeline.abort();
        self.outage = None;
        self.phase = Phase::Ending { cause, hung_up, deadline: now + LAST_BYTES_PAUSE };
    }

    /// Ends the link, unless it has ended. Lent memory and the frames that had arrived remain.
    pub fn end(
        &mut self,
        cause: String,
        hung_up: bool,
        stream: &mut Stream<Socket>,
        shared: &mut Shared,
    ) {
        if !self.has_ended() {
            shared.connector.forbid(self.peer);
            self.lifeline.abort();
            stream.close(&mut shared.pool);
            // These frames were written whole, and a peer that has left may have had them.
            shared
                .events
                .extend(std::iter::from_fn(|| stream.end_loan(true)).map(Event::SourceFree));
            (self.phase, self.outage) = (Phase::Ended, None);
            shared.events.push(Event::Lost { peer: self.peer, cause, hung_up });
        }
    }
}
