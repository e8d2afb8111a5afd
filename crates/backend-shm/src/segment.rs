//! The layout at the start of a rank's memory file. Its regions follow.
//!
//! ```text
//! | asleep | a FIFO for each local rank | the pool's slots | a reserve slot for each local rank |
//! ```
//!
//! The file is sparse: only what is touched takes memory.

use std::cell::UnsafeCell;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU32;

use allfold_transport_core::process::CloseOnFork;

use crate::mapping::Mapping;
use crate::ring::{AckLine, CELLS, CellHeader, MAX_LEN};
use crate::sleep::{Asleep, Interest};

/// The longest payload that travels in its cell.
pub const CELL_PAYLOAD: usize = 640 - size_of::<CellHeader>();
pub const SLOT_BYTES: usize = 64 << 10;
/// Slots that all of a rank's links share.
pub const POOL_SLOTS: u8 = 31;
/// The number of the slot that each link keeps to itself, so that no link can starve another.
pub const RESERVE_SLOT: u8 = POOL_SLOTS;

const _: () = assert!(size_of::<Cell>() == 640 && SLOT_BYTES <= MAX_LEN);

/// Aligned to 128 bytes, because CPUs fetch cache lines in pairs.
#[repr(C, align(128))]
pub struct Cell {
    pub cell_header: CellHeader,
    payload: UnsafeCell<[u8; CELL_PAYLOAD]>,
}

impl Cell {
    #[inline]
    pub fn start(&self) -> *const u8 {
        std::ptr::from_ref(self).cast()
    }

    #[inline]
    pub fn payload(&self) -> NonNull<u8> {
        NonNull::from(&self.payload).cast()
    }
}

/// Where one peer's frames arrive.
#[repr(C)]
pub struct Fifo {
    pub cells: [Cell; CELLS as usize],
    pub ack: AckLine,
    pub interest: Interest,
    /// Not zero once the sender's hang-up proves nothing: it has shunned or cut off the receiver.
    pub is_shunned: AtomicU32,
}

/// A mapping of one rank's segment.
pub struct Segment {
    mapping: Mapping,
    ranks: usize,
    slots_offset: usize,
}

impl Segment {
    /// The segment's length for `ranks` local ranks: a multiple of every page size.
    pub fn len(ranks: usize) -> usize {
        Self::slots_offset(ranks) + (usize::from(POOL_SLOTS) + ranks) * SLOT_BYTES
    }

    fn slots_offset(ranks: usize) -> usize {
        (size_of::<Asleep>() + ranks * size_of::<Fifo>()).next_multiple_of(SLOT_BYTES)
    }

    pub fn map(file: &CloseOnFork, ranks: usize) -> rustix::io::Result<Self> {
        let mapping = Mapping::new(file, 0, Self::len(ranks))?;
        Ok(Self { mapping, ranks, slots_offset: Self::slots_offset(ranks) })
    }

    #[inline]
    pub fn asleep(&self) -> &Asleep {
        // SAFETY: the mapping is page-aligned and starts with this atomic, valid in any state.
        unsafe { self.mapping.start().cast().as_ref() }
    }

    /// The FIFO for frames from the local rank `sender`, valid for as long as the segment.
    pub fn fifo(&self, sender: usize) -> NonNull<Fifo> {
        assert!(sender < self.ranks);
        // SAFETY: `len` leaves room for a FIFO per rank.
        unsafe { self.mapping.start().add(size_of::<Asleep>()).cast().add(sender) }
    }

    /// The slot numbered `slot` on the link to the local rank `peer`.
    #[inline]
    pub fn slot(&self, slot: u8, peer: usize) -> NonNull<u8> {
        let index = usize::from(slot) + if slot == RESERVE_SLOT { peer } else { 0 };
        let offset = self.slots_offset + index * SLOT_BYTES;
        assert!(offset < self.mapping.len());
        // SAFETY: just checked to lie within the mapping.
        unsafe { self.mapping.start().add(offset) }
    }
}
