//! Whole start-ups from a seed, in virtual time.
//!
//! Each simulated process runs the real connector, client, server, store client and transport
//! selection, as a task with a `LocalSet` of its own. Only the sockets, the store and the back ends
//! are simulated. Each of the `cases` gives a fault. The seed gives the rest: the job's
//! size and hosts, its rendezvous method, who is hit and when, and every delay.
//!
//! `STARTUP_SEED=n` runs one seed and prints its trace. `FULL_TESTS=1` runs many more.

mod cases;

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
