//! Fast collectives that never hang, with a deterministic simulator.

mod options;
mod router;
mod startup;

pub use options::{Backend, LogLevel, Options};
