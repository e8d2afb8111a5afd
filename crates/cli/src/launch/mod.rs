//! Starts the ranks of a job on this machine, and sees that all of them end.
//!
//! The `ranks` form a process `group`, whose output `relay` labels and which `supervise` waits for.
//! After a failure it follows a policy, `fail_fast` or `keep_going`. `threads` runs the ranks in
//! this process instead, if the `args` say so.

mod args;
mod fail_fast;
mod group;
mod keep_going;
mod ranks;
mod relay;
mod supervise;
mod threads;

use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::process::{Command, Stdio};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub use self::args::{Backend, JobArgs};
pub use self::fail_fast::FailFast;
use self::group::Group;
pub use self::group::{GUARD_COMMAND, guard};
pub use self::keep_going::KeepGoing;
use self::ranks::{Ranks, random_text};
use self::relay::Relay;
use self::supervise::Policy;
pub use self::threads::on_threads;
use crate::failure::{Failure, Result};
use crate::{Invocation, variable};

/// More ranks than this on one machine is a typing mistake.
pub const MAX_RANKS: usize = 1024;
pub const DEFAULT_RANKS: usize = 2;

pub fn parse_ranks(text: &str) -> std::result::Result<usize, String> {
    let ranks = text.parse().ok().filter(|ranks| (1..=MAX_RANKS).contains(ranks));
    ranks.ok_or_else(|| format!("expected a number from 1 to {MAX_RANKS}"))
}

/// Runs this same command once per rank, with `--launched` and the `extra` flags.
pub fn rerun(ranks: usize, extra: &[String]) -> Result {
    let given = Invocation::get().arguments.iter().filter(|it| *it != "--");
    let mut command = Invocation::get().command();
    run(command.args(given).arg("--launched").args(extra), ranks, FailFast::default())
}

/// Runs `command` as each rank, to its end. Standard error is labelled, and standard output if it
/// is piped.
pub fn run(command: &mut Command, ranks: usize, policy: impl Policy) -> Result {
    allow_open_files(ranks);
    let signals = supervise::catch_signals().map_err(Failure::cannot("catch signals"))?;
    prepare(command, ranks).map_err(Failure::cannot("prepare the job"))?;
    let group = Group::new().map_err(Failure::cannot("start the job's guard"))?;
    let relay = Relay::start().map_err(Failure::cannot("relay the ranks' output"))?;
    let outcome = Ranks::start(command, ranks, &group, &relay)
        .and_then(|ranks| supervise::until_all_end(ranks, policy, &signals));
    group.end();
    // A reader that has stopped reading must not make the launcher deaf to Ctrl-C.
    signals.release();
    let relayed = relay.finish(matches!(outcome, Err(Failure::Signal(_))));
    outcome.and(relayed.map_err(Failure::cannot("relay the ranks' output")))
}

/// Sets all that the ranks have in common.
fn prepare(command: &mut Command, ranks: usize) -> io::Result<()> {
    let free_port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
    command
        .env("WORLD_SIZE", ranks.to_string())
        .env("LOCAL_WORLD_SIZE", ranks.to_string())
        .env("MASTER_ADDR", Ipv4Addr::LOCALHOST.to_string())
        .env("MASTER_PORT", free_port.to_string())
        // An enclosing torchrun's store is not at this port.
        .env_remove("TORCHELASTIC_USE_AGENT_STORE")
        .stderr(Stdio::piped());
    if variable("ALLFOLD_TOKEN").is_none() {
        command.env("ALLFOLD_TOKEN", random_text()?);
    }
    // Python holds back what it prints to a pipe, and loses it when the rank is ended.
    if std::env::var_os("PYTHONUNBUFFERED").is_none() {
        command.env("PYTHONUNBUFFERED", "1");
    }
    Ok(())
}

/// The usual limit of 1,024 descriptors is too low for two pipes to each of many ranks.
pub fn allow_open_files(ranks: usize) {
    let wanted = 4 * ranks as u64 + 64;
    let limit = getrlimit(Resource::Nofile);
    if limit.current.is_some_and(|current| current < wanted) {
        let current = Some(limit.maximum.map_or(wanted, |maximum| maximum.min(wanted)));
        // If this fails, starting a rank reports the shortage.
        let _ = setrlimit(Resource::Nofile, Rlimit { current, ..limit });
    }
}
