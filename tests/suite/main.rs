//! Tests through the public API: on the simulator, on threads, and between real processes.

mod all_reduce;
mod arguments;
mod faults;
mod harness;
mod messages;
mod progress;
mod simulator;
