//! A put or a get between mapped heaps, whose target has yet to agree to its array.
//!
//! An RMA operation cannot be taken back once it is on its stream. So this copy is a launch, whose
//! command the engine posts only after the agreement. An operation behind it waits for its `OpId`,
//! and gives up if the heap fails first, which keeps all later signals back.

use allfold_gpu_core::{Command, Memcpy};

use super::OpTracker;
use super::tracker::OpId;
use crate::stream::LaunchHandle;

pub(crate) struct Deferred {
    pub(super) launch: LaunchHandle,
    /// `None` once it has been posted.
    copy: Option<Memcpy>,
    /// A replay has none.
    op: Option<OpId>,
    /// The call that takes effect with the agreement.
    pub(super) comparison: Option<u64>,
}

impl Deferred {
    pub fn new(launch: LaunchHandle, copy: Memcpy, op: Option<OpId>) -> Self {
        Self { launch, copy: (copy.bytes > 0).then_some(copy), op, comparison: None }
    }

    /// Returns whether the copy is complete. Its stream must have reached it, and its target agreed.
    pub(super) fn advance(&mut self, tracker: &OpTracker) -> bool {
        // SAFETY: the stream is held at this call, whose caller lends the buffer.
        self.copy.take_if(|&mut Memcpy { to, from, bytes }| unsafe {
            self.launch.post(&Command::copy(to, from, bytes as usize), 0)
        });
        if self.copy.is_some() {
            return false;
        }
        self.launch.finish();
        let is_complete = self.launch.is_idle();
        self.op.filter(|_| is_complete).inspect(|&op| tracker.end(op));
        is_complete
    }
}
