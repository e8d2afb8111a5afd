//! Offload through a CollNet plugin: allfold's own, and one that fails as a vendor's may.

use std::time::{Duration, Instant};

use allfold::{
    Algorithm, Backend, Collective, Communicator, ErrorKind, Offload, OffloadStatus, Op, Options,
    bf16,
};
use futures_lite::future::block_on;
use rustix::process::Signal;

use crate::cases::{Mode, Reference, cases, check};
use crate::harness::{aggregator, is_full, options, samples};
use crate::job::{Job, free_port, listen, say, supervise};

/// Cargo leaves the libraries that the tests depend on beside them.
pub fn library(name: &str) -> String {
    let path = std::env::current_exe().unwrap().with_file_name(format!("lib{name}.so"));
    path.into_os_string().into_string().unwrap()
}

/// With no faults at all it loads allfold's plugin directly. Otherwise each rank has one, or "".
fn start(size: usize, faults: &[&str]) -> Job {
    let (port, own) = (free_port(), library("nccl_net_allfold"));
    let plugin = if faults.is_empty() { own.clone() } else { library("allfold_faulty_plugin") };
    Job::start((0..size).map(|rank| {
        let mut command = Job::local_rank(rank, size, port);
        command.envs([("ALLFOLD_COLLNET_PLUGIN", &plugin), ("TEST_PLUGIN", &own)]);
        command.env("ALLFOLD_AGGREGATOR", aggregator()).env("ALLFOLD_INTERFACE", "lo");
        command.envs(faults.get(rank).map(|fault| ("TEST_FAULT", fault)));
        command
    }))
}

fn join(options: Options) -> Communicator {
    Communicator::join(&options.algorithm(Algorithm::InNetwork)).unwrap()
}

/// Returns whether it was offloaded.
fn sum(comm: &Communicator, len: usize) -> allfold::Result<bool> {
    let mut ones = vec![1u32; len];
    comm.all_reduce(&mut ones, Op::Sum)?;
    assert!(ones.iter().all(|&sum| sum as usize == comm.size()));
    Ok(comm.last_algorithm() == Some(Algorithm::InNetwork))
}

#[test]
fn every_call_is_right_through_our_own_plugin() {
    let rank_code = || {
        for (backend, mode) in [(Backend::Shm, Mode::Narrow), (Backend::Tcp, Mode::Plain)] {
            let options = options().backend(backend).wide(mode == Mode::Plain);
            let comm = join(options.offload(Offload::Required));
            assert_eq!(comm.offload(), OffloadStatus::Taken);
            assert_eq!([0, 1, 3 << 20].map(|len| sum(&comm, len)), [Ok(true), Ok(true), Ok(true)]);
            use Collective::*;
            for collective in [AllReduce, ReduceScatter, Barrier, Reduce, Broadcast] {
                let mut offloaded = 0;
                let count = if is_full() { 200 } else { 24 };
                for case in samples(cases(&[collective], 100_000), count, (collective, mode as u8))
                {
                    block_on(check(&comm, &Reference::new(case, mode, comm.size()))).unwrap();
                    offloaded += usize::from(comm.last_algorithm() == Some(Algorithm::InNetwork));
                }
                assert_eq!(offloaded == 0, collective.is_rooted(), "{collective}");
            }
        }
    };
    supervise(rank_code, || [2, 3].into_iter().for_each(|size| start(size, &[]).finish(0..size)));
}

#[test]
fn a_plugin_that_fails_on_some_ranks_is_one_fallback_for_all() {
    let rank_code = || {
        let world = Communicator::join(&options()).unwrap();
        // A connect that blocks is waited for for half of this.
        let asking = Options::default()
            .algorithm(Algorithm::InNetwork)
            .timeout(Duration::from_secs(listen().parse().unwrap()));
        let group = world.duplicate(&asking).unwrap();
        assert_eq!([10, 100_000].map(|len| sum(&group, len)), [Ok(false), Ok(false)]);
        let OffloadStatus::Refused { reason, .. } = group.offload() else {
            panic!("{:?}", group.offload())
        };
        if std::env::var("TEST_FAULT").unwrap() == "block" {
            // No second thread is sent after the first.
            assert_eq!(sum(&world.duplicate(&asking).unwrap(), 10), Ok(false));
        }
        drop((group, world));
        say(reason);
    };
    let cases: [(_, u64, _, &[_]); 4] = [
        (["", "init", ""], 60, "rank 1 is a plugin that could not be started", &[]),
        (["", "", "register"], 60, "rank 2 is a plugin that could not join", &["connect", "close"]),
        (["", "refuse", "refuse"], 10, "rank 1 is a plugin that could not join", &["connect"]),
        (["block", "block", "block"], 10, "rank 0 has not answered", &["connect"]),
    ];
    supervise(rank_code, || {
        let jobs = cases.map(|(faults, timeout, ..)| {
            let job = start(3, &faults);
            job.tell(0..3, timeout);
            job
        });
        for (job, (faults, _, words, calls)) in jobs.into_iter().zip(cases) {
            calls.iter().for_each(|call| job.expect(0..3, call));
            for reason in (0..3).map(|rank| job.hear(rank)) {
                assert!(reason.contains(words), "{faults:?}: {reason}");
            }
            job.finish(0..3);
        }
    });
}

#[test]
fn a_library_that_is_no_plugin_is_refused() {
    for library in ["/nowhere/libsharp.so", "libm.so.6"] {
        let options = options().collnet_plugin(library).offload(Offload::Required);
        let error = Communicator::threads(2, &options).unwrap_err();
        let is_named = error.to_string().contains("a plugin that could not be started");
        assert!(error.kind() == ErrorKind::Unavailable && is_named, "{error}");
    }
}

#[test]
fn what_one_rank_s_plugin_lacks_goes_among_the_ranks() {
    let rank_code = || {
        let comm = join(options());
        let (mut half, mut product) = ([bf16::ONE], [2u32]);
        comm.all_reduce(&mut half, Op::Max).unwrap();
        assert!(half == [bf16::ONE] && comm.last_algorithm() != Some(Algorithm::InNetwork));
        // A sum travels as f32.
        comm.all_reduce(&mut half, Op::Sum).unwrap();
        assert!(half[0].to_f32() == 3.0 && comm.last_algorithm() == Some(Algorithm::InNetwork));
        comm.all_reduce(&mut product, Op::Product).unwrap();
        assert!(product == [8] && comm.last_algorithm() != Some(Algorithm::InNetwork));
        assert_eq!(sum(&comm, 10), Ok(true));
    };
    supervise(rank_code, || {
        let job = start(3, &["", "types", ""]);
        ["connect", "close"].into_iter().for_each(|call| job.expect(0..3, call));
        job.finish(0..3);
    });
}

#[test]
fn a_plugin_that_fails_in_a_call_fails_the_group() {
    let rank_code = || {
        let comm = join(options());
        assert_eq!(sum(&comm, 10), Ok(true));
        let error = sum(&comm, 1000).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::PeerLost);
        assert!(error.to_string().contains(&listen()), "{error}");
    };
    let cases = [("reduce", "iallreduce gave ncclSystemError"), ("warn", "warned: no buffer")];
    supervise(rank_code, || {
        for (fault, words) in cases {
            let job = start(3, &["", fault, "stay"]);
            job.tell(0..3, words);
            ["connect", "close"].into_iter().for_each(|call| job.expect(0..3, call));
            job.finish(0..3);
        }
    });
}

#[test]
fn a_rank_that_disagrees_is_named() {
    let rank_code = || {
        let comm = join(options());
        let error = sum(&comm, if comm.rank() == 2 { 999 } else { 1000 }).unwrap_err();
        assert_eq!((error.kind(), error.blamed()), (ErrorKind::Mismatch, &[2][..]), "{error}");
    };
    supervise(rank_code, || start(4, &[]).finish(0..4));
}

#[test]
fn a_killed_rank_is_named_and_the_survivors_offload_again() {
    let rank_code = || {
        let comm = join(options());
        assert_eq!(sum(&comm, 100_000), Ok(true));
        say("running");
        let mut began = Instant::now();
        let error = loop {
            match sum(&comm, 100_000) {
                Ok(_) => began = Instant::now(),
                Err(error) => break error,
            }
        };
        assert!(began.elapsed() < Duration::from_secs(10));
        assert_eq!((error.kind(), error.blamed()), (ErrorKind::PeerLost, &[1][..]), "{error}");
        assert_eq!(sum(&comm.shrink(&Options::default()).unwrap(), 100_000), Ok(true));
    };
    supervise(rank_code, || {
        let job = start(4, &[]);
        job.expect(0..4, "running");
        job.signal(1, Signal::KILL);
        job.finish([0, 2, 3]);
    });
}
