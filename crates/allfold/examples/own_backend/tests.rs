use allfold::transport::LinkFacts;
use allfold::{Algorithm, ErrorKind};

use super::*;

#[test]
fn it_conforms() -> Result<()> {
    assert!(conform()? >= 28);
    Ok(())
}

#[test]
fn collectives_run_over_it() {
    for (ranks, sum) in [(1, 0), (2, 1), (5, 10)] {
        assert!(job(ranks, sum_of_ranks) == vec![Ok(vec![sum; 50_000]); ranks]);
    }
}

#[test]
fn so_do_groups_messages_and_one_sided_calls() {
    let results = job(2, |world| {
        let comm = world.duplicate(&Options::default())?;
        let other = 1 - comm.rank();
        comm.send(&[comm.rank() as u32], other, 7)?;
        let mut heard = [9u32];
        comm.receive(&mut heard, other, 7)?;

        let heap = comm.symmetric_heap(4096)?;
        let word = heap.allocate::<u64>(1)?;
        heap.fetch_add(word, other, 5)?;
        let count = heap.fetch_add(word, other, 1)?;
        heap.close()?;
        Ok((comm.backend().to_owned(), heard[0], count))
    });
    assert_eq!(results, [Ok(("queues".to_owned(), 1, 5)), Ok(("queues".to_owned(), 0, 5))]);
}

#[test]
fn a_rank_that_leaves_is_blamed() {
    let results = job(3, |comm| if comm.rank() == 2 { Ok(()) } else { comm.barrier() });
    for result in &results[..2] {
        let error = result.as_ref().unwrap_err();
        assert_eq!((error.kind(), error.blamed()), (ErrorKind::PeerLost, &[2][..]), "{error}");
    }
}

#[test]
fn ranks_that_force_different_algorithms_are_told() -> Result<()> {
    let forced = [Algorithm::Ring, Algorithm::Tree].map(|it| Options::default().algorithm(it));
    let endpoints = Queues::connect(2).into_iter().enumerate();
    let ranks = endpoints.map(|(rank, queues)| Communicator::over(queues, rank, 2, &forced[rank]));
    let ranks = ranks.collect::<Result<Vec<_>>>()?;
    let calls = Vec::from_iter(ranks.iter().map(|it| it.all_reduce_async([1u32; 64], Op::Sum)));
    for call in calls {
        assert_eq!(call.wait().unwrap_err().error.kind(), ErrorKind::Mismatch);
    }
    Ok(())
}

#[test]
fn a_wrong_rank_and_wrong_facts_are_refused() -> Result<()> {
    let endpoints = |max_payloads: [usize; 3]| {
        let mut endpoints = Queues::connect(3);
        for queues in &mut endpoints {
            queues.facts = max_payloads.map(|bytes| LinkFacts::new("queues", bytes)).to_vec();
        }
        endpoints
    };
    for (rank, max_payloads, cause) in [
        (3, [256; 3], "no rank 3"),
        (0, [128; 3], "at least 256"),
        (0, [256, 256, 512], "the same facts"),
    ] {
        let queues = endpoints(max_payloads).remove(0);
        let error = Communicator::over(queues, rank, 3, &Options::default()).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
    let first = conformance::names().next().unwrap();
    let outcome = conformance::run(first, |_| Ok(endpoints([128; 3])))?;
    assert!(matches!(outcome, Outcome::Failed(reason) if reason.contains("at least 256")));
    Ok(())
}

#[test]
fn offload_is_refused_if_required_and_else_left_off() {
    use allfold::{Offload, OffloadStatus};
    let over = |offload| {
        let queues = Queues::connect(2).remove(0);
        Communicator::over(queues, 0, 2, &Options::default().offload(offload))
    };
    assert!(over(Offload::Required).unwrap_err().to_string().contains("built-in back ends"));
    assert_eq!(over(Offload::Preferred).unwrap().offload(), OffloadStatus::Off);
}
