//! `allfold run --keep-going` and `--respawn`.

use std::io::{BufRead, BufReader};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ChildStdin, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::run::{sorted_lines, wait_until_dead};
use crate::{allfold, expect_error, expect_status, stdout_of};

fn shell(flags: &str, script: &str) -> Command {
    let mut command = allfold(&format!("run {flags} -- sh -c"));
    command.arg(script);
    command
}

/// A job whose rank 0 runs until the test lets it end. The other ranks run a script.
struct Job {
    launcher: Child,
    input: Option<ChildStdin>,
    /// Of both streams.
    lines: Box<dyn Iterator<Item = String>>,
    unclaimed: Vec<String>,
}

impl Job {
    fn start(flags: &str, script: &str) -> Self {
        let (reader, writer) = std::io::pipe().unwrap();
        let mut command = shell(flags, &format!("[ $RANK = 0 ] && exec cat; {script}"));
        command.stdin(Stdio::piped()).stdout(writer.try_clone().unwrap()).stderr(writer);
        let mut launcher = command.spawn().unwrap();
        let lines = Box::new(BufReader::new(reader).lines().map(Result::unwrap));
        Self { input: launcher.stdin.take(), launcher, lines, unclaimed: Vec::new() }
    }

    /// Waits for a line that has `text`, and gives what follows that.
    #[track_caller]
    fn after(&mut self, text: &str) -> String {
        loop {
            if let Some(index) = self.unclaimed.iter().position(|line| line.contains(text)) {
                return self.unclaimed.remove(index).split_once(text).unwrap().1.to_owned();
            }
            let line = self.lines.next();
            self.unclaimed
                .push(line.unwrap_or_else(|| panic!("no {text:?}: {:?}", self.unclaimed)));
        }
    }

    /// Lets rank 0 end. Gives the launcher's status, and the lines that `after` has not taken.
    fn finish(mut self) -> (Option<i32>, String) {
        self.input = None;
        self.unclaimed.extend(self.lines);
        (self.launcher.wait().unwrap().code(), self.unclaimed.join("\n"))
    }
}

#[test]
fn the_others_go_on_after_a_failure() {
    let mut job = Job::start("--ranks 2 --keep-going", "exit 7");
    assert!(job.after("allfold: rank 1 ").ends_with("failed: it exited with status 7"));
    // Without the flag, rank 0 would have been ended by now.
    std::thread::sleep(std::time::Duration::from_millis(1500));
    assert_eq!(job.finish(), (Some(0), String::new()));
}

#[test]
fn the_job_fails_if_no_rank_finishes() {
    expect_error(&mut shell("--ranks 3 --keep-going", "exit 7"), 1, "did not recover");
}

#[test]
fn replacements_take_the_place_of_a_rank_until_they_are_used_up() {
    let script = "echo as $ALLFOLD_NEWCOMER: $RANK $LOCAL_RANK $WORLD_SIZE $MASTER_PORT \
        $ALLFOLD_TOKEN; kill -KILL $$";
    let mut job = Job::start("--ranks 2 --respawn 2", script);
    let variables = job.after("[1] as : ");
    for _ in 0..2 {
        job.after("killed by SIGKILL");
        job.after("rank 1 is replaced");
        assert_eq!(job.after("[1] as 1: "), variables);
    }
    job.after("killed by SIGKILL");
    assert_eq!(job.finish(), (Some(0), String::new()));
}

#[test]
fn ordinary_ranks_are_no_newcomers() {
    let mut command = shell("--ranks 2 --respawn 1", "echo ${ALLFOLD_NEWCOMER-unset}");
    let text = stdout_of(command.env("ALLFOLD_NEWCOMER", "1"));
    assert_eq!(sorted_lines(&text), ["[0] unset", "[1] unset"]);
}

#[test]
fn the_last_rank_is_not_replaced() {
    let output = expect_status(&mut shell("--ranks 1 --respawn 5", "echo ran; exit 7"), 1);
    assert_eq!(output.stdout, b"[0] ran\n");
}

#[test]
fn nothing_is_replaced_after_a_signal() {
    let script = "trap 'exit 7' TERM; echo ready; while :; do sleep 0.1; done";
    let mut job = Job::start("--ranks 3 --respawn 5", script);
    job.after("[1] ready");
    job.after("[2] ready");
    kill_process(Pid::from_child(&job.launcher), Signal::TERM).unwrap();
    assert_eq!(job.launcher.wait().unwrap().signal(), Some(Signal::TERM.as_raw()));
    assert!(!job.finish().1.contains("replaced"));
}

#[test]
fn a_replacement_that_never_joins_is_ended() {
    let script = "[ $ALLFOLD_NEWCOMER ] || exit 7; sleep 600 & echo child $!; wait";
    let mut job = Job::start("--ranks 2 --respawn 1", script);
    let child = job.after("child ");
    let (status, text) = job.finish();
    assert!(status == Some(0) && text.contains("it never joined"), "{status:?}: {text}");
    wait_until_dead(&child);
}

#[test]
fn a_replacement_that_has_joined_may_outlast_the_others() {
    let script = "[ $ALLFOLD_NEWCOMER ] || exit 7; echo socket $ALLFOLD_NOTIFY_SOCKET; \
        sleep 5; exit 8";
    let mut job = Job::start("--ranks 2 --respawn 1", script);
    let address = SocketAddr::from_abstract_name(job.after("socket ")).unwrap();
    UnixDatagram::unbound().unwrap().send_to_addr(b"joined", &address).unwrap();
    let (status, text) = job.finish();
    assert!(status == Some(1) && text.ends_with("exited with status 8"), "{status:?}: {text}");
}

#[test]
fn a_frozen_rank_is_ended_once_the_others_have_finished() {
    let mut job = Job::start("--ranks 2 --keep-going", "echo pid $$; exec sleep 600");
    let pid = job.after("pid ");
    kill_process(Pid::from_raw(pid.parse().unwrap()).unwrap(), Signal::STOP).unwrap();
    let (status, text) = job.finish();
    assert!(status == Some(0) && text.contains("it is stopped"), "{status:?}: {text}");
    wait_until_dead(&pid);
}
