//! Starts and heals faults, and answers what the active ones forbid.

use std::mem;
use std::time::Duration;

use allfold_transport_core::{Event, Header, Peer, witnesses};

use super::jobs::Identity;
use super::link::EndpointId;
use super::{Action, Carrier, Network, Rank, Status, TransportId};
use crate::fault::FaultKind::*;
use crate::fault::Trigger;
use crate::time::nanos;
use crate::{Fault, TraceKind};

pub struct ScheduledFault {
    fault: Fault,
    pub began: Option<Duration>,
    is_active: bool,
}

/// Whether the active faults let a task run.
pub enum TaskState {
    Runnable,
    Delayed(Duration),
    Suspended,
    Killed,
}

impl Network {
    pub fn schedule_fault(&mut self, fault: Fault) {
        let (index, rank, trigger) = (self.faults.len(), fault.rank, fault.trigger);
        self.faults.push(ScheduledFault { fault, began: None, is_active: false });
        match trigger {
            Trigger::At(time) if nanos(time) > self.clock.now_ns() => {
                self.event_queue.schedule(nanos(time), Action::Trigger(index));
            }
            Trigger::AfterFrames(frames @ 1..) => {
                let state = &mut self.ranks[rank];
                state.frame_triggers.push((state.traffic.frames.saturating_add(frames), index));
            }
            _ => self.begin(index),
        }
    }

    /// Begins the faults that waited for the frame that `rank` has just sent.
    #[inline]
    pub(super) fn fire_frame_triggers(&mut self, rank: Peer) {
        let Rank { traffic, frame_triggers, .. } = &mut self.ranks[rank.index()];
        let due: Vec<_> = frame_triggers.extract_if(.., |it| it.0 == traffic.frames).collect();
        due.into_iter().for_each(|(_, index)| self.begin(index));
    }

    pub(super) fn begin(&mut self, index: usize) {
        let now_ns = self.clock.now_ns();
        let scheduled = &mut self.faults[index];
        (scheduled.began, scheduled.is_active) = (Some(Duration::from_nanos(now_ns)), true);
        let Fault { rank, kind, duration, .. } = scheduled.fault.clone();
        let rank = Peer(rank as u32);
        self.record(TraceKind::FaultBegan, rank, rank, index, Header::default());
        if let Some(duration) = duration {
            self.event_queue.schedule(now_ns.saturating_add(nanos(duration)), Action::Heal(index));
        }
        match kind {
            Crash => self.all_of(rank).into_iter().for_each(|rank| self.crash(rank)),
            BreakLink(peer) => {
                for near in self.links_between(rank, peer) {
                    self.break_link(near, index, "its connection was reset");
                }
            }
            _ => {}
        }
    }

    pub(super) fn heal(&mut self, index: usize) {
        self.faults[index].is_active = false;
        let rank = Peer(self.faults[index].fault.rank as u32);
        self.record(TraceKind::FaultHealed, rank, rank, index, Header::default());
        match self.faults[index].fault.kind {
            BreakLink(peer) | RefuseConnection(peer) => {
                let ends = self.links_between(rank, peer).into_iter().flat_map(|it| [it, it.far()]);
                ends.for_each(|id| self.end_outage(id, index));
            }
            Crash if self.active_on(rank).all(|fault| fault.kind != Crash) => self.restart(rank),
            _ => {}
        }
        // Actions that another fault still blocks are deferred again.
        for action in mem::take(&mut self.deferred) {
            self.dispatch(action);
        }
        for rank in self.all_of(rank) {
            for transport in Carrier::ALL.map(|carrier| TransportId(rank, carrier)) {
                let polls = self.state(transport).polls;
                self.notify_room(transport, polls);
            }
            self.wake_tasks(rank);
        }
    }

    /// The links in all jobs between two first ranks, by their endpoints at `rank`.
    fn links_between(&self, rank: Peer, peer: usize) -> Vec<EndpointId> {
        let own = self.all_of(rank).into_iter().flat_map(|it| &self.ranks[it.index()].endpoints);
        own.copied().filter(|&near| self.links[near].firsts.1.index() == peer).collect()
    }

    fn crash(&mut self, rank: Peer) {
        let Identity { job_start, job_size, .. } = self.ranks[rank.index()].identity;
        // Links are made on first use here, but a real rank has these from the start.
        if self.in_job(rank).0 < job_size && !self.has_ended(rank) {
            for witness in witnesses(self.in_job(rank), job_size as usize) {
                self.endpoint(rank, Peer(job_start + witness.0));
            }
        }
        self.ranks[rank.index()].is_killed = true;
        for near in self.ranks[rank.index()].endpoints.clone() {
            let far = &mut self.links[near.far()];
            let in_flight = (far.inbox.len() - far.arrived) as u64;
            let delivered = self.rng.below(in_flight + 1) as usize;
            far.first_dropped.get_or_insert(far.number(far.arrived + delivered));
        }
        // Its task may be in the middle of a poll, and still write to the slots that it claimed.
        let wakers = self.close_links(rank);
        self.woken.extend(wakers.into_iter().flatten());
        self.wake_tasks(rank);
    }

    fn wake_tasks(&mut self, rank: Peer) {
        self.woken.extend(self.ranks[rank.index()].tasks.iter().cloned());
    }

    /// Interrupts a link for as long as the fault with this `index` lasts, or ends it.
    fn break_link(&mut self, near: EndpointId, index: usize, cause: &str) {
        for id in [near, near.far()] {
            if self.faults[index].fault.duration.is_none() {
                self.lose(id, cause, false);
                continue;
            }
            self.links[id].outages.push(index);
            if self.links[id].outages.len() == 1 {
                self.interrupt(id, cause, false);
            }
        }
    }

    fn end_outage(&mut self, id: EndpointId, index: usize) {
        let endpoint = &mut self.links[id];
        let has_resumed = endpoint.outages == [index] && !endpoint.is_lost;
        endpoint.outages.retain(|&other| other != index);
        if has_resumed {
            let (transport, peer) = (endpoint.transport(), endpoint.peer_in_job);
            self.report(transport, Event::Resumed(peer));
        }
    }

    /// Breaks a link that has just been made, if a fault forbids it.
    pub(super) fn refuse_if_faulted(&mut self, near: EndpointId) {
        let (a, b) = (self.links[near].firsts.0.index(), self.links[near].firsts.1.index());
        for index in 0..self.faults.len() {
            let ScheduledFault { fault, is_active, .. } = &self.faults[index];
            if *is_active && refuses(fault, a, b) {
                self.break_link(near, index, "its connection was refused");
            }
        }
    }

    fn active(&self) -> impl Iterator<Item = &Fault> {
        self.faults.iter().filter(|scheduled| scheduled.is_active).map(|scheduled| &scheduled.fault)
    }

    fn active_on(&self, rank: Peer) -> impl Iterator<Item = &Fault> {
        self.active().filter(move |fault| fault.rank == self.first(rank).index())
    }

    #[inline]
    pub(super) fn is_cut(&self, endpoint: EndpointId) -> bool {
        let (a, b) = self.links[endpoint].firsts;
        !self.links[endpoint].outages.is_empty() || self.are_cut_apart(a.index(), b.index())
    }

    #[inline]
    fn are_cut_apart(&self, a: usize, b: usize) -> bool {
        self.active().any(|fault| match &fault.kind {
            CutLink(peer) => joins(fault.rank, *peer, a, b),
            Partition(side) => side.contains(&a) != side.contains(&b),
            _ => false,
        })
    }

    /// Whether a new connection between two processes would carry data now.
    pub fn can_connect(&self, rank: Peer, peer: Peer) -> bool {
        let (a, b) = (self.first(rank).index(), self.first(peer).index());
        !self.are_cut_apart(a, b) && !self.active().any(|fault| refuses(fault, a, b))
    }

    /// A rank that freezes in the middle of a poll finishes it, but sends nothing more.
    #[inline]
    pub(super) fn refuses_sends(&self, rank: Peer) -> bool {
        self.active_on(rank).any(|fault| matches!(fault.kind, RefuseSends | Freeze))
    }

    pub fn refuses_memory(&self, rank: Peer) -> bool {
        self.active_on(rank).any(|fault| fault.kind == RefuseMemory)
    }

    /// Whether the rank's own code will never run again.
    pub fn has_stopped(&self, rank: Peer) -> bool {
        let stops = |it: &Fault| matches!(it.kind, Freeze | Straggle) && it.duration.is_none();
        self.ranks[rank.index()].is_killed || self.active_on(rank).any(stops)
    }

    pub fn task_state(&self, rank: Peer, is_background: bool) -> TaskState {
        if self.ranks[rank.index()].is_killed {
            return TaskState::Killed;
        }
        self.active_on(rank).fold(TaskState::Runnable, |state, fault| match (&fault.kind, state) {
            (Freeze, _) => TaskState::Suspended,
            (Straggle, _) if !is_background => TaskState::Suspended,
            (Slow(delay), TaskState::Runnable) if !is_background => TaskState::Delayed(*delay),
            (_, state) => state,
        })
    }

    pub(super) fn has_ended(&self, rank: Peer) -> bool {
        self.ranks[rank.index()].status == Status::Ended
    }
}

fn refuses(fault: &Fault, a: usize, b: usize) -> bool {
    matches!(fault.kind, BreakLink(peer) | RefuseConnection(peer) if joins(fault.rank, peer, a, b))
}

fn joins(rank: usize, peer: usize, a: usize, b: usize) -> bool {
    (rank, peer) == (a, b) || (rank, peer) == (b, a)
}
