//! `allfold run`: the ranks of a user's program on this machine.

use std::ffi::OsString;
use std::process::{Command, Stdio};

use crate::failure::Result;
use crate::launch::{self, FailFast, KeepGoing};

#[derive(clap::Args)]
#[command(after_help = "Each rank gets RANK, WORLD_SIZE, LOCAL_RANK, LOCAL_WORLD_SIZE, \
    MASTER_ADDR, MASTER_PORT and ALLFOLD_TOKEN.\n\
    Rank 0 gets the standard input, unless that is a terminal. \
    When one rank fails, the others are ended, unless you give --keep-going or --respawn. \
    The command then succeeds if ranks finish well after the last failure.")]
pub struct Args {
    /// How many ranks to start
    #[arg(long, value_name = "N", value_parser = launch::parse_ranks)]
    ranks: usize,
    /// A rank that fails does not end the others
    #[arg(long)]
    keep_going: bool,
    /// Keep going, and replace up to N failed ranks in all; a replacement gets ALLFOLD_NEWCOMER=1
    #[arg(long, value_name = "N")]
    respawn: Option<usize>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

pub fn main(args: &Args) -> Result {
    let (program, arguments) = args.command.split_first().expect("clap requires a program");
    let mut command = Command::new(program);
    command.args(arguments).stdout(Stdio::piped());
    match args.respawn.or(args.keep_going.then_some(0)) {
        Some(respawns) => launch::run(&mut command, args.ranks, KeepGoing::new(respawns)),
        None => launch::run(&mut command, args.ranks, FailFast::default()),
    }
}
