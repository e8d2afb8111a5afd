//! What all the features of a rank share: its links, its log of failures, and its completions.

use std::sync::Arc;
use std::time::Duration;

use allfold_collectives::{Datapath, GroupSpec, doublings};
use allfold_transport_core::{Clock, Peer, witnesses};
use rustc_hash::FxHashSet;

use crate::completion::Finished;
use crate::context::Context;
use crate::control::{Control, Failure};
use crate::env::{DeferredLog, Env};
use crate::health::{Activity, FailureLog, TOLD_DIRECTLY};

/// The ranks to pass news on to. Doubling distances reach everyone in a few hops.
fn listeners(rank: usize, ranks: usize, is_first: bool) -> impl Iterator<Item = usize> {
    let distances: Vec<_> = match is_first && ranks <= TOLD_DIRECTLY {
        true => (1..ranks).collect(),
        false => doublings(ranks).collect(),
    };
    distances.into_iter().map(move |distance| (rank + distance) % ranks)
}

pub(crate) struct Services {
    pub datapath: Datapath,
    pub env: Env,
    pub failures: FailureLog,
    pub finished: Finished,
    /// Something has moved or failed since the last progress call, outside one.
    pub is_dirty: bool,
    /// The timeout that the job started with.
    pub job_timeout: Duration,
    clock: Arc<dyn Clock>,
    own: Peer,
    job_size: usize,
    /// The keys of the open groups that have been told why this rank leaves them.
    explained: FxHashSet<u64>,
    /// What this rank says as it leaves, once it has begun to, and the peers that have been told.
    goodbye: Option<(Option<Control>, FxHashSet<Peer>)>,
}

impl Services {
    pub fn new(datapath: Datapath, env: Env, clock: Arc<dyn Clock>, world: &GroupSpec) -> Self {
        let (own, job_size) = (world.peer(world.rank), world.topology.ranks);
        let failures = FailureLog::new(clock.clone(), job_size);
        Self {
            datapath,
            env,
            failures,
            finished: Vec::new(),
            is_dirty: false,
            job_timeout: world.timeout,
            clock,
            own,
            job_size,
            explained: FxHashSet::default(),
            goodbye: None,
        }
    }

    pub fn own(&self) -> Peer {
        self.own
    }

    /// The peer after the job's last rank.
    pub fn aggregator(&self) -> Peer {
        Peer(self.job_size as u32)
    }

    /// For rare events. The checks of deadlines are given the time.
    pub fn now(&self) -> Duration {
        self.clock.now()
    }

    #[inline(always)]
    pub fn context<'a>(&'a mut self, group: &'a GroupSpec) -> Context<'a> {
        let Self { datapath, env, failures, finished, .. } = self;
        Context { datapath, env, group, failures, finished }
    }

    /// Logs `message` once the engine is unlocked.
    pub fn warn(&mut self, message: String) {
        self.finished.push((DeferredLog::to(&self.env.warn, message), Ok(())));
    }

    /// Queues a control message, unless a peer has named a rank that does not exist.
    pub fn send(&mut self, peer: Peer, message: &Control) {
        if peer != self.own && peer.index() < self.job_size {
            self.datapath.channels.send_control(peer, &message.encode());
        }
    }

    /// Starts `message` on its way to all of `group`, or passes it on.
    pub fn spread(&mut self, group: &GroupSpec, message: &Control, is_first: bool) {
        let channels = &mut self.datapath.channels;
        // The peers that this rank exchanges data with get the message before they can see it go.
        let mut peers = channels.peers_of(group.key);
        peers.extend(channels.peers_of(group.message_key()));
        peers
            .extend(listeners(group.rank, group.topology.ranks, is_first).map(|it| group.peer(it)));
        peers.sort_unstable();
        peers.dedup();
        let message = message.encode();
        peers.into_iter().for_each(|peer| channels.send_control(peer, &message));
    }

    /// Logs a group's failure. If that starts a cascade, the ranks outside the group are told too.
    pub fn spread_in_job(&mut self, failure: &Failure, group_size: Option<usize>, is_first: bool) {
        if self.failures.note(failure) && group_size != Some(self.job_size) {
            let message = Control::FailureInJob(failure.clone());
            for rank in listeners(self.own.index(), self.job_size, is_first) {
                self.send(Peer(rank as u32), &message);
            }
        }
    }

    /// Tells a group's ranks why this rank is about to close it, if a failure may be the reason.
    /// They might otherwise blame this rank: a failure notice can arrive after the close message,
    /// and a failed send or receive causes no notice at all.
    pub fn explain_leaving(&mut self, group: &GroupSpec, activity: Activity) {
        if let Some(failure) = self.failures.reason_to_leave(activity).cloned()
            && self.explained.insert(group.key)
        {
            self.spread(group, &Control::Leaving { key: group.key, failure }, true);
        }
    }

    pub fn forget_group(&mut self, key: u64) {
        self.explained.remove(&key);
        self.failures.peers.forget_group(key);
    }

    /// Tells the ranks that will see this one leave the job that it was not killed, and why it leaves
    /// the `groups` that it still has. Each is told once.
    pub fn say_goodbye<'a>(
        &mut self,
        groups: impl Iterator<Item = (&'a GroupSpec, Activity)> + Clone,
    ) {
        if self.goodbye.is_none() {
            groups.clone().for_each(|(group, activity)| self.explain_leaving(group, activity));
            let goodbye = self.failures.goodbye(groups.map(|(_, activity)| activity));
            self.goodbye = Some((goodbye.map(Control::Goodbye), FxHashSet::default()));
        }
        if let Some((Some(message), told)) = &mut self.goodbye {
            let peers = self.datapath.channels.peers().chain(witnesses(self.own, self.job_size));
            let untold = Vec::from_iter(peers.filter(|&peer| told.insert(peer)));
            let message = message.clone();
            untold.into_iter().for_each(|peer| self.send(peer, &message));
        }
    }

    /// As [`Transport::shun`](allfold_transport_core::Transport::shun).
    pub fn shun(&mut self, peer: Peer) {
        self.datapath.channels.transport().shun(peer);
        self.failures.peers.note_shunned(peer);
    }
}
