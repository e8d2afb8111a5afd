//! The checks that every back end must pass, to run on this machine's own devices.
//!
//! Each check connects 2 to 17 endpoints within this process, and drives them from the calling
//! thread. `allfold verify` runs them all.
//!
//! ```
//! use allfold::conformance::{self, Outcome};
//! use allfold::{Backend, Options};
//!
//! let first = conformance::names().next().unwrap();
//! assert_eq!(conformance::run(first, &Options::default().backend(Backend::Tcp))?, Outcome::Passed);
//! # Ok::<(), allfold::Error>(())
//! ```

use std::panic::resume_unwind;

pub use allfold_transport_core::conformance::names;
use allfold_transport_core::conformance::{Fixture, try_check};
use allfold_transport_core::{Error, Result, Transport};

use crate::options::{Options, Settings, invalid};
use crate::startup;

/// How a check ended.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// The back end did what it must.
    Passed,
    /// The check does not apply to the back end, for this reason.
    Skipped(String),
    /// The back end did this wrong.
    Failed(String),
}

/// Runs the check called `name` on the back end that `options` choose.
///
/// It is an error if there is no such check, or its endpoints cannot be started. A check fails by
/// a panic, which this catches after the panic hook has seen it.
pub fn run(name: &str, options: &Options) -> Result<Outcome> {
    if !names().any(|known| known == name) {
        return Err(invalid(format!("there is no conformance check called {name:?}")));
    }
    let mut fixture = InProcess { settings: options.resolve()?, skipped: None, refusal: None };
    let ended = try_check(name, &mut fixture);
    match (fixture.refusal, ended) {
        (Some(error), _) => Err(error),
        (None, Err(reason)) => Ok(Outcome::Failed(reason)),
        (None, Ok(())) => Ok(fixture.skipped.map_or(Outcome::Passed, Outcome::Skipped)),
    }
}

struct InProcess {
    settings: Settings,
    skipped: Option<String>,
    refusal: Option<Error>,
}

impl Fixture for InProcess {
    fn connect(&mut self, ranks: usize) -> Vec<Box<dyn Transport>> {
        match startup::threads(ranks, &self.settings) {
            Ok(job) => job.into_iter().map(|rank| rank.transport).collect(),
            Err(error) => {
                self.refusal = Some(error);
                // Unlike `panic!`, this leaves the check without a word on standard error.
                resume_unwind(Box::new(()))
            }
        }
    }

    fn skip(&mut self, _: &str, reason: &str) {
        self.skipped = Some(reason.to_owned());
    }
}
