//! How links begin and end. Both happen over the out-of-band channel.
//!
//! An end that needs a link, or hears that the other does, sends the address of the link's worker.

use std::time::{Duration, Instant};

use allfold_transport_core::oob::OobEvent;
use allfold_transport_core::{Event, Peer, Result, Transport};

use super::UcxTransport;
use crate::ffi::ucs_status_t;
use crate::link::State;
use crate::workers::WorkerId;

// The kinds of out-of-band message.
const ADDRESS: u64 = 1;
pub(super) const FAILURE: u64 = 2;

/// Polling out of band costs a system call, so a busy rank does it only this often.
const OOB_PERIOD: Duration = Duration::from_micros(500);
/// How long a failure of UCX waits for out-of-band word that the peer's process has ended.
const FAILURE_GRACE: Duration = Duration::from_millis(100);
/// Enough progress calls to take what a peer sent before it went, however busy the others are.
const LAST_PROGRESS_CALLS: usize = 4096;
/// How long UCX gets to end what a network still works on.
pub(super) const DRIVE_TIMEOUT: Duration = Duration::from_secs(1);

impl UcxTransport {
    /// Starts or advances the connection to `peer`, if that is needed.
    #[inline]
    pub(crate) fn ensure_connected(&mut self, peer: Peer) {
        if self.links.get(peer).state == State::Connecting {
            self.dial(peer);
        }
    }

    #[cold]
    fn dial(&mut self, peer: Peer) {
        if peer != self.me {
            self.send_address(peer);
            while let Some(event) = self.oob.receive(peer) {
                self.handle_oob(peer, event);
            }
        } else if self.has_worker(peer) {
            let address = self.worker(peer).address.clone();
            self.connect(peer, &address);
        }
    }

    /// Opens a worker for `peer` if it needs one, and fails the link if that cannot be done.
    fn has_worker(&mut self, peer: Peer) -> bool {
        if self.links.get(peer).worker != WorkerId::COMMON || !self.is_local(peer) {
            return true;
        }
        let hint = "Each rank on a host takes descriptors and shared memory for each other";
        let opened = self.open_worker(peer);
        opened.map_err(|error| self.fail_after_grace(peer, format!("{error}. {hint}"))).is_ok()
    }

    fn open_worker(&mut self, peer: Peer) -> Result<()> {
        let worker = self.workers.add()?;
        self.links.get(peer).worker = worker;
        self.sleep.watch(Some(self.workers[worker].descriptor()?))
    }

    /// Progresses UCX for something that `worker` does. Returns whether `is_done` held in time.
    pub(super) fn drive(
        &mut self,
        worker: WorkerId,
        mut is_done: impl FnMut(&mut Self) -> bool,
    ) -> bool {
        // No device works for a local peer's worker, so only progress calls can help.
        if worker != WorkerId::COMMON {
            return (0..LAST_PROGRESS_CALLS).any(|_| {
                is_done(self) || {
                    self.workers[worker].progress();
                    false
                }
            });
        }
        let deadline = Instant::now() + DRIVE_TIMEOUT;
        while !is_done(self) {
            if Instant::now() > deadline {
                return false;
            }
            if !self.advance() {
                std::thread::yield_now();
            }
        }
        true
    }

    /// After its link has been cut: waits until UCX is done with all that was lent for `peer`.
    pub(super) fn reclaim(&mut self, peer: Peer) {
        let (has_ended, worker) = (self.await_transfers(peer), self.links.get(peer).worker);
        // The common worker is lent only memory that outlives it.
        if worker == WorkerId::COMMON {
            return;
        }
        let has_ended = has_ended
            && self.drive(worker, |this| {
                this.reap_messages();
                this.sending.iter().all(|it| it.0 != peer)
            });
        self.sleep.mute(&mut self.workers[worker], true);
        self.workers.retire(worker, !has_ended);
        for (_, request, message) in self.sending.extract_if(.., |it| it.0 == peer) {
            self.workers.abandon(request);
            self.workers.inbox().pool.put(message);
        }
    }

    fn send_address(&mut self, peer: Peer) {
        let link = self.links.get(peer);
        let is_live = !matches!(link.state, State::Failed | State::Ended);
        if !link.has_sent_address && is_live && self.has_worker(peer) {
            let link = self.links.get(peer);
            link.has_sent_address = true;
            self.oob.send(peer, ADDRESS, &self.workers[link.worker].address);
        }
    }

    fn handle_oob(&mut self, peer: Peer, event: OobEvent) {
        match (event, self.links.get(peer).state) {
            (OobEvent::Message(ADDRESS, address), State::Connecting) if !address.is_empty() => {
                self.send_address(peer);
                if self.links.get(peer).state == State::Connecting {
                    self.connect(peer, &address);
                }
            }
            // This end has failed first, and is about to say why.
            (OobEvent::Message(ADDRESS, _), State::Failed) => {}
            (OobEvent::Message(..), _) => {
                self.abort(peer, "it broke the protocol for connecting");
            }
            (OobEvent::Failed(cause), _) => {
                self.end_after_arrivals(peer, format!("at its end, {cause}"), false);
            }
            (OobEvent::Outage(event), _) => self.events.push(event),
            (OobEvent::Lost(cause, hung_up), _) => self.end_after_arrivals(peer, cause, hung_up),
        }
    }

    fn connect(&mut self, peer: Peer, address: &[u8]) {
        // SAFETY: the address is a worker's, since the channel admits only ranks of the job.
        match unsafe { self.worker(peer).connect(address) } {
            Ok(endpoint) => self.links.get(peer).state = State::Open(endpoint),
            Err(error) => return self.fail_after_grace(peer, error.to_string()),
        }
        self.connected.push(peer);
        for (peer, kind, stamp) in std::mem::take(&mut self.early_controls) {
            self.send_control(peer, kind, stamp);
        }
        if self.links.get(peer).owes_credit() {
            self.send_control(peer, crate::message::kind::CREDIT, 0);
        }
    }

    pub(crate) fn poll_oob(&mut self) {
        let now = Instant::now();
        if self.oob_due.is_some_and(|due| now < due) {
            return;
        }
        self.oob_due = Some(now + OOB_PERIOD);
        self.reap_revoked();
        for (peer, event) in self.oob.poll() {
            self.handle_oob(peer, event);
        }
        while let Some((peer, cause, _)) = self.failures.first().filter(|it| it.2 <= now).cloned() {
            self.report_failure(peer, &cause);
            self.end_after_arrivals(peer, cause, false);
        }
    }

    /// Acts on the endpoints that UCX has given up.
    pub(crate) fn reap_endpoints(&mut self) {
        while let Some((endpoint, status)) = { self.workers.inbox().failures.pop() } {
            let is_its = |&peer: &Peer| self.links.get(peer).state == State::Open(endpoint);
            if let Some(peer) = self.connected.iter().copied().find(is_its) {
                self.fail(peer, status);
            }
        }
    }

    #[cold]
    pub(crate) fn fail(&mut self, peer: Peer, status: ucs_status_t) {
        let cause = format!("UCX reports: {}", self.workers.network.library.explain(status));
        self.fail_after_grace(peer, cause);
    }

    fn fail_after_grace(&mut self, peer: Peer, cause: String) {
        if !matches!(self.links.get(peer).state, State::Failed | State::Ended) {
            self.close_endpoint(peer);
            self.failures.push((peer, cause, Instant::now() + FAILURE_GRACE));
        }
    }

    /// Stops all sending to `peer`.
    pub(crate) fn close_endpoint(&mut self, peer: Peer) {
        match std::mem::replace(&mut self.links.get(peer).state, State::Failed) {
            State::Open(endpoint) => {
                self.destroy_idle_keys(peer);
                self.workers.close(endpoint);
            }
            State::Ended => self.links.get(peer).state = State::Ended,
            State::Connecting | State::Failed => {}
        }
    }

    fn end_after_arrivals(&mut self, peer: Peer, cause: String, hung_up: bool) {
        let _ = (0..LAST_PROGRESS_CALLS).all(|_| self.advance());
        self.reap_transfers();
        self.end(peer, cause, hung_up);
    }

    pub(super) fn report_failure(&mut self, peer: Peer, cause: &str) {
        if peer != self.me && self.links.get(peer).state != State::Ended {
            self.oob.close(peer, Some(cause));
        }
    }

    #[cold]
    pub(super) fn end(&mut self, peer: Peer, cause: String, hung_up: bool) {
        if self.links.get(peer).state == State::Ended {
            return;
        }
        self.close_endpoint(peer);
        self.links.get(peer).state = State::Ended;
        self.failures.retain(|(failed, ..)| *failed != peer);
        self.early_controls.retain(|(to, ..)| *to != peer);
        if peer != self.me {
            self.oob.close(peer, None);
        }
        self.reclaim(peer);
        self.events.push(Event::Lost { peer, cause, hung_up });
    }
}
