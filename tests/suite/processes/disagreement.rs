//! Ranks that make different calls all get an error that says who asked for what.

use std::io::Read;
use std::process::Stdio;

use allfold::{Communicator, ErrorKind, Op, Options, Result};

use super::{BACKENDS, SECOND, join, on_each_backend, within};
use crate::job::{Job, free_port, supervise};

/// Makes `call` in a new group. A call with a root may leave the error to the next one.
#[track_caller]
fn assert_mismatch(
    world: &Communicator,
    words: &[&str],
    call: impl FnOnce(&Communicator) -> Result<()>,
) {
    let comm = world.duplicate(&Options::default()).unwrap();
    world.barrier().unwrap();
    let error = within(2 * SECOND, || call(&comm).and_then(|()| comm.barrier())).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
    assert!(words.iter().all(|word| error.to_string().contains(word)), "{words:?}: {error}");
    world.barrier().unwrap();
}

#[test]
fn every_kind_of_difference_is_named() {
    let rank_code = || {
        let world = join();
        let is_odd = world.rank() == 2;
        let sum = |comm: &Communicator, len| comm.all_reduce(&mut vec![1.0f32; len], Op::Sum);
        assert_mismatch(&world, &["rank 2", "x 1000", "x 998"], |comm| {
            sum(comm, if is_odd { 1000 } else { 998 })
        });
        assert_mismatch(&world, &["rank 2", "x 0", "x 998"], |comm| {
            sum(comm, if is_odd { 0 } else { 998 })
        });
        assert_mismatch(&world, &["rank 2", "i32", "f32"], |comm| {
            if is_odd { comm.all_reduce(&mut [1i32; 998], Op::Sum) } else { sum(comm, 998) }
        });
        assert_mismatch(&world, &["rank 2", "max", "sum"], |comm| {
            if is_odd { comm.all_reduce(&mut [1.0f32; 998], Op::Max) } else { sum(comm, 998) }
        });
        assert_mismatch(&world, &["rank 2", "root 3", "root 0"], |comm| {
            comm.broadcast(&mut [1u8; 998], if is_odd { 3 } else { 0 })
        });
        assert_mismatch(&world, &["root 1", "root 0"], |comm| {
            comm.broadcast(&mut [1u8; 998], usize::from(comm.rank() == 0))
        });
        assert_mismatch(&world, &["rank 2", "#101", "all_gather", "all_reduce"], |comm| {
            (0..100).try_for_each(|_| sum(comm, 8))?;
            if is_odd { comm.all_gather(&mut [1.0f32; 8]) } else { sum(comm, 8) }
        });
    };
    on_each_backend(4, rank_code, |job| job.finish(0..4));
}

#[test]
fn calls_on_two_groups_in_opposite_orders_are_told_so() {
    let rank_code = || {
        let world = join();
        let groups = [(); 2].map(|()| world.duplicate(&Options::default()).unwrap());
        let order = [world.rank() % 2, 1 - world.rank() % 2];
        // The failure of one group is enough to free the other.
        let outcomes = within(2 * SECOND, || order.map(|group| groups[group].barrier()));
        let error = outcomes.into_iter().find_map(Result::err).unwrap();
        assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
        assert!(error.to_string().contains("opposite orders"), "{error}");
        world.barrier().unwrap();
    };
    on_each_backend(4, rank_code, |job| job.finish(0..4));
}

#[test]
fn a_last_call_that_differed_is_printed_at_a_drop_and_at_an_exit() {
    let rank_code = || {
        let comm = join();
        // Under load, the other rank's word of leaving may come first.
        _ = comm.broadcast(&mut [1u8], comm.rank()).inspect_err(|error| eprintln!("{error}"));
        if std::env::var("TEST_ENDING").unwrap() == "exit" {
            std::process::exit(0);
        }
    };
    supervise(rank_code, || {
        for (backend, ending) in BACKENDS.into_iter().flat_map(|it| [(it, "drop"), (it, "exit")]) {
            let (port, (mut errors, writer)) = (free_port(), std::io::pipe().unwrap());
            let mut job = Job::start((0..2).map(move |rank| {
                let mut command = Job::local_rank(rank, 2, port);
                command.stderr(Stdio::from(writer.try_clone().unwrap())).env("ALLFOLD_LOG", "off");
                command.envs([("ALLFOLD_BACKEND", backend), ("TEST_ENDING", ending)]);
                command
            }));
            let mut text = String::new();
            errors.read_to_string(&mut text).unwrap();
            assert!((0..2).all(|rank| job.wait(rank).success()), "{text}");
            assert!(text.contains("root 0") && text.contains("root 1"), "{ending}: {text}");
        }
    });
}
