//! What a rank notes for the oracle.

use std::rc::Rc;
use std::time::Duration;

use allfold::{Algorithm, Error};

use crate::memory::{Memory, POISON};

#[derive(Debug, Default)]
pub struct History {
    pub entries: Vec<Entry>,
    pub shrinks: Vec<Shrink>,
    pub algorithms: Vec<Algorithm>,
    pub was_refused_memory: bool,
    /// Results that were wrong, and buffers that changed after their call.
    pub data_errors: Vec<String>,
    pub finished_at: Option<Duration>,
    pub returned_buffers: Vec<Memory>,
}

/// One call.
#[derive(Debug)]
pub struct Entry {
    /// `None` for a call on a successor.
    pub step: Option<usize>,
    /// The job ranks of the group that it was made in.
    pub members: Rc<[usize]>,
    pub began: Duration,
    /// When the rank began to wait for it.
    pub awaited: Option<Duration>,
    /// When the rank saw it end, and its error.
    pub ended: Option<(Duration, Option<Error>)>,
}

/// One call of `shrink`.
#[derive(Debug)]
pub struct Shrink {
    /// How many successors the rank has had before.
    pub generation: usize,
    /// How many of the failed group's collectives it has finished.
    pub calls: u64,
    pub began: Duration,
    pub ended: Option<(Duration, Result<Successor, Error>)>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Successor {
    /// Their ranks in the job.
    pub members: Vec<usize>,
    pub last_common_call: Option<u64>,
}

impl Entry {
    pub fn error(&self) -> Option<(Duration, &Error)> {
        let (time, error) = self.ended.as_ref()?;
        Some((*time, error.as_ref()?))
    }
}

impl Shrink {
    pub fn successor(&self) -> Option<&Successor> {
        self.ended.as_ref()?.1.as_ref().ok()
    }
}

impl History {
    pub fn errors(&self) -> impl Iterator<Item = (&Entry, &Error)> {
        self.entries.iter().filter_map(|entry| Some((entry, entry.error()?.1)))
    }

    /// Checks, after the run, that nothing wrote to the buffers of ended calls, and frees them.
    pub fn check_returned_buffers(&mut self) {
        let is_intact = |memory: Memory| memory.0.iter().all(|&word| word == POISON);
        if !self.returned_buffers.drain(..).all(is_intact) {
            self.data_errors.push("a buffer was written to after its call had ended".to_owned());
        }
    }
}
