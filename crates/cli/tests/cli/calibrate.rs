use std::fs;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::{allfold, expect_error, objects_of, stdout_of};

const TABLE: &str = "op;nodes;ranks;bytes;time_us\nall-reduce;2;2;8;9,5\nall-reduce;4;4;8;19,0\n";

/// A folder with `results.csv`, in which commands run.
struct Desk(TempDir);

impl Desk {
    fn new() -> Self {
        let desk = Self(tempfile::tempdir().unwrap());
        desk.write("results.csv", TABLE);
        desk
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.0.path().join(name), text).unwrap();
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    fn allfold(&self, line: &str) -> Command {
        let mut command = allfold(line);
        command.current_dir(self.0.path());
        command
    }
}

fn median_error(run: &Value) -> f64 {
    run["median_error"].as_f64().unwrap()
}

#[test]
fn a_fit_to_bench_results_predicts_a_larger_run() {
    let desk = Desk::new();
    desk.write("real.toml", "version = 1\n[network]\nlatency = \"7 us\"\nbandwidth = \"3 GB/s\"\n");
    desk.write("plain.toml", "version = 1");
    for (file, flags) in
        [("a.json", "--nodes 2 --json"), ("b.txt", "--nodes 4"), ("c.json", "--nodes 16 --json")]
    {
        let line = format!(
            "bench all-reduce --backend sim --fabric real.toml -e 1M -f 16 -n 1 --fresh-input {flags}"
        );
        desk.write(file, &stdout_of(&mut desk.allfold(&line)));
    }
    let before = objects_of(&mut desk.allfold("calibrate c.json --fabric plain.toml --no-fit"));
    assert!(before.iter().all(|run| median_error(run) > 0.3), "{before:?}");

    let runs =
        objects_of(&mut desk.allfold("calibrate a.json b.txt --hold-out c.json --output fit.toml"));
    assert!(runs.iter().all(|run| (run["role"] == "held-out") == (run["nodes"] == 16)));
    assert!(runs.iter().any(|run| run["nodes"] == 4) && runs.iter().any(|run| run["nodes"] == 16));
    let after = objects_of(&mut desk.allfold("calibrate c.json --fabric fit.toml --no-fit"));
    assert!(runs.iter().chain(&after).all(|run| median_error(run) < 0.1), "{runs:?} {after:?}");
}

#[test]
fn standard_output_is_a_fabric_file_under_its_report() {
    let desk = Desk::new();
    let file = stdout_of(&mut desk.allfold("calibrate results.csv --hold-out-nodes 4"));
    assert!(
        file.contains("# fitted    all-reduce") && file.contains("# held-out  all-reduce"),
        "{file}"
    );
    desk.write("fit.toml", &file);
    let line = "predict all-reduce --fabric fit.toml --nodes 2 -e 8";
    let time_us = objects_of(&mut desk.allfold(line))[0]["time_us"].as_f64().unwrap();
    assert!((time_us / 9.5 - 1.0).abs() < 0.05, "{time_us}");
}

#[test]
fn a_log_is_taken_for_nccl_and_its_gaps_are_asked_for() {
    let desk = Desk::new();
    desk.write("run.log", "  1048576  262144  float  sum  -1  100.0  10.49  15.73  0\n  2097152  524288  float  sum  -1  1");
    expect_error(&mut desk.allfold("calibrate run.log"), 2, "run.log, line 1: no `# Rank");
    let line = "calibrate run.log --nodes 2 --ranks-per-node 2 --output fit.toml";
    expect_error(&mut desk.allfold(line), 0, "run.log, line 2: left out a row that is cut off");
    assert!(desk.read("fit.toml").contains("\"nccl\""));
}

#[test]
fn a_failure_leaves_the_output_as_it_was() {
    let desk = Desk::new();
    desk.write("old.toml", "# precious\n");
    desk.write("odd.csv", "op,algorithm,nodes,ranks,bytes,time_us\nreduce,magic,2,2,8,1.5\n");
    desk.write("empty", "");
    for (line, message) in [
        ("absent.log", "cannot read absent.log"),
        ("empty", "empty has no results"),
        ("odd.csv", "odd.csv: \"magic\""),
        ("results.csv --hold-out odd.csv", "magic"),
        ("results.csv --hold-out-nodes 1", "leaves none"),
        ("results.csv --fabric nowhere", "not a preset"),
        ("results.csv --output results.csv", "would overwrite"),
        ("results.csv --output absent/fit.toml", "cannot write"),
    ] {
        expect_error(&mut desk.allfold(&format!("calibrate --output old.toml {line}")), 2, message);
    }
    assert_eq!([desk.read("old.toml"), desk.read("results.csv")], ["# precious\n", TABLE]);
    assert_eq!(fs::read_dir(desk.0.path()).unwrap().count(), 4);
}
