//! Whole start-ups on loopback, with a thread for each process.
//!
//! `simulation` runs the same code from a seed, on the in-memory sockets of `network`.

mod network;
mod simulation;

use std::io::Write;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use allfold_collectives::Algorithm;
use allfold_transport_core::{
    Error, ErrorKind, Header, Peer, Post, Result, Transport, WIRE_VERSION,
};
use tokio::net::TcpSocket;

use super::threads;
use crate::options::{Backend, LogLevel, Options};
use crate::select::Joined;
use crate::select::peer_info::PeerInfo;
use crate::support::blocking::on_own_thread;
use crate::{Cancellation, Settings};

const SHORT: Duration = Duration::from_secs(4);

fn join(settings: &Settings) -> Result<Joined> {
    super::join(settings, Cancellation::default()).map(|(joined, _)| joined)
}

pub(crate) fn options() -> Options {
    Options::default().timeout(Duration::from_secs(60)).log(LogLevel::Off).token("test")
}

/// A loopback port that stays ours: it is bound, but not listening, so rank 0 can bind it too.
struct ReservedPort(TcpSocket);

impl ReservedPort {
    fn new() -> Self {
        let socket = TcpSocket::new_v4().unwrap();
        socket.set_reuseaddr(true).unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        Self(socket)
    }

    fn address(&self) -> SocketAddr {
        self.0.local_addr().unwrap()
    }

    fn rank(&self, rank: usize, size: usize) -> Options {
        options().rank(rank, size).address(self.address().to_string())
    }

    fn intrude(&self, bytes: &[u8]) -> TcpStream {
        loop {
            if let Ok(mut stream) = TcpStream::connect(self.address()) {
                stream.write_all(bytes).unwrap();
                return stream;
            }
            thread::sleep(Duration::from_millis(5));
        }
    }
}

pub(crate) fn start(options: Options) -> thread::JoinHandle<Result<Joined>> {
    thread::spawn(move || join(&options.resolve_without_environment()?))
}

pub(crate) fn start_all<const N: usize>(ranks: [Options; N]) -> [Result<Joined>; N] {
    ranks.map(start).map(|thread| thread.join().unwrap())
}

/// Starts ranks in this process that believe they are on `hosts`.
fn pretend(hosts: &[u8], options: Options) -> Result<Vec<Joined>> {
    let settings = options.resolve_without_environment()?;
    let mut infos = vec![PeerInfo::probe(&settings); hosts.len()];
    for (info, &host) in infos.iter_mut().zip(hosts) {
        info.host.identity = [host; 32];
    }
    on_own_thread(super::join_as_tasks(infos, &settings))
}

#[track_caller]
pub(crate) fn assert_fails<T>(outcome: Result<T>, expected: &str) -> Error {
    let error = outcome.err().expect("start-up should fail");
    assert!(error.to_string().contains(expected), "{error}");
    error
}

/// Sends a frame from each rank to the next.
pub(crate) fn assert_connected(ranks: &mut [Joined]) {
    let deadline = Instant::now() + Duration::from_secs(30);
    for (from, to) in (0..ranks.len()).zip((0..ranks.len()).cycle().skip(1)) {
        let mut sent = false;
        while ranks[to].transport.peek(Peer(from as u32), 0).is_none() {
            assert!(Instant::now() < deadline, "rank {from} does not reach rank {to}");
            let (sender, payload) = (&mut ranks[from].transport, b"hello"[..].into());
            // SAFETY: the payload is static.
            sent = sent
                || unsafe { sender.send(Peer(to as u32), &Header::default(), payload) }
                    != Post::TryAgain;
            ranks.iter_mut().for_each(|rank| rank.transport.poll(&mut Vec::new()));
        }
    }
}

#[tokio::test]
async fn without_a_job_the_group_has_one_rank_even_within_a_runtime() {
    let alone = join(&options().resolve_without_environment().unwrap()).unwrap();
    assert_eq!((alone.rank, alone.node_of), (0, vec![0]));
    assert_eq!(alone.members[0].pid, std::process::id());
    assert!(alone.cache_bytes > 0);
}

#[test]
fn ranks_join_before_rank_0_and_again_at_once() {
    let port = ReservedPort::new();
    let threads = [2, 1, 0].map(|rank| {
        let options = port.rank(rank, 3).token("secret");
        thread::sleep(Duration::from_millis(30));
        thread::spawn(move || {
            [Backend::Auto, Backend::Tcp, Backend::Shm, Backend::Tcp].map(|backend| {
                join(&options.clone().backend(backend).resolve_without_environment()?)
            })
        })
    });
    let mut ranks = threads.map(|thread| thread.join().unwrap().into_iter());
    for (backend, node_of) in [("shm", [0, 0, 0]), ("tcp", [0, 1, 2])].repeat(2) {
        let mut job: Vec<_> = ranks.iter_mut().rev().map(|r| r.next().unwrap().unwrap()).collect();
        assert!(job.iter().all(|rank| rank.backend == backend && rank.node_of == node_of));
        assert_connected(&mut job);
    }
}

#[test]
fn every_rank_learns_who_is_missing() {
    let port = ReservedPort::new();
    for outcome in start_all([port.rank(0, 4), port.rank(2, 4).timeout(SHORT)]) {
        let error = assert_fails(outcome, "failed: ranks 1 and 3 did not arrive");
        assert_eq!((error.kind(), error.blamed()), (ErrorKind::Startup, &[1, 3][..]));
    }
    let [orphan] = start_all([port.rank(1, 2).timeout(Duration::from_millis(50))]);
    assert_eq!(assert_fails(orphan, "rank 0 was not found at 127.0.0.1:").blamed(), [0]);
}

#[test]
fn every_rank_learns_of_a_disagreement() {
    let port = ReservedPort::new();
    let algorithm = Algorithm::ALL[0];
    for (odd, expected) in [
        (port.rank(1, 3), "several processes claim rank 1".to_owned()),
        (port.rank(0, 3), "several processes claim rank 0".to_owned()),
        (port.rank(2, 4), "size is 3 on ranks 0 and 1, but 4 on rank 2".to_owned()),
        (port.rank(2, 3).backend(Backend::Tcp), "tcp on rank 2".to_owned()),
        (port.rank(2, 3).algorithm(algorithm), format!("{algorithm} on rank 2")),
        (port.rank(2, 3).wide(false), "wide option is true on ranks 0 and 1".to_owned()),
        (port.rank(2, 3).reproducible(true), "reproducible option is false".to_owned()),
    ] {
        for outcome in start_all([port.rank(0, 3), port.rank(1, 3), odd.timeout(SHORT)]) {
            assert_fails(outcome, &expected);
        }
    }
}

#[test]
fn strangers_do_not_disturb_a_start_up() {
    let port = ReservedPort::new();
    let first = start(port.rank(0, 2).token("secret"));
    let _held = [&b""[..], b"GET / HTTP/1.1\r\n\r\n", &[0; 64]].map(|bytes| port.intrude(bytes));
    for outcome in start_all([port.rank(1, 2).token("guess"), port.rank(1, 2)]) {
        assert_fails(outcome, "has a different token");
    }
    let second = start(port.rank(1, 2).token("secret"));
    assert_connected(&mut [first, second].map(|thread| thread.join().unwrap().unwrap()));
}

/// The bytes that a rank of a job of `size` sends to rank 0, and those that it receives.
fn traffic_of_a_rank(size: usize, backend: Backend) -> [u64; 2] {
    let (port, meter) = (ReservedPort::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let mut ranks: Vec<_> = (0..size).map(|rank| port.rank(rank, size).backend(backend)).collect();
    ranks[1] = ranks[1].clone().address(meter.local_addr().unwrap().to_string());
    let threads: Vec<_> = ranks.into_iter().map(start).collect();
    let (rank, host) = (meter.accept().unwrap().0, port.intrude(b""));
    let relay = |mut from: &TcpStream, mut to: &TcpStream| {
        let bytes = std::io::copy(&mut from, &mut to).unwrap();
        to.shutdown(std::net::Shutdown::Write).ok();
        bytes
    };
    let traffic = thread::scope(|scope| {
        let received = scope.spawn(|| relay(&host, &rank));
        [relay(&rank, &host), received.join().unwrap()]
    });
    let joined: Result<Vec<_>> = threads.into_iter().map(|thread| thread.join().unwrap()).collect();
    joined.unwrap();
    traffic
}

#[test]
fn a_rank_sends_the_same_bytes_at_any_size_and_receives_a_few_for_each_rank() {
    for backend in [Backend::Tcp, Backend::Shm] {
        let [small, large] = [4, 12].map(|size| traffic_of_a_rank(size, backend));
        println!("{backend}: {small:?} at 4 ranks, {large:?} at 12");
        assert!(small[0] == large[0] && small[0] < 600);
        assert!(large[1] - small[1] <= (12 - 4) * 64);
    }
}

fn hello_of_the_next_version() -> Vec<u8> {
    [&b"\x10\0\0\0\0allfold"[..], &(WIRE_VERSION + 1).to_le_bytes(), b"more"].concat()
}

#[test]
fn rank_0_names_a_wire_version_that_it_refused() {
    let port = ReservedPort::new();
    let first = start(port.rank(0, 2).timeout(SHORT));
    let _held = port.intrude(&hello_of_the_next_version());
    assert_fails(first.join().unwrap(), &format!("speaks wire version {}", WIRE_VERSION + 1));
}

#[test]
fn another_program_on_the_port_is_reported() {
    for (rank, banner, expected) in [
        (0, b"SSH-2.0\r\n".to_vec(), "Address already in use"),
        (1, b"SSH-2.0\r\n".to_vec(), "is no rank of this job"),
        (1, hello_of_the_next_version(), "Install the same allfold"),
    ] {
        let other = TcpListener::bind("127.0.0.1:0").unwrap();
        let joining =
            start(options().rank(rank, 2).address(other.local_addr().unwrap().to_string()));
        other.accept().unwrap().0.write_all(&banner).unwrap();
        assert_fails(joining.join().unwrap(), expected);
    }
}

#[test]
fn hosts_use_shared_memory_within_and_tcp_between() {
    let mut job = pretend(&[7, 3, 7, 7], options()).unwrap();
    assert!(job.iter().all(|rank| rank.backend == "shm+tcp" && rank.node_of == [0, 1, 0, 0]));
    let links = [1, 2].map(|peer| job[0].transport.link(Peer(peer)).backend);
    assert_eq!(links, ["tcp", "shm"]);
    assert!(!job[1].oversubscribed && job[1].any_oversubscribed == job[0].oversubscribed);
    assert_connected(&mut job);
    assert_eq!(pretend(&[0, 1], options()).unwrap()[0].backend, "tcp");
}

/// `tests/soft-roce` runs this where there are devices.
#[test]
#[cfg(feature = "verbs")]
fn auto_prefers_verbs_between_hosts_if_every_rank_has_it() {
    if crate::describe(Backend::Verbs, &options().resolve().unwrap()).is_empty() {
        return allfold_test_support::skip("there is no RDMA device");
    }
    let mut job = pretend(&[7, 3, 7], options()).unwrap();
    assert!(job.iter().all(|rank| rank.backend == "shm+verbs"));
    assert_eq!([1, 2].map(|peer| job[0].transport.link(Peer(peer)).backend), ["verbs", "shm"]);
    assert_connected(&mut job);
    let without = options().verbs_ports("no_such_device");
    assert_eq!(pretend(&[0, 1], without).unwrap()[0].backend, "tcp");
}

#[test]
fn shared_memory_between_hosts_is_refused() {
    let shm = options().backend(Backend::Shm);
    assert_fails(pretend(&[0, 0, 1], shm), "cannot share memory with rank 2");
}

#[test]
fn a_wrong_interface_lists_the_right_ones() {
    let on = |name| pretend(&[0, 0], options().backend(Backend::Tcp).interface(name));
    assert_fails(on("no-such-thing"), "lo (127.0.0.1)");
    assert_connected(&mut on("lo").unwrap());
}

#[test]
fn absurd_thread_counts_are_refused() {
    for ranks in [0, usize::MAX] {
        assert_fails(
            threads(ranks, &options().resolve_without_environment().unwrap()),
            "1 to 1024",
        );
    }
}

/// Most checks use ranks 0 and 1, so the router runs them with that link on each of its sides.
mod router {
    use allfold_transport_core::conformance::Fixture;

    use super::*;

    /// The hosts of the first ranks. Further ranks repeat them.
    struct Hosts {
        pattern: [u8; 4],
        /// Ranks that a check did not ask for, which make sure that every rank has a router.
        spare: Vec<Joined>,
    }

    fn hosts(pattern: [u8; 4]) -> Hosts {
        Hosts { pattern, spare: Vec::new() }
    }

    impl Fixture for Hosts {
        fn connect(&mut self, ranks: usize) -> Vec<Box<dyn Transport>> {
            let hosts: Vec<_> = self.pattern.into_iter().cycle().take(ranks.max(4)).collect();
            let mut job = pretend(&hosts, options()).unwrap();
            self.spare.extend(job.drain(ranks..));
            job.into_iter().map(|rank| rank.transport).collect()
        }
    }

    mod within_a_host {
        allfold_transport_core::conformance_tests!(super::hosts([0, 0, 1, 1]));
    }

    mod between_hosts {
        allfold_transport_core::conformance_tests!(super::hosts([0, 1, 0, 1]));
    }
}

#[test]
#[cfg(not(feature = "ucx"))]
fn ucx_names_its_feature_where_it_is_not_built() {
    let error = assert_fails(pretend(&[0, 0], options().backend(Backend::Ucx)), "feature `ucx`");
    assert_eq!(error.kind(), ErrorKind::Unavailable);
}
