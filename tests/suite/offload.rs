//! Offload to the simulated switch: who gets it, what it saves, and who is blamed.

use std::time::Duration;

use allfold::sim::{self, Fabric, Fault, Simulation, SwitchModel};
use allfold::{Algorithm, Communicator, Error, ErrorKind, Offload, OffloadStatus, Op, Options};

use crate::cases::hash;
use crate::harness::{is_full, options};

const TIMEOUT: Duration = Duration::from_secs(2);

fn switched(ranks: usize, offload: Offload, change: impl FnOnce(&mut SwitchModel)) -> Simulation {
    let mut fabric = Fabric::default();
    change(fabric.switch.insert(SwitchModel::default()));
    Simulation::new(ranks).fabric(fabric).options(options().offload(offload).timeout(TIMEOUT))
}

/// Returns whether it was offloaded.
async fn sum(comm: &Communicator, len: usize) -> Result<bool, Error> {
    let data = Vec::from_iter((0..len).map(|at| (at + comm.rank()) as u64));
    let (sums, ranks) = (comm.all_reduce_async(data, Op::Sum).await?, comm.size());
    assert!(
        sums.iter()
            .enumerate()
            .all(|(at, &sum)| sum as usize == ranks * at + ranks * (ranks - 1) / 2)
    );
    Ok(comm.last_algorithm() == Some(Algorithm::InNetwork))
}

fn reason(status: &OffloadStatus) -> &str {
    match status {
        OffloadStatus::ShortCalls { reason, .. } | OffloadStatus::Refused { reason, .. } => reason,
        _ => "",
    }
}

#[test]
fn each_rank_sends_its_buffer_once_where_a_ring_sends_it_nearly_twice() {
    const LEN: usize = 1 << 17;
    let buffers_sent = |algorithm| {
        let simulation = switched(16, Offload::Off, |_| {}).options(options().algorithm(algorithm));
        let report = simulation.run(|comm| async move { sum(&comm, LEN).await.unwrap() }).unwrap();
        Vec::from_iter(report.bytes_sent.iter().map(|&bytes| bytes as f64 / (8 * LEN) as f64))
    };
    assert!(buffers_sent(Algorithm::InNetwork).iter().all(|sent| (1.0..1.01).contains(sent)));
    assert!(buffers_sent(Algorithm::Ring).iter().all(|sent| (1.875..1.885).contains(sent)));
}

#[test]
fn one_streaming_tree_goes_to_one_group_and_the_others_fall_back_together() {
    for (seed, wanting) in (0..30).zip([[true; 3], [false, true, false]].into_iter().cycle()) {
        let simulation = switched(6, Offload::Off, |switch| switch.streaming_trees = 1);
        let simulation = simulation.ranks_per_node(1 + seed as usize / 2 % 3).seed(seed);
        let report = simulation.run(|world| async move {
            let ask = |wants| {
                let offload = if wants { Offload::Preferred } else { Offload::Off };
                world.duplicate(&Options::default().offload(offload)).unwrap()
            };
            let (groups, mut statuses) = (wanting.map(ask), Vec::new());
            for group in &groups {
                assert_eq!(sum(group, 20_000).await, Ok(group.offload() == OffloadStatus::Taken));
                assert_eq!(sum(group, 4).await, Ok(group.offload() != OffloadStatus::Off));
                statuses.push(group.offload());
            }
            drop(groups);
            assert_eq!(sum(&ask(true), 20_000).await, Ok(true), "seed {seed}");
            statuses
        });
        let statuses = report.unwrap().results;
        assert!(statuses.iter().all(|each| *each == statuses[0]));
        assert_eq!(statuses[0].iter().filter(|&it| *it == OffloadStatus::Taken).count(), 1);
        for (status, wants) in statuses[0].iter().zip(wanting) {
            let is_refused =
                reason(status).contains("has given its streaming trees to other groups");
            assert_eq!(wants, is_refused || *status == OffloadStatus::Taken, "{status:?}");
        }
    }
}

#[test]
fn a_group_that_is_refused_falls_back_or_fails_as_it_chose() {
    let cases = |offload| {
        [
            (switched(3, offload, |switch| switch.groups = 0), "serves as many groups as it may"),
            (switched(3, offload, |switch| switch.streaming_trees = 0), "has no streaming tree"),
            (switched(3, offload, |_| {}).fabric(Fabric::default()), "the fabric has no switch"),
            (switched(3, offload, |_| {}).fault(Fault::crash(3)), "cannot be reached"),
            (switched(3, offload, |_| {}).fault(Fault::freeze(3)), "has not answered"),
            (
                switched(3, offload, |_| {}).fault(Fault::break_link(1, 3)),
                "rank 1 cannot be reached",
            ),
        ]
    };
    let try_out = |comm: Communicator| async move { (sum(&comm, 1000).await, comm.offload()) };
    for (simulation, words) in cases(Offload::Preferred) {
        for (ran, status) in simulation.run(try_out).unwrap().results {
            assert!(ran == Ok(false) && reason(&status).contains(words), "{ran:?}, {status:?}");
        }
    }
    for (simulation, words) in cases(Offload::Required) {
        for (ran, _) in simulation.run(try_out).unwrap().results {
            let error = ran.unwrap_err();
            assert!(
                error.kind() == ErrorKind::Unavailable && error.to_string().contains(words),
                "{error}"
            );
        }
    }
}

#[test]
fn what_the_switch_cannot_reduce_goes_among_the_ranks() {
    let report = switched(3, Offload::Required, |_| {}).run(|comm| async move {
        let is_offloaded = || comm.last_algorithm() == Some(Algorithm::InNetwork);
        assert_eq!(comm.all_reduce_async([2u8], Op::Sum).await.unwrap(), [6]);
        assert!(!is_offloaded());
        assert_eq!(comm.all_reduce_async([2u32], Op::Product).await.unwrap(), [8]);
        assert!(!is_offloaded());
        assert_eq!(comm.all_reduce_async([comm.rank() as f32], Op::Average).await.unwrap(), [1.0]);
        assert!(is_offloaded());
        assert_eq!(comm.broadcast_async([comm.rank() as u8], 2).await.unwrap(), [2]);
        assert!(is_offloaded());
    });
    report.unwrap();
}

#[test]
fn the_order_of_arrival_changes_no_bit() {
    let run = |seed| {
        let report = switched(21, Offload::Required, |_| {}).seed(seed).run(|comm| async move {
            let rough = |at| {
                (hash(0, comm.rank(), at) % 2001) as f32
                    * 1.3f32.powi((hash(1, comm.rank(), at) % 60) as i32)
            };
            comm.all_reduce_async(Vec::from_iter((0..20_000).map(rough)), Op::Sum).await.unwrap()
        });
        report.unwrap().results
    };
    let first = run(0);
    assert!(first.iter().all(|sums| *sums == first[0]) && (1..5).all(|seed| run(seed) == first));
}

/// Each rank's first error, and how long after the fault that came.
fn errors_after(fault: Fault, seed: u64) -> Vec<(Error, Duration)> {
    let simulation = switched(4, Offload::Preferred, |_| {}).ranks_per_node(1 + seed as usize % 2);
    let moment = Duration::from_millis(1) + Duration::from_nanos(hash(seed, 0, 0) % 200_000);
    let report = simulation.seed(seed).fault(fault.at(moment)).run(|comm| async move {
        loop {
            match sum(&comm, 20_000).await {
                Ok(is_offloaded) => assert!(is_offloaded),
                Err(error) => return (error, sim::now() - moment),
            }
        }
    });
    report.unwrap().results
}

#[test]
fn a_lost_switch_or_rank_is_named_and_no_sum_is_wrong() {
    let second = Duration::from_secs(1);
    let cases = [
        (Fault::crash(4), ErrorKind::PeerLost, &[][..], "the aggregator of", second),
        (Fault::break_link(2, 4), ErrorKind::PeerLost, &[], "the aggregator of rank 2", second),
        (Fault::freeze(4), ErrorKind::Deadline, &[], "the aggregator of", TIMEOUT + second),
        (Fault::crash(1), ErrorKind::PeerLost, &[1], "rank 1 was lost", second),
        (Fault::freeze(1), ErrorKind::Deadline, &[1], "does not answer", TIMEOUT + second),
        (
            Fault::straggler(1),
            ErrorKind::Deadline,
            &[1],
            "has not made that call",
            TIMEOUT + second,
        ),
    ];
    for seed in 0..if is_full() { 200 } else { 12 } {
        for (fault, kind, blamed, words, limit) in cases.clone() {
            for (error, delay) in errors_after(fault, seed) {
                let is_named = error.blamed() == blamed && error.to_string().contains(words);
                assert!(
                    error.kind() == kind && is_named && delay < limit,
                    "seed {seed}, {delay:?}: {error:?}"
                );
            }
        }
    }
}

#[test]
fn a_member_that_gives_up_behind_a_broken_link_is_named_at_once() {
    let simulation = switched(2, Offload::Required, |_| {});
    let report = simulation.run(|comm| async move {
        assert_eq!(sum(&comm, 10).await, Ok(true));
        if comm.rank() == 0 {
            sim::inject(Fault::break_link(0, 1)).await;
            comm.abort("it has had enough");
            sim::sleep(TIMEOUT).await;
        }
        (sum(&comm, 10).await.unwrap_err(), sim::now())
    });
    let (error, time) = &report.unwrap().results[1];
    assert_eq!((error.kind(), error.blamed()), (ErrorKind::PeerLost, &[0][..]), "{error}");
    assert!(*time < Duration::from_secs(1));
}

#[test]
fn the_successor_of_a_group_asks_again() {
    for (victim, is_offloaded) in [(1, true), (4, false)] {
        let simulation = switched(4, Offload::Preferred, |switch| switch.streaming_trees = 1);
        let simulation = simulation.fault(Fault::crash(victim).at(Duration::from_millis(1)));
        let report = simulation.run(move |comm| async move {
            while sum(&comm, 20_000).await.is_ok() {}
            sum(&comm.shrink_async(&Options::default()).await.unwrap(), 20_000).await
        });
        assert!(report.unwrap().results.iter().all(|ran| *ran == Ok(is_offloaded)));
    }
}

#[test]
fn a_rank_that_makes_another_call_or_choice_is_named() {
    for odd_one in 0..4 {
        let report = switched(4, Offload::Required, |_| {}).run(|comm| async move {
            sum(&comm, if comm.rank() == odd_one { 101 } else { 100 }).await.unwrap_err()
        });
        let choosing = switched(4, Offload::Off, |_| {}).run(|world| async move {
            let offload = if world.rank() == odd_one { Offload::Off } else { Offload::Preferred };
            sum(&world.duplicate(&Options::default().offload(offload)).unwrap(), 100)
                .await
                .unwrap_err()
        });
        for (report, words) in
            [(report, "u64 x 101"), (choosing, "the offload option is preferred on")]
        {
            for error in report.unwrap().results {
                assert_eq!((error.kind(), error.blamed()), (ErrorKind::Mismatch, &[odd_one][..]));
                assert!(error.to_string().contains(words), "{error}");
            }
        }
    }
}
