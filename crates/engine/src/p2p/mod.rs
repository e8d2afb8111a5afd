//! Tagged messages: one `Matcher` for each group, which the engine advances like its collectives.
//! They match and keep their order as in MPI 4.0, section 3.5.
//!
//! A short message is *eager*: it is sent at once, within a budget that bounds its receiver's
//! memory. Any other is announced, and its bytes follow the match straight into the receiver's
//! buffer. A message keeps its record until the caller *collects* the finished receive, so a receive
//! can be withdrawn at any moment before. Any number of calls may be in flight, so handling one
//! message, poll or deadline must never scan all of them.
//!
//! - `request` has the calls, `frame` the protocol, and `channel` the way to one peer.
//! - `sending` fills a peer's `outbox`. `reading` fills its `inbox`, in `storage` if need be.
//! - `receiving` pairs receives with messages by `matching`, and `rendezvous` moves long ones.
//! - `stalls` checks the deadlines that `waits` keeps, and `wildcards` the receives from any rank.
//! - `table` holds every group's matcher.

mod channel;
mod frame;
mod inbox;
mod matching;
mod outbox;
mod reading;
mod receiving;
mod rendezvous;
mod request;
mod sending;
mod stalls;
mod storage;
mod table;
mod waits;
mod wildcards;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use allfold_collectives::GroupSpec;
use allfold_transport_core::{Error, Result};
use rustc_hash::FxHashMap;

use self::channel::PeerChannel;
use self::inbox::Inbox;
use self::matching::{Posted, Unexpected};
use self::outbox::Outbox;
use self::receiving::Receive;
pub use self::request::{Delivery, Envelope, Outgoing, ReceiveRequest, Sink, Source, Tag};
use self::sending::Sending;
use self::stalls::StallCheck;
pub(crate) use self::table::Matchers;
use self::waits::Need;
use self::wildcards::Wildcards;
use crate::completion::Completion;
use crate::context::Context;

/// The most frames read from one rank, or written to it, before the others are served.
const FRAMES_PER_POLL: usize = 32;
/// A receive from any rank looks at this many links by itself. With more, it waits for a poll.
const LINKS_WATCHED: usize = 16;

/// Names a call to its group's matcher. Later calls have greater ones.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct CallId(u64);

/// What every call in flight has.
struct CallHandle {
    id: CallId,
    /// `None` if a thread blocks on the call.
    completion: Option<Arc<dyn Completion>>,
}

/// A rank that this one has exchanged messages with, or waits for.
#[derive(Default)]
struct PeerState {
    rank: usize,
    channel: PeerChannel,
    inbox: Inbox,
    outbox: Outbox,
    /// The receives in flight that name it, or are being filled by it.
    awaited_by: usize,
    /// Since when there have been any. `None` until the clock is next read.
    awaited_since: Option<Duration>,
    /// Since when an ack for it has kept this rank from closing.
    owed_since: Option<Duration>,
    /// When the calls with each need were last seen to move.
    moved_at: [Duration; Need::COUNT],
    /// The peer is in the matcher's `active`.
    is_active: bool,
    /// Why nothing more will be read from it.
    close_reason: Option<Error>,
}

/// A message, by its sender's position in `peers` and its number on that channel.
#[derive(Clone, Copy)]
struct MessageId {
    peer: usize,
    number: u64,
}

#[derive(Default)]
pub(crate) struct Matcher {
    peers: Vec<PeerState>,
    index_of: FxHashMap<usize, usize>,
    /// The peers that each progress call polls. The others are polled when a frame of theirs comes.
    active: Vec<usize>,
    calls_made: u64,
    /// The sends in flight.
    sends: BTreeMap<CallId, Sending>,
    flushes: VecDeque<CallHandle>,
    /// How the sends and flushes ended whose threads have yet to take the result.
    outcomes: BTreeMap<CallId, Result<()>>,
    /// The first failure of an async send since the last flush.
    unflushed_failure: Option<Error>,
    /// Every receive, until it is collected or withdrawn.
    receives: BTreeMap<CallId, Receive>,
    posted: Posted,
    unexpected: Unexpected,
    arrivals: u64,
    wildcards: Wildcards,
    /// Something has moved outside a progress call.
    dirty: bool,
    stall_check: StallCheck,
    /// The rank that the longest wait is for, and the error to give if that wait times out. It is
    /// set once a trace has found the cause.
    pub diagnosis: Option<(usize, Error)>,
    /// No call times out before this, while the cause is being traced.
    pub grace_deadline: Duration,
    /// No more calls will be made.
    closing: bool,
    /// No more receives will be posted, although sends may still be waited for.
    is_declining: bool,
    /// Why the group failed.
    failure: Option<Error>,
}

impl Matcher {
    pub fn new(closing: bool) -> Self {
        Self { closing, ..Self::default() }
    }

    /// Whether it needs progress calls.
    #[inline]
    pub fn is_busy(&self) -> bool {
        !self.active.is_empty() || !self.posted.is_empty() || !self.flushes.is_empty()
    }

    /// Whether a call is in flight, a receive has yet to be collected, or its sender to be told.
    pub fn has_calls(&self) -> bool {
        !self.sends.is_empty()
            || !self.flushes.is_empty()
            || !self.receives.is_empty()
            || self.active.iter().any(|&peer| self.peers[peer].outbox.answers.has_ack())
    }

    /// How many messages it has begun to send, and how many have begun to arrive.
    pub fn counts(&self) -> (u64, u64) {
        let sent = self.peers.iter().map(|peer| peer.outbox.count).sum();
        let arrived = self.peers.iter().map(|peer| peer.inbox.count).sum();
        (sent, arrived)
    }

    /// Says that no more calls will be made.
    pub fn close(&mut self, context: &mut Context<'_>) {
        self.closing = true;
        self.progress(context, 0);
    }

    /// Declines the messages that no posted receive takes, now and later.
    pub fn stop_receiving(&mut self, context: &mut Context<'_>) {
        self.is_declining = true;
        self.progress(context, 0);
    }

    /// Does what can be done now, and returns whether anything moved. If it waits for just one
    /// rank, it looks for a frame `spins` more times.
    pub fn progress(&mut self, context: &mut Context<'_>, spins: u32) -> bool {
        if self.failure.is_some() {
            return false;
        }
        self.decline_if_closing();
        if self.posted.wildcard().is_some() && self.peers.len() <= LINKS_WATCHED {
            (0..self.peers.len()).for_each(|peer| self.activate(peer));
        }
        let spins = if self.active.len() == 1 { spins } else { 0 };
        let (mut moved, mut next) = (false, 0);
        while let Some(&peer) = self.active.get(next) {
            moved |= self.poll_peer(context, peer, spins);
            if self.needs_polls(context, peer) {
                next += 1;
            } else {
                self.peers[peer].is_active = false;
                self.active.swap_remove(next);
            }
        }
        moved | self.end_flushes(context)
    }

    /// Two ranks that close with sends for each other would otherwise wait for each other.
    fn decline_if_closing(&mut self) {
        if self.is_declining || self.closing && self.receives.is_empty() {
            while let Some(message) = self.unexpected.oldest() {
                self.remove(message);
            }
        }
    }

    /// Reads what has come from `rank`.
    pub fn read_from(&mut self, context: &mut Context<'_>, rank: usize) {
        if self.failure.is_none() {
            let peer = self.peer(context, rank);
            self.dirty |= self.poll_peer(context, peer, 0);
            self.decline_if_closing();
            if self.needs_polls(context, peer) {
                self.activate(peer);
            }
        }
    }

    fn poll_peer(&mut self, context: &mut Context<'_>, peer: usize, spins: u32) -> bool {
        let taken = self.poll_transfers(context, peer);
        let outbox = &self.peers[peer].outbox;
        let only_waits = !outbox.has_frames()
            && outbox.answers.is_empty()
            && !context.datapath.channels.has_pending_sends();
        let read = self.read(context, peer, if only_waits { spins } else { 0 });
        taken | read | self.write(context, peer)
    }

    fn needs_polls(&self, context: &Context<'_>, peer: usize) -> bool {
        let PeerState { channel, outbox, awaited_by, .. } = &self.peers[peer];
        *awaited_by > 0
            || outbox.has_sends()
            || channel.has_backlog(&context.datapath.channels)
            // Answers alone do not keep a closing rank: its close message says as much.
            || !outbox.answers.is_empty() && (!self.closing || self.has_calls())
            || outbox.answers.has_ack()
    }

    fn activate(&mut self, peer: usize) {
        if self.failure.is_none() && !std::mem::replace(&mut self.peers[peer].is_active, true) {
            self.active.push(peer);
        }
    }

    #[inline]
    fn peer(&mut self, context: &mut Context<'_>, rank: usize) -> usize {
        match self.index_of.get(&rank) {
            Some(&peer) => peer,
            None => self.add_peer(context, rank),
        }
    }

    #[cold]
    fn add_peer(&mut self, context: &mut Context<'_>, rank: usize) -> usize {
        self.index_of.insert(rank, self.peers.len());
        let channel = PeerChannel::new(context.open_channel(rank));
        self.peers.push(PeerState { rank, channel, ..PeerState::default() });
        self.peers.len() - 1
    }

    fn new_handle(&mut self, completion: Option<Arc<dyn Completion>>) -> CallHandle {
        self.calls_made += 1;
        CallHandle { id: CallId(self.calls_made), completion }
    }

    /// Refuses `call` if the group has failed.
    #[inline]
    fn admit(&self, call: &dyn std::fmt::Display, group: &GroupSpec) -> Result<()> {
        self.failure.clone().map_or(Ok(()), |failure| Err(request::explain(failure, call, group)))
    }
}
