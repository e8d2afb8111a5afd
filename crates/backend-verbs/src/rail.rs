//! One open port, and the completion queues that its lanes share.

use std::fmt::Display;
use std::io;

use allfold_transport_core::{Error, ErrorKind, Result};

use crate::choice::Choice;
use crate::ibv::{Completion, CompletionQueue, Device, QueuePair};
use crate::limits;

/// A queue that overflows is dead, so each has room for all that this many lanes can complete.
const LANES_PER_QUEUE: usize = 64;

pub(crate) struct Rail {
    queues: Vec<CompletionQueue>,
    /// How many more lanes the last queue has room for.
    vacancies: usize,
    pub device: Device,
    pub choice: Choice,
}

impl Rail {
    pub fn open(choice: Choice) -> Result<Self> {
        let device = Device::open(&choice.port.device).map_err(|error| {
            Error::new(ErrorKind::Unavailable, format!("cannot open {}: {error}", choice.port))
        })?;
        Ok(Self { queues: Vec::new(), vacancies: 0, device, choice })
    }

    /// Words a failure, as the cause of a link's end.
    pub fn blame(&self, what: impl Display) -> String {
        format!("{what} on RDMA port {}", self.choice.port)
    }

    /// `capacity` is the sends, the receives and the inline bytes. `ranks` bounds the lanes.
    pub fn queue_pair(&mut self, capacity: [usize; 3], ranks: usize) -> Result<QueuePair, String> {
        self.try_queue_pair(capacity, ranks).map_err(|error| {
            let limit = limits::describe_lock_limit();
            self.blame(format_args!("no queue pair can be made ({error}; memlock limit {limit})"))
        })
    }

    fn try_queue_pair(&mut self, capacity: [usize; 3], ranks: usize) -> io::Result<QueuePair> {
        let (port, entries) = (&self.choice.port, capacity[0] + capacity[1]);
        if self.vacancies == 0 {
            let lanes = LANES_PER_QUEUE.min(ranks).min(port.max_completions / entries).max(1);
            self.queues.push(CompletionQueue::new(&self.device, lanes * entries)?);
            self.vacancies = lanes;
        }
        self.vacancies -= 1;
        QueuePair::new(&self.device, port, &self.queues[self.queues.len() - 1], capacity)
    }

    #[inline]
    pub fn drain(&self, completions: &mut Vec<Completion>) -> io::Result<()> {
        self.queues.iter().try_for_each(|queue| queue.drain(completions))
    }

    pub fn request_wake_up(&self) -> io::Result<()> {
        self.queues.iter().try_for_each(CompletionQueue::request_wake_up)
    }
}
