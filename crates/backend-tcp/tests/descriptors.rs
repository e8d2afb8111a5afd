//! Running out of descriptors. The limit is the whole process's, so this test has its own.

mod common;

use std::time::{Duration, Instant};

use allfold_transport_core::Event;
use common::*;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

#[test]
fn a_rank_without_descriptors_sleeps_and_then_recovers() {
    let (mut one, address) = rank(1, KEY, &[]);
    let (mut zero, _) = rank(0, KEY, &[address]);
    assert!(!send(&mut zero, 1, b""));

    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: Some(3), ..limit }).unwrap();
    let (start, mut wakes) = (Instant::now(), 0);
    while start.elapsed() < Duration::from_millis(200) {
        assert_eq!(poll(&mut one), None);
        assert!(!send(&mut zero, 1, b""));
        wakes += usize::from(sleep(&mut one, Duration::from_millis(200)));
    }
    setrlimit(Resource::Nofile, limit).unwrap();

    assert!(wakes < 50, "woken {wakes} times");
    deliver(&mut zero, &mut one);

    let (mut one, address) = rank(1, KEY, &[]);
    let (mut zero, _) = rank(0, KEY, &[address]);
    setrlimit(Resource::Nofile, Rlimit { current: Some(3), ..limit }).unwrap();
    assert!(!send(&mut zero, 1, b""));
    let event = until(|| news(&mut zero).pop());
    setrlimit(Resource::Nofile, limit).unwrap();

    let Event::Interrupted { cause, is_refused: false, .. } = event else { panic!("{event:?}") };
    assert!(cause.contains("Too many open files"), "{cause}");
    deliver(&mut zero, &mut one);
}
