//! The driver's calls for tagged messages.

use std::sync::Arc;

use allfold_transport_core::Result;

use super::{Driver, Guard};
use crate::completion::Completion;
use crate::context::Context;
use crate::dispatch::Engine;
use crate::group_id::GroupId;
use crate::p2p::{CallId, Delivery, Envelope, Matcher, Outgoing, ReceiveRequest};

impl Driver {
    /// Sends a message, and returns once its buffer is free.
    ///
    /// # Safety
    ///
    /// The buffer is valid and unchanged until this returns.
    pub unsafe fn send(&self, group: GroupId, message: &Outgoing) -> Result<()> {
        self.block(|mut state| {
            // SAFETY: the send ends before `block` returns or unwinds.
            let sent = state.engine.call_matcher(group, |matcher, context| unsafe {
                matcher.send(context, message, None)
            });
            self.finish_send(state, group, sent)
        })
    }

    /// Receives a message, or probes for one.
    ///
    /// # Safety
    ///
    /// The buffer is valid, and used by nothing else, until this returns.
    pub unsafe fn receive(&self, group: GroupId, wanted: &ReceiveRequest) -> Result<Delivery> {
        // SAFETY: the receive ends before `block` returns or unwinds.
        self.block(|state| unsafe { self.receive_locked(state, group, wanted) })
    }

    /// Sends and receives at once. If the send fails, the receive is withdrawn.
    ///
    /// # Safety
    ///
    /// As for `send` and `receive`.
    pub unsafe fn send_receive(
        &self,
        group: GroupId,
        message: &Outgoing,
        wanted: &ReceiveRequest,
    ) -> Result<Delivery> {
        self.block(|mut state| {
            wanted.check(state.engine.group(group).spec())?;
            // SAFETY: for each of these blocks, both calls end before `block` returns or unwinds.
            let sent = state.engine.call_matcher(group, |matcher, context| unsafe {
                matcher.send(context, message, None)
            })?;
            if sent.is_none() {
                state.engine.channels().flush();
                // SAFETY: as above.
                return unsafe { self.receive_locked(state, group, wanted) };
            }
            // SAFETY: as above.
            let posted = state
                .engine
                .with_matcher(group, |it, context| unsafe { it.post(context, wanted, None) });
            let sent = self.finish_send(state, group, Ok(sent));
            let id = posted?;
            sent.inspect_err(|_| self.withdraw(group, id))?;
            self.finish_receive(self.shared.lock(), group, id)
        })
    }

    /// Returns once all that the group's earlier sends carried has left this rank.
    pub fn flush(&self, group: GroupId) -> Result<()> {
        self.block(|mut state| {
            let flush = state.engine.call_matcher(group, |it, context| it.flush(context, None));
            self.finish_send(state, group, flush.map(Some))
        })
    }

    /// The envelope of the first message that `wanted` matches, if one has come.
    pub fn try_probe(&self, group: GroupId, wanted: &ReceiveRequest) -> Result<Option<Envelope>> {
        let mut state = self.lock()?;
        let found = state.engine.try_probe(group, wanted);
        // The poll has disarmed the transport.
        self.shared.wake_leader(&mut state);
        self.shared.unlock_after_change(state);
        found
    }

    /// Starts a send, and returns its id if it is still in flight. An error here means that it did
    /// not start.
    ///
    /// # Safety
    ///
    /// The buffer is valid and unchanged until `completion` is called.
    pub unsafe fn start_send(
        &self,
        group: GroupId,
        message: &Outgoing,
        completion: &Arc<dyn Completion>,
    ) -> Result<Option<CallId>> {
        // SAFETY: the caller's promise is the matcher's.
        self.start_call(group, |it, context| unsafe {
            it.send(context, message, Some(completion))
        })?
    }

    /// Starts a receive or a probe. Unless this fails, the caller must `collect` or `withdraw` it.
    ///
    /// # Safety
    ///
    /// The buffer is valid, and nothing else writes it, until the receive is withdrawn. Once
    /// `completion` has been called the caller may instead take the buffer and collect the receive.
    pub unsafe fn start_receive(
        &self,
        group: GroupId,
        wanted: &ReceiveRequest,
        completion: &Arc<dyn Completion>,
    ) -> Result<CallId> {
        let completion = Some(completion.clone());
        // SAFETY: the caller's promise is the matcher's.
        self.start_call(group, |matcher, context| unsafe {
            matcher.post(context, wanted, completion)
        })?
    }

    /// Says whether somebody waits for a send or receive that was started. Its timeout runs only
    /// while that is so. The group is named by its key, because it may have ended and its id been
    /// reused.
    pub fn note_wait(&self, key: u64, id: CallId, is_awaited: bool) {
        let Ok(mut state) = self.lock() else { return };
        state.engine.note_wait(key, id, is_awaited);
        // Whoever leads next sees the new deadline, but one who is asleep must be woken for it.
        match is_awaited && (state.leadership.is_asleep() || !self.shared.has_threads()) {
            true => self.shared.unlock_and_wake(state),
            false => self.shared.unlock(state),
        }
    }

    /// Starts a `flush`.
    pub fn start_flush(&self, group: GroupId, completion: &Arc<dyn Completion>) -> Result<()> {
        self.start_call(group, |it, context| it.flush(context, Some(completion.clone())))?.map(drop)
    }

    /// Hands over the message of a receive whose completion has been called.
    ///
    /// # Panics
    ///
    /// If that receive is in flight.
    pub fn collect(&self, group: GroupId, id: CallId) -> Result<Delivery> {
        self.change(|engine| engine.with_matcher(group, |it, context| it.collect(context, id)))?
            .expect("the receive has ended")
    }

    /// Undoes a receive that has not been collected. Its message, if it has one, goes back in line.
    pub fn withdraw(&self, group: GroupId, id: CallId) {
        let _ = self.change(|engine| {
            engine.with_matcher(group, |matcher, context| {
                let completion = matcher.withdraw(context, id);
                matcher.progress(context, 0);
                completion
            })
        });
    }

    fn start_call<T>(
        &self,
        group: GroupId,
        call: impl FnOnce(&mut Matcher, &mut Context) -> T,
    ) -> Result<T> {
        self.change(|engine| engine.call_matcher(group, call))
    }

    fn change<T>(&self, work: impl FnOnce(&mut Engine) -> T) -> Result<T> {
        let mut state = self.enter()?;
        let result = work(&mut state.engine);
        self.shared.unlock_after_change(state);
        Ok(result)
    }

    #[inline(always)]
    fn finish_send(
        &self,
        state: Guard<'_>,
        group: GroupId,
        started: Result<Option<CallId>>,
    ) -> Result<()> {
        let Ok(Some(id)) = started else {
            self.shared.unlock_after_change(state);
            return started.map(drop);
        };
        self.await_send(state, group, id)
    }

    #[inline(never)]
    fn await_send(&self, state: Guard<'_>, group: GroupId, id: CallId) -> Result<()> {
        self.shared
            .wait_until(state, |engine| engine.with_matcher(group, |it, _| it.take_outcome(id)))
    }

    /// # Safety
    ///
    /// As for `receive`.
    #[inline(always)]
    unsafe fn receive_locked(
        &self,
        mut state: Guard<'_>,
        group: GroupId,
        wanted: &ReceiveRequest,
    ) -> Result<Delivery> {
        // SAFETY: the caller's promise is the matcher's.
        let now =
            |it: &mut Matcher, context: &mut Context| unsafe { it.receive_now(context, wanted) };
        if state.leadership.is_vacant()
            && let Some(envelope) = state.engine.call_matcher(group, now)
        {
            self.shared.unlock_after_call(state, false);
            return Ok(Delivery { envelope, contents: None });
        }
        // SAFETY: `finish_receive` collects it.
        let post =
            |it: &mut Matcher, context: &mut Context| unsafe { it.post(context, wanted, None) };
        match state.engine.call_matcher(group, post) {
            Ok(id) => self.finish_receive(state, group, id),
            Err(error) => {
                self.shared.unlock_after_change(state);
                Err(error)
            }
        }
    }

    #[inline(never)]
    fn finish_receive(&self, state: Guard<'_>, group: GroupId, id: CallId) -> Result<Delivery> {
        self.shared.wait_until(state, |engine| {
            engine.with_matcher(group, |it, context| it.collect(context, id))
        })
    }
}
