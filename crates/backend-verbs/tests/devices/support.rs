//! Jobs within one process, and the machine's switch.

use std::process::Command;
use std::time::{Duration, Instant};

use allfold_backend_verbs::{MAX_PAYLOAD, VerbsConfig, VerbsEndpoint};
use allfold_transport_core::conformance::Fixture;
use allfold_transport_core::{Event, Header, Peer, Post, Span, Ticket, Transport};

/// Even and odd ranks have different devices, so that their packets cross the switch.
#[derive(Clone, Copy)]
pub struct Setup {
    pub ports: [&'static str; 2],
    pub max_message_bytes: Option<usize>,
    pub ack_timeout: Option<Duration>,
}

pub const ONE_RAIL: Setup =
    Setup { ports: ["rxe0", "rxe1"], max_message_bytes: None, ack_timeout: None };
pub const TWO_RAILS: Setup = Setup { ports: ["rxe0,rxe1", "rxe2:1,rxe3:1"], ..ONE_RAIL };

pub struct Ports(pub Setup);

impl Fixture for Ports {
    fn connect(&mut self, ranks: usize) -> Vec<Box<dyn Transport>> {
        assert!(std::env::var_os("IN_SOFT_ROCE").is_some(), "run this through tests/soft-roce");
        let open = |rank: usize| {
            let mut config = VerbsConfig::default();
            config.ports = Some(self.0.ports[rank % 2].to_owned());
            config.max_message_bytes = self.0.max_message_bytes;
            config.ack_timeout = self.0.ack_timeout;
            VerbsEndpoint::open(&config).unwrap()
        };
        crate::common::join((0..ranks).map(open).collect())
    }
}

pub struct Rank {
    pub transport: Box<dyn Transport>,
    pub events: Vec<Event>,
}

impl Rank {
    pub fn loss(&self) -> Option<(Peer, &str)> {
        self.events.iter().find_map(|event| match event {
            Event::Lost { peer, cause, .. } => Some((*peer, cause.as_str())),
            _ => None,
        })
    }

    pub fn has_freed(&self, ticket: Ticket) -> bool {
        self.events.contains(&Event::SourceFree(ticket))
    }

    /// Registers `len` bytes for good, and returns them with their key.
    pub fn register(&mut self, len: usize) -> (&'static mut [u8], Vec<u8>) {
        let memory = vec![0u8; len + 64].leak();
        let skip = memory.as_ptr().align_offset(64);
        let memory = &mut memory[skip..][..len];
        // SAFETY: the memory is never freed.
        let key = unsafe { self.transport.rdma().unwrap().register(Span::from(&*memory), None) };
        (memory, key.unwrap())
    }
}

pub fn job(setup: Setup, ranks: usize) -> Vec<Rank> {
    let transports = Ports(setup).connect(ranks).into_iter();
    transports.map(|transport| Rank { transport, events: Vec::new() }).collect()
}

/// Polls every rank until `attempt` succeeds.
#[track_caller]
pub fn until<T>(job: &mut [Rank], mut attempt: impl FnMut(&mut [Rank]) -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        if let Some(outcome) = attempt(job) {
            return outcome;
        }
        assert!(Instant::now() < deadline, "{:?}", job.iter().map(Rank::loss).collect::<Vec<_>>());
        for rank in job.iter_mut() {
            rank.transport.poll(&mut rank.events);
            rank.events.retain(|event| !matches!(event, Event::Readable(_)));
        }
    }
}

pub fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251 + len) as u8).collect()
}

/// `payload` must last until the frame has been taken.
pub fn send(job: &mut [Rank], from: usize, to: usize, payload: &[u8]) -> Post {
    until(job, |job| {
        // SAFETY: see above.
        let post = unsafe {
            job[from].transport.send(Peer(to as u32), &Header::default(), payload.into())
        };
        Some(post).filter(|&post| post != Post::TryAgain)
    })
}

/// Requires the oldest frame to be `payload`, and leaves it lent.
pub fn expect(job: &mut [Rank], from: usize, to: usize, payload: &[u8]) {
    let frame = until(job, |job| job[to].transport.peek(Peer(from as u32), 0));
    // SAFETY: the frame has not been released.
    assert!(unsafe { std::slice::from_raw_parts(frame.payload.as_ptr(), frame.len) } == payload);
}

pub fn deliver(job: &mut [Rank], from: usize, to: usize, len: usize) {
    let payload = pattern(len);
    assert_eq!(send(job, from, to, &payload), Post::Done);
    expect(job, from, to, &payload);
    job[to].transport.release(Peer(from as u32));
}

/// Has rank 0 of [`TWO_RAILS`] send long frames, until a part of one has gone over `rail`.
pub fn use_rail(job: &mut [Rank], rail: usize) {
    let [before, _] = sent_by(rail);
    until(job, |job| {
        deliver(job, 0, 1, MAX_PAYLOAD);
        (sent_by(rail)[0] - before >= MAX_PAYLOAD / 2).then_some(())
    });
}

/// Runs a command on the switch, and another when it is dropped.
pub struct Fault(&'static str);

impl Fault {
    pub fn inject(command: &str, remedy: &'static str) -> Self {
        assert!(std::env::var_os("IN_SOFT_ROCE").is_some(), "run this through tests/soft-roce");
        shell(command);
        Self(remedy)
    }
}

impl Drop for Fault {
    fn drop(&mut self) {
        shell(self.0);
    }
}

pub fn shell(line: &str) -> String {
    let output = Command::new("sh").args(["-ec", line]).output().unwrap();
    assert!(output.status.success(), "{line}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// The bytes and the packets that a device has sent to the switch.
pub fn sent_by(device: usize) -> [usize; 2] {
    ["bytes", "packets"].map(|unit| {
        let path = format!("/sys/class/net/sw{device}/statistics/rx_{unit}");
        std::fs::read_to_string(path).unwrap().trim().parse().unwrap()
    })
}
