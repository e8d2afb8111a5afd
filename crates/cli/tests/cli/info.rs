use crate::{allfold, closed_pipe, expect_error, expect_status, stdout_of};

fn line<'a>(text: &'a str, name: &str) -> &'a str {
    let found = text.lines().find_map(|line| line.trim().strip_prefix(name));
    found.unwrap_or_else(|| panic!("no {name} in\n{text}")).trim()
}

#[test]
fn says_what_is_chosen_and_why_the_rest_is_missing() {
    let text = stdout_of(allfold("info").env("CUDA_VISIBLE_DEVICES", ""));
    assert_eq!(line(&text, "shm"), "available, chosen");
    assert_eq!(line(&text, "tcp"), "available");
    assert!(line(&text, "cuda").starts_with("unavailable: "));
    assert!(line(&text, "cuda").contains("NVIDIA driver"));
}

#[test]
fn heeds_the_environment_and_hides_the_token() {
    let text =
        stdout_of(allfold("info").env("ALLFOLD_BACKEND", "tcp").env("ALLFOLD_TOKEN", "hunter2"));
    assert_eq!(line(&text, "tcp"), "available, chosen");
    assert!(text.contains("ALLFOLD_TOKEN") && !text.contains("hunter2"));
}

#[test]
fn a_bad_log_level_is_bad_usage() {
    expect_error(allfold("info").env("ALLFOLD_LOG", "loud"), 2, "ALLFOLD_LOG");
}

#[test]
fn a_closed_output_is_no_failure() {
    expect_status(allfold("info").stdout(closed_pipe()), 0);
}
