//! What this rank sends to one rank: its messages, and its answers about that rank's.

use std::collections::BTreeMap;
use std::slice::from_raw_parts;

use allfold_transport_core::{Channels, Post, Span, Ticket};
use arrayvec::ArrayVec;

use super::channel::PeerChannel;
use super::frame::{Answers, BUDGET, EAGER_BYTES, Head, INLINE_BYTES, cost};
use super::request::Outgoing;
use super::{CallHandle, CallId, FRAMES_PER_POLL};

pub(super) struct Send {
    pub handle: CallHandle,
    pub message: Outgoing,
    /// `None` until its first frame has gone.
    number: Option<u64>,
    sent_bytes: usize,
    tickets: Vec<Ticket>,
}

impl Send {
    fn is_complete(&self) -> bool {
        self.sent_bytes == self.message.bytes()
    }

    /// Returns whether there was room.
    fn send_part(&mut self, to: &mut PeerChannel, channels: &mut Channels, head: Head) -> bool {
        let bytes = self.message.bytes();
        let len = to.max_payload.min(bytes - self.sent_bytes);
        let part = Span::host(self.message.start().wrapping_add(self.sent_bytes), len);
        // SAFETY: the buffer is lent until the send ends, which is only once its tickets are free.
        match unsafe { to.send(channels, head, part) } {
            Post::Done => {}
            Post::Pending(ticket) => {
                self.forget_free_tickets(channels);
                self.tickets.push(ticket);
            }
            Post::TryAgain => return false,
        }
        self.sent_bytes += len;
        true
    }

    /// Returns whether there was room.
    fn announce(&self, to: &mut PeerChannel, channels: &mut Channels) -> bool {
        let (Outgoing { tag, contents, .. }, bytes) = (self.message, self.message.bytes());
        let mut payload = ArrayVec::<u8, { size_of::<u64>() + INLINE_BYTES }>::new();
        payload.extend((bytes as u64).to_le_bytes());
        if (1..=INLINE_BYTES).contains(&bytes) && payload.len() + bytes <= to.max_payload {
            // SAFETY: the buffer is lent until the send ends.
            payload.extend(unsafe { from_raw_parts(self.message.start(), bytes) }.iter().copied());
        }
        to.send_copy(channels, Head::Rts { tag, data_type: contents.data_type }, &payload)
    }

    fn forget_free_tickets(&mut self, channels: &Channels) {
        self.tickets.retain(|&ticket| channels.is_pending(ticket));
    }
}

/// A send passes through the queues in the order in which they are listed, and may skip some.
#[derive(Default)]
pub(super) struct Outbox {
    /// Answers go before any message.
    pub answers: Answers,
    /// The first may be an eager message that has partly gone.
    queued: BTreeMap<CallId, Send>,
    /// Waiting for a `Cts` or an `Ack`.
    announced: BTreeMap<CallId, Send>,
    /// The sends in `announced`, by their messages' numbers.
    announced_as: BTreeMap<u64, CallId>,
    granted: BTreeMap<CallId, Send>,
    /// Queued and granted sends alternate on the channel, since either may be endless.
    granted_goes_next: bool,
    /// Sent, but perhaps still being read by the transport.
    draining: Vec<Send>,
    /// The empty list of a send that has ended, so that the next allocates none.
    spare_tickets: Vec<Ticket>,
    /// The number of the next message.
    pub count: u64,
    /// The part of the budget that has not been returned as credit.
    spent: usize,
    /// A frame of a message has gone since the last deadline check.
    pub has_moved: bool,
    /// A frame of a granted message has, so the receiver is working through those announced.
    pub has_granted_moved: bool,
}

impl Outbox {
    pub fn has_sends(&self) -> bool {
        self.has_frames() || !self.announced.is_empty() || !self.draining.is_empty()
    }

    /// Whether it has frames of messages to send now.
    pub fn has_frames(&self) -> bool {
        !self.queued.is_empty() || !self.granted.is_empty()
    }

    /// Takes on a send. If `send_eager_now` has posted it, the transport still reads its source.
    pub fn push(&mut self, handle: CallHandle, message: Outgoing, post: Post) {
        let tickets = std::mem::take(&mut self.spare_tickets);
        let mut send = Send { handle, message, number: None, sent_bytes: 0, tickets };
        match post {
            Post::Pending(ticket) => {
                send.tickets.push(ticket);
                self.draining.push(send);
            }
            _ => _ = self.queued.insert(send.handle.id, send),
        }
    }

    /// Whether that send has been announced, and its bytes have yet to go.
    pub fn is_announced(&self, id: CallId) -> bool {
        self.announced.contains_key(&id) || self.granted.contains_key(&id)
    }

    /// The oldest send whose bytes have yet to go.
    pub fn first_unsent(&self) -> Option<CallId> {
        let queues = [&self.queued, &self.announced, &self.granted];
        queues.into_iter().filter_map(|queue| queue.keys().next().copied()).min()
    }

    /// Whether only a lack of credit keeps a message of `bytes` from being sent at once.
    pub fn needs_credit(&self, bytes: usize) -> bool {
        bytes <= EAGER_BYTES && !can_afford(self.spent, bytes)
    }

    /// Sends a message as one frame, if it fits in one and nothing is ahead of it.
    ///
    /// # Safety
    ///
    /// As for [`Channels::send`].
    #[inline(always)]
    pub unsafe fn send_eager_now(
        &mut self,
        to: &PeerChannel,
        channels: &mut Channels,
        message: &Outgoing,
    ) -> Post {
        let bytes = message.bytes();
        let ready =
            bytes <= to.max_payload && can_afford(self.spent, bytes) && self.queued.is_empty();
        let Some(channel) = to.remote.filter(|&it| ready && channels.close_reason(it).is_none())
        else {
            return Post::TryAgain;
        };
        let payload = Span::host(message.start(), bytes);
        // SAFETY: the caller's promise is the channel's.
        let post = unsafe { channels.send(channel, eager(message).encode(), payload) };
        if post != Post::TryAgain {
            (self.count, self.spent) = (self.count + 1, self.spent + cost(bytes));
        }
        post
    }

    /// Sends what there is room for. Returns whether that was anything.
    pub fn write(&mut self, to: &mut PeerChannel, channels: &mut Channels) -> bool {
        let mut answered = false;
        while let Some(head) = self.answers.first() {
            let has_room = match head {
                Head::TransferCts { tag, .. } => to.send_copy(channels, head, &tag.to_le_bytes()),
                // The reason for it must arrive first.
                Head::Decline(_) if to.remote.is_some_and(|it| channels.holds_back_control(it)) => {
                    false
                }
                _ => to.send_copy(channels, head, &[]),
            };
            if !has_room {
                return answered;
            }
            self.answers.pop();
            answered = true;
        }
        let has_moved = self.has_frames()
            && (0..FRAMES_PER_POLL).take_while(|_| self.write_frame(to, channels)).count() > 0;
        self.has_moved |= has_moved;
        answered || has_moved
    }

    fn write_frame(&mut self, to: &mut PeerChannel, channels: &mut Channels) -> bool {
        let sent = match self.granted_goes_next {
            true => self.write_granted(to, channels) || self.write_queued(to, channels),
            false => self.write_queued(to, channels) || self.write_granted(to, channels),
        };
        self.granted_goes_next ^= sent;
        sent
    }

    fn write_queued(&mut self, to: &mut PeerChannel, channels: &mut Channels) -> bool {
        let Some(mut first) = self.queued.first_entry() else { return false };
        let send = first.get_mut();
        let (message, bytes) = (send.message, send.message.bytes());
        if let Some(number) = send.number {
            if !send.send_part(to, channels, Head::Data(number)) {
                return false;
            }
        } else if can_afford(self.spent, bytes) {
            if !send.send_part(to, channels, eager(&message)) {
                return false;
            }
            send.number = Some(self.count);
            (self.count, self.spent) = (self.count + 1, self.spent + cost(bytes));
        } else {
            if !send.announce(to, channels) {
                return false;
            }
            let (id, send) = first.remove_entry();
            self.announced.insert(id, Send { number: Some(self.count), ..send });
            self.announced_as.insert(self.count, id);
            self.count += 1;
            return true;
        }
        if send.is_complete() {
            self.draining.push(first.remove());
        }
        true
    }

    fn write_granted(&mut self, to: &mut PeerChannel, channels: &mut Channels) -> bool {
        let Some(mut first) = self.granted.first_entry() else { return false };
        let send @ &mut Send { number: Some(number), .. } = first.get_mut() else { return false };
        let sent = send.is_complete() || send.send_part(to, channels, Head::Data(number));
        if send.is_complete() {
            self.draining.push(first.remove());
        }
        self.has_granted_moved |= sent;
        sent
    }

    /// Takes a send that has succeeded.
    pub fn take_sent(&mut self, channels: &Channels) -> Option<Send> {
        let is_free = |send: &mut Send| {
            send.forget_free_tickets(channels);
            send.tickets.is_empty()
        };
        let position = self.draining.iter_mut().position(is_free)?;
        self.spare_tickets = std::mem::take(&mut self.draining[position].tickets);
        Some(self.draining.remove(position))
    }

    /// Whether an answer may name message `number`. It may have been retracted meanwhile.
    pub fn has_begun(&self, number: u64) -> bool {
        number < self.count
    }

    /// The send that was announced as `number`, unless its rendezvous transfer has begun.
    fn untouched(&mut self, number: u64) -> Option<&mut Send> {
        self.announced.get_mut(self.announced_as.get(&number)?).filter(|it| it.tickets.is_empty())
    }

    fn take_announced(&mut self, number: u64) -> Option<Send> {
        self.announced.remove(&self.announced_as.remove(&number)?)
    }

    pub fn handle_cts(&mut self, number: u64) {
        if let Some(send) = self.take_announced(number) {
            self.granted.insert(send.handle.id, send);
        }
    }

    pub fn handle_transfer_cts(
        &mut self,
        to: &PeerChannel,
        channels: &mut Channels,
        number: u64,
        tag: u64,
    ) {
        let Some(send) = self.untouched(number) else { return };
        let source = Span::host(send.message.start(), send.message.bytes());
        // SAFETY: the buffer is lent until the send ends, which is only once its tickets are free.
        let transfer = |channel| unsafe { channels.send_rendezvous(channel, tag, source) };
        match to.remote.filter(|_| source.len > 0).and_then(transfer) {
            Some(ticket) => send.tickets.push(ticket),
            None => self.handle_cts(number),
        }
    }

    pub fn handle_ack(&mut self, number: u64) {
        let send = self.take_announced(number);
        self.draining.extend(send);
        (self.has_moved, self.has_granted_moved) = (true, true);
    }

    pub fn handle_decline(&mut self, number: u64) -> Option<Send> {
        self.untouched(number)?;
        self.take_announced(number)
    }

    /// `None` if that much was never spent.
    pub fn handle_credit(&mut self, bytes: u64) -> Option<()> {
        self.spent = self.spent.checked_sub(bytes.try_into().ok()?)?;
        Some(())
    }

    /// Takes a send back, and frees its buffer.
    pub fn retract(&mut self, channels: &mut Channels, id: CallId) -> Option<Send> {
        let queues = [&mut self.queued, &mut self.announced, &mut self.granted];
        let unsent = queues.into_iter().find_map(|queue| queue.remove(&id));
        if let Some(Send { number: Some(number), .. }) = unsent {
            self.announced_as.remove(&number);
            self.answers.push(Head::Retract(number));
        }
        let send =
            unsent.or_else(|| self.draining.extract_if(.., |it| it.handle.id == id).next())?;
        send.tickets.iter().for_each(|&ticket| channels.quiesce(ticket));
        Some(send)
    }
}

/// Whether a message may go at once, when that much of the budget has been `spent`.
#[inline]
fn can_afford(spent: usize, bytes: usize) -> bool {
    bytes <= EAGER_BYTES && spent + cost(bytes) <= BUDGET
}

#[inline]
fn eager(message: &Outgoing) -> Head {
    Head::Eager { tag: message.tag, data_type: message.contents.data_type, bytes: message.bytes() }
}
