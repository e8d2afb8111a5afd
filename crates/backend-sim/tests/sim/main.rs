//! Tests of the simulated fabric, through its public API.

mod broken;
mod conformance;
mod contract;
mod fabric;
mod scheduling;
mod support;
mod traffic;
