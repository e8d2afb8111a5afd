//! Frames that wait for a flush: credit, signals and control messages.

use super::{CONTINUED, CONTROL, Channel, Channels, LinkState, Signal};
use crate::transport::send_copy;
use crate::{Header, Peer};

impl Channels {
    /// Queues a message of 1 to [`MAX_CONTROL_BYTES`](super::MAX_CONTROL_BYTES) bytes on the
    /// control channel.
    pub fn send_control(&mut self, peer: Peer, message: &[u8]) {
        self.link(peer);
        let mut parts = message.chunks(self.transport.link(peer).max_payload);
        while let Some(part) = parts.next() {
            let stamp = if parts.len() > 0 { CONTINUED } else { 0 };
            let header = Header { channel: CONTROL, stamp, flow: 0 };
            self.control_outbox.push_back((peer, header, part.to_vec()));
        }
    }

    pub(super) fn signal(&mut self, peer: Peer, key: u64, signal: Signal) {
        self.control_outbox.push_back((peer, signal.header(key, 0), Vec::new()));
    }

    /// Sends the credit and control messages that are due, and wakes the peers that wait.
    #[inline]
    pub fn flush(&mut self) {
        if self.has_queued() {
            self.send_queued();
        }
        self.flushed = self.transport.flush();
    }

    /// Whether the last `flush` left something that only further polling will send.
    #[inline]
    pub fn has_backlog(&self) -> bool {
        !self.flushed || self.has_queued()
    }

    /// Whether a control message has found no room on the link of `channel`, so that a frame might
    /// overtake it.
    pub fn holds_back_control(&self, channel: Channel) -> bool {
        self.full_links.contains(&self.channels[channel.0 as usize].link)
    }

    #[inline]
    fn has_queued(&self) -> bool {
        self.credit_due.len() | self.control_outbox.len() | self.full_links.len() != 0
    }

    #[inline(never)]
    fn send_queued(&mut self) {
        let Self { transport, channels, links, link_of, congested, .. } = self;
        self.credit_due.retain(|channel| {
            let state = &mut channels[channel.0 as usize];
            if state.owed == 0 || links[state.link as usize].lost.is_some() {
                return false;
            }
            let header = Signal::Credit.header(state.key, state.owed);
            let sent = send_copy(&mut **transport, state.peer, &header, &[]);
            state.owed = if sent { 0 } else { state.owed };
            !sent
        });
        self.full_links.retain(|&link| {
            let LinkState { peer, lost, held_back, .. } = &mut links[link as usize];
            while let Some((header, message)) = held_back.front()
                && (lost.is_some() || send_copy(&mut **transport, *peer, header, message))
            {
                held_back.pop_front();
            }
            !held_back.is_empty()
        });
        for (peer, header, message) in self.control_outbox.drain(..) {
            let link = link_of[&peer];
            let LinkState { lost, held_back, .. } = &mut links[link as usize];
            if held_back.is_empty() {
                if lost.is_some() || send_copy(&mut **transport, peer, &header, &message) {
                    continue;
                }
                self.full_links.push(link);
            }
            held_back.push_back((header, message));
        }
        *congested |= !self.credit_due.is_empty() || !self.full_links.is_empty();
    }

    /// Whether all that was sent would still arrive if this process ended now.
    pub fn is_drained(&mut self) -> bool {
        self.flush();
        self.full_links.is_empty() && self.transport.is_drained()
    }
}
