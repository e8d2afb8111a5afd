//! The FIFO through which the host feeds commands to a launch, and the pool that reuses FIFOs.
//!
//! A *gate* is a value of a pinned word that the stream waits for, and a *tag* is a slot's sequence
//! number. Both only count up, so nothing is cleared between launches, and a stream that has yet to
//! pass an old gate still finds it open. Only a graph, whose values are fixed, starts over each time.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use allfold_gpu_core::{Address, Stream};
use allfold_transport_core::Result;

use crate::pools::{Block, Place};
use crate::slot::{SLOT_WORDS, Slot};

// The pinned block: two flags on cache lines of their own, the ring, and a done word for each slot.
const ARRIVED_AT: usize = 0;
const GATE_AT: usize = 256;
const RING_AT: usize = 512;
// The device block: where the last two kernels ended, the ring's mirror, and a tag and a counter
// for each slot.
const MIRROR_AT: usize = 512;

/// What a command must leave free: the end of its kernel and a stop always fit.
const MARKER_SLOTS: usize = 2;
/// So that all short launches can reuse each other's FIFOs.
const FEWEST_SLOTS: usize = 8;

/// Where kernels find the parts of a FIFO. Their parameter starts with this.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Addresses {
    ring: Address,
    mirror: Address,
    done: Address,
    finished: Address,
    counters: Address,
    ends: Address,
}

pub(crate) struct Fifo {
    pinned: Block,
    device: Block,
    slots: usize,
    /// The stream writes `first_gate` when it arrives, and kernel `n` waits for `first_gate + n`.
    pub first_gate: u32,
    /// The value that opens all gates of this launch.
    pub last_gate: u32,
    /// The tag of the next command.
    pub posted: u64,
    /// The tag of the first command that is not known to be complete.
    completed: u64,
}

impl Fifo {
    /// The markers of earlier kernels may take room too.
    pub fn slots_for(depth: u32) -> usize {
        (depth as usize + 2 * MARKER_SLOTS).next_power_of_two().max(FEWEST_SLOTS)
    }

    /// Makes a FIFO whose first launch must be on `stream`, which clears its device block.
    ///
    /// A failure leaves its blocks in `abandoned`, since freeing them would wait for other
    /// launches.
    pub fn new(slots: usize, stream: Stream, abandoned: &mut Vec<Block>) -> Result<Self> {
        let slot_bytes = size_of::<Slot>() + size_of::<u64>();
        let pinned_bytes = RING_AT + slots * slot_bytes;
        let device_bytes = MIRROR_AT + slots * (slot_bytes + size_of::<u32>());
        abandoned.push(Block::new(Place::Pinned, pinned_bytes)?);
        abandoned.push(Block::new(Place::Device, device_bytes)?);
        abandoned[1].clear(stream)?;
        let (device, pinned) = (abandoned.remove(1), abandoned.remove(0));
        // SAFETY: the block is new host memory of that length.
        unsafe { (pinned.address as *mut u8).write_bytes(0, pinned_bytes) };
        Ok(Self { pinned, device, slots, first_gate: 0, last_gate: 0, posted: 1, completed: 1 })
    }

    pub fn addresses(&self) -> Addresses {
        let (ends, ring_bytes) = (self.device.address, (self.slots * size_of::<Slot>()) as u64);
        let (ring, mirror) = (self.pinned.address + RING_AT as u64, ends + MIRROR_AT as u64);
        let (done, finished) = (ring + ring_bytes, mirror + ring_bytes);
        let counters = finished + (self.slots * size_of::<u64>()) as u64;
        Addresses { ring, mirror, done, finished, counters, ends }
    }

    pub fn into_blocks(self) -> [Block; 2] {
        [self.pinned, self.device]
    }

    /// Starts a launch with so many kernels.
    pub fn begin(&mut self, kernels: u32) {
        self.first_gate = self.last_gate.wrapping_add(1);
        self.last_gate = self.first_gate.wrapping_add(kernels);
    }

    /// Has `stream` forget the kernels of the last replay.
    pub fn clear(&self, stream: Stream) -> Result<()> {
        self.device.clear(stream)
    }

    /// Makes the host's side as new, for a launch with so many kernels. None may be running.
    pub fn rewind(&mut self, kernels: u32) {
        (self.last_gate, self.posted, self.completed) = (0, 1, 1);
        self.begin(kernels);
        let Addresses { ring, done, .. } = self.addresses();
        // SAFETY: these words lie in our pinned block, and the stream waits for a gate.
        unsafe {
            AtomicU32::from_ptr(self.arrived() as _).store(0, Relaxed);
            for at in 0..self.slots {
                (ring as *mut Slot).add(at).cast::<u64>().write_volatile(0);
                (done as *mut u64).add(at).write_volatile(0);
            }
        }
    }

    pub fn arrived(&self) -> Address {
        self.pinned.address + ARRIVED_AT as u64
    }

    pub fn gate(&self) -> Address {
        self.pinned.address + GATE_AT as u64
    }

    /// Whether a command may be posted.
    pub fn has_space(&mut self) -> bool {
        let most = (self.slots - MARKER_SLOTS) as u64;
        self.posted - self.completed < most || self.posted - self.completed() < most
    }

    pub fn has_arrived(&self) -> bool {
        // SAFETY: the flag lies in our pinned block.
        unsafe { AtomicU32::from_ptr(self.arrived() as _) }.load(Acquire) == self.first_gate
    }

    /// Opens all gates up to `gate`.
    pub fn open(&self, gate: u32) {
        // SAFETY: the flag lies in our pinned block.
        unsafe { AtomicU32::from_ptr(self.gate() as _) }.store(gate, Release);
    }

    /// Writes the next slot, whose last command must be complete.
    pub fn post(&mut self, slot: Slot) {
        let words = slot.with_checksum(self.posted);
        let ring = self.addresses().ring as *const [AtomicU64; SLOT_WORDS];
        // SAFETY: the slot lies in our pinned block.
        let cells = unsafe { &*ring.add(self.position(self.posted)) };
        // A kernel that accepts the slot must see what the host has put in its sources.
        fence(Release);
        // The tag goes last, since kernels spin on it.
        for (cell, word) in cells.iter().zip(words).rev() {
            cell.store(word, Relaxed);
        }
        self.posted += 1;
    }

    /// The tag of the first command that is not complete.
    pub fn completed(&mut self) -> u64 {
        let done = self.addresses().done as *const AtomicU64;
        while self.completed < self.posted {
            // SAFETY: the word lies in our pinned block.
            if unsafe { &*done.add(self.position(self.completed)) }.load(Acquire) != self.completed
            {
                break;
            }
            self.completed += 1;
        }
        self.completed
    }

    fn position(&self, tag: u64) -> usize {
        tag as usize & (self.slots - 1)
    }

    /// Whether the device has done with a dropped launch, whose last slot ends its last kernel.
    fn is_retired(&mut self) -> bool {
        self.has_arrived() && self.completed() == self.posted
    }
}

/// The FIFOs that no launch holds. Nothing here calls the driver.
#[derive(Default)]
pub(crate) struct FifoPool {
    free: Vec<Fifo>,
    retiring: Vec<Fifo>,
    /// Of graphs that are gone. Their words count from anywhere, so only graphs can use them again.
    saved: Vec<Fifo>,
    /// Of launches that failed halfway, so that nothing tells when the device has done with them.
    abandoned: Vec<Block>,
    /// How many launches have not been dropped.
    live: usize,
}

impl FifoPool {
    /// Frees retired FIFOs for reuse, and tells whether all launches are finished.
    pub fn reap(&mut self) -> bool {
        self.free.extend(self.retiring.extract_if(.., Fifo::is_retired));
        self.live == 0 && self.retiring.is_empty()
    }

    pub fn has_live(&self) -> bool {
        self.live > 0
    }

    /// Counts a new launch of any kind, which must end in `dismiss`, `retire` or `fail`.
    pub fn admit(&mut self) {
        self.live += 1;
    }

    pub fn dismiss(&mut self) {
        self.live -= 1;
    }

    pub fn take(&mut self, slots: usize, is_saved: bool) -> Option<Fifo> {
        let kept = if is_saved { &mut self.saved } else { &mut self.free };
        let index = kept.iter().rposition(|fifo| fifo.slots == slots)?;
        Some(kept.swap_remove(index))
    }

    pub fn retire(&mut self, fifo: Fifo, is_saved: bool) {
        self.dismiss();
        if is_saved { self.saved.push(fifo) } else { self.retiring.push(fifo) }
    }

    pub fn fail(&mut self, blocks: impl IntoIterator<Item = Block>) {
        self.dismiss();
        self.abandoned.extend(blocks);
    }

    /// The blocks that may be freed once the device is idle.
    pub fn take_unused(&mut self) -> Vec<Block> {
        self.reap();
        let fifos = self.free.drain(..).chain(self.saved.drain(..));
        fifos.flat_map(Fifo::into_blocks).chain(self.abandoned.drain(..)).collect()
    }
}
