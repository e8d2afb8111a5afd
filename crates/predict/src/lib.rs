//! Predicts the time of collectives on a described cluster, and fits descriptions to results.

#![forbid(unsafe_code)]

pub mod results;
