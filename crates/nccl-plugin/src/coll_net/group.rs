//! A CollNet group, and its all-reduces in flight.

use std::sync::{Mutex, MutexGuard, PoisonError};

use allfold::{Communicator, Error, Op, Pending, RawBuffer, Result};
use allfold_reduce::Operator;

use crate::boundary::invalid;
use crate::log;

/// More than NCCL's channels have steps in flight on one group. Any more are asked to wait.
const REQUESTS: usize = 256;

enum Stage {
    Free,
    Running(Pending<(RawBuffer, RawBuffer)>, usize),
    Failed(Error),
}

struct State {
    stage: Stage,
    /// Of all the calls that have succeeded here.
    reduced_bytes: u64,
}

pub struct Request(Mutex<State>);

impl Request {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Gives the bytes that were reduced once it is done, and is then free.
    pub fn test(&self) -> Result<Option<usize>> {
        let mut state = self.state();
        match &state.stage {
            Stage::Free => Err(invalid("the request has been done already")),
            Stage::Failed(error) => Err(error.clone()),
            Stage::Running(call, _) if !call.is_finished() => Ok(None),
            Stage::Running(..) => state.finish(),
        }
    }
}

impl State {
    /// Waits for the call, if there is one.
    fn finish(&mut self) -> Result<Option<usize>> {
        let Stage::Running(call, bytes) = std::mem::replace(&mut self.stage, Stage::Free) else {
            return Ok(None);
        };
        call.wait().inspect_err(|failed| self.stage = Stage::Failed(failed.error.clone()))?;
        self.reduced_bytes += bytes as u64;
        Ok(Some(bytes))
    }
}

pub struct Group {
    requests: [Request; REQUESTS],
    comm: Communicator,
}

impl Group {
    pub fn new(comm: Communicator) -> Self {
        log::info(format_args!("CollNet rank {} of {} has joined", comm.rank(), comm.size()));
        let free = |_| Request(Mutex::new(State { stage: Stage::Free, reduced_bytes: 0 }));
        Self { requests: std::array::from_fn(free), comm }
    }

    /// `None` if too many are in flight.
    pub fn start(
        &self,
        [input, output]: [RawBuffer; 2],
        operator: Operator,
        bytes: usize,
    ) -> Option<&Request> {
        let op = match operator {
            Operator::Product => Op::Product,
            Operator::Min => Op::Min,
            Operator::Max => Op::Max,
            _ => Op::Sum,
        };
        let mut states = self.requests.iter().map(|request| (request, request.state()));
        let (request, mut state) = states.find(|(_, state)| matches!(state.stage, Stage::Free))?;
        state.stage = Stage::Running(self.comm.all_reduce_async((input, output), op), bytes);
        Some(request)
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        // NCCL frees the buffers next, whether or not their calls have ended.
        let is_running = |it: &Request| matches!(&it.state().stage, Stage::Running(call, _) if !call.is_finished());
        if self.requests.iter().any(is_running) {
            self.comm.abort("it closed the group in the middle of a call");
        }
        let mut bytes = 0;
        for mut state in self.requests.iter().map(Request::state) {
            _ = state.finish();
            bytes += state.reduced_bytes;
        }
        log::info(format_args!("CollNet rank {} reduced {bytes} bytes", self.comm.rank()));
    }
}
