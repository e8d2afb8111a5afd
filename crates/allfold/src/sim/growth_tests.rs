//! Simulated ranks restart after a crash, and groups take them back.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use allfold_backend_sim::{Rng, block_on, spawn_thread};

use super::{Fabric, Fault, Gpu, Simulation, SwitchModel, inject, now, sleep};
use crate::gpu::GpuOptions;
use crate::{Communicator, ErrorKind, LogLevel, Offload, OffloadStatus, Op, Options, Result};

const MS: Duration = Duration::from_millis(1);
const TIMEOUT: Duration = Duration::from_secs(10);

fn job(ranks: usize, seed: u64) -> Simulation {
    Simulation::new(ranks)
        .seed(seed)
        .options(Options::default().timeout(TIMEOUT).log(LogLevel::Off))
}

fn restart(rank: usize) -> Fault {
    Fault::crash(rank).lasting(5 * MS)
}

async fn survivors(comm: Communicator) -> Communicator {
    while comm.barrier_async().await.is_ok() {}
    comm.shrink_async(&Options::default()).await.unwrap()
}

/// The job once `count` crashed ranks are back.
async fn restored(comm: Communicator, count: usize) -> Communicator {
    match comm.is_newcomer() {
        true => comm,
        false => survivors(comm).await.grow_async(count, &Options::default()).await.unwrap(),
    }
}

async fn sum_of_ranks(comm: &Communicator) -> Result<u32> {
    Ok(comm.all_reduce_async(vec![comm.rank() as u32; 5000], Op::Sum).await?[4999])
}

#[test]
fn replacements_take_their_places_and_their_nodes() {
    for seed in 0..24 {
        let job = job(6, seed).ranks_per_node(1 + seed as usize % 6).threads(seed % 4 == 3);
        let report = job.fault(restart(4)).fault(restart(0)).run(|comm| async move {
            let (rank, nodes) = (comm.rank(), comm.nodes());
            let comm = restored(comm, 2).await;
            assert_eq!((comm.rank(), comm.nodes(), comm.newcomers()), (rank, nodes, &[0, 4][..]));
            let part = comm.split_async(Some(rank as u64 / 3), 0, &Options::default()).await;
            assert_eq!(part.unwrap().unwrap().newcomers(), [rank / 3]);
            (rank, comm.is_newcomer(), sum_of_ranks(&comm).await.unwrap())
        });
        let expected = Vec::from_iter((0..6).map(|rank| (rank, rank % 4 == 0, 15)));
        assert_eq!(report.unwrap().results, expected, "seed {seed}");
    }
}

#[test]
fn the_blocking_call_runs_on_a_simulated_thread() {
    let report = job(3, 0).threads(true).fault(restart(1)).run(|comm| async move {
        if comm.is_newcomer() {
            return sum_of_ranks(&comm).await;
        }
        spawn_thread(comm.rank(), 1, move || {
            let comm = block_on(survivors(comm)).grow(1, &Options::default())?;
            block_on(sum_of_ranks(&comm))
        })
        .await
    });
    assert_eq!(report.unwrap().results, [Ok(3), Ok(3), Ok(3)]);
}

#[test]
fn a_newcomer_that_nobody_admits_is_reported_as_stopped() {
    let report = job(3, 0).fault(restart(1)).run(|comm| async move {
        let comm = survivors(comm).await;
        // The newcomer gives up meanwhile.
        sleep(2 * TIMEOUT).await;
        let error = comm.grow_async(1, &Options::default().timeout(100 * MS)).await.unwrap_err();
        (error.kind(), sum_of_ranks(&comm).await)
    });
    let report = report.unwrap();
    assert_eq!(report.stopped, [1]);
    assert_eq!(report.results, vec![(ErrorKind::Startup, Ok(1)); 2]);
}

#[test]
fn a_rank_that_has_returned_does_not_restart() {
    let report = job(2, 0).fault(restart(1).at(MS)).run(|comm| async move {
        let alone = comm.subset(&[comm.rank()], &Options::default()).unwrap();
        comm.rank() == 1 || alone.grow_async(1, &Options::default()).await.is_err()
    });
    assert_eq!(report.unwrap().results, [true, true]);
}

#[test]
fn a_spare_newcomer_waits_and_takes_the_options_of_the_job_that_it_joins() {
    let report = job(3, 0).fault(restart(1)).fault(restart(2)).run(|mut comm| async move {
        if !comm.is_newcomer() {
            let options = Options::default().name("grown").strict(true);
            comm = survivors(comm).await.grow_async(1, &options).await.unwrap();
        }
        if comm.size() == 2 {
            comm = comm.grow_async(1, &Options::default()).await.unwrap();
        }
        (comm.rank(), comm.name().to_owned(), comm.spec.strict, sum_of_ranks(&comm).await)
    });
    let expected = [0, 1, 2].map(|rank| (rank, "grown".to_owned(), true, Ok(3)));
    assert_eq!(report.unwrap().results, expected);
}

#[test]
fn faults_name_first_ranks_in_a_grown_job() {
    let faults = [Fault::freeze(3), Fault::partition([3]), Fault::crash(3), Fault::straggler(3)];
    for fault in faults {
        let job = job(4, 1).fault(Fault::crash(0)).fault(restart(3));
        let report = job.run(|comm| {
            let fault = fault.clone();
            async move {
                let comm = restored(comm, 1).await;
                comm.barrier_async().await.unwrap();
                sleep(MS).await;
                if comm.rank() == 0 {
                    inject(fault).await;
                }
                sleep(MS).await;
                comm.barrier_async().await.unwrap_err().error.blamed().to_vec()
            }
        });
        assert_eq!(report.unwrap().results[..2], [[2], [2]], "{fault}");
    }
}

#[test]
fn an_outage_holds_up_admission_and_then_the_new_links() {
    let outage = |from| Fault::break_link(0, 2).at(from * MS).lasting(1000 * MS);
    let report = job(3, 0).fault(restart(2)).fault(outage(1)).fault(outage(2000));
    let report = report.run(|comm| async move {
        let comm = restored(comm, 1).await;
        assert!(now() > 1000 * MS);
        sleep(2100 * MS - now()).await;
        comm.all_to_all_async((vec![0u8; 3], vec![0u8; 3])).await.unwrap();
        now() >= 3000 * MS
    });
    let results = report.unwrap().results;
    assert!(results[0] && results[2]);
}

#[test]
fn gpus_attach_to_the_new_job() {
    async fn reduce(comm: &Communicator, gpu: &Gpu) -> Result<Vec<u32>> {
        let (stream, mut data) = (gpu.stream(), gpu.allocate::<u32>(2)?);
        stream.write(&mut data, &[1, comm.rank() as u32]);
        comm.all_reduce_on(&stream, &mut data, Op::Sum)?.await?;
        Ok(stream.read(&data).await)
    }
    for seed in 0..12 {
        let victim = seed as usize % 4;
        let job = job(4, seed).ranks_per_node([1, 2, 4][seed as usize % 3]);
        let report = job.fault(restart(victim).at(50 * MS)).run(|mut comm| async move {
            let gpu = Gpu::open(&comm, comm.rank());
            if !comm.is_newcomer() {
                comm.attach_gpu_async(&gpu, &GpuOptions::default()).await?;
                while reduce(&comm, &gpu).await.is_ok() {
                    sleep(10 * MS).await;
                }
                comm = comm.shrink_async(&Options::default()).await?;
                assert_eq!(reduce(&comm, &gpu).await?, [3, 3]);
                comm = comm.grow_async(1, &Options::default()).await?;
            }
            comm.attach_gpu_async(&gpu, &GpuOptions::default()).await?;
            reduce(&comm, &gpu).await
        });
        assert_eq!(report.unwrap().results, vec![Ok(vec![4, 6]); 4], "seed {seed}");
    }
}

#[test]
fn the_switch_serves_the_new_job() {
    let mut fabric = Fabric::default();
    fabric.switch = Some(SwitchModel::default());
    let job = job(4, 0).fabric(fabric).options(Options::default().offload(Offload::Preferred));
    let report = job.fault(restart(2).at(MS)).run(|comm| async move {
        let comm = restored(comm, 1).await;
        (sum_of_ranks(&comm).await, comm.offload())
    });
    assert_eq!(report.unwrap().results, vec![(Ok(6), OffloadStatus::Taken); 4]);
}

/// `None` if `future` is still pending at its poll with this number.
async fn cancel_at_poll<T>(mut polls: u64, future: impl Future<Output = T>) -> Option<T> {
    let mut future = pin!(future);
    poll_fn(|context| match (future.as_mut().poll(context), polls.checked_sub(1)) {
        (Poll::Ready(output), _) => Poll::Ready(Some(output)),
        (Poll::Pending, None) => Poll::Ready(None),
        (Poll::Pending, Some(left)) => {
            polls = left;
            Poll::Pending
        }
    })
    .await
}

#[test]
fn a_cancellation_at_any_point_leaves_the_old_group_working() {
    for seed in 0..60 {
        let (canceller, polls) = (seed as usize % 3, seed / 3);
        let report = job(4, seed).fault(restart(3)).run(|comm| async move {
            if comm.is_newcomer() {
                return;
            }
            let (comm, options) = (survivors(comm).await, Options::default());
            let polls = if comm.rank() == canceller { polls } else { u64::MAX };
            let grown = cancel_at_poll(polls, comm.grow_async(1, &options)).await;
            if let Some(Err(error)) = &grown {
                assert_eq!(error.blamed(), [canceller], "seed {seed}: {error}");
            }
            assert_eq!(sum_of_ranks(&comm).await, Ok(3), "seed {seed}");
        });
        report.unwrap();
    }
}

/// Each process that is left goes on in whatever it has, and names the processes that it is with.
#[test]
fn two_halves_never_both_go_on() {
    let mut outcomes = BTreeMap::<_, u32>::new();
    for seed in 0..if std::env::var_os("FULL_TESTS").is_some() { 9000 } else { 600 } {
        let mut rng = Rng::new(seed);
        let (victim, frames) = (rng.below(4) as usize, rng.below(40));
        let fault = match rng.below(4) {
            0 => Fault::crash(victim),
            1 => Fault::freeze(victim).lasting(8 * TIMEOUT),
            2 => Fault::partition([victim]).lasting(8 * TIMEOUT),
            _ => Fault::partition([victim]),
        };
        let (fault, grew) = (fault.after_frames(frames), Rc::new(RefCell::new([false; 3])));
        let job = job(5, seed).ranks_per_node(1 + seed as usize % 2).fault(restart(4));
        let report = job.run(|mut comm| {
            let (fault, grew, first) = (fault.clone(), grew.clone(), comm.rank());
            async move {
                if !comm.is_newcomer() {
                    comm = survivors(comm).await;
                    sleep(TIMEOUT / 2 - now()).await;
                    if first == victim {
                        inject(fault).await;
                    }
                    let grown = comm.grow_async(1, &Options::default()).await;
                    let is_in_doubt = comm.growth.check_may_shrink().is_err();
                    grew.borrow_mut()[usize::from(grown.is_ok()) + 2 * usize::from(is_in_doubt)] =
                        true;
                    comm = grown.unwrap_or(comm);
                }
                for _ in 0..4 {
                    let members = async {
                        // The fault must begin before any rank leaves.
                        for _ in 0..20 {
                            comm.barrier_async().await?;
                        }
                        let members = comm.all_gather_async(vec![first as u32; comm.size()]);
                        Ok::<_, crate::Error>(members.await?)
                    };
                    match members.await {
                        Ok(members) => return Some(members),
                        Err(_) => comm = comm.shrink_async(&Options::default()).await.ok()?,
                    }
                }
                None
            }
        });
        let report = report.unwrap();
        let groups = Vec::from_iter(report.results.iter().flatten());
        assert!(groups.windows(2).all(|it| it[0] == it[1]), "seed {seed}, {fault}: {groups:?}");
        let mut healthy = (0..4).filter(|&rank| rank != victim);
        assert!(healthy.all(|rank| report.result(rank).unwrap().is_some()), "seed {seed}, {fault}");
        *outcomes.entry(grew.take()).or_default() += 1;
    }
    // By whether some member failed, grew, or was left in doubt.
    let (yes, no) = (true, false);
    for outcome in [[yes, no, no], [no, yes, no], [yes, no, yes], [no, yes, yes]] {
        assert!(outcomes.contains_key(&outcome), "{outcomes:?}");
    }
}
