//! Agreements on ordered links that a seed makes slow, with ranks and links that fail on cue.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use allfold_collectives::mix;

use super::super::{Agreement, Links, Message, Outcome, Output, Presence, Successor, Wish};

pub const TIMEOUT: Duration = Duration::from_secs(20);
/// How long one message takes, if the seed does not hold it up.
const HOP: Duration = Duration::from_micros(100);

#[derive(Debug, Clone)]
pub enum Event {
    Begin(usize, Wish),
    /// What it has sent last may be lost.
    Kill(usize),
    /// It closes the group, and all that it has sent arrives.
    Close(usize),
    Freeze(usize),
    Thaw(usize),
    /// The link goes silent.
    Cut(usize, usize),
    /// The link ends, and both ends know.
    Break(usize, usize),
    /// All cuts heal.
    Heal,
}

#[derive(Debug, Clone, Copy)]
pub enum When {
    AtMs(u64),
    /// When this many messages have arrived in all.
    AfterMessages(u64),
}

enum Packet {
    Message(Message),
    End(Presence),
}

#[derive(Default)]
pub struct Rank {
    agreement: Agreement,
    known: BTreeMap<usize, Presence>,
    shuns: BTreeSet<usize>,
    wake_at: Option<Duration>,
    pub is_frozen: bool,
    pub is_gone: bool,
    /// How each attempt has ended, and when.
    pub outcomes: Vec<(Outcome, Duration)>,
    /// How many attempts it starts after one that found no quorum.
    pub retries: usize,
    wish: Wish,
}

impl Links for BTreeMap<usize, Presence> {
    fn presence(&mut self, rank: usize) -> Presence {
        self.get(&rank).copied().unwrap_or(Presence::Unknown)
    }

    fn lost(&self) -> Vec<usize> {
        self.keys().copied().collect()
    }
}

#[derive(Default)]
pub struct Model {
    pub ranks: Vec<Rank>,
    links: BTreeMap<(usize, usize), VecDeque<Packet>>,
    cuts: BTreeSet<(usize, usize)>,
    script: Vec<(When, Event)>,
    now: Duration,
    seed: u64,
    pub delivered: u64,
    /// The ranks that have led.
    pub leaders: BTreeSet<usize>,
    pub refusals: u64,
}

impl Model {
    pub fn new(ranks: usize, seed: u64) -> Self {
        let rank = |rank| Rank { agreement: Agreement::new(rank, ranks), ..Rank::default() };
        Self { ranks: (0..ranks).map(rank).collect(), seed, ..Self::default() }
    }

    pub fn below(&mut self, bound: usize) -> usize {
        self.seed = mix(self.seed.wrapping_add(1));
        (self.seed % bound as u64) as usize
    }

    pub fn add(&mut self, when: When, event: Event) -> &mut Self {
        self.script.push((when, event));
        self
    }

    /// Every successor that any rank has been given.
    pub fn successors(&self) -> Vec<&Successor> {
        let mut all = Vec::from_iter(self.ranks.iter().filter_map(|it| it.agreement.successor()));
        all.dedup();
        all
    }

    /// Runs until nothing more can happen.
    pub fn run(&mut self) -> &mut Self {
        loop {
            while let Some(due) = self.script.iter().position(|&(when, _)| self.is_due(when)) {
                let (_, event) = self.script.remove(due);
                self.apply(event);
            }
            (0..self.ranks.len()).for_each(|rank| self.advance(rank));
            let can_move = |&(from, to): &(usize, usize)| {
                !self.ranks[to].is_frozen && !self.cuts.contains(&(from.min(to), from.max(to)))
            };
            let busy = Vec::from_iter(self.links.keys().copied().filter(can_move));
            if !busy.is_empty() {
                self.now += HOP;
                busy.into_iter().for_each(|link| self.deliver(link));
                continue;
            }
            let timers = self.ranks.iter().filter(|it| !it.is_frozen).filter_map(|it| it.wake_at);
            let cues = self.script.iter().filter_map(|(when, _)| match when {
                &When::AtMs(ms) => Some(Duration::from_millis(ms)),
                When::AfterMessages(_) => None,
            });
            let Some(next) = timers.chain(cues).min() else { return self };
            assert!(next > self.now && next < 100 * TIMEOUT, "it spins or never ends");
            self.now = next;
        }
    }

    fn is_due(&self, when: When) -> bool {
        match when {
            When::AtMs(ms) => Duration::from_millis(ms) <= self.now,
            When::AfterMessages(count) => count <= self.delivered,
        }
    }

    fn apply(&mut self, event: Event) {
        match event {
            Event::Begin(rank, wish) => {
                let rank = &mut self.ranks[rank];
                rank.agreement.begin(wish.clone(), self.now);
                (rank.wish, rank.wake_at) = (wish, Some(self.now).filter(|_| !rank.is_gone));
            }
            Event::Kill(rank) | Event::Close(rank) if !self.ranks[rank].is_gone => {
                (self.ranks[rank].is_gone, self.ranks[rank].wake_at) = (true, None);
                for to in (0..self.ranks.len()).filter(|&to| to != rank) {
                    let is_killed = matches!(event, Event::Kill(_));
                    let lost = if is_killed { self.below(4) } else { 0 };
                    let has_proof = !(is_killed && self.ranks[rank].shuns.contains(&to));
                    let link = self.links.entry((rank, to)).or_default();
                    link.truncate(link.len().saturating_sub(lost));
                    link.push_back(Packet::End(if has_proof {
                        Presence::Gone
                    } else {
                        Presence::OutOfReach
                    }));
                }
            }
            Event::Kill(_) | Event::Close(_) => {}
            Event::Freeze(rank) => self.ranks[rank].is_frozen = true,
            Event::Thaw(rank) => {
                self.ranks[rank].is_frozen = false;
                self.ranks[rank].agreement.restart_clock(self.now);
            }
            Event::Cut(one, other) => _ = self.cuts.insert((one.min(other), one.max(other))),
            Event::Break(one, other) => {
                for (rank, peer) in [(one, other), (other, one)] {
                    self.receive(rank, peer, Packet::End(Presence::OutOfReach));
                }
            }
            Event::Heal => self.cuts.clear(),
        }
    }

    fn deliver(&mut self, link @ (from, to): (usize, usize)) {
        if self.below(3) > 0 {
            let packet = self.links.get_mut(&link).and_then(VecDeque::pop_front);
            self.links.retain(|&other, packets| other != link || !packets.is_empty());
            self.receive(to, from, packet.expect("an empty link is removed"));
        }
    }

    fn receive(&mut self, to: usize, from: usize, packet: Packet) {
        let rank = &mut self.ranks[to];
        if rank.is_gone || rank.known.contains_key(&from) {
            return;
        }
        rank.wake_at = rank.wake_at.map(|_| self.now);
        match packet {
            Packet::End(presence) => _ = rank.known.insert(from, presence),
            Packet::Message(message) => {
                self.delivered += 1;
                self.refusals += u64::from(matches!(message, Message::Refusal(_)));
                self.leaders.extend((message == Message::ReportRequest).then_some(from));
                rank.agreement.handle(from, message, self.now);
                self.carry_out(to);
            }
        }
    }

    /// A rank runs only when it has news or has asked to, so a missing deadline shows.
    fn advance(&mut self, number: usize) {
        let rank = &mut self.ranks[number];
        while !rank.is_frozen && rank.wake_at.take_if(|time| *time <= self.now).is_some() {
            match rank.agreement.advance(&mut rank.known, self.now).expect("it has begun") {
                Err(wake_at) => {
                    assert!(wake_at > self.now);
                    rank.wake_at = Some(wake_at);
                }
                Ok(outcome) => {
                    rank.outcomes.push((outcome, self.now));
                    if matches!(outcome, Outcome::NoQuorum(_))
                        && rank.outcomes.len() <= rank.retries
                    {
                        rank.agreement.begin(rank.wish.clone(), self.now);
                        rank.wake_at = Some(self.now);
                    }
                }
            }
        }
        self.carry_out(number);
    }

    fn carry_out(&mut self, from: usize) {
        for output in self.ranks[from].agreement.take_outputs() {
            match output {
                Output::Shun(rank) => _ = self.ranks[from].shuns.insert(rank),
                Output::Send(to, _) if to == from || self.ranks[from].is_gone => {}
                Output::Send(to, message) => {
                    self.links.entry((from, to)).or_default().push_back(Packet::Message(message))
                }
            }
        }
    }
}
