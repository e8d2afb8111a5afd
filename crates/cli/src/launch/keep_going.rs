//! The policy of `--keep-going` and `--respawn`: the ranks deal with a failure themselves.

use std::time::{Duration, Instant};

use super::ranks::{Exit, Ranks, State};
use super::supervise::{Next, Policy};
use crate::failure::{Failure, Result};

/// Ranks that end within this time of each other are at the same point of the program.
const SAME_TIME: Duration = Duration::from_secs(1);
/// How long stopped ranks and unadmitted replacements may outlast all the others.
const GRACE_FOR_IDLE: Duration = Duration::from_secs(3);
/// How long a rank may outlast one that has finished before the user is told.
const QUIET_WAIT: Duration = Duration::from_secs(10);

pub struct KeepGoing {
    respawns_left: usize,
    verdict: Verdict<Exit>,
    timer: Option<(Instant, Action)>,
}

enum Action {
    EndIdle,
    NameRemaining,
}

impl KeepGoing {
    pub fn new(respawns: usize) -> Self {
        Self { respawns_left: respawns, verdict: Verdict::new(), timer: None }
    }

    fn replace(&mut self, number: usize, ranks: &mut Ranks) {
        self.respawns_left -= 1;
        let message = match ranks.replace(number) {
            Ok(pid) => format!("rank {number} is replaced by pid {pid}"),
            Err(failure) => format!("rank {number} is not replaced: {failure}"),
        };
        ranks.say(message);
    }
}

impl Policy for KeepGoing {
    fn handle_exits(&mut self, exits: Vec<Exit>, ranks: &mut Ranks) {
        let now = Instant::now();
        let (finished, failed): (Vec<_>, _) = exits.into_iter().partition(|it| it.status.success());
        if !finished.is_empty() {
            self.verdict.note_success(now);
        }
        // A stopped rank may yet be resumed.
        let can_be_joined = ranks.states().any(|(_, state)| state != State::Unadmitted);
        for exit in failed {
            self.verdict.note_failure(exit, now);
            ranks.say(format!("{} failed: it {}", exit.name, exit.describe()));
            if can_be_joined && self.respawns_left > 0 {
                self.replace(exit.name.number, ranks);
            }
        }
        // Only an exit starts a timer, so a user may stop all ranks for as long as they like.
        self.timer = if are_idle(ranks) {
            Some((now + GRACE_FOR_IDLE, Action::EndIdle))
        } else {
            self.verdict.has_success().then(|| (now + QUIET_WAIT, Action::NameRemaining))
        };
    }

    fn deadline(&self) -> Option<Instant> {
        self.timer.as_ref().map(|(at, _)| *at)
    }

    fn handle_deadline(&mut self, ranks: &mut Ranks) -> Next {
        let action = self.timer.take().map(|(_, action)| action);
        let remaining: Vec<_> = ranks.states().collect();
        if remaining.iter().all(|(_, state)| *state != State::Working) {
            for (name, state) in remaining {
                let why = if state == State::Stopped { "is stopped" } else { "never joined" };
                ranks.say(format!("ending {name}: it {why}, and the other ranks have ended"));
            }
            return Next::EndTheRest;
        }
        if let Some(Action::NameRemaining) = action {
            let names: Vec<_> = remaining.iter().map(|(name, _)| name.to_string()).collect();
            ranks.say(format!("other ranks have finished; still waiting for {}", names.join(", ")));
        }
        Next::Wait
    }

    fn outcome(self, interrupt: Option<i32>) -> Result {
        match (interrupt, self.verdict.unrecovered()) {
            (Some(signal), _) => Err(Failure::Signal(signal)),
            (None, Some(exit)) => Err(Failure::Run(format!(
                "the job did not recover after {} {}",
                exit.name,
                exit.describe()
            ))),
            (None, None) => Ok(()),
        }
    }
}

fn are_idle(ranks: &mut Ranks) -> bool {
    ranks.states().all(|(_, state)| state != State::Working)
}

/// Judges from the order of the exits whether the job has recovered from its last failure.
struct Verdict<T> {
    last_success: Option<Instant>,
    /// With the time from which a success shows that the job went on.
    failure: Option<(T, Instant)>,
}

impl<T> Verdict<T> {
    fn new() -> Self {
        Self { last_success: None, failure: None }
    }

    fn note_success(&mut self, now: Instant) {
        self.last_success = Some(now);
        self.failure.take_if(|(_, recovered_from)| now >= *recovered_from);
    }

    fn note_failure(&mut self, failure: T, now: Instant) {
        // Among ranks that are finishing, which of them exits last is chance.
        let is_finishing = self.last_success.is_some_and(|at| now < at + SAME_TIME);
        self.failure = Some((failure, if is_finishing { now + SAME_TIME } else { now }));
    }

    fn has_success(&self) -> bool {
        self.last_success.is_some()
    }

    fn unrecovered(self) -> Option<T> {
        self.failure.map(|(failure, _)| failure)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Takes each exit's status and millisecond.
    fn unrecovered(exits: &[(i32, u64)]) -> Option<i32> {
        let (mut verdict, start) = (Verdict::new(), Instant::now());
        for &(status, at) in exits {
            match (status, start + Duration::from_millis(at)) {
                (0, now) => verdict.note_success(now),
                (_, now) => verdict.note_failure(status, now),
            }
        }
        verdict.unrecovered()
    }

    #[test]
    fn a_failure_is_recovered_from_if_the_job_goes_on_to_finish() {
        assert_eq!(unrecovered(&[(7, 0), (0, 1), (0, 2)]), None);
        assert_eq!(unrecovered(&[(0, 0), (7, 5000), (0, 5001)]), None);
        assert_eq!(unrecovered(&[(0, 0), (7, 1), (0, 5000)]), None);
    }

    #[test]
    fn a_failure_at_the_end_is_not() {
        assert_eq!(unrecovered(&[(7, 0), (8, 1)]), Some(8));
        assert_eq!(unrecovered(&[(7, 0), (0, 1), (8, 5000)]), Some(8));
        assert_eq!(unrecovered(&[(0, 0), (7, 1), (0, 2)]), Some(7));
    }
}
