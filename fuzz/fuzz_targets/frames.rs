//! The frames of channels, collectives, tagged messages and one-sided calls, in live engines.
#![no_main]

use allfold_fuzz::job::{self, Input};
use allfold_fuzz::tamper::Lane;

#[global_allocator]
static ALLOCATOR: allfold_fuzz::Frugal = allfold_fuzz::Frugal;

libfuzzer_sys::fuzz_target!(|input: Input| job::run(input, Lane::Data));
