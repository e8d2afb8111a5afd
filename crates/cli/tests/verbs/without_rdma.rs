use std::io::Write;

use crate::{allfold, expect};

const PING: &str = "bench ping-pong -b 8 -e 8 -n 1 -w 0";

#[test]
fn it_runs_without_the_library() {
    // The loader stops at the first file of this name, and cannot load an empty one.
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("libibverbs.so.1"), "").unwrap();
    let run = |line: &str| allfold(line).env("LD_LIBRARY_PATH", folder.path()).output().unwrap();
    let reason = ["cannot load libibverbs.so.1", "install rdma-core"];
    expect(&run("info"), true, &reason);
    expect(&run(PING), true, &[]);
    expect(&run(&format!("{PING} --backend verbs")), false, &reason);
}

#[test]
fn it_runs_without_a_device() {
    let output = allfold("info").output().unwrap();
    let lacks_library = String::from_utf8_lossy(&output.stdout).contains("cannot load libibverbs");
    if lacks_library || std::fs::exists("/dev/infiniband").unwrap() {
        // Unlike `eprintln!`, this is not swallowed by the test harness.
        let reason = "it needs libibverbs and no device";
        _ = writeln!(std::io::stderr(), "skipped it_runs_without_a_device: {reason}");
        return;
    }
    let reason = ["libibverbs finds no RDMA device"];
    expect(&output, true, &reason);
    expect(&allfold(&format!("{PING} --backend verbs")).output().unwrap(), false, &reason);
}
