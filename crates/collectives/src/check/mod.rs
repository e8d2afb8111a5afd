//! The schedule checker: it runs every rank's schedule on symbols instead of numbers.
//!
//! A check runs a few *instances*. Each binds the schedules to small sizes, lowers them as a real
//! call does, and runs the actions over channels that have the fewest credits. A rank only ever
//! waits for one named peer, so any order of running the ranks gives the same values and deadlocks
//! (Kahn, "The Semantics of a Simple Language for Parallel Programming", 1974). Only windows can
//! race, and vector clocks find those races in any order. One instance waits and signals in phases,
//! as the kernel of a device-driven call does.
//!
//! [`well_formed`] makes the static checks. [`run`] runs an [`instance`] on models of [`memory`],
//! the [`network`] and an [`aggregator`], with the values of [`trees`] and a [`clock`] per rank.
//! [`results`] verifies the outputs. A [`fault`] names its [`site`].

mod aggregator;
mod clock;
mod fault;
mod instance;
mod memory;
mod network;
mod results;
mod run;
mod site;
#[cfg(test)]
mod tests;
mod trees;
mod well_formed;

use std::sync::Arc;

pub use fault::{Fault, FaultKind};

use crate::call::Collective;
use crate::schedule::{Buffer, Schedule};

/// About how many elements an instance may move, where its sizes are free to choose.
const BUDGET: usize = 1 << 22;

/// A check of the schedules that the ranks of a group follow in one collective.
///
/// It shows that:
///
/// - every output is right: a reduction has each rank's input once, and is finished once, last;
/// - all ranks of an all-reduce add in the same order;
/// - nothing is read before it is written, and no rank uses a buffer that it does not have;
/// - all this holds whichever ranks call in place;
/// - both ends of each message agree on its length, and no message is left over;
/// - no rank waits for ever, even if each channel has the fewest credits;
/// - no rank leaves a barrier before all have entered it.
///
/// These hold for the one rank count and root, on a few sizes chosen to exercise fragments, lags,
/// stripes and empty blocks. The longest blocks overfill a chain of channels through all the
/// ranks. Where that would take more than a few million operands, they are shorter, but always
/// overfill one channel. It takes up to 2,048 ranks and 4,096 parts.
#[derive(Debug, Clone)]
#[must_use]
pub struct Check {
    collective: Collective,
    ranks: usize,
    root: usize,
    uneven: bool,
    fixed_tree: bool,
    in_place: bool,
    budget: usize,
}

impl Check {
    /// The most ranks that can be checked.
    pub(crate) const MAX_RANKS: usize = 2048;
    /// The most parts that a checked schedule can cut a buffer into.
    pub(crate) const MAX_PARTS: usize = 4096;
    /// The most work that all ranks' schedules can hold together. Each block of each operand
    /// counts once for each iteration of its loop, and so does each fragment of a round's longest lag.
    pub(crate) const MAX_WORK: usize = 1 << 27;

    /// A check of `collective` among `ranks` ranks, with rank 0 as the root if it has one.
    pub fn new(collective: Collective, ranks: usize) -> Self {
        let (uneven, fixed_tree, in_place) = (false, false, true);
        Self { collective, ranks, root: 0, uneven, fixed_tree, in_place, budget: BUDGET }
    }

    /// Sets the root.
    pub fn root(self, root: usize) -> Self {
        Self { root, ..self }
    }

    /// Gives each rank's block a length of its own. An operand may then span only one block, and
    /// in a gather, a scatter or an all-to-all a rank knows only the lengths that it starts or
    /// ends with.
    pub fn uneven(self) -> Self {
        Self { uneven: true, ..self }
    }

    /// Demands the order of additions of a reproducible group: a tree over the rank numbers, with
    /// the largest power of two on the left, as in `((0 + 1) + (2 + 3)) + (4 + 5)`.
    pub fn fixed_tree(self) -> Self {
        Self { fixed_tree: true, ..self }
    }

    /// Accepts schedules that are right only if no rank calls in place.
    pub fn out_of_place_only(self) -> Self {
        Self { in_place: false, ..self }
    }

    /// Checks the schedules that `schedule_of` gives for each rank, and returns the first fault.
    pub fn run(&self, schedule_of: impl FnMut(usize) -> Schedule) -> Result<(), Fault> {
        well_formed::check_request(self)?;
        let (schedules, size) = well_formed::collect(self, (0..self.ranks).map(schedule_of))?;
        for rank in 0..self.ranks {
            well_formed::check_schedule(self, &schedules, rank)?;
        }
        let mut trees = trees::Trees::new(self.ranks);
        for sizes in instance::sizes(self, size) {
            let instance = instance::Instance::new(self, &schedules, sizes);
            well_formed::check_lengths(&instance)?;
            let memory = run::run(&instance, &mut trees)?;
            results::check(&instance, &memory, &mut trees)?;
        }
        Ok(())
    }

    /// Whether `rank` has `buffer` at all.
    fn has(&self, rank: usize, buffer: Buffer) -> bool {
        match (self.collective, buffer) {
            (Collective::Reduce | Collective::Gather, Buffer::Output)
            | (Collective::Scatter | Collective::Broadcast, Buffer::Input) => rank == self.root,
            _ => true,
        }
    }

    /// Whether the buffers are cut into a schedule's parts, having no block for each rank.
    fn is_cut(&self) -> bool {
        self.collective.has_block_per_rank() == (false, false)
    }

    /// How many blocks `buffer` has under `schedule`.
    fn blocks_in(&self, buffer: Buffer, schedule: &Schedule) -> usize {
        match (self.collective.has_block_per_rank(), buffer) {
            ((false, false), _) => schedule.parts,
            ((false, _), Buffer::Input) | ((_, false), Buffer::Output) => 1,
            _ => self.ranks,
        }
    }
}

/// Every rank's schedule, in rank order.
type Schedules = [Arc<Schedule>];
