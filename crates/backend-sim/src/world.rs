//! The handle to a simulated cluster: its lock, clock, timers, faults and trace.

use std::mem;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use allfold_transport_core::{Clock, Peer};

use crate::network::{Network, TimerId};
use crate::time::{VirtualClock, nanos};
use crate::{Fabric, Fault, Mutex, Noise, TraceEvent, Traffic};

/// A simulated cluster. Clones are handles to the same one.
///
/// Time moves only in [`step`](Self::step) and in a [`Runner`](crate::Runner). A run repeats
/// exactly as long as one thread at a time makes the calls, in the same order.
#[derive(Clone)]
pub struct World(Arc<Shared>);

struct Shared {
    ranks: usize,
    fabric: Fabric,
    clock: Arc<VirtualClock>,
    network: Mutex<Network>,
}

impl World {
    /// A world at time zero, in which `seed` decides all that `noise` leaves open.
    ///
    /// # Panics
    ///
    /// If `fabric` has a zero rate or count, or a `max_payload` that is no multiple of 64.
    pub fn new(ranks: usize, fabric: Fabric, noise: Noise, seed: u64) -> Self {
        fabric.validate().unwrap_or_else(|error| panic!("{error}"));
        let network = Network::new(ranks, fabric.clone(), noise, seed);
        let clock = network.clock.clone();
        Self(Arc::new(Shared { ranks, fabric, clock, network: Mutex::new(network) }))
    }

    /// From now on, frames take their time but carry no data. See
    /// [`Transport::dummy_payload`](allfold_transport_core::Transport::dummy_payload).
    ///
    /// # Panics
    ///
    /// If the world has noise.
    pub fn drop_payloads(&self) {
        let Fabric { within_node, between_nodes, .. } = self.fabric();
        self.with(|network| {
            assert!(network.noise == Noise::NONE, "noise reads and copies payloads");
            network.pool.make_blank(within_node.max_payload.max(between_nodes.max_payload));
        });
    }

    /// Whether frames still carry data.
    pub fn has_payloads(&self) -> bool {
        self.with(|network| network.pool.blank().is_none())
    }

    /// How many ranks the world has.
    pub fn ranks(&self) -> usize {
        self.0.ranks
    }

    /// The ranks, and after them the switch if the fabric has one.
    pub(crate) fn peers(&self) -> usize {
        self.0.ranks + usize::from(self.0.fabric.switch.is_some())
    }

    /// The cluster's description.
    pub fn fabric(&self) -> &Fabric {
        &self.0.fabric
    }

    /// Schedules a fault. Only a [`Runner`](crate::Runner) stops the tasks of a rank.
    ///
    /// # Panics
    ///
    /// If the fault fails [`Fault::validate`].
    pub fn add_fault(&self, fault: Fault) {
        fault.validate(self.peers()).unwrap_or_else(|error| panic!("{error}"));
        self.with(|network| network.schedule_fault(fault));
    }

    /// When each fault began, if it has, in the order in which they were added.
    pub fn fault_times(&self) -> Vec<Option<Duration>> {
        self.with(|network| network.faults.iter().map(|fault| fault.began).collect())
    }

    /// Whether a fault has stopped the code of `rank` for good.
    pub fn has_stopped(&self, rank: usize) -> bool {
        self.with(|network| network.has_stopped(Peer(rank as u32)))
    }

    /// Whether a fault has killed `process`. One that restarts in its place has another number.
    pub fn has_crashed(&self, process: usize) -> bool {
        self.with(|network| network.ranks[process].is_killed)
    }

    /// A clock that shows virtual time.
    pub fn clock(&self) -> Arc<dyn Clock> {
        self.0.clock.clone()
    }

    /// The virtual time since the world began.
    pub fn now(&self) -> Duration {
        self.0.clock.now()
    }

    /// Finishes once [`now`](Self::now) reaches `deadline`. Dropping the future cancels its timer.
    pub fn sleep_until(
        &self,
        deadline: Duration,
    ) -> impl Future<Output = ()> + Send + Unpin + use<> {
        Sleep { world: self.clone(), deadline_ns: nanos(deadline), timer: None }
    }

    /// Wakes `waker` at `deadline`, or in the next step if that has passed.
    pub fn wake_at(&self, deadline: Duration, waker: Waker) {
        self.with(|network| network.set_timer(nanos(deadline), waker));
    }

    /// Jumps to the next moment at which anything is due, and runs its events. False if none is.
    pub fn step(&self) -> bool {
        self.with(|network| {
            network.next_due_ns().map(|due_ns| network.advance_to(due_ns)).is_some()
        })
    }

    /// A hash of every [`TraceEvent`] so far, recorded or not. Payloads are not part of it.
    pub fn trace_digest(&self) -> u64 {
        self.with(|network| network.trace.digest)
    }

    /// Keeps events from now on, for [`take_trace`](Self::take_trace).
    pub fn record_trace(&self) {
        self.with(|network| _ = network.trace.recorded.get_or_insert_default());
    }

    /// The events that were recorded since the last call.
    pub fn take_trace(&self) -> Vec<TraceEvent> {
        self.with(|network| network.trace.recorded.as_mut().map(mem::take).unwrap_or_default())
    }

    /// What `rank` has sent so far, in all its jobs.
    pub fn traffic(&self, rank: usize) -> Traffic {
        self.with(|network| network.ranks[rank].traffic)
    }

    /// Runs `action` under the lock, and wakes the wakers that it collected after unlocking.
    #[inline]
    pub(crate) fn with<T>(&self, action: impl FnOnce(&mut Network) -> T) -> T {
        // A broken contract panics under the lock, and the unwinding then drops transports.
        let mut network = self.0.network.lock();
        let result = action(&mut network);
        if !network.woken.is_empty() {
            let woken = mem::take(&mut network.woken);
            drop(network);
            woken.into_iter().for_each(Waker::wake);
        }
        result
    }
}

struct Sleep {
    world: World,
    deadline_ns: u64,
    timer: Option<TimerId>,
}

impl Future for Sleep {
    type Output = ();

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        let Self { world, deadline_ns, timer } = self.get_mut();
        if world.0.clock.now_ns() >= *deadline_ns {
            return Poll::Ready(());
        }
        let waker = context.waker().clone();
        let _replaced = world.with(|network| match *timer {
            Some(id) => network.timers.insert(id, waker),
            None => {
                *timer = Some(network.set_timer(*deadline_ns, waker));
                None
            }
        });
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        if let Some(id) = self.timer {
            drop(self.world.with(|network| network.timers.remove(&id)));
        }
    }
}
