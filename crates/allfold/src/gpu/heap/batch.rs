//! Several puts and gets in one launch.

use std::fmt;

use allfold_collectives::RawBuffers;
use allfold_engine::OneSided;
use allfold_reduce::Element;
use allfold_transport_core::Result;

use super::GpuHeap;
use crate::gpu::batch::check_len;
use crate::gpu::buffers::BatchBuffers;
use crate::gpu::{Destination, Source, Stream};
use crate::heap::Symmetric;

/// Makes a call from its buffer.
type Entry<'a> = Box<dyn FnOnce(RawBuffers) -> Result<OneSided> + 'a>;

/// Up to 1,024 puts and gets that are put on a stream together. Where kernels reach every rank's heap,
/// 80 short ones cost one launch.
///
/// They take effect in any order, so none should touch what another writes. All have done so before the
/// stream goes on.
#[must_use = "nothing happens until it is enqueued"]
pub struct HeapBatch<'a, S> {
    heap: &'a GpuHeap,
    stream: &'a S,
    entries: Vec<Entry<'a>>,
    buffers: BatchBuffers<'a, S>,
}

impl GpuHeap {
    /// An empty batch for `stream`.
    pub fn batch_on<'a, S: Stream>(&'a self, stream: &'a S) -> HeapBatch<'a, S> {
        HeapBatch { heap: self, stream, entries: Vec::new(), buffers: BatchBuffers::new() }
    }
}

impl<'a, S: Stream> HeapBatch<'a, S> {
    /// Adds a [`put_on`](GpuHeap::put_on).
    pub fn put<T: Element>(
        &mut self,
        source: impl Source<S> + 'a,
        target: Symmetric<T>,
        rank: usize,
    ) -> &mut Self {
        let heap = self.heap;
        self.buffers.add_read_only(source);
        self.entries.push(Box::new(move |it| heap.putting(it, target, rank, None)));
        self
    }

    /// Adds a [`get_on`](GpuHeap::get_on).
    pub fn get<T: Element>(
        &mut self,
        destination: impl Destination<S> + 'a,
        source: Symmetric<T>,
        rank: usize,
    ) -> &mut Self {
        let heap = self.heap;
        self.buffers.add(destination);
        self.entries.push(Box::new(move |it| heap.getting(it, source, rank)));
        self
    }

    /// Puts all on the stream. If the arguments of any are wrong, none is made.
    pub fn enqueue(self) -> Result<()> {
        let Self { heap, stream, entries, buffers } = self;
        check_len(entries.len())?;
        let on = heap.heap.group.check_stream(stream, buffers.suit_graphs)?;
        buffers.lend(stream, |buffers| {
            let calls = entries.into_iter().zip(buffers).map(|(make, buffer)| make(buffer));
            // SAFETY: the buffers are lent for what is put on this stream.
            unsafe {
                heap.access.enqueue(
                    &heap.heap.group.driver,
                    on,
                    &calls.collect::<Result<Vec<_>>>()?,
                )
            }
        })
    }
}

impl<S> fmt::Debug for HeapBatch<'_, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HeapBatch").field("calls", &self.entries.len()).finish_non_exhaustive()
    }
}
