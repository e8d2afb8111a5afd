//! How a failed group gets its successor.

use std::sync::Arc;
use std::time::Duration;

use allfold_collectives::GroupSpec;
use allfold_transport_core::{Error, ErrorKind, Result};

use super::Engine;
use crate::completion::Completion;
use crate::group_id::GroupId;
use crate::membership::Request;

/// A successor that has just been opened.
pub struct Shrunk {
    /// Its name to the driver.
    pub group: GroupId,
    /// What it was made from.
    pub spec: GroupSpec,
    /// How many of the failed group's collectives all its members had finished.
    pub last_common_call: u64,
}

impl Engine {
    /// The group that a shrink of `id` is about: itself, or its latest successor if that has failed.
    fn group_to_shrink(&self, id: GroupId) -> Result<GroupId> {
        let heir = self.membership.lineage.heir(id);
        heir.filter(|&heir| heir == id || self.groups[heir].failure().is_some()).ok_or_else(|| {
            let message = "it has a successor already, which has not failed; use that group";
            Error::new(ErrorKind::InvalidArgument, message)
        })
    }

    /// Whether a shrink of an earlier group may yet need this one.
    pub(super) fn is_kept_as_heir(&self, id: GroupId) -> bool {
        self.groups[id].failure().is_some() && self.membership.lineage.is_heir(id)
    }

    /// Fails the group if it has not failed, and starts the choice of its successor.
    pub fn shrink(
        &mut self,
        id: GroupId,
        (timeout, unwanted): (Duration, &[usize]),
        completion: Arc<dyn Completion>,
    ) -> Result<()> {
        let id = self.group_to_shrink(id)?;
        let group = &self.groups[id];
        let reason = self.services.failures.reason_to_leave(group.activity());
        match reason.filter(|it| it.is_loss_in(group.spec())) {
            // The other survivors should hear of the loss, not of an abort.
            Some(loss) => self.fail(id, loss.to_error()),
            None => self.abort(id, "it began to shrink the group"),
        }
        let group = &self.groups[id];
        let failure = group.failure().expect("it has just failed");
        let request = Request { timeout, calls: group.counters().collectives, unwanted, failure };
        self.membership.start((id, group.spec()), &request, self.services.now(), completion);
        self.await_answers(id);
        Ok(())
    }

    /// After a shrink of `id` has succeeded. `template` has its ranks, and the successor's options.
    pub fn open_successor(&mut self, id: GroupId, template: &GroupSpec) -> Result<Shrunk> {
        let id = self.group_to_shrink(id)?;
        let failed = self.groups[id].spec();
        let successor = self.membership.successor(id).ok_or_else(|| {
            Error::new(ErrorKind::InvalidArgument, "another thread has shrunk it meanwhile")
        })?;
        let goes_on = |&rank: &usize| successor.left_out.binary_search(&(rank as u32)).is_err();
        let members = (0..failed.topology.ranks).filter(goes_on);
        let members = members.map(|rank| template.rank_of(failed.peer(rank)));
        let mut spec = template.subgroup(&Vec::from_iter(members))?;
        spec.set_key(failed.namespace_of_successor(), 0);
        spec.check()?;
        let last_common_call = successor.last_common_call;
        let group = self.open(spec.clone());
        self.membership.lineage.add(id, group);
        self.free_if_closed(id);
        Ok(Shrunk { group, spec, last_common_call })
    }
}
