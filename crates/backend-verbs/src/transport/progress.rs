//! Moves links along: connects them, hands them their completions, and ends them.

use std::mem::MaybeUninit;
use std::time::{Duration, Instant};

use allfold_transport_core::oob::OobEvent;
use allfold_transport_core::{Event, Peer, Ticket};
use rustix::event::{Timespec, epoll};

use super::{DUE, READABLE, VerbsTransport};
use crate::ibv::{FLUSHED, Fault};
use crate::link::{Cause, Link, Stage};
use crate::resources::Resources;
use crate::wire::{HELLO, Hello, READY};
use crate::{MAX_RAILS, qp};

/// The out-of-band channel's token in the epoll set. A device's token is its rail's number.
pub(crate) const OOB: u64 = u64::MAX;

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
        if self.links.find(peer).is_none() {
            self.start(peer);
        }
        (self.links.add_to(DUE, peer), &mut self.shared)
    }

    #[cold]
    fn start(&mut self, peer: Peer) {
        let (rails, is_loop) = (self.rails_to(peer), peer == self.me);
        let (link, shared) = (self.links.add_to(DUE, peer), &mut self.shared);
        let prepared = link.prepare(shared, rails).and_then(|hello| {
            if is_loop {
                link.connect(shared, &hello)?;
                link.handle_ready();
            }
            Ok(hello)
        });
        match prepared {
            Ok(_) if is_loop => {}
            Ok(hello) => self.oob.send(peer, HELLO, bytemuck::bytes_of(&hello)),
            Err(cause) => self.end(peer, cause, Ending::Failed),
        }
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
    fn take_completions(&mut self) {
        for rail in 0..self.shared.rails.len() {
            let drained = self.shared.rails[rail].drain(&mut self.completions);
            for index in 0..self.completions.len() {
                let completion = self.completions[index];
                let (peer, send) = qp::identify(completion.id);
                let (link, shared) = self.activate(peer);
                let outcome = match (completion.outcome, send) {
                    (Ok(_), Some(number)) => {
                        link.complete(shared, rail, number);
                        Ok(())
                    }
                    (Ok(word), None) => link.handle_immediate(shared, word),
                    (Err(FLUSHED), _) if link.is_live() => {
                        if self.flushed.last() != Some(&(peer, rail)) {
                            self.flushed.push((peer, rail));
                        }
                        continue;
                    }
                    (Err(what), _) if link.is_live() => Err(shared.rails[rail].explain(what)),
                    (Err(_), _) => Ok(()),
                };
                if link.has_frame() {
                    self.links.add_to(READABLE, peer);
                }
                self.failures.extend(outcome.err().map(|cause| (peer, cause)));
                self.is_dirty = true;
            }
            self.completions.clear();
            if let Err(error) = drained {
                self.fail_rail(rail, None, &error.to_string());
            }
        }
        while let Some(peer) = self.shared.ring_pool.recalls.pop() {
            self.activate(peer).0.recall_pooled_ring();
        }
    }

    /// Returns whether no link is left with a backlog. Those that are stay due.
    #[inline]
    pub(crate) fn advance_due(&mut self) -> bool {
        self.end_failed();
        self.links.retain(DUE, |peer, link| {
            if let Err(cause) = link.advance(&mut self.shared) {
                self.failures.push((peer, cause));
            }
            link.has_backlog()
        });
        self.end_failed();
        self.links.is_empty(DUE)
    }

    #[inline]
    fn end_failed(&mut self) {
        while !self.failures.is_empty() || !self.flushed.is_empty() {
            // A flush has a reason, which another completion or the device may give.
            for (peer, rail) in std::mem::take(&mut self.flushed) {
                self.take_faults(rail);
                self.failures.push((peer, self.shared.rails[rail].explain(FLUSHED)));
            }
            for (peer, cause) in std::mem::take(&mut self.failures) {
                self.end(peer, cause, Ending::Failed);
            }
        }
    }

    /// Deals with whatever has made the descriptor readable.
    pub(crate) fn poll_descriptors(&mut self) {
        let mut ready = [MaybeUninit::<epoll::Event>::uninit(); 2 * MAX_RAILS + 1];
        let ready = epoll::wait(&self.epoll, &mut ready, Some(&Timespec::default()));
        let mut is_oob_due = !self.oob.is_armed();
        for event in ready.map_or(&mut [][..], |(ready, _)| ready) {
            match { event.data }.u64() {
                OOB => is_oob_due = true,
                rail => {
                    self.shared.rails[rail as usize].device.take_wake_ups();
                    self.take_faults(rail as usize);
                }
            }
        }
        if is_oob_due {
            self.poll_oob();
        }
    }

    fn take_faults(&mut self, rail: usize) {
        let own_port = self.shared.rails[rail].selected.port.number;
        while let Some(fault) = self.shared.rails[rail].device.next_fault() {
            match fault {
                Fault::Device(what) => self.fail_rail(rail, None, what),
                Fault::QueuePair(number, what) => self.fail_rail(rail, Some(number), what),
                Fault::PortDown(port) if port == own_port => {
                    self.fail_rail(rail, None, "the link went down")
                }
                Fault::PortDown(_) => {}
            }
        }
    }

    /// Fails the link that has queue pair `only` on the rail, or else all that have one.
    #[cold]
    pub(crate) fn fail_rail(&mut self, rail: usize, only: Option<u32>, what: &str) {
        for &peer in self.links.peers() {
            let number = self.links.find(peer).and_then(|link| link.queue_pair(rail));
            if number.is_some() && (only.is_none() || only == number) {
                self.failures.push((peer, self.shared.rails[rail].explain(what)));
            }
        }
    }

    #[cold]
    fn poll_oob(&mut self) {
        for (peer, event) in self.oob.poll() {
            self.is_dirty = true;
            let (cause, hung_up) = match event {
                OobEvent::Message(HELLO, hello) if hello.len() == size_of::<Hello>() => {
                    self.handle_hello(peer, &bytemuck::pod_read_unaligned(&hello));
                    continue;
                }
                OobEvent::Message(READY, _) => {
                    self.activate(peer).0.handle_ready();
                    continue;
                }
                OobEvent::Outage(event) => {
                    self.losses.push(event);
                    continue;
                }
                OobEvent::Message(..) => ("it sent a malformed verbs hello".to_owned(), false),
                OobEvent::Failed(cause) => (format!("its end of the link failed: {cause}"), false),
                OobEvent::Lost(cause, hung_up) => (cause, hung_up),
            };
            self.end(peer, cause, Ending::Reported { hung_up });
        }
        self.oob.arm();
    }

    fn handle_hello(&mut self, peer: Peer, hello: &Hello) {
        let (link, shared) = self.activate(peer);
        if link.stage == Stage::AwaitingHello {
            match link.connect(shared, hello) {
                Ok(()) => self.oob.send(peer, READY, &[]),
                Err(cause) => self.end(peer, cause, Ending::Failed),
            }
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
        self.losses.push(Event::Lost { peer, cause, hung_up });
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
