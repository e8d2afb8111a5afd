//! A group's queue of calls, which run one at a time in the order they were made.

mod gpu;
mod offload;

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use allfold_transport_core::{Channel, Error, ErrorKind, Result, Span};

pub(crate) use self::gpu::GpuWait;
use crate::algorithms::Algorithm;
use crate::call::Completion;
use crate::execute::{Execution, Halt, Machine};
use crate::gpu::{GpuCall, Guard, Retiring};
use crate::history::{CallRecord, CallState, History, Mark, Sort};
use crate::host::Host;
use crate::lower::{Batch, Cursor};
use crate::offload::{Dealings, OffloadStatus};
use crate::plan::{Course, Plan, Planning, Plans};
use crate::request::Request;
use crate::signature::Signature;
use crate::spec::GroupSpec;

struct Queued {
    request: Request,
    completion: Option<Arc<dyn Completion>>,
    gpu: Option<Box<GpuCall>>,
}

/// Which of its plan's courses a call is on.
#[derive(Default, Clone, Copy, PartialEq, Eq)]
enum Leg {
    #[default]
    Ordinary,
    Windowed,
    Agreement,
}

/// How far the oldest call has come.
#[derive(Default)]
struct Position {
    started: bool,
    leg: Leg,
    /// `None` while in the course's first batch; after that, where the later batch ends.
    cursor: Option<Cursor>,
    next_action: usize,
}

impl Position {
    #[inline]
    fn start_of(leg: Leg) -> Self {
        Self { started: true, leg, cursor: None, next_action: 0 }
    }
}

/// Completions that are due, to be called once the engine is unlocked.
pub(crate) type Finished = Vec<(Arc<dyn Completion>, Result<()>)>;

/// What a turn of the group came to.
pub(crate) enum Turn {
    Progressed,
    Stalled,
    /// The frame from this rank belongs to a different call.
    Mismatch(usize),
    Failed(Error),
}

pub(crate) struct Group {
    pub spec: GroupSpec,
    queue: VecDeque<Queued>,
    /// How many calls have succeeded. That is also the number of the oldest call in the queue.
    succeeded: u64,
    /// Why the group failed. It never recovers.
    failure: Option<Error>,
    /// A call has returned that failure.
    has_reported: Cell<bool>,
    /// It is about to fail, once the cause is known. No call moves meanwhile.
    is_frozen: bool,
    pub history: History,
    /// For [`Counters`](crate::Counters).
    pub bytes: u64,
    /// What stopped `try_now`, for the call's first turn to report.
    halted: Option<Error>,
    position: Position,
    execution: Execution,
    plans: Plans,
    later_batch: Batch,
    /// Words, for their alignment.
    scratch: Vec<u64>,
    pub last_algorithm: Option<Algorithm>,
    /// The channel that the oldest call waited for in its last turn.
    pub awaited: Option<Channel>,
    /// Another channel that has stopped the stalled call's latest turns, and since when.
    pub detour: Option<(Channel, Option<Duration>)>,
    /// Since when that call has not moved. `None` until the clock is next read.
    pub stalled_since: Option<Duration>,
    /// The oldest call is made of exchanges, and one of them is running.
    is_exchanging: bool,
    pub gpu_wait: Option<GpuWait>,
    guard: Option<Guard>,
    pub offload: Dealings,
}

impl Group {
    pub fn new(mut spec: GroupSpec) -> Self {
        spec.topology.grant = None;
        Self {
            spec,
            queue: VecDeque::with_capacity(4),
            succeeded: 0,
            failure: None,
            has_reported: Cell::new(false),
            is_frozen: false,
            history: History::new(),
            bytes: 0,
            halted: None,
            position: Position::default(),
            execution: Execution::new(),
            plans: Plans::default(),
            later_batch: Batch::default(),
            scratch: Vec::new(),
            last_algorithm: None,
            awaited: None,
            detour: None,
            stalled_since: None,
            is_exchanging: false,
            gpu_wait: None,
            guard: None,
            offload: Dealings::default(),
        }
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        !self.queue.is_empty()
    }

    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    /// Its failure, if no call has returned that yet. It counts as reported after this.
    pub fn unreported_failure(&self) -> Option<&Error> {
        self.failure().filter(|_| !self.has_reported.replace(true))
    }

    pub fn freeze(&mut self) {
        (self.is_frozen, self.awaited, self.stalled_since) = (true, None, None);
        self.gpu_wait = None;
    }

    pub fn mark(&self) -> Mark {
        self.history.mark(self.succeeded)
    }

    /// The oldest call, in words.
    pub fn describe_call(&self) -> String {
        let call = self.queue.front().map(|queued| queued.request.signature.collective.name());
        let call = self.offload.agreement.as_ref().map(|_| "agreement on offload").or(call);
        format!("{} #{}", call.unwrap_or("call"), self.succeeded + 1)
    }

    /// Whether a thread is blocked on a call.
    pub fn blocks_a_thread(&self) -> bool {
        self.queue.iter().any(|queued| queued.completion.is_none())
    }

    /// The calls that are on record and those that wait, oldest first.
    pub fn recent_calls(&self) -> Vec<CallRecord> {
        let unfinished =
            if self.failure.is_some() { CallState::Failed } else { CallState::Running };
        let started = self.history.entries().map(|(number, entry)| {
            let state = if number <= self.succeeded { CallState::Succeeded } else { unfinished };
            CallRecord { number, signature: entry.signature, state }
        });
        let queued = (self.succeeded + 1..).zip(&self.queue).skip(self.position.started.into());
        let queued = queued.map(|(number, Queued { request, .. })| CallRecord {
            number,
            signature: request.signature,
            state: CallState::Queued,
        });
        started.chain(queued).collect()
    }

    /// Runs a call at once, without queueing it, if the group is idle and no action has to wait.
    /// Otherwise the caller must `submit` it next, and it goes on from where it stopped.
    ///
    /// # Safety
    ///
    /// As for `submit`.
    #[inline]
    pub unsafe fn try_now(
        &mut self,
        request: &Request,
        machine: &mut Machine,
        host: &Host,
    ) -> bool {
        if self.is_busy() || self.is_frozen || self.start(request, machine, host, false).is_err() {
            return false;
        }
        let plan = self.plans.current();
        let course = course(plan, self.position.leg);
        let next_action = &mut self.position.next_action;
        let done = match self.execution.run(machine, plan, &course.first_batch, next_action) {
            Ok(()) => {
                course.program.is_finished(&course.after_first_batch)
                    && plan.agreement.is_none()
                    && self.execution.finish(machine).is_ok()
            }
            Err(Halt::Failed(error)) => {
                self.halted = Some(error);
                false
            }
            // The action has done nothing, so its turn in the queue meets the same halt again.
            Err(_) => false,
        };
        if done {
            self.last_algorithm = Some(course.algorithm);
            (self.succeeded, self.position.started) = (self.succeeded + 1, false);
        }
        done
    }

    /// Queues a call, and returns its number.
    ///
    /// # Safety
    ///
    /// The request's buffers are valid, and used by nothing else, until the call has ended.
    pub unsafe fn submit(
        &mut self,
        request: Request,
        completion: Option<Arc<dyn Completion>>,
    ) -> Result<u64> {
        let sequence = self.admit(&request.signature)?;
        let completion = completion.map(|completion| request.keeping_op(completion));
        self.queue.push_back(Queued { request, completion, gpu: None });
        Ok(sequence)
    }

    /// The number of the next call, unless the group has failed.
    #[inline]
    pub fn admit(&self, call: &Signature) -> Result<u64> {
        let sequence = self.succeeded + self.queue.len() as u64;
        self.failure.as_ref().map_or(Ok(sequence), |it| Err(self.explain(it, call, sequence)))
    }

    /// Says that the buffers of the call that was just submitted are on a GPU.
    pub fn put_last_on_gpu(&mut self, call: GpuCall) {
        self.queue.back_mut().expect("a call was submitted").gpu = Some(Box::new(call));
    }

    /// How `call`, which was given the number `sequence`, ended. `None` if it has not.
    #[inline]
    pub fn outcome(&self, call: &Signature, sequence: u64) -> Option<Result<()>> {
        if sequence < self.succeeded {
            return Some(Ok(()));
        }
        self.failure.as_ref().map(|failure| Err(self.explain(failure, call, sequence)))
    }

    #[cold]
    fn explain(&self, failure: &Error, call: &Signature, sequence: u64) -> Error {
        self.has_reported.set(true);
        let GroupSpec { rank, name, .. } = &self.spec;
        let (collective, number) = (call.collective, sequence + 1);
        let context = format!("rank {rank}: {collective} #{number} on group {name:?} failed");
        failure.clone().within(context)
    }

    /// Fails the group and all its calls. Returns the oldest if kernels may still be at work on it.
    pub fn fail(
        &mut self,
        failure: Error,
        machine: &mut Machine,
        finished: &mut Finished,
    ) -> Option<Retiring> {
        self.execution.quiesce(machine);
        self.leave_session(&mut machine.channels, true);
        if self.offload.agreement.is_some() {
            self.offload.status = Some(OffloadStatus::Refused { reason: failure.to_string() });
        }
        let mut retiring = None;
        for (sequence, queued) in (self.succeeded..).zip(std::mem::take(&mut self.queue)) {
            let error = self.explain(&failure, &queued.request.signature, sequence);
            let report = queued.completion.map(|completion| (completion, error));
            match queued.gpu.filter(|_| sequence == self.succeeded) {
                Some(call) => {
                    let call = Retiring::new(call, self.guard.take(), self.spec.clone());
                    retiring.insert(call).report = report;
                }
                None => finished.extend(report.map(|(completion, error)| (completion, Err(error)))),
            }
        }
        self.failure = Some(failure);
        self.freeze();
        retiring
    }

    /// Runs the oldest call, for at most one batch.
    #[inline]
    pub fn take_turn(
        &mut self,
        machine: &mut Machine,
        host: &Host,
        finished: &mut Finished,
    ) -> Turn {
        if self.is_frozen {
            return Turn::Stalled;
        }
        if let Some(error) = self.halted.take() {
            return Turn::Failed(error);
        }
        if self.offload.agreement.is_some() {
            return self.take_agreement_turn(machine, host, finished);
        }
        if self.queue[0].gpu.is_some() {
            return self.take_gpu_turn(machine, host, finished);
        }
        if !self.position.started
            && let Err(error) = self.start(&self.queue[0].request.clone(), machine, host, false)
        {
            return Turn::Failed(error);
        }
        self.run_batch(machine).unwrap_or_else(|| {
            self.complete(finished);
            Turn::Progressed
        })
    }

    /// A turn of a call that is made of exchanges. Once the one under way has ended, `follow` does
    /// what the call needs next, and returns whether that is to wait.
    fn exchange_then(
        &mut self,
        machine: &mut Machine,
        mut has_moved: bool,
        follow: impl FnOnce(&mut Self, &mut Machine) -> Result<bool>,
    ) -> Turn {
        if self.is_exchanging {
            if let Some(turn) = self.run_batch(machine) {
                return turn;
            }
            (self.is_exchanging, self.awaited, has_moved) = (false, None, true);
        }
        match follow(self, machine) {
            Ok(is_waiting) if is_waiting && !has_moved => Turn::Stalled,
            Ok(_) => {
                self.stalled_since = None;
                Turn::Progressed
            }
            Err(error) => Turn::Failed(error),
        }
    }

    /// `None` once the plan has run to its end.
    #[inline(always)]
    fn run_batch(&mut self, machine: &mut Machine) -> Option<Turn> {
        let plan = self.plans.current();
        let course = course(plan, self.position.leg);
        let (batch, cursor) = match &self.position.cursor {
            None => (&course.first_batch, &course.after_first_batch),
            Some(cursor) => (&self.later_batch, cursor),
        };
        let first_action = self.position.next_action;
        let mut ran = self.execution.run(machine, plan, batch, &mut self.position.next_action);
        if ran.is_ok() && course.program.is_finished(cursor) {
            ran = self.execution.finish(machine);
            if ran.is_ok() {
                if self.position.leg != Leg::Agreement {
                    self.last_algorithm = Some(course.algorithm);
                    if plan.agreement.is_some() {
                        self.position = Position::start_of(Leg::Agreement);
                        (self.awaited, self.stalled_since) = (None, None);
                        return Some(Turn::Progressed);
                    }
                }
                return None;
            }
        }
        match ran {
            Ok(()) => {
                let mut cursor = *cursor;
                let route = &mut |rank| self.spec.route(&mut machine.channels, rank);
                course.program.lower(&mut cursor, &mut self.later_batch, route);
                (self.position.cursor, self.position.next_action) = (Some(cursor), 0);
                self.awaited = None;
            }
            Err(Halt::Waiting(channel) | Halt::SourceInUse(channel)) => {
                let is_stalled = self.position.next_action == first_action;
                if !is_stalled || self.stalled_since.is_none() || self.awaited == Some(channel) {
                    (self.awaited, self.detour) = (Some(channel), None);
                } else if self.detour.is_none_or(|(other, _)| other != channel) {
                    self.detour = Some((channel, None));
                }
                if is_stalled {
                    return Some(Turn::Stalled);
                }
            }
            Err(Halt::WindowsDeclined) => {
                self.execution.forget_refusal();
                self.position = Position::start_of(Leg::Ordinary);
                self.awaited = None;
            }
            Err(Halt::Mismatch(channel))
                if machine.channels.peer(channel) == self.spec.aggregator =>
            {
                let message =
                    format!("the aggregator of rank {} has answered another call.", self.spec.rank);
                return Some(Turn::Failed(Error::new(ErrorKind::Protocol, message)));
            }
            Err(Halt::Mismatch(channel)) => {
                return Some(Turn::Mismatch(self.spec.rank_of(machine.channels.peer(channel))));
            }
            Err(Halt::Failed(error)) => return Some(Turn::Failed(error)),
        }
        self.stalled_since = None;
        Some(Turn::Progressed)
    }

    /// An exchange is part of the last call in the history, and bears its stamp.
    #[inline(always)]
    fn start(
        &mut self,
        request: &Request,
        machine: &mut Machine,
        host: &Host,
        is_exchange: bool,
    ) -> Result<()> {
        if !self.plans.select(request) {
            let route = &mut |rank| self.spec.route(&mut machine.channels, rank);
            self.plans.add(request, &mut Planning { spec: &self.spec, host, route });
        }
        let plan = self.plans.current();
        let scratch_words = plan.ordinary.scratch_bytes.div_ceil(8);
        let words = scratch_words + plan.ordinary.staging_bytes.div_ceil(8);
        if self.scratch.len() < words && machine.channels.transport().blank_payload().is_none() {
            grow(&mut self.scratch, words)?;
        }
        let spans = || {
            [
                Span::host(request.input, plan.input_bytes),
                Span::host(request.output, plan.output_bytes),
            ]
        };
        let windowed =
            plan.windowed.is_some() && host.has_regions && self.execution.export(machine, spans());
        self.position = Position::start_of(if windowed { Leg::Windowed } else { Leg::Ordinary });
        if !is_exchange {
            self.history.add(plan.signature, plan.ordinary.algorithm, plan.digest, Sort::Host);
            self.bytes += plan.input_bytes.max(plan.output_bytes) as u64;
        }
        // The output of a long exchange is for a GPU, so the cache is no place for it.
        self.execution.streams_output = plan.ordinary.streams_output
            || is_exchange && !plan.ordinary.reads_output && plan.output_bytes >= 1 << 20;
        if request.op.is_some() {
            self.execution.op.clone_from(&request.op);
        }
        let scratch = self.scratch.as_mut_ptr();
        let staging = scratch.wrapping_add(scratch_words);
        let buffers = [request.input.cast_mut(), request.output, scratch.cast(), staging.cast()];
        // SAFETY: `submit` was promised the request's buffers, the scratch has just been sized for
        // the plan, and the plan stays current until the call ends.
        unsafe { self.execution.begin(self.history.chain(), buffers) };
        Ok(())
    }

    #[inline]
    fn complete(&mut self, finished: &mut Finished) {
        if let Some(Queued { completion: Some(completion), .. }) = self.queue.pop_front() {
            finished.push((completion, Ok(())));
        }
        self.succeeded += 1;
        (self.position.started, self.awaited, self.stalled_since) = (false, None, None);
    }
}

#[inline]
fn course(plan: &Plan, leg: Leg) -> &Course {
    let special = match leg {
        Leg::Ordinary => None,
        Leg::Windowed => plan.windowed.as_deref(),
        Leg::Agreement => plan.agreement.as_deref(),
    };
    special.unwrap_or(&plan.ordinary)
}

#[cold]
fn grow(scratch: &mut Vec<u64>, words: usize) -> Result<()> {
    *scratch = Vec::new();
    scratch.try_reserve_exact(words).map_err(|_| {
        let message = format!("cannot allocate {} bytes of scratch memory", words * 8);
        Error::new(ErrorKind::OutOfMemory, message)
    })?;
    scratch.resize(words, 0);
    Ok(())
}
