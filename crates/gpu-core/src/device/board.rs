//! The pinned memory through which a group's kernels and its engine tell each other of trouble.
//! kernels/links.cuh has the same layout.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::Rings;

const LOG_LEN: usize = 256;

/// What the engine says. A kernel reads it only once it has waited for long.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Control {
    /// The board has the address of every peer's memory.
    pub is_connected: bool,
    /// The group has failed, so a worker that waits must halt.
    pub is_stopped: bool,
    /// The program has the error, so a worker that has halted may end.
    pub is_released: bool,
    /// A bit for each rank whose kernels have ended for good.
    pub lost: u16,
    /// A report that gives this as its `answer` was made after it was asked.
    pub question: u8,
}

/// What a worker is doing.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum State {
    /// It runs, or has not waited for long.
    #[default]
    Running,
    /// It waits for messages from the report's ranks, or for room.
    Waiting,
    /// The messages from the report's ranks belong to another call.
    Mismatched,
    /// It holds its stream. The kernels of the report's ranks may still be in this rank's buffers.
    Halted,
}

/// What a worker says.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Report {
    /// What it is doing.
    pub state: State,
    /// A bit for each rank that its state names.
    pub ranks: u16,
    /// The last question that it had read before it last looked.
    pub answer: u8,
    /// It changes as the worker gets on.
    pub progress: u32,
}

/// A replayed call that has started.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Logged {
    /// As in its [`DeviceCall`](super::DeviceCall).
    pub id: u32,
    /// The group's history hash with it.
    pub history: u64,
}

/// All zeros is a new one. Calls are numbered from 1.
#[repr(C)]
pub struct Board {
    control: AtomicU64,
    _gap: [u64; 15],
    /// Where this rank's kernels find the memory of each rank.
    pub peers: [AtomicU64; Rings::MOST_RANKS],
    /// How many calls have started.
    pub started: AtomicU64,
    /// How many have ended, perhaps after a halt. It changes once for each launch.
    pub ended: AtomicU64,
    /// The last call that could not use windows after all.
    pub declined: AtomicU64,
    /// Not 0 once a worker has halted. From then on, kernels that start do nothing.
    pub has_halted: AtomicU64,
    _other_gap: [u64; 28],
    reports: [AtomicU64; Rings::MOST_WORKERS as usize],
    /// Each word has the call's number in its upper half, so that none can be taken for another's.
    log: [[AtomicU64; 4]; LOG_LEN],
}

const _: () = assert!(size_of::<Board>() == 512 + 8 * 128 + 32 * 256);

impl Board {
    /// What the engine has said.
    pub fn control(&self) -> Control {
        let word = self.control.load(Acquire);
        let [is_connected, is_stopped, is_released] = [16, 17, 18].map(|bit| word >> bit & 1 == 1);
        let (lost, question) = (word as u16, (word >> 24) as u8);
        Control { is_connected, is_stopped, is_released, lost, question }
    }

    /// Only one thread at a time may call this.
    pub fn set_control(&self, control: Control) {
        let Control { is_connected, is_stopped, is_released, lost, question } = control;
        let bits =
            u64::from(is_connected) | u64::from(is_stopped) << 1 | u64::from(is_released) << 2;
        self.control.store(u64::from(lost) | bits << 16 | u64::from(question) << 24, SeqCst);
    }

    /// What `worker` has said.
    pub fn report(&self, worker: u32) -> Report {
        let word = self.reports[worker as usize].load(Acquire);
        let states = [State::Running, State::Waiting, State::Mismatched, State::Halted];
        let (state, ranks) = (states[(word >> 16 & 3) as usize], word as u16);
        Report { state, ranks, answer: (word >> 24) as u8, progress: (word >> 32) as u32 }
    }

    /// For a simulated kernel.
    pub fn set_report(&self, worker: u32, Report { state, ranks, answer, progress }: Report) {
        let low = u64::from(ranks) | (state as u64) << 16 | u64::from(answer) << 24;
        self.reports[worker as usize].store(low | u64::from(progress) << 32, Release);
    }

    /// `None` if the entry of call `number` has yet to arrive, or has been written over.
    pub fn logged(&self, number: u64) -> Option<Logged> {
        let half = |at: usize| {
            let word = self.log[number as usize % LOG_LEN][at].load(Relaxed);
            (word >> 32 == number & 0xffff_ffff).then_some(word as u32)
        };
        Some(Logged { id: half(0)?, history: u64::from(half(1)?) | u64::from(half(2)?) << 32 })
    }

    /// For a simulated kernel.
    pub fn log(&self, number: u64, Logged { id, history }: Logged) {
        let halves = [id, history as u32, (history >> 32) as u32];
        for (word, half) in self.log[number as usize % LOG_LEN].iter().zip(halves) {
            word.store(number << 32 | u64::from(half), Relaxed);
        }
    }
}
