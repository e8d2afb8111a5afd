//! Receives and probes: matching them with messages, and handing those over or back.

use std::collections::BTreeMap;
use std::sync::Arc;

use allfold_reduce::Operands;
use allfold_transport_core::{Error, Result};

use super::frame::Head;
use super::inbox::{Place, Record};
use super::request::{Delivery, Envelope, ReceiveRequest, Sink, Source, explain};
use super::storage::Storage;
use super::{CallHandle, CallId, Context, Matcher, MessageId, PeerState};
use crate::completion::Completion;

pub(super) struct Receive {
    pub handle: CallHandle,
    pub wanted: ReceiveRequest,
    /// The receive is in the matcher's `posted`.
    is_posted: bool,
    /// The peer that it waits for, if it is in flight and waits for one.
    pub awaits: Option<usize>,
    /// The message that it has matched.
    pub matched: Option<MessageId>,
    /// `None` while it is in flight.
    pub result: Option<Result<Envelope>>,
}

impl Context<'_> {
    /// Copies `bytes` of a message that has `total_bytes`.
    ///
    /// # Safety
    ///
    /// The two are valid for `bytes`, and do not overlap.
    #[inline]
    pub(super) unsafe fn copy(
        &mut self,
        from: *const u8,
        to: *mut u8,
        bytes: usize,
        total_bytes: usize,
    ) {
        let streamed = (total_bytes > self.env.cache_bytes).into();
        let (sources, destinations) = (&[from], &[to]);
        let operands = Operands { streamed, ..Operands::new(sources, destinations, bytes) };
        // SAFETY: the caller vouches for the operands.
        unsafe { self.datapath.compute.copy(&operands) };
    }
}

impl Matcher {
    /// Takes a message straight from its link, if nothing comes before either of them.
    ///
    /// # Safety
    ///
    /// The buffer is valid, and used by nothing else, during this call.
    #[inline(always)]
    pub unsafe fn receive_now(
        &mut self,
        context: &mut Context<'_>,
        wanted: &ReceiveRequest,
    ) -> Option<Envelope> {
        let (Source::Rank(rank), Sink::Buffer(buffer)) = (wanted.from, &wanted.sink) else {
            return None;
        };
        let &peer = self.index_of.get(&rank)?;
        let PeerState { channel, inbox, outbox, close_reason, .. } = &mut self.peers[peer];
        let is_first = self.posted.is_empty()
            && (self.unexpected.is_empty() || inbox.records.is_empty())
            && self.failure.is_none()
            && close_reason.is_none();
        let channel = channel.remote.filter(|_| is_first && buffer.vet().is_ok())?;
        let (start, capacity) = buffer.output;
        let capacity_bytes = capacity * buffer.data_type.size();
        let frame =
            context.datapath.channels.peek(channel, capacity_bytes, context.datapath.spins)?;
        let Head::Eager { tag, data_type, bytes } = Head::decode(frame.stamp)? else { return None };
        let envelope = Envelope::new(rank, tag, data_type, bytes)?;
        if bytes != frame.len
            || !wanted.matches(rank, tag)
            || !wanted.sink.suits(&envelope)
            || !inbox.can_afford(bytes)
        {
            return None;
        }
        // SAFETY: the frame is lent until the release, and the buffer has room for it.
        unsafe { context.copy(frame.payload.as_ptr(), start, bytes, bytes) };
        context.datapath.channels.release(channel, bytes);
        inbox.count_unrecorded(bytes, &mut outbox.answers);
        self.answer(context, peer);
        Some(envelope)
    }

    /// Starts a receive. Its caller must `collect` or `withdraw` it.
    ///
    /// # Safety
    ///
    /// The buffer is valid, and used by nothing else, until then or until the receive fails.
    pub unsafe fn post(
        &mut self,
        context: &mut Context<'_>,
        wanted: &ReceiveRequest,
        completion: Option<Arc<dyn Completion>>,
    ) -> Result<CallId> {
        wanted.check(context.group)?;
        self.admit(wanted, context.group)?;
        let handle = self.new_handle(completion);
        let id = handle.id;
        let (wanted, is_posted) = (*wanted, false);
        let receive =
            Receive { handle, wanted, is_posted, awaits: None, matched: None, result: None };
        self.receives.insert(id, receive);
        self.match_receive(context, id);
        Ok(id)
    }

    /// The first message that has come of those that `wanted` matches. It fails if none ever will.
    pub fn look(
        &mut self,
        context: &mut Context<'_>,
        wanted: &ReceiveRequest,
    ) -> Result<Option<Envelope>> {
        wanted.check(context.group)?;
        self.admit(wanted, context.group)?;
        let close_reason = match wanted.from {
            _ if self.unexpected.find(wanted).is_some() => None,
            Source::Rank(rank) => self.watch(context, rank),
            Source::Any => self.watch_all(context),
        };
        match (self.unexpected.find(wanted), close_reason) {
            (Some(message), _) => Ok(Some(self.record(message).envelope)),
            (None, Some(close_reason)) => Err(explain(close_reason, wanted, context.group)),
            (None, None) => Ok(None),
        }
    }

    /// Ends a receive for good, and hands over its message. `None` if it is in flight.
    pub fn collect(&mut self, context: &mut Context<'_>, id: CallId) -> Option<Result<Delivery>> {
        let result = self.receives.get_mut(&id)?.result.take()?;
        let mut contents = None;
        if let Some(message) = self.receives.remove(&id)?.matched {
            if let Place::Own(storage) = self.remove(message).place {
                contents = Some(storage);
            }
            self.answer(context, message.peer);
        }
        Some(result.map(|envelope| Delivery { envelope, contents }))
    }

    /// Undoes a receive, whether it has ended or not. Returns its completion, which may own its
    /// buffer, and so must not be dropped while the engine is locked.
    pub fn withdraw(
        &mut self,
        context: &mut Context<'_>,
        id: CallId,
    ) -> Option<Arc<dyn Completion>> {
        self.stall_check.end(id);
        self.unpost(id);
        self.set_awaited(id, None);
        self.unmatch(context, id);
        self.receives.remove(&id)?.handle.completion
    }

    /// Matches a receive that holds nothing with the first message that it can, or posts it.
    pub(super) fn match_receive(&mut self, context: &mut Context<'_>, id: CallId) {
        let receive = known(&mut self.receives, id);
        let wanted = receive.wanted;
        if let Some(message) = self.unexpected.find(&wanted) {
            return self.bind(context, id, message);
        }
        receive.is_posted = true;
        self.posted.insert(id, &wanted);
        let named = match wanted.from {
            Source::Rank(rank) => Some(self.peer(context, rank)),
            Source::Any => None,
        };
        self.set_awaited(id, named);
    }

    /// Shows a message that no receive holds to the posted ones, oldest first, until one takes it.
    /// Returns whether it is left unmatched.
    pub(super) fn match_message(&mut self, context: &mut Context<'_>, message: MessageId) -> bool {
        loop {
            let records = &self.peers[message.peer].inbox.records;
            let Some(&Record { envelope, arrival, matched_by: None, .. }) =
                records.get(&message.number)
            else {
                return false;
            };
            let Some(id) = self.posted.find(&envelope) else {
                self.unexpected.insert(arrival, &envelope, message);
                return true;
            };
            self.bind(context, id, message);
        }
    }

    /// Gives a receive the message that it matches, or else ends it.
    fn bind(&mut self, context: &mut Context<'_>, id: CallId, message: MessageId) {
        self.unpost(id);
        let sink = self.receive(id).wanted.sink;
        let PeerState { inbox, close_reason, .. } = &mut self.peers[message.peer];
        let record = inbox.record(message.number);
        let (envelope, bytes) = (record.envelope, record.bytes());
        if !sink.suits(&envelope) {
            return self.end_receive(context, id, Err(sink.refuse(&envelope)));
        }
        let loss = match record.place {
            Place::NoMemory => Some(Storage::refusal(bytes)),
            _ => close_reason.clone().filter(|_| !record.is_complete()),
        };
        match (sink, loss) {
            (Sink::Nowhere, _) => return self.end_receive(context, id, Ok(envelope)),
            (_, Some(loss)) => {
                self.remove(message);
                return self.end_receive(context, id, Err(loss));
            }
            (Sink::Buffer(buffer), None) => {
                if let Some(start) = record.start() {
                    // SAFETY: that much has been written to the record's own memory, and the
                    // buffer, which `post` was promised, suits the message.
                    unsafe { context.copy(start, buffer.output.0, record.received_bytes, bytes) };
                }
                record.place = Place::Lent(buffer.output.0);
            }
            (Sink::Fresh(_), None) if record.start().is_some() => {}
            (Sink::Fresh(data_type), None) => match Storage::new(bytes, data_type) {
                Some(storage) => record.place = Place::Own(storage),
                None => return self.end_receive(context, id, Err(Storage::refusal(bytes))),
            },
        }
        record.matched_by = Some(id);
        self.unexpected.remove(record.arrival);
        let is_complete = record.is_complete();
        self.request_data(context, message);
        if !self.peers[message.peer].outbox.answers.is_empty() {
            self.activate(message.peer);
        }
        self.receive(id).matched = Some(message);
        match is_complete {
            true => self.end_receive(context, id, Ok(envelope)),
            false => self.set_awaited(id, Some(message.peer)),
        }
    }

    /// Offers a receive's message to the other receives again, with all of it that has come.
    pub(super) fn unmatch(&mut self, context: &mut Context<'_>, id: CallId) {
        let Some(message) = self.receive(id).matched.take() else { return };
        self.cancel_transfer(context, message);
        let record = self.record(message);
        record.matched_by = None;
        if record.is_long_and_announced() {
            record.place = Place::Undecided;
        } else if let Place::Lent(buffer) = record.place {
            record.place = record.fresh_place();
            if let Some(start) = record.start() {
                // SAFETY: the buffer is lent until the receive ends, and both can hold the message.
                unsafe { context.copy(buffer, start, record.received_bytes, record.bytes()) };
            }
        }
        self.match_message(context, message);
    }

    /// Fails a receive in flight. Its message, if it holds one, is lost with it.
    pub(super) fn lose_receive(&mut self, context: &mut Context<'_>, id: CallId, error: Error) {
        if let Some(message) = self.receive(id).matched {
            self.cancel_transfer(context, message);
            self.remove(message);
        }
        self.end_receive(context, id, Err(error));
    }

    pub(super) fn end_receive(
        &mut self,
        context: &mut Context<'_>,
        id: CallId,
        result: Result<Envelope>,
    ) {
        self.stall_check.end(id);
        self.unpost(id);
        self.set_awaited(id, None);
        let receive = self.receive(id);
        let result = result.inspect_err(|error| context.note_failure(error));
        let result = result.map_err(|error| explain(error, &receive.wanted, context.group));
        if let Some(completion) = &receive.handle.completion {
            context.finished.push((completion.clone(), result.clone().map(drop)));
        }
        receive.result = Some(result);
    }

    /// Forgets a message. A receive that had matched it is left without one.
    pub(super) fn remove(&mut self, message: MessageId) -> Record {
        let PeerState { inbox, outbox, .. } = &mut self.peers[message.peer];
        let record = inbox.remove(message.number, &mut outbox.answers);
        self.unexpected.remove(record.arrival);
        if let Some(receive) = record.matched_by.and_then(|id| self.receives.get_mut(&id)) {
            receive.matched = None;
        } else if record.matched_by.is_none() {
            self.activate(message.peer);
        }
        record
    }

    /// Sends a peer the answers that are due.
    #[inline]
    fn answer(&mut self, context: &mut Context<'_>, peer: usize) {
        if !self.peers[peer].outbox.answers.is_empty() && self.failure.is_none() {
            self.write_now(context, peer);
        }
    }

    fn unpost(&mut self, id: CallId) {
        let receive = known(&mut self.receives, id);
        if std::mem::take(&mut receive.is_posted) {
            self.posted.remove(id, &receive.wanted);
            if receive.wanted.from == Source::Any && self.posted.wildcard().is_none() {
                self.wildcards.since = None;
            }
        }
    }

    fn set_awaited(&mut self, id: CallId, peer: Option<usize>) {
        self.stall_check.restart(id);
        if let Some(before) = std::mem::replace(&mut self.receive(id).awaits, peer) {
            let PeerState { awaited_by, awaited_since, .. } = &mut self.peers[before];
            *awaited_by -= 1;
            awaited_since.take_if(|_| *awaited_by == 0);
        }
        if let Some(peer) = peer {
            self.peers[peer].awaited_by += 1;
            self.activate(peer);
        }
    }

    fn receive(&mut self, id: CallId) -> &mut Receive {
        known(&mut self.receives, id)
    }

    pub(super) fn record(&mut self, message: MessageId) -> &mut Record {
        self.peers[message.peer].inbox.record(message.number)
    }
}

#[inline]
fn known(receives: &mut BTreeMap<CallId, Receive>, id: CallId) -> &mut Receive {
    receives.get_mut(&id).expect("a receive is known until it is claimed or withdrawn")
}
