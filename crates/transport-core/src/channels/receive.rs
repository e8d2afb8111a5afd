//! Taking frames off the links: credit, control messages, and data that is in the way.

use std::ops::Range;

use super::{
    CONTINUED, CONTROL, CREDIT_ONLY, Channel, Channels, MAX_CONTROL_BYTES, Message, News, Signal,
};
use crate::{Event, Frame, Header, Peer};

/// The most frames taken off one live link at a time, so that a fast sender cannot hold us here.
const FRAMES_PER_VISIT: usize = 256;
/// More than a link can hold when it ends. A transport that never runs dry cannot hold us either.
const LAST_FRAMES: usize = 1 << 20;

impl Channels {
    /// Consumes credit and control frames up to the link's first data frame, and returns that.
    fn first_data(&mut self, link: u32) -> Option<Frame> {
        self.first_data_within(link, &mut (0..FRAMES_PER_VISIT))
    }

    /// As `first_data`, but it looks at a frame only for each number that it takes from `budget`.
    fn first_data_within(&mut self, link: u32, budget: &mut Range<usize>) -> Option<Frame> {
        let peer = self.links[link as usize].peer;
        for _ in budget {
            let frame = self.transport.peek(peer, 0);
            self.links[link as usize].parked = frame.is_some();
            let frame = frame?;
            self.links[link as usize].has_spoken = true;
            if frame.header.channel == CONTROL {
                // SAFETY: the frame is lent until the release below.
                self.handle_control(link, unsafe { frame.bytes() }, frame.header.stamp);
            } else if frame.header.flow & CREDIT_ONLY != 0 {
                self.handle_signal(peer, &frame.header);
            } else if let Some(channel) = self.accept_channel(peer, frame.header.channel) {
                let state = &mut self.channels[channel.0 as usize];
                if state.key % 2 == 1 && !std::mem::replace(&mut state.is_arrival_reported, true) {
                    self.news.push_back(News::Arrival(state.key, peer));
                }
                return Some(frame);
            }
            self.transport.release(peer);
        }
        (self.links[link as usize].parked, self.is_dirty) = (false, true);
        None
    }

    fn handle_control(&mut self, link: u32, part: &[u8], stamp: u64) {
        let link = &mut self.links[link as usize];
        if link.control.len() + part.len() > MAX_CONTROL_BYTES {
            return self.transport.abort(link.peer, "it sent an oversized control message");
        }
        link.control.extend_from_slice(part);
        if stamp != CONTINUED {
            self.news.push_back(News::Control(link.peer, std::mem::take(&mut link.control)));
        }
    }

    /// The channel that `peer` sends on. If this end has closed it, `peer` is told so instead.
    fn accept_channel(&mut self, peer: Peer, key: u64) -> Option<Channel> {
        if !self.by_name.contains_key(&(key, peer)) && self.is_closed(key) {
            self.signal(peer, key, Signal::Close);
            return None;
        }
        Some(self.find_or_add(key, peer))
    }

    fn handle_signal(&mut self, peer: Peer, &Header { channel: key, stamp, flow }: &Header) {
        if stamp == Signal::Open as u64 {
            self.accept_channel(peer, key);
        } else if stamp == Signal::Close as u64 && !self.is_closed(key) {
            let channel = self.find_or_add(key, peer);
            self.channels[channel.0 as usize].closed_by_peer = true;
        } else if let Some(channel) = self.by_name.get(&(key, peer)) {
            let state = &mut self.channels[channel.0 as usize];
            state.spent = state.spent.saturating_sub(flow & !CREDIT_ONLY);
            self.is_dirty = true;
        }
    }

    /// Queues the link's first data frame as unexpected. Returns whether there was one.
    fn queue_one(&mut self, link: u32) -> bool {
        self.first_data(link).map(|frame| self.queue_frame(link, frame)).is_some()
    }

    /// Takes up to `most` frames off the link.
    fn queue_all(&mut self, link: u32, most: usize) {
        let mut budget = 0..most;
        while let Some(frame) = self.first_data_within(link, &mut budget) {
            self.queue_frame(link, frame);
        }
    }

    fn queue_frame(&mut self, link: u32, frame: Frame) {
        let peer = self.links[link as usize].peer;
        let channel = self.find_or_add(frame.header.channel, peer);
        let state = &mut self.channels[channel.0 as usize];
        state.spent = state.spent.saturating_sub(frame.header.flow);
        let is_blank = self.transport.dummy_payload() == Some(frame.payload);
        // SAFETY: the frame is lent until the release below.
        let payload = unsafe { frame.bytes() };
        self.unexpected.push(&mut state.queued, frame.header.stamp, payload, is_blank);
        self.transport.release(peer);
        self.links[link as usize].parked = false;
    }

    #[inline(never)]
    pub(super) fn peek_further(&mut self, channel: Channel) -> Option<Message> {
        let state = &self.channels[channel.0 as usize];
        if !state.queued.is_empty() {
            return self.unexpected.front(&state.queued, &*self.transport);
        }
        let link = state.link;
        let Frame { header, payload, len } = self.first_data(link)?;
        let state = &mut self.channels[channel.0 as usize];
        if header.channel == state.key {
            state.peeked_credit = header.flow;
            return Some(Message { stamp: header.stamp, payload, len });
        }
        self.note_blocked(link);
        None
    }

    #[inline(never)]
    pub(super) fn look_for_credit(&mut self, channel: Channel) {
        let link = self.channels[channel.0 as usize].link;
        if self.first_data(link).is_some() {
            self.note_blocked(link);
        }
    }

    fn note_blocked(&mut self, link: u32) {
        if !self.blocked.contains(&link) {
            self.blocked.push(link);
        }
    }

    /// Call this after each pass over the readers. If the pass was `idle`, the frames that blocked
    /// them are queued as unexpected. Returns whether that, or news, makes another pass worthwhile.
    #[inline]
    pub fn clear_blocked_links(&mut self, idle: bool) -> bool {
        // One channel may have read the credit of another that had already run.
        let mut changed = std::mem::take(&mut self.is_dirty) || !self.news.is_empty();
        while let Some(link) = self.blocked.pop() {
            changed |= idle && self.queue_one(link);
        }
        changed
    }

    /// Whether a frame sits unread at the head of a link, hiding all behind it.
    pub fn has_parked_frames(&self) -> bool {
        self.links.iter().any(|link| link.parked)
    }

    /// Whether a link has had no room since the last poll.
    pub fn is_congested(&self) -> bool {
        self.congested
    }

    /// Whether a send waits for a completion that only `poll` can see.
    #[inline]
    pub fn has_pending_sends(&self) -> bool {
        !self.pending_sends.is_empty()
    }

    /// Queues the frames of every parked link, which gives their senders room again.
    pub fn unpark(&mut self) {
        for link in 0..self.links.len() as u32 {
            if self.links[link as usize].parked {
                self.queue_all(link, FRAMES_PER_VISIT);
            }
        }
    }

    /// Polls the transport.
    pub fn poll(&mut self) {
        self.congested = false;
        let mut events = std::mem::take(&mut self.events);
        self.transport.poll(&mut events);
        for event in events.drain(..) {
            match event {
                Event::Readable(peer) => {
                    let link = self.link(peer);
                    self.first_data(link);
                }
                Event::SourceFree(ticket) => self.pending_sends.retain(|send| send.0 != ticket),
                Event::Lost { peer, cause, hung_up } => {
                    let link = self.link(peer);
                    self.queue_all(link, LAST_FRAMES);
                    let link = &mut self.links[link as usize];
                    (link.lost, link.hung_up) = (Some(cause), hung_up);
                    let ended = self.pending_sends.extract_if(.., |send| send.1 == peer);
                    self.cancelled_tickets.extend(ended.map(|send| send.0));
                    self.lost_peers.push(peer);
                    self.news.push_back(News::Lost(peer));
                }
                Event::Interrupted { .. } | Event::Resumed(_) | Event::Notice(_) => {
                    self.news.push_back(News::Outage(event))
                }
            }
        }
        self.events = events;
    }
}
