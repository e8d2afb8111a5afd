//! Waits and quiets, deadlines, and ranks that have gone.

use std::sync::atomic::{Ordering, fence};
use std::time::Duration;

use allfold_transport_core::{Error, ErrorKind};

use super::request::OneSided;
use super::{Heap, MAX_TRANSFERS, SyncCall, explain, memory};
use crate::context::Context;
use crate::health::Wait;

/// Nothing tells a rank that its memory has changed, so a wait polls again after this share of the
/// time that it has lasted, within these bounds.
const PAUSE_SHARE: u32 = 32;
const SHORTEST_PAUSE: Duration = Duration::from_nanos(250);
const LONGEST_PAUSE: Duration = Duration::from_millis(2);

impl Heap {
    /// Returns whether any has ended.
    pub(super) fn end_sync_calls(&mut self, context: &mut Context<'_>) -> bool {
        let mut moved = false;
        while let Some(at) = self.sync_calls.iter().position(|call| self.try_end(call)) {
            let handle = self.sync_calls.remove(at).handle;
            self.report(context, handle, Ok(()));
            moved = true;
        }
        moved
    }

    /// Says that no more calls will be made. Waits end, and all else goes on.
    pub fn end_waits(&mut self, context: &mut Context<'_>) {
        self.progress(context);
        self.refuse_stream_waits(context);
        let is_wait = |call: &mut SyncCall| matches!(call.request, OneSided::Wait { .. });
        let waits: Vec<_> = self.sync_calls.extract_if(.., is_wait).collect();
        for SyncCall { request, handle, .. } in waits {
            let error = Error::new(ErrorKind::Aborted, "this rank closed the heap");
            self.report(context, handle, Err(explain(error, &request, context.group)));
        }
    }

    fn try_end(&self, call: &SyncCall) -> bool {
        let OneSided::Wait { offset, until, result } = call.request else {
            fence(Ordering::SeqCst);
            let oldest = self.calls.first_key_value();
            return oldest.is_none_or(|(&oldest, _)| oldest > call.handle.id)
                && self.streams.are_past(call.issued);
        };
        // SAFETY: the word was checked to lie in the heap, and the call lends `result`.
        unsafe {
            let word = memory::load(self.memory.at(offset));
            until.holds(word).then(|| result.write(word)).is_some()
        }
    }

    /// A wait has no peer of its own to lose. So each rank watches the next, and will send a close
    /// message to the one before.
    pub(super) fn watch_neighbours(&mut self, context: &mut Context<'_>) {
        let (rank, ranks) = (context.group.rank, context.group.topology.ranks);
        for neighbour in [rank + 1, rank + ranks - 1] {
            let peer = self.peer(context, neighbour % ranks);
            if let Some((channel, _)) = self.peers[peer].channel {
                context.datapath.channels.watch(channel);
            }
        }
    }

    /// Fails the heap if a neighbour has gone without closing it.
    pub fn handle_loss(&mut self, context: &mut Context<'_>, rank: usize) {
        let (own, ranks) = (context.group.rank, context.group.topology.ranks);
        if (own + 1) % ranks != rank && (rank + 1) % ranks != own {
            return;
        }
        self.lost_neighbour.get_or_insert(rank);
        self.check_neighbour(context);
    }

    /// Notes a fault if a neighbour has been lost, once it is known why. Returns whether it did.
    pub fn check_neighbour(&mut self, context: &mut Context<'_>) -> bool {
        let Some(rank) = self.lost_neighbour.take() else { return false };
        let channel = self.index_of.get(&rank).and_then(|&peer| self.peers[peer].channel);
        let is_needed = |&(channel, _): &(_, _)| {
            !self.is_released && !context.datapath.channels.was_closed(channel)
        };
        let Some((channel, _)) = channel.filter(is_needed) else { return false };
        let loss = context.explain_end(rank, channel);
        self.lost_neighbour = loss.is_none().then_some(rank);
        self.fault = self.fault.take().or(loss);
        self.lost_neighbour.is_none()
    }

    /// The wait for another rank that most deserves a watchdog.
    pub fn longest_wait(&self) -> Option<Wait> {
        let peers = self.active.iter().map(|&peer| &self.peers[peer]);
        let (since, peer) = peers.filter_map(|it| Some((it.stalled_since?, it.id))).min()?;
        // Nothing says whether a thread waits for the call, and a put needs none.
        Some(Wait { peer, since, blocks: false })
    }

    /// Gives every call its whole timeout again.
    pub fn restart_clocks(&mut self) {
        self.peers.iter_mut().for_each(|peer| peer.stalled_since = None);
        self.sync_calls.iter_mut().for_each(|call| call.since = None);
        self.streams.restart_clocks();
    }

    /// Notes a fault if a call has waited too long or in vain. Returns the time of the next check.
    pub fn check_stalls(&mut self, context: &mut Context<'_>, now: Duration) -> Option<Duration> {
        let mut wake_at = self.check_streams(context, now);
        let group = context.group;
        let mut wake_by = |time| wake_at = wake_at.into_iter().chain([time]).min();
        for &peer in &self.active {
            let its = &mut self.peers[peer];
            // It is not this rank's fault if calls to others hold all the room.
            let is_full = self.free_slots.is_empty() || self.transfers.len() >= MAX_TRANSFERS;
            if is_full
                && its.unanswered.is_empty()
                && self.transfers.iter().all(|it| self.calls[&it.part.call].peer != peer)
            {
                its.stalled_since = None;
            }
            let deadline = *its.stalled_since.get_or_insert(now) + group.timeout;
            // A rank that has dropped the heap serves no more calls, but its memory is still there.
            let is_unchecked = |id: &u64| self.calls[id].request.reach() > its.agreed_bytes;
            let channels = &context.datapath.channels;
            let is_over = |&(channel, _): &(_, _)| {
                channels.is_lost(its.id)
                    || its.queue.front().is_some_and(is_unchecked)
                    || !its.unanswered.is_empty() && !channels.has_unexpected(channel)
            };
            let ended = its.channel.filter(is_over);
            if let Some(loss) =
                ended.and_then(|(channel, _)| context.explain_end(its.rank, channel))
            {
                self.fault = Some(loss);
            } else if now >= deadline {
                self.fault = Some(context.late(its.rank, &self.diagnosis));
            }
            wake_by(deadline);
        }
        for call in &mut self.sync_calls {
            let OneSided::Wait { until, .. } = call.request else { continue };
            let waited = now - *call.since.get_or_insert(now);
            if waited >= group.timeout {
                let who = context.env.describe(group, group.rank);
                let message =
                    format!("{who} waited {:?} for a word to be {until:?}.", group.timeout);
                self.fault = Some(Error::new(ErrorKind::Deadline, message));
            }
            wake_by(now + (waited / PAUSE_SHARE).clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
        }
        if self.fault.is_some() { Some(now) } else { wake_at }
    }
}
