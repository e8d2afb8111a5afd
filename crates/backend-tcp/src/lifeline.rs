//! A link's idle connection, whose orderly close is proof that the peer has left the job.
//!
//! The kernel sends that FIN when a process ends, and never queues it behind frames. A rank that
//! stays in the job resets a lifeline that it gives up, or first sends a byte that voids the proof.
//! A proxy sends FINs of its own, so a lifeline that passes one proves nothing.

use crate::connect::Connected;
use crate::connection::{Connection, Hangup};
use crate::liveness::KeepAlive;
use crate::socket::Socket;

/// The sender may go on without the receiver.
const SHUN: u8 = 1;
/// The sender has ended the link.
const ABORT: u8 = 2;

/// How a lifeline has ended.
pub(crate) enum End {
    /// The peer has left the job.
    Closed,
    Aborted,
    /// That proves nothing.
    Broken,
}

#[derive(Default)]
pub(crate) struct Lifeline {
    socket: Option<Socket>,
    is_shunned: bool,
    is_proxied: bool,
    is_closed_by_proxy: bool,
}

impl Lifeline {
    pub fn socket(&self) -> Option<&Socket> {
        self.socket.as_ref()
    }

    /// Whether the peer has said that its end is no proof.
    pub fn is_shunned(&self) -> bool {
        self.is_shunned
    }

    /// Whether a proxy has closed it, as it would at the peer's end or for reasons of its own.
    pub fn is_closed_by_proxy(&self) -> bool {
        self.is_closed_by_proxy
    }

    pub fn attach(&mut self, Connected { socket, theirs, is_proxied }: Connected) {
        self.give_up();
        self.socket = Some(socket);
        self.is_shunned |= theirs.is_shunning;
        (self.is_proxied, self.is_closed_by_proxy) = (is_proxied, false);
    }

    /// Reads what has come, and lets go of the connection if it has ended.
    pub fn check(&mut self) -> Option<End> {
        let mut bytes = [0; 8];
        let end = loop {
            match self.socket.as_ref()?.read(&mut bytes) {
                Ok(0) => return None,
                Ok(1) if bytes[0] == SHUN => self.is_shunned = true,
                // A peer shuns only once, so anything else ends with `ABORT`.
                Ok(_) => break End::Aborted,
                Err(Hangup::Closed) if self.is_proxied => {
                    self.is_closed_by_proxy = true;
                    break End::Broken;
                }
                Err(Hangup::Closed) => break End::Closed,
                Err(Hangup::Failed(_)) => break End::Broken,
            }
        };
        self.give_up();
        Some(end)
    }

    /// Must be called once at most.
    pub fn shun(&mut self) {
        self.say(SHUN);
    }

    /// Tells the peer that the link has ended. The kernel goes on trying after the close.
    pub fn abort(&mut self) {
        self.say(ABORT);
        self.close();
    }

    /// A failure only delays the news of a lifeline that is broken already.
    pub fn keep_alive(&self, keep_alive: KeepAlive) {
        let _ = self.socket.as_ref().map(|socket| keep_alive.apply(socket));
    }

    fn close(&mut self) {
        if let Some(socket) = self.socket.take() {
            // With a byte unread, the close would be a reset.
            let _ = socket.read(&mut [0; 8]);
        }
    }

    fn say(&mut self, byte: u8) {
        // A failed write takes the socket's error, and the next read would look like a FIN.
        if self.socket.as_ref().is_some_and(|socket| socket.write(&[byte]) != Ok(1)) {
            self.give_up();
        }
    }

    fn give_up(&mut self) {
        self.socket.take().inspect(Socket::reset);
    }
}

impl Drop for Lifeline {
    fn drop(&mut self) {
        self.close();
    }
}
