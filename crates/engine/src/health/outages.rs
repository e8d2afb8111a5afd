//! Links that are down: logging them, and telling an outage from a peer that has ended.
//!
//! A peer that refuses connections may have ended, or be behind a firewall. Its *witnesses* have had
//! links to it since start-up, so they know. They are asked by an indirect probe.

use std::time::Duration;

use allfold_transport_core::{Peer, witnesses};

use super::log::LONGEST_GRACE;
use super::peers::{End, Outage};
use super::{Action, Input};

/// A rank's end often begins as an outage, which should not be logged as one.
const LOG_AFTER: Duration = Duration::from_secs(1);

pub(super) const ENDED: &str = "its process ended or closed the job";

pub(super) struct Outages {
    pub own: Peer,
    pub job_size: usize,
}

impl Outages {
    /// Does what is due for the link to `peer`, or else returns when something will be.
    pub fn check(&self, input: &mut Input, peer: Peer) -> Option<Result<Action, Duration>> {
        let presume_at = self.presume_at(input, peer);
        let record = input.failures.peers.entry(peer);
        let outage = record.outage.as_mut()?;
        let has_word = record.end.is_some() && outage.refused_at.is_some();
        if has_word || presume_at.is_some_and(|time| time <= input.now) {
            let cause = match *record.end.get_or_insert(End::Presumed) {
                End::Proven => ENDED.to_owned(),
                End::Presumed => outage.cause.clone(),
            };
            input.failures.peers.end_outage(peer);
            return Some(Ok(Action::EndLink(peer, cause)));
        }
        let log_at = (!outage.is_logged).then_some(outage.since + LOG_AFTER);
        if log_at.is_some_and(|time| time <= input.now) {
            outage.is_logged = true;
            let cause = outage.cause.clone();
            let link = self.describe(input, peer);
            let message =
                format!("{link} is down: {cause}. Calls wait for it, up to their timeouts.");
            return Some(Ok(Action::Warn(message)));
        }
        presume_at.into_iter().chain(log_at).min().map(Err)
    }

    pub fn resume(&self, input: &mut Input, peer: Peer) -> Option<Action> {
        let Outage { since, cause, is_logged, .. } = input.failures.peers.end_outage(peer)?;
        input.failures.peers.entry(peer).is_alive = false;
        let (link, lasted) = (self.describe(input, peer), input.now.saturating_sub(since));
        // A transport reports a short outage only once it is over, so its length is not known.
        Some(Action::Warn(match is_logged {
            true => format!("{link} has resumed after {lasted:.1?}, with nothing lost."),
            false => format!("{link} has resumed, with nothing lost. It was down because {cause}."),
        }))
    }

    fn describe(&self, input: &Input, peer: Peer) -> String {
        format!("rank {}: the link to {}", self.own.0, input.env.describe_peer(peer))
    }

    /// When to take a refusal for the peer's end. That needs other ranks to have ended or failed too,
    /// or else a firewall is as likely.
    fn presume_at(&self, input: &Input, peer: Peer) -> Option<Duration> {
        let peers = &input.failures.peers;
        let refused_at = peers
            .outage(peer)?
            .refused_at
            .filter(|_| !peers.get(peer).is_some_and(|it| it.is_alive))?;
        let others = || witnesses(peer, self.job_size).filter(|&it| it != self.own);
        let refuses = |it| peers.outage(it).is_some_and(|outage| outage.refused_at.is_some());
        let can_ask = others().any(|it| !input.links.is_lost(it) && !refuses(it));
        match can_ask {
            true => input.failures.are_recent().then_some(refused_at + LONGEST_GRACE),
            false => (input.failures.are_recent() || others().any(|it| input.links.is_lost(it)))
                .then_some(refused_at),
        }
    }
}
