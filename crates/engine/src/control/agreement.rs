//! What the members of a failed group say to agree on its successor. Ranks are numbered as in the
//! group.

use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) enum AgreementMessage {
    /// Asks for the receiver's role: now, and whenever that changes.
    Ping,
    Pong(Role),
    /// A leader asks for the receiver's report: now, and whenever that changes.
    ReportRequest,
    /// With how much longer the sender will wait for late ranks. `None` while it takes no part.
    Report(Option<(Report, Duration)>),
    /// The receiver must shun the `absent` ranks, and then promise to accept no earlier ballot.
    Prepare {
        ballot: Ballot,
        absent: Vec<u32>,
    },
    Promise {
        ballot: Ballot,
        accepted: Option<(Ballot, Successor)>,
    },
    Accept(Ballot, Successor),
    Accepted(Ballot),
    /// The sender has promised this later ballot.
    Refusal(Ballot),
    /// The sender may go on without the receiver, who must not count it as gone.
    Shunned,
    Decision(Successor),
    /// There is a successor, and the receiver is not in it.
    LeftOut,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Role {
    /// Its program is not in `shrink`.
    #[default]
    Idle,
    Following,
    Leading,
    /// It leads, but has no quorum and nobody left to wait for.
    Stuck,
}

/// What a rank that takes part knows and wants.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Report {
    /// How many of the group's collectives it has finished.
    pub calls: u64,
    /// The ranks that it has proof of, that they will join nothing.
    pub gone: Vec<u32>,
    /// The other ranks whose links to it have ended.
    pub lost: Vec<u32>,
    /// The suspects that have not answered it.
    pub silent: Vec<u32>,
    /// The ranks that have already kept it waiting for a whole timeout.
    pub late: Vec<u32>,
    /// The ranks that its program wants left out.
    pub unwanted: Vec<u32>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Ballot {
    pub round: u32,
    pub leader: u32,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Successor {
    pub left_out: Vec<u32>,
    /// How many of the failed group's collectives all the others have finished.
    pub last_common_call: u64,
}
