//! Moves links along: hands them their completions, rings their doorbells, and ends them.

use std::mem::MaybeUninit;
use std::time::{Duration, Instant};

use allfold_transport_core::{Event, Peer, Ticket};
use rustix::event::{Timespec, epoll};

use super::{DUE, READABLE, VerbsTransport};
use crate::link::{Cause, Failure, Link, Stage};
use crate::resources::Resources;
use crate::{MAX_RAILS, qp};

/// The out-of-band channel's token in the epoll set. A device's token is its rail's number.
pub(crate) const OOB: u64 = u64::MAX;
pub(crate) const TICKER: u64 = OOB - 1;

/// How long a transfer is driven for a caller that needs its memory back.
const QUIESCE_TIMEOUT: Duration = Duration::from_secs(1);

/// How a link came to its end.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ending {
    /// This end has seen it fail, or cuts it. It tells the peer, which would otherwise take this
    /// process for ended.
    Failed,
    /// The out-of-band channel has reported it.
    Reported { hung_up: bool },
}

impl VerbsTransport {
    /// The link to `peer`, which starts to connect if there is none. It is due for an advance.
    #[inline]
    pub(crate) fn activate(&mut self, peer: Peer) -> (&mut Link, &mut Resources) {
        if self.links.get(peer).stage == Stage::Unused {
            self.start(peer);
        }
        (self.links.add_to(DUE, peer), &mut self.shared)
    }

    pub(crate) fn rails_to(&self, peer: Peer) -> usize {
        self.capabilities[peer.index()].rails.min(self.shared.rails.len())
    }

    /// Takes the completions, and starts all that can start. It makes no system call of its own.
    #[inline]
    pub(crate) fn progress(&mut self) {
        self.take_completions();
        self.advance_due();
    }

    /// Progresses for a caller that waits on `peer`, and may never poll.
    #[inline]
    pub(crate) fn progress_for(&mut self, peer: Peer) {
        if self.links.find(peer).is_none_or(|link| link.is_connecting()) {
            self.activate(peer);
            self.poll_descriptors();
        }
        self.progress();
    }

    #[inline]
    pub(super) fn take_completions(&mut self) {
        for rail in 0..self.shared.rails.len() {
            let drained = self.shared.rails[rail].drain(&mut self.completions);
            for index in 0..self.completions.len() {
                let completion = self.completions[index];
                let (peer, send) = qp::identify(completion.id);
                let (link, shared) = (self.links.add_to(DUE, peer), &mut self.shared);
                match (completion.outcome, send) {
                    (Ok(_), Some(number)) => link.complete(shared, rail, number),
                    (Ok(word), None) => {
                        if let Err(cause) = link.handle_immediate(shared, rail, word) {
                            self.failures.push((peer, Failure::Link(cause)));
                        }
                    }
                    (Err(status), _) => {
                        self.fail_queue_pair(peer, rail, status);
                        continue;
                    }
                }
                if link.has_frame() {
                    self.links.add_to(READABLE, peer);
                }
                self.is_dirty = true;
            }
            self.completions.clear();
            if let Err(error) = drained {
                self.fail_device(rail, &error.to_string());
            }
        }
        while let Some(peer) = self.shared.ring_pool.recalls.pop() {
            self.activate(peer).0.recall_pooled_ring();
        }
    }

    /// Returns whether no link is left with a backlog. Those that are stay due.
    #[inline]
    pub(crate) fn advance_due(&mut self) -> bool {
        loop {
            if self.needs_recovery() {
                self.recover();
            }
            self.links.retain(DUE, |peer, link| {
                if let Err(failure) = link.advance(&mut self.shared) {
                    self.failures.push((peer, failure));
                }
                link.has_backlog()
            });
            if self.failures.is_empty() {
                return self.links.is_empty(DUE);
            }
        }
    }

    /// Deals with whatever has made the descriptor readable.
    pub(crate) fn poll_descriptors(&mut self) {
        let mut ready = [MaybeUninit::<epoll::Event>::uninit(); 2 * MAX_RAILS + 2];
        let ready = epoll::wait(&self.epoll, &mut ready, Some(&Timespec::default()));
        let mut is_oob_due = !self.oob.is_armed();
        for event in ready.map_or(&mut [][..], |(ready, _)| ready) {
            match { event.data }.u64() {
                OOB => is_oob_due = true,
                TICKER => _ = self.tick(),
                rail => {
                    self.shared.rails[rail as usize].device.take_wake_ups();
                    self.take_faults(rail as usize);
                }
            }
        }
        if self.needs_recovery() {
            self.recover();
        }
        if is_oob_due {
            self.poll_oob();
        }
    }

    /// Afterwards, neither the device nor the peer touches any memory through this link.
    #[cold]
    pub(crate) fn end(&mut self, peer: Peer, cause: Cause, ending: Ending) {
        // A link that has not started need not.
        let link = self.links.add_to(DUE, peer);
        if !link.is_live() {
            return;
        }
        link.stop();
        // Destroying a queue pair may discard the immediates of frames that have arrived.
        self.take_completions();
        let (link, shared) = self.activate(peer);
        link.close(shared);
        if peer != self.me {
            self.oob.close(peer, (ending == Ending::Failed).then_some(&cause));
        }
        let hung_up = ending == Ending::Reported { hung_up: true };
        self.shared.events.push(Event::Lost { peer, cause, hung_up });
    }

    pub(crate) fn user_of(&self, ticket: Ticket) -> Option<Peer> {
        self.links.peers().iter().copied().find(|&peer| self.is_used_by(peer, ticket))
    }

    fn is_used_by(&self, peer: Peer, ticket: Ticket) -> bool {
        self.links.find(peer).is_some_and(|link| link.uses(ticket))
    }

    /// Drives the transfer of `ticket` to its end, or else ends its link.
    pub(crate) fn finish(&mut self, peer: Peer, ticket: Ticket) {
        let give_up = Instant::now() + QUIESCE_TIMEOUT;
        while self.is_used_by(peer, ticket) {
            if Instant::now() >= give_up {
                let cause =
                    format!("a transfer that was given up took more than {QUIESCE_TIMEOUT:?}");
                return self.end(peer, cause, Ending::Failed);
            }
            self.poll_descriptors();
            self.progress();
            std::thread::yield_now();
        }
    }
}
