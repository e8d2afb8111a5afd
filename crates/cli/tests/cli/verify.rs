//! `allfold verify`.

use std::fs;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;

use crate::{allfold, expect_error, stdout_of};

fn verify(flags: &str, report: &NamedTempFile) -> Command {
    let mut command = allfold(&format!("verify {flags} --report"));
    command.arg(report.path());
    command
}

/// What the report says after a check's name.
#[track_caller]
fn outcome<'a>(report: &'a str, check: &str) -> &'a str {
    let found = report.lines().find_map(|line| line.strip_prefix(&format!("  {check}  ")));
    found.unwrap_or_else(|| panic!("no {check} in\n{report}")).trim()
}

#[test]
fn a_whole_run_passes_and_names_what_it_skipped() {
    let file = NamedTempFile::new().unwrap();
    let printed = stdout_of(&mut verify("--ranks 3 --backend tcp --quick", &file));
    assert_eq!(fs::read_to_string(&file).unwrap(), printed);
    assert!(printed.contains("ranks 3, hosts 1, carried by tcp"), "{printed}");
    for check in ["a_frame_wakes_the_receiver", "gather", "algorithm ring", "long messages", "get"]
    {
        assert!(outcome(&printed, check).starts_with("passed"), "{printed}");
    }
    let skipped = outcome(&printed, "revoke_cuts_peers_off");
    assert!(skipped.starts_with("skipped") && skipped.ends_with("tcp link maps no regions"));
    assert!(outcome(&printed, "algorithm shared-window").starts_with("skipped"));
    assert!(outcome(&printed, "speed of put").contains("GB/s"));
    assert!(printed.contains("Verdict: passed"));
}

#[test]
fn parts_and_checks_can_be_picked() {
    let text = stdout_of(&mut allfold("verify --quick --memory shared --filter shared-window"));
    assert!(text.contains("Verdict: passed: 1 passed, 0 skipped"), "{text}");
    let text = stdout_of(&mut allfold("verify --quick --filter broadcast,burst"));
    assert!(text.contains("Verdict: passed: 2 passed, 0 skipped"), "{text}");
    let text = stdout_of(&mut allfold("verify --quick --ranks 1 --only messages,one-sided"));
    let parts: Vec<_> = text.lines().filter_map(|line| line.strip_prefix("Part ")).collect();
    assert_eq!(parts, ["messages", "one-sided"]);
}

#[test]
fn ranks_can_be_threads() {
    let file = NamedTempFile::new().unwrap();
    let flags = "--threads --ranks 3 --quick --memory shared --only collectives,one-sided";
    let printed = stdout_of(&mut verify(flags, &file));
    assert_eq!(fs::read_to_string(&file).unwrap(), printed);
    assert!(printed.contains("ranks 3, hosts 1") && printed.matches("Verdict").count() == 1);
    for check in ["every type and operator", "reproducible bits", "get"] {
        assert!(outcome(&printed, check).starts_with("passed"), "{printed}");
    }
}

#[test]
fn a_missing_gpu_leaves_a_report() {
    for flags in ["--memory cuda --huge", "--memory cuda --threads"] {
        let file = NamedTempFile::new().unwrap();
        expect_error(verify(flags, &file).env("CUDA_VISIBLE_DEVICES", ""), 1, "NVIDIA driver");
        let report = fs::read_to_string(&file).unwrap();
        let (_, verdict) = report.split_once("Verdict: FAILED").expect(&report);
        assert!(verdict.contains("NVIDIA driver"), "{report}");
    }
}

#[test]
fn it_joins_a_launchers_job() {
    let mut command = allfold("run --ranks 4 --");
    command.arg(env!("CARGO_BIN_EXE_allfold")).args(["verify", "--quick", "--only", "messages"]);
    let text = stdout_of(&mut command);
    assert!(text.contains("ranks 4, hosts 1") && text.matches("Verdict").count() == 1, "{text}");
}

#[test]
fn bad_usage_starts_nothing() {
    for (flags, message) in [
        ("--backend sim", "real ranks"),
        ("--only messages --filter ring", "no check"),
        ("--own-kernels", "add --memory cuda"),
        ("--registered", "add --memory cuda"),
        ("--filter GiB", "no check"),
        ("--only nothing", "one-sided"),
        ("--report /dev/null/report", "cannot write /dev/null/report"),
    ] {
        expect_error(&mut allfold(&format!("verify {flags}")), 2, message);
    }
}

#[test]
fn a_failed_start_leaves_a_report() {
    let file = NamedTempFile::new().unwrap();
    let mut command = verify("--backend tcp", &file);
    expect_error(command.env("ALLFOLD_INTERFACE", "absent0"), 1, "absent0");
    let report = fs::read_to_string(&file).unwrap();
    let (_, verdict) = report.split_once("Verdict: FAILED").expect(&report);
    assert!(verdict.contains("absent0"), "{report}");
}

#[test]
fn a_lost_rank_leaves_a_report() {
    for victim in [0, 1] {
        let file = NamedTempFile::new().unwrap();
        let mut command = verify("--only speeds", &file);
        let mut launcher = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        let deadline = Instant::now() + Duration::from_secs(60);
        while !fs::read_to_string(&file).unwrap().contains("speed of") {
            assert!(Instant::now() < deadline, "no check began");
            std::thread::sleep(Duration::from_millis(5));
        }
        kill_process(rank_of(launcher.id(), victim), Signal::KILL).unwrap();
        assert_eq!(launcher.wait().unwrap().code(), Some(1));
        let report = fs::read_to_string(&file).unwrap();
        let (_, verdict) = report.split_once("Verdict: FAILED").expect(&report);
        assert!(verdict.contains(&format!("rank {victim} (")), "{report}");
    }
}

/// The process that `launcher` started as `rank`.
fn rank_of(launcher: u32, rank: usize) -> Pid {
    let is_it = |pid: &i32| {
        let read = |file| fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default();
        let has = |file, entry: String, end| {
            read(file).split(|&b| b == end).any(|it| it == entry.as_bytes())
        };
        has("status", format!("PPid:\t{launcher}"), b'\n')
            && has("environ", format!("RANK={rank}"), 0)
    };
    let processes = fs::read_dir("/proc").unwrap().flatten();
    let mut pids = processes.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.find(is_it).and_then(Pid::from_raw).expect("the rank is running")
}
