//! cudarc's types as devices, streams and buffers.

use std::sync::Arc;

use allfold_collectives::RawBuffers;
use allfold_cuda::CudaGpu;
use allfold_cuda::cudarc::driver::result::ctx;
use allfold_cuda::cudarc::driver::{
    CudaContext, CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut,
    DeviceSlice, DriverError, SyncOnDrop, UnifiedSlice,
};
use allfold_gpu_core::{Address, Gpu};
use allfold_reduce::Element;
use allfold_transport_core::{Error, ErrorKind, Result};
use rustix_futex_sync::Mutex;

use super::buffers::sealed::{
    Device, Locate, Readable, Stream, SyncStream, Synchronize, Writable, one,
};
use super::heap::{BlockingDestination, BlockingSource};

/// cudarc tracks a slice's events only while its context has made a stream that still exists. So
/// each context gets one for good, or a slice could be freed under a call. If it is the context's
/// first, cudarc waits for the device.
fn keep_event_tracking(context: &Arc<CudaContext>) {
    static KEPT: Mutex<Vec<Arc<CudaStream>>> = Mutex::new(Vec::new());
    if !KEPT.lock().iter().any(|kept| Arc::ptr_eq(kept.context(), context)) {
        let before = ctx::get_current();
        // A context that cannot make a stream fails the call too.
        let stream = context.new_stream();
        KEPT.lock().extend(stream);
        // cudarc leaves its context current, which would change a framework's current device.
        if let Ok(Some(before)) = before {
            // SAFETY: it was this thread's context a moment ago, and its owner still uses it.
            _ = unsafe { ctx::set_current(before) };
        }
    }
}

impl Device for Arc<CudaContext> {
    fn open(&self) -> Result<Arc<dyn Gpu>> {
        let gpu = CudaGpu::open(self)?;
        keep_event_tracking(self);
        Ok(gpu)
    }
}

impl Stream for Arc<CudaStream> {
    fn handle(&self) -> allfold_gpu_core::Stream {
        allfold_gpu_core::Stream::real(self.cu_stream().expose_provenance() as u64)
    }
}

/// cudarc remembers only a slice's last reader, so a later one would let a drop or a write overtake
/// our call. A slice is freed on the stream that owns it. So that stream waits for each call that
/// reads the slice elsewhere, and the slice's event for reads follows that stream.
fn follow_on_owner(read: SyncOnDrop<'_>, stream: &CudaStream, owner: &CudaStream) {
    if let SyncOnDrop::Record(Some((event, _))) = read
        && stream.cu_stream() != owner.cu_stream()
    {
        drop(read);
        owner.context().record_err(owner.wait(event).and_then(|()| event.record(owner)));
    }
}

macro_rules! readable {
    ($($buffer:ty),*) => {$(
        impl<T: Element> Readable<Arc<CudaStream>> for $buffer {
            type Element = T;
            const SUITS_GRAPHS: bool = false;

            fn read_on<R>(&self, stream: &Arc<CudaStream>, enqueue: impl FnOnce(Address, usize) -> R) -> R {
                [stream, self.stream()].map(|it| it.context()).into_iter().for_each(keep_event_tracking);
                let (start, records_an_event) = self.device_ptr(stream);
                let enqueued = enqueue(start, DeviceSlice::len(self));
                follow_on_owner(records_an_event, stream, self.stream());
                enqueued
            }
        }

        impl<T: Element> Locate for &$buffer {
            fn place(&self) -> Result<(Address, usize)> {
                let (start, unused) = self.device_ptr(self.stream());
                // Or cudarc would forget the slice's last reader.
                std::mem::forget(unused);
                Ok((start, self.num_bytes()))
            }
        }
    )*};
}

macro_rules! writable {
    ($($buffer:ty),*) => {$(
        impl<T: Element> Writable<Arc<CudaStream>> for $buffer {
            fn write_on<R>(&mut self, stream: &Arc<CudaStream>, enqueue: impl FnOnce(Address, usize) -> R) -> R {
                let len = DeviceSlice::len(self);
                [stream, self.stream()].map(|it| it.context()).into_iter().for_each(keep_event_tracking);
                let (start, _records_an_event) = self.device_ptr_mut(stream);
                enqueue(start, len)
            }
        }
    )*};
}

readable!(CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>, UnifiedSlice<T>);
writable!(CudaSlice<T>, CudaViewMut<'_, T>, UnifiedSlice<T>);

macro_rules! synchronized {
    ($role:ident by $pointer:ident: $($buffer:ty),*) => {$(
        impl<T: Element> $role for $buffer {}

        impl<T: Element> Synchronize for $buffer {
            fn synchronize(self, sync_stream: &SyncStream) -> Result<RawBuffers> {
                let len = DeviceSlice::len(&*self);
                let stream = own_stream(sync_stream, DeviceSlice::stream(&*self))?;
                let (start, records_an_event) = self.$pointer(stream);
                // The call will have ended before anything else can use the buffer.
                std::mem::forget(records_an_event);
                stream.synchronize().map_err(cannot_wait)?;
                Ok(one(T::TYPE, start, len))
            }
        }
    )*};
}

synchronized!(BlockingSource by device_ptr:
    &CudaSlice<T>, &CudaView<'_, T>, &CudaViewMut<'_, T>, &UnifiedSlice<T>);
synchronized!(BlockingDestination by device_ptr_mut:
    &mut CudaSlice<T>, &mut CudaViewMut<'_, T>, &mut UnifiedSlice<T>);

fn own_stream<'a>(sync_stream: &'a SyncStream, sibling: &CudaStream) -> Result<&'a CudaStream> {
    keep_event_tracking(sibling.context());
    if sync_stream.get().is_none() {
        _ = sync_stream.set(sibling.context().new_stream().map_err(cannot_wait)?);
    }
    Ok(sync_stream.get().and_then(|it| it.downcast_ref()).expect("only this function sets it"))
}

#[cold]
fn cannot_wait(cause: DriverError) -> Error {
    Error::from_source(ErrorKind::Unavailable, "CUDA cannot wait for the buffer", cause)
}
