//! Finding out what memory an address names, and describing it to peers.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use allfold_gpu_core::{Address, Export, Scope};
use allfold_transport_core::Result;
use cudarc::driver::sys::{self, CUmemorytype, CUpointer_attribute::*};
use rustc_hash::FxHashSet;

use crate::driver::{Context, Status, invalid, lock};

/// How many earlier allocations a new one makes us look at, in rotation.
const CHECKS_PER_ALLOCATION: usize = 64;

/// How many exported allocations of this process are known to be freed.
static FREES: AtomicU64 = AtomicU64::new(0);

/// What the driver knows of an address. Its memory type is 0 if it knows nothing.
#[derive(Default)]
struct Attributes {
    memory_type: u32,
    allocation: u64,
    block: u64,
    base: Address,
    bytes: u64,
    mapping_base: Address,
    mapping_bytes: u64,
    is_managed: u32,
    has_ipc: u32,
    ordinal: i32,
    context: u64,
    pool: u64,
    device_address: Address,
}

impl Attributes {
    fn of(address: Address) -> Result<Self> {
        let mut it = Self::default();
        let fields: [(_, *mut c_void); 13] = [
            (CU_POINTER_ATTRIBUTE_MEMORY_TYPE, (&raw mut it.memory_type).cast()),
            (CU_POINTER_ATTRIBUTE_BUFFER_ID, (&raw mut it.allocation).cast()),
            (CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID, (&raw mut it.block).cast()),
            (CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, (&raw mut it.base).cast()),
            (CU_POINTER_ATTRIBUTE_RANGE_SIZE, (&raw mut it.bytes).cast()),
            (CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR, (&raw mut it.mapping_base).cast()),
            (CU_POINTER_ATTRIBUTE_MAPPING_SIZE, (&raw mut it.mapping_bytes).cast()),
            (CU_POINTER_ATTRIBUTE_IS_MANAGED, (&raw mut it.is_managed).cast()),
            (CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, (&raw mut it.has_ipc).cast()),
            (CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, (&raw mut it.ordinal).cast()),
            (CU_POINTER_ATTRIBUTE_CONTEXT, (&raw mut it.context).cast()),
            (CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, (&raw mut it.pool).cast()),
            (CU_POINTER_ATTRIBUTE_DEVICE_POINTER, (&raw mut it.device_address).cast()),
        ];
        let (mut names, mut values) = (fields.map(|field| field.0), fields.map(|field| field.1));
        let count = fields.len() as u32;
        // SAFETY: each field is at least as large as the attribute that the driver writes there.
        unsafe {
            sys::cuPointerGetAttributes(count, names.as_mut_ptr(), values.as_mut_ptr(), address)
        }
        .or_cannot(format_args!("describe the memory at {address:#x}"))?;
        Ok(it)
    }

    fn is_on_device(&self) -> bool {
        self.memory_type == CUmemorytype::CU_MEMORYTYPE_DEVICE as u32 && self.is_managed == 0
    }

    /// Whether it was mapped by `cuMemMap`, so that its range is only a reservation.
    fn is_virtual(&self) -> bool {
        self.is_on_device() && self.has_ipc == 0 && self.pool == 0 && self.context == 0
    }

    /// Where the memory ends, or some address from `enough` on if it reaches that far.
    fn end(&self, enough: Address) -> Result<Address> {
        if !self.is_virtual() {
            return Ok(self.base + self.bytes);
        }
        let mut end = self.mapping_base + self.mapping_bytes;
        while end < enough {
            let next = Self::of(end)?;
            let next_end = next.mapping_base + next.mapping_bytes;
            if !next.is_virtual() || next.ordinal != self.ordinal || next_end <= end {
                break;
            }
            end = next_end;
        }
        Ok(end)
    }

    /// Whose kernels may use it, or why those of `context` may not.
    fn scope(&self, context: &Context, address: Address) -> Result<Scope, String> {
        if self.memory_type == 0 {
            Err("is not GPU memory: it is ordinary host memory, or was freed".into())
        } else if self.is_on_device() && self.ordinal as usize != context.ordinal() {
            Err(format!("is on GPU {}, not on GPU {}", self.ordinal, context.ordinal()))
        } else if self.is_on_device() && ![0, context.cu_ctx() as u64].contains(&self.context) {
            Err("belongs to another CUDA context".into())
        } else if self.device_address != address {
            Err(format!("is not mapped at that address for GPU {}", context.ordinal()))
        } else if !self.is_on_device() {
            Ok(Scope::Rank)
        } else {
            Ok(if self.has_ipc == 0 { Scope::Context } else { Scope::Host })
        }
    }
}

/// The allocations that other processes may have mapped.
#[derive(Default)]
pub(crate) struct Exports(Mutex<Exported>);

#[derive(Default)]
struct Exported {
    allocations: FxHashSet<u64>,
    /// The same, with their bases, starting with the one that was looked at longest ago.
    queue: VecDeque<(u64, Address)>,
}

impl Exports {
    pub fn export(
        &self,
        context: &Context,
        address: Address,
        bytes: usize,
    ) -> Result<(Export, Scope)> {
        let _restore = context.enter()?;
        let attributes = Attributes::of(address)?;
        let refuse =
            |cause| invalid(format!("the buffer of {bytes} bytes at {address:#x} {cause}"));
        let mut scope = attributes.scope(context, address).map_err(refuse)?;
        let wanted_end = address.saturating_add(bytes as u64);
        let end = attributes.end(wanted_end)?;
        if end < wanted_end {
            return Err(refuse(format!("runs {} bytes past its allocation", wanted_end - end)));
        }

        let Attributes { base, allocation, block, .. } = attributes;
        let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
        if scope == Scope::Host {
            // SAFETY: the driver writes one local.
            match unsafe { sys::cuIpcGetMemHandle(&mut handle, base) }.result() {
                Ok(()) => lock(&self.0).note(allocation, base),
                // Some platforms have no IPC at all.
                Err(_) => scope = Scope::Context,
            }
        }
        let (frees, handle) = (FREES.load(Relaxed), bytemuck::cast(handle.reserved));
        Ok((Export { address, base, allocation, block, frees, handle }, scope))
    }
}

impl Exported {
    /// Nothing reports a free, but a new allocation often follows one.
    fn note(&mut self, allocation: u64, base: Address) {
        if !self.allocations.insert(allocation) {
            return;
        }
        for _ in 0..self.queue.len().min(CHECKS_PER_ALLOCATION) {
            let Some((earlier, base)) = self.queue.pop_front() else { break };
            if Attributes::of(base).is_ok_and(|now| now.is_on_device() && now.allocation == earlier)
            {
                self.queue.push_back((earlier, base));
            } else {
                self.allocations.remove(&earlier);
                FREES.fetch_add(1, Relaxed);
            }
        }
        self.queue.push_back((allocation, base));
    }
}
