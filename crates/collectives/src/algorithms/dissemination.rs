//! The dissemination barrier: after the signal from distance `d`, a rank knows that the `2d - 1`
//! ranks before it have arrived.

use super::{Recipe, Seat, doublings, log2_ceil};
use crate::call::Collective;
use crate::choice::Work;
use crate::schedule::{Schedule, Step};

pub const RECIPE: Recipe = Recipe { name: "dissemination", work, schedule };

fn work(seat: &Seat) -> Option<Work> {
    let rounds = log2_ceil(seat.ranks);
    (seat.collective == Collective::Barrier).then(|| Work::new(rounds, rounds, 0.0))
}

fn schedule(seat: &Seat) -> Schedule {
    let mut schedule = Schedule::new(1);
    for distance in doublings(seat.ranks) {
        let distance = distance as isize;
        let round = schedule.round();
        round
            .step(Step::signal(seat.neighbour(distance)))
            .step(Step::wait(seat.neighbour(-distance)));
    }
    schedule
}
