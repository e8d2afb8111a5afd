//! The engine: all of one rank's groups on one transport. It never waits and starts no thread.

use std::sync::Arc;
use std::time::Duration;

use allfold_transport_core::{Error, ErrorKind, News, Peer, Result};

use crate::algorithms::doublings;
use crate::call::Completion;
use crate::control::Notice;
use crate::execute::Machine;
use crate::group::{Finished, Group, Turn};
use crate::request::Request;
use crate::spec::GroupSpec;

/// How long frames may sit at the head of a link while nothing moves. They hide control messages
/// and hold their sender's slots, but a frame that is left there is read without a copy.
const PARKING_LIMIT: Duration = Duration::from_millis(10);

/// What a rank knows of its own machine and of its job.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Host {
    /// Where each rank of the job runs, as errors say it. Empty if that is not known.
    pub members: Arc<[String]>,
    /// This host has more ranks than cores, so a waiting rank must not spin.
    pub crowded: bool,
    /// This rank's share of the last-level cache. A call with more data writes past the cache.
    pub cache_bytes: usize,
    /// This rank has allocated a region, so its buffers may be shared.
    pub(crate) has_regions: bool,
}

impl Default for Host {
    fn default() -> Self {
        Self { members: Arc::new([]), crowded: false, cache_bytes: 16 << 20, has_regions: false }
    }
}

/// Names a group to its [`Driver`](crate::Driver).
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct GroupId(usize);

pub(crate) struct Engine {
    pub machine: Machine,
    pub host: Host,
    groups: Vec<Group>,
    /// The groups that have calls.
    busy: Vec<usize>,
    pub finished: Finished,
    /// Counts the calls that have been made.
    pub activity: u64,
    /// Since when frames have been parked with nothing moving.
    parked_since: Option<Duration>,
}

impl Engine {
    pub fn new(machine: Machine, host: Host, world: GroupSpec) -> (Self, GroupId) {
        let engine = Self {
            machine,
            host,
            groups: vec![Group::new(world)],
            busy: Vec::with_capacity(4),
            finished: Vec::new(),
            activity: 0,
            parked_since: None,
        };
        (engine, GroupId(0))
    }

    #[inline]
    pub fn group(&self, id: GroupId) -> &Group {
        &self.groups[id.0]
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        !self.busy.is_empty()
    }

    /// As [`Group::try_now`], if no other call needs turns meanwhile.
    ///
    /// # Safety
    ///
    /// As for `submit`.
    #[inline]
    pub unsafe fn try_now(&mut self, id: GroupId, request: &Request) -> bool {
        self.activity += 1;
        self.parked_since = None;
        // SAFETY: the caller's promise is the group's.
        !self.is_busy()
            && unsafe { self.groups[id.0].try_now(request, &mut self.machine, &self.host) }
    }

    /// Queues a call, and returns its number in the group.
    ///
    /// # Safety
    ///
    /// The request's buffers are valid, and used by nothing else, until the call has ended.
    #[inline]
    pub unsafe fn submit(
        &mut self,
        id: GroupId,
        request: Request,
        completion: Option<Arc<dyn Completion>>,
    ) -> Result<u64> {
        let group = &mut self.groups[id.0];
        let was_busy = group.is_busy();
        // SAFETY: the caller's promise is the group's.
        let sequence = unsafe { group.submit(request, completion) }?;
        if !was_busy {
            self.busy.push(id.0);
        }
        self.activity += 1;
        Ok(sequence)
    }

    /// Gives every busy group a turn. Returns whether anything moved.
    #[inline]
    pub fn advance(&mut self) -> bool {
        let mut moved = false;
        let mut next = 0;
        while let Some(&index) = self.busy.get(next) {
            let group = &mut self.groups[index];
            match group.take_turn(&mut self.machine, &self.host, &mut self.finished) {
                Turn::Stalled => {}
                Turn::Progressed => {
                    (moved, self.parked_since) = (true, None);
                    if !group.is_busy() {
                        self.busy.swap_remove(next);
                        continue;
                    }
                }
                Turn::Mismatch(rank) => return self.fail(index, self.mismatch(index, rank)),
                Turn::Failed(error) => return self.fail(index, error),
            }
            next += 1;
        }
        if self.machine.channels.tend(!moved) {
            self.read_news();
            return true;
        }
        moved
    }

    /// Polls the transport, and acts on what peers have said.
    pub fn poll(&mut self) {
        self.machine.channels.poll();
        self.read_news();
        self.machine.channels.flush();
    }

    /// Polls, and deals with calls that still cannot move. Returns when to come back, which is
    /// `now` if there may be work at once.
    pub fn settle(&mut self, now: Duration, about_to_sleep: bool) -> Option<Duration> {
        let was_busy = self.busy.len();
        self.poll();
        if self.advance() || self.busy.len() != was_busy {
            return Some(now);
        }
        self.machine.channels.flush();
        self.check_stalls(now, about_to_sleep)
    }

    /// For a closing rank: whether all that it sent would arrive if it ended now.
    pub fn is_drained(&mut self) -> bool {
        self.poll();
        // A peer that closes at the same time may need room for its own last frames.
        self.machine.channels.unpark();
        self.machine.channels.is_drained()
    }

    fn check_stalls(&mut self, now: Duration, about_to_sleep: bool) -> Option<Duration> {
        let mut come_back = self.check_parking(now, about_to_sleep);
        for &index in &self.busy {
            let group = &mut self.groups[index];
            let Some(awaited) = group.awaited else { continue };
            let peer = self.machine.channels.peer(awaited);
            let deadline =
                group.stalled_since.get_or_insert(now).saturating_add(group.spec.timeout);
            let (rank, timeout) = (group.spec.rank_of(peer), group.spec.timeout);
            let failure = if let Some(cause) = self.machine.channels.loss(peer) {
                let who = self.describe(rank, peer);
                Error::new(ErrorKind::PeerLost, format!("{who} was lost: {cause}."))
            } else if now >= deadline {
                let who = self.describe(rank, peer);
                Error::new(ErrorKind::Deadline, format!("{who} kept it waiting for {timeout:?}."))
            } else {
                come_back = Some(come_back.map_or(deadline, |sooner| sooner.min(deadline)));
                continue;
            };
            self.fail(index, failure.blaming([rank]));
            return Some(now);
        }
        come_back
    }

    fn check_parking(&mut self, now: Duration, about_to_sleep: bool) -> Option<Duration> {
        let channels = &mut self.machine.channels;
        if !channels.has_parked_frames() {
            self.parked_since = None;
            return None;
        }
        let due = *self.parked_since.get_or_insert(now) + PARKING_LIMIT;
        // Two ranks that each wait for room would otherwise wait for each other.
        if now < due && !(about_to_sleep && channels.is_congested()) {
            return Some(due);
        }
        channels.unpark();
        self.parked_since = None;
        Some(now)
    }

    #[inline(never)]
    fn read_news(&mut self) {
        while let Some(news) = self.machine.channels.next_news() {
            let News::Control(peer, message) = news else { continue };
            let Some(notice) = Notice::decode(&message) else {
                self.machine
                    .channels
                    .transport()
                    .abort(peer, "it sent a malformed control message");
                continue;
            };
            let named = |group: &Group| group.spec.key == notice.group_key;
            if let Some(index) = self.groups.iter().position(named) {
                self.fail(index, notice.failure);
            }
        }
    }

    /// Fails a group, and passes the cause on so that its other ranks blame the same. Returns
    /// whether that changed anything.
    #[cold]
    fn fail(&mut self, index: usize, failure: Error) -> bool {
        let group = &mut self.groups[index];
        if group.has_failed() {
            return false;
        }
        let channels = &mut self.machine.channels;
        let notice = Notice { group_key: group.spec.key, failure };
        let (rank, ranks) = (group.spec.rank, group.spec.topology.ranks);
        // Those it exchanges data with hear it before they can see this rank go. The doubling
        // distances reach all the rest in a few hops.
        let mut listeners = channels.peers_of(group.spec.key);
        listeners
            .extend(doublings(ranks).map(|distance| group.spec.peer((rank + distance) % ranks)));
        listeners.sort_unstable();
        listeners.dedup();
        for peer in listeners {
            channels.send_control(peer, notice.encode());
        }
        group.fail(notice.failure, channels, &mut self.finished);
        channels.flush();
        self.busy.retain(|&busy| busy != index);
        true
    }

    /// Fails every group, because this rank is going away with calls in flight.
    pub fn abandon(&mut self, why: &str) {
        for index in 0..self.groups.len() {
            let spec = &self.groups[index].spec;
            let (rank, who) = (spec.rank, self.describe(spec.rank, spec.peer(spec.rank)));
            let failure = Error::new(ErrorKind::PeerLost, format!("{who} was lost: {why}."));
            self.fail(index, failure.blaming([rank]));
        }
    }

    #[cold]
    fn mismatch(&self, index: usize, rank: usize) -> Error {
        let group = &self.groups[index];
        let who = self.describe(rank, group.spec.peer(rank));
        let call = group.current_call().map(ToString::to_string).unwrap_or_default();
        let message = format!(
            "{who} made a different call where rank {} called {call}. \
             Every rank must make the same calls in the same order.",
            group.spec.rank
        );
        Error::new(ErrorKind::Mismatch, message).blaming([rank])
    }

    fn describe(&self, rank: usize, peer: Peer) -> String {
        match self.host.members.get(peer.index()) {
            Some(member) => format!("rank {rank} ({member})"),
            None => format!("rank {rank}"),
        }
    }
}
