//! Messages on the control channel, and their encoding.
//!
//! A `key` names a group. Ranks are numbered as in the job unless a field says otherwise, and
//! none is trusted to be in range.
//!
//! `failure.rs` has the form in which errors travel, and `trace.rs` the result of a trace.
//! `agreement.rs` has the messages of a shrink. `early.rs` keeps messages for groups that this rank
//! has yet to make.

mod agreement;
mod early;
mod failure;
mod trace;

use std::fmt;

use serde::{Deserialize, Serialize};

pub(crate) use self::agreement::{AgreementMessage, Ballot, Report, Role, Successor};
pub(crate) use self::early::EarlyMessages;
pub(crate) use self::failure::{Failure, clip_name};
pub(crate) use self::trace::{Cause, Hop, RootCause, WaitId};
use crate::history::{HistoryReport, Watermark};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) enum Control {
    /// One of the receiver's groups has failed.
    GroupFailed {
        key: u64,
        failure: Failure,
    },
    /// A group of the job has failed, so its members may soon leave.
    FailureInJob(Failure),
    /// The sender is about to close this group, soon after a call of its own failed.
    Leaving {
        key: u64,
        failure: Failure,
    },
    /// The sender is leaving the job.
    Goodbye(Goodbye),
    /// A relay's answer to an indirect probe: its target has ended, with this last word.
    Ended {
        rank: u32,
        goodbye: Option<Goodbye>,
    },
    /// Asks for a sign of life, and compares calls.
    Probe(ProbeBody),
    ProbeReply(ProbeBody),
    IndirectProbe(IndirectProbe),
    /// Asks the receiver whom it waits for in turn. The last hop has waited for `waited_ms`, and
    /// a rank counts as silent after `probe_timeout_us`.
    Trace {
        path: Vec<Hop>,
        waited_ms: u64,
        probe_timeout_us: u64,
    },
    /// The end of a trace, on its way back. The receiver made hop number `to`.
    TraceResult {
        root_cause: RootCause,
        to: usize,
    },
    HistoryRequest {
        key: u64,
    },
    History {
        key: u64,
        report: HistoryReport,
    },
    Shrink {
        key: u64,
        message: AgreementMessage,
    },
    /// The group has ended on the sender. It may want a `History`, once the receiver has made as
    /// many calls.
    GroupEnded {
        key: u64,
        report: HistoryReport,
        wants_answer: bool,
    },
    /// The sender's heap agrees with the receiver's on `first` arrays, and has these next. Unless
    /// there are none, the receiver answers in kind.
    Arrays {
        key: u64,
        first: usize,
        arrays: Vec<Array>,
    },
}

/// A probe that goes to `target`, and back, through the rank `relay`.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct IndirectProbe {
    pub asker: u32,
    pub relay: u32,
    pub target: u32,
    pub wait: WaitId,
    /// The asker's link to the target has ended.
    pub is_lost: bool,
    pub is_answer: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct ProbeBody {
    pub wait: WaitId,
    /// How far the sender has come in that group.
    pub mark: Watermark,
}

/// A rank's last word. One that is killed, or whose program fails by itself, says none.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) enum Goodbye {
    Done,
    /// It has not gone on since this failure.
    After(Failure),
}

/// An array of a symmetric heap. All ranks must allocate the same ones.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Array {
    /// The name of its elements' type.
    pub element: String,
    pub len: usize,
}

impl fmt::Display for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} x {}", self.element, self.len)
    }
}

impl Control {
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_allocvec(self).expect("every field has a known length")
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (message, rest) = postcard::take_from_bytes(bytes).ok()?;
        rest.is_empty().then_some(message)
    }
}
