//! A group's record of its latest calls. `report.rs` is how ranks tell each other of it, and
//! `options.rs` holds the options that they compare with it.

mod options;
mod report;

use std::fmt;

use allfold_collectives::{Algorithm, Collective, Offload, Signature, mix};
use allfold_gpu_core::device::chain;
use allfold_reduce::DataType;
use serde::{Deserialize, Serialize};

pub use self::options::SharedOptions;
pub(crate) use self::report::{Histories, HistoryReport};

/// How many of a group's calls are remembered. Ranks drop longer reports, so it is part of the
/// protocol.
pub(crate) const CALLS_KEPT: usize = 64;

/// How a call runs, which its signature does not say.
#[derive(Clone, Copy)]
pub(crate) enum CallKind {
    Host,
    /// With its number among the captured calls, or 0.
    Gpu {
        captured: u32,
        is_device_driven: bool,
    },
    Agreement(Offload),
}

#[derive(Clone, Copy)]
pub(crate) struct Entry {
    pub signature: Signature,
    pub algorithm: Algorithm,
    pub kind: CallKind,
    /// A hash of this call and all before it.
    pub hash: u64,
}

impl Entry {
    /// Whether the call can succeed only once every rank has made it. An offloaded call does not
    /// count, because a switch may not compare stamps.
    fn hears_from_all(&self) -> bool {
        let Signature { collective, uneven, .. } = self.signature;
        !collective.is_rooted() && !uneven && self.algorithm != Algorithm::InNetwork
    }
}

/// How far a rank has come in a group.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Watermark {
    pub started: u64,
    pub succeeded: u64,
    /// The history hash of the last call that has started.
    pub hash: u64,
}

pub(crate) struct History {
    ring: Vec<Entry>,
    /// How many calls came before the first that the ring has ever held.
    skipped: u64,
    started: u64,
    hash: u64,
}

impl History {
    /// Ranks that differ in their options then differ in every call.
    pub fn new(options: SharedOptions) -> Self {
        Self { ring: Vec::with_capacity(CALLS_KEPT), skipped: 0, started: 0, hash: mix(options.0) }
    }

    /// Records the start of a call.
    #[inline]
    pub fn add(&mut self, signature: Signature, algorithm: Algorithm, call: u64, kind: CallKind) {
        self.push(Entry { signature, algorithm, kind, hash: chain(self.hash, call) });
    }

    /// Records the start of a call that a kernel has counted and hashed. Earlier ones may be missing.
    pub fn add_as(&mut self, number: u64, entry: Entry) {
        if number != self.started + 1 {
            self.ring.clear();
            (self.skipped, self.started) = (number - 1, number - 1);
        }
        self.push(entry);
    }

    #[inline]
    fn push(&mut self, entry: Entry) {
        let at = self.position(self.started + 1);
        match self.ring.get_mut(at) {
            Some(oldest) => *oldest = entry,
            None => self.ring.push(entry),
        }
        (self.started, self.hash) = (self.started + 1, entry.hash);
    }

    #[inline]
    fn position(&self, number: u64) -> usize {
        (number - 1 - self.skipped) as usize % CALLS_KEPT
    }

    /// The history hash of the last call that has started.
    #[inline]
    pub fn hash(&self) -> u64 {
        self.hash
    }

    pub fn mark(&self, succeeded: u64) -> Watermark {
        Watermark { started: self.started, succeeded, hash: self.hash }
    }

    /// Whether this rank's calls are known to differ from those that led another rank to `mark`.
    pub fn contradicts(&self, mark: Watermark) -> bool {
        self.hash_at(mark.started).is_some_and(|own| own != mark.hash)
    }

    pub fn started(&self) -> u64 {
        self.started
    }

    /// The history hash of the call with this number, if that call is remembered.
    pub fn hash_at(&self, number: u64) -> Option<u64> {
        let is_remembered = self.started.checked_sub(number)? < self.ring.len() as u64;
        is_remembered.then(|| self.ring[self.position(number)].hash)
    }

    /// How many of the calls that have `succeeded` every rank is known to have made alike.
    pub fn confirmed(&self, succeeded: u64) -> u64 {
        // A kernel's stamps cover only the calls that kernels have made.
        let vouches = |it: &Entry| !matches!(it.kind, CallKind::Gpu { is_device_driven: true, .. });
        let confirming = self.entries().filter(|(at, it)| *at <= succeeded && it.hears_from_all());
        confirming.filter(|(_, it)| vouches(it)).last().map_or(0, |(number, _)| number)
    }

    /// Whether the call with this `number` has started, and needs all ranks to succeed on any.
    pub fn hears_from_all(&self, number: u64) -> bool {
        self.entries().any(|(at, entry)| at == number && entry.hears_from_all())
    }

    /// The calls that are remembered, oldest first, with their numbers from 1.
    pub fn entries(&self) -> impl Iterator<Item = (u64, &Entry)> {
        let first = self.started - self.ring.len() as u64;
        (first..self.started).map(|at| (at + 1, &self.ring[self.position(at + 1)]))
    }
}

/// One of a rank's latest collective calls. It prints as `#7 all_reduce(sum, f32 x 1024): running`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CallRecord {
    pub(crate) number: u64,
    pub(crate) signature: Signature,
    pub(crate) state: CallState,
}

/// How far a call has come on this rank.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum CallState {
    /// The call waits for earlier calls.
    Queued,
    /// The call has started.
    Running,
    /// The call has ended well.
    Succeeded,
    /// The group failed before the call could end.
    Failed,
}

impl CallRecord {
    /// The call's place among the group's collective calls, from 1. Errors give the same number.
    pub fn number(&self) -> u64 {
        self.number
    }

    /// Which collective it is.
    pub fn collective(&self) -> Collective {
        self.signature.collective
    }

    /// The type of its elements.
    pub fn data_type(&self) -> DataType {
        self.signature.data_type
    }

    /// The elements in one rank's block, unless the blocks are uneven.
    pub fn count(&self) -> Option<usize> {
        (!self.signature.uneven).then_some(self.signature.count)
    }

    /// How far it has come.
    pub fn state(&self) -> CallState {
        self.state
    }
}

impl fmt::Display for CallRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = match self.state {
            CallState::Queued => "queued",
            CallState::Running => "running",
            CallState::Succeeded => "succeeded",
            CallState::Failed => "failed",
        };
        write!(f, "#{} {}: {state}", self.number, self.signature)
    }
}

/// What a rank has done in one group.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Collective calls that have succeeded.
    pub collectives: u64,
    /// The sum, over the collectives that have started, of the larger of input and output.
    pub collective_bytes: u64,
    /// Tagged messages that this rank has begun to send.
    pub messages_sent: u64,
    /// Tagged messages that have begun to arrive.
    pub messages_arrived: u64,
    /// How often one rank has kept a call waiting for long enough to be sent a liveness probe.
    pub stalls: u64,
}
