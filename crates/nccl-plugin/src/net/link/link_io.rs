//! What the channels of a link share: the transport, its queue of frames, and its registrations.

use std::collections::{BTreeMap, VecDeque};

use allfold::Error;
use allfold_transport_core::{Claim, Peer, Post, Span, Ticket, Transport};
use rustc_hash::{FxHashMap, FxHashSet};

use super::packet::{Kind, Packet};
use crate::log;
use crate::net::buffer::{Buffer, Id};

/// The longest eager message on a link with RDMA, where a rendezvous transfer saves the copies.
/// Without RDMA it only adds a round trip, so there all that fits a frame is eager.
const RDMA_EAGER_LEN: usize = 16 << 10;
/// What [`Rdma::register`](allfold_transport_core::Rdma::register) asks for.
const PIN_ALIGN: usize = 64;

pub(super) struct LinkIo {
    pub transport: Box<dyn Transport>,
    pub peer: Peer,
    max_payload: usize,
    has_rdma: bool,
    pub is_open: bool,
    /// Whether all that the peer waits for will arrive without more calls.
    pub is_flushed: bool,
    pub loss: Option<Error>,
    queue: VecDeque<(Packet, Buffer)>,
    /// The channel and the request of each payload in the queue.
    queued_payloads: FxHashSet<(u32, Id)>,
    /// The same for each frame that has left the queue, and that the transport may still read.
    pub pending: Vec<(Ticket, (u32, Id))>,
    /// The channel and the sender's request of each RDMA transfer under way.
    pub transfers: FxHashMap<Ticket, (u32, Id)>,
    /// The length and the users of each registration, by its start.
    pins: BTreeMap<usize, (usize, usize)>,
}

impl LinkIo {
    pub fn new(mut transport: Box<dyn Transport>, peer: Peer) -> Self {
        Self {
            max_payload: transport.link(peer).max_payload,
            has_rdma: transport.rdma().is_some(),
            transport,
            peer,
            is_open: false,
            is_flushed: true,
            loss: None,
            queue: VecDeque::new(),
            queued_payloads: FxHashSet::default(),
            pending: Vec::new(),
            transfers: FxHashMap::default(),
            pins: BTreeMap::new(),
        }
    }

    pub fn is_eager(&self, len: usize) -> bool {
        len <= self.max_payload && (len <= RDMA_EAGER_LEN || !self.has_rdma)
    }

    pub fn send_control(&mut self, packet: Packet) {
        self.send(packet, Buffer::EMPTY);
    }

    /// Queues as many frames as `payload` needs.
    pub fn send(&mut self, packet: Packet, payload: Buffer) {
        self.queue.push_back((packet, payload));
        if payload.len > 0 {
            self.queued_payloads.insert((packet.channel, packet.id));
        }
        self.is_flushed = false;
    }

    /// Whether it has yet to read the buffer of a request.
    pub fn will_read(&self, channel: u32, id: Id) -> bool {
        self.queued_payloads.contains(&(channel, id))
    }

    /// Drops the frames of a channel's messages. All go, or a later one would match the receive
    /// of an earlier one.
    pub fn withdraw(&mut self, channel: u32) {
        let is_message =
            |kind| matches!(kind, Kind::Eager | Kind::Rts | Kind::RtsRdma | Kind::Fragment);
        self.queue.retain(|(packet, _)| packet.channel != channel || !is_message(packet.kind));
        self.queued_payloads.retain(|&(its, _)| its != channel);
        self.reclaim(|(its, _)| its == channel);
    }

    /// Makes the transport let go of the frames of these requests, each a channel and an id.
    pub fn reclaim(&mut self, is_wanted: impl Fn((u32, Id)) -> bool) {
        for (ticket, _) in self.pending.extract_if(.., |&mut (_, request)| is_wanted(request)) {
            if self.loss.is_none() {
                self.transport.quiesce(ticket);
            }
        }
    }

    pub fn note_source_free(&mut self, ticket: Ticket) {
        self.pending.retain(|&(its, _)| its != ticket);
    }

    /// Sends what there is room for.
    pub fn push(&mut self) {
        if !self.is_open || self.loss.is_some() {
            return;
        }
        while let Some(&(packet, mut payload)) = self.queue.front() {
            let len = payload.len.min(self.max_payload);
            if !self.send_frame(packet, payload, len) {
                break;
            }
            self.queue.pop_front();
            payload.skip(len);
            // The rest goes to the back, so that a long message does not hold up the others.
            if payload.len > 0 {
                self.queue.push_back((packet, payload));
            } else if len > 0 {
                self.queued_payloads.remove(&(packet.channel, packet.id));
            }
        }
        let is_awaited = self.queue.iter().any(|(packet, _)| packet.kind != Kind::Close);
        self.is_flushed = self.transport.flush() && !is_awaited;
    }

    /// Sends the first `len` bytes of `payload` as one frame, if there is room for it.
    fn send_frame(&mut self, packet: Packet, payload: Buffer, len: usize) -> bool {
        if self.has_rdma {
            // Such a transport may keep a registered source for long, so it is given a copy.
            let Some(slot) = self.transport.claim(self.peer, len, Claim::Fresh) else {
                return false;
            };
            // SAFETY: the claim lends `len` bytes until the commit, and NCCL lends as many.
            unsafe { slot.as_ptr().copy_from_nonoverlapping(payload.start, len) };
            self.transport.commit(self.peer, &packet.encode());
            return true;
        }
        // The kernel copies straight from NCCL's buffer.
        let source = Span::host(payload.start, len);
        // SAFETY: NCCL lends the payload until its request ends, and that reclaims pending frames.
        let post = unsafe { self.transport.send(self.peer, &packet.encode(), source) };
        if let Post::Pending(ticket) = post
            && len > 0
        {
            self.pending.push((ticket, (packet.channel, packet.id)));
        }
        post != Post::TryAgain
    }

    /// NCCL registers one buffer with many connections, and those share the registration.
    ///
    /// # Safety
    ///
    /// The memory stays mapped until it is unpinned.
    pub unsafe fn pin(&mut self, span: Span) -> bool {
        let start = span.start.addr();
        let Some(rdma) = self.transport.rdma() else { return false };
        if let Some((&other, (len, users))) = self.pins.range_mut(..start + span.len).next_back()
            && other + *len > start
        {
            let is_same = (other, *len) == (start, span.len);
            *users += usize::from(is_same);
            return is_same;
        }
        if span.len == 0 || !start.is_multiple_of(PIN_ALIGN) {
            return false;
        }
        // SAFETY: the caller's promise. The span is aligned, and overlaps no other.
        if let Err(error) = unsafe { rdma.register(span, None) } {
            log::warn(format_args!("{} bytes will be copied, which is slower: {error}", span.len));
            return false;
        }
        self.pins.insert(start, (span.len, 1));
        true
    }

    pub fn unpin(&mut self, span: Span) {
        let (_, users) = self.pins.get_mut(&span.start.addr()).expect("it was pinned");
        *users -= 1;
        if *users == 0 {
            self.pins.remove(&span.start.addr());
            self.transport.rdma().expect("it has pinned").unregister(span);
        }
    }
}
