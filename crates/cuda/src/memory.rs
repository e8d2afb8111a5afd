//! Memory that is taken from the pools, and goes back when dropped.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use allfold_gpu_core::{Address, Memory};
use allfold_transport_core::{Error, ErrorKind, Result};
use rustix_futex_sync::Mutex;

use crate::pools::{Block, Place};
use crate::shared::Shared;

const SMALLEST_BYTES: usize = 512;
/// The driver's own granularity.
const PAGE_BYTES: usize = 2 << 20;

/// The device memory that is in use in this process, by its address.
static IN_USE: Mutex<BTreeMap<Address, Weak<Held>>> = Mutex::new(BTreeMap::new());

/// Memory that goes back to its pool once all clones are dropped.
#[derive(Clone)]
pub(crate) struct Pooled(Arc<Held>);

struct Held {
    shared: Arc<Shared>,
    block: Option<Block>,
    is_abandoned: AtomicBool,
}

impl Pooled {
    /// It may hold anything.
    pub fn new(shared: &Arc<Shared>, place: Place, bytes: usize) -> Result<Self> {
        let _restore = shared.context.enter()?;
        let bytes = round_up(bytes)?;
        let fits = |block: &Block| block.place == place && block.bytes == bytes;
        let mut pools = shared.pools.lock();
        let kept = pools.iter().rposition(fits).map(|at| pools.swap_remove(at));
        drop(pools);
        let block = match kept.map_or_else(|| Block::new(place, bytes), Ok) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory && shared.trim() => {
                Block::new(place, bytes)?
            }
            block => block?,
        };
        let (address, shared, is_abandoned) = (block.address, Arc::clone(shared), false.into());
        let held = Arc::new(Held { shared, block: Some(block), is_abandoned });
        if place == Place::Device {
            IN_USE.lock().insert(address, Arc::downgrade(&held));
        }
        Ok(Self(held))
    }

    /// The device memory that starts at `address`, if a pool of this process has given it out.
    pub fn at(address: Address) -> Option<Self> {
        IN_USE.lock().get(&address)?.upgrade().map(Self)
    }

    /// Device memory that holds zeros.
    pub fn zeroed(shared: &Arc<Shared>, bytes: usize) -> Result<Self> {
        let _restore = shared.context.enter()?;
        let pooled = Self::new(shared, Place::Device, bytes)?;
        pooled.0.block.iter().try_for_each(|block| block.clear(shared.stream.0))?;
        shared.stream.synchronize().map(|()| pooled)
    }
}

// SAFETY: the block goes back to its pool only on the drop.
unsafe impl Memory for Pooled {
    fn address(&self) -> Address {
        self.0.block.as_ref().expect("only the drop takes it").address
    }

    fn abandon(&self) {
        self.0.is_abandoned.store(true, Ordering::Relaxed);
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        let Some(block) = self.block.take() else { return };
        IN_USE.lock().remove(&block.address);
        let Shared { pools, abandoned, .. } = &*self.shared;
        if *self.is_abandoned.get_mut() { abandoned } else { pools }.lock().push(block);
    }
}

/// To a power of two up to a page, and beyond that to whole pages.
fn round_up(bytes: usize) -> Result<usize> {
    if bytes <= PAGE_BYTES {
        return Ok(bytes.next_power_of_two().max(SMALLEST_BYTES));
    }
    let rounded =
        bytes.checked_next_multiple_of(PAGE_BYTES).filter(|&it| it <= isize::MAX as usize);
    rounded.ok_or_else(|| Error::new(ErrorKind::OutOfMemory, format!("no GPU has {bytes} bytes")))
}
