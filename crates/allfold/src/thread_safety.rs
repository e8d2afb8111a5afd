//! What may cross threads is part of the interface, yet a private field could change it unseen.

use std::panic::{RefUnwindSafe, UnwindSafe};

use crate::gpu::{Enqueued, GpuHeap, GpuOptions, RawStream};
use crate::*;

const fn is_shared<T: Send + Sync + Unpin + 'static>() {}
const fn is_movable_future<T: Future + Send + Unpin + 'static>() {}
const fn is_unwind_safe<T: UnwindSafe>() {}
const fn is_error<T: std::error::Error + Clone + UnwindSafe + RefUnwindSafe>() {}

const _: () = {
    is_shared::<(Communicator, Options, Call, Op, Error, Failed<Vec<u8>>)>();
    is_shared::<(SharedBuffer<u8>, RawBuffer, SymmetricHeap, Symmetric<u8>)>();
    is_shared::<(GpuHeap, GpuOptions, RawStream, FileStore)>();
    #[cfg(feature = "in-network")]
    is_shared::<(Aggregator, AggregatorOptions)>();
    #[cfg(feature = "sim")]
    is_shared::<(sim::Simulation, sim::Report<()>)>();
    is_unwind_safe::<(&Error, &FailedCall)>();
    #[cfg(feature = "sim")]
    is_unwind_safe::<(sim::Gpu, &sim::Gpu, sim::Stream, &sim::Stream, sim::GpuBuffer<u8>)>();
    is_movable_future::<Pending<Vec<u8>>>();
    is_movable_future::<Receiving<Vec<u8>>>();
    is_movable_future::<ReceivingVec<u8>>();
    is_movable_future::<Probing>();
    is_movable_future::<Splitting>();
    is_movable_future::<Enqueued>();
    is_error::<Error>();
};

/// The futures of `async fn`s have no names, so this is compiled and never called.
fn _async_calls_can_be_spawned(comm: Communicator, heap: SymmetricHeap, gpu_heap: GpuHeap) {
    fn spawn(_: impl Future + Send) {}
    #[cfg(feature = "cuda")]
    spawn(comm.attach_gpu_async(&gpu::context(0).unwrap(), &GpuOptions::default()));
    spawn(comm.shrink_async(&Options::default()));
    spawn(comm.grow_async(1, &Options::default()));
    spawn(comm.symmetric_heap_async(0));
    spawn(comm.gpu_heap_async(0));
    spawn(comm.close_async());
    spawn(heap.barrier_async());
    spawn(heap.close_async());
    spawn(gpu_heap.barrier_async());
    spawn(gpu_heap.close_async());
}
