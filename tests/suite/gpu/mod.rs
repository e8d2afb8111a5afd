//! Calls on GPU memory. Those on `real` need a GPU, and `tests/gpu` runs them.

mod real;
mod rig;
mod simulated;
mod simulated_failures;
