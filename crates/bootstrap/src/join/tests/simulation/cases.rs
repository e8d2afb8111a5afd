//! Each fault of a start-up, and what must come of it.

use super::*;

/// The back end that the manual promises if `broken` fails on one rank. `None` if start-up fails.
fn expected_backend(
    wanted: Backend,
    size: usize,
    hosts: usize,
    broken: Option<Step>,
) -> Option<&'static str> {
    let works = |steps: &[Step]| broken.is_none_or(|step| !steps.contains(&step));
    let shm = works(&[Step::OpenShm, Step::ConnectShm]) && hosts < size;
    let tcp = works(&[Step::OpenTcp, Step::ConnectTcp]);
    let rdma = tcp && works(&[Step::OpenRdma, Step::ConnectRdma]);
    let verbs = rdma && works(&[Step::Probe]) && hosts > 1;
    match wanted {
        Backend::Shm => (shm && hosts == 1).then_some("shm"),
        Backend::Tcp => tcp.then_some("tcp"),
        Backend::Verbs | Backend::Ucx => rdma.then_some(wanted.name()),
        Backend::Auto if shm && hosts == 1 => Some("shm"),
        Backend::Auto if verbs => Some(if shm { "shm+verbs" } else { "verbs" }),
        Backend::Auto => tcp.then_some(if shm { "shm+tcp" } else { "tcp" }),
    }
}

#[test]
fn all_ranks_select_the_same_back_end_or_blame_the_rank_that_lacks_it() {
    use Backend::*;
    use Step::*;
    let rare = [
        "Ok(\"shm\")",
        "Ok(\"tcp\")",
        "Ok(\"verbs\")",
        "Ok(\"ucx\")",
        "Ok(\"shm+tcp\")",
        "Ok(\"shm+verbs\")",
        "fell back from shared memory",
        "is broken",
        "cannot share memory",
        "a write was split",
        "an accept failed",
    ];
    for_each_seed(&rare, |it| {
        it.backend = it.pick(&[Auto, Auto, Auto, Auto, Shm, Tcp, Verbs, Ucx]);
        let step =
            it.pick(&[OpenShm, ConnectShm, OpenTcp, ConnectTcp, OpenRdma, ConnectRdma, Probe]);
        let (victim, broken) = (it.any_rank_from(0), it.rng.chance(0.7).then_some(step));
        it.ranks[victim].fault = broken.map(Fault::Fails);
        let mut hosts = Vec::new();
        let number = |rank: &Rank| {
            hosts.extend((!hosts.contains(&rank.host)).then_some(rank.host));
            hosts.iter().position(|&host| host == rank.host).unwrap() as u32
        };
        let host_of: Vec<_> = it.ranks.iter().map(number).collect();

        let endings = it.run();
        let Some(backend) = expected_backend(it.backend, it.size, hosts.len(), broken) else {
            let blamed = if it.backend == Shm && hosts.len() > 1 { vec![] } else { vec![victim] };
            return endings
                .iter()
                .for_each(|ending| assert_blames(ending, SPREAD + SLACK, &blamed));
        };
        let table = it.assert_forms(&endings, 0, SPREAD + SLACK);
        let has_shm = backend.starts_with("shm");
        let node_of = if has_shm { host_of } else { (0..it.size as u32).collect() };
        assert_eq!((table.backend, table.node_of), (backend, node_of));
        if it.backend == Auto && hosts.len() < it.size && !has_shm {
            it.count("fell back from shared memory");
        }
    });
}

#[test]
fn missing_and_late_ranks_are_blamed() {
    for_each_seed(&["did not arrive before the timeout", "rank 0 was not found"], |it| {
        let mut missing = vec![it.any_rank_from(0), it.any_rank_from(1)];
        missing.sort_unstable();
        missing.dedup();
        let late =
            Rank { starts_at: TIMEOUT + 2 * SPREAD, ..it.ranks[*missing.last().unwrap()].clone() };
        it.ranks.retain(|rank| !missing.contains(&rank.rank));
        it.ranks.push(late);
        let mut endings = it.run();
        assert_blames(&endings.pop().unwrap(), 2 * (TIMEOUT + SPREAD) + SLACK, &[0]);
        for (rank, ending) in it.ranks.iter().zip(&endings) {
            let blamed = if missing[0] == 0 { &[0] } else { &missing[..] };
            assert_blames(ending, rank.starts_at + TIMEOUT + SLACK, blamed);
        }
    });
}

#[test]
fn a_duplicate_rank_is_blamed_with_the_one_that_it_should_have_been() {
    let rare =
        ["several processes claim rank 0", "several processes claim rank 1", "a port was in use"];
    for_each_seed(&rare, |it| {
        let missing = it.any_rank_from(1);
        let duplicate = it.rng.below(missing as u64) as usize;
        it.by_store &= duplicate != 0;
        it.ranks[missing].rank = duplicate;
        it.run()
            .iter()
            .for_each(|ending| assert_blames(ending, SPREAD + SLACK, &[duplicate, missing]));
    });
}

#[test]
fn a_rank_of_another_size_is_blamed() {
    for_each_seed(&["the job's size is"], |it| {
        let odd = it.any_rank_from(1);
        it.ranks[odd].size += 1;
        it.run().iter().for_each(|ending| assert_blames(ending, SPREAD + GRACE + SLACK, &[odd]));
    });
}

#[test]
fn a_rank_with_another_default_token_is_blamed_before_the_timeout() {
    for_each_seed(&["came with a different token", "has a different token"], |it| {
        let odd = it.any_rank_from(1);
        (it.by_store, it.has_default_token, it.ranks[odd].token) = (false, true, "another");
        for (rank, ending) in it.run().iter().enumerate() {
            assert_blames(
                ending,
                SPREAD + GRACE + SLACK,
                Vec::from_iter((rank != odd).then_some(odd)).as_slice(),
            );
        }
    });
}

#[test]
fn other_jobs_and_strangers_neither_join_nor_disturb() {
    let rare = [
        "ALLFOLD_JOB_ID",
        "has a different token",
        "a stranger was evicted",
        "a stranger timed out",
    ];
    for_each_seed(&rare, |it| {
        it.by_store = false;
        for rank in 1..it.size {
            let (name, token) = it.pick(&[("other", "secret"), ("world", "guess")]);
            let (size, attempt) = (it.size + it.pick(&[0, 1]), it.pick(&[0, 1]));
            let starts_at = it.up_to(SPREAD);
            it.ranks.push(Rank { name, token, size, attempt, starts_at, ..it.ranks[rank].clone() });
        }
        let old_hello = b"\x0c\0\0\0\0allfold\x01\0\0\0";
        for _ in 0..it.pick(&[3, 3, 3, 3, 3, 300]) {
            let bytes = it.pick(&[&b""[..], b"", b"", b"GET / HTTP/1.1\r\n\r\n", old_hello]);
            let at = it.up_to(SPREAD);
            it.strangers.push((at, bytes));
        }
        let last = SPREAD + it.pick(&[Duration::ZERO, TIMEOUT / 2]);
        it.ranks[1].starts_at = last;
        let endings = it.run();
        it.assert_forms(&endings, 0, last + 2 * SLACK);
        assert!(endings[it.size..].iter().all(|ending| matches!(ending, Some((_, Err(_))))));
    });
}

#[test]
fn ranks_that_are_cancelled_and_try_again_join() {
    for_each_seed(&["0 suffers", "1 suffers"], |it| {
        // Once all have met, a cancellation fails the job.
        let last = it.any_rank_from(1);
        it.ranks[last].starts_at = SPREAD + SLACK;
        for rank in (0..it.size).filter(|&rank| rank != last) {
            let within = it.pick(&[SLACK / 10, SLACK]);
            let at = it.ranks[rank].starts_at + it.up_to(within);
            it.ranks[rank].fault = it.rng.chance(0.6).then_some(Fault::Cancel(at));
        }
        let endings = it.run();
        it.assert_forms(&endings, 0, SPREAD + 2 * SLACK);
    });
}

#[test]
fn a_restart_forms_without_the_ranks_that_still_wait() {
    for_each_seed(&["gone on to attempt 1", "a port was in use", "0 suffers"], |it| {
        let (missing, new) = (it.any_rank_from(1), it.ranks.clone());
        let mut rng = it.rng.clone();
        it.ranks.retain(|old| old.rank != missing && rng.chance(0.6));
        // A dead rank 0 leaves its address in the store.
        if let Some(first) = it.ranks.first_mut().filter(|_| rng.chance(0.3)) {
            first.fault = Some(Fault::Crash(SPREAD));
        }
        let old = it.ranks.len();
        for rank in new {
            let starts_at = SPREAD + it.up_to(SPREAD);
            it.ranks.push(Rank { attempt: 1, starts_at, ..rank });
        }
        let endings = it.run();
        it.assert_forms(&endings, old, 2 * (SPREAD + SLACK));
        assert!(endings[..old].iter().flatten().all(|(_, outcome)| outcome.is_err()));
    });
}

#[test]
fn a_later_rank_0_takes_over_the_store() {
    for_each_seed(&["has taken over the store"], |it| {
        let old = Rank { starts_at: Duration::ZERO, ..it.ranks[0].clone() };
        it.ranks[1..].iter_mut().for_each(|rank| rank.starts_at += 2 * SLACK);
        (it.by_store, it.ranks[0].starts_at) = (true, SLACK);
        it.ranks.push(old);
        let endings = it.run();
        it.assert_forms(&endings, 0, SPREAD + 3 * SLACK);
        assert_blames(&endings[it.size], 2 * SLACK, &[0]);
    });
}

/// Hits one rank with a crash, a freeze or a reset, and returns its number.
fn inject_fault(it: &mut Scenario) -> usize {
    let (victim, at, writes) = (it.any_rank_from(0), it.fault_time(), it.rng.below(12));
    let victim = it.pick(&[0, 1, victim]);
    let fault = it.pick(&[Fault::Crash(at), Fault::Freeze(at), Fault::Reset(writes)]);
    // A reset at rank 0 hits its link to any rank, so either may be blamed.
    let victim = if matches!(fault, Fault::Reset(_)) { victim.max(1) } else { victim };
    it.ranks[victim].fault = Some(fault);
    victim
}

#[test]
fn a_rank_that_crashes_freezes_or_is_cut_off_is_blamed() {
    let rare = [
        "left during start-up.",
        "had not arrived",
        "did not arrive before the timeout",
        "rank 0 left during start-up (",
        "rank 1 stopped answering",
        "rank 0 stopped answering",
        "a connection was reset",
        "all but the victim joined",
        "a crash during selection",
        "exempt: it found no rank 0, which had blamed it and ended",
    ];
    for_each_seed(&rare, |it| {
        let victim = inject_fault(it);
        let endings = it.run();
        let outcomes =
            endings.iter().enumerate().filter_map(|(rank, it)| Some((rank, it.as_ref()?)));
        let tables: Vec<_> = outcomes.clone().filter_map(|(_, it)| it.1.as_ref().ok()).collect();
        assert!(tables.iter().all(|table| *table == tables[0]));
        if tables.len() == it.size - 1 {
            it.count("all but the victim joined");
        }
        let selects = format!("{victim} reaches");
        let is_selecting = it.trace.iter().any(|(_, event)| event.starts_with(&selects));
        let blamed_by_0 =
            |rank| matches!(&endings[0], Some((_, Err(it))) if it.blamed().contains(&rank));
        for (rank, (at, outcome)) in outcomes {
            let Err(error) = outcome else { continue };
            if let (Some(Fault::Crash(crash)), true) = (it.ranks[victim].fault, is_selecting) {
                it.count("a crash during selection");
                assert_blames(&endings[rank], crash + SLACK, &[victim]);
            } else if victim != 0 && error.blamed() == [0] {
                assert!(blamed_by_0(rank) || rank == victim, "rank {rank}: {error}");
                it.count("exempt: it found no rank 0, which had blamed it and ended");
            } else {
                // The error also lists the ranks that had yet to arrive.
                let is_fair = |&other: &usize| {
                    other == victim
                        || it.ranks[other].starts_at.max(it.ranks[0].starts_at) + SLACK > *at
                };
                assert!(error.blamed().contains(&victim), "rank {rank}: {error}");
                assert!(error.blamed().iter().all(is_fair), "rank {rank}: {error}");
            }
        }
    });
}

#[test]
fn one_seed_gives_one_run() {
    let last_trace = RefCell::new(Vec::new());
    for_each_seed(&[], |it| {
        let mut twin =
            Scenario { rng: it.rng.clone(), ranks: it.ranks.clone(), ..Scenario::new(0) };
        (twin.size, twin.by_store) = (it.size, it.by_store);
        for scenario in [&mut *it, &mut twin] {
            inject_fault(scenario);
            scenario.run();
        }
        assert!(it.trace == twin.trace);
        assert!(last_trace.replace(twin.trace) != it.trace);
    });
}
