//! cudarc's types as devices, streams and buffers.

use std::sync::Arc;

use allfold_cuda::CudaGpu;
use allfold_cuda::cudarc::driver::{
    CudaContext, CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut,
    DeviceSlice, UnifiedSlice,
};
use allfold_gpu_core::{Address, Gpu};
use allfold_reduce::Element;
use allfold_transport_core::Result;

use super::buffers::sealed::{Device, Readable, Stream, Writable};

impl Device for Arc<CudaContext> {
    fn open(&self) -> Result<Arc<dyn Gpu>> {
        Ok(CudaGpu::open(self)?)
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
                let (start, _records_an_event) = self.device_ptr_mut(stream);
                enqueue(start, len)
            }
        }
    )*};
}

readable!(CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>, UnifiedSlice<T>);
writable!(CudaSlice<T>, CudaViewMut<'_, T>, UnifiedSlice<T>);
