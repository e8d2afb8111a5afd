//! Calls that wait for the aggregator.
//!
//! Such a call most likely waits for a rank. The aggregator is asked which, and the failure detector
//! then watches that one.

use std::time::Duration;

use allfold_collectives::GroupSpec;
use allfold_in_network::{Awaited, Message, Refusal};
use allfold_transport_core::{Channel, Channels, ErrorKind, Peer};

use super::{Session, blame_aggregator, tell_aggregator};
use crate::env::Env;
use crate::health::{Stall, WATCH_AFTER_LOSS, WaitsFor, watch_after};

/// How long the ranks of a group, once all have met, wait for their aggregators' verdicts.
const LONGEST_JOIN: Duration = Duration::from_secs(10);
/// A real switch takes seconds to build a tree.
const LONGEST_TREE: Duration = Duration::from_secs(30);
const LONGEST_QUERY_PERIOD: Duration = Duration::from_secs(1);

/// What the aggregator has been asked, and has answered, during one stall.
pub(super) struct StallQuery {
    stalled_since: Duration,
    asked_at: Duration,
    next_at: Duration,
    is_answered: bool,
    awaited: Option<Awaited>,
}

impl StallQuery {
    pub fn note_answer(&mut self, awaited: Option<Awaited>) {
        (self.is_answered, self.awaited) = (true, awaited);
    }
}

impl Session {
    /// What the aggregator has said of the stall that began then, and the rank if it has named one.
    pub fn waits_for(
        &self,
        since: Option<Duration>,
        timeout: Duration,
    ) -> (WaitsFor, Option<Peer>) {
        match self.query.as_ref().filter(|it| Some(it.stalled_since) == since) {
            Some(&StallQuery { awaited: Some(Awaited { rank, is_guess, .. }), .. }) => {
                (WaitsFor::RankBehindAggregator { is_guess }, Some(Peer(rank)))
            }
            Some(it) if it.next_at > it.stalled_since + watch_after(timeout) => {
                (WaitsFor::Aggregator, None)
            }
            _ => (WaitsFor::Rank, None),
        }
    }

    pub fn awaits_join_reply(&self) -> bool {
        self.agreement.as_ref().is_some_and(|agreement| agreement.awaits_join_reply())
    }

    /// For a group that has waited `since` then for a join reply. Returns the next deadline.
    pub fn check_join(
        &mut self,
        is_lost: bool,
        (since, timeout): (Duration, Duration),
        now: Duration,
    ) -> Duration {
        let Some(agreement) = &mut self.agreement else { return now };
        let longest = if agreement.has_sent_handles { LONGEST_TREE } else { LONGEST_JOIN };
        let due = since + longest.min(timeout / 2);
        if now < due && !is_lost {
            return due;
        }
        agreement.join_reply =
            Some(Err(if is_lost { Refusal::Unreachable } else { Refusal::NoAnswer }));
        now
    }

    /// For a call that has waited on the session's `channel`. If the group `has_lost` a member, the
    /// aggregator is asked sooner.
    pub fn check_call(
        &mut self,
        (group, env): (&GroupSpec, &Env),
        (channels, channel): (&mut Channels, Channel),
        (stalled_since, timeout): (Duration, Duration),
        (now, has_lost): (Duration, bool),
    ) -> Stall {
        if let Some(cause) =
            channels.close_reason(channel).filter(|_| channels.is_lost(group.aggregator))
        {
            let what = format!("was lost: {cause}");
            return Stall::Failed(blame_aggregator(group, env, ErrorKind::PeerLost, &what));
        }
        let (period, deadline) = (watch_after(timeout), stalled_since + timeout);
        self.query.take_if(|query| query.stalled_since != stalled_since);
        let first = StallQuery {
            stalled_since,
            asked_at: stalled_since,
            next_at: stalled_since + period,
            is_answered: true,
            awaited: None,
        };
        let query = self.query.get_or_insert(first);
        if has_lost {
            query.next_at = query.next_at.min(query.asked_at + WATCH_AFTER_LOSS);
        }
        if now >= query.next_at && now < deadline {
            // An aggregator that has stopped answering cannot vouch for what it last said.
            query.awaited = query.awaited.filter(|_| query.is_answered);
            (query.is_answered, query.asked_at) = (false, now);
            let pause = ((now - stalled_since) / 8).min(LONGEST_QUERY_PERIOD).max(period);
            query.next_at = now + pause.min(if has_lost { WATCH_AFTER_LOSS } else { pause });
            tell_aggregator(group, channels, &Message::Ask(group.session_params().key));
        }
        // The rank that aborted says more in its own message, which is given time to come.
        let aborted_by = self.aborted_by.map(|(rank, heard)| (rank, heard + period));
        if let Some((rank, _)) = aborted_by.filter(|&(_, due)| now >= due) {
            query.awaited = Some(Awaited { rank, has_left: true, is_guess: false });
        }
        let times = aborted_by.map(|(_, due)| due).into_iter().chain([query.next_at]);
        let wake_at = times.filter(|&at| at > now).min();
        match query.awaited {
            Some(Awaited { rank, has_left, is_guess }) => {
                let channel = group.channel(channels, group.rank_of(Peer(rank)));
                // A rank whose channel has ended may just have finished early, so it counts as missing
                // only once the aggregator says that it has left. A plugin never says so. Behind one, or
                // after a death, a rank counts as missing unless it has closed its channel in good order.
                let is_missed = has_left || (is_guess || has_lost) && !channels.was_closed(channel);
                let close_reason =
                    channels.close_reason(channel).filter(|_| is_missed).map(str::to_owned);
                Stall::Watch { channel, close_reason, wake_at }
            }
            None if now < deadline => Stall::Until(wake_at.map_or(deadline, |it| it.min(deadline))),
            None => {
                let what = format!("or another in its tree has kept it waiting for {timeout:?}");
                Stall::Failed(blame_aggregator(group, env, ErrorKind::Deadline, &what))
            }
        }
    }
}
