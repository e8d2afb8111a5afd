//! Calls that cannot move: their deadlines, the ranks they wait for, and the failure of their group.

use std::time::Duration;

use allfold_transport_core::{Error, ErrorKind};

use super::waits::{Need, WaitQueue, Waits};
use super::{CallId, Context, Matcher};
use crate::health::{WATCH_AFTER, Wait};

/// The least time between two deadline checks.
const CHECK_PERIOD: Duration = Duration::from_millis(1);

/// What is kept from one deadline check to the next.
#[derive(Default)]
pub(super) struct StallCheck {
    next_check: Duration,
    pub waits: Waits,
    /// Of this many calls, those that block a thread are in `waits`. They are put there late, so
    /// that one which ends soon costs nothing.
    calls_seen: u64,
    /// So are all the sends among this many, because a flush or the group's end waits for them.
    calls_flushed: u64,
    /// The call that most deserves a watchdog.
    longest_wait: Option<(CallId, Wait)>,
    /// Since when the oldest flush has waited for the transport.
    pub flush_stalled_since: Option<Duration>,
}

impl StallCheck {
    /// The call now waits for something else.
    #[inline]
    pub fn restart(&mut self, id: CallId) {
        self.waits.restart(id);
        self.end_watchdog(id);
    }

    #[inline]
    pub fn end(&mut self, id: CallId) {
        self.waits.end(id);
        self.end_watchdog(id);
    }

    #[inline]
    fn end_watchdog(&mut self, id: CallId) {
        self.longest_wait.take_if(|(longest, _)| *longest == id);
    }
}

/// One deadline check.
pub(super) struct Check {
    pub now: Duration,
    timeout: Duration,
    grace_deadline: Duration,
    wake_at: Option<Duration>,
    longest_wait: Option<(CallId, Wait)>,
}

impl Check {
    pub fn wake_by(&mut self, time: Duration) {
        self.wake_at = Some(self.wake_at.map_or(time, |sooner| sooner.min(time)));
    }

    /// Whether `limit` has passed `since` then. If not, it comes back when that will be so.
    pub fn has_waited(&mut self, since: Duration, limit: Duration) -> bool {
        let due = since.saturating_add(limit);
        if self.now < due {
            self.wake_by(due);
        }
        self.now >= due
    }

    /// A call that blocks a thread comes before one that has only waited longer.
    fn note_wait(&mut self, id: CallId, wait: Wait) {
        let order = |(id, wait): (CallId, Wait)| (!wait.blocks, wait.since, id);
        if self.longest_wait.is_none_or(|longest| order((id, wait)) < order(longest)) {
            self.longest_wait = Some((id, wait));
        }
    }

    fn is_overdue(&mut self, since: Duration) -> bool {
        let overdue = self.has_waited(since, self.timeout);
        if overdue {
            self.wake_by(self.now.max(self.grace_deadline));
        }
        overdue && self.now >= self.grace_deadline
    }
}

impl Matcher {
    /// Starts the timeout of an async send or receive, if that is still in flight.
    pub fn begin_wait(&mut self, id: CallId) {
        if self.queue_of(id).is_some() {
            self.stall_check.waits.begin(id, false);
        }
    }

    /// Stops it again.
    pub fn give_up_wait(&mut self, id: CallId, now: Duration) {
        if self.stall_check.waits.give_up(id, now) {
            self.stall_check.end_watchdog(id);
        }
    }

    /// Fails the calls that have waited too long or in vain. Returns the time of the next check,
    /// which is `now` if there may be work at once.
    pub fn check_stalls(&mut self, context: &mut Context<'_>, now: Duration) -> Option<Duration> {
        if now < self.stall_check.next_check {
            return Some(self.stall_check.next_check);
        }
        self.stall_check.next_check = now + CHECK_PERIOD;
        let (timeout, grace_deadline) = (context.group.timeout, self.grace_deadline);
        let mut check = Check { now, timeout, grace_deadline, wake_at: None, longest_wait: None };
        self.check_peers(context, &mut check);
        self.start_clocks(&check);
        let overdue = self.check_queues(context, &mut check);
        self.fail_overdue(context, overdue);
        self.check_wildcards(context, &mut check);
        // If a call has just ended, the next check finds the longest wait.
        self.stall_check.longest_wait = check.longest_wait.filter(|_| check.wake_at != Some(now));
        if self.flush_awaits_transport() {
            // A transport gives no signal when its last frames have left.
            check.wake_by(self.stall_check.next_check);
            if check.is_overdue(*self.stall_check.flush_stalled_since.get_or_insert(now)) {
                let message = format!("what was sent has not left after {:?}.", check.timeout);
                self.end_flush(context, Err(Error::new(ErrorKind::Deadline, message)));
            }
        }
        check.wake_at
    }

    /// Gives every call its whole timeout again.
    pub fn restart_clocks(&mut self, _: &mut Context<'_>) {
        self.stall_check.waits.restart_all();
        self.stall_check.flush_stalled_since = None;
    }

    /// The wait for another rank that most deserves a watchdog.
    pub fn longest_wait(&self) -> Option<Wait> {
        self.stall_check.longest_wait.map(|(_, wait)| wait)
    }

    /// The call that has waited longest, in words.
    pub fn describe_call(&self) -> String {
        let longest = self.stall_check.longest_wait;
        let is_send = longest.is_some_and(|(id, _)| self.sends.contains_key(&id));
        if is_send { "a send" } else { "a receive" }.to_owned()
    }

    /// Notes what has moved, and makes sure to hear of the end of a rank that receives are posted for.
    fn check_peers(&mut self, context: &mut Context<'_>, check: &mut Check) {
        for &peer in &self.active {
            let its = &mut self.peers[peer];
            for (need, has_moved) in [
                (Need::Space, &mut its.outbox.has_moved),
                (Need::Receive, &mut its.outbox.has_granted_moved),
                (Need::Bytes, &mut its.inbox.has_moved),
            ] {
                if std::mem::take(has_moved) {
                    its.moved_at[need as usize] = check.now;
                }
            }
            if let Some(channel) = its.channel.remote.filter(|_| its.awaited_by > 0)
                && check.has_waited(*its.awaited_since.get_or_insert(check.now), WATCH_AFTER)
            {
                context.datapath.channels.watch(channel);
            }
            // A frozen sender takes no acks, and must not keep this rank for ever.
            if !self.closing || !its.outbox.answers.has_ack() {
                its.owed_since = None;
            } else if check.is_overdue(*its.owed_since.get_or_insert(check.now)) {
                its.outbox.answers = Default::default();
            }
        }
    }

    /// The queue that a call belongs in, if it is in flight.
    fn queue_of(&self, id: CallId) -> Option<WaitQueue> {
        if let Some(send) = self.sends.get(&id) {
            let is_announced = self.peers[send.peer].outbox.is_announced(id);
            let need = if is_announced { Need::Receive } else { Need::Space };
            return Some(WaitQueue { peer: Some(send.peer), need, blocks: send.blocks });
        }
        let receive = self.receives.get(&id).filter(|it| it.result.is_none())?;
        let need = if receive.matched.is_some() { Need::Bytes } else { Need::Message };
        Some(WaitQueue { peer: receive.awaits, need, blocks: receive.handle.completion.is_none() })
    }

    fn moved_at(&self, queue: WaitQueue) -> Duration {
        queue.peer.map_or(Duration::ZERO, |it| self.peers[it].moved_at[queue.need as usize])
    }

    fn start_clocks(&mut self, check: &Check) {
        let StallCheck { waits, calls_seen, calls_flushed, .. } = &mut self.stall_check;
        let new = CallId(std::mem::replace(calls_seen, self.calls_made) + 1)..;
        let sends = self.sends.range(new.clone()).filter(|(_, send)| send.blocks);
        sends.for_each(|(&id, _)| waits.begin(id, true));
        let receives = self.receives.range(new).filter(|(_, it)| it.result.is_none());
        let receives = receives.filter(|(_, it)| it.handle.completion.is_none());
        receives.for_each(|(&id, _)| waits.begin(id, true));

        let last_flush = self.flushes.back().map_or(0, |flush| flush.id.0);
        let flushed = if self.closing { self.calls_made } else { last_flush };
        if *calls_flushed < flushed {
            let newly = CallId(std::mem::replace(calls_flushed, flushed) + 1)..=CallId(flushed);
            self.sends.range(newly).for_each(|(&id, _)| waits.begin(id, true));
        }

        while let Some(id) = self.stall_check.waits.unstarted.pop_first() {
            if let Some(queue) = self.queue_of(id).map(|queue| (queue, self.moved_at(queue))) {
                self.stall_check.waits.start(id, queue, check.now, check.timeout);
            }
        }
    }

    /// Returns the calls that are overdue.
    fn check_queues(&mut self, context: &Context<'_>, check: &mut Check) -> Vec<CallId> {
        let (mut overdue, mut last_queue) = (Vec::new(), None);
        while let Some((queue, since, id)) = self.stall_check.waits.first_after(last_queue) {
            let since = since.max(self.moved_at(queue));
            // A send that has been announced since. Its new queue comes later in this loop.
            if let Some(next) = self.queue_of(id).filter(|next| next.need > queue.need) {
                self.stall_check.waits.enqueue(id, next, since);
                continue;
            }
            last_queue = Some(queue);
            let rank = queue.peer.map(|peer| self.peers[peer].rank);
            if let Some(rank) = rank.filter(|&rank| rank != context.group.rank) {
                let peer = context.group.peer(rank);
                check.note_wait(id, Wait { peer, since, blocks: queue.blocks });
            }
            if check.is_overdue(since) {
                overdue.extend(self.stall_check.waits.queued_by(queue, check.now - check.timeout));
            }
        }
        overdue
    }

    fn fail_overdue(&mut self, context: &mut Context<'_>, mut overdue: Vec<CallId>) {
        overdue.sort_unstable();
        overdue.retain(|id| {
            let Some(send) = self.sends.get(id) else { return true };
            self.fail_send(context, *id, context.late(self.peers[send.peer].rank, &self.diagnosis));
            false
        });
        // The latest go first: none of them can then be given a message that an earlier one drops.
        for id in overdue.into_iter().rev() {
            let error = match self.queue_of(id).map(|queue| queue.peer) {
                Some(Some(peer)) => context.late(self.peers[peer].rank, &self.diagnosis),
                Some(None) => {
                    let message = format!("no such message came in {:?}.", context.group.timeout);
                    Error::new(ErrorKind::Deadline, message)
                }
                None => continue,
            };
            self.unmatch(context, id);
            self.end_receive(context, id, Err(error));
        }
    }

    /// Reads from `rank`, and returns why nothing more will come from it. If more may, it makes
    /// sure to hear when that changes.
    pub(super) fn watch(&mut self, context: &mut Context<'_>, rank: usize) -> Option<Error> {
        self.read_from(context, rank);
        let peer = self.peer(context, rank);
        let peer = &self.peers[peer];
        if let Some(channel) = peer.channel.remote.filter(|_| peer.close_reason.is_none()) {
            context.datapath.channels.watch(channel);
        }
        peer.close_reason.clone()
    }

    /// Fails every call in flight, and all later ones. Nothing touches their buffers after this.
    #[cold]
    pub fn fail(&mut self, context: &mut Context<'_>, failure: &Error) {
        self.failure = Some(failure.clone());
        self.active.clear();
        while let Some(&id) = self.sends.keys().next() {
            self.fail_send(context, id, failure.clone());
        }
        while !self.flushes.is_empty() {
            self.end_flush(context, Err(failure.clone()));
        }
        let in_flight = self.receives.iter().filter(|(_, receive)| receive.result.is_none());
        for id in in_flight.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.lose_receive(context, id, failure.clone());
        }
    }
}
