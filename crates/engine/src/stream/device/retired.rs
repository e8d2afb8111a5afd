//! The connection of a group that has failed or ended, until no kernel of any rank can use it.
//!
//! A rank holds two bits in each peer's flags. It clears both once its kernels have ended. If it must go
//! before then, it clears only that for slots, and the peer never uses that memory again.

use std::sync::Arc;
use std::time::Duration;

use allfold_collectives::GroupSpec;
use allfold_gpu_core::device::State;
use allfold_transport_core::{Channels, Transport};

use super::{Connection, DeviceLinks, LOOK_PERIOD};
use crate::stream::access::Area;
use crate::stream::launch::LONGEST_PAUSE;

/// The kernel of a process that has ended is stopped a little later.
pub(in crate::stream) const HOLD_FOR_LOST: Duration = Duration::from_millis(100);

pub(in crate::stream) struct Retired {
    pub spec: GroupSpec,
    pub connection: Connection,
    /// The ranks that have been seen to be lost, and when the last was.
    lost: (u16, Duration),
    /// Since when a kernel has been running.
    pub running_since: Option<Duration>,
}

impl Retired {
    pub fn new(spec: &GroupSpec, connection: Connection) -> Self {
        connection.flags.iter().for_each(|flags| flags.close());
        connection.links.tell(|control| control.is_stopped = true);
        Self { spec: spec.clone(), connection, lost: Default::default(), running_since: None }
    }

    /// A rank whose kernel keeps one of this rank's from ending.
    pub fn accessor(&self) -> Option<usize> {
        let halted = self.connection.links.reports().filter(|it| it.state == State::Halted);
        let inside = halted.fold(0, |all, it| all | it.ranks) & !self.lost.0;
        (inside != 0).then(|| inside.trailing_zeros() as usize)
    }

    /// Tells the kernels who is lost. Returns when to come back, while any may run.
    pub fn check(&mut self, channels: &mut Channels, now: Duration) -> Option<Duration> {
        let is_lost = |&rank: &usize| channels.is_lost(self.spec.peer(rank));
        let lost = (0..self.spec.topology.ranks).filter(is_lost).map(|rank| 1 << rank).sum();
        if lost != self.lost.0 {
            self.lost = (lost, now);
        }
        let links = self.connection.links.clone();
        if now >= self.lost.1 + HOLD_FOR_LOST {
            links.tell(|control| control.lost = lost);
        }
        let (started, ended) = links.progress();
        self.running_since = (started > ended).then(|| self.running_since.unwrap_or(now));
        if links.is_idle() {
            self.leave(channels.transport());
            return None;
        }
        Some(now + if started > ended { LONGEST_PAUSE } else { LOOK_PERIOD })
    }

    /// Tells the peers whether this rank's kernels have ended, which is the last that they hear.
    pub fn leave(&mut self, transport: &mut dyn Transport) {
        let is_idle = self.connection.links.is_idle();
        for peer in self.connection.peers.drain(..) {
            let [slots, windows] = peer.access;
            if is_idle {
                windows.end(transport);
            } else {
                std::mem::forget(peer._memory);
            }
            slots.end(transport);
        }
    }

    /// Whether no kernel of any rank can use it any more, or nothing will tell.
    pub fn is_over(&self) -> bool {
        let lost = self.connection.links.board().control().lost;
        self.connection.links.is_idle()
            && self.connection.peers.is_empty()
            && self.accessors(Area::Slots) & !lost == 0
    }

    pub fn into_links(self) -> Arc<DeviceLinks> {
        self.connection.links.clone()
    }

    fn accessors(&self, area: Area) -> u16 {
        let flags = self.connection.flags.iter();
        flags.flat_map(|it| it.accessors(&self.spec, &[area])).map(|rank| 1 << rank).sum()
    }
}

impl Drop for Retired {
    fn drop(&mut self) {
        let links = &self.connection.links;
        let dead = self.accessors(Area::Slots) & links.board().control().lost;
        if self.accessors(Area::Windows) & !dead != 0 {
            links.chunk().abandon();
        }
        if !links.is_idle() {
            links.tell(|control| control.is_released = true);
            std::mem::forget((links.clone(), std::mem::take(&mut self.connection.unfinished)));
        }
    }
}
