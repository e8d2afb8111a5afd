//! The symmetric heap of a one-sided operation, and the calls that rank 0 makes on it.

use std::ptr::{NonNull, slice_from_raw_parts_mut};
use std::rc::Rc;
use std::time::Duration;

use allfold::gpu::GpuHeap;
use allfold::{Buffer, Communicator, DataType, Element, RawBuffer, Symmetric, SymmetricHeap};
use clap::ValueEnum;

use crate::failure::Result;
use crate::memory::{Allocator, Gpu, Region, Span};

/// The rank whose heap is acted on.
pub const TARGET: usize = 1;
const BATCH_CALLS: u64 = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Put,
    Get,
}

/// How a put or a get on GPU memory is made.
#[derive(Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
pub enum Issue {
    /// Put on a stream, one behind the other
    #[default]
    Stream,
    /// Each as a blocking call
    Host,
    /// Put on a stream, in batches of 64
    Batch,
}

pub enum Heap {
    Host(Box<SymmetricHeap>),
    Gpu(Box<GpuHeap>, Rc<Gpu>),
}

impl Heap {
    /// The kind that goes with `allocator`'s buffers.
    pub fn open(comm: &Communicator, allocator: &Allocator, bytes: usize) -> Result<Self> {
        Ok(match allocator.gpu() {
            None => Self::Host(comm.symmetric_heap(bytes)?.into()),
            Some(gpu) => Self::Gpu(comm.gpu_heap(bytes)?.into(), gpu.clone()),
        })
    }

    pub fn allocate<T: Element>(&self, len: usize) -> Result<Symmetric<T>> {
        Ok(match self {
            Self::Host(heap) => heap.allocate(len),
            Self::Gpu(heap, _) => heap.allocate(len),
        }?)
    }

    pub fn barrier(&self) -> Result {
        Ok(match self {
            Self::Host(heap) => heap.barrier(),
            Self::Gpu(heap, _) => heap.barrier(),
        }?)
    }

    pub fn abort(&self, reason: &str) {
        match self {
            Self::Host(heap) => heap.abort(reason),
            Self::Gpu(heap, _) => heap.abort(reason),
        }
    }

    pub fn close(self) -> Result {
        Ok(match self {
            Self::Host(heap) => heap.close(),
            Self::Gpu(heap, _) => heap.close(),
        }?)
    }
}

/// A heap that holds one array of bytes.
pub struct BenchHeap {
    pub heap: Heap,
    pub array: Symmetric<u8>,
    pub is_target: bool,
    issue: Issue,
    /// On a GPU, only its address and length mean anything here.
    own: *mut [u8],
}

impl BenchHeap {
    pub fn new(heap: Heap, comm: &Communicator, bytes: usize, issue: Issue) -> Result<Self> {
        let array = heap.allocate(bytes)?;
        let own = match &heap {
            Heap::Host(heap) => heap.local(array)?,
            Heap::Gpu(heap, _) => slice_from_raw_parts_mut(heap.address(array)? as *mut u8, bytes),
        };
        Ok(Self { heap, array, is_target: comm.rank() == TARGET, issue, own })
    }

    /// This rank's copy of the array.
    ///
    /// # Safety
    ///
    /// No rank has a call on it in flight, or makes one while the result is in use.
    pub unsafe fn own(&mut self) -> Region<'_> {
        // SAFETY: the memory lasts as long as `self.heap`, and the caller keeps the peers away.
        unsafe {
            match &self.heap {
                Heap::Host(_) => Region::Host(&mut *self.own),
                Heap::Gpu(_, gpu) => {
                    Region::Gpu(Span::new(gpu, self.own.addr() as u64, self.own.len()))
                }
            }
        }
    }
}

/// A call between `local` and the start of the target's window.
pub struct Transfer<'a> {
    pub access: Access,
    pub bench_heap: &'a BenchHeap,
    pub local: Region<'a>,
}

impl Transfer<'_> {
    pub fn repeat(self, times: u64) -> Result {
        let (array, access) = (self.bench_heap.array, self.access);
        match &self.bench_heap.heap {
            Heap::Host(heap) => {
                let local = self.local.host();
                Ok(match access {
                    Access::Put => (0..times).try_for_each(|_| {
                        heap.put(local, array, TARGET)?;
                        heap.quiet()
                    }),
                    Access::Get => (0..times).try_for_each(|_| heap.get(local, array, TARGET)),
                }?)
            }
            Heap::Gpu(heap, gpu) => {
                // SAFETY: it stays borrowed until the stream has passed every call.
                let local = unsafe { self.local.raw(DataType::U8) };
                let made = issue(
                    heap,
                    gpu,
                    (access, self.bench_heap.issue),
                    local,
                    (array, TARGET),
                    times,
                );
                gpu.synchronize()?;
                Ok(made.and_then(|()| heap.quiet())?)
            }
        }
    }

    pub fn time_in_graph(self, comm: &Communicator, times: u64) -> Result<Duration> {
        let BenchHeap { heap: Heap::Gpu(ref heap, ref gpu), array, issue: way, .. } =
            *self.bench_heap
        else {
            unreachable!("a graph needs GPU memory");
        };
        // SAFETY: it stays borrowed until the graph is gone.
        let (mode, local) = ((self.access, way), unsafe { self.local.raw(DataType::U8) });
        let enqueue = |calls| Ok(issue(heap, gpu, mode, local, (array, TARGET), calls)?);
        gpu.time_in_graph((comm, times), enqueue, || Ok(()))
    }

    /// # Safety
    ///
    /// If the future is dropped early, no call of this rank advances again.
    pub async unsafe fn repeat_async(self, times: u64) -> allfold::Result<()> {
        let BenchHeap { heap: Heap::Host(ref heap), array, .. } = *self.bench_heap else {
            unreachable!("simulated ranks have host memory");
        };
        let local = NonNull::from(self.local.host());
        for _ in 0..times {
            match self.access {
                Access::Put => {
                    heap.put_async(BorrowedBytes(local), array, TARGET).await?;
                    heap.quiet_async().await?;
                }
                Access::Get => _ = heap.get_async(BorrowedBytes(local), array, TARGET).await?,
            }
        }
        Ok(())
    }
}

/// Makes a call between `local` and `remote`, which is on `rank`, so many `times`.
pub fn issue(
    heap: &GpuHeap,
    gpu: &Gpu,
    (access, way): (Access, Issue),
    local: RawBuffer,
    (remote, rank): (Symmetric<u8>, usize),
    times: u64,
) -> allfold::Result<()> {
    let at_once = if way == Issue::Batch { BATCH_CALLS } else { 1 };
    (0..times).step_by(at_once as usize).try_for_each(|made| match (access, way) {
        (Access::Put, Issue::Stream) => heap.put_on(&gpu.stream, local, remote, rank),
        (Access::Get, Issue::Stream) => heap.get_on(&gpu.stream, local, remote, rank),
        (Access::Put, Issue::Host) => heap.put(local, remote, rank),
        (Access::Get, Issue::Host) => heap.get(local, remote, rank),
        (_, Issue::Batch) => {
            let mut batch = heap.batch_on(&gpu.stream);
            for _ in made..times.min(made + at_once) {
                match access {
                    Access::Put => batch.put(local, remote, rank),
                    Access::Get => batch.get(local, remote, rank),
                };
            }
            batch.enqueue()
        }
    })
}

/// Borrowed bytes, for an async call that is awaited before the borrow ends.
struct BorrowedBytes(NonNull<[u8]>);

// SAFETY: it stands for a `&mut [u8]`.
unsafe impl Send for BorrowedBytes {}

impl Buffer for BorrowedBytes {
    type Element = u8;

    fn elements(&self) -> &[u8] {
        // SAFETY: `repeat_async` holds the borrow, and lends it to one call at a time.
        unsafe { self.0.as_ref() }
    }

    fn elements_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above.
        unsafe { self.0.as_mut() }
    }
}
