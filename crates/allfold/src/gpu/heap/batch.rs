//! Several puts and gets in one launch.

use std::fmt;

use allfold_collectives::RawBuffers;
use allfold_engine::OneSided;
use allfold_reduce::Element;
use allfold_transport_core::Result;

use super::GpuHeap;
use crate::gpu::batch::check_len;
use crate::gpu::buffers::{Lender, lend_all, suit_graphs, suits_graphs};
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
    lenders: Vec<Lender<'a, S>>,
    suits_graphs: bool,
}

impl GpuHeap {
    /// An empty batch for `stream`.
    pub fn batch_on<'a, S: Stream>(&'a self, stream: &'a S) -> HeapBatch<'a, S> {
        HeapBatch {
            heap: self,
            stream,
            entries: Vec::new(),
            lenders: Vec::new(),
            suits_graphs: true,
        }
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
        self.suits_graphs &= suits_graphs(&source);
        self.entries.push(Box::new(move |it| heap.putting(it, target, rank, None)));
        self.lenders.push(Box::new(|on, next| source.lend_read_only(on, next)));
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
        self.suits_graphs &= suit_graphs(&destination);
        self.entries.push(Box::new(move |it| heap.getting(it, source, rank)));
        self.lenders.push(Box::new(|on, next| destination.lend(on, next)));
        self
    }

    /// Puts all on the stream. If the arguments of any are wrong, none is made.
    pub fn enqueue(self) -> Result<()> {
        let Self { heap, stream, entries, lenders, suits_graphs } = self;
        check_len(entries.len())?;
        let on = heap.heap.group.check_stream(stream, suits_graphs)?;
        lend_all(stream, lenders, |buffers| {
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
