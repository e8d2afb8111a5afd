//! What happened in a run of a scenario.

use std::fmt;
use std::rc::Rc;
use std::time::Duration;

use allfold::Error;
use allfold::sim::TraceEvent;

use crate::history::{Entry, History};
use crate::scenario::Scenario;
use crate::verdict::Verdict;

/// What came of a [`Scenario`]. It prints as the scenario and what each rank got.
#[derive(Debug)]
pub struct Run {
    pub(crate) scenario: Rc<Scenario>,
    pub(crate) histories: Vec<History>,
    /// The ranks that a fault stopped for good.
    pub(crate) stopped: Vec<usize>,
    /// When each fault began, if it did.
    pub(crate) fault_times: Vec<Option<Duration>>,
    /// Why the simulation itself did not end well.
    pub(crate) simulation_error: Option<String>,
    /// The mismatch that a group ended with, if no call had returned it.
    pub(crate) late_mismatch: Option<Error>,
    pub(crate) verdict: Verdict,
    /// A hash of every event on the fabric.
    pub trace_digest: u64,
    /// Those events, after [`Scenario::run_traced`].
    pub trace: Vec<TraceEvent>,
}

/// One call of one rank.
#[derive(Debug)]
pub struct Span<'a> {
    /// The rank, in the job.
    pub rank: usize,
    /// The call, in words.
    pub name: String,
    /// When it was made.
    pub began: Duration,
    /// When the rank saw it end, if it did.
    pub ended: Option<Duration>,
    /// Why it failed.
    pub error: Option<&'a Error>,
}

impl Run {
    /// The scenario that was run.
    pub fn scenario(&self) -> &Scenario {
        &self.scenario
    }

    /// The first thing that allfold got wrong in this run.
    pub fn violation(&self) -> Option<String> {
        self.verdict.violation.clone()
    }

    /// Every call of every rank.
    pub fn spans(&self) -> impl Iterator<Item = Span<'_>> {
        self.histories.iter().enumerate().flat_map(move |(rank, history)| {
            history.entries.iter().map(move |entry @ Entry { began, ended, .. }| Span {
                rank,
                name: self.name(entry),
                began: *began,
                ended: ended.as_ref().map(|(time, _)| *time),
                error: ended.as_ref().and_then(|(_, error)| error.as_ref()),
            })
        })
    }

    pub(crate) fn name(&self, entry: &Entry) -> String {
        entry.step.map_or("a successor's call".to_owned(), |number| {
            let step = &self.scenario.steps[number];
            format!("step {number} on g{}: {}", step.group, step.action)
        })
    }
}

impl fmt::Display for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.scenario)?;
        for (number, time) in self.fault_times.iter().enumerate() {
            time.iter().try_for_each(|time| writeln!(f, "fault {number} began at {time:?}"))?;
        }
        for (rank, history) in self.histories.iter().enumerate() {
            let ended = history.entries.iter().filter_map(|entry| entry.ended.as_ref());
            let successes = ended.filter(|(_, error)| error.is_none()).count();
            let status = match history.finished_at.is_some() {
                _ if self.stopped.contains(&rank) => ", stopped by a fault",
                true => "",
                false => ", never finished",
            };
            writeln!(
                f,
                "rank {rank}: {successes} of {} calls succeeded{status}",
                history.entries.len()
            )?;
            for entry in &history.entries {
                if let Some((time, Some(error))) = &entry.ended {
                    let (name, culprits) = (self.name(entry), error.culprits());
                    writeln!(f, "  at {time:?}, {name}: culprits {culprits:?}, {error:?}")?;
                }
            }
            for (time, result) in history.shrinks.iter().filter_map(|shrink| shrink.ended.as_ref())
            {
                match result {
                    Ok(it) => writeln!(f, "  at {time:?}, went on with ranks {:?}", it.members),
                    Err(error) => writeln!(f, "  at {time:?}, did not go on: {error:?}"),
                }?;
            }
        }
        self.verdict.exemptions.iter().try_for_each(|it| writeln!(f, "exemption: {}", it.name()))
    }
}
