//! The ring protocol of one link. Every shared word has a single writer.
//!
//! A cell's sequence number shares a cache line with its header and the start of its payload, so a
//! small frame costs one line transfer. (The flag is in the cell as in Giacomoni, Moseley and
//! Vachharajani, "FastForward for Efficient Pipeline Parallelism", 2008.) The receiver returns room
//! with an ack: a count of released cells, and a bit per slot that flips each time the slot is
//! given back. Acks ride on frames going the other way, so a sender reads the receiver's ack line
//! only when it seems out of room.

use allfold_transport_core::Header;

use super::atomic::{AtomicU64, Ordering};

/// Cells in each direction of a link.
pub const CELLS: u32 = if cfg!(loom) { 2 } else { 16 };

const SEQUENCE_MASK: u32 = (1 << 7) - 1;
const LOCATION_SHIFT: u32 = 7;
const LEN_SHIFT: u32 = 14;

/// The longest payload that a header can describe.
pub const MAX_LEN: usize = (1 << (32 - LEN_SHIFT)) - 1;

/// The cell of the frame with this number. Triangular numbers visit each cell once, with no two steps
/// alike. At a fixed stride, the receiver's CPU would prefetch the cell that the sender has just taken.
#[inline(always)]
fn cell_of(frame: u32) -> usize {
    let turn = frame % CELLS;
    (turn * (turn + 1) / 2 % CELLS) as usize
}

/// The first 32 bytes of a cell. All zeroes is an empty cell.
#[derive(Default)]
#[repr(C)]
pub struct CellHeader {
    /// Sequence, location and length, and in the high half the ack's count. Written last.
    state: AtomicU64,
    /// The header's flow word, and in the high half the ack's flips.
    flow: AtomicU64,
    channel: AtomicU64,
    stamp: AtomicU64,
}

/// The receiver's latest ack, on a cache line of its own.
#[derive(Default)]
#[repr(C, align(128))]
pub struct AckLine(AtomicU64);

/// Where a frame's payload is. Slots are numbered below 32.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Location {
    InCell,
    SendersSlot(u8),
    /// A reply, written over the frame that it answers.
    ReceiversSlot(u8),
}

impl Location {
    #[inline]
    fn encode(self) -> u32 {
        match self {
            Self::InCell => 0,
            Self::SendersSlot(slot) => 32 | u32::from(slot),
            Self::ReceiversSlot(slot) => 64 | u32::from(slot),
        }
    }

    #[inline]
    fn decode(bits: u32) -> Self {
        let slot = (bits & 31) as u8;
        match (bits >> 5) & 3 {
            0 => Self::InCell,
            1 => Self::SendersSlot(slot),
            _ => Self::ReceiversSlot(slot),
        }
    }
}

/// What a header says of its frame.
#[derive(Debug, Clone, Copy)]
pub struct Entry {
    pub header: Header,
    pub location: Location,
    pub len: usize,
}

/// How much of a link's traffic its receiver has released.
#[derive(Debug, Clone, Copy, Default)]
pub struct Ack {
    cells: u32,
    slot_flips: u32,
}

/// One rank's private counters for both directions of a link.
#[derive(Debug, Default)]
pub struct Ring {
    sent: u32,
    /// The peer's newest ack.
    theirs: Ack,
    ours: Ack,
}

impl Ring {
    /// The outgoing cell that the next frame goes in.
    #[inline]
    pub fn outgoing_cell(&self) -> usize {
        cell_of(self.sent)
    }

    /// The incoming cell that the next frame arrives in.
    #[inline]
    pub fn incoming_cell(&self) -> usize {
        cell_of(self.ours.cells)
    }

    #[inline]
    pub fn has_free_cell(&self) -> bool {
        self.sent.wrapping_sub(self.theirs.cells) < CELLS
    }

    /// Hands the outgoing cell, and the payload written before, to the peer.
    #[inline]
    pub fn publish(&mut self, cell_header: &CellHeader, entry: &Entry) {
        self.sent = self.sent.wrapping_add(1);
        let state = (self.sent & SEQUENCE_MASK)
            | entry.location.encode() << LOCATION_SHIFT
            | (entry.len as u32) << LEN_SHIFT;
        cell_header.flow.store(join(self.ours.slot_flips, entry.header.flow), Ordering::Relaxed);
        cell_header.channel.store(entry.header.channel, Ordering::Relaxed);
        cell_header.stamp.store(entry.header.stamp, Ordering::Relaxed);
        cell_header.state.store(join(self.ours.cells, state), Ordering::Release);
    }

    /// Reads the incoming cell, if the peer has published it.
    #[inline]
    pub fn read(&self, cell_header: &CellHeader) -> Option<(Entry, Ack)> {
        let (cells, state) = split(cell_header.state.load(Ordering::Acquire));
        if (state ^ self.ours.cells.wrapping_add(1)) & SEQUENCE_MASK != 0 {
            return None;
        }
        let (slot_flips, flow) = split(cell_header.flow.load(Ordering::Relaxed));
        let header = Header {
            channel: cell_header.channel.load(Ordering::Relaxed),
            stamp: cell_header.stamp.load(Ordering::Relaxed),
            flow,
        };
        let location = Location::decode(state >> LOCATION_SHIFT);
        let len = (state >> LEN_SHIFT) as usize;
        Some((Entry { header, location, len }, Ack { cells, slot_flips }))
    }

    /// Gives back the incoming cell, and with it the sender's slots in the mask `slots`.
    #[inline]
    pub fn release(&mut self, line: &AckLine, slots: u32) {
        self.ours.cells = self.ours.cells.wrapping_add(1);
        self.ours.slot_flips ^= slots;
        line.0.store(join(self.ours.cells, self.ours.slot_flips), Ordering::Release);
    }

    /// Takes note of an ack, unless a newer one came first. Returns the mask of freed slots.
    #[inline]
    pub fn accept(&mut self, ack: Ack) -> u32 {
        let in_flight = self.sent.wrapping_sub(self.theirs.cells);
        if ack.cells.wrapping_sub(self.theirs.cells) > in_flight {
            return 0;
        }
        let freed = ack.slot_flips ^ self.theirs.slot_flips;
        self.theirs = ack;
        freed
    }

    /// Whether the peer has released a cell since its last accepted ack.
    pub fn has_new_ack(&self, line: &AckLine) -> bool {
        line.read().cells != self.theirs.cells
    }
}

impl AckLine {
    #[inline]
    pub fn read(&self) -> Ack {
        let (cells, slot_flips) = split(self.0.load(Ordering::Acquire));
        Ack { cells, slot_flips }
    }
}

#[inline]
fn join(high: u32, low: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

#[inline]
fn split(word: u64) -> (u32, u32) {
    ((word >> 32) as u32, word as u32)
}
