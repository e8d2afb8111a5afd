//! Where newcomers go among a group's members.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

/// A process's place in the new job.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    pub rank: usize,
    /// The launcher's rank that it stands for. A newcomer that went last has none.
    pub launch_rank: Option<u32>,
}

/// Which ranks of the new job are newcomers. The members have the others, in their old order.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Order {
    pub size: usize,
    /// Ascending.
    pub newcomers: Vec<usize>,
}

impl Order {
    /// Orders processes by the ranks that they have from a launcher, and gives each newcomer's
    /// position. One whose rank is free goes before the first member with a higher rank, or with
    /// none. The others go last, in the order given.
    pub fn new(members: &[Option<u32>], newcomers: &[Option<u32>]) -> (Self, Vec<Position>) {
        let mut taken: BTreeSet<u32> = members.iter().flatten().copied().collect();
        let (mut replacements, mut others) = (BTreeMap::new(), Vec::new());
        for (index, launch_rank) in newcomers.iter().enumerate() {
            match launch_rank.filter(|&rank| taken.insert(rank)) {
                Some(rank) => _ = replacements.insert(rank, index),
                None => others.push((None, index)),
            }
        }
        let replacements = replacements.into_iter().map(|(rank, index)| (Some(rank), index));
        let mut positions = vec![Position { rank: 0, launch_rank: None }; newcomers.len()];
        let (mut ranks, mut passed) = (Vec::new(), 0);
        for (launch_rank, index) in replacements.chain(others) {
            let is_before = |member: &&Option<u32>| {
                launch_rank.is_none_or(|own| member.is_some_and(|theirs| theirs < own))
            };
            passed += members[passed..].iter().take_while(is_before).count();
            positions[index] = Position { rank: passed + ranks.len(), launch_rank };
            ranks.push(positions[index].rank);
        }
        (Self { size: members.len() + newcomers.len(), newcomers: ranks }, positions)
    }

    /// Each member's rank in the new job.
    pub fn members(&self) -> impl Iterator<Item = usize> {
        (0..self.size).filter(|rank| self.newcomers.binary_search(rank).is_err())
    }

    /// Whether it could have come from [`new`](Self::new).
    pub(super) fn is_valid(&self) -> bool {
        let Self { size, newcomers } = self;
        newcomers.is_sorted_by(|a, b| a < b)
            && newcomers.last().is_some_and(|last| last < size)
            && super::check_count(size - newcomers.len(), newcomers.len()).is_ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Digits are launch ranks, and a dash is none. Gives the newcomers' ranks.
    fn ranks(members: &str, newcomers: &str) -> Vec<usize> {
        let parse = |text: &str| Vec::from_iter(text.chars().map(|it| it.to_digit(10)));
        let (order, positions) = Order::new(&parse(members), &parse(newcomers));
        assert!(order.is_valid());
        assert_eq!(order.members().count(), members.len());
        assert!(positions.iter().all(|it| order.newcomers.contains(&it.rank)));
        positions.iter().map(|it| it.rank).collect()
    }

    #[test]
    fn a_replacement_takes_its_place() {
        assert_eq!(ranks("013", "2"), [2]);
        assert_eq!(ranks("12", "30"), [3, 0]);
        assert_eq!(ranks("05", "31"), [2, 1]);
        assert_eq!(ranks("01-", "2"), [2]);
    }

    #[test]
    fn others_go_last_as_they_came() {
        assert_eq!(ranks("02", "-21"), [3, 4, 1]);
        assert_eq!(ranks("02-", "11"), [1, 4]);
        assert_eq!(Order::new(&[Some(0)], &[Some(0)]).1[0].launch_rank, None);
    }

    #[test]
    fn a_malformed_order_is_found() {
        for (size, newcomers) in [(2, vec![]), (2, vec![2]), (3, vec![1, 1]), (1 << 21, vec![0])] {
            assert!(!Order { size, newcomers }.is_valid());
        }
    }
}
