//! Shrinking: how the survivors of a failed group form a new one, its *successor*.
//!
//! The operation is that of `MPI_Comm_shrink` in ULFM (Bland et al., "Post-failure recovery of MPI
//! communication capability", 2013). [`agreement`] is its state machine, and this file runs that
//! over the control channel. `lineage.rs` remembers which group has followed which.

mod agreement;
mod lineage;

use std::sync::Arc;
use std::time::Duration;

use allfold_collectives::GroupSpec;
use allfold_transport_core::{Channels, Error, ErrorKind, Result};

use self::agreement::{Agreement, Links, Outcome, Output, Presence, Shortfall, Wish};
pub(crate) use self::lineage::Lineage;
use crate::completion::Completion;
use crate::control::{AgreementMessage, Control, Report, Successor};
use crate::group_id::{GroupId, PerGroup};
use crate::services::Services;

struct Shrink {
    agreement: Agreement,
    /// The calls that wait for the outcome. There are several if one was dropped, and made again.
    callers: Vec<Arc<dyn Completion>>,
}

/// The shrinks of all of a rank's groups.
#[derive(Default)]
pub(crate) struct Membership {
    shrinks: PerGroup<Box<Shrink>>,
    pub lineage: Lineage,
}

/// One call of `shrink`.
pub(crate) struct Request<'a> {
    pub timeout: Duration,
    /// How many of the group's collectives this rank has finished.
    pub calls: u64,
    /// The ranks of the job that the caller wants left out.
    pub unwanted: &'a [usize],
    pub failure: &'a Error,
}

struct GroupLinks<'a>(&'a GroupSpec, &'a mut Channels);

impl Links for GroupLinks<'_> {
    fn presence(&mut self, rank: usize) -> Presence {
        let Self(group, channels) = self;
        let channel = group.channel(channels, rank);
        channels.watch(channel);
        match channels.close_reason(channel) {
            None => Presence::Unknown,
            Some(_) if channels.has_left(channel) => Presence::Gone,
            Some(_) => Presence::OutOfReach,
        }
    }

    fn lost(&self) -> Vec<usize> {
        self.1.lost_peers().iter().filter_map(|&peer| self.0.find(peer)).collect()
    }
}

impl Membership {
    fn shrink(&mut self, id: GroupId, group: &GroupSpec) -> &mut Shrink {
        self.shrinks.get_or_insert_with(id, || {
            let agreement = Agreement::new(group.rank, group.topology.ranks);
            Box::new(Shrink { agreement, callers: Vec::new() })
        })
    }

    pub fn start(
        &mut self,
        (id, group): (GroupId, &GroupSpec),
        request: &Request,
        now: Duration,
        completion: Arc<dyn Completion>,
    ) {
        let shrink = self.shrink(id, group);
        shrink.agreement.begin(wish(group, request), now);
        shrink.callers.push(completion);
    }

    pub fn successor(&self, id: GroupId) -> Option<&Successor> {
        self.shrinks.get(id)?.agreement.successor()
    }

    pub fn handle(
        &mut self,
        (id, group): (GroupId, &GroupSpec),
        services: &mut Services,
        from: usize,
        message: AgreementMessage,
    ) {
        let shrink = self.shrink(id, group);
        shrink.agreement.handle(from, message, services.now());
        shrink.carry_out(group, services);
    }

    /// Returns the next deadline, unless no shrink is running.
    pub fn check(
        &mut self,
        (id, group): (GroupId, &GroupSpec),
        services: &mut Services,
        now: Duration,
    ) -> Option<Duration> {
        let (shrink, channels) = (self.shrinks.get_mut(id)?, &mut services.datapath.channels);
        // A rank that has gone may first have said that it shuns this one.
        if channels.has_news() {
            return Some(now);
        }
        let state = shrink.agreement.advance(&mut GroupLinks(group, channels), now)?;
        shrink.carry_out(group, services);
        Some(state.map_or_else(
            |wake_at| wake_at,
            |outcome| {
                shrink.end(services, result_of(outcome, group));
                now
            },
        ))
    }

    pub fn restart_clock(&mut self, id: GroupId, now: Duration) {
        self.shrinks.get_mut(id).iter_mut().for_each(|it| it.agreement.restart_clock(now));
    }

    pub fn remove(&mut self, id: GroupId, services: &mut Services) {
        if let Some(mut shrink) = self.shrinks.take(id) {
            shrink.end(services, Err(Error::new(ErrorKind::PeerLost, "the group was closed")));
        }
    }
}

impl Shrink {
    fn carry_out(&mut self, group: &GroupSpec, services: &mut Services) {
        for output in self.agreement.take_outputs() {
            match output {
                Output::Send(rank, message) => {
                    services.send(group.peer(rank), &Control::Shrink { key: group.key, message })
                }
                Output::Shun(rank) => services.shun(group.peer(rank)),
            }
        }
    }

    fn end(&mut self, services: &mut Services, result: Result<()>) {
        services.finished.extend(self.callers.drain(..).map(|caller| (caller, result.clone())));
    }
}

fn wish(group: &GroupSpec, request: &Request) -> Wish {
    let members =
        |ranks: &[usize]| Vec::from_iter(ranks.iter().filter_map(|&it| group.find_in_job(it)));
    let Request { timeout, calls, unwanted, failure } = *request;
    let (kind, culprits) = (failure.root_kind(), failure.culprits());
    let is_absence = matches!(kind, ErrorKind::PeerLost | ErrorKind::Deadline);
    let suspects = members(if is_absence { culprits } else { &[] });
    // Of the two ends of a cut link, neither has been late.
    let late =
        members(if kind == ErrorKind::Deadline && culprits.len() == 1 { culprits } else { &[] });
    let [late, unwanted] =
        [late, members(unwanted)].map(|it| it.into_iter().map(|rank| rank as u32).collect());
    let has_timed_out = kind == ErrorKind::Deadline;
    Wish {
        timeout,
        has_timed_out,
        suspects,
        report: Report { calls, late, unwanted, ..Report::default() },
    }
}

fn result_of(outcome: Outcome, group: &GroupSpec) -> Result<()> {
    let count = match outcome {
        Outcome::Member => return Ok(()),
        Outcome::LeftOut => {
            let error = Error::new(ErrorKind::Aborted, "the other ranks went on without this one");
            return Err(group.blame(error, [group.rank]));
        }
        Outcome::NoQuorum(Some(Shortfall { voters, alive, .. })) => {
            format!("only {voters} of the {alive} ranks that may be alive")
        }
        Outcome::NoQuorum(None) => "too few of the ranks that may be alive".to_owned(),
    };
    let message = format!(
        "{count} took part, and the others may be forming a group of their own. It can be tried again."
    );
    Err(Error::new(ErrorKind::PeerLost, message))
}
