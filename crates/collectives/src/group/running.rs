//! Running a group's oldest call: its plan, a batch of actions at a time.

use allfold_transport_core::{Error, ErrorKind, Result, Span};

use super::{Group, Leg, Position, Turn};
use crate::call::Finished;
use crate::execute::{Halt, Machine};
use crate::history::Sort;
use crate::host::Host;
use crate::plan::{Course, Plan, Planning};
use crate::request::Request;

impl Group {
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
    pub(super) fn exchange_then(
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
                if self.execution.streams_output {
                    self.later_batch.look_ahead();
                }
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
    pub(super) fn start(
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
