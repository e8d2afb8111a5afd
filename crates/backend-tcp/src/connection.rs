//! What a link's stream needs of a TCP connection. `socket` has the real one.

use std::fmt;
use std::io::IoSlice;

use rustix::io::Errno;

/// Why a connection carries no more.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Hangup {
    /// The far end closed it in good order: its FIN has come.
    Closed,
    Failed(Errno),
}

impl From<Errno> for Hangup {
    fn from(error: Errno) -> Self {
        Self::Failed(error)
    }
}

impl fmt::Display for Hangup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Closed => f.write_str("its connection closed"),
            Self::Failed(Errno::CONNRESET | Errno::PIPE) => f.write_str("its connection was reset"),
            Self::Failed(error) => write!(f, "its connection failed: {error}"),
        }
    }
}

/// Bytes that one end has acknowledged stay readable there, even after the connection has failed.
pub(crate) trait Connection {
    /// Reads what has arrived, which may be nothing. `into` must not be empty.
    fn read(&self, into: &mut [u8]) -> Result<usize, Hangup>;

    /// Writes what fits, which may be nothing.
    fn write(&self, bytes: &[u8]) -> Result<usize, Hangup>;

    /// The same, from several places.
    fn write_parts(&self, parts: &[IoSlice<'_>]) -> Result<usize, Hangup>;

    /// At least as many of the last bytes written as the far end has yet to acknowledge.
    fn unacknowledged(&self) -> u64;

    /// From now on nothing more arrives or is acknowledged. What has arrived can still be read.
    fn shut(&self);

    /// Ends the connection without a FIN of its own, and drops all that it holds.
    fn reset(&self);
}
