//! Tests through the public API: on the simulator, on threads, and between real processes.

mod arguments;
mod cases;
mod collectives;
mod faults;
mod futures;
mod harness;
mod messages;
mod precision;
mod progress;
mod reproducible;
mod simulator;
mod size;
