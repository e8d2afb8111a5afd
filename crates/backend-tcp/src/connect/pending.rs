//! A socket whose handshake is under way.

use std::fmt;
use std::time::Instant;

use rustix::event::epoll::EventFlags;

use super::outcome::Connected;
use crate::connection::{Connection, Hangup};
use crate::handshake::{Handshake, Hello, Refusal, Terms};
use crate::socket::Socket;

pub(super) enum Failure {
    Hangup(Hangup),
    Refused(Refusal),
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Hangup(Hangup::Failed(error)) => error.fmt(f),
            Self::Hangup(hangup) => hangup.fmt(f),
            Self::Refused(refusal) => refusal.fmt(f),
        }
    }
}

pub(super) struct PendingConnection {
    pub socket: Socket,
    pub handshake: Handshake,
    /// As this side sees it.
    pub dialler_port: u16,
    pub started: Instant,
}

impl PendingConnection {
    /// Writes and reads as far as the socket allows.
    pub fn advance(&mut self) -> Result<(), Failure> {
        while self.write().map_err(Failure::Hangup)? && self.handshake.wanted() > 0 {
            let into = &mut [0; Hello::LEN][..self.handshake.wanted()];
            let count = self.socket.read(into).map_err(Failure::Hangup)?;
            if count == 0 {
                break;
            }
            if let Err(refusal) = self.handshake.receive(&into[..count]) {
                // The other side is told why, if it still listens.
                let _ = self.write();
                return Err(Failure::Refused(refusal));
            }
        }
        Ok(())
    }

    /// Gives an authenticated dialler its answer. Returns the connection if it is now their link's.
    pub fn conclude(mut self, terms: Option<Terms>) -> Option<Connected> {
        self.handshake.give_verdict(terms);
        // The socket's buffer has held fewer than a hundred bytes, so the verdict fits.
        if self.write() != Ok(true) {
            // The dialler may have its verdict even so, and must not see a lifeline close.
            self.socket.reset();
            return None;
        }
        terms.and_then(|_| self.into_connected())
    }

    /// `None` unless the peer has proved itself.
    pub fn into_connected(self) -> Option<Connected> {
        let (_, theirs) = self.handshake.peer()?;
        let is_proxied = theirs.dialler_port != self.dialler_port;
        Some(Connected { socket: self.socket, theirs, is_proxied })
    }

    /// Whether all output is written.
    fn write(&mut self) -> Result<bool, Hangup> {
        let output = self.handshake.output();
        if !output.is_empty() {
            let count = self.socket.write(output)?;
            output.drain(..count);
        }
        self.socket.watch(if output.is_empty() { EventFlags::IN } else { EventFlags::OUT })?;
        Ok(output.is_empty())
    }
}
