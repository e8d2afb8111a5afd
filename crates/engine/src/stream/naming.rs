//! How calls on GPU memory appear in a group's history.

use allfold_collectives::mix;

use crate::history::CallKind;

/// Keeps a call on GPU memory from passing for the same call on host memory.
const ON_GPU: u64 = 0x6770_755f_6361_6c6c;

/// What tells a call on GPU memory from others with its arguments.
#[derive(Clone, Copy)]
pub(crate) struct Naming {
    /// Its id on this rank if it is captured, or else 0.
    pub id: u32,
    /// Its number among the collectives that its group has captured, from 1, or else 0. Graphs with the
    /// same calls on other buffers must not meet.
    pub(super) nth: u32,
}

impl Naming {
    /// What the history has for a call whose plan has this hash.
    pub fn hash(self, plan: u64) -> u64 {
        plan ^ mix(ON_GPU ^ u64::from(self.nth))
    }

    pub fn kind(self, is_device_driven: bool) -> CallKind {
        CallKind::Gpu { captured: self.nth, is_device_driven }
    }
}
