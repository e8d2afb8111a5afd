//! One open port, whether it can be used now, and the completion queues that its queue pairs share.

use std::fmt::Display;
use std::io;

use allfold_transport_core::{Error, ErrorKind, Result};

use crate::ibv::{Completion, CompletionQueue, Device, QueuePair};
use crate::select::SelectedPort;

/// An overflow is fatal, so a completion queue holds all that this many queue pairs can complete.
const QPS_PER_QUEUE: usize = 64;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum PortState {
    Up,
    Down,
    /// Its device has failed for good, for this cause.
    Failed(String),
}

pub(crate) struct Rail {
    queues: Vec<CompletionQueue>,
    /// How many more queue pairs the last queue has room for.
    vacancies: usize,
    pub device: Device,
    pub selected: SelectedPort,
    pub state: PortState,
    /// Since a queue pair could not be connected. It stops at its highest value.
    pub ticks_since_unreachable: u8,
}

impl Rail {
    pub fn open(selected: SelectedPort) -> Result<Self> {
        let device = Device::open(&selected.port.device).map_err(|error| {
            let context = format!("cannot open {}", selected.port);
            Error::from_source(ErrorKind::Unavailable, context, error)
        })?;
        let (state, ticks_since_unreachable) = (PortState::Up, u8::MAX);
        Ok(Self {
            queues: Vec::new(),
            vacancies: 0,
            device,
            selected,
            state,
            ticks_since_unreachable,
        })
    }

    /// Adds the port to the cause of a failure.
    pub fn explain(&self, what: impl Display) -> String {
        format!("{what} on RDMA port {}", self.selected.port)
    }

    /// Reads the port's state and addresses again. Returns whether it can be used.
    pub fn refresh(&mut self) -> bool {
        let port = self.device.query_port(&self.selected.port);
        port.is_ok_and(|port| self.selected.follow(port))
    }

    /// Sets room aside for one queue pair at a time, and returns the number of the completion
    /// queue. `ranks` bounds how often this is asked.
    pub fn reserve_completions(&mut self, entries: usize, ranks: usize) -> io::Result<usize> {
        if self.vacancies == 0 {
            let most = self.selected.port.max_completions / entries;
            let qps = QPS_PER_QUEUE.min(ranks).min(most).max(1);
            self.queues.push(CompletionQueue::new(&self.device, qps * entries)?);
            self.vacancies = qps;
        }
        self.vacancies -= 1;
        Ok(self.queues.len() - 1)
    }

    /// `capacity` is the sends, the receives and the inline bytes.
    pub fn queue_pair(&self, queue: usize, capacity: [usize; 3]) -> io::Result<QueuePair> {
        QueuePair::new(&self.device, &self.selected.port, &self.queues[queue], capacity)
    }

    #[inline]
    pub fn drain(&self, completions: &mut Vec<Completion>) -> io::Result<()> {
        self.queues.iter().try_for_each(|queue| queue.drain(completions))
    }

    pub fn request_wake_up(&self) -> io::Result<()> {
        self.queues.iter().try_for_each(CompletionQueue::request_wake_up)
    }
}
