//! The cost model that picks an algorithm. It reads only what all ranks have alike, so they agree.

use crate::algorithms::{Algorithm, Seat};

/// What reducing adds to receiving. It is fused with that copy, which hides most of it.
const REDUCED_BYTES_PER_SECOND: f64 = 80e9;
/// What a hop costs when the rank at its end must first get a core.
const TASK_SWITCH_SECONDS: f64 = 2e-6;

/// The work on an algorithm's longest path. Volumes are in units of the call's larger buffer.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Work {
    /// Messages that each wait for the one before.
    hops: usize,
    /// Messages that one rank sends.
    messages: usize,
    sent: f64,
    reduced: f64,
}

impl Work {
    pub fn new(hops: usize, messages: usize, sent: f64) -> Self {
        Self { hops, messages, sent, reduced: 0.0 }
    }

    pub fn reducing(self, reduced: f64) -> Self {
        Self { reduced, ..self }
    }

    fn seconds(&self, seat: &Seat, bytes: usize) -> f64 {
        let link = seat.topology.slowest_link();
        let switch = if seat.topology.crowded { TASK_SWITCH_SECONDS } else { 0.0 };
        self.hops as f64 * (link.latency.as_secs_f64() + switch)
            + self.messages as f64 * link.overhead.as_secs_f64()
            + bytes as f64
                * (self.sent / link.bytes_per_second + self.reduced / REDUCED_BYTES_PER_SECOND)
    }
}

/// The algorithm for a call whose larger buffer has `bytes`: the forced one if it can do the
/// collective in this group, and otherwise the cheapest.
pub(crate) fn choose(seat: &Seat, bytes: usize, forced: Option<Algorithm>) -> Algorithm {
    let seconds =
        |algorithm: Algorithm| Some((algorithm.recipe().work)(seat)?.seconds(seat, bytes));
    forced.filter(|&forced| seconds(forced).is_some()).unwrap_or_else(|| {
        let costs = Algorithm::ALL.iter().filter_map(|&each| Some((each, seconds(each)?)));
        let cheapest = costs.min_by(|a, b| a.1.total_cmp(&b.1));
        cheapest.expect("every collective has an algorithm for any group").0
    })
}
