//! The link to one peer, from its dial until the last frame that arrived is released.

use std::ptr::NonNull;

use allfold_transport_core::{Event, Frame, Header, Peer};
use rustix::event::epoll::EventFlags;

use crate::MAX_PAYLOAD;
use crate::backlog::Loan;
use crate::inbox::{self, Inbox, Oversized};
use crate::pool::Pool;
use crate::socket::Socket;
use crate::stream::Stream;
use crate::upkeep::Upkeep;

/// What a link's socket is watched for when nothing is lent and nothing waits to be sent.
const IDLE_INTEREST: EventFlags = EventFlags::IN.union(EventFlags::RDHUP);

/// A loan's payload is copied once the caller has polled this often without sending: then it is
/// waiting, and the copy costs it nothing.
const IDLE_POLLS: u32 = 2;
/// The same for a caller that has frames to read, and may still be waiting for the loan to end.
const BUSY_POLLS: u32 = 8;

pub(crate) struct Link {
    /// Declared first, so that the lifeline closes before the data connection.
    pub upkeep: Upkeep,
    pub stream: Stream<Socket>,
    inbox: Inbox,
    /// A send or claim was refused since the last poll.
    refused: bool,
    /// The polls since the last send, or since a loan last ended without a copy.
    loan_polls: u32,
}

impl Link {
    pub fn new(peer: Peer) -> Self {
        let (stream, inbox) = Default::default();
        Self { upkeep: Upkeep::new(peer), stream, inbox, refused: false, loan_polls: 0 }
    }

    /// Whether frames pass.
    #[inline]
    pub fn is_up(&self) -> bool {
        self.stream.is_up() && self.upkeep.is_open()
    }

    #[inline]
    pub fn is_lent(&self) -> bool {
        self.inbox.lent().is_some()
    }

    #[inline]
    fn has_room(&self) -> bool {
        self.is_up() && !self.stream.is_blocked()
    }

    /// Whether the link took the loan, if it took the frame.
    #[inline]
    pub fn send(
        &mut self,
        header: &Header,
        payload: &[u8],
        loan: Loan,
        pool: &mut Pool,
    ) -> Option<bool> {
        self.make_room(pool).then(|| {
            self.loan_polls = 0;
            self.stream.send(header, payload, loan, pool)
        })
    }

    #[inline]
    pub fn claim(&mut self, len: usize, pool: &mut Pool) -> Option<NonNull<u8>> {
        self.make_room(pool).then(|| self.stream.claim(len, pool))
    }

    #[inline]
    pub fn commit(&mut self, header: &Header, pool: &mut Pool) {
        match self.upkeep.is_open() {
            true => self.stream.commit(header, pool),
            false => self.stream.drop_claim(pool),
        }
    }

    #[inline]
    fn make_room(&mut self, pool: &mut Pool) -> bool {
        self.stream.push(pool);
        self.refused = !self.has_room();
        !self.refused
    }

    #[inline]
    pub fn peek(&mut self, expected_len: usize, pool: &mut Pool) -> Option<Frame> {
        // A lent frame stays where it is.
        if let Some(frame) = self.inbox.lent() {
            return Some(frame);
        }
        let outcome = self.inbox.peek(expected_len, pool, |into| self.stream.read(into));
        self.stream.settle(pool);
        match outcome {
            Ok(None) if self.upkeep.has_ended() => self.inbox.clear(pool),
            Ok(frame) => return frame,
            Err(oversized) => self.reject(oversized, pool),
        }
        None
    }

    #[cold]
    fn reject(&mut self, Oversized(len): Oversized, pool: &mut Pool) {
        let cause = format!("it sent a frame of {len} bytes where the limit is {MAX_PAYLOAD}");
        self.stream.reject(cause, pool);
        self.inbox.clear(pool);
    }

    #[inline]
    pub fn release(&mut self, pool: &mut Pool) {
        self.inbox.release(pool);
    }

    /// Whether the link may have an unpeeked frame that epoll cannot see.
    pub fn holds_unpeeked(&self) -> bool {
        !self.is_lent() && (self.stream.has_saved() || self.inbox.is_ready())
    }

    /// The link's part in `poll`, before epoll is asked.
    pub fn disarm(&mut self, pool: &mut Pool) {
        self.refused = false;
        self.stream.drop_claim(pool);
        self.stream.give_back(pool);
        self.stream.push(pool);
        // A link with a lent frame keeps what `arm` set, which saves two system calls for each
        // sleep.
        if !self.is_lent() && self.is_up() {
            self.watch(IDLE_INTEREST, pool);
        }
    }

    /// The link's part in `poll`, after epoll is asked.
    #[inline]
    pub fn end_loans(&mut self, is_idle: bool, events: &mut Vec<Event>) {
        if !self.stream.has_loans() {
            return;
        }
        let before = events.len();
        events.extend(std::iter::from_fn(|| self.stream.end_loan(false)).map(Event::SourceFree));
        if events.len() > before {
            self.loan_polls = 0;
        } else {
            self.loan_polls = self.loan_polls.saturating_add(1);
            let may_copy = self.loan_polls >= if is_idle { IDLE_POLLS } else { BUSY_POLLS };
            events.extend(self.stream.end_loan(may_copy).map(Event::SourceFree));
        }
    }

    /// The link's part in `arm`. Returns whether the caller has work instead of sleep.
    pub fn arm(&mut self, pool: &mut Pool) -> bool {
        self.stream.drop_claim(pool);
        self.watch_for_work(pool);
        self.stream.has_fault()
            || self.stream.has_loans()
            || self.holds_unpeeked()
            || (self.refused && self.has_room())
    }

    /// Has epoll report what the link can act on now, and nothing else.
    pub fn watch_for_work(&mut self, pool: &mut Pool) {
        let reads = if self.is_up() { !self.is_lent() } else { !self.stream.is_held() };
        let mut interest = IDLE_INTEREST;
        interest.set(EventFlags::IN, reads);
        interest.set(EventFlags::OUT, self.is_up() && self.stream.is_blocked());
        self.watch(interest, pool);
    }

    fn watch(&mut self, interest: EventFlags, pool: &mut Pool) {
        if let Some(Err(error)) = self.stream.connection_mut().map(|it| it.watch(interest)) {
            self.stream.hang_up(error.into(), pool);
        }
    }

    /// Whether, after a `poll`, epoll alone can tell when the link needs attention.
    pub fn is_idle(&self) -> bool {
        !self.is_lent()
            && !self.stream.is_blocked()
            && !self.stream.has_fault()
            && !self.stream.has_loans()
            && !self.holds_unpeeked()
            && self.stream.connection().is_none_or(|socket| socket.interest() == IDLE_INTEREST)
    }

    pub fn reserved_bytes(&self) -> usize {
        inbox::OWN_LEN + self.stream.reserved_bytes()
    }
}
