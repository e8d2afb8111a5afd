//! A group's turns while its oldest call is on GPU memory.

use allfold_transport_core::{Error, Result};

use super::{Group, Leg, Position, Turn};
use crate::algorithms::Algorithm;
use crate::call::Finished;
use crate::choice::choose_for;
use crate::execute::Machine;
use crate::gpu::{Context, GpuCall, Next};
use crate::history::Sort;
use crate::host::Host;
use crate::plan::digest;
use crate::schedule::Buffer::{Input, Output};

/// Keeps a call on GPU memory from passing for the same call on host memory.
const ON_GPU: u64 = 0x6770_755f_6361_6c6c;

/// What the oldest call waits for, if that is not a frame.
pub(crate) enum GpuWait {
    Stream,
    Kernel,
    /// As in [`Next::Doubt`].
    Word(Error),
}

impl Group {
    fn gpu_call(&mut self) -> &mut GpuCall {
        self.queue[0].gpu.as_mut().expect("the oldest call is on GPU memory")
    }

    #[inline(never)]
    pub(super) fn take_gpu_turn(
        &mut self,
        machine: &mut Machine,
        host: &Host,
        finished: &mut Finished,
    ) -> Turn {
        let is_new = !self.position.started;
        if is_new {
            self.start_on_gpu();
        }
        if self.is_exchanging {
            self.gpu_call().feed();
        }
        self.exchange_then(machine, is_new, |group, machine| {
            group.follow_gpu_call(machine, host, finished)
        })
    }

    fn start_on_gpu(&mut self) {
        let is_pass = self.gpu_call().is_pass();
        let (request, spec) = (&self.queue[0].request, &self.spec);
        let signature = request.signature;
        let algorithm =
            if is_pass { Algorithm::SharedWindow } else { choose_for(spec, &signature) };
        let digest = digest(&signature, &request.extents(), algorithm, spec) ^ ON_GPU;
        self.history.add(signature, algorithm, digest, Sort::Gpu);
        self.bytes += request.used_bytes(Input, spec).max(request.used_bytes(Output, spec)) as u64;
        self.position = Position::start_of(Leg::Ordinary);
    }

    /// Does what the call needs next, and returns whether that is to wait.
    fn follow_gpu_call(
        &mut self,
        machine: &mut Machine,
        host: &Host,
        finished: &mut Finished,
    ) -> Result<bool> {
        let Self { queue, spec, guard, .. } = self;
        let super::Queued { request, gpu: Some(call), .. } = &mut queue[0] else {
            unreachable!("the oldest call is on GPU memory")
        };
        let channels = &mut machine.channels;
        let (next, is_pass) =
            (call.advance(&mut Context { request, spec, channels, guard })?, call.is_pass());
        (self.awaited, self.gpu_wait) = (None, None);
        match next {
            Next::Stream => self.gpu_wait = Some(GpuWait::Stream),
            Next::Kernel => self.gpu_wait = Some(GpuWait::Kernel),
            Next::Doubt(rank, error) => {
                self.awaited = Some(self.spec.channel(channels, rank));
                self.gpu_wait = Some(GpuWait::Word(self.spec.blame(error, [rank])));
            }
            Next::Exchange(request) => {
                self.start(&request, machine, host, true)?;
                self.is_exchanging = true;
            }
            Next::End => {
                if is_pass {
                    self.last_algorithm = Some(Algorithm::SharedWindow);
                }
                self.complete(finished);
            }
        }
        Ok(self.gpu_wait.is_some())
    }
}
