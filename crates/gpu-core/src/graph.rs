//! What calls need in order to be captured in a graph.

use allfold_transport_core::Result;

use crate::handles::{Address, Stream};
use crate::launch::Launch;

/// A stream that suits its GPU.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CheckedStream {
    /// Which it is.
    pub stream: Stream,
    /// What is put on it goes into a graph, and runs whenever that is replayed.
    pub is_capturing: bool,
    /// Names the capture if there is one, and otherwise the stream. Unlike a handle, it is never
    /// used again.
    pub id: u64,
}

/// A [`Launch`] in a graph. Neither its method nor its drop calls the driver.
pub trait SavedLaunch: Send {
    /// Gives the launch once for each replay, when the stream has arrived. That stream waits meanwhile.
    fn take_replay(&mut self) -> Option<Box<dyn Launch>>;
}

/// A point in a stream or in a capture.
pub trait Event: Send {
    /// Moves it behind all that is on `stream` now.
    fn record(&mut self, stream: Stream) -> Result<()>;

    /// Has `stream` wait for that point.
    fn hold(&mut self, stream: Stream) -> Result<()>;

    /// Has `value` stored in a pinned word, once the CPU and all GPUs can see what came before that
    /// point. The point is not in a capture.
    ///
    /// # Safety
    ///
    /// The word is valid until then.
    unsafe fn report(&mut self, word: Address, value: u64) -> Result<()>;
}
