//! An error in the bounded form in which ranks pass it on.

use allfold_collectives::GroupSpec;
use allfold_transport_core::{Error, ErrorKind};
use serde::{Deserialize, Serialize};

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

/// A group's failure, as it travels.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Failure {
    key: u64,
    group: String,
    /// Only one send or receive failed.
    pub is_of_message: bool,
    kind: u8,
    root_kind: u8,
    text: String,
    /// Numbered as in the group.
    blamed: Vec<usize>,
    pub culprits: Vec<usize>,
}

impl Failure {
    pub fn new(group: &GroupSpec, error: &Error) -> Self {
        let some = |ranks: &[usize]| ranks[..ranks.len().min(MAX_BLAMED)].to_vec();
        let number = |kind| KINDS.iter().position(|&it| it == kind).unwrap_or(0) as u8;
        Self {
            key: group.key,
            group: clip_name(&group.name),
            is_of_message: false,
            kind: number(error.kind()),
            root_kind: number(error.root_kind()),
            text: clip(&error.to_string(), MAX_TEXT_BYTES),
            blamed: some(error.blamed()),
            culprits: some(error.culprits()),
        }
    }

    pub fn to_error(&self) -> Error {
        Error::new(kind(self.kind), &self.text)
            .rooted_in(self.root_kind())
            .blaming(self.blamed.clone())
            .with_culprits(self.culprits.clone())
    }

    pub fn root_kind(&self) -> ErrorKind {
        kind(self.root_kind)
    }

    /// Whether it names the two ends of the link between these ranks of the job.
    pub fn is_cut_between(&self, one: usize, other: usize) -> bool {
        self.culprits == [one.min(other), one.max(other)]
            && matches!(self.root_kind(), ErrorKind::PeerLost | ErrorKind::Deadline)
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

fn kind(number: u8) -> ErrorKind {
    KINDS.get(usize::from(number)).copied().unwrap_or(ErrorKind::Protocol)
}

pub(crate) fn clip_name(name: &str) -> String {
    clip(name, MAX_NAME_BYTES)
}

fn clip(text: &str, bytes: usize) -> String {
    let end = (0..=bytes.min(text.len())).rfind(|&end| text.is_char_boundary(end));
    text[..end.unwrap_or(0)].to_owned()
}
