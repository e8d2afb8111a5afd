//! An error comes within the time that the manual gives, and a timeout never comes early.

use std::time::Duration;

use allfold::{Algorithm, ErrorKind};

use super::{Check, Judge, require};
use crate::history::Entry;
use crate::scenario::{Action, Cause};

const AT_ONCE: Duration = Duration::from_millis(100);
const BROKEN_LINK: Duration = Duration::from_millis(300);
const MISMATCH: Duration = Duration::from_secs(1);
/// A group's first call may wait this long for its aggregator, before it waits for a rank.
const AGGREGATOR_JOIN: Duration = Duration::from_secs(10);

impl Judge<'_> {
    pub(super) fn check_times(&self) -> Check {
        let has_offload =
            self.scenario.groups.iter().any(|it| it.algorithm == Some(Algorithm::InNetwork));
        for (rank, entry, time, error) in
            self.errors().filter(|it| it.3.kind() == ErrorKind::Deadline)
        {
            let mut entries = self.run.histories.iter().flat_map(|history| &history.entries);
            let is_early = !entries.any(|it| {
                let waited_until = it.ended.as_ref().map_or(time, |(ended, _)| time.min(*ended));
                waited_until >= it.began + self.scenario.timeout
            });
            // A group's agreement on offload waits from the moment that the group is made.
            require(!is_early || has_offload && time >= self.scenario.timeout, || {
                format!("rank {rank} timed out early in {}: {error}", self.run.name(entry))
            })?;
        }
        // The manual gives times for one fault, on ranks that are otherwise prompt.
        let ([_], &[(plan, began)]) = (&self.scenario.faults[..], &self.faults[..]) else {
            return Ok(());
        };
        let Some(first) = self.errors().map(|(_, _, time, _)| time).min() else { return Ok(()) };
        let timeout = self.scenario.timeout;
        let join = if has_offload { AGGREGATOR_JOIN.min(timeout / 2) } else { Duration::ZERO };
        let limit = match plan.cause {
            Cause::Crash | Cause::Abort => AT_ONCE,
            Cause::BreakLink(_) | Cause::RefuseConnection(_) if plan.duration.is_none() => {
                BROKEN_LINK
            }
            Cause::Disagreement(_) => MISMATCH,
            // A trace that has left late may add the time between two probes.
            _ => timeout + (timeout / 8).min(Duration::from_secs(1)) + join,
        };
        let entries = self.run.histories.iter().flat_map(|history| &history.entries);
        let succeeded =
            |it: &Entry| it.ended.as_ref().filter(|end| end.1.is_none()).map(|end| end.0);
        let moves = entries.flat_map(|it| [Some(it.began), it.awaited, succeeded(it)]).flatten();
        let last_move = moves.filter(|&time| time <= first).fold(began, Duration::max);
        require(first <= last_move + limit, || {
            format!("the first error took {:?}", first - last_move)
        })?;
        if matches!(plan.cause, Cause::Crash | Cause::Abort | Cause::Disagreement(_)) {
            self.check_spread()?;
            self.check_shrink_time()?;
        }
        Ok(())
    }

    /// Once a group has failed on one rank, its collectives fail on all.
    fn check_spread(&self) -> Check {
        let collectives =
            || self.errors().filter(|it| matches!(self.action(it.1), Some(Action::Collective(_))));
        for (rank, entry, time, _) in collectives() {
            let in_group = collectives().filter(|other| self.group(other.1) == self.group(entry));
            let known_at = in_group.map(|other| other.2).min().max(entry.awaited).unwrap_or(time);
            require(time <= known_at + AT_ONCE, || {
                format!(
                    "rank {rank} heard {:?} late of a failure in {}",
                    time - known_at,
                    self.run.name(entry)
                )
            })?;
        }
        Ok(())
    }

    /// With nobody frozen or cut off, a shrink ends once the last rank has come or gone.
    fn check_shrink_time(&self) -> Check {
        let histories = || self.run.histories.iter();
        let came =
            histories().filter_map(|it| it.shrinks.first().map(|it| it.began).or(it.finished_at));
        let last =
            came.chain(self.run.fault_times.iter().flatten().copied()).max().unwrap_or_default();
        let ended = histories().filter_map(|it| Some(it.shrinks.first()?.ended.as_ref()?.0));
        let took = ended.max().unwrap_or_default().saturating_sub(last);
        require(took <= AT_ONCE, || format!("the shrink took {took:?}"))
    }
}
