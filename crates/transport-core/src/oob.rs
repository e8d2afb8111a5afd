//! The out-of-band channel of verbs and UCX: messages over a second transport, which is TCP.
//!
//! It carries the addresses that a link needs to connect. It then stays open, because the kernel
//! reports the end of a peer's process sooner and more surely than a NIC or UCX does.

use std::task::Waker;

use crate::transport::send_copy;
use crate::{Arm, Event, Header, Peer, Transport};

/// What comes from a peer.
#[derive(Debug, PartialEq, Eq)]
pub enum OobEvent {
    /// A message's kind and payload.
    Message(u64, Vec<u8>),
    /// The peer is alive, and has ended the link for this cause.
    Failed(String),
    /// The connection has ended, with the cause and `hung_up` of [`Event::Lost`].
    Lost(String, bool),
    /// The connection is [`Event::Interrupted`], or has [`Event::Resumed`].
    Outage(Event),
}

/// Ordered messages to each peer. None is refused: those that have no room are queued.
pub struct OobChannel {
    transport: Box<dyn Transport>,
    failure_kind: u64,
    queued: Vec<(Peer, u64, Vec<u8>)>,
    is_armed: bool,
}

impl OobChannel {
    /// `failure_kind` is the kind of message that the channel keeps for [`OobEvent::Failed`].
    pub fn new(transport: Box<dyn Transport>, failure_kind: u64) -> Self {
        Self { transport, failure_kind, queued: Vec::new(), is_armed: false }
    }

    /// Sends a message that fits one frame, and connects if need be.
    pub fn send(&mut self, peer: Peer, kind: u64, payload: &[u8]) {
        self.queued.push((peer, kind, payload.to_vec()));
        self.send_queued(Some(peer));
    }

    fn send_queued(&mut self, only: Option<Peer>) {
        let mut full = Vec::new();
        self.queued.retain(|&(peer, stamp, ref payload)| {
            if only.is_some_and(|only| only != peer) || full.contains(&peer) {
                return true;
            }
            let header = Header { stamp, ..Header::default() };
            let is_kept = !send_copy(&mut *self.transport, peer, &header, payload);
            full.extend(is_kept.then_some(peer));
            is_kept
        });
        self.transport.flush();
        self.is_armed = false;
    }

    /// Ends the connection, and first tells the peer of this end's `failure` if there is room.
    /// A peer that is not told hears only that the link has ended.
    pub fn close(&mut self, peer: Peer, failure: Option<&str>) {
        self.queued.retain(|&(to, ..)| to != peer);
        if let Some(cause) = failure.map(str::as_bytes) {
            let len = cause.len().min(self.transport.link(peer).max_payload);
            self.send(peer, self.failure_kind, &cause[..len]);
            self.queued.retain(|&(to, ..)| to != peer);
        }
        self.transport.abort(peer, "its link has ended");
        self.is_armed = false;
    }

    /// As [`Transport::shun`].
    pub fn shun(&mut self, peer: Peer) {
        self.transport.shun(peer);
        self.is_armed = false;
    }

    /// The next message from `peer`. It also advances that one connection, without a poll.
    pub fn receive(&mut self, peer: Peer) -> Option<OobEvent> {
        let event = self.transport.peek(peer, 0).map(|frame| {
            // SAFETY: the frame is lent until the release below.
            let payload = unsafe { frame.bytes() };
            let event = if frame.header.stamp == self.failure_kind {
                OobEvent::Failed(String::from_utf8_lossy(payload).replace(char::is_control, " "))
            } else {
                OobEvent::Message(frame.header.stamp, payload.to_vec())
            };
            self.transport.release(peer);
            event
        });
        // The peek may have completed the connection.
        self.send_queued(Some(peer));
        event
    }

    /// Advances all connections, and returns what has come, in each peer's order.
    pub fn poll(&mut self) -> Vec<(Peer, OobEvent)> {
        let (mut events, mut received) = (Vec::new(), Vec::new());
        self.transport.poll(&mut events);
        for event in events {
            let (peer, loss) = match event {
                Event::Readable(peer) => (peer, None),
                Event::Lost { peer, cause, hung_up } => {
                    (peer, Some(OobEvent::Lost(cause, hung_up)))
                }
                Event::Interrupted { peer, .. } | Event::Resumed(peer) => {
                    (peer, Some(OobEvent::Outage(event)))
                }
                Event::SourceFree(_) | Event::Notice(_) => continue,
            };
            let messages = std::iter::from_fn(|| self.receive(peer));
            received.extend(messages.chain(loss).map(|event| (peer, event)));
        }
        self.send_queued(None);
        received
    }

    /// Has the descriptor become readable when a poll is needed. Returns false if one is now.
    pub fn arm(&mut self) -> bool {
        self.is_armed = self.transport.arm(Waker::noop()) == Arm::Armed;
        self.is_armed
    }

    /// Whether it has had no work since `arm`. If it has, the descriptor may not tell of that.
    #[inline]
    pub fn is_armed(&self) -> bool {
        self.is_armed
    }

    /// The transport that carries it.
    pub fn transport(&self) -> &dyn Transport {
        &*self.transport
    }
}
