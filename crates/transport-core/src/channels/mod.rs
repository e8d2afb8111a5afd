//! Ordered channels with credits, over any [`Transport`].
//!
//! All channels to one peer share its link. A frame is read in place when it is wanted while at the
//! head of the link, which is the usual case. A frame that is in the way is copied to the
//! unexpected-message queue. Credits bound what a channel can have there, so a link can always be
//! drained, and a slow reader of one channel holds up no other. See Kung, Blackwell and Chapman,
//! "Credit-Based Flow Control for ATM Networks", 1994.
//!
//! This file has the data path. `lifecycle` opens and closes channels, `closed` remembers closed
//! keys, `receive` polls the links, `unexpected` stores frames, `flush` sends credit and control
//! messages, and `rdma` tracks transfers without frames.

mod closed;
mod flush;
mod lifecycle;
mod rdma;
mod receive;
mod unexpected;

use std::collections::VecDeque;
use std::ptr::NonNull;

use rustc_hash::FxHashMap;

use self::closed::ClosedKeys;
use self::unexpected::{Queue, UnexpectedQueue};
use crate::{Claim, Event, Frame, Header, Peer, Post, Span, Ticket, Transport};

/// A channel always has credit for this many full frames, however late its credits come back.
pub const GUARANTEED_FRAMES: usize = 4;

/// What a frame costs in credit beyond its payload, so that empty frames are bounded too.
const FRAME_COST: u32 = 256;
/// Set in [`Header::flow`] if the frame has no data. Its stamp is then a [`Signal`].
const CREDIT_ONLY: u32 = 1 << 31;
/// The key of the control channel, which needs no credit and is read as soon as it arrives.
const CONTROL: u64 = 0;
/// The stamp of a control frame whose message goes on in the next.
const CONTINUED: u64 = 1;
/// The longest message on the control channel. A peer that sends a longer one is cut off.
pub const MAX_CONTROL_BYTES: usize = 256 << 10;

/// What a frame without data says.
#[derive(Clone, Copy)]
enum Signal {
    Credit,
    /// Its sender waits on the channel, and wants to hear if this end closes it.
    Open,
    /// Its sender has closed the channel.
    Close,
}

impl Signal {
    fn header(self, key: u64, credit: u32) -> Header {
        Header { channel: key, stamp: self as u64, flow: credit | CREDIT_ONLY }
    }
}

/// An open channel. Only [`Channels::open`] gives out the numbers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Channel(pub u32);

/// A frame lent by [`Channels::peek`].
#[derive(Debug, Clone, Copy)]
pub struct Message {
    /// As the sender gave it.
    pub stamp: u64,
    /// The payload, aligned to [`PAYLOAD_ALIGN`](crate::PAYLOAD_ALIGN).
    pub payload: NonNull<u8>,
    /// The payload's length in bytes.
    pub len: usize,
}

#[derive(Default)]
struct ChannelState {
    key: u64,
    peer: Peer,
    /// The peer's position in `links`.
    link: u32,
    /// The most credit that may be spent and not yet returned. Zero until this end opens the channel.
    credit_limit: u32,
    /// Credit spent and not yet returned.
    spent: u32,
    /// Credit that this end has yet to return.
    owed: u32,
    queued: Queue,
    /// The credit that the lent frame brings, which counts once it is released.
    peeked_credit: u32,
    watched: bool,
    closed_by_peer: bool,
    /// `news` has an arrival on it already.
    is_arrival_reported: bool,
}

#[derive(Default)]
struct LinkState {
    peer: Peer,
    /// Its head has been peeked and not released, so it wakes nobody.
    parked: bool,
    lost: Option<String>,
    hung_up: bool,
    /// A frame has come, so the far end knows of the link.
    has_spoken: bool,
    /// The start of a control message that takes several frames.
    control: Vec<u8>,
    /// The control frames that it has had no room for.
    held_back: VecDeque<(Header, Vec<u8>)>,
}

/// Something that happened on the channels, from [`Channels::next_news`].
#[derive(Debug, PartialEq, Eq)]
pub enum News {
    /// A message on the control channel.
    Control(Peer, Vec<u8>),
    /// A frame waits on the channel with this key. Only odd keys are reported: they are for
    /// readers who cannot know which peer speaks next.
    Arrival(u64, Peer),
    /// The link ended. What the peer sent before can still be read.
    Lost(Peer),
    /// An [`Event::Interrupted`], [`Event::Resumed`] or [`Event::Notice`].
    Outage(Event),
}

/// All of a rank's channels. A channel is named by a peer and a non-zero key that both ends know.
pub struct Channels {
    transport: Box<dyn Transport>,
    channels: Vec<ChannelState>,
    vacant: Vec<Channel>,
    by_name: FxHashMap<(u64, Peer), Channel>,
    by_key: FxHashMap<u64, Vec<Channel>>,
    closed: ClosedKeys,
    /// Only the peers that have been heard from or spoken to.
    links: Vec<LinkState>,
    link_of: FxHashMap<Peer, u32>,
    lost_peers: Vec<Peer>,
    unexpected: UnexpectedQueue,
    /// Links whose oldest frame blocks the reader of another channel.
    blocked: Vec<u32>,
    /// Channels that must return credit at the next flush.
    credit_due: Vec<Channel>,
    control_outbox: VecDeque<(Peer, Header, Vec<u8>)>,
    /// Links that hold back control frames.
    full_links: Vec<u32>,
    pending_sends: Vec<(Ticket, Peer)>,
    /// The tickets that were pending when their link ended.
    cancelled_tickets: Vec<Ticket>,
    news: VecDeque<News>,
    events: Vec<Event>,
    /// A link had no room since the last poll.
    congested: bool,
    flushed: bool,
    /// Since the last `clear_blocked_links`, credit has come, or a visit to a link has been cut short.
    is_dirty: bool,
}

impl Channels {
    /// Takes over `transport`.
    pub fn new(transport: Box<dyn Transport>) -> Self {
        Self {
            transport,
            channels: Vec::new(),
            vacant: Vec::new(),
            by_name: FxHashMap::default(),
            by_key: FxHashMap::default(),
            closed: ClosedKeys::default(),
            links: Vec::new(),
            link_of: FxHashMap::default(),
            lost_peers: Vec::new(),
            unexpected: UnexpectedQueue::default(),
            blocked: Vec::new(),
            credit_due: Vec::new(),
            control_outbox: VecDeque::new(),
            full_links: Vec::new(),
            pending_sends: Vec::new(),
            cancelled_tickets: Vec::new(),
            news: VecDeque::new(),
            events: Vec::new(),
            congested: false,
            flushed: true,
            is_dirty: false,
        }
    }

    /// Allocates now what the rare paths would otherwise allocate in the middle of a call.
    pub fn reserve(&mut self, max_payload: usize) {
        self.unexpected.reserve(max_payload);
        self.blocked.reserve(64);
        self.credit_due.reserve(64);
        self.events.reserve(64);
        self.news.reserve(64);
        self.control_outbox.reserve(64);
    }

    /// The transport, for all but frames and polling.
    #[inline]
    pub fn transport(&mut self) -> &mut dyn Transport {
        &mut *self.transport
    }

    /// The bytes held for frames: the transport's and the unexpected-message queue's.
    pub fn held_bytes(&self) -> usize {
        self.transport.reserved_bytes() + self.unexpected.touched_bytes()
    }

    /// The far end of `channel`.
    #[inline]
    pub fn peer(&self, channel: Channel) -> Peer {
        self.channels[channel.0 as usize].peer
    }

    /// Whether frames of `channel` wait in the unexpected-message queue.
    #[inline]
    pub fn has_unexpected(&self, channel: Channel) -> bool {
        !self.channels[channel.0 as usize].queued.is_empty()
    }

    /// How many frames have ever been queued as unexpected, if any is there now.
    pub fn unexpected_generation(&self) -> Option<u64> {
        self.unexpected.generation()
    }

    /// The key and the peer of each channel that has frames in the unexpected-message queue.
    pub fn unread(&self) -> Vec<(u64, Peer)> {
        let unread = self.channels.iter().filter(|state| !state.queued.is_empty());
        unread.map(|state| (state.key, state.peer)).collect()
    }

    #[inline]
    fn has_credit(&mut self, channel: Channel, len: usize) -> bool {
        let enough = |state: &ChannelState| state.spent + frame_credit(len) <= state.credit_limit;
        enough(&self.channels[channel.0 as usize]) || {
            self.look_for_credit(channel);
            enough(&self.channels[channel.0 as usize])
        }
    }

    /// As [`Transport::send`], but refused too when the channel is out of credit.
    ///
    /// # Safety
    ///
    /// `payload` is readable and unchanged for as long as [`is_pending`](Self::is_pending).
    #[inline(always)]
    pub unsafe fn send(&mut self, channel: Channel, stamp: u64, payload: Span) -> Post {
        if !self.has_credit(channel, payload.len) {
            return Post::TryAgain;
        }
        let state = &mut self.channels[channel.0 as usize];
        let header = Header { channel: state.key, stamp, flow: state.owed };
        // SAFETY: the caller's promise covers the transport's terms.
        let post = unsafe { self.transport.send(state.peer, &header, payload) };
        match post {
            Post::Done => {}
            Post::Pending(ticket) => self.pending_sends.push((ticket, state.peer)),
            Post::TryAgain => {
                self.congested = true;
                return post;
            }
        }
        (state.spent, state.owed) = (state.spent + frame_credit(payload.len), 0);
        post
    }

    /// Whether a send still reads its source.
    pub fn is_pending(&self, ticket: Ticket) -> bool {
        self.pending_sends.iter().any(|(pending, _)| *pending == ticket)
    }

    /// Whether any send to the far end of `channel` still reads its source.
    pub fn is_sending(&self, channel: Channel) -> bool {
        self.pending_sends.iter().any(|&(_, peer)| peer == self.peer(channel))
    }

    /// Frees the source of a pending send now.
    pub fn quiesce(&mut self, ticket: Ticket) {
        if self.is_pending(ticket) {
            self.transport.quiesce(ticket);
            self.pending_sends.retain(|(pending, _)| *pending != ticket);
        }
    }

    /// As [`Transport::claim`]. With [`Claim::Reply`], the peeked frame is this channel's.
    #[inline]
    pub fn claim(&mut self, channel: Channel, len: usize, claim: Claim) -> Option<NonNull<u8>> {
        if !self.has_credit(channel, len) {
            return None;
        }
        let state = &self.channels[channel.0 as usize];
        let claim = if state.queued.is_empty() { claim } else { Claim::Fresh };
        let slot = self.transport.claim(state.peer, len, claim);
        self.congested |= slot.is_none();
        slot
    }

    /// Sends the `len` bytes that were just claimed.
    #[inline]
    pub fn commit(&mut self, channel: Channel, stamp: u64, len: usize) {
        let state = &mut self.channels[channel.0 as usize];
        self.transport.commit(state.peer, &Header { channel: state.key, stamp, flow: state.owed });
        (state.spent, state.owed) = (state.spent + frame_credit(len), 0);
    }

    /// Lends the channel's oldest frame, looking up to `1 + spins` times. It is valid until its
    /// release, or until the next call of a method that can queue it: `clear_blocked_links`, `poll`
    /// or `unpark`.
    #[inline(always)]
    pub fn peek(&mut self, channel: Channel, expected_len: usize, spins: u32) -> Option<Message> {
        let state = &mut self.channels[channel.0 as usize];
        if state.queued.is_empty() {
            let mut spins_left = spins;
            loop {
                match &self.transport.peek(state.peer, expected_len) {
                    Some(Frame { header, payload, len })
                        if header.channel == state.key && header.flow & CREDIT_ONLY == 0 =>
                    {
                        state.peeked_credit = header.flow;
                        self.links[state.link as usize].parked = true;
                        return Some(Message { stamp: header.stamp, payload: *payload, len: *len });
                    }
                    Some(_) => break,
                    None => spins_left = spins_left.checked_sub(1)?,
                }
                std::hint::spin_loop();
            }
        }
        // Rebuilt by field: a copy of the whole would keep the usual answer out of registers too.
        let Message { stamp, payload, len } = self.peek_further(channel)?;
        Some(Message { stamp, payload, len })
    }

    /// Drops the frame of `len` bytes that `peek` lent, and returns its credit in time.
    #[inline]
    pub fn release(&mut self, channel: Channel, len: usize) {
        let state = &mut self.channels[channel.0 as usize];
        if state.queued.is_empty() {
            state.spent = state.spent.saturating_sub(state.peeked_credit);
            let link = &mut self.links[state.link as usize];
            (link.parked, link.has_spoken) = (false, true);
            self.transport.release(state.peer);
        } else {
            self.unexpected.pop(&mut state.queued);
        }
        state.owed += frame_credit(len);
        if state.owed >= state.credit_limit / 2 && !self.credit_due.contains(&channel) {
            // Not sent here: the caller may hold a claim on this link.
            self.credit_due.push(channel);
        }
    }

    /// Whether some news has not been taken.
    pub fn has_news(&self) -> bool {
        !self.news.is_empty()
    }

    /// The oldest news that has not been taken.
    #[inline]
    pub fn next_news(&mut self) -> Option<News> {
        let news = self.news.pop_front()?;
        if let News::Arrival(key, peer) = news
            && let Some(channel) = self.by_name.get(&(key, peer))
        {
            self.channels[channel.0 as usize].is_arrival_reported = false;
        }
        Some(news)
    }
}

/// The credit that a frame of `len` bytes takes until its reader returns it.
#[inline]
pub fn frame_credit(len: usize) -> u32 {
    len as u32 + FRAME_COST
}

/// The credit of a channel that was opened with these. Up to half of it waits at the receiver.
pub fn credit_limit_for(frames: usize, max_payload: usize) -> u32 {
    (2 * GUARANTEED_FRAMES * frames * (max_payload + FRAME_COST as usize)).min(1 << 30) as u32
}
