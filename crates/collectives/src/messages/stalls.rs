//! Calls that cannot move: their deadlines, the ranks they wait for, and the failure of their group.

use std::time::Duration;

use allfold_transport_core::{Error, ErrorKind, Peer};

use super::outbox::Stage;
use super::{CallId, Context, Mailbox, Waiter};
use crate::diagnosis::{WATCH_AFTER, Wait};

/// The least time between two looks at every call in flight.
const CHECK_PERIOD: Duration = Duration::from_millis(1);

/// One look at the calls in flight.
struct Check {
    now: Duration,
    timeout: Duration,
    reprieve: Duration,
    come_back: Option<Duration>,
    longest_wait: Option<(CallId, Wait)>,
}

impl Check {
    fn come_back_by(&mut self, time: Duration) {
        self.come_back = Some(self.come_back.map_or(time, |sooner| sooner.min(time)));
    }

    /// Whether the call has been stalled for `limit`. If not, it comes back when that will be so.
    fn has_waited(&mut self, waiter: &mut Waiter, limit: Duration) -> bool {
        let due = waiter.stalled_since.get_or_insert(self.now).saturating_add(limit);
        if self.now < due {
            self.come_back_by(due);
        }
        self.now >= due
    }

    /// A call that blocks a thread comes before one that has only waited longer.
    fn note_wait(&mut self, waiter: &mut Waiter, peer: Peer) {
        let since = *waiter.stalled_since.get_or_insert(self.now);
        let wait = Wait { peer, since, blocks: waiter.completion.is_none() };
        let order = |wait: Wait| (!wait.blocks, wait.since);
        if self.longest_wait.is_none_or(|(_, longest)| order(wait) < order(longest)) {
            self.longest_wait = Some((waiter.id, wait));
        }
    }

    fn is_overdue(&mut self, waiter: &mut Waiter) -> bool {
        let overdue = self.has_waited(waiter, self.timeout);
        if overdue {
            self.come_back_by(self.now.max(self.reprieve));
        }
        overdue && self.now >= self.reprieve
    }
}

impl Mailbox {
    /// Fails the calls that have waited too long or in vain. Returns when to come back, which is
    /// `now` if there may be work at once.
    pub fn check_stalls(&mut self, context: &mut Context<'_>, now: Duration) -> Option<Duration> {
        if now < self.next_deadline_check {
            return Some(self.next_deadline_check);
        }
        self.next_deadline_check = now + CHECK_PERIOD;
        let (timeout, reprieve) = (context.group.timeout, self.reprieve);
        let mut check = Check { now, timeout, reprieve, come_back: None, longest_wait: None };
        self.check_sends(context, &mut check);
        self.check_receives(context, &mut check);
        // If a call has just ended, the next look finds the longest wait.
        self.longest_wait = check.longest_wait.filter(|_| check.come_back != Some(now));
        if self.flush_awaits_transport() {
            // A transport gives no signal when its last frames have left.
            check.come_back_by(self.next_deadline_check);
            if check.is_overdue(&mut self.flushes[0]) {
                let message = format!("what was sent has not left after {:?}.", check.timeout);
                self.end_flush(context, Err(Error::new(ErrorKind::Deadline, message)));
            }
        }
        check.come_back
    }

    /// Gives every call its whole timeout again.
    pub fn restart_clocks(&mut self, _: &mut Context<'_>) {
        self.receives.values_mut().for_each(|receive| receive.waiter.stalled_since = None);
        self.flushes.iter_mut().for_each(|flush| flush.stalled_since = None);
        for &contact in &self.active {
            self.contacts[contact].outbox.was_pulled = true;
        }
    }

    /// The wait for another rank that most deserves a vigil.
    pub fn longest_wait(&self) -> Option<Wait> {
        self.longest_wait.map(|(_, wait)| wait)
    }

    /// That call, in words.
    pub fn describe_call(&self) -> String {
        let is_send = self.longest_wait.is_some_and(|(id, _)| self.sends.contains(&id));
        if is_send { "a send" } else { "a receive" }.to_owned()
    }

    #[inline]
    pub(super) fn forget_wait(&mut self, id: CallId) {
        self.longest_wait.take_if(|(longest, _)| *longest == id);
    }

    /// The error for a rank that has made a call wait for the whole of the group's timeout.
    fn late(&self, context: &Context<'_>, rank: usize) -> Error {
        match &self.diagnosis {
            Some((traced, error)) if *traced == rank => error.clone(),
            // Only the longest wait is traced, and its cause is the best guess for the others.
            Some((_, error)) => {
                let late = context.host.late(context.group, rank);
                let late = Error::new(ErrorKind::Deadline, format!("{late} Meanwhile, {error}"));
                context.group.trace_to(late, error.culprits().to_vec(), Some(rank))
            }
            None => context.troubles.late(context.host, context.group, rank),
        }
    }

    fn check_sends(&mut self, context: &mut Context<'_>, check: &mut Check) {
        for position in 0..self.active.len() {
            let contact = &mut self.contacts[self.active[position]];
            let (rank, flowed) = (contact.rank, std::mem::take(&mut contact.outbox.flowed));
            let peer = (rank != context.group.rank).then(|| context.group.peer(rank));
            let was_pulled = std::mem::take(&mut contact.outbox.was_pulled);
            let overdue = contact.outbox.retract(&mut context.machine.channels, |waiter, stage| {
                if was_pulled || flowed && stage != Stage::Announced {
                    waiter.stalled_since = None;
                }
                peer.inspect(|&peer| check.note_wait(waiter, peer));
                check.is_overdue(waiter)
            });
            for send in overdue {
                self.end_send(context, send, Err(self.late(context, rank)));
            }
        }
    }

    fn check_receives(&mut self, context: &mut Context<'_>, check: &mut Check) {
        let (mut overdue, mut lonely) = (Vec::new(), Vec::new());
        for (&id, receive) in self.receives.iter_mut().filter(|(_, it)| it.result.is_none()) {
            let contact = receive.awaits.map(|contact| &self.contacts[contact]);
            if receive.holds.is_some() && contact.is_some_and(|contact| contact.inbox.flowed) {
                receive.waiter.stalled_since = None;
            }
            if let Some(contact) = contact.filter(|it| it.rank != context.group.rank) {
                check.note_wait(&mut receive.waiter, context.group.peer(contact.rank));
            }
            if check.is_overdue(&mut receive.waiter) {
                overdue.push(id);
            } else if check.has_waited(&mut receive.waiter, WATCH_AFTER) {
                match contact.map(|contact| contact.lane.channel()) {
                    Some(Some(channel)) => context.machine.channels.watch(channel),
                    Some(None) => {}
                    None => lonely.push(id),
                }
            }
        }
        for &contact in &self.active {
            self.contacts[contact].inbox.flowed = false;
        }
        // The latest go first: none of them can then be given a message that an earlier one drops.
        for id in overdue.into_iter().rev() {
            let error = match &self.receives[&id] {
                receive if receive.result.is_some() => continue,
                receive => match receive.awaits {
                    Some(contact) => self.late(context, self.contacts[contact].rank),
                    None => {
                        let message = format!("no such message came in {:?}.", check.timeout);
                        Error::new(ErrorKind::Deadline, message)
                    }
                },
            };
            self.fail_receive(context, id, error);
        }
        if !lonely.is_empty() {
            self.stirred = false;
            let ending = self.watch_all(context);
            lonely.retain(|id| self.posted.contains_key(id));
            if ending.is_some() || self.stirred {
                check.come_back_by(check.now);
            }
            for (id, ending) in lonely.into_iter().zip(ending.iter().cycle()) {
                self.fail_receive(context, id, ending.clone());
            }
        }
    }

    /// Reads from `rank`, and returns why nothing more will come from it. If more may, it makes
    /// sure to hear when that changes.
    pub(super) fn watch(&mut self, context: &mut Context<'_>, rank: usize) -> Option<Error> {
        self.hear_from(context, rank);
        let contact = self.contact(context, rank);
        let contact = &self.contacts[contact];
        if let Some(channel) = contact.lane.channel().filter(|_| contact.ending.is_none()) {
            context.machine.channels.watch(channel);
        }
        contact.ending.clone()
    }

    /// As `watch`, for all the other ranks. It is enough to watch one of them at a time.
    pub(super) fn watch_all(&mut self, context: &mut Context<'_>) -> Option<Error> {
        let (own, ranks) = (context.group.rank, context.group.topology.ranks);
        while self.ended_neighbours + 1 < ranks {
            self.watch(context, (own + 1 + self.ended_neighbours) % ranks)?;
            self.ended_neighbours += 1;
        }
        let message = "every other rank has ended or closed the group.";
        let others = (0..ranks).filter(|&rank| rank != own);
        (ranks > 1).then(|| context.group.blame(Error::new(ErrorKind::PeerLost, message), others))
    }

    /// Fails every call in flight, and all later ones. Nothing touches their buffers after this.
    #[cold]
    pub fn fail(&mut self, context: &mut Context<'_>, failure: &Error) {
        self.failure = Some(failure.clone());
        for contact in std::mem::take(&mut self.active) {
            let outbox = &mut self.contacts[contact].outbox;
            for send in outbox.retract(&mut context.machine.channels, |_, _| true) {
                self.end_send(context, send, Err(failure.clone()));
            }
        }
        while !self.flushes.is_empty() {
            self.end_flush(context, Err(failure.clone()));
        }
        let in_flight = self.receives.iter().filter(|(_, receive)| receive.result.is_none());
        for (id, held) in in_flight.map(|(&id, it)| (id, it.holds)).collect::<Vec<_>>() {
            if let Some(address) = held {
                self.cancel_whole(context, address);
                self.remove(address);
            }
            self.end_receive(context, id, Err(failure.clone()));
        }
    }
}
