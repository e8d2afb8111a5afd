//! The bytes of one link, over one connection after another. There is no clock here, and all I/O
//! is behind [`Connection`].
//!
//! A sender keeps what the peer's kernel has not acknowledged. A receiver that gives a connection
//! up first saves what its kernel holds. So each byte is always at one end or the other. On a new
//! connection each end first says how many bytes it has, and the other goes on from there.
//!
//! ```text
//! Down --attach--> Attached --resume: tell--> Told --resume: hear--> Up
//!   ^------------------- a fault, or the next attach -----------------'
//! ```

#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::io::{IoSlice, Read};
use std::ptr::NonNull;

use allfold_transport_core::{Header, Ticket};

use crate::MAX_PAYLOAD;
use crate::backlog::{self, Backlog, Loan};
use crate::connection::{Connection, Hangup};
use crate::frame::{self, wire_len};
use crate::pool::Pool;

/// Up to this payload length, a copy is cheaper than having the kernel import a list of parts.
const CONTIGUOUS_LEN: usize = 2 << 10;

/// Asking what is acknowledged costs a system call, so it waits for this many bytes or a full buffer.
const TRIM_LEN: u64 = 32 << 10;

/// A link ends rather than save more than this for a caller that does not read.
const MAX_SAVED_LEN: usize = if cfg!(test) { 4 << 20 } else { 1 << 30 };

const POSITION_LEN: usize = size_of::<u64>();

/// Why a stream has let go of its connection.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Fault {
    /// Another connection can take its place.
    Hangup(Hangup),
    /// The stream cannot go on, for this cause.
    Fatal(String),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum State {
    Down,
    Attached,
    /// This end has told its position, and has heard this many bytes of the peer's.
    Told([u8; POSITION_LEN], usize),
    Up,
}

pub(crate) struct Stream<C> {
    state: State,
    connection: Option<C>,
    fault: Option<Fault>,
    backlog: Backlog,
    /// The position of the next byte to write.
    written: u64,
    /// What `written` was when the backlog was last trimmed.
    trimmed: u64,
    /// How many bytes have been taken from connections, with those in `saved`.
    received: u64,
    saved: VecDeque<u8>,
}

impl<C> Default for Stream<C> {
    fn default() -> Self {
        let (connection, fault, backlog, saved) = Default::default();
        let (written, trimmed, received) = (0, 0, 0);
        Self { state: State::Down, connection, fault, backlog, written, trimmed, received, saved }
    }
}

impl<C: Connection> Stream<C> {
    #[inline]
    pub fn is_up(&self) -> bool {
        matches!(self.state, State::Up)
    }

    /// Whether it has a connection, and reads nothing from it before a `resume`.
    pub fn is_held(&self) -> bool {
        self.state == State::Attached
    }

    pub fn connection(&self) -> Option<&C> {
        self.connection.as_ref()
    }

    pub fn connection_mut(&mut self) -> Option<&mut C> {
        self.connection.as_mut()
    }

    #[inline]
    pub fn has_fault(&self) -> bool {
        self.fault.is_some()
    }

    pub fn take_fault(&mut self) -> Option<Fault> {
        self.fault.take()
    }

    /// Whether bytes wait for room in the kernel, or for a connection.
    #[inline]
    pub fn is_blocked(&self) -> bool {
        self.written < self.backlog.end()
    }

    /// Whether the peer's kernel had all that was sent, at the last `trim`.
    pub fn is_acknowledged(&self) -> bool {
        self.backlog.start() == self.backlog.end()
    }

    /// Whether `read` has bytes that no connection will announce.
    #[inline]
    pub fn has_saved(&self) -> bool {
        !self.saved.is_empty()
    }

    /// What it holds beside the pool's buffers.
    pub fn reserved_bytes(&self) -> usize {
        2 * backlog::OWN_LEN + self.saved.capacity()
    }

    /// Goes over to `connection`, which carries nothing until `resume`. Take any fault before a `read`.
    pub fn attach(&mut self, connection: C, pool: &mut Pool) {
        self.detach(pool);
        (self.state, self.connection) = (State::Attached, Some(connection));
    }

    /// Exchanges positions as far as it can, and then sends what the peer lacks.
    pub fn resume(&mut self, pool: &mut Pool) {
        if let (State::Attached, Some(connection)) = (self.state, &self.connection) {
            // The connection has carried only its handshake, so these few bytes fit.
            match connection.write(&self.received.to_le_bytes()) {
                Ok(POSITION_LEN) => self.state = State::Told([0; POSITION_LEN], 0),
                outcome => self.hang_up(outcome.err().unwrap_or(Hangup::Closed), pool),
            }
        }
        match self.hear() {
            Ok(None) => {}
            Ok(Some(position)) => self.go_on_from(position, pool),
            Err(hangup) => self.hang_up(hangup, pool),
        }
    }

    /// Gives the peer's position, when its last byte comes.
    fn hear(&mut self) -> Result<Option<u64>, Hangup> {
        if let (State::Told(position, len), Some(connection)) = (&mut self.state, &self.connection)
        {
            while let count @ 1.. = connection.read(&mut position[*len..])? {
                *len += count;
                if *len == POSITION_LEN {
                    let position = u64::from_le_bytes(*position);
                    self.state = State::Up;
                    return Ok(Some(position));
                }
            }
        }
        Ok(None)
    }

    fn go_on_from(&mut self, position: u64, pool: &mut Pool) {
        let (start, end) = (self.backlog.start(), self.backlog.end());
        if !(start..=end).contains(&position) {
            let cause = format!(
                "after a reset it has {position} bytes, where {start} were acknowledged and {end} \
                 were sent (a proxy between ranks can cause this)"
            );
            return self.fail(Fault::Fatal(cause), pool);
        }
        self.backlog.forget(position, pool);
        (self.written, self.trimmed) = (position, position);
        self.push(pool);
    }

    /// Lets go of a connection that carries no more.
    #[cold]
    pub fn hang_up(&mut self, hangup: Hangup, pool: &mut Pool) {
        self.fail(Fault::Hangup(hangup), pool);
    }

    fn fail(&mut self, fault: Fault, pool: &mut Pool) {
        self.fault.get_or_insert(fault);
        self.detach(pool);
    }

    /// Ends the stream for a `cause` that makes what has arrived worthless.
    #[cold]
    pub fn reject(&mut self, cause: String, pool: &mut Pool) {
        self.state = State::Down;
        self.detach(pool);
        (self.saved, self.fault) = (VecDeque::new(), Some(Fault::Fatal(cause)));
    }

    /// Ends the stream. What has arrived can still be read, and a claim stays valid.
    pub fn close(&mut self, pool: &mut Pool) {
        self.detach(pool);
        self.written = self.backlog.end();
        self.backlog.forget(self.written, pool);
    }

    fn detach(&mut self, pool: &mut Pool) {
        self.trim(pool);
        self.backlog.copy_loans();
        if let Some(connection) = &self.connection {
            connection.shut();
        }
        // The peer may have heard this end's position, and sent frames behind its own.
        let _ = self.hear();
        let _ = self.save();
        if let Some(connection) = self.connection.take() {
            connection.reset();
        }
        (self.state, self.written) = (State::Down, self.backlog.start());
    }

    /// Moves what has arrived out of the connection, and so makes room for what the peer's kernel
    /// still holds. Returns whether there was anything.
    pub fn save(&mut self) -> Result<bool, Hangup> {
        let (State::Up, Some(connection)) = (self.state, &self.connection) else {
            return Ok(false);
        };
        let (mut piece, before) = ([0; 16 << 10], self.received);
        while let count @ 1.. = connection.read(&mut piece)? {
            if self.saved.len() + count > MAX_SAVED_LEN {
                let cause = format!("over {MAX_SAVED_LEN} of its bytes were left unread");
                (self.state, self.fault) = (State::Down, Some(Fault::Fatal(cause)));
                break;
            }
            self.saved.extend(&piece[..count]);
            self.received += count as u64;
        }
        Ok(self.received > before)
    }

    /// Reads the next bytes, if any have arrived. Call `settle` next.
    #[inline]
    pub fn read(&mut self, into: &mut [u8]) -> usize {
        let filled = if self.has_saved() { self.read_saved(into) } else { 0 };
        let (State::Up, Some(connection), rest @ [_, ..]) =
            (self.state, &self.connection, &mut into[filled..])
        else {
            return filled;
        };
        let count = connection.read(rest).unwrap_or_else(|hangup| {
            self.fault.get_or_insert(Fault::Hangup(hangup));
            0
        });
        self.received += count as u64;
        filled + count
    }

    /// Lets go of a connection that `read` has found to have failed.
    #[inline]
    pub fn settle(&mut self, pool: &mut Pool) {
        if self.has_fault() {
            self.detach(pool);
        }
    }

    #[cold]
    fn read_saved(&mut self, into: &mut [u8]) -> usize {
        let count = into.len().min(self.saved.len());
        self.saved.read_exact(&mut into[..count]).expect("it holds this many");
        if self.saved.is_empty() {
            self.saved = VecDeque::new();
        }
        count
    }

    /// Sends a frame, and returns whether it has taken the `loan` of its payload. The stream must be
    /// up, and not blocked.
    #[inline]
    pub fn send(&mut self, header: &Header, payload: &[u8], loan: Loan, pool: &mut Pool) -> bool {
        let len = payload.len();
        let parts = [&frame::encode(header, len), payload, frame::padding(len)];
        self.backlog.drop_claim(pool);
        let Some(connection) = self.connection.as_ref().filter(|_| len > CONTIGUOUS_LEN) else {
            self.make_room(len, pool);
            self.backlog.append(parts, None, pool);
            self.push(pool);
            return false;
        };
        // The frame leaves before it is copied, and what is acknowledged by then needs no copy.
        let outcome = connection.write_parts(&parts.map(IoSlice::new));
        self.written += outcome.unwrap_or(0) as u64;
        self.make_room(len, pool);
        // A loan pays only in a run of frames, which are full. The sender of a lone one would just
        // wait for it, and might meanwhile read a reply whose receive is not yet posted.
        let is_lent = len == MAX_PAYLOAD && outcome == Ok(wire_len(len));
        self.backlog.append(parts, is_lent.then_some(loan), pool);
        if let Err(hangup) = outcome {
            self.hang_up(hangup, pool);
        }
        is_lent
    }

    #[inline]
    pub fn has_loans(&self) -> bool {
        self.backlog.has_loans()
    }

    /// Ends the oldest loan, if its payload was acknowledged at the last `trim` or `may_copy`.
    pub fn end_loan(&mut self, may_copy: bool) -> Option<Ticket> {
        self.backlog.end_loan(may_copy)
    }

    /// Ends the loan with this ticket, if there is one.
    pub fn end_loan_of(&mut self, ticket: Ticket) {
        self.backlog.end_loan_of(ticket);
    }

    /// Lends room for a payload, where it is then kept.
    #[inline]
    pub fn claim(&mut self, len: usize, pool: &mut Pool) -> NonNull<u8> {
        self.make_room(len, pool);
        self.backlog.claim(len, pool)
    }

    /// Sends the payload that `claim` lent room for, now or on the next connection.
    #[inline]
    pub fn commit(&mut self, header: &Header, pool: &mut Pool) {
        self.backlog.commit(header);
        self.push(pool);
    }

    /// Ends the claim, if there is one.
    #[inline]
    pub fn drop_claim(&mut self, pool: &mut Pool) {
        self.backlog.drop_claim(pool);
    }

    /// Writes as much of what waits as fits.
    #[inline]
    pub fn push(&mut self, pool: &mut Pool) {
        while self.is_blocked()
            && let (State::Up, Some(connection)) = (self.state, &self.connection)
        {
            let bytes = self.backlog.bytes_at(self.written);
            match connection.write(bytes) {
                Ok(count) if count == bytes.len() => self.written += count as u64,
                Ok(count) => return self.written += count as u64,
                Err(hangup) => return self.hang_up(hangup, pool),
            }
        }
    }

    #[inline]
    fn make_room(&mut self, len: usize, pool: &mut Pool) {
        if !self.backlog.has_room(wire_len(len)) || self.written - self.trimmed >= TRIM_LEN {
            self.trim(pool);
        }
    }

    /// Trims, if that may let it give back a buffer of the pool or a loan.
    #[inline]
    pub fn give_back(&mut self, pool: &mut Pool) {
        if self.backlog.has_borrowed() || self.has_loans() {
            self.trim(pool);
        }
    }

    /// Forgets what the peer's kernel has acknowledged.
    pub fn trim(&mut self, pool: &mut Pool) {
        if let (State::Up, Some(connection)) = (self.state, &self.connection)
            && self.written > self.backlog.start()
        {
            self.backlog.forget(self.written.saturating_sub(connection.unacknowledged()), pool);
            self.trimmed = self.written;
        }
    }
}
