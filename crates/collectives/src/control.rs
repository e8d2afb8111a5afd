//! Messages on the control lane, and their encoding.
//!
//! A `key` names a group. Ranks are numbered as in the job unless a field says otherwise, and
//! none is trusted to be in range.

use allfold_transport_core::{Error, ErrorKind};
use serde::{Deserialize, Serialize};

use crate::diagnosis::{Finding, Hop, Testimony};
use crate::history::Mark;
use crate::spec::GroupSpec;

/// The most of a failure's text, and of its blamed ranks, that travels.
const MAX_TEXT_BYTES: usize = 4096;
const MAX_BLAMED: usize = 1024;
const MAX_NAME_BYTES: usize = 128;

/// The kinds of failure that can spread through a group, by their number on the wire.
const KINDS: [ErrorKind; 7] = [
    ErrorKind::Protocol,
    ErrorKind::PeerLost,
    ErrorKind::Mismatch,
    ErrorKind::Deadline,
    ErrorKind::Aborted,
    ErrorKind::OutOfMemory,
    ErrorKind::Unavailable,
];

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) enum Control {
    /// One of the receiver's groups has failed.
    Notice {
        key: u64,
        failure: Failure,
    },
    /// A group of the job has failed, so its members may soon leave.
    Trouble(Failure),
    /// The sender is about to close this group, soon after a call of its own failed.
    Parting {
        key: u64,
        failure: Failure,
    },
    /// Asks for a sign of life, and compares calls.
    Ping(Heartbeat),
    Pong(Heartbeat),
    /// A ping that goes to `target`, and back, through `witness`.
    Echo {
        asker: u32,
        witness: u32,
        target: u32,
        wait: WaitId,
        is_answer: bool,
    },
    /// Asks the receiver whom it waits for in turn. The last hop has waited for `waited_ms`, and
    /// a rank counts as silent after `patience_us`.
    Trace {
        path: Vec<Hop>,
        waited_ms: u64,
        patience_us: u64,
    },
    /// The end of a trace, on its way back. The receiver made hop number `to`.
    Found {
        finding: Finding,
        to: usize,
    },
    AskHistory {
        key: u64,
    },
    History {
        key: u64,
        testimony: Testimony,
    },
    Succession {
        key: u64,
        motion: Motion,
    },
}

/// A wait, by the key of its channel and by a number that its rank gave it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct WaitId {
    pub key: u64,
    pub number: u64,
}

impl WaitId {
    pub fn is_collective(self) -> bool {
        self.key.is_multiple_of(2)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Heartbeat {
    pub wait: WaitId,
    /// How far the sender has come in that group.
    pub mark: Mark,
}

/// A step in the choice of a failed group's successor. Ranks are numbered as in the group.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) enum Motion {
    /// Asks a rank whether it takes part.
    Canvass,
    Stand,
    /// Comes before the vote of this rank, which cannot hear the other one that was blamed.
    Deaf(u32),
    /// The sender's vote, and those that it was given.
    Votes(Vec<u32>),
    /// The successor has all ranks but these.
    Decision {
        left_out: Vec<u32>,
    },
    /// Only this many ranks voted for the sender, which is too few.
    NoQuorum {
        voters: u32,
    },
}

/// A group's failure, as it travels.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Failure {
    key: u64,
    group: String,
    /// Only one send or receive failed.
    pub is_of_message: bool,
    kind: u8,
    text: String,
    /// Numbered as in the group.
    blamed: Vec<usize>,
    pub culprits: Vec<usize>,
}

impl Failure {
    pub fn new(group: &GroupSpec, error: &Error) -> Self {
        let some = |ranks: &[usize]| ranks[..ranks.len().min(MAX_BLAMED)].to_vec();
        Self {
            key: group.key,
            group: clip_name(&group.name),
            is_of_message: false,
            kind: KINDS.iter().position(|kind| *kind == error.kind()).unwrap_or(0) as u8,
            text: clip(&error.to_string(), MAX_TEXT_BYTES),
            blamed: some(error.blamed()),
            culprits: some(error.culprits()),
        }
    }

    pub fn to_error(&self) -> Error {
        let kind = KINDS.get(usize::from(self.kind)).copied().unwrap_or(ErrorKind::Protocol);
        Error::new(kind, &self.text)
            .blaming(self.blamed.clone())
            .with_culprits(self.culprits.clone())
    }

    /// Whether a message of `group` has failed because a rank was lost.
    pub fn is_loss_in(&self, group: &GroupSpec) -> bool {
        self.key == group.key && self.to_error().kind() == ErrorKind::PeerLost
    }

    /// Whether it is `group` that has failed.
    pub fn is_of(&self, group: &GroupSpec) -> bool {
        self.key == group.key && !self.is_of_message
    }

    /// As an error of another group quotes it.
    pub fn quote(&self) -> String {
        let what = if self.is_of_message { "a message on group" } else { "group" };
        format!("{what} {:?} had failed: {}", self.group, self.text)
    }
}

pub(crate) fn clip_name(name: &str) -> String {
    clip(name, MAX_NAME_BYTES)
}

fn clip(text: &str, bytes: usize) -> String {
    let end = (0..=bytes.min(text.len())).rfind(|&end| text.is_char_boundary(end));
    text[..end.unwrap_or(0)].to_owned()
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
