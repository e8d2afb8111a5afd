//! Verbs on a model of a NIC: offers, receipts, immediates, headers, keys, acks and pooled rings,
//! while queue pairs and ports fail.
#![no_main]

use allfold_backend_verbs::{VerbsConfig, VerbsEndpoint, VerbsTransport, fuzzing};
use allfold_fuzz::pipe::Pipes;
use allfold_fuzz::traffic::{self, FORGER, Model, Step, VICTIM};
use allfold_transport_core::{Peer, Transport};

#[global_allocator]
static ALLOCATOR: allfold_fuzz::Frugal = allfold_fuzz::Frugal;

#[derive(Debug, arbitrary::Arbitrary)]
struct Input {
    ports: [u8; 3],
    has_short_messages: bool,
    steps: Vec<Step<Act>>,
}

#[derive(Debug, arbitrary::Arbitrary)]
enum Act {
    Advance {
        pair: u8,
        requests: u8,
    },
    FailPair {
        rank: u8,
        peer: u8,
        is_second_rail: bool,
        unanswered: u8,
    },
    Flap {
        rank: u8,
        is_second_rail: bool,
    },
    Tick,
    /// Rank 1 writes to rank 0, and notifies it, this many more times.
    Forge {
        kind: u8,
        /// How far it is out of order.
        skip: Option<u8>,
        value: Value,
        written: Written,
        repeats: u8,
    },
}

#[derive(Debug, arbitrary::Arbitrary)]
enum Value {
    Small(u8),
    /// The offset of a frame.
    Aligned(u16),
    Any([u8; 3]),
}

#[derive(Debug, arbitrary::Arbitrary)]
enum Written {
    Nothing,
    Raw(Vec<u8>),
    WireHeader { len: u32, shift: u8, ack: [u8; 2], is_fetched: bool, wants_pooled: bool },
    Rts { len: u16, shift: u8, tag: u8 },
}

impl Written {
    fn bytes(&self) -> Vec<u8> {
        match *self {
            Self::Nothing => Vec::new(),
            Self::Raw(ref bytes) => bytes.clone(),
            Self::WireHeader { len, shift, ack, is_fetched, wants_pooled } => {
                let (len, flags) = (len >> (shift % 32), [is_fetched, wants_pooled].map(u8::from));
                [&[0; 20][..], &len.to_ne_bytes(), &ack, &flags].concat()
            }
            Self::Rts { len, shift, tag } => {
                let words = [u64::from(len) << (shift % 4), tag.into()].map(u64::to_ne_bytes);
                [&[0; 40], words.as_flattened()].concat()
            }
        }
    }
}

struct Nics;

impl Model for Nics {
    type Transport = VerbsTransport;
    type Act = Act;

    fn act(&mut self, ranks: &mut [VerbsTransport], act: &Act) -> bool {
        match act {
            &Act::Advance { pair, requests } => fuzzing::advance_one(pair.into(), requests.into()),
            &Act::FailPair { rank, peer, is_second_rail, unanswered } => {
                let (rank, peer) = (&ranks[usize::from(rank % 3)], Peer(u32::from(peer % 3)));
                fuzzing::fail_pair(rank, peer, is_second_rail.into(), unanswered.into());
            }
            &Act::Flap { rank, is_second_rail } => {
                fuzzing::flap(&ranks[usize::from(rank % 3)], is_second_rail.into());
            }
            Act::Tick => ranks.iter_mut().for_each(|rank| _ = fuzzing::tick(rank)),
            Act::Forge { kind, skip, value, written, repeats } => {
                let value = match *value {
                    Value::Small(value) => value.into(),
                    Value::Aligned(words) => u32::from(words) * 8,
                    Value::Any([a, b, c]) => u32::from_le_bytes([a, b, c % 16, 0]),
                };
                let word = u32::from(skip.unwrap_or(0)) << 24 | u32::from(kind % 10) << 20 | value;
                let victim = &mut ranks[VICTIM.index()];
                let bytes = written.bytes();
                for _ in 0..=repeats.saturating_sub(128) {
                    fuzzing::forge(victim, FORGER, word, &bytes);
                    victim.peek(FORGER, 0);
                }
            }
        }
        matches!(act, Act::Forge { .. })
    }

    fn deliver(&mut self) -> bool {
        fuzzing::advance_all()
    }

    fn pass_time(&mut self, ranks: &mut [VerbsTransport]) -> bool {
        ranks.iter_mut().fold(false, |has_waited, rank| fuzzing::tick(rank) | has_waited)
    }

    fn may_lend(&self, start: *const u8, len: usize) -> bool {
        fuzzing::is_registered(start, len)
    }
}

libfuzzer_sys::fuzz_target!(|input: Input| {
    let open = |ports: u8| {
        let mut config = VerbsConfig::default();
        config.ports = Some(["nic", "soft", "nic,soft"][usize::from(ports % 3)].to_owned());
        config.max_message_bytes = input.has_short_messages.then_some(4096);
        VerbsEndpoint::open(&config).unwrap()
    };
    let (endpoints, oob) = (input.ports.map(open), Pipes::default());
    let offers = endpoints.each_ref().map(VerbsEndpoint::capabilities);
    let ranks = endpoints.into_iter().zip((0..).map(Peer)).map(|(endpoint, me)| {
        let mut transport = endpoint.into_transport(me, &offers, oob.transport(me)).unwrap();
        fuzzing::keep_one_pooled_ring(&mut transport);
        transport
    });
    let is_true = traffic::run(Nics, ranks.collect(), &oob, &input.steps);
    // The window alone must keep a receive ready for every immediate.
    assert!(!(fuzzing::has_lacked_receive() && is_true));
});
