//! Opening and closing channels, and learning that the far end has closed.
//!
//! A channel exists from when either end first uses it, so frames wait for a key that is not yet
//! open here. Closing sends a close message to each peer, and so does any later frame for that key.

use super::{CONTROL, Channel, ChannelState, Channels, LinkState, Signal, credit_limit_for};
use crate::Peer;

impl Channels {
    /// Opens a channel, or finds it. Both ends give the same `frames` and `max_payload`: the
    /// channel has credit for [`GUARANTEED_FRAMES`](super::GUARANTEED_FRAMES)
    /// times `frames` frames of that length.
    pub fn open(&mut self, key: u64, peer: Peer, frames: usize, max_payload: usize) -> Channel {
        assert_ne!(key, CONTROL);
        let channel = self.find_or_add(key, peer);
        self.channels[channel.0 as usize].credit_limit = credit_limit_for(frames, max_payload);
        channel
    }

    /// Ends every channel with this key for good, and drops their unexpected frames.
    pub fn close(&mut self, key: u64) {
        self.closed.insert(key);
        for channel in self.by_key.remove(&key).unwrap_or_default() {
            let state = &mut self.channels[channel.0 as usize];
            while !state.queued.is_empty() {
                self.unexpected.pop(&mut state.queued);
            }
            (state.key, state.credit_limit, state.owed) = (CONTROL, 0, 0);
            let peer = state.peer;
            if !state.closed_by_peer {
                self.signal(peer, key, Signal::Close);
            }
            self.by_name.remove(&(key, peer));
            self.vacant.push(channel);
        }
    }

    /// Whether this key has been closed here. Of keys far apart, only the last 1,024 are sure to be
    /// remembered.
    pub fn is_closed(&self, key: u64) -> bool {
        self.closed.contains(key)
    }

    /// The far ends of the channels with this key, in the order of their first use.
    pub fn peers_of(&self, key: u64) -> Vec<Peer> {
        self.by_key.get(&key).into_iter().flatten().map(|&channel| self.peer(channel)).collect()
    }

    /// Makes sure that the far end will say when it closes the channel, or that it has.
    pub fn watch(&mut self, channel: Channel) {
        let state = &mut self.channels[channel.0 as usize];
        if !std::mem::replace(&mut state.watched, true) {
            let (peer, key) = (state.peer, state.key);
            self.signal(peer, key, Signal::Open);
        }
    }

    /// Why nothing more will come on `channel`, if that is so. What came before can still be read.
    #[inline]
    pub fn close_reason(&self, channel: Channel) -> Option<&str> {
        let state = &self.channels[channel.0 as usize];
        let lost = self.links[state.link as usize].lost.as_deref();
        lost.or(state.closed_by_peer.then_some("it closed the group"))
    }

    /// Whether the far end of `channel` has closed it or ended, and is not just out of reach.
    pub fn has_left(&self, channel: Channel) -> bool {
        let state = &self.channels[channel.0 as usize];
        state.closed_by_peer || self.links[state.link as usize].hung_up
    }

    /// Whether the far end has closed `channel`, whatever has become of the link since.
    pub fn was_closed(&self, channel: Channel) -> bool {
        self.channels[channel.0 as usize].closed_by_peer
    }

    /// Whether the link to `peer` has ended.
    pub fn is_lost(&self, peer: Peer) -> bool {
        self.link_of.get(&peer).is_some_and(|&link| self.links[link as usize].lost.is_some())
    }

    /// The peers that have been heard from or spoken to.
    pub fn peers(&self) -> impl Iterator<Item = Peer> {
        self.links.iter().map(|link| link.peer)
    }

    /// Those whose links have ended.
    pub fn lost_peers(&self) -> &[Peer] {
        &self.lost_peers
    }

    /// Whether the link to `peer` has ended with proof that it has left the job.
    pub fn has_hung_up(&self, peer: Peer) -> bool {
        self.link_of.get(&peer).is_some_and(|&link| self.links[link as usize].hung_up)
    }

    /// Whether any frame has come from `peer`.
    pub fn has_spoken(&self, peer: Peer) -> bool {
        self.link_of.get(&peer).is_some_and(|&link| self.links[link as usize].has_spoken)
    }

    pub(super) fn find_or_add(&mut self, key: u64, peer: Peer) -> Channel {
        if let Some(&channel) = self.by_name.get(&(key, peer)) {
            return channel;
        }
        let state = ChannelState { key, peer, link: self.link(peer), ..ChannelState::default() };
        let channel = self.vacant.pop().unwrap_or(Channel(self.channels.len() as u32));
        match self.channels.get_mut(channel.0 as usize) {
            Some(vacant) => *vacant = state,
            None => self.channels.push(state),
        }
        self.by_name.insert((key, peer), channel);
        self.by_key.entry(key).or_default().push(channel);
        channel
    }

    pub(super) fn link(&mut self, peer: Peer) -> u32 {
        *self.link_of.entry(peer).or_insert_with(|| {
            self.links.push(LinkState { peer, ..LinkState::default() });
            self.links.len() as u32 - 1
        })
    }
}
