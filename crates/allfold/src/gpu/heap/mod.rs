//! A symmetric heap that kernels can use.

// `creation` makes and closes a heap, `blocking` has the calls that take no stream, and `batch`
// joins several.
mod batch;
mod blocking;
mod creation;

use std::fmt;

use allfold_bootstrap::invalid;
use allfold_collectives::RawBuffers;
use allfold_engine::{HeapAccess, OneSided, Signal, Until};
use allfold_gpu_core::CheckedStream;
use allfold_reduce::Element;
use allfold_transport_core::Result;

pub use self::batch::HeapBatch;
pub use self::blocking::{BlockingDestination, BlockingSource};
use super::buffers::sealed::SyncStream;
use super::buffers::{suit_graphs, suits_graphs};
use super::{Destination, Source, Stream};
use crate::buffers::RawBuffer;
use crate::heap::{Symmetric, SymmetricHeap};

/// A [`SymmetricHeap`] for GPUs. [`Communicator::gpu_heap`](crate::Communicator::gpu_heap) makes one.
///
/// The calls that end in `_on` return at once, and have taken effect when their stream has passed
/// them. If the heap fails, later calls report that, and so does [`quiet`](Self::quiet). Until
/// one has, its streams are held, as by a [failed collective](super::Enqueued).
///
/// ```
/// # #[cfg(feature = "sim")] {
/// use allfold::gpu::GpuOptions;
/// use allfold::sim::{Gpu, Simulation};
/// use allfold::{Signal, Until};
///
/// let report = Simulation::new(2).run(|comm| async move {
///     let gpu = Gpu::open(&comm, 0);
///     comm.attach_gpu_async(&gpu, &GpuOptions::default()).await?;
///     let heap = comm.gpu_heap_async(4096).await?;
///     let (inbox, arrived) = (heap.allocate::<u32>(2)?, heap.allocate::<u64>(1)?);
///
///     let (stream, mut data) = (gpu.stream(), gpu.allocate::<u32>(2)?);
///     stream.write(&mut data, &[7, comm.rank() as u32]);
///     heap.put_signal_on(&stream, &data, inbox, 1 - comm.rank(), arrived, Signal::Set(1))?;
///     heap.wait_until_on(&stream, arrived, Until::Equal(1))?;
///     heap.get_on(&stream, &mut data, inbox, comm.rank())?;
///     heap.close_async().await?;
///     Ok::<_, allfold::Error>(stream.read(&data).await)
/// })?;
/// assert_eq!(report.results, [Ok(vec![7, 1]), Ok(vec![7, 0])]);
/// # }
/// # Ok::<(), allfold::Error>(())
/// ```
pub struct GpuHeap {
    /// Keeps the arrays, the barrier and the failure. Its own puts and gets are never used.
    heap: SymmetricHeap,
    access: HeapAccess,
    is_on_device: bool,
    sync_stream: SyncStream,
}

impl GpuHeap {
    /// As [`SymmetricHeap::allocate`].
    pub fn allocate<T: Element>(&self, len: usize) -> Result<Symmetric<T>> {
        self.heap.allocate(len)
    }

    /// The bytes of `len` elements of a type that has this `name` and `size`.
    #[doc(hidden)]
    pub fn allocate_as(&self, name: &str, size: usize, len: usize) -> Result<Symmetric<u8>> {
        self.heap.allocate_as(name, size, len)
    }

    /// Whether the heap is device memory. Otherwise it is pinned host memory, which kernels use in
    /// the same way, but across the bus.
    pub fn is_on_device(&self) -> bool {
        self.is_on_device
    }

    /// Where kernels find this rank's own copy of `array`, for as long as the heap lasts.
    pub fn address<T: Element>(&self, array: Symmetric<T>) -> Result<u64> {
        Ok(self.access.address() + self.heap.place(array, array.len())? as u64)
    }

    /// This rank's own copy of `array`, as a buffer for any call on GPU memory.
    ///
    /// # Safety
    ///
    /// As for [`RawBuffer::new`]. In particular, the heap outlives the calls that are given it.
    pub unsafe fn local<T: Element>(&self, array: Symmetric<T>) -> Result<RawBuffer> {
        let start = std::ptr::without_provenance_mut(self.address(array)? as usize);
        // SAFETY: the caller's promise is the buffer's.
        Ok(unsafe { RawBuffer::new(start, array.len(), T::TYPE) })
    }

    /// Has `stream` copy `source` to the start of `target` on `rank`.
    pub fn put_on<S: Stream, T: Element>(
        &self,
        stream: &S,
        source: impl Source<S>,
        target: Symmetric<T>,
        rank: usize,
    ) -> Result<()> {
        let on = self.heap.group.check_stream(stream, suits_graphs(&source))?;
        // SAFETY: the buffer is lent for what is put on this stream.
        source.lend_read_only(stream, |it| unsafe {
            self.enqueue(on, self.putting(it, target, rank, None))
        })
    }

    /// A [`put_on`](Self::put_on) that then changes the first element of `word` on the same rank.
    /// Whoever sees that change sees the data of this put, and of the stream's earlier ones.
    pub fn put_signal_on<S: Stream, T: Element>(
        &self,
        stream: &S,
        source: impl Source<S>,
        target: Symmetric<T>,
        rank: usize,
        word: Symmetric<u64>,
        signal: Signal,
    ) -> Result<()> {
        let on = self.heap.group.check_stream(stream, suits_graphs(&source))?;
        let signal = Some((self.heap.place(word, 1)?, signal));
        // SAFETY: the buffer is lent for what is put on this stream.
        source.lend_read_only(stream, |it| unsafe {
            self.enqueue(on, self.putting(it, target, rank, signal))
        })
    }

    /// Has `stream` fill `destination` from the start of `source` on `rank`.
    pub fn get_on<S: Stream, T: Element>(
        &self,
        stream: &S,
        destination: impl Destination<S>,
        source: Symmetric<T>,
        rank: usize,
    ) -> Result<()> {
        let on = self.heap.group.check_stream(stream, suit_graphs(&destination))?;
        // SAFETY: the buffer is lent for what is put on this stream.
        destination.lend(stream, |it| unsafe { self.enqueue(on, self.getting(it, source, rank)) })
    }

    /// Has `stream` wait for the first element of this rank's `word`, for at most the timeout.
    ///
    /// The word is sampled, so a value that is soon replaced may be missed.
    pub fn wait_until_on(
        &self,
        stream: &impl Stream,
        word: Symmetric<u64>,
        until: Until,
    ) -> Result<()> {
        let on = self.heap.group.check_stream(stream, true)?;
        let wait = |offset| OneSided::Wait { offset, until, result: std::ptr::null_mut() };
        // SAFETY: the call has no buffer.
        unsafe { self.enqueue(on, self.heap.place(word, 1).map(wait)) }
    }

    /// Returns once the streams have passed all of this rank's calls so far, its waits included. It
    /// knows nothing of replays.
    pub fn quiet(&self) -> Result<()> {
        self.ask_for_reports();
        self.heap.quiet()
    }

    /// The async form of [`quiet`](Self::quiet).
    pub fn quiet_async(&self) -> crate::Pending<()> {
        self.ask_for_reports();
        self.heap.quiet_async()
    }

    /// Returns once every rank has called it, and been [quiet](Self::quiet).
    pub fn barrier(&self) -> Result<()> {
        self.ask_for_reports();
        self.heap.barrier()
    }

    /// The async form of [`barrier`](Self::barrier). It starts when it is first polled.
    pub async fn barrier_async(&self) -> Result<()> {
        self.ask_for_reports();
        self.heap.barrier_async().await
    }

    /// Fails the heap on all ranks, which lets the streams that wait on it go on.
    pub fn abort(&self, reason: &str) {
        self.heap.abort(reason);
    }

    /// For a call that waits until the streams have passed all earlier ones.
    fn ask_for_reports(&self) {
        if self.heap.group.driver.check_process().is_ok()
            && let Err(error) = self.access.ask_for_reports()
        {
            self.abort(&error.to_string());
        }
    }

    /// # Safety
    ///
    /// The call's buffer is valid, and used by nothing else, while the stream is at it.
    unsafe fn enqueue(&self, on: CheckedStream, call: Result<OneSided>) -> Result<()> {
        // SAFETY: the caller's promise is that of `HeapAccess`.
        unsafe { self.access.enqueue(&self.heap.group.driver, on, &[call?]) }
    }

    fn putting<T: Element>(
        &self,
        source: RawBuffers,
        target: Symmetric<T>,
        rank: usize,
        signal: Option<(usize, Signal)>,
    ) -> Result<OneSided> {
        let (offset, len) = self.place(&source, target)?;
        Ok(OneSided::Put { rank, offset, source: source.output.0, len, signal })
    }

    fn getting<T: Element>(
        &self,
        destination: RawBuffers,
        source: Symmetric<T>,
        rank: usize,
    ) -> Result<OneSided> {
        let (offset, len) = self.place(&destination, source)?;
        Ok(OneSided::Get { rank, offset, destination: destination.output.0, len })
    }

    /// The offset and the bytes of the part of `array` that matches `buffer`.
    fn place<T: Element>(
        &self,
        buffer: &RawBuffers,
        array: Symmetric<T>,
    ) -> Result<(usize, usize)> {
        let (len, theirs) = (buffer.output.1, buffer.data_type);
        if theirs != T::TYPE {
            return Err(invalid(format!("the buffer holds {theirs}, and the array {}", T::TYPE)));
        }
        Ok((self.heap.place(array, len)?, len * size_of::<T>()))
    }
}

impl fmt::Debug for GpuHeap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("GpuHeap").field("name", &self.heap.group.name()))
            .field("bytes", &self.heap.bytes)
            .field("on_device", &self.is_on_device)
            .finish_non_exhaustive()
    }
}
