//! Ranks on the model, and what they have reported. Every event is checked against those before it.

use std::collections::{BTreeMap, BTreeSet};

use allfold_transport_core::{Event, Header, Peer, Post, Ticket, Transport};

use super::oob::Oob;
use crate::handshake::Phase;
use crate::ibv::model::Fabric;
use crate::{VerbsConfig, VerbsEndpoint, VerbsTransport};

pub fn peer(rank: usize) -> Peer {
    Peer(rank as u32)
}

pub struct Rank {
    pub transport: VerbsTransport,
    /// All but `Readable` and `SourceFree`.
    pub events: Vec<Event>,
    pub freed: Vec<Ticket>,
    /// The `is_refused` of each link that is interrupted.
    pub interrupted: BTreeMap<Peer, bool>,
    /// The ports and rails that it has reported as down.
    pub down: BTreeSet<String>,
    pub lost: BTreeMap<Peer, String>,
}

impl Rank {
    pub fn poll(&mut self) {
        let mut events = Vec::new();
        self.transport.poll(&mut events);
        for event in events {
            let is_news = match event.clone() {
                Event::Readable(_) => continue,
                Event::SourceFree(ticket) => {
                    self.freed.push(ticket);
                    continue;
                }
                Event::Interrupted { peer, is_refused, .. } => {
                    self.interrupted.insert(peer, is_refused) < Some(is_refused)
                        && !self.lost.contains_key(&peer)
                        && peer != self.transport.me
                }
                Event::Resumed(peer) => self.interrupted.remove(&peer).is_some(),
                Event::Lost { peer, cause, .. } => self.lost.insert(peer, cause).is_none(),
                Event::Notice(text) => match text.split_once(" is down") {
                    Some((what, _)) => self.down.insert(what.to_owned()),
                    None => self.down.remove(text.strip_suffix(" is back").unwrap()),
                },
                _ => false,
            };
            assert!(is_news, "{event:?} follows {:#?}", self.events);
            self.events.push(event);
        }
    }

    /// The number of the model's device for `rail`.
    pub fn device(&self, rail: usize) -> u32 {
        self.transport.shared.rails[rail].device.0
    }

    pub fn queue_pair(&self, to: usize, rail: usize) -> Option<u32> {
        self.transport.links.find(peer(to))?.connections.queue_pair(rail)
    }

    pub fn has_all_rails_to(&self, to: usize) -> bool {
        let connections = &self.transport.links.find(peer(to)).unwrap().connections;
        connections.handshakes().all(|it| it.phase() == Phase::Up)
    }
}

pub struct Job {
    pub ranks: Vec<Rank>,
    pub oob: Oob,
    pub is_oob_out: bool,
}

impl Job {
    /// A rank for each list of `ports`.
    pub fn new(ports: &[&str], max_message_bytes: Option<usize>) -> Self {
        let open = |ports: &&str| {
            let ports = Some((*ports).to_owned());
            let config = VerbsConfig { ports, max_message_bytes, ..VerbsConfig::default() };
            VerbsEndpoint::open(&config).unwrap()
        };
        let (endpoints, oob) = (Vec::from_iter(ports.iter().map(open)), Oob::default());
        let capabilities = Vec::from_iter(endpoints.iter().map(VerbsEndpoint::capabilities));
        let join = |(endpoint, me): (VerbsEndpoint, Peer)| Rank {
            transport: endpoint.into_transport(me, &capabilities, oob.transport(me)).unwrap(),
            events: Vec::new(),
            freed: Vec::new(),
            interrupted: BTreeMap::new(),
            down: BTreeSet::new(),
            lost: BTreeMap::new(),
        };
        let ranks = endpoints.into_iter().zip((0..).map(Peer)).map(join).collect();
        Self { ranks, oob, is_oob_out: false }
    }

    /// The same, once rank 0 has sent each of the others a frame.
    pub fn warm(ports: &[&str]) -> Self {
        let mut job = Self::new(ports, None);
        (1..ports.len()).for_each(|to| job.deliver(0, to, 8));
        job
    }

    pub fn set_port(&mut self, rank: usize, rail: usize, is_up: bool) {
        Fabric::with(|fabric| fabric.set_port(self.ranks[rank].device(rail), is_up));
    }

    pub fn set_cable(&mut self, rank: usize, rail: usize, is_in: bool) {
        Fabric::with(|fabric| fabric.nic(self.ranks[rank].device(rail)).is_cut = !is_in);
    }

    /// Delivers what is on its way.
    pub fn carry(&mut self) {
        if !self.is_oob_out {
            self.oob.network().deliver_all();
        }
        Fabric::with(|fabric| {
            fabric.busy_pairs().into_iter().for_each(|pair| while fabric.advance(pair) {});
        });
    }

    pub fn step(&mut self) {
        self.carry();
        self.ranks.iter_mut().for_each(Rank::poll);
    }

    /// Runs all that needs no timer.
    pub fn settle(&mut self) {
        (0..12).for_each(|_| self.step());
    }

    /// Returns whether a rank still waited for the last of them.
    pub fn pass_ticks(&mut self, ticks: usize) -> bool {
        self.settle();
        (0..ticks).fold(true, |_, _| {
            let waiting = self.ranks.iter_mut().filter_map(|it| it.transport.tick().then_some(()));
            let has_waited = waiting.count() > 0;
            self.settle();
            has_waited
        })
    }

    /// Sends a frame from memory that is not registered, and returns whether there was room.
    pub fn send(&mut self, from: usize, to: usize, len: usize) -> bool {
        let payload = vec![len as u8; len];
        let transport = &mut self.ranks[from].transport;
        // SAFETY: memory that is not registered is copied during the call.
        unsafe { transport.send(peer(to), &Header::default(), payload[..].into()) == Post::Done }
    }

    /// The length of the next frame, if it has come.
    pub fn take(&mut self, from: usize, to: usize) -> Option<usize> {
        let transport = &mut self.ranks[to].transport;
        let frame = transport.peek(peer(from), 0)?;
        // SAFETY: the frame is lent until its release.
        let payload = unsafe { std::slice::from_raw_parts(frame.payload.as_ptr(), frame.len) };
        assert!(payload.iter().all(|&byte| byte == frame.len as u8));
        transport.release(peer(from));
        Some(frame.len)
    }

    #[track_caller]
    pub fn deliver(&mut self, from: usize, to: usize, len: usize) {
        if !self.send(from, to, len) {
            self.settle();
            assert!(self.send(from, to, len));
        }
        self.settle();
        assert_eq!(self.take(from, to), Some(len));
    }

    /// What a rank has reported since this was last asked, in short.
    pub fn news(&mut self, rank: usize) -> Vec<String> {
        let describe = |event| match event {
            Event::Interrupted { peer, cause, is_refused } => {
                format!(
                    "{} {}: {cause}",
                    if is_refused { "refused" } else { "interrupted" },
                    peer.0
                )
            }
            Event::Resumed(peer) => format!("resumed {}", peer.0),
            Event::Lost { peer, cause, hung_up } => {
                format!("{} {}: {cause}", if hung_up { "hung up" } else { "lost" }, peer.0)
            }
            Event::Notice(text) => text,
            other => panic!("{other:?}"),
        };
        self.ranks[rank].events.drain(..).map(describe).collect()
    }
}
