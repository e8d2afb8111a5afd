//! The memory of simulated GPUs.
//!
//! A device address has its top bit set, so the CPU faults on it. The bits below that name the rank
//! whose kernels may use it, and the rest a place in one space that all ranks share.

use std::collections::BTreeMap;
use std::ptr::NonNull;

use allfold_gpu_core::{Address, Export, Memory, Scope, Stream};
use allfold_transport_core::{Error, ErrorKind, Result};
use rustc_hash::FxHashMap;

use super::SimGpu;

const ON_DEVICE: u64 = 1 << 63;
const PLACE_BITS: u32 = 46;
const ALIGN: usize = 256;

#[derive(Clone, Copy)]
#[repr(align(256))]
struct Line(#[expect(dead_code, reason = "read through pointers")] [u8; ALIGN]);

struct Allocation {
    lines: NonNull<[Line]>,
    bytes: usize,
    owner: usize,
    scope: Scope,
}

// SAFETY: it owns its lines as a box would.
unsafe impl Send for Allocation {}

impl Allocation {
    fn new(owner: usize, scope: Scope, bytes: usize) -> Self {
        let lines = vec![Line([0; ALIGN]); bytes.div_ceil(ALIGN).max(1)].into_boxed_slice();
        Self { lines: NonNull::from(Box::leak(lines)), bytes, owner, scope }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the lines were leaked from a box, and no pointer to them is used after this.
        drop(unsafe { Box::from_raw(self.lines.as_ptr()) });
    }
}

#[derive(Default)]
pub(super) struct Heap {
    /// By their places with the top bit set, or by their addresses if they are pinned.
    allocations: BTreeMap<u64, Allocation>,
    next_place: u64,
    limits: FxHashMap<usize, usize>,
}

fn key(address: Address) -> u64 {
    match address & ON_DEVICE {
        0 => address,
        _ => ON_DEVICE | address & ((1 << PLACE_BITS) - 1),
    }
}

fn address_for(rank: usize, address: Address) -> Address {
    key(address) | (rank as u64) << PLACE_BITS
}

impl Heap {
    pub fn limit(&mut self, rank: usize, bytes: usize) {
        self.limits.insert(rank, bytes);
    }

    pub fn allocate(&mut self, rank: usize, scope: Scope, bytes: usize) -> Result<Address> {
        let own = self.allocations.range(ON_DEVICE..).filter(|(_, it)| it.owner == rank);
        let room = self.limits.get(&rank).map_or(1 << 36, |limit| {
            limit.saturating_sub(own.map(|(_, allocation)| allocation.bytes).sum())
        });
        if bytes > room {
            let message = format!("the GPU has no room for {bytes} bytes");
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
        let start = ON_DEVICE | self.next_place;
        self.next_place += (bytes + 1).next_multiple_of(ALIGN) as u64;
        self.allocations.insert(start, Allocation::new(rank, scope, bytes));
        Ok(address_for(rank, start))
    }

    pub fn pin(&mut self, rank: usize, bytes: usize) -> Address {
        let allocation = Allocation::new(rank, Scope::Rank, bytes);
        let address = allocation.lines.as_ptr().expose_provenance() as u64;
        self.allocations.insert(address, allocation);
        address
    }

    pub fn free(&mut self, address: Address) {
        self.allocations.remove(&key(address));
    }

    /// The allocation that holds the range, if `rank` may use it, and where the range starts in it.
    fn find(&self, rank: usize, address: Address, bytes: usize) -> Option<(&Allocation, usize)> {
        let (start, allocation) = self.allocations.range(..=key(address)).next_back()?;
        let offset = (key(address) - start) as usize;
        let is_mapped = match address & ON_DEVICE {
            0 => allocation.owner == rank,
            _ => address == address_for(rank, address),
        };
        (is_mapped && offset.checked_add(bytes)? <= allocation.bytes)
            .then_some((allocation, offset))
    }

    pub fn export(&self, rank: usize, address: Address, bytes: usize) -> Result<(Export, Scope)> {
        let (allocation, offset) = self.find(rank, address, bytes).ok_or_else(|| {
            let message = format!("{bytes} bytes at {address:#x} are not memory of this GPU");
            Error::new(ErrorKind::InvalidArgument, message)
        })?;
        let base = address - offset as u64;
        let allocation_id = key(base);
        let export = Export {
            address,
            base,
            allocation: allocation_id,
            block: allocation_id,
            frees: 0,
            handle: [0; 64],
        };
        Ok((export, allocation.scope))
    }

    pub fn import(&self, rank: usize, export: &Export) -> Address {
        let allocation = self.allocations.get(&export.allocation);
        assert!(allocation.is_some(), "rank {rank} imported memory that has been freed");
        assert!(allocation.is_some_and(|it| it.scope == Scope::Host), "imported private memory");
        address_for(rank, export.address)
    }

    /// Where a network card finds a range.
    pub fn on_bus(&self, rank: usize, address: Address, bytes: usize) -> u64 {
        let (allocation, offset) = self.find(rank, address, bytes).expect("it is allocated");
        (allocation.lines.as_ptr().expose_provenance() + offset) as u64
    }

    /// A range that a kernel of `rank` touches.
    pub fn bytes(&mut self, rank: usize, address: Address, bytes: usize) -> &mut [u8] {
        if bytes == 0 {
            return &mut [];
        }
        let Some((allocation, offset)) = self.find(rank, address, bytes) else {
            panic!("a kernel of rank {rank} touched {bytes} bytes at {address:#x}: not mapped");
        };
        // SAFETY: the range lies in the allocation, and a simulation has one thread.
        unsafe {
            std::slice::from_raw_parts_mut(
                allocation.lines.cast::<u8>().add(offset).as_ptr(),
                bytes,
            )
        }
    }
}

/// Memory that is freed in the order of `stream`, or else when it is dropped.
pub(super) struct Block {
    pub gpu: SimGpu,
    pub address: Address,
    pub stream: Option<Stream>,
}

impl Memory for Block {
    fn address(&self) -> Address {
        self.address
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // The memory of a process that has ended lives on while a peer has it mapped.
        if !self.gpu.gpus.0.world.has_stopped(self.gpu.rank) {
            self.gpu.free(self.stream, self.address);
        }
    }
}
