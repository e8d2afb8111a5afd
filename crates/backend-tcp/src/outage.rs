//! What is reported of a link's outages, and when. Nothing here does I/O or reads a clock.

use std::time::{Duration, Instant};

use allfold_transport_core::{Event, Peer};

/// A process that ends closes its connections one by one. So that this is not reported as an
/// outage, its lifeline gets this long to follow.
const REPORT_DELAY: Duration = Duration::from_millis(100);

/// The time from a link's failure to carry frames until it carries them again.
pub(crate) struct Outage {
    peer: Peer,
    cause: String,
    is_refused: bool,
    /// When to report it. `None` once that is done.
    due: Option<Instant>,
    /// For how long this rank has tried to end it.
    lasted: Duration,
}

impl Outage {
    pub fn begin(peer: Peer, cause: String, now: Instant) -> Self {
        let due = Some(now + REPORT_DELAY);
        Self { peer, cause, is_refused: false, due, lasted: Duration::ZERO }
    }

    /// Notes that nothing listens at the peer's address, and that no lifeline will tell why.
    pub fn refuse(&mut self, cause: String, now: Instant) {
        if !self.is_refused {
            (self.cause, self.is_refused, self.due) = (cause, true, Some(now));
        }
    }

    /// When `report` has work.
    pub fn deadline(&self) -> Option<Instant> {
        self.due
    }

    pub fn report(&mut self, now: Instant) -> Option<Event> {
        self.due.take_if(|due| *due <= now).map(|_| self.interrupted())
    }

    /// Counts one more `period` of trying, and gives the cause for ending the link after `limit`.
    pub fn outlast(&mut self, period: Duration, limit: Duration) -> Option<String> {
        self.lasted += period;
        (self.lasted > limit)
            .then(|| format!("{}, and the link was not restored in {limit:?}", self.cause))
    }

    /// The events that say that it is over.
    pub fn end(self) -> impl Iterator<Item = Event> {
        self.due.map(|_| self.interrupted()).into_iter().chain([Event::Resumed(self.peer)])
    }

    fn interrupted(&self) -> Event {
        let Self { peer, is_refused, .. } = *self;
        Event::Interrupted { peer, cause: self.cause.clone(), is_refused }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PEER: Peer = Peer(3);

    fn interrupted(cause: &str, is_refused: bool) -> Event {
        Event::Interrupted { peer: PEER, cause: cause.to_owned(), is_refused }
    }

    #[test]
    fn it_is_reported_once_and_once_more_if_it_is_refused() {
        let start = Instant::now();
        let (mut outage, due) = (Outage::begin(PEER, "reset".into(), start), start + REPORT_DELAY);
        assert_eq!((outage.report(start), outage.deadline()), (None, Some(due)));
        assert_eq!(outage.report(due), Some(interrupted("reset", false)));
        assert_eq!((outage.report(due), outage.deadline()), (None, None));
        for expected in [Some(interrupted("refused", true)), None] {
            outage.refuse("refused".into(), due);
            assert_eq!(outage.report(due), expected);
        }
        assert_eq!(Vec::from_iter(outage.end()), [Event::Resumed(PEER)]);
    }

    #[test]
    fn a_short_one_is_reported_when_it_ends() {
        let events = Vec::from_iter(Outage::begin(PEER, "reset".into(), Instant::now()).end());
        assert_eq!(events, [interrupted("reset", false), Event::Resumed(PEER)]);
    }

    #[test]
    fn the_first_period_counts_for_nothing_since_it_may_have_been_cut_short() {
        let mut outage = Outage::begin(PEER, "reset".into(), Instant::now());
        let [period, limit] = [1, 2].map(Duration::from_secs);
        let causes = [(); 3].map(|()| outage.outlast(period, limit));
        assert_eq!(causes, [None, None, Some("reset, and the link was not restored in 2s".into())]);
    }
}
