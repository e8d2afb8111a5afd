//! Ranks that die, freeze or leave are named by all, and the others can go on without them.

use std::time::Duration;

use allfold::{Communicator, ErrorKind, Options};
use rustix::process::Signal;

use super::{SECOND, assert_blames, join, on_each_backend, reduce, reduce_until_failure, within};
use crate::harness::options;
use crate::job::{listen, say};

const SURVIVORS: [usize; 3] = [0, 1, 3];

#[test]
fn a_killed_rank_is_named_and_the_survivors_go_on() {
    let rank_code = || {
        let comm = join();
        assert_blames(&reduce_until_failure(&comm), ErrorKind::PeerLost, 2);
        say("named");
        let survivors = comm.shrink(&Options::default()).unwrap();
        assert_eq!(survivors.job_ranks(), SURVIVORS);
        reduce(&survivors, 100_000).unwrap();
    };
    on_each_backend(4, rank_code, |job| {
        job.expect(0..4, "reducing");
        job.signal(2, Signal::KILL);
        within(SECOND, || job.expect(SURVIVORS, "named"));
        job.finish(SURVIVORS);
    });
}

#[test]
fn the_survivors_go_on_when_the_rank_that_leads_their_shrink_is_killed_too() {
    let rank_code = || {
        let comm = join();
        assert_blames(&reduce_until_failure(&comm), ErrorKind::PeerLost, 2);
        say("named");
        if comm.rank() == 3 {
            listen();
        }
        let survivors = comm.shrink(&Options::default()).unwrap();
        assert_eq!(survivors.job_ranks(), [1, 3]);
        reduce(&survivors, 100_000).unwrap();
    };
    on_each_backend(4, rank_code, |job| {
        job.expect(0..4, "reducing");
        job.signal(2, Signal::KILL);
        job.expect(SURVIVORS, "named");
        std::thread::sleep(SECOND / 10);
        job.signal(0, Signal::KILL);
        std::thread::sleep(SECOND / 10);
        job.tell([3], "shrink");
        job.finish([1, 3]);
    });
}

#[test]
fn ranks_that_end_without_ever_speaking_to_a_collector_fail_none_of_its_receives() {
    let rank_code = || {
        let comm = join();
        if comm.rank() == 0 {
            assert_eq!(comm.receive(&mut [0u8], allfold::Source::Any, 0).unwrap().rank, 1);
        } else if comm.rank() == 1 {
            listen();
            comm.send(&[1u8], 0, 0).unwrap();
        }
    };
    on_each_backend(18, rank_code, |mut job| {
        assert!((2..18).all(|rank| job.wait(rank).success()));
        std::thread::sleep(SECOND / 5);
        job.tell([1], "send");
        job.finish([0, 1]);
    });
}

/// Rank 2 runs `ending` while the others are in a call. They leave as soon as they have named it.
fn an_ending_is_named(ending: fn(&Communicator)) {
    let rank_code = || {
        let comm = join();
        comm.barrier().unwrap();
        say("ready");
        if comm.rank() == 2 {
            listen();
            ending(&comm);
        }
        assert_blames(&reduce(&comm, 100_000).unwrap_err(), ErrorKind::PeerLost, 2);
        say("named");
    };
    on_each_backend(4, rank_code, |job| {
        job.expect(0..4, "ready");
        job.tell([2], "end");
        within(SECOND, || job.expect(SURVIVORS, "named"));
        job.finish(SURVIVORS);
    });
}

fn panic_quietly() -> ! {
    std::panic::resume_unwind(Box::new("planned"))
}

#[test]
fn a_rank_that_panics_is_named() {
    an_ending_is_named(|_| panic_quietly());
}

#[test]
fn a_rank_that_panics_with_subgroups_and_calls_in_flight_is_named() {
    an_ending_is_named(|comm| {
        let groups = [(); 2].map(|()| comm.duplicate(&Options::default()).unwrap());
        let _never_joined = groups[0].barrier_async();
        panic_quietly()
    });
}

#[test]
fn a_rank_that_panics_and_leaks_a_subgroup_is_named() {
    an_ending_is_named(|comm| {
        std::mem::forget(comm.duplicate(&Options::default()));
        panic_quietly()
    });
}

#[test]
fn a_rank_that_exits_is_named() {
    an_ending_is_named(|_| std::process::exit(0));
}

#[test]
fn a_stopped_rank_is_blamed_unless_it_goes_on_in_time() {
    let rank_code = || {
        let world = join();
        let hasty = world.duplicate(&options().timeout(2 * SECOND)).unwrap();
        say("ready");
        listen();
        world.barrier().unwrap();
        say("passed");
        listen();
        if world.rank() != 2 {
            let error = within(2 * SECOND, || hasty.barrier()).unwrap_err();
            assert_blames(&error, ErrorKind::Deadline, 2);
            assert!(error.to_string().contains("frozen"), "{error}");
            say("named");
        }
        world.barrier().unwrap();
    };
    on_each_backend(4, rank_code, |job| {
        job.expect(0..4, "ready");
        job.signal(2, Signal::STOP);
        job.tell(0..4, "go");
        std::thread::sleep(SECOND);
        job.signal(2, Signal::CONT);
        job.expect(0..4, "passed");

        job.signal(2, Signal::STOP);
        job.tell(0..4, "go");
        job.expect(SURVIVORS, "named");
        job.signal(2, Signal::CONT);
        job.finish(0..4);
    });
}

#[test]
fn a_second_thread_aborts_the_wait_for_a_stopped_rank_and_the_survivors_go_on() {
    let rank_code = || {
        let comm = join();
        say("ready");
        listen();
        let queued = comm.barrier_async();
        let error = std::thread::scope(|scope| {
            if comm.rank() == 1 {
                scope.spawn(|| {
                    std::thread::sleep(SECOND / 5);
                    within(SECOND, || comm.abort("enough"));
                });
            }
            within(SECOND, || comm.barrier()).unwrap_err()
        });
        assert_blames(&error, ErrorKind::Aborted, 1);
        assert_blames(&queued.wait().unwrap_err().error, ErrorKind::Aborted, 1);
        say("aborted");
        let survivors = comm.shrink(&options().timeout(3 * SECOND)).unwrap();
        assert_eq!(survivors.job_ranks(), SURVIVORS);
        reduce(&survivors, 1000).unwrap();
    };
    on_each_backend(4, rank_code, |job| {
        job.expect(0..4, "ready");
        job.signal(2, Signal::STOP);
        job.tell(SURVIVORS, "go");
        job.expect(SURVIVORS, "aborted");
        job.finish(SURVIVORS);
    });
}

#[test]
fn messages_that_were_flushed_outlive_their_sender() {
    let rank_code = || {
        let comm = join();
        if comm.rank() == 0 {
            (0..100u32).for_each(|number| comm.send(&[number; 100], 1, 0).unwrap());
            comm.flush().unwrap();
            std::process::exit(0);
        }
        drop(comm.receive_async(vec![0u32; 100], 0, 0));
        listen();
        let mut message = [0u32; 100];
        for number in 0..100 {
            comm.receive(&mut message, 0, 0).unwrap();
            assert_eq!(message, [number; 100]);
        }
        assert_blames(&comm.receive(&mut message, 0, 0).unwrap_err(), ErrorKind::PeerLost, 0);
    };
    on_each_backend(2, rank_code, |mut job| {
        assert!(job.wait(0).success());
        job.tell([1], "read");
        job.finish([1]);
    });
}

#[test]
fn a_job_that_is_suspended_past_its_deadline_goes_on() {
    let rank_code = || {
        let comm = join().duplicate(&options().timeout(3 * SECOND)).unwrap();
        say("ready");
        listen();
        comm.barrier().unwrap();
    };
    on_each_backend(2, rank_code, |job| {
        job.expect(0..2, "ready");
        job.tell([0], "go");
        std::thread::sleep(SECOND / 2);
        (0..2).for_each(|rank| job.signal(rank, Signal::STOP));
        std::thread::sleep(3 * SECOND);
        job.signal(0, Signal::CONT);
        std::thread::sleep(SECOND / 10);
        job.signal(1, Signal::CONT);
        job.tell([1], "go");
        job.finish(0..2);
    });
}

#[test]
fn traffic_in_another_group_hides_no_deadline_and_no_cause() {
    // Rank 1 has an eighth of this to answer, which must be enough on a busy machine.
    const TIMEOUT: Duration = Duration::from_secs(8);
    let rank_code = || {
        let world = join();
        let quiet = [(); 32].map(|()| world.duplicate(&options().timeout(TIMEOUT)).unwrap());
        let stalled = quiet.iter().filter(|_| world.rank() == 0).map(Communicator::barrier_async);
        let stalled: Vec<_> = stalled.collect();
        within(TIMEOUT, || {
            let mut have_ended = [0u8];
            while have_ended == [0] {
                have_ended = [stalled.iter().all(|call| call.is_finished()).into()];
                world.all_reduce(&mut have_ended, allfold::Op::Min).unwrap();
            }
        });
        for call in stalled {
            let error = call.wait().unwrap_err().error;
            assert_blames(&error, ErrorKind::Deadline, 1);
            assert!(error.to_string().contains("is alive"), "{error}");
        }
    };
    on_each_backend(2, rank_code, |job| job.finish(0..2));
}
