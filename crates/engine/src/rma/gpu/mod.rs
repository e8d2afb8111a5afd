//! One-sided calls on a stream, as the engine sees them.
//!
//! Where kernels can reach every rank's heap, a call is one kernel, which `tracker` follows. It
//! needs nothing of the engine but a deadline for its wait, unless it is `deferred`. Otherwise a
//! call holds its stream, and is `staged`. The heap is then pinned memory, unless the network
//! reaches the device. A graph has each call `saved`.

mod deferred;
mod saved;
mod staged;
mod tracker;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use allfold_gpu_core::Memory;
use allfold_transport_core::{Error, ErrorKind, Result};

pub(crate) use self::deferred::Deferred;
pub(crate) use self::saved::{Holding, SavedOp};
pub(crate) use self::staged::{PIECE_BYTES, SLOTS, Staged};
use self::tracker::StoppedWaits;
pub(crate) use self::tracker::{OpId, OpTracker};
use super::{Heap, OneSided, explain, memory};
use crate::completion::Completion;
use crate::context::Context;
use crate::stream::{Blocker, LaunchHandle, StreamHold, next_poll};

/// What the engine has to do for a call on a stream.
pub(crate) enum StreamOpKind {
    /// To see that a kernel's wait ends in time.
    KernelWait(OpId),
    /// The same, for a replay that is waiting.
    ReplayedWait(OpId),
    /// To hold the stream until a word of host memory is right.
    HostWait(LaunchHandle),
    /// To hold it for a put that needs no slot, with its call once that has been made.
    DirectPut(LaunchHandle, Option<u64>),
    Stage(Staged),
    Defer(Deferred),
}

impl StreamOpKind {
    fn into_launch(self) -> Option<LaunchHandle> {
        match self {
            Self::KernelWait(_) | Self::ReplayedWait(_) => None,
            Self::HostWait(launch)
            | Self::DirectPut(launch, _)
            | Self::Stage(Staged { launch, .. })
            | Self::Defer(Deferred { launch, .. }) => Some(launch),
        }
    }
}

struct StreamOp {
    number: u64,
    request: OneSided,
    kind: StreamOpKind,
    completion: Option<Arc<dyn Completion>>,
    has_arrived: bool,
    /// Since when its stream has stood at it, if it is a wait.
    since: Option<Duration>,
}

/// The part of a heap that serves streams.
#[derive(Default)]
pub(crate) struct StreamOps {
    tracker: Option<Arc<OpTracker>>,
    /// The memory that has the slots, and their offset in it.
    staging: Option<(Arc<dyn Memory>, usize)>,
    /// The job that has the slots.
    slot_owner: Option<u64>,
    stream_ops: VecDeque<StreamOp>,
    stream_ops_made: u64,
    /// How many RMA operations had ended at the last poll.
    ops_ended: u64,
    stalled_since: Option<Duration>,
    /// How many errors this rank had been given when the last stream operation was made.
    errors_delivered: u64,
    error_grace: Duration,
    /// Some graph has had a call that may wait, so a failure must not let later waits pass unnoticed.
    has_captures: bool,
    unstopped: Option<StoppedWaits>,
}

/// How many RMA operations and stream operations there have been.
pub(super) type Issued = (u64, u64);

impl StreamOps {
    pub fn new(
        tracker: Option<Arc<OpTracker>>,
        staging: Option<(Arc<dyn Memory>, usize)>,
        error_grace: Duration,
    ) -> Self {
        Self { tracker, staging, error_grace, ..Self::default() }
    }

    #[inline]
    pub(super) fn has_stream_ops(&self) -> bool {
        !self.stream_ops.is_empty()
    }

    pub(super) fn issued(&self) -> Issued {
        (self.tracker.as_ref().map_or(0, |tracker| tracker.progress().0), self.stream_ops_made)
    }

    /// Whether all that had been issued by then has ended.
    pub(super) fn are_past(&self, (ops, stream_ops): Issued) -> bool {
        self.tracker.as_ref().is_none_or(|tracker| tracker.progress().1 >= ops)
            && self.stream_ops.front().is_none_or(|op| op.number > stream_ops)
    }

    pub(super) fn restart_clocks(&mut self) {
        self.stalled_since = None;
        self.stream_ops.iter_mut().for_each(|op| op.since = None);
    }

    fn tracker(&self) -> &OpTracker {
        self.tracker.as_ref().expect("the heap is device memory")
    }
}

impl Heap {
    /// Takes on a call that has been checked, and put on its stream.
    pub fn add_stream_op(
        &mut self,
        context: &mut Context<'_>,
        (request, mut kind): (OneSided, StreamOpKind),
        completion: Option<&Arc<dyn Completion>>,
        errors_delivered: u64,
    ) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)?;
        if let (StreamOpKind::Defer(deferred), Some(rank)) = (&mut kind, request.rank()) {
            deferred.comparison = self.compare_arrays(context, rank, request.reach());
        }
        let streams = &mut self.streams;
        if streams.stream_ops.is_empty() {
            streams.stalled_since = None;
        }
        (streams.stream_ops_made, streams.errors_delivered) =
            (streams.stream_ops_made + 1, errors_delivered);
        let (number, completion) = (streams.stream_ops_made, completion.cloned());
        let op = StreamOp { number, request, kind, completion, has_arrived: false, since: None };
        streams.stream_ops.push_back(op);
        self.progress(context);
        Ok(())
    }

    /// Notes that a graph has a call, unless the heap has failed.
    pub fn capture(&mut self) -> Result<()> {
        self.streams.has_captures = true;
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Takes on a call that a replay has reached. If the heap has failed, this returns what holds its
    /// stream instead.
    pub fn replay(
        &mut self,
        context: &mut Context<'_>,
        op: (OneSided, StreamOpKind),
    ) -> Option<Vec<Blocker>> {
        if self.failure.is_none() {
            return self.add_stream_op(context, op, None, 0).ok().and(None);
        }
        let waits = self.streams.unstopped.take().map(|it| Blocker::Waits(Box::new(it)));
        let launch = op.1.into_launch().map_or(Blocker::Waits(Box::new(())), Blocker::Launch);
        Some(waits.into_iter().chain([launch]).collect())
    }

    /// Returns whether anything moved.
    #[inline(never)]
    pub(super) fn advance_stream_ops(&mut self, context: &mut Context<'_>) -> bool {
        let (mut stream_ops, mut moved) = (std::mem::take(&mut self.streams.stream_ops), false);
        stream_ops.retain_mut(|op| {
            let had_arrived = op.has_arrived;
            let has_ended = self.advance_op(context, op, &mut moved);
            moved |= has_ended || op.has_arrived != had_arrived;
            let completion = op.completion.take_if(|_| has_ended);
            context.finished.extend(completion.map(|completion| (completion, Ok(()))));
            !has_ended
        });
        self.streams.stream_ops = stream_ops;
        self.streams.stalled_since.take_if(|_| moved);
        moved
    }

    /// Returns whether it has ended.
    fn advance_op(
        &mut self,
        context: &mut Context<'_>,
        op: &mut StreamOp,
        moved: &mut bool,
    ) -> bool {
        op.has_arrived = match &mut op.kind {
            StreamOpKind::KernelWait(id) => self.streams.tracker().has_begun(*id),
            StreamOpKind::ReplayedWait(_) => true,
            StreamOpKind::HostWait(launch)
            | StreamOpKind::DirectPut(launch, _)
            | StreamOpKind::Stage(Staged { launch, .. })
            | StreamOpKind::Defer(Deferred { launch, .. }) => launch.has_arrived(),
        };
        match (&mut op.kind, op.request) {
            _ if !op.has_arrived => false,
            (StreamOpKind::KernelWait(id), _) => self.streams.tracker().has_ended(*id),
            (StreamOpKind::ReplayedWait(id), _) => self.streams.tracker().has_passed(*id),
            (StreamOpKind::HostWait(_), OneSided::Wait { offset, until, .. }) => {
                // SAFETY: the word was checked to lie in the heap.
                until.holds(unsafe { memory::load(self.memory.at(offset)) })
            }
            (StreamOpKind::HostWait(_), _) => unreachable!("only a wait holds its stream"),
            (StreamOpKind::Defer(deferred), _) => {
                deferred.comparison.is_none_or(|call| self.has_completed(call))
                    && deferred.advance(self.streams.tracker())
            }
            (StreamOpKind::DirectPut(_, Some(call)), _) => self.has_completed(*call),
            (StreamOpKind::DirectPut(_, call), request) => {
                let rank = request.rank().expect("a put has a target");
                // SAFETY: it was checked, and its source lies in this heap.
                *call = unsafe { self.start_detached(context, rank, request) };
                call.is_none()
            }
            (StreamOpKind::Stage(staged), request) => {
                if *self.streams.slot_owner.get_or_insert(op.number) != op.number {
                    return false;
                }
                let (memory, offset) = self.streams.staging.as_ref().expect("the heap has slots");
                let staging = (memory.address() as *mut u8).wrapping_add(*offset);
                let steps = staged.steps();
                let has_ended = staged.advance(self, context, &request, staging);
                *moved |= staged.steps() != steps;
                self.streams.slot_owner.take_if(|_| has_ended);
                has_ended
            }
        }
    }

    /// Notes a fault if a stream has stood still for too long. Returns the time of the next check.
    pub(super) fn check_streams(
        &mut self,
        context: &Context<'_>,
        now: Duration,
    ) -> Option<Duration> {
        let (streams, group) = (&mut self.streams, context.group);
        let ended = streams.tracker.as_ref().map_or(0, |tracker| tracker.progress().1);
        let has_moved = std::mem::replace(&mut streams.ops_ended, ended) != ended;
        let is_awaited =
            streams.has_stream_ops() || self.sync_calls.iter().any(|it| it.issued.0 > ended);
        // A transfer has a deadline of its own, which names the right rank.
        if has_moved || !is_awaited || !self.calls.is_empty() {
            streams.stalled_since = None;
        }
        if !is_awaited {
            // The last RMA operation of a quiet may have ended since the heap was polled.
            return has_moved.then_some(now);
        }
        let since = *streams.stalled_since.get_or_insert(now);
        let (who, timeout) = (|| context.env.describe(group, group.rank), group.timeout);
        let mut is_waiting = false;
        for op in streams.stream_ops.iter_mut().filter(|op| op.has_arrived) {
            let OneSided::Wait { until, .. } = op.request else { continue };
            is_waiting = true;
            if now >= *op.since.get_or_insert(now) + timeout {
                let message =
                    format!("a stream of {} waited {timeout:?} for a word to be {until:?}.", who());
                self.fault = Some(Error::new(ErrorKind::Deadline, message));
            }
        }
        if !is_waiting && now >= since + timeout {
            let message = format!(
                "after {timeout:?}, a stream of {} has not passed a call: what is ahead of it is \
                 slow or stuck, or its GPU has failed.",
                who()
            );
            self.fault = Some(group.blame(Error::new(ErrorKind::Deadline, message), [group.rank]));
        }
        Some(next_poll(since, now))
    }

    /// For a heap that is dropped. What follows a wait that is cut short must not pass for right.
    pub(super) fn refuse_stream_waits(&mut self, context: &Context<'_>) {
        if self.streams.stream_ops.iter().any(|op| matches!(op.request, OneSided::Wait { .. })) {
            let group = context.group;
            let who = context.env.describe(group, group.rank);
            let message = format!("{who} dropped the heap while a stream waited on it.");
            self.fault = Some(group.blame(Error::new(ErrorKind::Aborted, message), [group.rank]));
        }
    }

    /// Returns what holds the streams of the calls that had not ended.
    pub(super) fn fail_stream_ops(
        &mut self,
        context: &mut Context<'_>,
        failure: &Error,
    ) -> Option<StreamHold> {
        let StreamOps { tracker, staging, stream_ops, has_captures, .. } = &mut self.streams;
        let waits = tracker.as_ref().map(|tracker| tracker.fail(failure));
        let (mut blockers, mut first_error) = (Vec::new(), None);
        for StreamOp { request, kind, completion, .. } in stream_ops.drain(..) {
            let error = explain(failure.clone(), &request, context.group);
            context.finished.extend(completion.map(|completion| (completion, Err(error.clone()))));
            match (&kind, &tracker) {
                (&StreamOpKind::KernelWait(op), Some(tracker)) if tracker.has_ended(op) => continue,
                _ => first_error.get_or_insert(error),
            };
            let Some(mut launch) = kind.into_launch() else { continue };
            launch.finish();
            if !launch.is_idle() {
                // The launch's kernel may yet touch the staging slots.
                std::mem::forget(staging.clone());
            }
            blockers.push(Blocker::Launch(launch));
        }
        let Some(error) = first_error else {
            self.streams.unstopped = waits.filter(|_| *has_captures);
            return None;
        };
        // The waits stop first, so that no signal can follow a put that has not run.
        let waits = waits.map(|waits| Blocker::Waits(Box::new(waits)));
        let mut hold = StreamHold::new(context.group, error);
        let (errors_delivered, grace) = (self.streams.errors_delivered, self.streams.error_grace);
        waits.into_iter().chain(blockers).for_each(|it| hold.add(it, errors_delivered, grace));
        Some(hold)
    }
}
