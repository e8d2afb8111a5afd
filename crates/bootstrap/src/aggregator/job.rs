//! The thread that serves one job at an aggregator.

use std::io::{self, PipeReader, PipeWriter};
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::task::Waker;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use allfold_backend_tcp::{OUTAGE_LIMIT, TcpEndpoint};
use allfold_in_network::{QuotaTable, Server, Upstream};
use allfold_transport_core::{Arm, JobKey, Peer, Result, Transport};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix_futex_sync::Mutex;

use super::AggregatorOptions;
use super::handshake::RankId;
use super::link::attach_as;
use super::lookup::Lookup;
use crate::options::{AggregatorAddress, LogLevel};

/// How long it stays awake with nothing to do: about what a wake-up costs.
const SPIN_BUDGET: Duration = Duration::from_micros(30);
const STOP_CHECK_PERIOD: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };
/// How long the last frames may take to reach the parent.
const LINGER: Duration = Duration::from_secs(10);
const LINGER_PERIOD: Duration = Duration::from_millis(1);

/// A job ends once this is dropped.
pub(super) struct Job {
    pub port: u16,
    /// The rank that began it, whose id it gives to the parent.
    pub first_rank: u32,
    _alive: PipeWriter,
}

/// Starts and stops the threads of an aggregator's jobs.
pub(super) struct Threads {
    address: IpAddr,
    quota_table: QuotaTable,
    parent: Option<AggregatorAddress>,
    log: LogLevel,
    is_stopping: AtomicBool,
    started: AtomicU64,
    running: Mutex<Vec<JoinHandle<()>>>,
}

impl Threads {
    pub fn new(address: IpAddr, options: &AggregatorOptions) -> Self {
        let AggregatorOptions { limits, parent, token, log } = options.clone();
        let parent = parent.map(|address| AggregatorAddress { address, token });
        let quota_table = QuotaTable::new(limits);
        let (is_stopping, started, running) = Default::default();
        Self { address, quota_table, parent, log, is_stopping, started, running }
    }

    /// Logs why, if it cannot.
    pub fn start(self: &Arc<Self>, id: RankId, key: JobKey) -> Option<Job> {
        let warn = |error| self.log.warn(format_args!("cannot serve a job: {error}"));
        self.try_start(id, key).map_err(warn).ok()
    }

    fn try_start(self: &Arc<Self>, id: RankId, key: JobKey) -> io::Result<Job> {
        let endpoint = TcpEndpoint::bind(self.address).map_err(io::Error::other)?;
        let (port, (ended, _alive)) = (endpoint.port(), io::pipe()?);
        let (own, size) = (Peer(id.size), id.size as usize + 1);
        // It only ever answers.
        let transport = endpoint.into_transport(own, size, key, Box::new(|_| Vec::new()));
        let transport =
            Box::new(transport.map_err(io::Error::other)?.limiting_outages(OUTAGE_LIMIT));
        let (shared, number) = (self.clone(), self.started.fetch_add(1, Ordering::Relaxed) + 1);
        let serve = move || {
            shared.log.info(format_args!("job {number} begins, with {} ranks", id.size));
            match shared.server(transport, id, number) {
                Ok(server) => shared.serve(server, &ended),
                Err(error) => shared.log.warn(format_args!("cannot serve job {number}: {error}")),
            }
            shared.log.info(format_args!("job {number} has ended"));
        };
        let mut running = self.running.lock();
        running.retain(|thread| !thread.is_finished());
        running.push(std::thread::Builder::new().name("allfold-job".into()).spawn(serve)?);
        Ok(Job { port, first_rank: id.rank, _alive })
    }

    /// Every [`Job`] must have been dropped.
    pub fn stop(&self) {
        self.is_stopping.store(true, Ordering::Relaxed);
        self.running.lock().drain(..).for_each(|thread| _ = thread.join());
    }

    fn server(&self, transport: Box<dyn Transport>, id: RankId, number: u64) -> Result<Server> {
        let (transport, upstream) = match &self.parent {
            None => (transport, Upstream::None),
            // No rank has the parent's number, which is this aggregator's own towards them.
            Some(parent) => match attach_as(transport, parent, &Lookup::of_process(), id)? {
                (transport, None) => (transport, Upstream::Parent(Peer(id.size))),
                (transport, Some((_, error))) => {
                    self.log.warn(format_args!("job {number}: {error}"));
                    (transport, Upstream::Lost)
                }
            },
        };
        Ok(Server::new(transport, upstream, self.quota_table.clone(), number))
    }

    fn serve(&self, mut server: Server, ended: &PipeReader) {
        let is_stopping = || self.is_stopping.load(Ordering::Relaxed);
        let (mut idle_since, mut has_ended) = (None, false);
        // The ranks here may end long before a rank elsewhere takes their last data. And the
        // connections by which they were admitted may have been reset, while their links resume.
        while !is_stopping() && (!has_ended || server.is_in_use() || idle_since.is_none()) {
            if server.progress() {
                idle_since = None;
            } else if idle_since.get_or_insert_with(Instant::now).elapsed() >= SPIN_BUDGET
                && server.arm(Waker::noop()) == Arm::Armed
            {
                let watched = [server.descriptor().unwrap_or(ended.as_fd()), ended.as_fd()];
                let mut watched = watched.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
                if has_ended {
                    _ = poll(&mut watched[..1], Some(&STOP_CHECK_PERIOD));
                } else if poll(&mut watched, None).is_ok() {
                    has_ended = !watched[1].revents().is_empty();
                }
            }
        }
        let give_up = Instant::now() + LINGER;
        while !is_stopping()
            && Instant::now() < give_up
            && (server.progress() || !server.is_drained())
        {
            std::thread::sleep(LINGER_PERIOD);
        }
    }
}
