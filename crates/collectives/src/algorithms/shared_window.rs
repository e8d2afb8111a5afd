//! Shared windows: ranks of one host work in each other's buffers, so data moves in one pass.
//!
//! Every rank publishes its buffers, reads or writes its own block of each through the windows, and
//! signals that it has left them. A rank whose buffers are not shared runs [`direct`] instead. That
//! starts with a message to every peer, which tells them to do the same.
//!
//! On GPU memory all ranks know beforehand that there are windows, so every collective can use them.

use allfold_reduce::MAX_OPERANDS;

use super::{Recipe, Seat, direct};
use crate::call::Collective;
use crate::cost::Work;
use crate::schedule::Buffer::{Input, Output};
use crate::schedule::{Blocks, Operand, Schedule, Step};

pub const RECIPE: Recipe = Recipe { name: "shared-window", work, schedule };

/// Below this, the second hop of the signals costs more than the copies that it saves.
pub const MIN_BYTES: usize = 4 << 10;

fn work(seat: &Seat) -> Option<Work> {
    let possible = seat.topology.has_windows() && seat.ranks <= MAX_OPERANDS;
    // In an all-to-all in place, a block could be overwritten before its reader has come.
    let suits = matches!(
        seat.collective,
        Collective::AllReduce | Collective::ReduceScatter | Collective::AllGather
    );
    direct::work(seat).filter(|_| possible && suits)
}

/// `blocks` of `rank`.
fn at(seat: &Seat, rank: usize, blocks: Blocks) -> Operand {
    if rank == seat.rank { blocks.into() } else { Operand::Window(rank.into(), blocks) }
}

/// A rank's share of the work, once all buffers are published. No step depends on another, or on
/// another rank's, except in an all-to-all in place.
pub fn pass(seat: &Seat) -> Vec<Step> {
    let (own, root) = (seat.rank, seat.root);
    let everywhere = |blocks| (0..seat.ranks).map(move |rank| at(seat, rank, blocks));
    let (inputs, outputs) = (everywhere(Input.block(own)), everywhere(Output.block(own)));
    let (input, output) = ([Input.block(0).into()], [Output.block(0).into()]);
    let (from_root, to_root) =
        ([at(seat, root, Input.block(own))], [at(seat, root, Output.block(own))]);
    let step = match seat.collective {
        Collective::AllReduce => Step::combine(inputs, outputs),
        Collective::Reduce => Step::combine(inputs, to_root),
        Collective::ReduceScatter => Step::combine(inputs, output),
        Collective::AllGather => Step::combine(input, outputs),
        Collective::Gather => Step::combine(input, to_root),
        Collective::Scatter => Step::combine(from_root, output),
        Collective::Broadcast => Step::combine(from_root, outputs),
        Collective::AllToAll => {
            let pull = |(rank, input)| Step::combine([input], [Output.block(rank).into()]);
            return inputs.enumerate().map(pull).collect();
        }
        Collective::Barrier => return Vec::new(),
    };
    vec![step.finishing(seat.collective.reduces())]
}

fn schedule(seat: &Seat) -> Schedule {
    let mut schedule = Schedule::new(seat.ranks);
    let others = seat.ranks - 1;
    let (to, from) = (seat.walk(1, 1), seat.walk(-1, -1));
    schedule.round().repeat(others, [Step::publish(to)]).repeat(others, [Step::await_window(from)]);
    schedule.round().steps(pass(seat));
    schedule.round().repeat(others, [Step::signal(to)]).repeat(others, [Step::wait(from)]);
    schedule
}
