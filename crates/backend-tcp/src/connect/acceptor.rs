//! Accepts connections, and holds a bounded number of them until they prove themselves.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use allfold_transport_core::JobKey;
use allfold_transport_core::process::CloseOnFork;
use rustix::event::epoll::EventFlags;
use rustix::io::{self, Errno};

use super::pending::PendingConnection;
use super::{FIRST_PENDING, LISTENER};
use crate::handshake::{Handshake, Member};
use crate::socket::{self, Poller, Socket};

/// The most handshakes held at once. Others wait in the kernel's queue, where they cost no
/// descriptor.
const MAX_PENDING: usize = 128;

/// How long a peer has to prove itself.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// How long it has while another waits for its place.
const HANDSHAKE_TIMEOUT_WHEN_FULL: Duration = Duration::from_millis(500);

/// How long the listener is left alone when no connection can be taken from it.
const PAUSE: Duration = Duration::from_millis(20);

pub(super) struct Acceptor {
    member: Member,
    listener: Socket,
    /// By token, and so oldest first.
    pending: BTreeMap<u64, PendingConnection>,
    next_token: u64,
    paused_until: Option<Instant>,
    /// The last accept failed, and that was logged.
    is_failing: bool,
}

impl Acceptor {
    pub fn new(listener: CloseOnFork, member: Member, poller: &Poller) -> io::Result<Self> {
        Ok(Self {
            member,
            listener: Socket::new(listener, poller, LISTENER)?,
            pending: BTreeMap::new(),
            next_token: FIRST_PENDING,
            paused_until: None,
            is_failing: false,
        })
    }

    /// Accepts the connections that wait, but not so many that a flood could keep this rank here.
    pub fn accept(&mut self, poller: &Poller, now: Instant) {
        let mut is_stuck =
            self.pending.len() >= MAX_PENDING && !self.evict(HANDSHAKE_TIMEOUT_WHEN_FULL, now);
        for _ in self.pending.len()..MAX_PENDING {
            let token = self.next_token;
            match socket::accept(&self.listener).and_then(|fd| Socket::new(fd, poller, token)) {
                Ok(socket) => {
                    let Ok(dialler_port) = socket.peer_port() else { continue };
                    let handshake = Handshake::listen(self.member, JobKey::random().0);
                    let pending =
                        PendingConnection { socket, handshake, dialler_port, started: now };
                    self.pending.insert(token, pending);
                    self.next_token += 1;
                    self.is_failing = false;
                }
                Err(Errno::AGAIN) => break,
                Err(Errno::CONNABORTED) => {}
                Err(error) => {
                    if !std::mem::replace(&mut self.is_failing, true) {
                        tracing::warn!(rank = self.member.me.0, %error, "cannot accept for now");
                    }
                    is_stuck = !self.evict(HANDSHAKE_TIMEOUT_WHEN_FULL, now);
                    break;
                }
            }
        }
        // The listener stays readable, and would wake a sleeper again at once.
        if is_stuck && self.listener.watch(EventFlags::empty()).is_ok() {
            self.paused_until = Some(now + PAUSE);
        }
    }

    /// Advances one handshake, and hands it over if its peer has proved itself.
    pub fn advance(&mut self, token: u64) -> Option<PendingConnection> {
        let pending = self.pending.get_mut(&token)?;
        if let Err(failure) = pending.advance() {
            tracing::debug!(rank = self.member.me.0, %failure, "dropped a caller");
            self.pending.remove(&token);
            return None;
        }
        pending.handshake.peer().and_then(|_| self.pending.remove(&token))
    }

    /// When `expire` has work.
    pub fn deadline(&self) -> Option<Instant> {
        let oldest =
            self.pending.values().next().map(|pending| pending.started + HANDSHAKE_TIMEOUT);
        oldest.into_iter().chain(self.paused_until).min()
    }

    pub fn expire(&mut self, now: Instant) {
        while self.evict(HANDSHAKE_TIMEOUT, now) {}
        if self.paused_until.is_some_and(|until| until <= now) {
            self.paused_until = self.listener.watch(EventFlags::IN).err().map(|_| now + PAUSE);
        }
    }

    /// Drops the oldest connection, if it has had `timeout`.
    fn evict(&mut self, timeout: Duration, now: Instant) -> bool {
        let oldest =
            self.pending.first_entry().filter(|oldest| oldest.get().started + timeout <= now);
        oldest.map(|oldest| oldest.remove()).is_some()
    }
}
