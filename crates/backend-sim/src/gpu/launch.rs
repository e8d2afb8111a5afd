//! Simulated launches. The commands of a turn run one by one, in a seeded order.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use allfold_gpu_core::{Command, Launch, Shape, Stream};

use super::memory::Heap;
use super::stream::Work;
use super::{Gpus, kernel};
use crate::Rng;

struct Progress {
    shape: Shape,
    has_arrived: bool,
    is_dropped: bool,
    posted: u64,
    turns_posted: u32,
    turns_run: u32,
    /// The commands that have yet to run, oldest first, each with its number and its turn.
    waiting: Vec<(u64, u32, Command)>,
}

impl Progress {
    fn completed(&self) -> u64 {
        self.waiting.first().map_or(self.posted, |&(number, ..)| number)
    }
}

/// What a launch shares with its stream.
#[derive(Clone)]
pub(super) struct Record(Arc<Mutex<Progress>>);

pub(super) enum Step {
    Moved,
    /// It waits for the host.
    Held,
    Passed,
}

impl Record {
    fn lock(&self) -> MutexGuard<'_, Progress> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn step(&self, rank: usize, heap: &mut Heap, rng: &mut Rng) -> Step {
        let progress = &mut *self.lock();
        let (shape, turn) = (progress.shape, progress.turns_run);
        if !std::mem::replace(&mut progress.has_arrived, true) {
            return Step::Moved;
        }
        if turn == shape.turns {
            return if shape.holds_stream && !progress.is_dropped {
                Step::Held
            } else {
                Step::Passed
            };
        }
        let has_ended = turn < progress.turns_posted || progress.is_dropped;
        match progress.waiting.iter().take_while(|(_, its, _)| *its == turn).count() {
            0 if has_ended => progress.turns_run += 1,
            ready @ 1.. if has_ended || shape.is_fed || shape.starts_early => {
                let (.., command) = progress.waiting.remove(rng.below(ready as u64) as usize);
                kernel::run(&command, shape.data_type, rank, heap);
            }
            _ => return Step::Held,
        }
        Step::Moved
    }
}

pub(super) struct SimLaunch {
    gpus: Gpus,
    stream: Stream,
    record: Record,
}

impl SimLaunch {
    pub fn new(gpus: &Gpus, stream: Stream, shape: Shape) -> Self {
        assert!(shape.room <= Shape::MAX_ROOM, "a launch asked for too much room");
        let record = Record(Arc::new(Mutex::new(Progress {
            shape,
            has_arrived: false,
            is_dropped: false,
            posted: 0,
            turns_posted: 0,
            turns_run: 0,
            waiting: Vec::new(),
        })));
        gpus.push(stream, Work::Launch(record.clone()));
        Self { gpus: gpus.clone(), stream, record }
    }
}

impl Launch for SimLaunch {
    fn has_arrived(&self) -> bool {
        self.record.lock().has_arrived
    }

    unsafe fn post(&mut self, command: &Command, ends_turn: bool) -> bool {
        let mut progress = self.record.lock();
        let (number, turn) = (progress.posted, progress.turns_posted);
        assert!(turn < progress.shape.turns, "a command was posted after the last turn");
        if number - progress.completed() >= progress.shape.room.into() {
            assert!(progress.shape.is_fed, "a turn that waits for all its commands has no room");
            return false;
        }
        progress.waiting.push((number, turn, command.clone()));
        (progress.posted, progress.turns_posted) = (number + 1, turn + u32::from(ends_turn));
        drop(progress);
        self.gpus.rouse(self.stream, Duration::ZERO);
        true
    }

    fn completed(&mut self) -> u64 {
        self.record.lock().completed()
    }
}

impl Drop for SimLaunch {
    fn drop(&mut self) {
        self.record.lock().is_dropped = true;
        self.gpus.rouse(self.stream, Duration::ZERO);
    }
}
