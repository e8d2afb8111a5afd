//! Simulated streams. Each does one thing at a time, when its timer fires.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};
use std::time::Duration;

use allfold_gpu_core::{Address, Stream};

use super::launch::{Fifo, Step};
use super::rma::Running;
use super::{Gpus, Shared, State};
use crate::Mutex;

/// The least time that a stream takes for anything.
const STEP_NS: u64 = 1000;

pub(super) enum Work {
    Delay(Duration),
    Write(Address, Vec<u8>),
    Read(Address, usize, Arc<Mutex<Reading>>),
    /// The last stream to get here frees it.
    Free(Arc<Address>),
    Launch(Fifo),
    RmaOp(Running),
}

/// Bytes on their way to the host.
#[derive(Default)]
pub(super) struct Reading {
    pub bytes: Option<Vec<u8>>,
    pub waker: Option<Waker>,
}

#[derive(Default)]
pub(super) struct Queue {
    pub rank: usize,
    pub process: usize,
    pub work: VecDeque<Work>,
    pub has_timer: bool,
}

struct Timer(Weak<Shared>, Stream);

impl Wake for Timer {
    fn wake(self: Arc<Self>) {
        if let Some(shared) = self.0.upgrade() {
            Gpus(shared).step(self.1);
        }
    }
}

impl Gpus {
    pub(super) fn push(&self, stream: Stream, work: Work) {
        self.lock().streams[stream.handle as usize].work.push_back(work);
        self.wake_stream(stream, Duration::ZERO);
    }

    /// Has `stream` look at its work soon after `pause`, unless it is about to anyway.
    pub(super) fn wake_stream(&self, stream: Stream, pause: Duration) {
        let State { rng, streams, .. } = &mut *self.lock();
        if !std::mem::replace(&mut streams[stream.handle as usize].has_timer, true) {
            // Now and then a whole exchange can overtake one step.
            let spread = if rng.below(16) == 0 { 200 } else { 4 };
            let pause =
                pause.saturating_add(Duration::from_nanos(STEP_NS + rng.below(spread * STEP_NS)));
            let timer = Arc::new(Timer(Arc::downgrade(&self.0), stream));
            self.0.world.wake_at(self.0.world.now().saturating_add(pause), timer.into());
        }
    }

    fn step(&self, stream: Stream) {
        let mut state = self.lock();
        let State { rng, heap, streams } = &mut *state;
        let Queue { rank, process, work, has_timer } = &mut streams[stream.handle as usize];
        *has_timer = false;
        if self.0.world.has_stopped(*rank) {
            return;
        }
        let mut pause = Duration::ZERO;
        match work.pop_front() {
            None => return,
            Some(Work::Delay(duration)) => pause = duration,
            Some(Work::Write(to, bytes)) => {
                heap.bytes(*process, to, bytes.len()).copy_from_slice(&bytes)
            }
            Some(Work::Read(from, bytes, reading)) => {
                let mut reading = reading.lock();
                reading.bytes = Some(heap.bytes(*process, from, bytes).to_vec());
                reading.waker.take().into_iter().for_each(Waker::wake);
            }
            Some(Work::Free(address)) => {
                Arc::into_inner(address).into_iter().for_each(|it| heap.free(it))
            }
            Some(Work::RmaOp(mut op)) => {
                if let Some(next) = op.step(*process, heap, self.0.world.now()) {
                    pause = next;
                    work.push_front(Work::RmaOp(op));
                }
            }
            Some(Work::Launch(fifo)) => {
                // SAFETY: the heap finds only what is allocated, and a simulation has one thread.
                match unsafe { fifo.step(rng, |at, len| heap.locate(*process, at, len)) } {
                    Step::Passed => {}
                    Step::Moved => work.push_front(Work::Launch(fifo)),
                    Step::Held => return work.push_front(Work::Launch(fifo)),
                }
            }
        }
        drop(state);
        self.wake_stream(stream, pause);
    }
}
