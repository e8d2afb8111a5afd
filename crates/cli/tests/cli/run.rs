use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use crate::{allfold, closed_pipe, expect_error, expect_status, stdout_of};

fn shell(ranks: usize, script: &str) -> Command {
    let mut command = allfold(&format!("run --ranks {ranks} -- sh -c"));
    command.arg(script);
    command
}

pub fn sorted_lines(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort();
    lines
}

/// Starts two ranks, and waits for a line from each. Gives what follows the labels.
fn start(script: &str) -> (Child, BufReader<ChildStdout>, [String; 2]) {
    let mut launcher =
        shell(2, script).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut stdout = BufReader::new(launcher.stdout.take().unwrap());
    let lines = [(); 2].map(|()| (&mut stdout).lines().next().unwrap().unwrap()[4..].to_owned());
    (launcher, stdout, lines)
}

pub fn wait_until_dead(pid: &str) {
    let deadline = Instant::now() + Duration::from_secs(60);
    // An orphan stays a zombie where the first process does not reap.
    while std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|s| !s.contains(") Z ")) {
        assert!(Instant::now() < deadline, "process {pid} was left behind");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[test]
fn each_rank_learns_its_place() {
    let script = "echo $RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $MASTER_ADDR";
    let text = stdout_of(&mut shell(2, script));
    assert_eq!(sorted_lines(&text), ["[0] 0 0 2 2 127.0.0.1", "[1] 1 1 2 2 127.0.0.1"]);
}

#[test]
fn the_token_is_shared_and_new_unless_given() {
    let token = |command: &mut Command| {
        let text = stdout_of(command);
        let tokens: Vec<_> = text.lines().map(|line| line[4..].to_owned()).collect();
        assert_eq!(tokens[0], tokens[1]);
        tokens[0].clone()
    };
    let echo = || shell(2, "echo $ALLFOLD_TOKEN");
    assert_ne!(token(&mut echo()), token(&mut echo()));
    assert_eq!(token(echo().env("ALLFOLD_TOKEN", "mine")), "mine");
}

#[test]
fn odd_output_survives() {
    let output = expect_status(&mut shell(1, r"printf 'a\377\n\nlast'; printf oops >&2"), 0);
    assert_eq!(output.stdout, b"[0] a\xff\n[0] \n[0] last\n");
    assert_eq!(output.stderr, b"[0] oops\n");
}

#[test]
fn long_lines_stay_whole() {
    let text = stdout_of(&mut shell(3, r"head -c 3000000 /dev/zero | tr '\0' $RANK; echo"));
    let expected = ["0", "1", "2"].map(|rank| format!("[{rank}] {}", rank.repeat(3_000_000)));
    assert!(sorted_lines(&text) == expected);
}

#[test]
fn rank_zero_gets_the_input() {
    let (input, mut writer) = std::io::pipe().unwrap();
    writer.write_all(b"hello\n").unwrap();
    drop(writer);
    assert_eq!(stdout_of(shell(2, "cat").stdin(input)), "[0] hello\n");
}

#[test]
fn a_failure_ends_even_ranks_that_ignore_sigterm() {
    let script = "trap '' TERM; [ $RANK = 1 ] && exit 7; sleep 600";
    let stderr = expect_error(&mut shell(3, script), 1, "failed first: it exited with status 7");
    assert!(stderr.contains("rank 1 "), "{stderr}");
}

#[test]
fn a_killed_rank_is_named_though_a_peer_ends_sooner() {
    let script = "[ $RANK = 0 ] && exit 1; sleep 0.1; kill -KILL $$";
    let names_it = |_| expect_error(&mut shell(2, script), 1, "failed first").contains("SIGKILL");
    // On a busy machine, the launcher may end rank 1 itself first.
    assert!((0..5).any(names_it));
}

#[test]
fn a_crash_is_named() {
    expect_error(&mut shell(1, "kill -KILL $$"), 1, "was killed by SIGKILL");
}

#[test]
fn signals_are_forwarded() {
    for signal in [Signal::INT, Signal::TERM] {
        let (mut launcher, mut stdout, _) =
            start("trap 'echo bye; exit' INT TERM; echo ready; while :; do sleep 0.1; done");
        kill_process(Pid::from_child(&launcher), signal).unwrap();
        let mut rest = String::new();
        stdout.read_to_string(&mut rest).unwrap();
        assert_eq!(sorted_lines(&rest), ["[0] bye", "[1] bye"]);
        assert_eq!(launcher.wait().unwrap().signal(), Some(signal.as_raw()));
    }
}

#[test]
fn a_killed_launcher_leaves_neither_ranks_nor_their_children() {
    let (mut launcher, _stdout, pids) = start("sleep 600 & echo $$ $!; wait");
    launcher.kill().unwrap();
    launcher.wait().unwrap();
    pids.iter().flat_map(|line| line.split(' ')).for_each(wait_until_dead);
}

#[test]
fn what_a_rank_leaves_running_is_ended() {
    wait_until_dead(stdout_of(&mut shell(1, "sleep 600 & echo $!"))[4..].trim());
}

#[test]
fn a_closed_output_reaches_the_ranks() {
    expect_error(allfold("run --ranks 2 -- yes").stdout(closed_pipe()), 1, "SIGPIPE");
}

#[test]
fn mistakes_are_explained() {
    expect_error(&mut allfold("run --ranks 2 -- ./absent"), 1, "cannot start ./absent");
    expect_error(&mut allfold("run --ranks 2"), 2, "PROGRAM");
    expect_error(&mut allfold("run --ranks 0 -- true"), 2, "from 1 to");
    expect_error(&mut allfold("run --ranks 1000000 -- true"), 2, "from 1 to");
}
