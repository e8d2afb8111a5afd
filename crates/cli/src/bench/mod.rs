//! `allfold bench`: times and verifies one operation over a range of sizes.
//!
//! The flags (`args`) become a checked `plan`. Every rank then runs the same `sweep` on a `rig`,
//! which is either `live` or `simulated`, and rank 0 writes the `report`. A new `operation` is a
//! variant there and an arm in `part`. `allfold verify` uses the public modules too.

pub mod args;
pub mod buffers;
pub mod live;
pub mod operation;
pub mod part;
pub mod pattern;
pub mod plan;
mod plot;
mod report;
pub mod rig;
mod simulated;
mod sizes;
pub mod sweep;
pub mod types;
pub mod window;

pub use self::args::Args;
use self::plan::{Placement, Plan};
use crate::failure::Result;
use crate::launch;

pub fn main(args: &Args) -> Result {
    let plan = Plan::new(args)?;
    match plan.placement {
        // The default depends on the free memory, which the ranks might each see differently.
        Placement::Launch => launch::rerun(plan.ranks, &[format!("--maxbytes={}", plan.max_bytes)]),
        Placement::Join => live::join(&plan),
        Placement::Threads => live::threads(&plan),
        Placement::Simulate { ranks_per_node } => simulated::run(plan, ranks_per_node),
    }
}
