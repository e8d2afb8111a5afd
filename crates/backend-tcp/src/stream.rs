//! One proven connection without frames, for a caller that reads straight into its own memory.
//!
//! It has the dial, the handshake and the liveness check of a link. Nothing here blocks or sleeps.

use std::io::IoSlice;
use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use allfold_transport_core::{Error, ErrorKind, JobKey, Peer, Result};
use rustix::io::Errno;

use crate::TcpEndpoint;
use crate::connect::{Connector, Dial};
use crate::handshake::Member;
use crate::liveness::{self, CHECK_PERIOD};
use crate::socket::{Hangup, Loss, Poller, Socket};

const LISTENER: Peer = Peer(0);
const CALLER: Peer = Peer(1);

/// Waits for one caller that knows a key, and drops all others.
pub struct Listener(Connector);

impl Listener {
    /// Answers the callers of `endpoint`.
    pub fn new(endpoint: TcpEndpoint, key: JobKey) -> Result<Self> {
        let member = Member { me: LISTENER, size: 2, key };
        Connector::new(endpoint.listener, member, Box::new(|_| vec![])).map(Self).map_err(refused)
    }

    /// Gives the stream once, when its caller has proved itself.
    pub fn advance(&mut self) -> Result<Option<Stream>> {
        self.0.advance().pop().map(|(_, outcome)| Stream::new(outcome)).transpose()
    }
}

/// Calls a [`Listener`].
pub struct Caller(Dial, Poller);

impl Caller {
    /// `addresses` has the best first.
    pub fn new(addresses: Vec<SocketAddr>, key: JobKey) -> Result<Self> {
        let member = Member { me: CALLER, size: 2, key };
        let dial = Dial::new(member, LISTENER, addresses, Instant::now());
        Ok(Self(dial, Poller::new().map_err(refused)?))
    }

    /// Gives the stream once, when the listener has proved itself.
    pub fn advance(&mut self) -> Result<Option<Stream>> {
        self.0.advance(&self.1, Instant::now()).map(Stream::new).transpose()
    }
}

/// Its errors are [`ErrorKind::PeerLost`]. If it has no unread input when it is dropped or its
/// process ends, all that was written still arrives.
pub struct Stream {
    socket: Socket,
    next_check: Instant,
}

impl Stream {
    fn new(outcome: Result<Socket, Loss>) -> Result<Self> {
        let mut socket = outcome.map_err(|loss| lost(loss.cause))?;
        socket.leave().and_then(|()| liveness::keep_alive(&socket)).map_err(refused)?;
        Ok(Self { socket, next_check: Instant::now() + CHECK_PERIOD })
    }

    /// The address at which the peer sees this end.
    pub fn own_ip(&self) -> Result<IpAddr> {
        let address = rustix::net::getsockname(&self.socket).and_then(SocketAddr::try_from);
        Ok(address.map_err(refused)?.ip())
    }

    /// Reads what has arrived, which may be nothing. `into` must not be empty.
    #[inline]
    pub fn read(&mut self, into: &mut [u8]) -> Result<usize> {
        self.judge(self.socket.read(into))
    }

    /// Writes what fits, which may be nothing.
    #[inline]
    pub fn write(&mut self, parts: &[IoSlice<'_>]) -> Result<usize> {
        self.judge(match parts {
            [only] => self.socket.write(only),
            _ => self.socket.write_parts(parts),
        })
    }

    #[inline]
    fn judge(&mut self, outcome: Result<usize, Hangup>) -> Result<usize> {
        let count = outcome.map_err(|hangup| lost(hangup.to_string()))?;
        if count == 0 && Instant::now() >= self.next_check {
            if liveness::is_dead(&self.socket) {
                return Err(lost(liveness::silence()));
            }
            self.next_check = Instant::now() + CHECK_PERIOD;
        }
        Ok(count)
    }
}

fn lost(cause: String) -> Error {
    Error::new(ErrorKind::PeerLost, cause)
}

fn refused(error: Errno) -> Error {
    Error::new(ErrorKind::Unavailable, format!("cannot set up a TCP connection: {error}"))
}
