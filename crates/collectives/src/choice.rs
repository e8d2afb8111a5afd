//! The choice of an algorithm. It reads only what all ranks have alike, so they agree.

use crate::algorithms::{Algorithm, Seat};

/// An algorithm must cost less than this part of an earlier one's time, so rounding breaks no tie.
const CLEARLY_CHEAPER: f64 = 1.0 - 1e-9;

/// The algorithm for a call whose larger buffer has `bytes`: the forced one if it can do the
/// collective in this group, and otherwise the cheapest.
pub(crate) fn choose(seat: &Seat, bytes: usize, forced: Option<Algorithm>) -> Algorithm {
    let seconds =
        |algorithm: Algorithm| Some((algorithm.recipe().work)(seat)?.seconds(seat.topology, bytes));
    forced.filter(|&forced| seconds(forced).is_some()).unwrap_or_else(|| {
        let costs = Algorithm::ALL.iter().filter_map(|&each| Some((each, seconds(each)?)));
        let cheapest =
            costs.reduce(|best, next| if next.1 < best.1 * CLEARLY_CHEAPER { next } else { best });
        cheapest.expect("every collective has an algorithm for any group").0
    })
}
