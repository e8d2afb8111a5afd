use crate::{allfold, expect_error, stdout_of};

#[test]
fn a_sweep_counts_its_seeds() {
    assert!(stdout_of(&mut allfold("sim --seeds 20 --jobs 2")).ends_with("20 seeds passed\n"));
    expect_error(&mut allfold("sim --seeds 2 --first 18446744073709551615"), 2, "lower --first");
}

#[test]
fn one_seed_is_told_and_traced() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let story = stdout_of(allfold("sim --seed 3 --trace").arg(file.path()));
    assert!(story.contains("rank 1: ") && story.ends_with("seed 3 passed\n"), "{story}");
    let trace: serde_json::Value = serde_json::from_reader(file).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    assert!(["M", "b", "e", "i"].iter().all(|phase| events.iter().any(|it| it["ph"] == *phase)));
}
