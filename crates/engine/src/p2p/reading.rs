//! Reading one rank's frames. None is trusted: one that breaks the protocol ends its link.

use allfold_transport_core::Message;

use super::frame::{Head, INLINE_BYTES};
use super::inbox::Protocol;
use super::request::Envelope;
use super::{Context, FRAMES_PER_POLL, Matcher, MessageId, PeerState};

/// What a frame led to.
enum Effect {
    EndedReceive,
    Other,
}

impl Matcher {
    /// Reads a peer's frames. Returns whether anything moved.
    pub(super) fn read(&mut self, context: &mut Context<'_>, peer: usize, spins: u32) -> bool {
        let mut frames = 0;
        loop {
            let PeerState { rank, channel, close_reason, .. } = &mut self.peers[peer];
            let channels = &mut context.datapath.channels;
            let Some(frame) = channel.peek(channels, if frames == 0 { spins } else { 0 }) else {
                if close_reason.is_none()
                    && let Some(channel) = channel.remote
                    && channels.close_reason(channel).is_some()
                {
                    *close_reason = context.explain_end(*rank, channel);
                }
                return self.fail_those_awaiting(context, peer) || frames > 0;
            };
            // As above, control messages come first. The declined send has this peer polled again.
            if channels.has_news() && matches!(Head::decode(frame.stamp), Some(Head::Decline(_))) {
                return true;
            }
            let is_heard = close_reason.is_none();
            let effect = if is_heard { self.handle_frame(context, peer, frame) } else { None };
            self.peers[peer].channel.release(&mut context.datapath.channels, frame.len);
            if is_heard && effect.is_none() {
                let PeerState { rank, close_reason, .. } = &mut self.peers[peer];
                *close_reason = Some(context.cut_off(*rank, "it sent a malformed message frame"));
            }
            frames += 1;
            // The next message is left on its link, from where its receive can take it with one copy.
            let pauses = frames >= FRAMES_PER_POLL || matches!(effect, Some(Effect::EndedReceive));
            if pauses && !self.peers[peer].channel.has_backlog(&context.datapath.channels) {
                return true;
            }
        }
    }

    /// `None` if the frame breaks the protocol.
    fn handle_frame(
        &mut self,
        context: &mut Context<'_>,
        peer: usize,
        frame: Message,
    ) -> Option<Effect> {
        let PeerState { rank, channel, inbox, outbox, .. } = &mut self.peers[peer];
        // SAFETY: the frame is lent until its release, which comes after this.
        let payload = unsafe { std::slice::from_raw_parts(frame.payload.as_ptr(), frame.len) };
        match Head::decode(frame.stamp)? {
            Head::Eager { tag, data_type, bytes } if payload.len() <= bytes => {
                let envelope = Envelope::new(*rank, tag, data_type, bytes)?;
                return self.arrive(context, peer, (envelope, Protocol::Eager), payload);
            }
            Head::Rts { tag, data_type } => {
                let (length, contents) = payload.split_first_chunk()?;
                let bytes = isize::try_from(u64::from_le_bytes(*length)).ok()?.unsigned_abs();
                let envelope = Envelope::new(*rank, tag, data_type, bytes)?;
                let protocol = match contents.len() {
                    len @ ..=INLINE_BYTES if len == bytes => Protocol::Inline,
                    0 => Protocol::Announced,
                    _ => return None,
                };
                let effect = self.arrive(context, peer, (envelope, protocol), contents);
                let PeerState { inbox, outbox, .. } = &mut self.peers[peer];
                inbox.prefetch(&mut outbox.answers);
                return effect;
            }
            Head::Data(number) if inbox.has_begun(number) && !payload.is_empty() => {
                let message = MessageId { peer, number };
                // The sender could not start a rendezvous transfer, and sends frames instead.
                self.finish_transfer(context, message);
                let record = self.peers[peer].inbox.records.get(&number);
                let is_expected = record.is_none_or(|record| record.expects(payload.len()));
                return is_expected.then(|| self.store(context, message, payload));
            }
            Head::Cts(number) if outbox.has_begun(number) && !payload.is_empty() => {
                let tag = u64::from_le_bytes(payload.try_into().ok()?);
                outbox.handle_transfer_cts(channel, &mut context.datapath.channels, number, tag);
            }
            _ if !payload.is_empty() => return None,
            Head::Retract(number) if inbox.has_begun(number) => {
                self.finish_transfer(context, MessageId { peer, number });
                let inbox = &self.peers[peer].inbox;
                if inbox.records.get(&number).is_some_and(|record| record.can_be_retracted())
                    && let Some(matched_by) = self.remove(MessageId { peer, number }).matched_by
                {
                    self.match_receive(context, matched_by);
                }
            }
            Head::Cts(number) if outbox.has_begun(number) => outbox.handle_cts(number),
            Head::Ack(number) if outbox.has_begun(number) => outbox.handle_ack(number),
            Head::Decline(number) if outbox.has_begun(number) => {
                if let Some(send) = outbox.handle_decline(number) {
                    let error = context.lost(*rank, "it closed the group");
                    self.end_send(context, send, Err(error));
                }
            }
            Head::Credit(bytes) => outbox.handle_credit(bytes)?,
            _ => return None,
        }
        Some(Effect::Other)
    }

    /// Records and matches a message, of which `part` is the start. `None` if it is over budget.
    #[inline]
    fn arrive(
        &mut self,
        context: &mut Context<'_>,
        peer: usize,
        (envelope, protocol): (Envelope, Protocol),
        part: &[u8],
    ) -> Option<Effect> {
        let number = self.peers[peer].inbox.add(envelope, self.arrivals, protocol)?;
        self.arrivals += 1;
        let message = MessageId { peer, number };
        let is_unexpected = self.match_message(context, message);
        if protocol == Protocol::Announced {
            return Some(Effect::Other);
        } else if is_unexpected {
            let record = self.record(message);
            record.place = record.fresh_place();
        } else if envelope.len == 0 {
            return Some(Effect::EndedReceive);
        }
        Some(self.store(context, message, part))
    }

    /// Stores the next bytes of a message, which must have that many more.
    fn store(&mut self, context: &mut Context<'_>, message: MessageId, part: &[u8]) -> Effect {
        let inbox = &mut self.peers[message.peer].inbox;
        inbox.has_moved = true;
        let Some(record) = inbox.records.get_mut(&message.number) else { return Effect::Other };
        if let Some(start) = record.start() {
            let to = start.wrapping_add(record.received_bytes);
            // SAFETY: a record's place has room for all its bytes, and the part is within them.
            unsafe { context.copy(part.as_ptr(), to, part.len(), record.bytes()) };
        }
        record.received_bytes += part.len();
        let Some(matched_by) = record.matched_by.filter(|_| record.is_complete()) else {
            return Effect::Other;
        };
        let envelope = record.envelope;
        self.end_receive(context, matched_by, Ok(envelope));
        Effect::EndedReceive
    }

    /// Fails the receives that wait for a peer, if it has ended. Returns whether there were any.
    fn fail_those_awaiting(&mut self, context: &mut Context<'_>, peer: usize) -> bool {
        let PeerState { rank, close_reason: Some(ref close_reason), awaited_by: 1.., .. } =
            self.peers[peer]
        else {
            return false;
        };
        let close_reason = close_reason.clone();
        while let Some(id) = self.posted.naming(rank) {
            self.end_receive(context, id, Err(close_reason.clone()));
        }
        // End the receives that the peer was filling. There can be no more of them later.
        if let PeerState { inbox, awaited_by: 1.., .. } = &self.peers[peer] {
            let matched = inbox.records.values().filter_map(|record| record.matched_by);
            let filling = matched.filter(|id| self.receives[id].result.is_none());
            for id in filling.collect::<Vec<_>>() {
                self.lose_receive(context, id, close_reason.clone());
            }
        }
        true
    }
}
