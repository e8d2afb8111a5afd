//! Simulated kernels of device-driven calls, which do what allfold-cuda's kernels/calls.cu does.
//!
//! Thread blocks take their steps in a seeded order. Each `worker` keeps its `links` in simulated
//! device memory, so a stale flag or a freed ring shows as it would on a GPU.

mod links;
mod worker;

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use allfold_gpu_core::Address;
use allfold_gpu_core::device::Section;

use self::links::{LOCK_AT, board_of};
use self::worker::Block;
use super::launch::Step;
use super::memory::Heap;
use crate::Rng;

/// What a kernel runs on.
pub(super) struct Machine<'a> {
    pub heap: &'a mut Heap,
    pub process: usize,
    /// The endpoints' memory that it has changed, for which other kernels may be waiting.
    pub touched: Vec<Address>,
}

enum Stage {
    Queued,
    Running(Vec<Block>),
    Ended,
}

pub(super) struct Kernel {
    sections: Arc<[Section]>,
    stages: Vec<Stage>,
}

impl Kernel {
    pub fn new(sections: Arc<[Section]>) -> Self {
        Self { stages: sections.iter().map(|_| Stage::Queued).collect(), sections }
    }

    /// The memory of its endpoints.
    pub fn memory(&self) -> impl Iterator<Item = Address> {
        self.sections.iter().map(|section| section.endpoint.memory)
    }

    /// Has some blocks take a few steps. It is held only if none can.
    pub fn step(&mut self, machine: &mut Machine, rng: &mut Rng) -> Step {
        let is_next = |section: &Section| {
            let ended = board_of(&section.endpoint, machine).ended.load(Acquire);
            section.after.is_none_or(|calls| ended >= calls)
        };
        if !self.sections.iter().all(is_next) {
            return Step::Held;
        }
        let mut has_moved = false;
        for (section, stage) in self.sections.iter().zip(&mut self.stages) {
            has_moved |= stage.advance(section, machine, rng);
        }
        match self.stages.iter().all(|stage| matches!(stage, Stage::Ended)) {
            true => Step::Passed,
            false if has_moved => Step::Moved,
            false => Step::Held,
        }
    }
}

impl Stage {
    /// Returns whether anything moved.
    fn advance(&mut self, section: &Section, machine: &mut Machine, rng: &mut Rng) -> bool {
        let (lock, process) = (section.endpoint.memory + LOCK_AT, machine.process);
        match self {
            Self::Queued if machine.heap.load(process, lock) == 0 => {
                machine.heap.store(process, lock, 1);
                // A full GPU gives a kernel fewer blocks than it has workers.
                let workers = section.workers();
                let blocks =
                    if rng.below(4) == 0 { 1 + rng.below(workers.into()) as u32 } else { workers };
                let block = |number| Block::new(section, machine, (number, blocks));
                *self = Self::Running((0..blocks).map(block).collect());
                true
            }
            Self::Running(blocks) => {
                let (first, mut has_moved) = (rng.below(blocks.len() as u64) as usize, false);
                for nth in 0..blocks.len() {
                    let at = (first + nth) % blocks.len();
                    let steps = rng.below(16) + u64::from(!has_moved);
                    has_moved |=
                        (0..steps).take_while(|_| blocks[at].step(section, machine)).count() > 0;
                }
                if blocks.iter().all(|block| block.has_ended(section)) {
                    board_of(&section.endpoint, machine).ended.store(blocks[0].calls(), Release);
                    machine.heap.store(process, lock, 0);
                    machine.touched.push(section.endpoint.memory);
                    *self = Self::Ended;
                    return true;
                }
                has_moved
            }
            Self::Queued | Self::Ended => false,
        }
    }
}
