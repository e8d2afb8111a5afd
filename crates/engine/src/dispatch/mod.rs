//! The [`Engine`]: it owns each feature's state, and hands each event to the features that it is for.
//! It decides nothing itself, never waits, and starts no thread.
//!
//! | File | Events |
//! |---|---|
//! | `calls.rs` | The program makes a call, and progress calls move it. |
//! | `streams.rs` | A call on GPU memory is made, captured or replayed. |
//! | `news.rs` | A peer sends a control message or a frame, or is lost. |
//! | `timers.rs` | Time passes while calls cannot move. |
//! | `lifecycle.rs` | A group opens, fails or closes, or the rank leaves. |
//! | `shrink.rs` | A failed group gets its successor. |
//! | `view.rs` | The failure detector reads the state of the calls, or asks for an action. |

mod calls;
mod lifecycle;
mod news;
mod shrink;
mod streams;
mod timers;
mod view;

use std::sync::Arc;
use std::time::Duration;

use allfold_collectives::{Datapath, GroupSpec};
use allfold_transport_core::{Channels, Clock};

pub use self::shrink::Shrunk;
use crate::control::EarlyMessages;
use crate::env::Env;
use crate::group::{Group, Groups};
use crate::group_id::GroupId;
use crate::health::Detector;
use crate::membership::Membership;
use crate::mismatch::MismatchFinder;
use crate::p2p::Matchers;
use crate::replay::Replays;
use crate::rma::Heaps;
use crate::services::Services;
use crate::stream::{Checks, Looks, StreamHolds};

/// All of one rank's groups on one transport.
pub(crate) struct Engine {
    /// First, so that the transport is dropped before the memory that it has registered.
    services: Services,
    groups: Groups,
    matchers: Matchers,
    heaps: Heaps,
    holds: StreamHolds,
    checks: Checks,
    looks: Looks,
    replays: Replays,
    detector: Detector,
    mismatches: MismatchFinder,
    membership: Membership,
    early: EarlyMessages,
    /// The groups that wait for other ranks' histories or votes.
    awaiting_answers: Vec<GroupId>,
    /// How many calls have been made.
    calls_made: u64,
    /// Since when frames have lain at the heads of their links with nothing moving.
    parked_since: Option<Duration>,
}

impl Engine {
    /// An engine, and the group of all ranks.
    pub fn new(
        datapath: Datapath,
        env: Env,
        clock: Arc<dyn Clock>,
        world: GroupSpec,
    ) -> (Self, GroupId) {
        let mut engine = Self {
            services: Services::new(datapath, env, clock, &world),
            groups: Groups::default(),
            matchers: Matchers::default(),
            heaps: Heaps::default(),
            holds: StreamHolds::default(),
            checks: Checks::default(),
            looks: Looks::default(),
            replays: Replays::default(),
            detector: Detector::new(world.peer(world.rank), world.topology.ranks),
            mismatches: MismatchFinder::default(),
            membership: Membership::default(),
            early: EarlyMessages::default(),
            awaiting_answers: Vec::new(),
            calls_made: 0,
            parked_since: None,
        };
        let world = engine.open(world);
        (engine, world)
    }

    #[inline]
    pub fn services(&mut self) -> &mut Services {
        &mut self.services
    }

    #[inline]
    pub fn channels(&mut self) -> &mut Channels {
        &mut self.services.datapath.channels
    }

    #[inline]
    pub fn group(&self, id: GroupId) -> &Group {
        &self.groups[id]
    }

    #[inline]
    pub fn calls_made(&self) -> u64 {
        self.calls_made
    }

    /// Whether any call is in flight.
    #[inline]
    pub fn is_busy(&self) -> bool {
        !self.groups.busy().is_empty() || self.is_busy_beside_groups()
    }

    /// Whether any call is in flight that is worth a core.
    pub fn needs_attention(&self) -> bool {
        self.groups.busy().iter().any(|&id| !self.groups[id].is_unattended())
            || self.is_busy_beside_groups()
    }

    #[inline]
    fn is_busy_beside_groups(&self) -> bool {
        !self.matchers.busy().is_empty()
            || !self.heaps.busy().is_empty()
            || self.holds.are_holding()
            || self.checks.are_waiting()
    }

    /// Whether some thread must make progress calls even while the program makes none.
    #[inline]
    pub fn has_work(&self) -> bool {
        self.is_busy() || self.services.datapath.channels.has_backlog()
    }

    /// Whether peers' one-sided calls, or a graph, may need this engine at any moment.
    #[inline]
    pub fn is_on_call(&self) -> bool {
        self.heaps.is_rma_target() || self.replays.may_hold_streams()
    }

    /// How long a rank that leaves should wait for a link that is down, if it has a reason to.
    pub fn outage_timeout(&self) -> Option<Duration> {
        let failures = &self.services.failures;
        (failures.peers.awaits_a_link() && !failures.are_recent())
            .then_some(self.services.job_timeout)
    }

    /// Whether a peer may never take what this rank has yet to send.
    pub fn has_failures(&self) -> bool {
        self.services.failures.are_recent() || self.groups.has_failures()
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.groups.ids().into_iter().for_each(|id| self.retire_connection(id));
        self.holds.leave_peers(self.services.datapath.channels.transport());
        self.heaps.revoke_closed(self.services.datapath.channels.transport());
    }
}
