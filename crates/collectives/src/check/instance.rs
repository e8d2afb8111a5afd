//! Instances: every rank's schedule, bound to small sizes. An element is one byte here.

use std::sync::Arc;

use allfold_gpu_core::device::Rings;
use allfold_transport_core::GUARANTEED_FRAMES;

use super::clock::Event;
use super::site::Site;
use super::{Check, Schedules};
use crate::call::{Collective, Extents};
use crate::schedule::{Buffer, Chunking, Layout, Location, Program, Step, StepKind};

/// Longer than any step of an instance.
const WHOLE: usize = 1 << 30;

/// How much there is to run in all ranks' schedules.
#[derive(Debug, Clone, Copy, Default)]
pub struct Size {
    /// The blocks of all operands, over all iterations.
    pub blocks: usize,
    pub longest_lag: usize,
}

/// The lengths of one instance, in elements.
#[derive(Debug, Clone, Copy)]
pub struct Sizes {
    block: usize,
    fragment: usize,
    burst: usize,
    /// What a stripe takes of each block.
    stripe: usize,
    /// Where blocks can differ in length, some are short or empty. An uneven all-to-all also
    /// sends other lengths than it receives, so it is out of place.
    ragged: bool,
    /// Ranks wait and signal in phases.
    phased: bool,
}

/// The instances for schedules of this size, the shortest first.
pub fn sizes(check: &Check, size: Size) -> Vec<Sizes> {
    let block = usize::from(check.collective != Collective::Barrier);
    let whole = Sizes { block, fragment: WHOLE, burst: 1, stripe: 1, ragged: false, phased: false };
    let phased = (check.ranks <= Rings::MOST_RANKS).then_some(Sizes { phased: true, ..whole });
    if check.collective == Collective::Barrier {
        return [whole].into_iter().chain(phased).collect();
    }
    let ragged = Sizes { block: 3, fragment: 2, burst: 2, stripe: 2, ragged: true, ..whole };
    let overfills_one = GUARANTEED_FRAMES + 2;
    let overfills_all = (GUARANTEED_FRAMES + 1) * check.ranks + size.longest_lag + 1;
    let affordable = check.budget / size.blocks.max(1);
    let block = affordable.clamp(overfills_one, overfills_all);
    let long = Sizes { block, fragment: 1, stripe: block, ..whole };
    let mut instances = vec![whole, ragged, long];
    // Several bursts in each of two stripes, with a short fragment at the end of each.
    if affordable >= 4 * overfills_one {
        let stripe = (affordable / 2).min(4 * overfills_all) | 1;
        instances.push(Sizes { block: 2 * stripe - 2, stripe, ..ragged });
    }
    instances.extend(phased);
    instances
}

/// Where the blocks of a rank's input and output start, and where the last ends. A buffer without
/// a block for each rank is one block here.
#[derive(Debug, Clone)]
pub struct Starts {
    pub input: Arc<[usize]>,
    pub output: Arc<[usize]>,
}

/// Every rank's schedule, bound to the sizes of one instance.
pub struct Instance<'a> {
    pub check: &'a Check,
    pub programs: Vec<Program>,
    pub starts: Vec<Starts>,
    /// How many frames a channel holds.
    pub credits: usize,
    /// The elements in a stripe of a cut buffer.
    pub stripe_len: usize,
    /// Ranks wait and signal in phases, which they never do with an aggregator.
    pub is_phased: bool,
}

impl<'a> Instance<'a> {
    pub fn new(check: &'a Check, schedules: &Schedules, sizes: Sizes) -> Self {
        let Sizes { block, burst, .. } = sizes;
        let ranks = check.ranks;
        let blocks = check.blocks_in(Buffer::Scratch, &schedules[0]);
        let count = match (check.is_cut(), sizes.ragged) {
            (true, true) => (block - 1) * blocks + 1,
            (true, false) => block * blocks,
            (false, _) => block,
        };
        let starts = match check.uneven {
            true => (0..ranks).map(|rank| uneven_starts(check, sizes, rank)).collect(),
            false => vec![starts_of(check, |_| count, |_| count, count); ranks],
        };
        let stripe_limit = sizes.stripe * blocks;
        let chunking =
            Chunking { fragment_bytes: sizes.fragment, burst, stripe_bytes: stripe_limit };
        let program = |rank: usize| {
            let Starts { input, output } = starts[rank].clone();
            let extents =
                if check.uneven { Extents::Uneven { input, output } } else { Extents::Even(count) };
            let schedule = schedules[rank].clone();
            let layout =
                Layout::new(&schedule, check.collective, &extents, (rank, ranks), stripe_limit);
            Program { schedule, layout, chunking, element_bytes: 1, stored_bytes: 1 }
        };
        let programs = (0..ranks).map(program).collect();
        let stripe_len = if schedules[0].striped { stripe_limit } else { WHOLE };
        let is_offloaded = |step: &Step| matches!(step.kind, StepKind::Declare(_));
        let is_phased =
            sizes.phased && !schedules.iter().flat_map(|it| it.steps()).any(is_offloaded);
        Self { check, programs, starts, credits: GUARANTEED_FRAMES * burst, stripe_len, is_phased }
    }

    /// Where `rank`'s input and output start in its one buffer, if it can call in place.
    pub fn in_place(&self, rank: usize) -> Option<[usize; 2]> {
        let Starts { input, output } = &self.starts[rank];
        match self.check.collective.has_block_per_rank() {
            _ if !self.check.in_place => None,
            (true, false) => Some([0, input[rank]]),
            (false, true) => Some([output[rank], 0]),
            _ => (input == output).then_some([0, 0]),
        }
    }

    /// The step behind an action.
    pub fn site(&self, event: Event) -> Site<'_> {
        Site::of_action(event.rank(), &self.programs[event.rank()], event.action())
    }

    /// Names the block that holds an element of `rank`'s memory.
    pub fn block_of(&self, rank: usize, Location { buffer, offset }: Location) -> String {
        let Program { schedule, layout, .. } = &self.programs[rank];
        let holds = |&block: &usize| {
            (0..layout.stripes).any(|stripe| {
                let blocks = buffer.block(block);
                let len = layout.len(&blocks, 0, stripe);
                let start = || layout.locate(&blocks, 0, stripe, 0).0;
                len > 0 && (start()..start() + len).contains(&offset)
            })
        };
        match (0..self.check.blocks_in(buffer, schedule)).find(holds) {
            Some(block) => format!("rank {rank}'s {buffer:?} block {block}"),
            None => format!("rank {rank}'s {buffer:?}"),
        }
    }
}

/// The starts for a rank that sends and receives blocks of these lengths. A buffer without a block
/// for each rank is `own` long.
fn starts_of(
    check: &Check,
    sent: impl Fn(usize) -> usize,
    received: impl Fn(usize) -> usize,
    own: usize,
) -> Starts {
    let starts = |per_rank: bool, len: &dyn Fn(usize) -> usize| {
        let mut end = 0;
        let ends = (0..if per_rank { check.ranks } else { 1 }).map(|block| {
            end += if per_rank { len(block) } else { own };
            end
        });
        [0].into_iter().chain(ends).collect()
    };
    let (input, output) = check.collective.has_block_per_rank();
    Starts { input: starts(input, &sent), output: starts(output, &received) }
}

fn uneven_starts(check: &Check, sizes: Sizes, rank: usize) -> Starts {
    // Neighbours differ, and the pattern does not repeat at any power of two.
    let len = |key: usize| match sizes.ragged {
        true => (key + key / 5) % 5 * sizes.block / 3,
        false => sizes.block + key % 3,
    };
    if check.collective == Collective::AllToAll {
        let between = |from: usize, to: usize| len(from * (1 + usize::from(sizes.ragged)) + to);
        return starts_of(check, |to| between(rank, to), |from| between(from, rank), 0);
    }
    let knows_all = !check.collective.is_rooted() || rank == check.root;
    let known = |block| if knows_all || block == rank { len(block) } else { 0 };
    starts_of(check, known, known, len(rank))
}
