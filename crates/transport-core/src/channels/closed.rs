//! The keys that have been closed, so that a late frame is not mistaken for an early one.

use std::collections::BTreeMap;

/// This many of the latest runs are always remembered, and never more than twice as many.
const RUNS_KEPT: u64 = 1024;

/// Runs of consecutive keys. Groups made alike have consecutive keys, and so cost one run in all.
#[derive(Default)]
pub struct ClosedKeys {
    /// By its first key: each run's last key, and the value of `clock` when it last grew.
    runs: BTreeMap<u64, (u64, u64)>,
    clock: u64,
}

impl ClosedKeys {
    pub fn contains(&self, key: u64) -> bool {
        self.runs.range(..=key).next_back().is_some_and(|(_, &(last, _))| key <= last)
    }

    pub fn insert(&mut self, key: u64) {
        if self.contains(key) {
            return;
        }
        let before = self.runs.range(..key).next_back().filter(|(_, (last, _))| last + 1 == key);
        let first = before.map_or(key, |(&first, _)| first);
        let after = key.checked_add(1).and_then(|next| self.runs.remove(&next));
        self.clock += 1;
        self.runs.insert(first, (after.map_or(key, |(last, _)| last), self.clock));
        if self.runs.len() as u64 > 2 * RUNS_KEPT {
            let mut times: Vec<_> = self.runs.values().map(|&(_, grown)| grown).collect();
            let (_, &mut median, _) = times.select_nth_unstable(RUNS_KEPT as usize);
            self.runs.retain(|_, &mut (_, grown)| grown >= median);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbours_merge_and_old_runs_are_forgotten() {
        let mut closed = ClosedKeys::default();
        for key in [5, 7, 6, 6, u64::MAX] {
            closed.insert(key);
        }
        assert_eq!(closed.runs.len(), 2);
        assert_eq!(
            [4, 5, 6, 7, 8].map(|key| closed.contains(key)),
            [false, true, true, true, false]
        );

        (1..=10_000).for_each(|run| closed.insert(10 * run));
        assert!(closed.runs.len() as u64 <= 2 * RUNS_KEPT);
        assert!((10_001 - RUNS_KEPT..=10_000).all(|run| closed.contains(10 * run)));
    }
}
