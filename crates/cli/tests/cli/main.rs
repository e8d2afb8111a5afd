//! Runs the real `allfold` binary.

mod aggregator;
mod bench;
mod calibrate;
mod info;
mod keep_going;
mod operations;
mod predict;
mod released;
mod run;
mod sim;
mod verify;

use std::process::{Command, Output, Stdio};

/// The command, with `line` split at spaces, apart from any job or settings around the tests.
fn allfold(line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_allfold"));
    command.args(line.split_whitespace()).stdin(Stdio::null()).env_clear();
    command.envs(std::env::var_os("PATH").map(|path| ("PATH", path))).env("ALLFOLD_TIMEOUT", "60");
    // `info` tries UCX, which would otherwise listen on every interface.
    command.env("UCX_NET_DEVICES", "lo");
    command
}

/// Runs a command, and checks its exit status and that nothing panicked.
#[track_caller]
fn expect_status(command: &mut Command, status: i32) -> Output {
    let output = command.output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(status), "{command:?}\n{stderr}");
    assert!(!stderr.contains("panicked"), "{command:?}\n{stderr}");
    output
}

#[track_caller]
fn stdout_of(command: &mut Command) -> String {
    String::from_utf8(expect_status(command, 0).stdout).unwrap()
}

#[track_caller]
fn expect_error(command: &mut Command, status: i32, message: &str) -> String {
    let stderr = String::from_utf8(expect_status(command, status).stderr).unwrap();
    assert!(stderr.contains(message), "{command:?} did not say {message:?}:\n{stderr}");
    stderr
}

/// The objects that a command prints with `--json`.
#[track_caller]
fn objects_of(command: &mut Command) -> Vec<serde_json::Value> {
    stdout_of(command.arg("--json"))
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

/// A pipe whose reader has gone, as after `| head`.
fn closed_pipe() -> Stdio {
    std::io::pipe().unwrap().1.into()
}
