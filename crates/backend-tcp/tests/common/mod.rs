//! Ranks on loopback, all driven by the test's own thread.
#![allow(dead_code, reason = "each test program uses its own part")]

pub mod proxy;

use std::io::{ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream};
use std::task::Waker;
use std::time::{Duration, Instant};

use allfold_backend_tcp::handshake::{Handshake, Member, Purpose, Terms};
use allfold_backend_tcp::{TcpEndpoint, TcpTransport};
use allfold_transport_core::{Arm, Event, Header, JobKey, Peer, Post, Transport};
use rustix::event::{PollFd, PollFlags, Timespec};

pub const KEY: JobKey = JobKey([7; 32]);
pub const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

pub fn bind(address: IpAddr) -> (TcpEndpoint, SocketAddr) {
    let endpoint = TcpEndpoint::bind(address).unwrap();
    let address = SocketAddr::new(address, endpoint.port());
    (endpoint, address)
}

pub fn job(address: IpAddr, size: usize) -> (Vec<TcpTransport>, Vec<SocketAddr>) {
    let (endpoints, addresses): (Vec<_>, Vec<_>) = (0..size).map(|_| bind(address)).unzip();
    let transports = endpoints.into_iter().zip(0..).map(|(endpoint, rank)| {
        let addresses = addresses.clone();
        let lookup = Box::new(move |peer: Peer| vec![addresses[peer.index()]]);
        endpoint.into_transport(Peer(rank), size, KEY, lookup).unwrap()
    });
    (transports.collect(), addresses)
}

/// Rank `me` of two, which looks for the other at `candidates`.
pub fn rank(me: u32, key: JobKey, candidates: &[SocketAddr]) -> (TcpTransport, SocketAddr) {
    let (endpoint, address) = bind(LOOPBACK);
    let candidates = candidates.to_vec();
    let lookup = Box::new(move |_| candidates.clone());
    (endpoint.into_transport(Peer(me), 2, key, lookup).unwrap(), address)
}

pub fn until<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(30);
    loop {
        if let Some(outcome) = attempt() {
            return outcome;
        }
        assert!(Instant::now() < deadline, "gave up waiting");
        std::thread::sleep(Duration::from_micros(200));
    }
}

/// Polls, and gives what has happened to the links.
pub fn news(transport: &mut TcpTransport) -> Vec<Event> {
    let mut events = Vec::new();
    transport.poll(&mut events);
    events.retain(|event| !matches!(event, Event::Readable(_)));
    events
}

/// Polls, and gives the cause if a link was lost.
pub fn poll(transport: &mut TcpTransport) -> Option<String> {
    news(transport).into_iter().find_map(|event| match event {
        Event::Lost { cause, .. } => Some(cause),
        _ => None,
    })
}

/// Arms, sleeps for at most `limit`, and says whether the rank was woken.
pub fn sleep(transport: &mut TcpTransport, limit: Duration) -> bool {
    transport.arm(Waker::noop()) == Arm::WorkPending || {
        let descriptor = transport.descriptor().unwrap();
        let limit = Timespec::try_from(limit).unwrap();
        rustix::event::poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&limit)) == Ok(1)
    }
}

pub fn send(transport: &mut TcpTransport, to: u32, payload: &[u8]) -> bool {
    // SAFETY: `payload` is borrowed until a pending send is quiesced below.
    let post = unsafe { transport.send(Peer(to), &Header::default(), payload.into()) };
    if let Post::Pending(ticket) = post {
        transport.quiesce(ticket);
    }
    post != Post::TryAgain
}

pub fn take(transport: &mut TcpTransport, from: u32) -> Option<Vec<u8>> {
    let frame = transport.peek(Peer(from), 0)?;
    // SAFETY: the transport lends the payload until the release below.
    let payload = unsafe { std::slice::from_raw_parts(frame.payload.as_ptr(), frame.len) }.to_vec();
    transport.release(Peer(from));
    Some(payload)
}

/// Sends a frame from rank 0 to rank 1. Only rank 0 dials.
pub fn deliver(zero: &mut TcpTransport, one: &mut TcpTransport) {
    until(|| {
        assert_eq!((poll(zero), poll(one)), (None, None));
        send(zero, 1, b"hello").then_some(())
    });
    assert_eq!(until(|| take(one, 0)), b"hello");
}

pub fn call(address: SocketAddr) -> TcpStream {
    let stream = TcpStream::connect(address).unwrap();
    stream.set_nonblocking(true).unwrap();
    stream
}

/// Whether the far end has hung up. What it sent is discarded.
pub fn is_closed(mut stream: &TcpStream) -> bool {
    !stream.read_to_end(&mut Vec::new()).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
}

/// Joins rank 1 as rank 0, over a data connection and a lifeline that the test writes to itself.
pub fn join(one: &mut TcpTransport, address: SocketAddr) -> [TcpStream; 2] {
    let [mut data, lifeline] =
        [Purpose::Data, Purpose::Lifeline].map(|purpose| prove(one, address, purpose, 1).unwrap());
    data.write_all(&0u64.to_le_bytes()).unwrap();
    [data, lifeline]
}

/// A connection to rank 1 as rank 0, unless it hangs up.
pub fn prove(
    one: &mut TcpTransport,
    address: SocketAddr,
    purpose: Purpose,
    serial: u64,
) -> Option<TcpStream> {
    let mut stream = call(address);
    let dialler_port = stream.local_addr().unwrap().port();
    let terms = Terms { purpose, serial, is_shunning: false, dialler_port };
    let mut handshake =
        Handshake::dial(Member { me: Peer(0), size: 2, key: KEY }, Peer(1), terms, [1; 32]);
    let is_accepted = until(|| {
        stream.write_all(&std::mem::take(handshake.output())).unwrap();
        assert_eq!(poll(one), None);
        let mut bytes = vec![0; handshake.wanted()];
        match stream.read(&mut bytes) {
            Ok(0) => return Some(false),
            count => handshake.receive(&bytes[..count.unwrap_or(0)]).unwrap(),
        }
        handshake.peer().map(|_| true)
    });
    is_accepted.then_some(stream)
}
