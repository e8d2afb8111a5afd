//! Running a group's oldest call: its plan, a batch of actions at a time.

use allfold_collectives::{Algorithm, Datapath, Halt, OnHost, Phase, Planning, Request};
use allfold_transport_core::{Channels, Error, ErrorKind, Reason, Result, Span, ram};

use super::{GpuWait, Group, OnGpu, Progress};
use crate::env::Env;
use crate::history::CallKind;
use crate::services::Services;

impl Group {
    /// Runs a call at once, without queueing it, if the group is idle and no action has to wait.
    /// Otherwise the caller must `submit` it next, and it goes on from where it stopped.
    ///
    /// # Safety
    ///
    /// As for `submit`.
    #[inline]
    pub unsafe fn try_now(&mut self, request: &Request, services: &mut Services) -> bool {
        let Services { datapath, env, failures, .. } = services;
        if self.is_busy() || self.is_paused || self.start(request, datapath, env, false).is_err() {
            return false;
        }
        let medium = &mut OnHost { datapath, outstanding: &mut self.outstanding, spec: &self.spec };
        match self.execution.try_now(medium, self.plans.current()) {
            Ok(Some(algorithm)) => {
                (self.last_algorithm, self.activity) = (Some(algorithm), failures.activity());
                (self.succeeded, self.has_started) = (self.succeeded + 1, false);
                return true;
            }
            Err(Halt::Failed(error)) => self.deferred_error = Some(error),
            // The action has done nothing, so the queued call meets the same halt again.
            _ => {}
        }
        false
    }

    /// Runs the oldest call, for at most one batch.
    #[inline]
    pub(super) fn progress(&mut self, services: &mut Services) -> Progress {
        if self.is_paused {
            return Progress::Stalled;
        }
        if let Some(error) = self.deferred_error.take() {
            return Progress::Failed(error);
        }
        if self.offload.is_agreeing() {
            return self.progress_agreement(services);
        }
        match self.queue[0].gpu {
            Some(OnGpu::Device(_)) => return self.progress_on_device(services),
            Some(OnGpu::Proxied(_)) => {
                return self.progress_on_gpu(&mut services.datapath, &mut services.finished);
            }
            None => {}
        }
        let Services { datapath, env, finished, .. } = services;
        if !self.has_started
            && let Err(error) = self.start(&self.queue[0].request.clone(), datapath, env, false)
        {
            return Progress::Failed(error);
        }
        self.run_batch(datapath).unwrap_or_else(|| {
            self.complete(finished);
            Progress::Progressed
        })
    }

    /// `None` once the plan has run to its end.
    #[inline(always)]
    pub(super) fn run_batch(&mut self, datapath: &mut Datapath) -> Option<Progress> {
        let (medium, mark) = (
            &mut OnHost { datapath, outstanding: &mut self.outstanding, spec: &self.spec },
            self.execution.generation(),
        );
        let ran = self.execution.advance(medium, self.plans.current());
        self.interpret(ran, self.execution.generation() != mark, &datapath.channels)
    }

    /// What comes of a run of the executor. `None` once the plan has run to its end.
    #[inline(always)]
    pub(super) fn interpret(
        &mut self,
        ran: Result<Option<Algorithm>, Halt>,
        has_moved: bool,
        channels: &Channels,
    ) -> Option<Progress> {
        let has_moved = has_moved || ran.is_ok();
        match ran {
            Ok(Some(algorithm)) => {
                self.last_algorithm = Some(algorithm);
                return None;
            }
            Ok(None) | Err(Halt::WindowsDeclined) => self.awaited = None,
            Err(Halt::Waiting(channel) | Halt::SourceInUse(channel)) => {
                if has_moved
                    || self.stalled_since.is_none()
                    || self.awaited.is_none_or(|it| it == channel)
                    || channels.close_reason(channel).is_some()
                {
                    (self.awaited, self.brief_stall) = (Some(channel), None);
                } else if self.brief_stall.is_none_or(|(other, _)| other != channel) {
                    self.brief_stall = Some((channel, None));
                }
            }
            Err(Halt::Kernel) => {
                (self.awaited, self.gpu_wait) = (None, Some(GpuWait::Kernel));
            }
            Err(Halt::Suspect(channel, error)) => {
                let error = self.spec.blame(error, [self.spec.rank_of(channels.peer(channel))]);
                (self.awaited, self.gpu_wait) = (Some(channel), Some(GpuWait::Explanation(error)));
            }
            Err(Halt::Mismatch(channel)) if channels.peer(channel) == self.spec.aggregator => {
                let message =
                    format!("the aggregator of rank {} has answered another call.", self.spec.rank);
                let error = Error::new(ErrorKind::Protocol, message);
                return Some(Progress::Failed(error.with_reason(Reason::Aggregator)));
            }
            Err(Halt::Mismatch(channel)) => {
                return Some(Progress::Mismatch(self.spec.rank_of(channels.peer(channel))));
            }
            Err(Halt::Failed(error)) => return Some(Progress::Failed(error)),
        }
        self.stalled_since.take_if(|_| has_moved);
        Some(if has_moved { Progress::Progressed } else { Progress::Stalled })
    }

    /// An exchange is a small collective by which ranks agree on offload, or connect their kernels. It is part of the last
    /// call in the history, and bears its stamp.
    #[inline(always)]
    pub(super) fn start(
        &mut self,
        request: &Request,
        datapath: &mut Datapath,
        env: &Env,
        is_exchange: bool,
    ) -> Result<()> {
        if !self.plans.select(request) {
            let channel_id = &mut |rank| self.spec.channel_id(&mut datapath.channels, rank);
            self.plans
                .add(request, &mut Planning::on_host(&self.spec, env.cache_bytes, channel_id));
        }
        let plan = self.plans.current();
        let scratch_words = plan.ordinary.scratch_bytes.div_ceil(8);
        let words = scratch_words + plan.ordinary.staging_bytes.div_ceil(8);
        if self.scratch.len() < words && datapath.channels.transport().dummy_payload().is_none() {
            grow(&mut self.scratch, words)?;
        }
        let spans = || {
            [
                Span::host(request.input, plan.input_bytes),
                Span::host(request.output, plan.output_bytes),
            ]
        };
        let windowed = plan.windowed.is_some()
            && env.has_regions
            && self.outstanding.windows.export(datapath, spans());
        self.has_started = true;
        if !is_exchange {
            self.history.add(plan.signature, plan.ordinary.algorithm, plan.hash, CallKind::Host);
            self.bytes += plan.input_bytes.max(plan.output_bytes) as u64;
        }
        self.execution.bypasses_cache = plan.ordinary.bypasses_cache;
        if request.op.is_some() {
            self.execution.op.clone_from(&request.op);
        }
        let scratch = self.scratch.as_mut_ptr();
        let staging = scratch.wrapping_add(scratch_words);
        let buffers = [request.input.cast_mut(), request.output, scratch.cast(), staging.cast()];
        let phase = if windowed { Phase::Windowed } else { Phase::Ordinary };
        // SAFETY: `submit` was promised the request's buffers, the scratch has just been sized for
        // the plan, and the plan stays current until the call ends.
        unsafe { self.execution.begin(self.history.hash(), buffers, phase) };
        Ok(())
    }
}

#[cold]
fn grow(scratch: &mut Vec<u64>, words: usize) -> Result<()> {
    *scratch = Vec::new();
    ram::require(words.saturating_mul(8))?;
    scratch.try_reserve_exact(words).map_err(|_| {
        let message = format!("cannot allocate {} bytes of scratch memory", words * 8);
        Error::new(ErrorKind::OutOfMemory, message)
    })?;
    scratch.resize(words, 0);
    Ok(())
}
