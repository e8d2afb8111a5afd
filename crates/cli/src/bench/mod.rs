//! `allfold bench`: times and verifies one operation over a range of sizes.
//!
//! The flags (`args`) become a checked `plan`. Every rank then runs the same `sweep` on a `rig`,
//! which is either `live` or `simulated`, and rank 0 writes the `report`. A new `operation` is a
//! variant there and an arm in `part`.

mod args;
mod buffers;
mod live;
mod operation;
mod part;
mod pattern;
mod plan;
mod plot;
mod report;
mod rig;
mod simulated;
mod sizes;
mod sweep;
mod types;

use std::env;
use std::ffi::OsString;

pub use self::args::Args;
use self::plan::{Placement, Plan};
use crate::failure::{Failure, Result};
use crate::launch::Job;

pub fn main(args: &Args) -> Result {
    let plan = Plan::new(args)?;
    match plan.placement {
        Placement::Launch => launch(&plan),
        Placement::Join => live::run(&plan),
        Placement::Simulate { ranks_per_node } => simulated::run(plan, ranks_per_node),
    }
}

/// Runs this same command once per rank.
fn launch(plan: &Plan) -> Result {
    let program = env::current_exe().map_err(Failure::cannot("find this program"))?;
    let mut arguments: Vec<OsString> = vec!["bench".into(), "--launched".into()];
    arguments.extend(env::args_os().skip(2).filter(|argument| argument != "--"));
    // The default depends on the free memory, which the ranks might each see differently.
    arguments.push(format!("--maxbytes={}", plan.max_bytes).into());
    let ranks = plan.ranks;
    Job { program: program.as_os_str(), arguments: &arguments, ranks, label_stdout: false }.run()
}
