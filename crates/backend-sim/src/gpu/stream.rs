//! Simulated streams. Each does one thing at a time, when its timer fires.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};
use std::time::Duration;

use allfold_gpu_core::{Address, Memcpy, Shape, Stream};

use super::device::{Kernel, Machine};
use super::launch::{Fifo, Step};
use super::memory::key;
use super::rma::Running;
use super::{Gpus, Shared, State};
use crate::Mutex;

/// The least time that a stream takes for anything.
const STEP_NS: u64 = 1000;

/// Gives one replay its work.
pub(super) type Node = Box<dyn Fn() -> Work + Send>;

/// What a capture has recorded. It is dropped once its last replay has ended too.
#[derive(Clone, Default)]
pub struct Graph(pub(super) Arc<Mutex<Recording>>);

#[derive(Default)]
pub(super) struct Recording {
    pub nodes: Vec<Node>,
    pub kept: Vec<Box<dyn Send>>,
}

/// The replay of a launch that has arrived, and its stream, until the host takes it.
pub(super) type Arrival = Arc<Mutex<Option<(Fifo, Stream)>>>;

/// The words to set when a stream gets there. `None` once it has.
pub(super) type Point = Arc<Mutex<Option<Vec<(Address, u64)>>>>;

pub(super) enum Work {
    Delay(Duration),
    Write(Address, Vec<u8>),
    Read(Address, usize, Arc<Mutex<Reading>>),
    /// The last stream to get here frees it.
    Free(Arc<Address>),
    Launch(Fifo),
    /// A launch in a graph.
    Replay(Shape, Arrival),
    Kernel(Kernel),
    RmaOp(Running),
    /// They run in any order.
    Copies(Vec<Memcpy>),
    Reach(Point),
    /// Keeps a graph until its replay has ended.
    Keep(Graph),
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
    /// The number of the capture that it is in, and what that has recorded.
    pub capture: Option<(u64, Graph)>,
}

/// Wakes the streams whose kernels wait for a change to an endpoint with this memory.
pub(super) struct Doorbell(pub Weak<Shared>, pub Address);

impl Wake for Doorbell {
    fn wake(self: Arc<Self>) {
        if let Some(shared) = self.0.upgrade() {
            Gpus(shared).ring(self.1);
        }
    }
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

    /// Gives `stream` the work that `make` gives, or each replay if it is capturing.
    pub(super) fn add(&self, stream: Stream, make: impl Fn() -> Work + Send + 'static) {
        let capture = self.lock().streams[stream.handle as usize].capture.clone();
        match capture {
            Some((_, graph)) => graph.0.lock().nodes.push(Box::new(make)),
            None => self.push(stream, make()),
        }
    }

    pub(super) fn is_capturing(&self, stream: Stream) -> bool {
        self.lock().streams[stream.handle as usize].capture.is_some()
    }

    fn ring(&self, memory: Address) {
        let waiting = self.lock().waiting.remove(&key(memory));
        waiting.into_iter().flatten().for_each(|it| self.wake_stream(it, Duration::ZERO));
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
        let State { rng, heap, streams, waiting, .. } = &mut *state;
        let Queue { rank, process, work, has_timer, .. } = &mut streams[stream.handle as usize];
        *has_timer = false;
        if self.0.world.has_stopped(*rank) {
            return;
        }
        let (mut pause, mut touched, mut kept) = (Some(Duration::ZERO), Vec::new(), None);
        match work.pop_front() {
            None => return,
            Some(Work::Delay(duration)) => pause = Some(duration),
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
                    pause = Some(next);
                    work.push_front(Work::RmaOp(op));
                }
            }
            Some(Work::Copies(mut copies)) => {
                while !copies.is_empty() {
                    let copy = copies.swap_remove(rng.below(copies.len() as u64) as usize);
                    heap.copy(*process, copy);
                }
            }
            Some(Work::Reach(point)) => {
                let words = point.lock().take().into_iter().flatten();
                words.for_each(|(word, value)| heap.store(*process, word, value));
            }
            Some(Work::Keep(graph)) => kept = Some(graph),
            Some(Work::Replay(shape, arrival)) => {
                let fifo = Fifo::arrived(shape);
                *arrival.lock() = Some((fifo.clone(), stream));
                work.push_front(Work::Launch(fifo));
            }
            Some(Work::Kernel(mut kernel)) => {
                let mut machine = Machine { heap, process: *process, touched };
                let step = kernel.step(&mut machine, rng);
                touched = machine.touched;
                if matches!(step, Step::Held) {
                    kernel.memory().for_each(|it| waiting.entry(key(it)).or_default().push(stream));
                    pause = None;
                }
                if !matches!(step, Step::Passed) {
                    work.push_front(Work::Kernel(kernel));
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
        // What a graph keeps may use the GPU as it is dropped.
        drop(kept);
        touched.into_iter().for_each(|memory| self.ring(memory));
        pause.into_iter().for_each(|pause| self.wake_stream(stream, pause));
    }
}
