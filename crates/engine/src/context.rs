//! The parts of the engine that it lends to a group's matcher or heap, for one call into them.

use allfold_collectives::{Datapath, GroupSpec};
use allfold_transport_core::{Channel, Error, ErrorKind, RdmaCaps};

use crate::completion::Finished;
use crate::env::Env;
use crate::health::FailureLog;

pub(crate) struct Context<'a> {
    pub datapath: &'a mut Datapath,
    pub env: &'a Env,
    pub group: &'a GroupSpec,
    pub failures: &'a mut FailureLog,
    pub finished: &'a mut Finished,
}

impl Context<'_> {
    pub fn lost(&self, rank: usize, cause: &str) -> Error {
        self.failures.lost(self.env, self.group, rank, cause)
    }

    /// The error for a `rank` whose `channel` has ended, as soon as it is known why.
    #[cold]
    pub fn explain_end(&mut self, rank: usize, channel: Channel) -> Option<Error> {
        let channels = &self.datapath.channels;
        let cause = channels.close_reason(channel)?;
        // A control message that says why it left may not have been read yet.
        let is_known = !channels.has_news()
            && (channels.has_left(channel) || !self.failures.awaits_explanation(self.group, rank));
        is_known.then(|| self.lost(rank, cause))
    }

    /// The error for a rank that has made a call wait for the whole of the group's timeout. A trace
    /// may have made a `diagnosis` of the wait for some rank.
    #[cold]
    pub fn late(&self, rank: usize, diagnosis: &Option<(usize, Error)>) -> Error {
        let Self { env, group, failures, .. } = self;
        match diagnosis {
            Some((traced, error)) if *traced == rank => error.clone(),
            // Only the longest wait is traced, and its cause is the best guess for the others.
            Some((_, error)) => {
                let late = env.late(group, rank, group.timeout);
                let late = Error::new(ErrorKind::Deadline, format!("{late} Meanwhile, {error}"));
                group.trace_to(
                    late.rooted_in(error.root_kind()),
                    error.culprits().to_vec(),
                    Some(rank),
                )
            }
            None => failures.late(env, group, rank, group.timeout),
        }
    }

    /// Opens the group's channel to `rank`, and returns it with its longest payload. A rank has
    /// none to itself.
    pub fn open_channel(&mut self, rank: usize) -> Option<(Channel, usize)> {
        let (channels, peer) = (&mut self.datapath.channels, self.group.peer(rank));
        let link = (rank != self.group.rank).then(|| channels.transport().link(peer))?;
        let (key, frames) = (self.group.message_key(), link.frames_in_flight.max(2));
        Some((channels.open(key, peer, frames, link.max_payload), link.max_payload))
    }

    /// Ends the link to a rank that has broken the protocol, and returns the error that blames it.
    #[cold]
    pub fn cut_off(&mut self, rank: usize, cause: &str) -> Error {
        self.datapath.channels.transport().abort(self.group.peer(rank), cause);
        let message = format!("{} was cut off: {cause}.", self.env.describe(self.group, rank));
        self.group.blame(Error::new(ErrorKind::Protocol, message), [rank])
    }

    /// This rank may leave or be late because of a call that failed so.
    #[cold]
    pub fn note_failure(&mut self, error: &Error) {
        self.failures.note_failed_message(self.group, error);
    }
}

/// Whether the group spans nodes that RDMA joins.
pub(crate) fn has_network(group: &GroupSpec) -> bool {
    group.topology.nodes > 1 && group.topology.between_nodes.reach != RdmaCaps::None
}
