//! Failing a group, and telling its other ranks why.

use allfold_transport_core::{Error, ErrorKind, Peer};

use super::{Engine, GroupId, Host};
use crate::algorithms::doublings;
use crate::control::Notice;
use crate::spec::GroupSpec;

impl Host {
    /// The error for a rank of `group` that has gone.
    #[cold]
    pub(crate) fn lost(&self, group: &GroupSpec, rank: usize, cause: &str) -> Error {
        let message = format!("{} was lost: {cause}.", self.describe(group, rank));
        Error::new(ErrorKind::PeerLost, message).blaming([rank])
    }

    /// The error for a rank that has made a call wait for the whole of the group's timeout.
    #[cold]
    pub(crate) fn late(&self, group: &GroupSpec, rank: usize) -> Error {
        let (who, timeout) = (self.describe(group, rank), group.timeout);
        Error::new(ErrorKind::Deadline, format!("{who} kept it waiting for {timeout:?}."))
            .blaming([rank])
    }
}

impl Engine {
    pub(super) fn hear_notice(&mut self, peer: Peer, message: &[u8]) {
        let channels = &mut self.machine.channels;
        let Some(Notice { group_key, failure }) = Notice::decode(message) else {
            return channels.transport().abort(peer, "it sent a malformed control message");
        };
        if let Some(id) = self.groups.find(group_key) {
            self.fail(id, failure);
        } else if !channels.is_closed(group_key) {
            self.groups.early_failures.entry(group_key).or_insert(failure);
        }
    }

    /// Fails a group, and passes the cause on so that its other ranks blame the same. Returns
    /// whether that changed anything.
    #[cold]
    pub(super) fn fail(&mut self, id: GroupId, failure: Error) -> bool {
        let group = &mut self.groups[id].group;
        if group.has_failed() {
            return false;
        }
        let channels = &mut self.machine.channels;
        let notice = Notice { group_key: group.spec.key, failure };
        let (rank, ranks) = (group.spec.rank, group.spec.topology.ranks);
        // Those it exchanges data with hear it before they can see this rank go. The doubling
        // distances reach all the rest in a few hops.
        let mut listeners = channels.peers_of(group.spec.key);
        listeners.extend(channels.peers_of(group.spec.message_key()));
        listeners
            .extend(doublings(ranks).map(|distance| group.spec.peer((rank + distance) % ranks)));
        listeners.sort_unstable();
        listeners.dedup();
        for peer in listeners {
            channels.send_control(peer, notice.encode());
        }
        group.fail(notice.failure.clone(), &mut self.machine, &mut self.finished);
        self.busy.retain(|&busy| busy != id);
        self.mail(id, |mailbox, context| mailbox.fail(context, &notice.failure));
        self.stirred = true;
        self.machine.channels.flush();
        true
    }

    /// Fails every group, because this rank is going away with calls in flight.
    pub fn abandon(&mut self, why: &str) {
        for id in self.groups.ids() {
            let spec = &self.group(id).spec;
            self.fail(id, self.host.lost(spec, spec.rank, why));
        }
    }

    #[cold]
    pub(super) fn mismatch(&self, id: GroupId, rank: usize) -> Error {
        let group = self.group(id);
        let who = self.host.describe(&group.spec, rank);
        let call = group.current_call().map(ToString::to_string).unwrap_or_default();
        let message = format!(
            "{who} made a different call where rank {} called {call}. \
             Every rank must make the same calls in the same order.",
            group.spec.rank
        );
        Error::new(ErrorKind::Mismatch, message).blaming([rank])
    }
}
