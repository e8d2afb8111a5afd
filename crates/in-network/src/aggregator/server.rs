//! One job's sessions at one aggregator.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::BorrowedFd;
use std::task::Waker;

use allfold_transport_core::{Arm, Channels, News, Peer, Transport};

use crate::aggregator::aggregation::Violation;
use crate::aggregator::quota_table::QuotaTable;
use crate::aggregator::session::Session;
use crate::protocol::{Grant, Message, Params, Refusal};

/// The most [`Params::frames`].
const MAX_FRAMES: u32 = 1024;
/// Of one job, with those that are still forming.
const MAX_SESSIONS: usize = 1 << 14;

/// What is above an aggregator.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Upstream {
    /// Nothing: it is the top.
    None,
    /// Its parent.
    Parent(Peer),
    /// A parent that it cannot reach.
    Lost,
}

/// Serves one job, whose ranks and child aggregators are the peers of its transport.
pub struct Server {
    channels: Channels,
    upstream: Upstream,
    quota_table: QuotaTable,
    job: u64,
    sessions: BTreeMap<u64, Session>,
    /// Those that have asked to join a session, and whose links have not ended.
    children: BTreeSet<Peer>,
}

impl Server {
    /// `job` differs from that of every other server with the same quota table.
    pub fn new(
        transport: Box<dyn Transport>,
        upstream: Upstream,
        quota_table: QuotaTable,
        job: u64,
    ) -> Self {
        let channels = Channels::new(transport);
        let (sessions, children) = Default::default();
        Self { channels, upstream, quota_table, job, sessions, children }
    }

    /// Does some of what can be done now, and returns whether there was anything.
    pub fn progress(&mut self) -> bool {
        self.channels.poll();
        let mut moved = self.read_news();
        moved |= self.pump();
        if !moved && self.channels.has_parked_frames() {
            // Credits bound what this puts aside.
            self.channels.unpark();
            moved = true;
        }
        moved |= self.channels.clear_blocked_links(!moved);
        if !moved {
            self.drop_finished();
        }
        self.channels.flush();
        moved
    }

    /// As [`Transport::arm`], after a `progress` in which nothing moved.
    pub fn arm(&mut self, waker: &Waker) -> Arm {
        self.channels.transport().arm(waker)
    }

    /// As [`Transport::descriptor`].
    pub fn descriptor(&mut self) -> Option<BorrowedFd<'_>> {
        self.channels.transport().descriptor()
    }

    /// Whether a session has members or data of theirs to pass on, or a child may begin another.
    pub fn is_in_use(&self) -> bool {
        !self.sessions.is_empty() || !self.children.is_empty()
    }

    /// Whether all that it sent would arrive if it ended now.
    pub fn is_drained(&mut self) -> bool {
        self.channels.is_drained()
    }

    /// Drops the sessions that are over. Call this only after a `pump` in which nothing moved.
    fn drop_finished(&mut self) {
        let is_over = |(&key, it): (&u64, &mut Session)| it.is_over(&self.channels).then_some(key);
        let over: Vec<_> = self.sessions.iter_mut().filter_map(is_over).collect();
        over.into_iter().for_each(|key| self.drop_session(key));
    }

    fn pump(&mut self) -> bool {
        let (mut moved, mut broken) = (false, Vec::new());
        for (&key, session) in &mut self.sessions {
            match session.pump(&mut self.channels) {
                Ok(has_moved) => moved |= has_moved,
                Err(Violation(cause)) => broken.push((key, cause)),
            }
        }
        broken.iter().for_each(|&(key, cause)| self.fail_session(key, cause.to_owned()));
        moved || !broken.is_empty()
    }

    fn read_news(&mut self) -> bool {
        let has_news = self.channels.has_news();
        while let Some(news) = self.channels.next_news() {
            match news {
                News::Control(peer, bytes) => match Message::decode(&bytes) {
                    Some(message) => self.handle_message(peer, message),
                    None => self.channels.transport().abort(peer, "it sent a malformed message"),
                },
                News::Lost(peer) => {
                    self.children.remove(&peer);
                    if self.upstream == Upstream::Parent(peer) {
                        self.upstream = Upstream::Lost;
                    }
                    let sessions = self.sessions.values();
                    let broken = sessions.filter(|it| it.needs_aggregator(peer, &self.channels));
                    for key in Vec::from_iter(broken.map(|session| session.params.key)) {
                        self.fail_session(key, "an aggregator of its tree was lost".to_owned());
                    }
                }
                News::Arrival(..) | News::Outage(_) => {}
            }
        }
        has_news
    }

    fn parent(&self) -> Option<Peer> {
        if let Upstream::Parent(peer) = self.upstream { Some(peer) } else { None }
    }

    fn send_to_parent(&mut self, message: &Message) {
        if let Some(parent) = self.parent() {
            self.channels.send_control(parent, &message.encode());
        }
    }

    fn handle_message(&mut self, peer: Peer, message: Message) {
        let (key, is_from_above) = (message.key(), self.parent() == Some(peer));
        if let Message::Join { params, member, rank, is_relayed } = message {
            return self.handle_join(peer, params, member, rank, is_relayed);
        }
        let Some(session) =
            self.sessions.get_mut(&key).filter(|it| is_from_above || it.has_child(peer))
        else {
            return;
        };
        match message {
            Message::Ask(_) => session.ask(&mut self.channels, peer),
            Message::Awaits(..) => session.answer(&mut self.channels, &message),
            Message::JoinReply(_, join_reply) if is_from_above => {
                session.decide(&mut self.channels, (&self.quota_table, self.job), join_reply)
            }
            Message::Broken(_, cause) => self.fail_session(key, cause),
            Message::ReleaseTree(_) => {
                session.give_up_streaming();
                self.send_to_parent(&message);
            }
            // The members hear why from that rank, unless they find their link to it broken.
            Message::Abort(..) => {
                session.send_to_children(&mut self.channels, &message);
                if !is_from_above {
                    self.send_to_parent(&message);
                }
                self.drop_session(key);
            }
            Message::Join { .. }
            | Message::Handle(..)
            | Message::PeerHandle(..)
            | Message::JoinReply(..) => {}
        }
    }

    fn handle_join(
        &mut self,
        peer: Peer,
        params: Params,
        member: u32,
        rank: u32,
        is_relayed: bool,
    ) {
        let Params { key, frame_bytes, frames, .. } = params;
        let longest = self.channels.transport().link(peer).max_payload;
        let is_valid = key != 0
            && member < params.members
            && (1..=MAX_FRAMES).contains(&frames)
            && (64..=longest).contains(&(frame_bytes as usize))
            && frame_bytes.is_multiple_of(64)
            && self.parent() != Some(peer)
            && self.sessions.get(&key).is_none_or(|session| session.params == params);
        let is_full = self.sessions.len() >= MAX_SESSIONS && !self.sessions.contains_key(&key);
        let refusal = match self.upstream {
            _ if is_full => Some(Refusal::GroupQuota),
            Upstream::Lost => Some(Refusal::NoParent),
            _ => (!is_valid || self.channels.is_closed(key)).then_some(Refusal::NoAnswer),
        };
        if let Some(refusal) = refusal {
            if key != 0 && !self.sessions.contains_key(&key) {
                self.channels.close(key);
            }
            return self
                .channels
                .send_control(peer, &Message::JoinReply(key, Err(refusal)).encode());
        }
        self.children.insert(peer);
        let (parent, channels) = (self.parent(), &mut self.channels);
        let session =
            self.sessions.entry(key).or_insert_with(|| Session::new(params, parent, channels));
        let is_complete = session.join(channels, peer, (member, rank), is_relayed);
        if is_complete || parent.is_some() {
            // A group that its ranks have closed before this must not stand in the way.
            while self.pump() {}
            self.drop_finished();
        }
        if let Some(session) =
            self.sessions.get_mut(&key).filter(|_| is_complete && parent.is_none())
        {
            session.decide(&mut self.channels, (&self.quota_table, self.job), Ok(Grant::UNLIMITED));
        }
        self.send_to_parent(&Message::Join { params, member, rank, is_relayed: true });
    }

    fn fail_session(&mut self, key: u64, cause: String) {
        if let Some(session) = self.sessions.get(&key) {
            let message = Message::Broken(key, cause);
            session.send_to_children(&mut self.channels, &message);
            self.send_to_parent(&message);
            self.drop_session(key);
        }
    }

    fn drop_session(&mut self, key: u64) {
        self.sessions.remove(&key);
        self.channels.close(key);
    }
}
