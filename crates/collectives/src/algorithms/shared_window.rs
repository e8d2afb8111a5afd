//! Shared windows: ranks of one host work in each other's buffers, so data moves in one pass.
//!
//! Every rank publishes its buffers, reads or writes its own block of each through the windows, and
//! signals that it has left them. A rank whose buffers are not shared runs [`direct`] instead. That
//! starts with a message to every peer, which tells them to do the same.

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

/// `blocks` of every rank, in rank order.
fn everywhere(seat: &Seat, blocks: Blocks) -> impl Iterator<Item = Operand> {
    (0..seat.ranks).map(move |rank| match rank == seat.rank {
        true => blocks.into(),
        false => Operand::Window(rank.into(), blocks),
    })
}

fn schedule(seat: &Seat) -> Schedule {
    let mut schedule = Schedule::new(seat.ranks);
    let others = seat.ranks - 1;
    let (to, from) = (seat.walk(1, 1), seat.walk(-1, -1));
    schedule.round().repeat(others, [Step::publish(to)]).repeat(others, [Step::await_window(from)]);
    let [inputs, outputs] = [Input, Output].map(|buffer| everywhere(seat, buffer.block(seat.rank)));
    let pass = match seat.collective {
        Collective::ReduceScatter => Step::combine(inputs, [Output.block(0).into()]),
        Collective::AllGather => Step::combine([Input.block(0).into()], outputs),
        _ => Step::combine(inputs, outputs),
    };
    schedule.round().step(pass.finishing(seat.collective.reduces()));
    schedule.round().repeat(others, [Step::signal(to)]).repeat(others, [Step::wait(from)]);
    schedule
}
