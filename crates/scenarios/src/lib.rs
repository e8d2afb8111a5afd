//! Seeded jobs with faults for allfold's simulator, and the oracle that judges them.
//!
//! This crate serves `allfold sim`, the tests and the fuzzer. It uses allfold as any program does,
//! and is no stable interface: what a seed means may change with each version.
//!
//! `generate` draws a `scenario` from `choices`, and `gpus` moves it to GPU memory. The `runner` has each
//! `rank` execute it in `memory`, against the `reference` results. The `run` then holds each rank's
//! `history`, and the `oracle`'s `verdict`. `coverage` counts what ran.
//!
//! ```
//! let run = allfold_scenarios::Scenario::from_seed(7).run();
//! assert_eq!(run.violation(), None, "{run}");
//! ```

#![forbid(unsafe_code)]

mod choices;
mod coverage;
mod generate;
mod gpus;
mod history;
mod memory;
mod oracle;
mod rank;
mod reference;
mod run;
mod runner;
mod scenario;
mod verdict;

pub use coverage::Coverage;
pub use run::{Run, Span};
pub use scenario::Scenario;
