use std::process::Command;

use serde_json::Value;

use crate::{allfold, closed_pipe, expect_error, expect_status, stdout_of};

fn bench(flags: &str) -> Command {
    bench_of("all-reduce", flags)
}

pub fn bench_of(operation: &str, flags: &str) -> Command {
    allfold(&format!("bench {operation} -n 2 -w 1 {flags}"))
}

#[track_caller]
fn rows(flags: &str) -> Vec<Value> {
    rows_of("all-reduce", flags)
}

/// The JSON rows of a run, which must all be right.
#[track_caller]
pub fn rows_of(operation: &str, flags: &str) -> Vec<Value> {
    let text = stdout_of(bench_of(operation, flags).arg("--json"));
    let rows: Vec<Value> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(!rows.is_empty() && rows.iter().all(|row| row["wrong"] == 0), "{flags}:\n{text}");
    rows
}

fn sizes(flags: &str) -> Vec<u64> {
    rows(flags).iter().map(|row| row["bytes"].as_u64().unwrap()).collect()
}

pub fn table(text: &str) -> Vec<Vec<&str>> {
    let rows = text.lines().filter(|line| !line.starts_with('#'));
    rows.map(|line| line.split_whitespace().collect()).collect()
}

#[test]
fn json_describes_each_size() {
    for backend in ["shm", "tcp", "sim"] {
        let row = &rows(&format!("--ranks 3 --backend {backend} -b 4K -e 4K"))[0];
        assert_eq!([&row["op"], &row["dtype"], &row["backend"]], ["all-reduce", "float", backend]);
        assert_eq!([&row["bytes"], &row["ranks"]], [4096, 3]);
        assert!(row["algorithm"].is_string());
        let number = |key| row[key].as_f64().unwrap();
        assert!((number("algbw") * number("time_us") - 4.096).abs() < 1e-6);
        assert!((number("busbw") / number("algbw") - 4.0 / 3.0).abs() < 1e-6);
    }
}

#[test]
fn the_table_has_the_columns_of_nccl_tests() {
    let text = stdout_of(&mut bench("--minbytes 1K --maxbytes 2K --stepfactor 2 --datatype half"));
    let rows = table(&text);
    assert_eq!((rows.len(), rows[1].len()), (2, 13));
    assert_eq!(rows[1][..5], ["2048", "1024", "half", "sum", "-1"]);
    assert_eq!([rows[1][8], rows[1][12]], ["0", "0"]);
    assert!(text.contains("# Out of bounds values : 0 OK"));
    assert_eq!(table(&stdout_of(&mut bench("-e 8 -c 0")))[0][8], "N/A");
}

#[test]
fn sizes_step_and_round_to_whole_elements() {
    assert_eq!(sizes("-b 8 -e 600 -f 8"), [8, 64, 512]);
    assert_eq!(sizes("-b 1K -e 3K -i 1K"), [1024, 2048, 3072]);
    assert_eq!(sizes("-b 0 -e 9 -i 1"), [0, 4, 8]);
}

#[test]
fn every_type_and_operator_is_right() {
    for ranks in ["--ranks 3", "--ranks 1", "--backend sim --nodes 3 --ranks-per-node 2"] {
        let text = stdout_of(&mut bench(&format!("{ranks} -b 5000 -e 5000 -d all -o all -c 2")));
        assert_eq!(table(&text).len(), 14 * 6);
    }
    for operator in ["and", "or", "xor"] {
        assert_eq!(rows(&format!("--ranks 4 -b 1K -e 1K -d all -o {operator}")).len(), 8);
    }
}

#[test]
fn narrow_types_are_exact_on_many_ranks() {
    for element in ["int8", "bfloat16", "f8e4m3", "f8e5m2"] {
        rows(&format!("--backend sim --ranks 70 -b 1K -e 1K -d {element} -o all"));
    }
}

#[test]
fn a_forced_algorithm_is_the_one_that_runs() {
    for algorithm in ["one-shot", "direct", "shared-window", "ring", "recursive-doubling"] {
        let row = &rows(&format!("--algorithm {algorithm} -b 64 -e 64 --memory shared"))[0];
        assert_eq!(row["algorithm"], algorithm);
    }
    expect_error(&mut bench("--algorithm dissemination -e 8"), 1, "dissemination");
}

#[test]
fn shared_memory_and_fresh_input_work_on_every_back_end() {
    for backend in ["shm", "tcp", "sim"] {
        for flags in ["--memory shared", "--fresh-input"] {
            expect_status(&mut bench(&format!("--backend {backend} {flags} -e 256K -f 32")), 0);
        }
    }
}

#[test]
fn the_number_of_calls_is_found_when_not_given() {
    expect_status(&mut allfold("bench all-reduce -e 8"), 0);
}

#[test]
fn simulated_times_repeat() {
    let simulate = || stdout_of(&mut allfold("bench all-reduce --backend sim --nodes 4 -e 8K"));
    assert_eq!(simulate(), simulate());
}

#[test]
fn it_joins_a_launchers_job() {
    let mut command = allfold("run --ranks 3 --");
    command.arg(env!("CARGO_BIN_EXE_allfold")).args(bench("-e 8 --json").get_args());
    let text = stdout_of(&mut command);
    let row: Value = serde_json::from_str(text.strip_prefix("[0] ").unwrap()).unwrap();
    assert_eq!(row["ranks"], 3);
}

#[test]
fn a_plot_is_drawn() {
    let folder = tempfile::tempdir().unwrap();
    for flags in ["-e 4K", "-e 8 --json", "-b 0 -e 0", "-e 64 --backend sim --ranks 1"] {
        let path = folder.path().join("plot.svg");
        expect_status(bench(flags).arg("--plot").arg(&path), 0);
        assert!(std::fs::read_to_string(&path).unwrap().contains("bus bandwidth"));
        std::fs::remove_file(path).unwrap();
    }
    let unwritable = folder.path().join("absent/plot.svg");
    expect_error(bench("--plot").arg(unwritable), 2, "cannot write");
}

#[test]
fn bad_usage_is_refused_before_anything_starts() {
    for (flags, message) in [
        ("-b 1M -e 1K", "larger than"),
        ("-e 900T", "of memory"),
        ("-b 16000000T", "of memory"),
        ("-e 99999999999999999999999", "that much memory"),
        ("-b -8", "number of bytes"),
        ("-e 12Q", "number of bytes"),
        ("-e 2", "whole element"),
        ("-f 1", "at least 2"),
        ("-i 0", "at least 1"),
        ("-i 1", "larger --stepbytes"),
        ("-i 1K -f 2", "cannot be used with"),
        ("-n 0", "at least 1"),
        ("-d quad", "bfloat16"),
        ("-o xor", "integer type"),
        ("-r 2", "last rank is 1"),
        ("--ranks 0", "from 1 to"),
        ("--ranks 1000000", "from 1 to"),
        ("--algorithm magic", "ring"),
        ("--nodes 2", "--backend sim"),
        ("--backend sim --ranks 5 --nodes 2", "do not fill"),
        ("--backend sim --nodes 1000 --ranks-per-node 1000", "at most"),
        ("--backend sim --threads", "not threads"),
        ("--backend sim --memory cuda", "needs real ranks"),
        ("--own-kernels", "add --memory cuda"),
        ("--issue host", "put and get"),
        ("--graph", "add --memory cuda"),
        ("--plot plot.png", ".svg"),
        ("--frobnicate", "unexpected argument"),
    ] {
        let stderr = expect_error(&mut bench(flags), 2, message);
        assert!(!stderr.contains("[0]"), "{stderr}");
    }
    expect_error(bench("").env("ALLFOLD_BACKEND", "pigeon"), 2, "ALLFOLD_BACKEND");
    expect_error(bench("").env("WORLD_SIZE", "2"), 2, "RANK");
}

#[test]
fn a_missing_gpu_fails_the_run_and_is_reported_once() {
    for flags in ["--memory cuda", "--memory cuda --threads --own-kernels"] {
        let stderr = expect_error(bench(flags).env("CUDA_VISIBLE_DEVICES", ""), 1, "NVIDIA driver");
        assert_eq!(stderr.lines().count(), 1, "{stderr}");
    }
}

#[test]
fn ranks_can_be_threads() {
    for (operation, flags) in [
        ("all-reduce", "--fresh-input"),
        ("all-to-all", "--backend tcp"),
        ("put", "--memory shared"),
    ] {
        let rows = rows_of(operation, &format!("--threads --ranks 3 -e 64K {flags}"));
        assert!(rows.iter().all(|row| row["ranks"] == 3));
    }
    // Threads are no part of a launcher's job.
    let text = stdout_of(bench("--threads -e 8").env("WORLD_SIZE", "5"));
    assert!(text.contains("2 ranks") && text.contains(", threads"), "{text}");
}

#[test]
fn a_failure_of_threads_is_reported_once() {
    let stderr = expect_error(&mut bench("--threads --algorithm bruck -e 8"), 1, "does not suit");
    assert_eq!(stderr.matches("does not suit").count(), 1, "{stderr}");
}

#[test]
fn a_named_back_end_that_is_missing_fails_the_run() {
    let absent = "/dev/null/libucp.so";
    expect_error(bench("--backend ucx").env("ALLFOLD_UCX_LIBRARY", absent), 1, absent);
}

#[test]
fn a_closed_output_ends_the_sweep_quietly() {
    for flags in ["-e 1K", "-e 1K --json", "-e 1K --backend sim"] {
        assert!(expect_status(bench(flags).stdout(closed_pipe()), 0).stderr.is_empty());
    }
}

#[test]
fn a_full_disk_fails_the_run() {
    let full = std::fs::File::options().write(true).open("/dev/full").unwrap();
    expect_error(bench("-e 8").stdout(full), 1, "cannot write to standard output");
}
