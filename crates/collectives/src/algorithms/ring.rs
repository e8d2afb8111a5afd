//! Ring: each rank hears only from the one before it, and speaks only to the one after.
//!
//! To reduce, block `b` starts at rank `b + 1` and gains a contribution at each hop until it reaches
//! rank `b`. To gather, it goes on from there to all the others.

use super::{Recipe, Seat};
use crate::call::Collective;
use crate::choice::Work;
use crate::schedule::Buffer::{Input, Output};
use crate::schedule::{Operand, Schedule, Step};

pub const RECIPE: Recipe = Recipe { name: "ring", work, schedule };

fn work(seat: &Seat) -> Option<Work> {
    let others = seat.ranks - 1;
    let share = others as f64 / seat.ranks as f64;
    (seat.collective == Collective::AllReduce && !seat.reproducible)
        .then(|| Work::new(2 * others, 2 * others, 2.0 * share).reducing(share))
}

fn schedule(seat: &Seat) -> Schedule {
    let (before, after) = (seat.neighbour(-1), seat.neighbour(1));
    let (from, to) = (Operand::peer(before), Operand::peer(after));
    let passing = seat.ranks - 2;
    let own = seat.rank;
    let mut schedule = Schedule::new(seat.ranks);
    schedule
        .round()
        .step(Step::send(Input.block(before), after))
        .repeat(passing, [Step::combine([from, Input.block(seat.walk(-2, -1)).into()], [to])])
        .step(
            Step::combine([from, Input.block(own).into()], [to, Output.block(own).into()])
                .finishing(true),
        )
        .repeat(passing, [Step::combine([from], [to, Output.block(seat.walk(-1, -1)).into()])])
        .step(Step::receive(before, Output.block(after)));
    schedule
}
