//! Messages on the control lane, and their encoding.

use allfold_transport_core::{Error, ErrorKind};

/// The most of a failure's text, and of its blamed ranks, that travels.
const MAX_TEXT_BYTES: usize = 2048;
const MAX_BLAMED: usize = 32;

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

/// Tells a rank that one of its groups has failed, and why.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Notice {
    pub group_key: u64,
    pub failure: Error,
}

impl Notice {
    pub fn encode(&self) -> Vec<u8> {
        let kind = KINDS.iter().position(|kind| *kind == self.failure.kind()).unwrap_or(0);
        let blamed = &self.failure.blamed()[..self.failure.blamed().len().min(MAX_BLAMED)];
        let text = self.failure.to_string();
        let mut bytes = self.group_key.to_le_bytes().to_vec();
        bytes.push(kind as u8);
        bytes.extend((blamed.len() as u16).to_le_bytes());
        bytes.extend(blamed.iter().flat_map(|&rank| (rank as u32).to_le_bytes()));
        bytes.extend(text.bytes().take(MAX_TEXT_BYTES));
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (group_key, bytes) = bytes.split_first_chunk()?;
        let (&kind, bytes) = bytes.split_first()?;
        let (count, bytes) = bytes.split_first_chunk()?;
        let (blamed, text) = bytes.split_at_checked(4 * usize::from(u16::from_le_bytes(*count)))?;
        let blamed = blamed.as_chunks().0.iter().map(|rank| u32::from_le_bytes(*rank) as usize);
        let failure = Error::new(*KINDS.get(usize::from(kind))?, String::from_utf8_lossy(text));
        Some(Self { group_key: u64::from_le_bytes(*group_key), failure: failure.blaming(blamed) })
    }
}
