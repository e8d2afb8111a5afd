//! Indirect probes: a probe through a third rank, the *relay*. If that is answered while a direct one
//! is not, the link is cut and the rank is alive. A relay that sees the rank end says so instead.
//!
//! This is the ping-req of Das, Gupta and Motivala, "SWIM: Scalable Weakly-consistent Infection-style
//! Process Group Membership Protocol" (2002).

use std::collections::{BTreeMap, BTreeSet};

use allfold_transport_core::{Peer, witnesses};

use super::Action;
use super::peers::PeerLog;
use crate::control::{Control, IndirectProbe, WaitId};

/// For a probe that belongs to no watchdog. No group has this key.
pub(crate) const NO_WAIT: WaitId = WaitId { key: 0, number: 0 };
/// A relay may be frozen or cut off too.
const RELAYS: usize = 3;

pub(super) struct IndirectProbes {
    own: Peer,
    job_size: usize,
    /// The probes that this rank has sent, and that have not been answered.
    unanswered: Vec<IndirectProbe>,
    /// Each rank that this one has probed as a relay, with the ranks that asked.
    relayed: BTreeMap<Peer, BTreeSet<Peer>>,
}

impl IndirectProbes {
    pub fn new(own: Peer, job_size: usize) -> Self {
        Self { own, job_size, unanswered: Vec::new(), relayed: BTreeMap::new() }
    }

    /// Pings `target` through its witnesses, and if those are too few, through the next ranks.
    pub fn send(&mut self, target: Peer, wait: WaitId, peers: &PeerLog) -> Vec<Action> {
        self.unanswered
            .retain(|it| it.wait.key != wait.key || wait == NO_WAIT && it.target != target.0);
        let next =
            (1..self.job_size).map(|step| Peer(((self.own.index() + step) % self.job_size) as u32));
        let relays = witnesses(target, self.job_size).chain(next);
        let probes =
            self.probes((target, peers), wait, relays.filter(|&it| !peers.is_doubtful(it)));
        self.unanswered.extend(&probes);
        probes.into_iter().map(action).collect()
    }

    /// Pings a `target` that may have ended. Other relays might know no more than this rank.
    pub fn ask_witnesses(&self, target: Peer, peers: &PeerLog) -> Vec<Action> {
        let relays = witnesses(target, self.job_size).filter(|&it| !peers.is_doubtful(it));
        self.probes((target, peers), NO_WAIT, relays).into_iter().map(action).collect()
    }

    fn probes(
        &self,
        (target, peers): (Peer, &PeerLog),
        wait: WaitId,
        relays: impl Iterator<Item = Peer>,
    ) -> Vec<IndirectProbe> {
        let is_lost = peers.get(target).is_some_and(|it| it.lost_at.is_some());
        let (asker, target, mut probes) = (self.own.0, target.0, Vec::new());
        for Peer(relay) in relays.filter(|it| ![asker, target].contains(&it.0)) {
            let probe = IndirectProbe { asker, relay, target, wait, is_lost, is_answer: false };
            probes.extend((!probes.contains(&probe)).then_some(probe));
            if probes.len() == RELAYS {
                break;
            }
        }
        probes
    }

    pub fn note_answer(&mut self, answer: &IndirectProbe) {
        self.unanswered.retain(|it| (it.target, it.wait) != (answer.target, answer.wait));
    }

    /// Takes those that a lost `relay` will never answer.
    pub fn take_through(&mut self, relay: Peer) -> Vec<IndirectProbe> {
        self.unanswered.extract_if(.., |it| it.relay == relay.0).collect()
    }

    pub fn note_relayed(&mut self, target: Peer, asker: Peer) {
        self.relayed.entry(target).or_default().insert(asker);
    }

    /// Takes the ranks that have asked this one about `target`.
    pub fn take_askers(&mut self, target: Peer) -> BTreeSet<Peer> {
        self.relayed.remove(&target).unwrap_or_default()
    }

    pub fn forget_group(&mut self, key: u64) {
        self.unanswered.retain(|it| it.wait.group_key() != key);
    }
}

fn action(probe: IndirectProbe) -> Action {
    Action::Send(Peer(probe.relay), Control::IndirectProbe(probe))
}
