//! Callers that are not of the job get nowhere on its ports, and do not hold it up.

use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::BorrowedFd;
use std::time::Instant;

use allfold::Communicator;
use rustix::net::{getsockname, sockopt};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::leftovers::listing;
use super::{BACKENDS, SECOND, join, reduce, within};
use crate::harness::{TIMEOUT, options};
use crate::job::{Job, free_port, listen, say, supervise};

/// Callers that say all manner of things, and a crowd that says nothing. They stay until dropped.
fn strangers(port: u16) -> Vec<TcpStream> {
    let start = Instant::now();
    let call = || loop {
        match TcpStream::connect(("127.0.0.1", port)) {
            Ok(stream) => break stream,
            Err(error) => assert!(start.elapsed() < TIMEOUT, "{error}"),
        }
        std::thread::sleep(SECOND / 100);
    };
    let noise: Vec<_> = (0..4096).map(|index| crate::cases::hash(0, 0, index) as u8).collect();
    let speeches =
        [&noise[..], b"GET / HTTP/1.1\r\nHost: x\r\n\r\n", &[0xff; 64], &[0; 64], b"allf"];
    let speak = |speech: &[u8]| {
        let mut stream = call();
        stream.write_all(speech).ok();
        stream
    };
    drop(call());
    speeches.into_iter().chain([&b""[..]; 220]).map(speak).collect()
}

pub fn own_ports() -> Vec<u16> {
    let port = |number: String| {
        // SAFETY: the descriptor is only asked about, and one that has closed gives an error.
        let socket = unsafe { BorrowedFd::borrow_raw(number.parse().ok()?) };
        sockopt::socket_acceptconn(socket).ok().filter(|&listens| listens)?;
        let address = SocketAddr::try_from(getsockname(socket).ok()?).ok()?;
        assert!(address.ip().is_loopback(), "a local job listens at {address}");
        Some(address.port())
    };
    listing("/proc/self/fd").into_iter().filter_map(port).collect()
}

#[test]
fn strangers_at_start_up_and_after_it_are_ignored() {
    let rank_code = || {
        if std::env::var("ALLFOLD_TOKEN").unwrap() == "wrong" {
            return drop(Communicator::join(&options().timeout(SECOND)).unwrap_err());
        }
        // Fewer than there are strangers.
        let limit = Rlimit { current: Some(200), ..getrlimit(Resource::Nofile) };
        setrlimit(Resource::Nofile, limit).unwrap();
        let comm = join();
        say(own_ports().iter().map(|port| format!("{port} ")).collect::<String>());
        listen();
        // On TCP, the ranks first dial each other here.
        within(SECOND, || reduce(&comm, 100_000)).unwrap();
    };
    supervise(rank_code, || {
        for backend in BACKENDS {
            let port = free_port();
            let rank = |rank, token| {
                let mut command = Job::local_rank(rank, 2, port);
                command.envs([("ALLFOLD_BACKEND", backend), ("ALLFOLD_TOKEN", token)]);
                command
            };
            let mut job = Job::start([rank(0, "right")]);
            let _early = strangers(port);
            Job::start([rank(1, "wrong")]).finish([0]);
            job.add(rank(1, "right"));
            let ports = within(SECOND, || job.hear(0) + &job.hear(1));
            let ports = ports.split_whitespace().map(|port| port.parse().unwrap());
            let late: Vec<_> = ports.map(strangers).collect();
            assert!(backend != "tcp" || late.len() >= 2);
            job.tell(0..2, "go");
            job.finish(0..2);
        }
    });
}
