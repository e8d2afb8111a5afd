//! Fast collectives that never hang, with a deterministic simulator.
