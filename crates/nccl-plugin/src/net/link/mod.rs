//! The message protocol: the connections from one process to another, as channels of one
//! [`Transport`].
//!
//! ```text
//! sender                         receiver
//!    | an eager message, or an RTS   |
//!    |------------------------------>| waits for a posted buffer
//!    |<------------------------------| CTS, for an RTS
//!    | an RDMA transfer or fragments |
//!    |------------------------------>|
//!    |<------------------------------| ACK
//! ```
//!
//! These are MPI's eager and rendezvous protocols; see Liu, Wu and Panda, "High Performance
//! RDMA-Based MPI Implementation over InfiniBand", 2004. Here every send is done only with its ACK.
//! So a sender may exit right after it, and a receiver holds at most one eager message per request.
//!
//! [`sending`] and [`receiving`] are the two ends of a channel, and [`matcher`] pairs messages with
//! receives. [`link_io`] queues their [`packet`]s for the transport.

mod link_io;
mod matcher;
mod packet;
mod receiving;
mod sending;
#[cfg(test)]
mod tests;

use std::collections::hash_map::Entry;
use std::sync::Arc;

use allfold::{Error, ErrorKind, Result};
use allfold_transport_core::{Event, Peer, Span, Ticket, Transport};
use rustc_hash::FxHashMap;
use rustix_futex_sync::Mutex;

use self::link_io::LinkIo;
use self::packet::{Kind, Packet};
use self::receiving::Receiving;
use self::sending::Sending;
use super::buffer::{Buffer, Id, Lengths};
use crate::log;

/// The ranks of a link's transport.
pub(super) const SENDER: Peer = Peer(0);
pub(super) const RECEIVER: Peer = Peer(1);

/// One end of a channel.
trait End: Send {
    fn start(&mut self, io: &mut LinkIo, channel: u32, id: Id, group: &[Buffer]) -> Result<()>;
    fn handle(&mut self, io: &mut LinkIo, packet: Packet, payload: &[u8]) -> Result<()>;
    /// The transport is done with this end's buffer for the sender's request `id`.
    fn transferred(&mut self, io: &mut LinkIo, channel: u32, id: Id);
    /// Frees the buffer of a transfer now, and returns whether it counts as `transferred`. There is
    /// no transport if the link has ended.
    fn cancel(&self, transport: Option<&mut (dyn Transport + 'static)>, ticket: Ticket) -> bool;
    /// Forgets a request, if it is done.
    fn take(&mut self, id: Id) -> Option<Lengths>;
}

/// One process's end of a transport of two ranks, and the channels that share it.
pub(super) struct Link {
    io: LinkIo,
    /// By channel, each with its failure if it has one.
    ends: FxHashMap<u32, (Box<dyn End>, Option<Error>)>,
    channels_made: u32,
    events: Vec<Event>,
}

impl Link {
    /// The receiver speaks first, so only its transport needs the other's address.
    pub fn new(transport: Box<dyn Transport>, me: Peer) -> Self {
        let mut io = LinkIo::new(transport, if me == SENDER { RECEIVER } else { SENDER });
        if me == RECEIVER {
            io.is_open = true;
            io.send_control(Packet::new(Kind::Open, 0, 0));
        }
        Self { io, ends: FxHashMap::default(), channels_made: 0, events: Vec::new() }
    }

    /// Polls the link. Tells whether a frame has come through, or why none will.
    pub fn is_open(&mut self) -> Result<bool> {
        self.advance();
        self.io.loss.clone().map_or(Ok(self.io.is_open), Err)
    }

    pub fn abort(&mut self, cause: &str) {
        self.io.transport.abort(self.io.peer, cause);
    }

    fn advance(&mut self) {
        if self.io.loss.is_some() {
            return;
        }
        let mut events = std::mem::take(&mut self.events);
        self.io.transport.poll(&mut events);
        let (mut is_readable, mut loss) = (false, None);
        for event in events.drain(..) {
            match event {
                Event::Readable(_) => is_readable = true,
                Event::SourceFree(ticket) => {
                    self.io.note_source_free(ticket);
                    self.transferred(ticket);
                }
                Event::Lost { cause, .. } => loss = Some(Error::new(ErrorKind::PeerLost, cause)),
                Event::Interrupted { cause, .. } => {
                    log::warn(format_args!(
                        "a link is interrupted, and is being restored: {cause}"
                    ));
                }
                Event::Resumed(_) => log::info("a link has been restored"),
                Event::Notice(notice) => log::warn(notice),
                _ => {}
            }
        }
        self.events = events;
        self.io.loss = loss;
        if is_readable || self.io.loss.is_some() {
            self.read();
        }
        if let Some(loss) = self.io.loss.clone() {
            let channels: Vec<_> = self.ends.keys().copied().collect();
            channels.into_iter().for_each(|channel| self.fail(channel, loss.clone()));
        }
        self.io.push();
    }

    fn transferred(&mut self, ticket: Ticket) {
        if let Some((channel, id)) = self.io.transfers.remove(&ticket)
            && let Some((end, _)) = self.ends.get_mut(&channel)
        {
            end.transferred(&mut self.io, channel, id);
        }
    }

    fn read(&mut self) {
        while let Some(frame) = self.io.transport.peek(self.io.peer, 0) {
            // SAFETY: the payload is lent until the release below.
            let payload = unsafe { std::slice::from_raw_parts(frame.payload.as_ptr(), frame.len) };
            self.io.is_open = true;
            let packet = Packet::decode(&frame.header);
            // What was on its way to a channel that has ended is dropped.
            let outcome = match (packet.kind, self.ends.get_mut(&packet.channel)) {
                (Kind::Open, _) | (_, None | Some((_, Some(_)))) => Ok(()),
                (Kind::Close, _) => Err(Error::new(ErrorKind::PeerLost, "its connection closed")),
                (_, Some((end, None))) => end.handle(&mut self.io, packet, payload),
            };
            self.io.transport.release(self.io.peer);
            if let Err(error) = outcome {
                self.fail(packet.channel, error);
            }
        }
    }

    /// Lets go of a channel's buffers, and tells its other end.
    #[cold]
    fn fail(&mut self, channel: u32, error: Error) {
        let Some((_, failure @ None)) = self.ends.get_mut(&channel) else { return };
        *failure = Some(error);
        let transfers = self.io.transfers.iter().filter(|(_, owner)| owner.0 == channel);
        let mut tickets: Vec<_> = transfers.map(|(&ticket, _)| ticket).collect();
        tickets.sort_by_key(|ticket| ticket.0);
        for ticket in tickets {
            let transport = self.io.loss.is_none().then_some(&mut *self.io.transport);
            if self.ends[&channel].0.cancel(transport, ticket) {
                self.transferred(ticket);
            }
            self.io.transfers.remove(&ticket);
        }
        self.io.withdraw(channel);
        self.io.send_control(Packet::new(Kind::Close, channel, 0));
    }
}

/// A connection's share of a link. No method waits for the peer.
pub(super) struct Channel {
    pub link: Arc<Mutex<Link>>,
    pub number: u32,
    /// The start and length of what it has pinned, which closing it unpins.
    pinned: Vec<(usize, usize)>,
}

impl Channel {
    /// The sender's end. The link chooses its number, which the receiver must then be told.
    pub fn open(link: Arc<Mutex<Link>>) -> Self {
        let mut guard = link.lock();
        guard.channels_made += 1;
        let number = guard.channels_made;
        guard.ends.insert(number, (Box::new(Sending::default()), None));
        drop(guard);
        Self { link, number, pinned: Vec::new() }
    }

    /// The receiver's end of the sender's channel `number`.
    pub fn accept(link: Arc<Mutex<Link>>, number: u32) -> Result<Self> {
        match link.lock().ends.entry(number) {
            Entry::Vacant(entry) => entry.insert((Box::new(Receiving::default()), None)),
            Entry::Occupied(_) => {
                let message = format!("it broke the protocol by opening channel {number} twice");
                return Err(Error::new(ErrorKind::Protocol, message));
            }
        };
        Ok(Self { link, number, pinned: Vec::new() })
    }

    /// Starts a request. If that fails, `test` reports it.
    pub fn start(&mut self, id: Id, group: &[Buffer]) {
        let link = &mut *self.link.lock();
        let Some((end, None)) = link.ends.get_mut(&self.number) else { return };
        if let Err(error) = end.start(&mut link.io, self.number, id, group) {
            link.fail(self.number, error);
        }
        link.io.push();
    }

    /// Polls, and forgets the request if it is done. One that is done is not lost to a later
    /// failure.
    pub fn test(&mut self, id: Id) -> Result<Option<Lengths>> {
        let link = &mut *self.link.lock();
        let look = |link: &mut Link| {
            let (end, failure) = link.ends.get_mut(&self.number).expect("the channel is open");
            // NCCL may make no call after this one, and the sender waits for its ACKs.
            if link.io.peer == SENDER && failure.is_none() && !link.io.is_flushed {
                return Ok(None);
            }
            match (end.take(id), failure) {
                (None, Some(error)) => Err(error.clone()),
                (lens, _) => Ok(lens),
            }
        };
        if let Some(lens) = look(link)? {
            return Ok(Some(lens));
        }
        link.advance();
        look(link)
    }

    /// Lets go of all buffers. No request is started or tested afterwards.
    pub fn cancel(&mut self) {
        let mut link = self.link.lock();
        link.fail(self.number, Error::new(ErrorKind::Aborted, "it was cancelled"));
        link.io.push();
    }

    /// Returns whether the back end has registered `span`.
    ///
    /// # Safety
    ///
    /// It stays mapped until it is unpinned, or the channel is dropped.
    pub unsafe fn pin(&mut self, span: Span) -> bool {
        // SAFETY: the caller's promise.
        let is_pinned = unsafe { self.link.lock().io.pin(span) };
        self.pinned.extend(is_pinned.then_some((span.start.expose_provenance(), span.len)));
        is_pinned
    }

    pub fn unpin(&mut self, span: Span) {
        if let Some(at) = self.pinned.iter().position(|&it| it == (span.start.addr(), span.len)) {
            self.pinned.swap_remove(at);
            self.link.lock().io.unpin(span);
        }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.cancel();
        let mut link = self.link.lock();
        link.ends.remove(&self.number);
        for &(start, len) in &self.pinned {
            link.io.unpin(Span::host(start as *const u8, len));
        }
    }
}
