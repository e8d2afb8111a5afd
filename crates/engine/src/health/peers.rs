//! What is known of each peer whose link is down or has ended, and of why it left.

use std::collections::BTreeMap;
use std::time::Duration;

use allfold_transport_core::Peer;

use crate::control::{Failure, Goodbye};

/// A link that its transport is trying to restore.
pub(super) struct Outage {
    pub since: Duration,
    pub cause: String,
    /// Since when nothing has listened at the peer's address, with no proof to come of its end.
    pub refused_at: Option<Duration>,
    pub is_logged: bool,
}

/// Why a peer is taken to have ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum End {
    /// This rank has had proof, or one of the peer's witnesses has.
    Proven,
    /// It refuses connections, and no witness can be asked.
    Presumed,
}

#[derive(Default)]
pub(super) struct Record {
    pub outage: Option<Outage>,
    /// When its link ended.
    pub lost_at: Option<Duration>,
    pub end: Option<End>,
    pub goodbye: Option<Goodbye>,
    /// Its link has ended, and it may not have known of that link, and so said no goodbye.
    pub is_stranger: bool,
    /// Its witnesses have been asked for that goodbye.
    is_asked_about: bool,
    /// It has been heard of through a third rank, since its link last worked.
    pub is_alive: bool,
    /// This rank may have gone on without it.
    pub is_shunned: bool,
    /// Why it has said that it leaves the groups with these keys.
    pub reasons_to_leave: BTreeMap<u64, Failure>,
    /// A message has waited to learn why its link ended.
    has_delayed: bool,
    /// It is among the casualties.
    is_listed: bool,
}

impl Record {
    /// Whether its link has ended before its work was done.
    pub fn is_casualty(&self) -> bool {
        self.lost_at.is_some()
            && self.end != Some(End::Presumed)
            && self.goodbye != Some(Goodbye::Done)
    }
}

/// A link that has ended, while its far end may be alive. Messages wait for the answer.
struct UnexplainedLoss {
    peer: Peer,
    until: Duration,
    is_asked: bool,
}

#[derive(Default)]
pub(crate) struct PeerLog {
    records: BTreeMap<Peer, Record>,
    /// The peers that have an outage.
    interrupted: Vec<Peer>,
    /// The peers that were lost before their work was done, or have given a reason to leave a group.
    casualties: Vec<Peer>,
    unexplained: Vec<UnexplainedLoss>,
    /// The strangers whose witnesses should be asked.
    pub(super) to_ask_about: Vec<Peer>,
}

impl PeerLog {
    pub(super) fn get(&self, peer: Peer) -> Option<&Record> {
        self.records.get(&peer)
    }

    pub(super) fn entry(&mut self, peer: Peer) -> &mut Record {
        self.records.entry(peer).or_default()
    }

    pub(super) fn outage(&self, peer: Peer) -> Option<&Outage> {
        self.get(peer)?.outage.as_ref()
    }

    pub(super) fn interrupted(&self) -> &[Peer] {
        &self.interrupted
    }

    /// Whether a link is down that this rank still needs, and whose peer may be waiting for it.
    pub fn awaits_a_link(&self) -> bool {
        let is_awaited = |it: &Record| !it.is_shunned && it.end.is_none() && it.goodbye.is_none();
        self.interrupted.iter().filter_map(|&peer| self.get(peer)).any(is_awaited)
    }

    /// Whether a message to `peer` would probably not arrive.
    pub fn is_doubtful(&self, peer: Peer) -> bool {
        self.get(peer)
            .is_some_and(|it| it.is_shunned || it.lost_at.is_some() || it.outage.is_some())
    }

    pub(super) fn casualties(&self) -> &[Peer] {
        &self.casualties
    }

    pub(super) fn note_outage(&mut self, peer: Peer, cause: String, now: Duration) -> &mut Outage {
        let record = self.records.entry(peer).or_default();
        record.outage.get_or_insert_with(|| {
            self.interrupted.push(peer);
            record.is_alive = false;
            Outage { since: now, cause, refused_at: None, is_logged: false }
        })
    }

    pub(super) fn end_outage(&mut self, peer: Peer) -> Option<Outage> {
        self.interrupted.retain(|&other| other != peer);
        self.entry(peer).outage.take()
    }

    pub(super) fn note_loss(&mut self, peer: Peer, has_proof: bool, now: Duration) {
        self.end_outage(peer);
        let record = self.records.entry(peer).or_default();
        record.lost_at = Some(now);
        record.end = (has_proof || record.goodbye.is_some()).then_some(End::Proven).or(record.end);
        if record.is_casualty() {
            self.list_casualty(peer);
        }
    }

    /// Whether a casualty is sure to be one. If not, its witnesses are asked.
    pub fn confirm_casualty(&mut self, peer: Peer) -> bool {
        let record = self.records.entry(peer).or_default();
        if record.is_stranger && !std::mem::replace(&mut record.is_asked_about, true) {
            self.to_ask_about.push(peer);
        }
        !record.is_stranger
    }

    fn list_casualty(&mut self, peer: Peer) {
        if !std::mem::replace(&mut self.entry(peer).is_listed, true) {
            self.casualties.push(peer);
        }
    }

    /// `peer` has said through a third rank that its link to this one has ended.
    pub(super) fn note_outlived_link(&mut self, peer: Peer) {
        self.entry(peer).is_alive = true;
    }

    /// `peer` has answered through a third rank.
    pub(super) fn note_alive(&mut self, peer: Peer) {
        let record = self.entry(peer);
        record.is_alive |=
            record.outage.is_some() || record.lost_at.is_some() && record.end.is_none();
    }

    pub fn note_goodbye(&mut self, peer: Peer, goodbye: Goodbye) {
        self.entry(peer).goodbye = Some(goodbye);
    }

    pub fn note_leaving(&mut self, key: u64, peer: Peer, failure: Failure) {
        self.entry(peer).reasons_to_leave.insert(key, failure);
        self.list_casualty(peer);
    }

    pub fn note_shunned(&mut self, peer: Peer) {
        self.entry(peer).is_shunned = true;
    }

    pub fn forget_group(&mut self, key: u64) {
        self.records.values_mut().for_each(|record| _ = record.reasons_to_leave.remove(&key));
    }

    /// Whether a message should wait to learn why the link to `peer` has ended. The first such wait
    /// lasts `until` then, and no later one lasts longer.
    pub(super) fn delay_for(&mut self, peer: Peer, until: Duration) -> bool {
        let record = self.entry(peer);
        // Without a loss, the engine has yet to read the news.
        if record.lost_at.is_none() {
            return true;
        }
        if !std::mem::replace(&mut record.has_delayed, true) {
            self.unexplained.push(UnexplainedLoss { peer, until, is_asked: false });
        }
        self.is_unexplained(peer)
    }

    pub(super) fn is_unexplained(&self, peer: Peer) -> bool {
        self.unexplained.iter().any(|loss| loss.peer == peer)
    }

    /// An unexplained loss that no third rank has been asked about. It counts as asked after this.
    pub(super) fn next_to_probe(&mut self) -> Option<Peer> {
        let loss = self.unexplained.iter_mut().find(|loss| !loss.is_asked)?;
        loss.is_asked = true;
        Some(loss.peer)
    }

    /// Gives up on the losses that have gone unexplained for long enough. Returns the next deadline.
    pub(super) fn expire_unexplained(&mut self, now: Duration) -> Option<Duration> {
        let wake_at = self.unexplained.iter().map(|loss| loss.until.max(now)).min();
        self.unexplained.retain(|loss| loss.until > now);
        wake_at
    }
}
