//! Tests through the public API: on the simulator, on threads, and between real processes.

mod across_hosts;
mod arguments;
mod cases;
mod collectives;
mod disagreement;
mod faults;
mod futures;
mod gpu;
mod groups;
mod harness;
mod heap;
mod hosts;
mod job;
mod launchers;
mod message_frames;
mod message_model;
mod messages;
mod precision;
mod processes;
mod progress;
mod reproducible;
mod simulated_faults;
mod simulator;
mod size;
mod startup;
mod ucx;
