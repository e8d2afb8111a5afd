//! Memory that is taken from the pools, and goes back when dropped.

use std::sync::Arc;

use allfold_gpu_core::{Address, Memory, Stream};
use allfold_transport_core::{Error, ErrorKind, Result};
use cudarc::driver::sys;

use crate::driver::{Status, handle, lock};
use crate::pools::{Block, Event, Place, Scratch};
use crate::shared::Shared;

const SMALLEST_BYTES: usize = 512;
/// The driver's own granularity.
const PAGE_BYTES: usize = 2 << 20;

/// Memory that goes back to its pool when dropped.
pub(crate) struct Pooled {
    shared: Arc<Shared>,
    block: Option<Block>,
}

impl Pooled {
    /// Device memory holds zeros, and pinned memory anything.
    pub fn new(shared: &Arc<Shared>, place: Place, bytes: usize) -> Result<Self> {
        let _restore = shared.context.enter()?;
        let bytes = round_up(bytes, PAGE_BYTES)?;
        let fits = |block: &Block| block.place == place && block.bytes == bytes;
        let kept = take(&mut lock(&shared.pools).blocks, fits);
        let block = kept.map_or_else(|| allocate(shared, place, bytes), Ok)?;
        let cleared = match place {
            Place::Device => {
                block.clear(shared.stream.0).and_then(|()| shared.stream.synchronize())
            }
            Place::Pinned => Ok(()),
        };
        let pooled = Self { shared: Arc::clone(shared), block: Some(block) };
        cleared.map(|()| pooled)
    }
}

impl Memory for Pooled {
    fn address(&self) -> Address {
        self.block.as_ref().expect("only the drop takes it").address
    }
}

impl Drop for Pooled {
    fn drop(&mut self) {
        lock(&self.shared.pools).blocks.extend(self.block.take());
    }
}

/// Memory that a stream uses, and goes on using after the drop.
pub(crate) struct Borrowed {
    shared: Arc<Shared>,
    stream: Stream,
    scratch: Option<Scratch>,
}

impl Borrowed {
    pub fn new(shared: &Arc<Shared>, stream: Stream, bytes: usize) -> Result<Self> {
        let _restore = shared.context.enter()?;
        let bytes = scratch_bytes(bytes)?;
        let mut stream_id = 0;
        // SAFETY: the stream is the caller's, and the driver writes one local.
        unsafe { sys::cuStreamGetId(handle(stream), &mut stream_id) }
            .or_cannot("use the stream")?;

        let is_ours = |it: &Scratch| it.block.bytes == bytes && it.stream_id == stream_id;
        let mut kept = take(&mut lock(&shared.pools).scratch, is_ours);
        if kept.is_none() {
            // The driver is asked outside the lock, which drops take.
            let fits = |it: &mut Scratch| it.block.bytes == bytes;
            let mut others: Vec<_> = lock(&shared.pools).scratch.extract_if(.., fits).collect();
            kept = take(&mut others, |it| it.event.has_fired());
            lock(&shared.pools).scratch.append(&mut others);
        }
        let scratch = match kept {
            Some(kept) => Scratch { stream_id, ..kept },
            None => {
                let event = Event::new()?;
                Scratch { block: allocate(shared, Place::Device, bytes)?, event, stream_id }
            }
        };
        Ok(Self { shared: Arc::clone(shared), stream, scratch: Some(scratch) })
    }
}

impl Memory for Borrowed {
    fn address(&self) -> Address {
        self.scratch.as_ref().expect("only the drop takes it").block.address
    }
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        let Some(scratch) = self.scratch.take() else { return };
        let entered = self.shared.context.enter();
        let is_recorded = entered.is_ok() && scratch.event.record(self.stream).is_ok();
        let mut pools = lock(&self.shared.pools);
        if is_recorded { pools.scratch.push(scratch) } else { pools.spoiled.push(scratch) }
    }
}

fn take<T>(pool: &mut Vec<T>, fits: impl FnMut(&T) -> bool) -> Option<T> {
    pool.iter().rposition(fits).map(|index| pool.swap_remove(index))
}

fn allocate(shared: &Shared, place: Place, bytes: usize) -> Result<Block> {
    match Block::new(place, bytes) {
        Err(error) if error.kind() == ErrorKind::OutOfMemory && shared.trim() => {
            Block::new(place, bytes)
        }
        result => result,
    }
}

/// Four sizes to each doubling, so that calls of about one size share a block.
fn scratch_bytes(bytes: usize) -> Result<usize> {
    round_up(bytes, (1 << bytes.max(PAGE_BYTES).ilog2()) / 4)
}

/// To a power of two up to a page, and beyond that to a multiple of `step`.
fn round_up(bytes: usize, step: usize) -> Result<usize> {
    if bytes <= PAGE_BYTES {
        return Ok(bytes.next_power_of_two().max(SMALLEST_BYTES));
    }
    let rounded = bytes.checked_next_multiple_of(step).filter(|&it| it <= isize::MAX as usize);
    rounded.ok_or_else(|| Error::new(ErrorKind::OutOfMemory, format!("no GPU has {bytes} bytes")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_scratch_wastes_at_most_a_quarter() {
        for bytes in (21..40).flat_map(|power| [1, 12_345, 1 << 20].map(|it| it + (1 << power))) {
            assert!((bytes..=bytes + bytes / 4).contains(&scratch_bytes(bytes).unwrap()));
        }
        assert_eq!(scratch_bytes(0), Ok(SMALLEST_BYTES));
        assert_eq!(scratch_bytes(usize::MAX).unwrap_err().kind(), ErrorKind::OutOfMemory);
    }
}
