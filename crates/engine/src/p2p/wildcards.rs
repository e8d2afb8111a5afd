//! Receives from any rank that may wait in vain, because a sender has died or all have left.
//!
//! No such receive can know whom it waits for. So each rank that is lost before its work was done
//! fails one of them, once, and the later ones go on with the other ranks. ULFM does the same by
//! having the program acknowledge each loss.

use std::collections::BTreeSet;
use std::time::Duration;

use allfold_transport_core::{Error, ErrorKind};

use super::stalls::Check;
use super::waits::{Need, WaitQueue};
use super::{Context, Matcher};
use crate::control::{Control, ProbeBody};
use crate::health::{NO_WAIT, TOLD_DIRECTLY, WATCH_AFTER, WATCH_AFTER_LOSS};

#[derive(Default)]
pub(super) struct Wildcards {
    /// Since when there have been any.
    pub since: Option<Duration>,
    /// How many ranks in a row, from the one after this, are known to have ended.
    ended_neighbours: usize,
    /// The ranks whose loss has failed a receive.
    reported: BTreeSet<usize>,
    has_linked: bool,
}

impl Matcher {
    pub(super) fn check_wildcards(&mut self, context: &mut Context<'_>, check: &mut Check) {
        if self.posted.wildcard().is_none() {
            return;
        }
        let since = *self.wildcards.since.get_or_insert(check.now);
        self.dirty = false;
        // What the living have sent already should come before the news of a loss.
        if check.has_waited(since, WATCH_AFTER_LOSS) {
            self.link_to_all(context);
            self.report_casualty(context, check);
        }
        if self.posted.wildcard().is_some() && check.has_waited(since, WATCH_AFTER) {
            self.fail_if_alone(context);
        }
        if self.dirty {
            check.wake_by(check.now);
        }
    }

    /// Only a link tells of a rank's end. In a large group, those that exist must do.
    fn link_to_all(&mut self, context: &mut Context<'_>) {
        let (group, channels) = (context.group, &mut context.datapath.channels);
        if !std::mem::replace(&mut self.wildcards.has_linked, true)
            && group.topology.ranks <= TOLD_DIRECTLY
        {
            for rank in (0..group.topology.ranks).filter(|&rank| rank != group.rank) {
                let channel = group.channel(channels, rank);
                channels.watch(channel);
                // The answer shows that it will say goodbye, unless it is killed.
                if !channels.has_spoken(group.peer(rank)) {
                    let probe =
                        Control::Probe(ProbeBody { wait: NO_WAIT, mark: Default::default() });
                    channels.send_control(group.peer(rank), &probe.encode());
                }
            }
        }
    }

    /// Fails the oldest receive that is waited for, of each tag.
    fn report_casualty(&mut self, context: &mut Context<'_>, check: &mut Check) -> Option<()> {
        let casualties = context.failures.casualties(context.group).map(|(rank, _)| rank);
        let unreported =
            Vec::from_iter(casualties.filter(|rank| !self.wildcards.reported.contains(rank)));
        let (rank, loss) = unreported.into_iter().find_map(|rank| {
            let is_casualty = !has_finished(context, rank)
                && context.failures.peers.confirm_casualty(context.group.peer(rank));
            Some((rank, is_casualty.then(|| self.watch(context, rank))??))
        })?;
        let (mut waiting, mut tags) = (Vec::new(), Vec::new());
        for blocks in [true, false] {
            let queue = WaitQueue { peer: None, need: Need::Message, blocks };
            waiting.extend(self.stall_check.waits.queued_by(queue, check.now));
        }
        for id in waiting {
            let tag = self.receives.get(&id).map(|receive| receive.wanted.tag);
            if !tags.contains(&tag) {
                tags.push(tag);
                self.end_receive(context, id, Err(loss.clone()));
            }
        }
        self.wildcards.reported.extend((!tags.is_empty()).then_some(rank));
        self.dirty |= !tags.is_empty();
        Some(())
    }

    fn fail_if_alone(&mut self, context: &mut Context<'_>) {
        let Some(close_reason) = self.watch_all(context) else { return };
        self.dirty = true;
        let own = self.index_of.get(&context.group.rank).map(|&own| &self.peers[own]);
        let sends_to_itself = own.is_some_and(|own| {
            own.outbox.has_frames() || own.channel.has_backlog(&context.datapath.channels)
        });
        while !sends_to_itself && let Some(id) = self.posted.wildcard() {
            self.end_receive(context, id, Err(close_reason.clone()));
        }
    }

    /// As `watch`, for all the other ranks. It is enough to watch one of them at a time.
    pub(super) fn watch_all(&mut self, context: &mut Context<'_>) -> Option<Error> {
        let (own, ranks) = (context.group.rank, context.group.topology.ranks);
        while self.wildcards.ended_neighbours + 1 < ranks {
            self.watch(context, (own + 1 + self.wildcards.ended_neighbours) % ranks)?;
            self.wildcards.ended_neighbours += 1;
        }
        let message = "every other rank has ended or closed the group.";
        let others = (0..ranks).filter(|&rank| rank != own);
        (ranks > 1).then(|| context.group.blame(Error::new(ErrorKind::PeerLost, message), others))
    }
}

/// A rank that has closed the group in good order owes it nothing, however it ends later.
fn has_finished(context: &mut Context<'_>, rank: usize) -> bool {
    let channel = context.group.channel(&mut context.datapath.channels, rank);
    context.datapath.channels.was_closed(channel)
        && !context.failures.has_reason(context.group, rank)
}
