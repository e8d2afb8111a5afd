//! What a communicator keeps of its GPU.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};

use allfold_engine::{AttachedGpus, Driver, GpuGroup};
use rustix_futex_sync::Mutex;

/// A communicator's GPU, if it has one.
#[derive(Default)]
pub(crate) struct Attachment {
    pub gpus: OnceLock<Arc<AttachedGpus>>,
    pub groups: Mutex<BTreeMap<Purpose, Arc<Mutex<GpuGroup>>>>,
    /// Whether kernels can do its calls alone, once that has been asked.
    pub is_device_driven: OnceLock<bool>,
    /// How many buffers it has registered.
    pub registrations: AtomicU64,
}

/// Which of a communicator's calls on GPU memory a group is for. The default is its own group.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Purpose {
    pub pair: Pair,
    /// For captured calls: whether they are device-driven.
    pub replays: Option<bool>,
}

/// A sender and a receiver, or `None` for the collectives.
pub(crate) type Pair = Option<(usize, usize)>;

impl Attachment {
    pub fn close(&mut self, driver: &Driver) {
        if driver.check_process().is_err() {
            // A forked child can neither call CUDA nor take its parent's locks.
            return std::mem::forget(std::mem::take(self));
        }
        let mut groups = std::mem::take(self.groups.get_mut());
        groups.remove(&Purpose::default());
        groups.values().for_each(|group| driver.close(group.lock().id()));
    }
}
