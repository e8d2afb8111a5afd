//! Once two ranks are known to disagree: where it began, and who is in the minority.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use allfold_transport_core::{Error, ErrorKind, wording};
use serde::{Deserialize, Serialize};

use crate::history::{CALLS_KEPT, History, Sort};
use crate::host::Host;
use crate::spec::GroupSpec;

/// The most ranks that are asked, this one included.
const MOST_WITNESSES: usize = 32;
/// How long it waits for ranks that have yet to make the call.
const LONGEST_WAIT: Duration = Duration::from_millis(500);
const FIRST_PAUSE: Duration = Duration::from_millis(1);
const REMEDY: &str = "Every rank must make the same calls in the same order.";

/// A rank's latest calls, by their numbers.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Testimony(BTreeMap<u64, Told>);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Told {
    chain: u64,
    call: String,
    manner: String,
    is_uneven: bool,
}

impl Testimony {
    pub fn new(history: &History, group: &GroupSpec) -> Self {
        let modes = [
            (group.wide, ", wide"),
            (group.reproducible, ", reproducible"),
            (group.strict, ", strict"),
        ];
        let modes: String = modes.iter().filter(|(is_on, _)| *is_on).map(|(_, it)| *it).collect();
        let calls = history.entries().map(|(number, entry)| {
            let call = match entry.sort {
                Sort::Host => entry.signature.to_string(),
                Sort::Gpu => format!("{} on GPU memory", entry.signature),
                Sort::Agreement(offload) => format!("for offload to be {offload:?}"),
            };
            let manner = format!("{}{modes}", entry.algorithm);
            (number, Told { chain: entry.chain, call, manner, is_uneven: entry.signature.uneven })
        });
        Self(calls.collect())
    }

    fn latest(&self) -> u64 {
        self.0.last_key_value().map_or(0, |(&number, _)| number)
    }
}

pub(crate) struct Census {
    /// The rank that this one is known to disagree with.
    suspect: usize,
    /// The number of this rank's last call then.
    call: u64,
    /// `None` for a rank that has yet to answer.
    testimonies: BTreeMap<usize, Option<Testimony>>,
    /// The ranks whose answer is on its way.
    asked: BTreeSet<usize>,
    began: Duration,
    next_round: Duration,
    pub deadline: Duration,
}

impl Census {
    pub fn new(group: &GroupSpec, own: Testimony, suspect: usize, now: Duration) -> Self {
        let ranks = group.topology.ranks;
        let neighbours = (1..ranks).map(|step| (group.rank + step) % ranks);
        let others = neighbours.filter(|&rank| rank != suspect).take(MOST_WITNESSES - 2);
        let mut testimonies: BTreeMap<_, _> =
            others.chain([suspect]).map(|it| (it, None)).collect();
        let call = own.latest();
        testimonies.insert(group.rank, Some(own));
        let deadline = now + LONGEST_WAIT.min(group.timeout / 2);
        Self {
            suspect,
            call,
            testimonies,
            asked: BTreeSet::new(),
            began: now,
            next_round: now,
            deadline,
        }
    }

    pub fn hear(&mut self, rank: usize, testimony: Testimony) {
        if self.asked.remove(&rank) && testimony.0.len() <= CALLS_KEPT {
            self.testimonies.insert(rank, Some(testimony));
        }
    }

    /// The ranks that have yet to tell of the call in question.
    pub fn missing(&self) -> Vec<usize> {
        let call = self.first_difference().map_or(self.call, |first| first.min(self.call));
        let is_missing =
            |told: &Option<Testimony>| told.as_ref().is_none_or(|it| it.latest() < call);
        self.testimonies
            .iter()
            .filter(|(_, told)| is_missing(told))
            .map(|(&rank, _)| rank)
            .collect()
    }

    /// Those of `missing` to ask now, and when to come back. The pauses double.
    pub fn round(&mut self, mut missing: Vec<usize>, now: Duration) -> (Vec<usize>, Duration) {
        let is_due = now >= self.next_round;
        if is_due {
            self.next_round = now + FIRST_PAUSE.max(now - self.began);
        }
        missing.retain(|&rank| is_due && self.asked.insert(rank));
        (missing, self.next_round.min(self.deadline))
    }

    fn told(&self, number: u64) -> impl Iterator<Item = (usize, &Told)> {
        let told = self.testimonies.iter();
        told.filter_map(move |(&rank, told)| Some((rank, told.as_ref()?.0.get(&number)?)))
    }

    fn first_difference(&self) -> Option<u64> {
        let mut chains = BTreeMap::new();
        let calls = self.testimonies.values().flatten().flat_map(|testimony| &testimony.0);
        let differing =
            calls.filter(|(number, it)| *chains.entry(**number).or_insert(it.chain) != it.chain);
        differing.map(|(&number, _)| number).min()
    }

    pub fn verdict(&self, host: &Host, group: &GroupSpec) -> Error {
        let (message, blamed) = match self.first_difference() {
            Some(number) => self.blame_minority(number, host, group),
            None => self.blame_both(host, group),
        };
        group.blame(Error::new(ErrorKind::Mismatch, message), blamed)
    }

    /// No record differs, so it is the counts of an uneven call, or a call that is forgotten.
    fn blame_both(&self, host: &Host, group: &GroupSpec) -> (String, Vec<usize>) {
        let pair = [group.rank.min(self.suspect), group.rank.max(self.suspect)];
        let [one, other] = pair.map(|rank| host.describe(group, rank));
        let number = self.call;
        let message = match self.told(number).find(|(rank, _)| *rank == group.rank) {
            Some((_, Told { call, is_uneven: true, .. })) => format!(
                "in call #{number}, {call}, {one} and {other} disagree on the length of a block. \
                 What one rank sends must be as long as what the other expects."
            ),
            _ => format!("{one} and {other} made different calls, by call #{number}. {REMEDY}"),
        };
        (message, pair.into())
    }

    fn blame_minority(&self, number: u64, host: &Host, group: &GroupSpec) -> (String, Vec<usize>) {
        let mut parties: Vec<(&Told, Vec<usize>)> = Vec::new();
        for (rank, told) in self.told(number) {
            match parties.iter_mut().find(|(theirs, _)| theirs.chain == told.chain) {
                Some((_, ranks)) => ranks.push(rank),
                None => parties.push((told, vec![rank])),
            }
        }
        parties.sort_by_key(|(_, ranks)| ranks.len());
        let sizes = || parties.iter().rev().map(|(_, ranks)| ranks.len());
        let has_winner = sizes().next() > sizes().nth(1);
        let losers = &parties[..parties.len() - usize::from(has_winner)];
        let mut blamed: Vec<_> = losers.iter().flat_map(|(_, ranks)| ranks.clone()).collect();
        blamed.sort_unstable();

        let first = parties[0].0;
        let calls_differ = parties.iter().any(|(told, _)| told.call != first.call);
        let manners_differ = parties.iter().any(|(told, _)| told.manner != first.manner);
        let say = |(told, ranks): &(&Told, Vec<usize>)| {
            let who = match ranks[..] {
                [rank] => host.describe(group, rank),
                _ => wording::ranks(ranks),
            };
            match calls_differ || !manners_differ {
                true => format!("{who} called {}", told.call),
                false => format!("{who} called {} with the options [{}]", told.call, told.manner),
            }
        };
        let mut said: Vec<_> = parties.iter().map(say).collect();
        let last = said.pop().unwrap_or_default();
        said.truncate(4);
        let how = match first.is_uneven {
            _ if calls_differ || manners_differ => "",
            true => ", with other counts",
            false => ", after different calls that are no longer on record",
        };
        (format!("as call #{number}, {} where {last}{how}. {REMEDY}", said.join(" and ")), blamed)
    }
}
