//! What `bench` does for each operation.

use crate::bench::{bench_of, rows_of, table};
use crate::{expect_error, stdout_of};

/// The collectives that carry data: the name, and on three ranks the bytes that a size of 4K stands
/// for and the bus bandwidth over the algorithm bandwidth.
const COLLECTIVES: [(&str, u64, f64); 8] = [
    ("all-reduce", 4096, 4.0 / 3.0),
    ("reduce-scatter", 4092, 2.0 / 3.0),
    ("all-gather", 4092, 2.0 / 3.0),
    ("all-to-all", 4092, 2.0 / 3.0),
    ("broadcast", 4096, 1.0),
    ("reduce", 4096, 1.0),
    ("gather", 4092, 2.0 / 3.0),
    ("scatter", 4092, 2.0 / 3.0),
];

/// The rows of a table, which must be right both out of place and in place.
#[track_caller]
fn verified(operation: &str, flags: &str) -> Vec<Vec<String>> {
    let text = stdout_of(&mut bench_of(operation, flags));
    let rows = table(&text);
    assert!(!rows.is_empty(), "{operation} {flags}");
    assert!(rows.iter().all(|row| [row[8], row[12]] == ["0", "0"]), "{operation} {flags}:\n{text}");
    rows.into_iter().map(|row| row.into_iter().map(String::from).collect()).collect()
}

#[test]
fn each_collective_is_right_from_every_root() {
    for (operation, ..) in COLLECTIVES {
        for ranks in [
            "--ranks 1",
            "--ranks 3 --backend shm",
            "--ranks 2 --backend shm --memory shared",
            "--ranks 2 --backend tcp --fresh-input",
            "--backend sim --nodes 3 --ranks-per-node 2",
        ] {
            verified(operation, &format!("{ranks} -b 0 -e 600K -i 299000 -r all -c 2"));
            verified(operation, &format!("{ranks} -b 24 -e 24 -r all -d all"));
        }
    }
}

#[test]
fn sizes_and_bandwidths_follow_nccl_tests() {
    for (operation, bytes, bus_factor) in COLLECTIVES {
        let row = &rows_of(operation, "--backend sim --ranks 3 -b 4K -e 4K")[0];
        assert_eq!(row["op"], operation);
        assert_eq!(row["bytes"], bytes, "{operation}");

        let number = |key| row[key].as_f64().unwrap();
        assert!((number("algbw") * number("time_us") * 1e3 - bytes as f64).abs() < 1e-6);
        assert!((number("busbw") / number("algbw") - bus_factor).abs() < 1e-6, "{operation}");
    }
    assert_eq!(rows_of("all-gather", "--backend sim --ranks 2 -e 8")[0]["bytes"], 8);
}

#[test]
fn operators_and_roots_are_swept_only_where_they_apply() {
    let swept = |operation| -> Vec<String> {
        let rows = verified(operation, "--backend sim --ranks 2 -b 1K -e 1K -o all -r all");
        rows.iter().map(|row| row[3..5].join(" ")).collect()
    };
    assert_eq!(swept("all-gather"), ["none -1"]);
    assert_eq!(swept("scatter"), ["none 0", "none 1"]);
    let operators = ["sum", "prod", "max", "min", "avg", "mulsum"];
    assert_eq!(swept("reduce-scatter"), operators.map(|operator| format!("{operator} -1")));
    assert_eq!(swept("reduce")[..3], ["sum 0", "sum 1", "prod 0"]);
    assert_eq!(rows_of("gather", "--backend sim --ranks 3 -e 32 -r 2")[0]["root"], 2);
}

#[test]
fn every_reduction_is_right_in_every_mode() {
    for operation in ["all-reduce", "reduce-scatter", "reduce"] {
        for ranks in ["--ranks 2 --backend shm", "--ranks 5 --backend sim"] {
            for mode in ["", "--wide=false", "--reproducible", "--wide --reproducible"] {
                let flags = format!("{ranks} {mode} -b 5000 -e 5000 -d all -o all -r 1");
                assert_eq!(verified(operation, &flags).len(), 14 * 6);
            }
        }
    }
}

#[test]
fn the_modes_reach_the_library() {
    let time_us = |mode| {
        let flags = format!("--backend sim --ranks 8 -b 1M -e 1M -d half --algorithm ring {mode}");
        rows_of("reduce-scatter", &flags)[0]["time_us"].as_f64().unwrap()
    };
    assert!(time_us("") > time_us("--wide=false"), "wide partial sums take longer to send");
    assert_eq!(time_us("--wide"), time_us(""));
    let flags = "--backend sim --ranks 5 --reproducible --algorithm ring";
    expect_error(&mut bench_of("all-reduce", flags), 1, "reproducible");
}

#[test]
fn a_barrier_has_one_time_and_no_size() {
    for backend in ["shm", "sim"] {
        let flags = format!("--ranks 3 --backend {backend} -b 8 -e 1M -d all");
        let rows = rows_of("barrier", &flags);
        assert_eq!((rows.len(), &rows[0]["bytes"]), (1, &0.into()));
        assert!(rows[0]["time_us"].as_f64().unwrap() > 0.0);
        assert_eq!(table(&stdout_of(&mut bench_of("barrier", &flags))).len(), 1);
    }
}

#[test]
fn ping_pong_is_right_while_other_ranks_look_on() {
    for backend in ["shm", "tcp", "sim"] {
        for flags in ["--ranks 2", "--ranks 3 --fresh-input", "--ranks 2 --memory shared"] {
            verified("ping-pong", &format!("--backend {backend} {flags} -b 0 -e 3M -i 1100K -c 2"));
            verified("ping-pong", &format!("--backend {backend} {flags} -e 64K -f 32 -d uint8"));
        }
    }
}

#[test]
fn ping_pong_reports_one_way() {
    let row = |operation| rows_of(operation, "--backend sim -b 8M -e 8M --fresh-input").remove(0);
    let (ping_pong, broadcast) = (row("ping-pong"), row("broadcast"));
    assert!(ping_pong["algorithm"].is_null());
    assert_eq!(ping_pong["busbw"], ping_pong["algbw"]);
    // Between two ranks, a broadcast makes the same trip once.
    let ratio = ping_pong["time_us"].as_f64().unwrap() / broadcast["time_us"].as_f64().unwrap();
    assert!((0.75..1.5).contains(&ratio), "{ratio}");
}

#[test]
fn puts_and_gets_are_right_on_every_back_end() {
    for (operation, backend) in
        ["put", "get"].into_iter().flat_map(|it| ["shm", "tcp", "sim"].map(|on| (it, on)))
    {
        for flags in ["--ranks 2", "--ranks 3 --fresh-input -d half", "--memory shared -d uint8"] {
            let flags = format!("--backend {backend} {flags} -b 0 -e 3M -i 1100K -c 2");
            let rows = rows_of(operation, &flags);
            assert_eq!(rows.len(), 3);
            let is_right =
                |row: &serde_json::Value| row["wrong"] == 0 && row["algorithm"].is_null();
            assert!(rows.iter().all(is_right), "{operation} {flags}: {rows:?}");
        }
    }
}

#[test]
fn a_put_is_timed_until_it_is_complete() {
    let time_us =
        |operation| rows_of(operation, "--backend sim -e 8")[0]["time_us"].as_f64().unwrap();
    // The bytes go one way, and word of their arrival comes back.
    assert!(time_us("put") > 1.5 * time_us("ping-pong"));
}

#[test]
fn what_an_operation_cannot_do_is_refused() {
    for (operation, flags, message) in [
        ("broadcast", "--ranks 3 -r 3", "last rank is 2"),
        ("reduce", "-r -1", "a rank or `all`"),
        ("all-gather", "--ranks 3 -e 8", "whole element for each rank"),
        ("reduce-scatter", "-o xor", "integer type"),
        ("ping-pong", "--ranks 1", "at least two ranks"),
        ("ping-pong", "--backend sim --nodes 1", "at least two ranks"),
        ("ping-pong", "--algorithm ring", "no algorithms"),
        ("put", "--ranks 1", "at least two ranks"),
        ("get", "--json --in-place", "no in-place form"),
        ("all-scatter", "", "reduce-scatter"),
    ] {
        expect_error(&mut bench_of(operation, flags), 2, message);
    }
}
