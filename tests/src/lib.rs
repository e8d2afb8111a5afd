//! Runs the Rust examples of the README as documentation tests.
#![cfg_attr(doctest, doc = include_str!("../../README.md"))]
