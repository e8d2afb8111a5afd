//! What comes of the wish for a connection, and how long to pause before the next try.

use std::time::Duration;

use crate::handshake::Terms;
use crate::socket::Socket;

const MAX_BACKOFF: Duration = Duration::from_secs(1);

/// The pause after this many failures in a row.
pub(crate) fn backoff(failures: u32) -> Duration {
    Duration::from_millis((1 << failures.min(16)) - 1).min(MAX_BACKOFF)
}

pub(crate) enum Outcome {
    /// It takes the place of any earlier connection for its purpose.
    Connected(Connected),
    /// The dial goes on.
    Unreached(Unreached),
    /// Only the peer can dial.
    NoAddress,
    /// The peer has proved itself, and wants no link.
    Declined,
}

pub(crate) struct Connected {
    pub socket: Socket,
    pub theirs: Terms,
    /// The sides see different ports, so the far end of the socket may not be the peer's kernel.
    pub is_proxied: bool,
}

/// Every address of the peer has failed.
pub(crate) struct Unreached {
    pub cause: String,
    /// At one of them nothing listens, or another job or program does. That may be another host.
    pub is_refused: bool,
    pub is_refused_everywhere: bool,
}
