//! The default policy: the first failure ends the job.

use std::os::unix::process::ExitStatusExt;
use std::time::{Duration, Instant};

use signal_hook::consts::{SIGABRT, SIGKILL};

use super::ranks::{Exit, Ranks};
use super::supervise::{Next, Policy};
use crate::failure::{Failure, Result};

/// How long the other ranks have to notice a failure and report it themselves.
const GRACE_TO_REPORT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct FailFast {
    first_failure: Option<(Exit, Instant)>,
}

impl Policy for FailFast {
    fn handle_exits(&mut self, exits: Vec<Exit>, _: &mut Ranks) {
        // Of ranks found dead together, one that crashed is the likelier cause.
        let failures = exits.into_iter().filter(|exit| !exit.status.success());
        let likeliest = failures.min_by_key(|it| (!is_own_fault(it), it.status.signal().is_none()));
        let Some(exit) = likeliest else { return };
        let (first, _) = self.first_failure.get_or_insert((exit, Instant::now()));
        // A killed rank's links close before it ends, so a peer may end sooner.
        if exit.status.signal() == Some(SIGKILL) && !is_own_fault(first) {
            *first = exit;
        }
    }

    fn deadline(&self) -> Option<Instant> {
        self.first_failure.map(|(_, at)| at + GRACE_TO_REPORT)
    }

    fn handle_deadline(&mut self, _: &mut Ranks) -> Next {
        Next::EndTheRest
    }

    fn outcome(self, interrupt: Option<i32>) -> Result {
        match (self.first_failure, interrupt) {
            (Some((exit, _)), _) => {
                Err(Failure::Run(format!("{} failed first: it {}", exit.name, exit.describe())))
            }
            (None, Some(signal)) => Err(Failure::Signal(signal)),
            (None, None) => Ok(()),
        }
    }
}

/// An exit or an abort may only be the answer to another rank's end.
fn is_own_fault(exit: &Exit) -> bool {
    exit.status.signal().is_some_and(|signal| signal != SIGABRT)
}
