//! The engine: all of one rank's groups on one transport. It never waits and starts no thread.

mod failure;
mod groups;
mod mail;
mod stalls;

use std::sync::Arc;
use std::time::Duration;

use allfold_transport_core::{News, Result};

pub use self::groups::GroupId;
use self::groups::Groups;
pub(crate) use self::stalls::WATCH_AFTER;
use crate::call::Completion;
use crate::execute::Machine;
use crate::group::{Finished, Group, Turn};
use crate::request::Request;
use crate::spec::GroupSpec;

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

impl Host {
    /// A rank of `group`, as errors name it.
    pub(crate) fn describe(&self, group: &GroupSpec, rank: usize) -> String {
        let peer = group.peer(rank).index();
        let in_job = (peer != rank).then(|| format!("rank {peer} of the job"));
        let details: Vec<_> = in_job.into_iter().chain(self.members.get(peer).cloned()).collect();
        match details.is_empty() {
            true => format!("rank {rank}"),
            false => format!("rank {rank} ({})", details.join(", ")),
        }
    }
}

pub(crate) struct Engine {
    pub machine: Machine,
    pub host: Host,
    groups: Groups,
    /// The groups that have calls.
    busy: Vec<GroupId>,
    /// The groups whose mailboxes need turns.
    mailing: Vec<GroupId>,
    /// Something has moved or failed outside a turn, since the last one.
    stirred: bool,
    pub finished: Finished,
    /// Counts the calls that have been made.
    pub activity: u64,
    /// Since when frames have been parked with nothing moving.
    parked_since: Option<Duration>,
}

impl Engine {
    pub fn new(machine: Machine, host: Host, world: GroupSpec) -> (Self, GroupId) {
        let mut engine = Self {
            machine,
            host,
            groups: Groups::default(),
            busy: Vec::with_capacity(4),
            mailing: Vec::new(),
            stirred: false,
            finished: Vec::new(),
            activity: 0,
            parked_since: None,
        };
        let world = engine.open(world);
        (engine, world)
    }

    #[inline]
    pub fn group(&self, id: GroupId) -> &Group {
        &self.groups[id].group
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        !self.busy.is_empty() || !self.mailing.is_empty()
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
            && unsafe { self.groups[id].group.try_now(request, &mut self.machine, &self.host) }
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
        let group = &mut self.groups[id].group;
        let was_busy = group.is_busy();
        // SAFETY: the caller's promise is the group's.
        let sequence = unsafe { group.submit(request, completion) }?;
        if !was_busy {
            self.busy.push(id);
        }
        self.activity += 1;
        Ok(sequence)
    }

    /// Gives every busy group a turn. Returns whether anything moved.
    #[inline]
    pub fn advance(&mut self) -> bool {
        let mut moved = false;
        let mut next = 0;
        while let Some(&id) = self.busy.get(next) {
            let group = &mut self.groups[id].group;
            match group.take_turn(&mut self.machine, &self.host, &mut self.finished) {
                Turn::Stalled => {}
                Turn::Progressed => {
                    (moved, self.parked_since) = (true, None);
                    if !group.is_busy() {
                        self.busy.swap_remove(next);
                        self.free_if_closed(id);
                        continue;
                    }
                }
                Turn::Mismatch(rank) => return self.fail(id, self.mismatch(id, rank)),
                Turn::Failed(error) => return self.fail(id, error),
            }
            next += 1;
        }
        if !self.mailing.is_empty() && self.advance_mail() {
            (moved, self.parked_since) = (true, None);
        }
        if self.machine.channels.tend(!moved) {
            self.read_news();
            moved = true;
        }
        std::mem::take(&mut self.stirred) || moved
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
        self.poll();
        if self.advance() {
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

    #[inline(never)]
    fn read_news(&mut self) {
        while let Some(news) = self.machine.channels.next_news() {
            match news {
                News::Control(peer, message) => self.hear_notice(peer, &message),
                News::Arrival(key, peer) => self.hear_arrival(key, peer),
                News::Lost(_) => {}
            }
        }
    }
}
