//! A rank's handle on its group: how to get one, and what it knows.

pub(crate) mod origin;

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allfold_backend_shm::ShmTransport;
use allfold_bootstrap::growth::{Origin, Started, join_as_newcomer};
use allfold_bootstrap::{self as bootstrap, Cancellation, Joined, Options, Settings};
use allfold_collectives::{Algorithm, GroupSpec, Offload, Placement, Topology};
use allfold_engine::{Driver, Env, GroupId, Mismatches, OffloadStatus, Parts};
use allfold_reduce::HostCompute;
use allfold_transport_core::{Peer, Result};

use self::origin::{GrowthState, JobOrigin};
use crate::attachment::Attachment;
use crate::subgroup_counter::SubgroupCounter;

/// One rank's handle on a group of ranks.
///
/// Every rank of a group must make the same collective calls in the same order. A communicator can
/// be shared between threads; its calls then run in the order in which they reach it.
///
/// Dropping it closes the group once its calls in flight have ended. Dropping a job's last one also
/// waits for them, and for all that was sent to leave this process. If the ranks turn out to have
/// disagreed on a call, and no call has returned that error, it is written to standard error.
/// [`close`](Self::close) returns it instead.
pub struct Communicator {
    pub(crate) driver: Arc<Driver>,
    pub(crate) group: GroupId,
    pub(crate) spec: GroupSpec,
    pub(crate) backend: &'static str,
    pub(crate) subgroup_counter: SubgroupCounter,
    pub(crate) gpu: Attachment,
    pub(crate) growth: GrowthState,
    pub(crate) last_common_call: Option<u64>,
    is_closed: bool,
}

impl Communicator {
    /// Joins the job that the launcher's variables describe. With none, this is a group of one.
    pub fn from_env() -> Result<Self> {
        Self::join(&Options::default())
    }

    /// Joins a job, and blocks until all its ranks have. Variables fill in what `options` omit.
    ///
    /// A [newcomer](Options::newcomer) blocks until the running job's [`grow`](Self::grow) takes it in.
    pub fn join(options: &Options) -> Result<Self> {
        Self::join_unless(options, Cancellation::default())
    }

    fn join_unless(options: &Options, cancellation: Cancellation) -> Result<Self> {
        let settings = options.resolve()?;
        if settings.is_newcomer {
            return join_as_newcomer(&settings, cancellation, Self::from_started);
        }
        let (joined, launch) = bootstrap::join(&settings, cancellation)?;
        let origin = Origin::of_process(settings.clone(), launch, joined.rank, joined.key);
        Self::complete_join(joined, &settings, origin.into())
    }

    /// Gives a rank of a grown job its engine.
    pub(crate) fn from_started(started: Started) -> Result<Self> {
        let Started { joined, origin, name, newcomers } = started;
        let mut settings = origin.settings.clone();
        settings.name = name;
        let origin = JobOrigin { newcomers: newcomers.into(), ..origin.into() };
        Self::complete_join(joined, &settings, origin)
    }

    pub(crate) fn complete_join(
        joined: Joined,
        settings: &Settings,
        origin: JobOrigin,
    ) -> Result<Self> {
        let comm = Self::from_joined(joined, settings, origin, &Arc::default())?;
        Self::await_offload(std::slice::from_ref(&comm)).map(|()| comm)
    }

    /// Joins a job without blocking the caller, under any executor.
    ///
    /// Start-up begins at this call. Dropping the future cancels it, and blocks for the moment that it
    /// takes to free the rank and the port. The join can then be tried again, while the other ranks
    /// go on waiting. If all ranks have already arrived, they lose this one.
    pub fn join_async(options: &Options) -> impl Future<Output = Result<Self>> + Send + use<> {
        let options = options.clone();
        bootstrap::in_background(move |cancellation| Self::join_unless(&options, cancellation))
    }

    /// Starts a job of `ranks` ranks within this process. Give each to a thread of its own.
    ///
    /// ```
    /// use allfold::{Communicator, Op, Options};
    ///
    /// let ranks = Communicator::threads(3, &Options::default())?;
    /// std::thread::scope(|scope| {
    ///     for comm in ranks {
    ///         scope.spawn(move || {
    ///             let mut data = [comm.rank() as i32];
    ///             comm.all_reduce(&mut data, Op::Max).unwrap();
    ///             assert_eq!(data, [2]);
    ///         });
    ///     }
    /// });
    /// # Ok::<(), allfold::Error>(())
    /// ```
    pub fn threads(ranks: usize, options: &Options) -> Result<Vec<Self>> {
        let settings = options.resolve()?;
        let joined = bootstrap::threads(ranks, &settings)?;
        let mismatches = Arc::default();
        let ranks = joined.into_iter().map(|joined| {
            let origin = Origin::without_rendezvous(settings.clone(), joined.rank);
            Self::from_joined(joined, &settings, origin.into(), &mismatches)
        });
        let ranks = ranks.collect::<Result<Vec<_>>>()?;
        Self::await_offload(&ranks).map(|()| ranks)
    }

    /// Waits until these new ranks have agreed on offload, if they ask for it.
    fn await_offload(ranks: &[Self]) -> Result<()> {
        let asking = ranks.iter().filter(|comm| comm.spec.offload != Offload::Off);
        let barriers: Vec<_> = asking.map(Self::barrier_async).collect();
        barriers.into_iter().try_for_each(|barrier| Ok(barrier.wait()?))
    }

    /// Ranks that share `mismatches` are one program, which need be told of each only once.
    pub(crate) fn from_joined(
        joined: Joined,
        settings: &Settings,
        origin: JobOrigin,
        mismatches: &Arc<Mismatches>,
    ) -> Result<Self> {
        let Joined { rank, mut transport, backend, key, node_of, .. } = joined;
        let within_node = ShmTransport::facts();
        let remote = node_of.iter().position(|&node| node != node_of[rank]);
        let between_nodes = remote.map_or(within_node, |peer| transport.link(Peer(peer as u32)));
        let placement = Placement::table(node_of.iter().map(|&node| node as usize));
        let mut topology = Topology::new(placement, within_node, between_nodes);
        topology.oversubscribed = joined.any_oversubscribed;

        let mut env = env_of(settings);
        env.members = joined.members.iter().map(ToString::to_string).collect();
        env.mismatches = mismatches.clone();
        env.oversubscribed = joined.oversubscribed;
        env.cache_bytes = joined.cache_bytes;
        env.no_aggregator = Some(bootstrap::NO_AGGREGATOR);
        if let Some(offloader) = settings.aggregator.as_ref().filter(|_| topology.ranks > 1) {
            let local_rank = node_of[..rank].iter().filter(|&&node| node == node_of[rank]).count();
            let trouble;
            (transport, trouble) = bootstrap::attach(
                transport,
                offloader,
                settings,
                (key, topology.ranks, rank),
                local_rank,
                env.warn.clone(),
            )?;
            env.no_aggregator = trouble.map(|(refusal, error)| {
                settings.log.warn(format_args!("rank {rank} {error}"));
                refusal
            });
        }
        let world = world_of(settings, rank, topology);
        let (driver, group) = Driver::with_thread(Parts {
            transport,
            compute: Box::new(HostCompute),
            clock: Arc::new(Instant::now()),
            env,
            world: world.clone(),
        })?;
        Ok(Self::new(Arc::new(driver), group, world, backend, origin))
    }

    pub(crate) fn new(
        driver: Arc<Driver>,
        group: GroupId,
        spec: GroupSpec,
        backend: &'static str,
        origin: JobOrigin,
    ) -> Self {
        let growth = GrowthState::new(origin, &spec);
        let (subgroup_counter, gpu, last_common_call, is_closed) = Default::default();
        Self {
            driver,
            group,
            spec,
            backend,
            subgroup_counter,
            gpu,
            growth,
            last_common_call,
            is_closed,
        }
    }

    /// Says that no more calls will be made.
    pub(crate) fn close_now(&mut self) {
        if !std::mem::replace(&mut self.is_closed, true) {
            self.gpu.close(&self.driver);
            self.driver.close(self.group);
        }
    }

    /// This rank's number in the group, from 0.
    pub fn rank(&self) -> usize {
        self.spec.rank
    }

    /// The number of ranks in the group.
    pub fn size(&self) -> usize {
        self.spec.topology.ranks
    }

    /// The number of nodes that hold the group's ranks.
    pub fn nodes(&self) -> usize {
        self.spec.topology.nodes
    }

    /// What errors call the group.
    pub fn name(&self) -> &str {
        &self.spec.name
    }

    /// How long a call may go without progress.
    pub fn timeout(&self) -> Duration {
        self.driver.timeout(self.group).unwrap_or(self.spec.timeout)
    }

    /// Changes the [timeout](Options::timeout) on this rank, for the calls in flight too.
    ///
    /// Groups and heaps that are made from this group later inherit it, and earlier ones keep theirs.
    pub fn set_timeout(&self, timeout: Duration) -> Result<()> {
        self.driver.set_timeout(self.group, timeout)
    }

    /// What carries the job's data, such as `shm`, `tcp`, `shm+tcp` or `sim`.
    pub fn backend(&self) -> &str {
        self.backend
    }

    /// The algorithm that ran the last collective to succeed.
    pub fn last_algorithm(&self) -> Option<Algorithm> {
        self.driver.last_algorithm(self.group)
    }

    /// Whether the group has been granted the [offload](Options::offload) that it asked for, and
    /// if not, why.
    pub fn offload(&self) -> OffloadStatus {
        self.driver.offload(self.group).unwrap_or(OffloadStatus::Off)
    }

    /// The bytes that this rank has set aside for data in transit. Message size does not affect it.
    #[doc(hidden)]
    pub fn transport_bytes(&self) -> usize {
        self.driver.transport_bytes()
    }

    /// The time since the job started. In a simulation this is virtual time.
    pub fn now(&self) -> Duration {
        self.driver.now()
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        // The last handle ends the links, which tells the peers as much.
        if Arc::strong_count(&self.driver) > 1 || self.driver.check_process().is_err() {
            self.close_now();
        }
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Communicator");
        fields.field("name", &self.name()).field("rank", &self.rank());
        fields.field("size", &self.size()).field("backend", &self.backend);
        fields.finish_non_exhaustive()
    }
}

pub(crate) fn env_of(settings: &Settings) -> Env {
    let (mut env, log) = (Env::default(), settings.log);
    env.warn = Arc::new(move |message| log.warn(message));
    env.inform = Arc::new(move |message| log.info(message));
    env.while_waiting = settings.while_waiting;
    env
}

pub(crate) fn world_of(settings: &Settings, rank: usize, topology: Topology) -> GroupSpec {
    let mut world = GroupSpec::world(rank, topology, settings.name.clone(), settings.timeout);
    (world.algorithm, world.strict) = (settings.algorithm, settings.strict);
    world.offload = settings.offload;
    (world.wide, world.reproducible) = (settings.wide, settings.reproducible);
    world
}
