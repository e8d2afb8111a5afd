//! Whole start-ups from a seed, in virtual time.
//!
//! Each simulated process runs the real connector, client, server, store client and transport
//! selection, as a task with a `LocalSet` of its own. Only the sockets, the store and the back ends
//! are simulated. A test gives a fault and what must come of it. The seed gives the rest: the job's
//! size and hosts, its rendezvous method, who is hit and when, and every delay.
//!
//! `STARTUP_SEED=n` runs one seed and prints its trace. `FULL_TESTS=1` runs many more.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::future::pending;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use allfold_backend_shm::ShmAddress;
use allfold_backend_sim::Rng;
use allfold_transport_core::{Error, ErrorKind, JobKey, Peer, Result, Transport};
use async_trait::async_trait;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::{LocalSet, spawn_local};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::network::{MAX_DELAY, Node, World};
use crate::join::processes::Startup;
use crate::launcher::identity::Identity;
use crate::launcher::job::{Job, RendezvousMethod};
use crate::net::address::Address;
use crate::net::interfaces::{AddressBook, ListenAddresses, Scope};
use crate::net::socket::Sockets;
use crate::options::{Backend, LogLevel, Options, Token};
use crate::rendezvous::{Connector, Process};
use crate::router::tests::Spy;
use crate::select::Joined;
use crate::select::backends::{Backends, Connected};
use crate::select::host::{Host, Quota};
use crate::select::peer_info::PeerInfo;
use crate::store::{Store, StoreClient};

const PORT: u16 = 29_500;
const TIMEOUT: Duration = Duration::from_secs(20);
/// The ranks of a job start within this time, which is less than [`GRACE`].
const SPREAD: Duration = Duration::from_secs(3);
/// How long rank 0 waits for more ranks once its job cannot start.
const GRACE: Duration = Duration::from_secs(5);
/// Enough for a rank to find rank 0, and for all the all-gathers of a start-up.
const SLACK: Duration = Duration::from_millis(1500);
/// A step of selection may take two timeouts, and a frozen rank 0 is given five seconds more.
const LONGEST: Duration = Duration::from_secs(3 + 2 * 20 + 5 + 2);

/// A call of [`Backends`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Step {
    OpenShm,
    ConnectShm,
    OpenTcp,
    ConnectTcp,
    OpenRdma,
    ConnectRdma,
    Probe,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Fault {
    Crash(Duration),
    Freeze(Duration),
    /// Its start-up is cancelled at this time, and begins again.
    Cancel(Duration),
    /// One of its connections is reset, after this many writes.
    Reset(u64),
    Fails(Step),
}

/// One process of a scenario. Times count from the start of the run.
#[derive(Debug, Clone)]
struct Rank {
    rank: usize,
    size: usize,
    host: u8,
    name: &'static str,
    token: &'static str,
    attempt: u32,
    starts_at: Duration,
    fault: Option<Fault>,
}

/// What a rank has learnt of its job.
#[derive(Debug, Clone, PartialEq, Eq)]
struct Table {
    backend: &'static str,
    key: [u8; 32],
    pids: Vec<u32>,
    node_of: Vec<u32>,
}

/// When a process's start-up ended, and how. One that crashed or froze first has none.
type Ending = Option<(Duration, Result<Table>)>;

struct Scenario {
    rng: Rng,
    size: usize,
    by_store: bool,
    backend: Backend,
    /// Whether the token counts as the one from the user's file.
    has_default_token: bool,
    /// At first, one for each rank in order.
    ranks: Vec<Rank>,
    /// When each connects to the job's port, and what it then sends.
    strangers: Vec<(Duration, &'static [u8])>,
    trace: Vec<(Duration, String)>,
    counts: BTreeMap<&'static str, u64>,
}

impl Scenario {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::new(seed);
        let (size, hosts, by_store) =
            (3 + rng.below(6) as usize, 1 + rng.below(4), rng.chance(0.4));
        let rank = |rank| Rank {
            rank,
            size,
            host: rng.below(hosts) as u8,
            name: "world",
            token: "secret",
            attempt: 0,
            starts_at: Duration::from_millis(rng.below(SPREAD.as_millis() as u64)),
            fault: None,
        };
        let ranks = (0..size).map(rank).collect();
        let (backend, has_default_token, strangers, trace, counts) = Default::default();
        Self { rng, size, by_store, backend, has_default_token, ranks, strangers, trace, counts }
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.below(choices.len() as u64) as usize]
    }

    fn any_rank_from(&mut self, first: usize) -> usize {
        first + self.rng.below((self.size - first) as u64) as usize
    }

    fn up_to(&mut self, most: Duration) -> Duration {
        Duration::from_millis(self.rng.below(most.as_millis() as u64))
    }

    /// A time while the ranks arrive, or more likely while they select a transport.
    fn fault_time(&mut self) -> Duration {
        let last = self.ranks.iter().map(|it| it.starts_at).max().unwrap();
        if self.rng.chance(0.3) { self.up_to(last) } else { last + self.up_to(SLACK / 4) }
    }

    fn count(&mut self, what: &'static str) {
        *self.counts.entry(what).or_default() += 1;
    }

    /// Runs every process to its end. It fails if one hangs, or is later than any timeout allows.
    fn run(&mut self) -> Vec<Ending> {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        let runtime = builder.enable_time().start_paused(true).build().unwrap();
        let world = runtime.block_on(async { World::new(self.rng.clone()) });
        let endings = LocalSet::new().block_on(&runtime, async {
            for (index, &(at, bytes)) in self.strangers.iter().enumerate() {
                spawn_local(intrude(Node::new(100 + index, &world, None), at, bytes));
            }
            let job = (self.by_store, self.backend, self.has_default_token);
            let spawn = |(id, rank): (usize, &Rank)| {
                let reset_after =
                    if let Some(Fault::Reset(n)) = rank.fault { Some(n) } else { None };
                let (sender, ending) = tokio::sync::oneshot::channel();
                let report = move |ending| drop(sender.send(ending));
                spawn_local(live(Node::new(id, &world, reset_after), rank.clone(), job, report));
                ending
            };
            let mut endings = Vec::new();
            for ending in Vec::from_iter(self.ranks.iter().enumerate().map(spawn)) {
                endings.push(timeout(10 * LONGEST, ending).await.expect("a rank hangs").unwrap());
            }
            endings
        });
        drop(runtime);
        let mut world = world.lock().unwrap();
        world.close_all();
        self.trace.append(&mut world.trace);
        self.counts.append(&mut world.counts);
        for (rank, (at, _)) in
            self.ranks.iter().zip(&endings).filter_map(|(r, e)| Some((r, e.as_ref()?)))
        {
            assert!(*at <= rank.starts_at + LONGEST, "{rank:?} ended at {at:?}");
        }
        endings
    }

    /// The processes from `first` on are one job, and all have its table by `deadline`.
    #[track_caller]
    fn assert_forms(&self, endings: &[Ending], first: usize, deadline: Duration) -> Table {
        let table = |ending: &Ending| match ending {
            Some((at, Ok(table))) if *at <= deadline => table.clone(),
            other => panic!("a rank ended with {other:?}"),
        };
        let tables: Vec<_> = endings[first..][..self.size].iter().map(table).collect();
        assert!(tables.iter().all(|it| *it == tables[0]), "{tables:?}");
        assert_eq!(tables[0].pids, Vec::from_iter((first..first + self.size).map(|id| id as u32)));
        tables[0].clone()
    }
}

#[track_caller]
fn assert_blames(ending: &Ending, deadline: Duration, blamed: &[usize]) {
    let is_right = |(at, outcome): &(_, Result<_>)| {
        *at <= deadline && outcome.as_ref().is_err_and(|error| error.blamed() == blamed)
    };
    assert!(
        ending.as_ref().is_some_and(is_right),
        "{ending:?} should blame {blamed:?} by {deadline:?}"
    );
}

/// The life of a process. A frozen one keeps its sockets until the run ends.
async fn live(node: Node, rank: Rank, job: (bool, Backend, bool), report: impl FnOnce(Ending)) {
    let epoch = node.world().epoch;
    sleep_until(epoch + rank.starts_at).await;
    let strikes = async {
        match rank.fault {
            Some(Fault::Crash(at) | Fault::Freeze(at) | Fault::Cancel(at)) => {
                sleep_until(epoch + at).await
            }
            _ => pending().await,
        }
    };
    let attempt =
        || Box::pin(async { LocalSet::new().run_until(start_up(&node, &rank, job)).await });
    let mut running = attempt();
    let outcome = tokio::select! {
        biased;
        () = strikes => {
            node.world().record(format!("{} suffers {:?}", node.id, rank.fault));
            if !matches!(rank.fault, Some(Fault::Cancel(_))) {
                node.kill();
                report(None);
                let _frozen = matches!(rank.fault, Some(Fault::Freeze(_))).then_some(running);
                return pending().await;
            }
            drop(running);
            // The new connection must not overtake the old one's last message.
            sleep(MAX_DELAY).await;
            attempt().await
        }
        outcome = &mut running => outcome,
    };
    let table = |joined: Joined| {
        for peer in (0..rank.size).filter(|&peer| peer != rank.rank) {
            let is_local = joined.node_of[peer] == joined.node_of[rank.rank];
            let carrier = if is_local { "shm" } else { joined.backend.trim_start_matches("shm+") };
            assert_eq!(joined.transport.link(Peer(peer as u32)).backend, carrier);
        }
        let pids = joined.members.iter().map(|it| it.pid).collect();
        Table { backend: joined.backend, key: joined.key.0, pids, node_of: joined.node_of }
    };
    let outcome = outcome.map(table);
    // A key is random, so it is no part of the trace.
    node.world().record(format!("{} ends: {:?}", node.id, outcome.as_ref().map(|it| it.backend)));
    report(Some((epoch.elapsed(), outcome)));
}

/// What `join::processes::join` does, with the machine replaced.
async fn start_up(
    node: &Node,
    rank: &Rank,
    (by_store, backend, has_default_token): (bool, Backend, bool),
) -> Result<Joined> {
    let options = Options::default().name(rank.name).attempt(rank.attempt).backend(backend);
    let options = options.timeout(TIMEOUT).interface("lo").log(LogLevel::Off);
    let options = options.token(if has_default_token { "" } else { rank.token });
    let settings = &options.resolve_without_environment()?;
    let address = Address::new("192.0.2.0".into(), PORT);
    let method = match by_store {
        true => RendezvousMethod::Folder("unused".into(), String::new()),
        false => RendezvousMethod::Address(address.clone()),
    };
    let job = &Job { rank: rank.rank as u32, size: rank.size as u32, method, is_local: false };
    let process = Process { pid: node.id as u32, host: format!("node{}", rank.host) };
    let info = PeerInfo {
        host: Host {
            identity: [rank.host; 32],
            cache_bytes: 1,
            quota: Quota::NONE,
            affinity: vec![],
        },
        process: process.clone(),
        backend: backend.name().into(),
        algorithm: "auto".into(),
        wide: true,
        reproducible: false,
        local: false,
        salt: [1 + node.id as u8; 32],
    };
    let (identity, deadline) = (Identity::new(job, settings), Instant::now() + TIMEOUT);
    let (token, sockets) = (Token(rank.token.into()), Arc::new(node.clone()));
    let connector = Connector::new(job, (&identity, token), (process, sockets), settings, deadline);
    let backends = SimulatedBackends { node: node.clone(), rank: rank.clone() };
    let startup = Startup { job, identity, connector, info, backends, settings, deadline };
    match by_store {
        true => startup.by_store(StoreClient::on_task(node.clone()), "").await,
        false => startup.by_address(&address).await,
    }
}

/// Connects to the job's port, sends `bytes`, and stays until it is thrown out.
async fn intrude(node: Node, at: Duration, bytes: &[u8]) {
    let epoch = node.world().epoch;
    sleep_until(epoch + at).await;
    let Ok(mut connection) = node.connect(([192, 0, 2, 0], PORT).into()).await else { return };
    _ = connection.stream.write_all(bytes).await;
    _ = connection.stream.read_to_end(&mut Vec::new()).await;
    let mut world = node.world();
    if bytes.is_empty() && world.is_listening(PORT) {
        let is_early = epoch.elapsed() < at + GRACE;
        world.count(if is_early { "a stranger was evicted" } else { "a stranger timed out" });
    }
}

#[async_trait]
impl Store for Node {
    async fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.delay().await;
        if !self.is_dead() {
            self.world().store.insert(key.into(), value.into());
        }
        Ok(())
    }

    async fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        self.delay().await;
        Ok(self.world().store.get(key).cloned())
    }
}

/// Each rank's addresses are its number, so that its peers can check what they were told.
struct SimulatedBackends {
    node: Node,
    rank: Rank,
}

impl SimulatedBackends {
    fn step<T>(&self, step: Step, value: T) -> Result<T> {
        self.node.world().record(format!("{} reaches {step:?}", self.node.id));
        match self.rank.fault == Some(Fault::Fails(step)) {
            true => Err(Error::new(ErrorKind::Unavailable, format!("{step:?} is broken"))),
            false => Ok(value),
        }
    }
}

#[async_trait]
impl Backends for SimulatedBackends {
    type Shm = ();
    type Tcp = ();
    type Rdma = Backend;

    fn open_shm(&self) -> Result<((), [u8; 16])> {
        self.step(Step::OpenShm, ((), [self.rank.rank as u8; 16]))
    }

    async fn connect_shm(&self, (): (), local: Vec<(Peer, ShmAddress)>, _: JobKey) -> Connected {
        assert!(local.iter().all(|(peer, address)| address.0 == [peer.0 as u8; 16]));
        self.node.delay().await;
        self.step(Step::ConnectShm, Spy::named("shm"))
    }

    fn open_tcp(&self, _: Scope) -> Result<((), ListenAddresses)> {
        self.step(Step::OpenTcp, ((), ListenAddresses::loopback(self.rank.rank as u16)))
    }

    async fn connect_tcp(&self, (): (), book: AddressBook, _: JobKey, _: Vec<Peer>) -> Connected {
        assert!((0..self.rank.size).all(|peer| book.addresses(peer)[0].port() == peer as u16));
        self.step(Step::ConnectTcp, Spy::named("tcp"))
    }

    async fn open_rdma(&self, backend: Backend) -> Result<(Backend, u64)> {
        self.node.delay().await;
        self.step(Step::OpenRdma, (backend, self.rank.rank as u64))
    }

    fn connect_rdma(&self, backend: Backend, offers: &[u64], _: Box<dyn Transport>) -> Connected {
        assert_eq!(offers, Vec::from_iter(0..self.rank.size as u64));
        self.step(Step::ConnectRdma, Spy::named(backend.name()))
    }

    async fn probe(&self, transport: Box<dyn Transport>, _: usize) -> Connected {
        self.node.delay().await;
        self.step(Step::Probe, transport)
    }
}

/// Runs `test` on each seed. Each of `rare` must be counted, or be in a trace, for some seed.
fn for_each_seed(rare: &[&'static str], test: impl Fn(&mut Scenario)) {
    let chosen = std::env::var("STARTUP_SEED").ok().map(|seed| seed.parse::<u64>().unwrap());
    let seeds = if std::env::var_os("FULL_TESTS").is_some() { 2000 } else { 150 };
    let mut counts: BTreeMap<_, u64> = rare.iter().map(|&what| (what, 0)).collect();
    for seed in chosen.map_or(0..seeds, |seed| seed..seed + 1) {
        let mut scenario = Scenario::new(seed);
        let outcome = catch_unwind(AssertUnwindSafe(|| test(&mut scenario)));
        if chosen.is_some() {
            scenario.ranks.iter().for_each(|rank| println!("{rank:?}"));
            scenario.trace.iter().for_each(|(at, event)| println!("{at:>10.3?} {event}"));
        }
        assert!(outcome.is_ok(), "seed {seed} failed. Run it with STARTUP_SEED={seed}.");
        for (what, count) in &mut counts {
            let is_traced = scenario.trace.iter().any(|(_, event)| event.contains(what));
            *count += u64::from(is_traced || scenario.counts.contains_key(what));
        }
    }
    println!("seeds that took each branch: {counts:#?}");
    assert!(chosen.is_some() || counts.values().all(|&count| count > 0), "{counts:#?}");
}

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
