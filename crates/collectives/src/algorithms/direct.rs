//! Direct: each block goes straight to the rank that needs it.
//!
//! In an all-reduce, rank `r` is the *owner* of block `r`. It reduces everyone's copies of that
//! block in one pass, and the same pass writes the result into the frames that it answers.

use allfold_reduce::MAX_OPERANDS;

use super::{Recipe, Seat};
use crate::call::Collective;
use crate::choice::Work;
use crate::schedule::Buffer::{Input, Output};
use crate::schedule::{Blocks, Operand, Schedule, Step};

pub const RECIPE: Recipe = Recipe { name: "direct", work, schedule };

pub fn work(seat: &Seat) -> Option<Work> {
    let others = seat.ranks - 1;
    let share = others as f64 / seat.ranks as f64;
    match seat.collective {
        Collective::AllReduce if seat.ranks <= MAX_OPERANDS => {
            Some(Work::new(2, 2 * others, 2.0 * share).reducing(share))
        }
        Collective::Barrier => Some(Work::new(1, others, 0.0)),
        _ => None,
    }
}

/// A source for each rank, in rank order: a message, or `own` for this rank.
pub fn contributions(seat: &Seat, own: Blocks) -> impl Iterator<Item = Operand> {
    (0..seat.ranks)
        .map(move |rank| if rank == seat.rank { own.into() } else { Operand::peer(rank) })
}

fn schedule(seat: &Seat) -> Schedule {
    let mut schedule = Schedule::new(seat.ranks);
    let others = seat.ranks - 1;
    // Whoever is first to send to this rank is the first that it listens to.
    let (to, from) = (seat.walk(1, 1), seat.walk(-1, -1));
    let round = schedule.round();
    if seat.collective == Collective::Barrier {
        round.repeat(others, [Step::signal(to)]).repeat(others, [Step::wait(from)]);
        return schedule;
    }
    let everyone = seat.others().map(Operand::peer).chain([Output.block(seat.rank).into()]);
    let reduce = Step::combine(contributions(seat, Input.block(seat.rank)), everyone);
    round
        .repeat(others, [Step::send(Input.block(to), to)])
        .step(reduce.finishing(true).lagging(1))
        .repeat(others, [Step::receive(from, Output.block(from)).lagging(2)]);
    schedule
}
