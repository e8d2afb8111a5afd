//! A rank's buffers as bytes, wherever they live. `gpu` has those in GPU memory, and `graph`
//! replays calls on them.

mod gpu;
mod graph;

use std::ops::{DerefMut, Range};
use std::rc::Rc;

use allfold::gpu::Registration;
use allfold::{Communicator, DataType, RawBuffer};
use clap::ValueEnum;

pub use self::gpu::{Gpu, Span};
use crate::failure::{Failure, Result, usage};
use crate::pattern::Pattern;
use crate::types::Type;

const PAGE_BYTES: usize = 4096;

#[derive(Clone, Copy, clap::Args)]
pub struct MemoryArgs {
    /// Where the buffers live
    #[arg(long = "memory", value_name = "MEMORY", default_value = "host")]
    pub kind: Memory,
    /// Have ranks that share a GPU each launch their own kernels, as on separate GPUs
    #[arg(long)]
    pub own_kernels: bool,
    /// Register the GPU buffers, so that the processes of a host work straight in them
    #[arg(long)]
    pub registered: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Memory {
    /// Ordinary heap buffers
    Host,
    /// Buffers from allfold's allocator
    Shared,
    /// GPU buffers; a host's ranks take its GPUs in turn
    Cuda,
}

impl MemoryArgs {
    pub fn is_cuda(self) -> bool {
        self.kind == Memory::Cuda
    }

    pub fn check_usage(self) -> Result {
        let flag = self.own_kernels.then_some("--own-kernels");
        match flag.or(self.registered.then_some("--registered")) {
            Some(flag) if !self.is_cuda() => {
                usage(format!("{flag} is for GPUs; add --memory cuda"))
            }
            _ => Ok(()),
        }
    }

    /// Fails if this machine lacks such memory.
    pub fn require(self) -> Result {
        if self.is_cuda() {
            allfold::gpu::devices().map_err(Failure::cannot("use --memory cuda"))?;
        }
        Ok(())
    }

    /// Every rank must call it. `local_rank` is this one's number on its host.
    pub fn open(self, comm: &Communicator, local_rank: usize) -> Result<Allocator> {
        Ok(match self.kind {
            Memory::Host => Allocator::Host,
            Memory::Shared => Allocator::Shared,
            Memory::Cuda => Allocator::Gpu(Gpu::attach(comm, local_rank, self)?),
        })
    }
}

pub enum Allocator {
    Host,
    Shared,
    Gpu(Rc<Gpu>),
}

impl Allocator {
    pub fn allocate(&self, comm: &Communicator, bytes: usize) -> Result<Storage> {
        let padded = bytes.saturating_add(PAGE_BYTES);
        Ok(match self {
            Self::Host => Storage::Host(Box::new(
                bytemuck::try_zeroed_vec(padded)
                    .map_err(|()| Failure::Run(format!("cannot allocate {bytes} bytes")))?,
            )),
            Self::Shared => Storage::Host(Box::new(comm.allocate(padded)?)),
            Self::Gpu(gpu) => Storage::Gpu(gpu.allocate(bytes)?),
        })
    }

    /// Comes between the ranks' own copies and their next call. Under compute-sanitizer, a thread
    /// that waits for its stream also waits for a peer's, which that call would hold.
    pub fn sync_ranks(&self, comm: &Communicator) -> Result {
        Ok(self.gpu().map_or(Ok(()), |_| comm.barrier())?)
    }

    pub fn gpu(&self) -> Option<&Rc<Gpu>> {
        if let Self::Gpu(gpu) = self { Some(gpu) } else { None }
    }
}

pub enum Storage {
    /// It is used from its first page boundary on.
    Host(Box<dyn DerefMut<Target = [u8]>>),
    Gpu(gpu::Block),
}

impl Storage {
    /// Registers it with `comm` if the flags ask for that. Every rank must call it.
    pub fn register(&mut self, comm: &Communicator) -> Result<Option<Registration>> {
        let Self::Gpu(block) = self else { return Ok(None) };
        let span = block.span();
        // SAFETY: registering touches no byte.
        let register = || comm.register_gpu(unsafe { Region::Gpu(span).raw(DataType::U8) });
        Ok(span.gpu.registers.then(register).transpose()?)
    }

    pub fn region(&mut self, element: Type, elements: Range<usize>) -> Region<'_> {
        let whole = match self {
            Self::Host(bytes) => {
                let padding = bytes.as_ptr().addr().wrapping_neg() % PAGE_BYTES;
                Region::Host(&mut bytes[padding..])
            }
            Self::Gpu(block) => Region::Gpu(block.span()),
        };
        whole.slice(element, elements)
    }
}

/// Some bytes of a buffer. Each method has finished with them when it returns.
pub enum Region<'a> {
    Host(&'a mut [u8]),
    Gpu(Span<'a>),
}

impl<'a> Region<'a> {
    /// For code that only buffers on the host can reach.
    pub fn host(self) -> &'a mut [u8] {
        let Self::Host(bytes) = self else { unreachable!("this buffer is not on the host") };
        bytes
    }

    pub fn slice(self, element: Type, elements: Range<usize>) -> Self {
        let range = elements.start * element.bytes()..elements.end * element.bytes();
        match self {
            Self::Host(bytes) => Self::Host(&mut bytes[range]),
            Self::Gpu(span) => Self::Gpu(span.slice(range)),
        }
    }

    /// Writes `pattern` from position `start` on.
    pub fn fill(self, pattern: &Pattern, start: usize) -> Result {
        match self {
            Self::Host(bytes) => pattern.fill(start, bytes),
            Self::Gpu(span) => span.fill(pattern, start)?,
        }
        Ok(())
    }

    /// Counts the elements that differ from what `fill` would write.
    pub fn count_wrong(self, pattern: &Pattern, start: usize) -> Result<u64> {
        let mut wrong = 0;
        self.read(|offset, bytes| {
            wrong += pattern.count_wrong(start + offset / pattern.element_bytes(), bytes);
        })?;
        Ok(wrong)
    }

    /// Shows `look` each piece of whole elements, after its offset in bytes.
    pub fn read(self, mut look: impl FnMut(usize, &[u8])) -> Result {
        match self {
            Self::Host(bytes) => look(0, bytes),
            Self::Gpu(span) => span.read(look)?,
        }
        Ok(())
    }

    /// Both are on the host, or both on the GPU.
    pub fn copy_from(self, source: Region) -> Result {
        match (self, source) {
            (Self::Gpu(to), Region::Gpu(from)) => to.copy_from(from)?,
            (to, from) => to.host().copy_from_slice(from.host()),
        }
        Ok(())
    }

    /// # Safety
    ///
    /// The bytes stay allocated, and otherwise unused, until each call on the result has ended.
    pub unsafe fn raw(self, data_type: DataType) -> RawBuffer {
        let (start, len) = match self {
            Self::Host(bytes) => (bytes.as_mut_ptr(), bytes.len()),
            Self::Gpu(span) => (span.address as *mut u8, span.len),
        };
        // SAFETY: the caller's promise.
        unsafe { RawBuffer::new(start, len / data_type.size(), data_type) }
    }
}
