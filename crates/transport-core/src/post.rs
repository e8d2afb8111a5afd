//! What becomes of a send or a transfer.

/// Names a send whose source is still in use. A transport never repeats one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Ticket(pub u64);

/// The answer to [`Transport::send`](crate::Transport::send).
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[must_use]
pub enum Post {
    /// The frame is on its way, and the source can be reused.
    Done,
    /// The frame is on its way, and the source is in use until
    /// [`Event::SourceFree`](crate::Event::SourceFree).
    Pending(Ticket),
    /// Nothing was sent, because there is no room now.
    TryAgain,
}
