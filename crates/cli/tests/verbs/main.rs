//! A build with verbs: without RDMA, and as jobs of real processes in the Soft-RoCE machine.

mod jobs;
mod outages;
mod without_rdma;

use std::process::{Command, Output, Stdio};

const ALLFOLD: &str = env!("CARGO_BIN_EXE_allfold");

/// Runs `words`, apart from any job or settings around the tests.
fn command<'a>(words: impl IntoIterator<Item = &'a str>) -> Command {
    let mut words = words.into_iter();
    let mut command = Command::new(words.next().unwrap());
    command.args(words).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    command.env("ALLFOLD_TIMEOUT", "120");
    command
}

fn allfold(line: &str) -> Command {
    command([ALLFOLD].into_iter().chain(line.split_whitespace()))
}

/// Requires the outcome, and each of `phrases` in what was printed.
#[track_caller]
fn expect(output: &Output, succeeds: bool, phrases: &[&str]) {
    let text = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it)).concat();
    assert!(output.status.success() == succeeds && !text.contains("panicked"), "{text}");
    for phrase in phrases {
        assert!(text.contains(phrase), "{phrase:?} is missing from:\n{text}");
    }
}
