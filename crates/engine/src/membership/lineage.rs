//! Which group has followed which.
//!
//! A program whose successor fails may shrink the old group again. That must be the same agreement as
//! shrinking the successor, or two groups could form. So the old group keeps its failed *heir* open.

use crate::group_id::GroupId;

/// Each open group that has been shrunk, and its latest successor unless that was closed.
#[derive(Default)]
pub(crate) struct Lineage(Vec<(GroupId, Option<GroupId>)>);

impl Lineage {
    /// The group itself if it has not been shrunk.
    pub fn heir(&self, id: GroupId) -> Option<GroupId> {
        self.0.iter().find(|(group, _)| *group == id).map_or(Some(id), |&(_, heir)| heir)
    }

    pub fn is_heir(&self, id: GroupId) -> bool {
        self.0.iter().any(|&(_, heir)| heir == Some(id))
    }

    pub fn add(&mut self, id: GroupId, successor: GroupId) {
        self.replace(id, Some(successor));
        self.0.push((id, Some(successor)));
    }

    /// Returns the heir that the group has kept open.
    pub fn remove(&mut self, id: GroupId) -> Option<GroupId> {
        self.replace(id, None);
        self.0.extract_if(.., |(group, _)| *group == id).next()?.1
    }

    fn replace(&mut self, old: GroupId, new: Option<GroupId>) {
        self.0.iter_mut().filter(|(_, heir)| *heir == Some(old)).for_each(|it| it.1 = new);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_ancestor_has_the_latest_successor_as_its_heir_until_that_is_closed() {
        let ([first, second, third], mut lineage) = ([0, 1, 2].map(GroupId), Lineage::default());
        lineage.add(first, second);
        lineage.add(second, third);
        assert_eq!([first, second, third].map(|it| lineage.heir(it)), [Some(third); 3]);
        assert_eq!([first, second, third].map(|it| lineage.is_heir(it)), [false, false, true]);
        assert_eq!(lineage.remove(second), Some(third));
        assert_eq!(lineage.heir(second), Some(second));
        assert_eq!((lineage.remove(third), lineage.heir(first)), (None, None));
    }
}
