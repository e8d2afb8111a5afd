//! cudarc's types as devices, streams and buffers.

use std::sync::{Arc, Mutex};

use allfold_cuda::CudaGpu;
use allfold_cuda::cudarc::driver::result::ctx;
use allfold_cuda::cudarc::driver::{
    CudaContext, CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut,
    DeviceSlice, UnifiedSlice,
};
use allfold_gpu_core::{Address, Gpu};
use allfold_reduce::Element;
use allfold_transport_core::Result;

use super::buffers::sealed::{Device, Readable, Stream, Writable};
use crate::pending::lock;

/// cudarc minds a slice's events only while its context has made a stream that still exists. So
/// each context gets one for good, or a slice could be freed under a call. If it is the context's
/// first, cudarc waits for the device.
pub(crate) fn keep_minding_events(context: &Arc<CudaContext>) {
    static KEPT: Mutex<Vec<Arc<CudaStream>>> = Mutex::new(Vec::new());
    if !lock(&KEPT).iter().any(|kept| Arc::ptr_eq(kept.context(), context)) {
        let before = ctx::get_current();
        // A context that cannot make a stream fails the call too.
        let stream = context.new_stream();
        lock(&KEPT).extend(stream);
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
        keep_minding_events(self);
        Ok(gpu)
    }
}

impl Stream for Arc<CudaStream> {
    fn handle(&self) -> allfold_gpu_core::Stream {
        allfold_gpu_core::Stream(self.cu_stream().expose_provenance() as u64)
    }
}

macro_rules! readable {
    ($($buffer:ty),*) => {$(
        impl<T: Element> Readable<Arc<CudaStream>> for $buffer {
            type Element = T;

            fn read_on<R>(&self, stream: &Arc<CudaStream>, enqueue: impl FnOnce(Address, usize) -> R) -> R {
                [stream, self.stream()].map(|it| it.context()).into_iter().for_each(keep_minding_events);
                let (start, _records_an_event) = self.device_ptr(stream);
                enqueue(start, DeviceSlice::len(self))
            }
        }
    )*};
}

macro_rules! writable {
    ($($buffer:ty),*) => {$(
        impl<T: Element> Writable<Arc<CudaStream>> for $buffer {
            fn write_on<R>(&mut self, stream: &Arc<CudaStream>, enqueue: impl FnOnce(Address, usize) -> R) -> R {
                let len = DeviceSlice::len(self);
                [stream, self.stream()].map(|it| it.context()).into_iter().for_each(keep_minding_events);
                let (start, _records_an_event) = self.device_ptr_mut(stream);
                enqueue(start, len)
            }
        }
    )*};
}

readable!(CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>, UnifiedSlice<T>);
writable!(CudaSlice<T>, CudaViewMut<'_, T>, UnifiedSlice<T>);
