//! New calls, and the progress calls that move them.

use std::sync::Arc;

use allfold_collectives::Request;
use allfold_transport_core::{Channels, Error, Region, Result};

use super::Engine;
use crate::completion::Completion;
use crate::context::Context;
use crate::group::Progress;
use crate::group_id::GroupId;
use crate::history::Counters;
use crate::p2p::{CallId, Envelope, Matcher, ReceiveRequest};
use crate::rma::{ExportedMemory, Heap, HeapDescriptor, StreamOps};
use crate::stream::StreamHolds;

impl Engine {
    #[inline]
    pub fn note_caller(&mut self, thread: usize) {
        self.detector.note_caller(thread);
    }

    /// Counts a call on a matcher or a heap.
    #[inline]
    pub fn note_call(&mut self) {
        self.calls_made += 1;
        self.services.failures.note_call();
    }

    /// As [`Group::try_now`](crate::group::Group::try_now), if no other call is in flight.
    ///
    /// # Safety
    ///
    /// As for `submit`.
    #[inline]
    pub unsafe fn try_now(&mut self, id: GroupId, request: &Request) -> bool {
        self.note_call();
        self.parked_since = None;
        // SAFETY: the caller's promise is the group's.
        !self.is_busy() && unsafe { self.groups[id].try_now(request, &mut self.services) }
    }

    /// Queues a collective, and returns its number in the group.
    ///
    /// # Safety
    ///
    /// The request's buffers are valid, and used by nothing else, until the call has ended.
    #[inline]
    pub unsafe fn submit(
        &mut self,
        id: GroupId,
        request: Request,
        completion: Option<Arc<dyn Completion>>,
    ) -> Result<u64> {
        // SAFETY: the caller's promise is the group's.
        unsafe { self.groups.submit(id, request, completion, &self.services) }
            .inspect(|_| self.note_call())
    }

    /// Moves every call as far as it can go, a batch at most. Returns whether anything moved.
    #[inline]
    pub fn progress(&mut self) -> bool {
        let (mut moved, mut next) =
            (self.replays.may_hold_streams() && self.start_replays(false), 0);
        while let Some(&id) = self.groups.busy().get(next) {
            match self.groups.progress(next, &mut self.services) {
                Progress::Stalled => {}
                Progress::Progressed => {
                    (moved, self.parked_since) = (true, None);
                    if !self.groups[id].is_busy() {
                        self.free_if_closed(id);
                        continue;
                    }
                }
                Progress::Mismatch(rank) => self.investigate_mismatch(id, rank),
                Progress::Failed(error) => {
                    self.fail(id, error);
                    return true;
                }
            }
            next += 1;
        }
        if !self.matchers.busy().is_empty() && self.progress_matchers() {
            (moved, self.parked_since) = (true, None);
        }
        if !self.heaps.busy().is_empty() && self.progress_heaps() {
            (moved, self.parked_since) = (true, None);
        }
        moved |= self.checks.are_waiting() && self.end_checks();
        if self.channels().clear_blocked_links(!moved) {
            self.read_news();
            moved = true;
        }
        std::mem::take(&mut self.services.is_dirty) || moved
    }

    #[inline(never)]
    fn progress_matchers(&mut self) -> bool {
        let is_alone = self.groups.busy().is_empty() && self.matchers.busy().len() == 1;
        let (spins, mut moved) = (if is_alone { self.services.datapath.spins } else { 0 }, false);
        self.for_busy_matchers(|matcher, context| moved |= matcher.progress(context, spins));
        moved
    }

    #[inline(never)]
    fn progress_heaps(&mut self) -> bool {
        let mut moved = false;
        self.for_busy_heaps(|heap, context| moved |= heap.progress(context));
        moved
    }

    /// Lets `work` use the group's matcher. The group may be freed after it, if it is closing.
    #[inline(always)]
    pub fn with_matcher<T>(
        &mut self,
        id: GroupId,
        work: impl FnOnce(&mut Matcher, &mut Context<'_>) -> T,
    ) -> T {
        let group = &self.groups[id];
        let is_closing = group.is_closing();
        let result =
            self.matchers.with((id, is_closing), &mut self.services.context(group.spec()), work);
        if is_closing {
            self.free_if_closed(id);
        }
        result
    }

    /// As `with_matcher`, for a new call.
    #[inline(always)]
    pub fn call_matcher<T>(
        &mut self,
        id: GroupId,
        call: impl FnOnce(&mut Matcher, &mut Context<'_>) -> T,
    ) -> T {
        self.note_call();
        self.with_matcher(id, call)
    }

    /// Lets `work` use the group's heap. The group may fail after it, or be freed if it is closing.
    #[inline(always)]
    pub fn with_heap<T>(
        &mut self,
        id: GroupId,
        work: impl FnOnce(&mut Heap, &mut Context<'_>) -> T,
    ) -> T {
        let group = &self.groups[id];
        let context = &mut self.services.context(group.spec());
        let work =
            |heap: &mut Heap, context: &mut Context| (work(heap, context), heap.fault.take());
        let (result, fault) = self.heaps.with((id, group.is_closing()), context, work);
        match fault.filter(|_| group.failure().is_none()) {
            Some(fault) => self.fail(id, fault),
            None => self.free_if_closed(id),
        }
        result
    }

    pub(super) fn for_busy_matchers(
        &mut self,
        mut work: impl FnMut(&mut Matcher, &mut Context<'_>),
    ) {
        let mut next = 0;
        while let Some(&id) = self.matchers.busy().get(next) {
            self.with_matcher(id, &mut work);
            next += usize::from(self.matchers.busy().get(next) == Some(&id));
        }
    }

    pub(super) fn for_busy_heaps(&mut self, mut work: impl FnMut(&mut Heap, &mut Context<'_>)) {
        let mut next = 0;
        while let Some(&id) = self.heaps.busy().get(next) {
            self.with_heap(id, &mut work);
            next += usize::from(self.heaps.busy().get(next) == Some(&id));
        }
    }

    /// As [`Matcher::look`], with all that has reached this rank by now.
    pub fn try_probe(&mut self, id: GroupId, wanted: &ReceiveRequest) -> Result<Option<Envelope>> {
        if let Some(envelope) =
            self.with_matcher(id, |matcher, context| matcher.look(context, wanted))?
        {
            return Ok(Some(envelope));
        }
        self.poll();
        self.unpark();
        self.with_matcher(id, |matcher, context| matcher.look(context, wanted))
    }

    /// Says whether somebody waits for an async message of the group with this key.
    pub fn note_wait(&mut self, key: u64, call: CallId, is_awaited: bool) {
        match self.groups.find(key).and_then(|id| self.matchers.get_mut(id)) {
            Some(matcher) if is_awaited => matcher.begin_wait(call),
            Some(matcher) => matcher.give_up_wait(call, self.services.now()),
            None => {}
        }
    }

    /// Memory that peers can reach, for buffers or a heap.
    pub fn expose(
        &mut self,
        bytes: usize,
        given: Option<Box<dyn Region>>,
    ) -> Result<ExportedMemory> {
        self.heaps.expose(&mut self.services, bytes, given)
    }

    /// Gives a group that has sent nothing yet a heap, in place of its messages.
    pub fn open_heap(
        &mut self,
        id: GroupId,
        bytes: usize,
        given: Option<Box<dyn Region>>,
        streams: StreamOps,
    ) -> Result<(HeapDescriptor, *mut u8)> {
        let memory = self.expose(Heap::footprint(bytes, self.groups[id].spec()), given)?;
        let opened = (memory.descriptor.clone(), memory.at(0));
        self.heaps.insert(id, Heap::new(memory, bytes, streams));
        Ok(opened)
    }

    pub fn connect_heap(&mut self, id: GroupId, descriptors: Vec<HeapDescriptor>) {
        if let Some(failure) = self.groups[id].failure().cloned() {
            self.fail_heap(id, &failure);
        }
        self.with_heap(id, |heap, context| heap.connect(context, descriptors));
        self.heaps.update_is_rma_target();
    }

    #[inline]
    pub fn heap_needs_poll(&self, id: GroupId) -> bool {
        self.heaps.get(id).is_some_and(Heap::needs_poll)
    }

    pub fn holds(&mut self) -> (&mut StreamHolds, &mut Channels) {
        (&mut self.holds, &mut self.services.datapath.channels)
    }

    /// Notes that the caller has been given `error`, so that the GPU streams held for it may go on.
    /// Returns whether the error counted as delivered. It does not within `without_acknowledging`.
    pub fn acknowledge(&mut self, error: &Error) -> bool {
        let (given, now) = (self.holds.errors_delivered(), self.services.now());
        self.holds.acknowledge(error, &self.services.datapath.channels, now);
        if self.holds.are_holding() {
            self.check_holds(now);
        }
        self.holds.errors_delivered() > given
    }

    pub fn counters(&self, id: GroupId) -> Counters {
        let (group, counts) = (&self.groups[id], self.matchers.get(id).map(Matcher::counts));
        let (messages_sent, messages_arrived) = counts.unwrap_or_default();
        let stalls = self.detector.stalls(group.spec().key);
        Counters { messages_sent, messages_arrived, stalls, ..group.counters() }
    }
}
