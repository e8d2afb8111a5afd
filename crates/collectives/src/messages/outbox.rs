//! What this rank sends to one rank: its messages, and its answers about that rank's.

use std::collections::{BTreeMap, VecDeque};

use allfold_transport_core::{Channels, Post, Span, Ticket};

use super::frame::{BUDGET, EAGER_BYTES, Head, MAX_ANNOUNCED, cost};
use super::lane::Lane;
use super::request::Outgoing;
use super::{FRAMES_PER_VISIT, Waiter};

pub(super) struct Send {
    pub waiter: Waiter,
    pub message: Outgoing,
    /// `None` until its first frame has gone.
    number: Option<u64>,
    sent_bytes: usize,
    tickets: Vec<Ticket>,
}

impl Send {
    pub fn new(waiter: Waiter, message: Outgoing) -> Self {
        Self { waiter, message, number: None, sent_bytes: 0, tickets: Vec::new() }
    }

    /// A send whose one frame has gone, and still reads its source.
    pub fn leaving(waiter: Waiter, message: Outgoing, ticket: Ticket) -> Self {
        Self { sent_bytes: message.bytes(), tickets: vec![ticket], ..Self::new(waiter, message) }
    }

    fn is_whole(&self) -> bool {
        self.sent_bytes == self.message.bytes()
    }

    /// Returns whether there was room.
    fn send_part(&mut self, lane: &mut Lane, channels: &mut Channels, head: Head) -> bool {
        let bytes = self.message.bytes();
        let len = lane.max_payload.min(bytes - self.sent_bytes);
        let part = Span::host(self.message.start().wrapping_add(self.sent_bytes), len);
        // SAFETY: the buffer is lent until the send ends, which is only once its tickets are free.
        match unsafe { lane.send(channels, head, part) } {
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

    fn forget_free_tickets(&mut self, channels: &Channels) {
        self.tickets.retain(|&ticket| channels.is_pending(ticket));
    }
}

/// A send passes through the queues in the order in which they are listed, and may skip some.
#[derive(Default)]
pub(super) struct Outbox {
    /// Frames about the other rank's messages. They go first.
    pub answers: VecDeque<Head>,
    /// In the order of the calls. The first may be an eager message that has partly gone.
    queued: VecDeque<Send>,
    /// Waiting for a grant, or for word that they were taken whole, by number.
    announced: BTreeMap<u64, Send>,
    granted: VecDeque<Send>,
    /// Sent, but perhaps still being read by the transport.
    pub leaving: Vec<Send>,
    /// The number of the next message.
    pub count: u64,
    /// The part of the budget that has not been refunded.
    spent: usize,
    /// A frame of a message has gone since the last look at the deadlines.
    pub flowed: bool,
    /// A frame of a granted message has, so the receiver is working through those announced.
    pub was_pulled: bool,
}

impl Outbox {
    pub fn has_sends(&self) -> bool {
        self.has_frames() || !self.announced.is_empty() || !self.leaving.is_empty()
    }

    /// Whether it has frames of messages to send now.
    pub fn has_frames(&self) -> bool {
        !self.queued.is_empty() || !self.granted.is_empty()
    }

    pub fn push(&mut self, send: Send) {
        self.queued.push_back(send);
    }

    #[inline]
    fn can_afford(&self, bytes: usize) -> bool {
        bytes <= EAGER_BYTES && self.spent + cost(bytes) <= BUDGET
    }

    /// Whether only a refund keeps a message of `bytes` from being sent at once.
    pub fn needs_refund(&self, bytes: usize) -> bool {
        bytes <= EAGER_BYTES && !self.can_afford(bytes)
    }

    /// Sends a message as one frame, if it fits in one and nothing is ahead of it.
    ///
    /// # Safety
    ///
    /// As for [`Channels::send`].
    #[inline(always)]
    pub unsafe fn send_whole(
        &mut self,
        lane: &Lane,
        channels: &mut Channels,
        message: &Outgoing,
    ) -> Post {
        let bytes = message.bytes();
        let ready = bytes <= lane.max_payload && self.can_afford(bytes) && self.queued.is_empty();
        let Some(channel) = lane.channel().filter(|&it| ready && channels.ending(it).is_none())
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
    pub fn write(&mut self, lane: &mut Lane, channels: &mut Channels) -> bool {
        let mut answered = false;
        while let Some(&head) = self.answers.front() {
            let tag =
                if let Head::Pull { tag, .. } = head { Some(tag.to_le_bytes()) } else { None };
            if !lane.send_copy(channels, head, tag.as_ref().map_or(&[], |tag| tag)) {
                return answered;
            }
            self.answers.pop_front();
            answered = true;
        }
        let mut step = || self.write_queued(lane, channels) || self.write_granted(lane, channels);
        let flowed = (0..FRAMES_PER_VISIT).take_while(|_| step()).count() > 0;
        self.flowed |= flowed;
        answered || flowed
    }

    fn write_queued(&mut self, lane: &mut Lane, channels: &mut Channels) -> bool {
        let Some(&Send { message, number, .. }) = self.queued.front() else { return false };
        let bytes = message.bytes();
        if let Some(number) = number {
            if !self.queued[0].send_part(lane, channels, Head::Data(number)) {
                return false;
            }
        } else if self.can_afford(bytes) {
            if !self.queued[0].send_part(lane, channels, eager(&message)) {
                return false;
            }
            self.queued[0].number = Some(self.count);
            (self.count, self.spent) = (self.count + 1, self.spent + cost(bytes));
        } else {
            let head = Head::Announce { tag: message.tag, data_type: message.contents.data_type };
            let sent = self.announced.len() < MAX_ANNOUNCED
                && lane.send_copy(channels, head, &(bytes as u64).to_le_bytes());
            if sent && let Some(send) = self.queued.pop_front() {
                self.announced.insert(self.count, Send { number: Some(self.count), ..send });
                self.count += 1;
            }
            return sent;
        }
        if self.queued[0].is_whole() {
            self.leaving.extend(self.queued.pop_front());
        }
        true
    }

    fn write_granted(&mut self, lane: &mut Lane, channels: &mut Channels) -> bool {
        let Some(send @ &mut Send { number: Some(number), .. }) = self.granted.front_mut() else {
            return false;
        };
        let sent = send.is_whole() || send.send_part(lane, channels, Head::Data(number));
        if send.is_whole() {
            self.leaving.extend(self.granted.pop_front());
        }
        self.was_pulled |= sent;
        sent
    }

    /// Takes a send that has ended well.
    pub fn take_sent(&mut self, channels: &Channels) -> Option<Send> {
        let is_free = |send: &mut Send| {
            send.forget_free_tickets(channels);
            send.tickets.is_empty()
        };
        let position = self.leaving.iter_mut().position(is_free)?;
        Some(self.leaving.remove(position))
    }

    /// Whether an answer about message `number` can be meant. It may cross a retraction.
    pub fn has_begun(&self, number: u64) -> bool {
        number < self.count
    }

    pub fn hear_grant(&mut self, number: u64) {
        self.granted.extend(self.announced.remove(&number));
    }

    pub fn hear_pull(&mut self, lane: &Lane, channels: &mut Channels, number: u64, tag: u64) {
        let Some(send) = self.announced.get_mut(&number).filter(|it| it.tickets.is_empty()) else {
            return;
        };
        let source = Span::host(send.message.start(), send.message.bytes());
        // SAFETY: the buffer is lent until the send ends, which is only once its tickets are free.
        let whole = |channel| unsafe { channels.send_whole(channel, tag, source) };
        match lane.channel().filter(|_| source.len > 0).and_then(whole) {
            Some(ticket) => send.tickets.push(ticket),
            None => self.hear_grant(number),
        }
    }

    pub fn hear_taken(&mut self, number: u64) {
        self.leaving.extend(self.announced.remove(&number));
        (self.flowed, self.was_pulled) = (true, true);
    }

    pub fn hear_decline(&mut self, number: u64) -> Option<Send> {
        self.announced.get(&number).filter(|send| send.tickets.is_empty())?;
        self.announced.remove(&number)
    }

    /// `None` if that much was never spent.
    pub fn hear_refund(&mut self, bytes: u64) -> Option<()> {
        self.spent = self.spent.checked_sub(bytes.try_into().ok()?)?;
        Some(())
    }

    /// Takes the sends for which `give_up` is true, retracts them, and frees their buffers.
    pub fn retract(
        &mut self,
        channels: &mut Channels,
        mut give_up: impl FnMut(&mut Waiter, Stage) -> bool,
    ) -> Vec<Send> {
        let mut taken = Vec::new();
        for queue in [&mut self.queued, &mut self.granted] {
            for _ in 0..queue.len() {
                let Some(mut send) = queue.pop_front() else { break };
                match give_up(&mut send.waiter, Stage::InLine) {
                    true => taken.push(send),
                    false => queue.push_back(send),
                }
            }
        }
        let announced = self.announced.iter_mut();
        let numbers: Vec<_> = announced
            .filter_map(|(&number, it)| give_up(&mut it.waiter, Stage::Announced).then_some(number))
            .collect();
        taken.extend(numbers.iter().filter_map(|number| self.announced.remove(number)));
        self.answers.extend(taken.iter().filter_map(|send| send.number.map(Head::Retract)));
        taken.extend(self.leaving.extract_if(.., |it| give_up(&mut it.waiter, Stage::Leaving)));
        for &ticket in taken.iter().flat_map(|send| &send.tickets) {
            channels.quiesce(ticket);
        }
        taken
    }
}

/// What a send waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    /// Room on the lane.
    InLine,
    /// A receive.
    Announced,
    /// The transport.
    Leaving,
}

#[inline]
fn eager(message: &Outgoing) -> Head {
    Head::Eager { tag: message.tag, data_type: message.contents.data_type, bytes: message.bytes() }
}
