//! A GPU made of host memory and a thread, so that real links can be tested without one.

use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Condvar, Mutex};
use std::thread::Thread;

use allfold_backend_sim::{AlignedBytes, Fifo, Rng, SimLaunch, Step};
use allfold_gpu_core::device::{DeviceLaunch, Section};
use allfold_gpu_core::{
    Address, Allocation, CheckedStream, CopyStream, Event, Export, Gpu, Identity, Launch, Memcpy,
    Memory, RmaOp, SavedLaunch, Scope, Shape, Stream,
};
use allfold_transport_core::{DmaBufExport, Error, ErrorKind, Result};

/// It has one stream, which any handle names, and takes any memory of this process as its own.
pub struct EmulatedGpu {
    identity: Identity,
    is_ordered: bool,
    launches: Sender<Fifo>,
    stream: Thread,
    /// How many launches the stream has yet to pass.
    unpassed: Arc<(Mutex<usize>, Condvar)>,
}

impl EmulatedGpu {
    /// The GPU of `rank`, which counts as a process. `is_ordered` is as in a [`DmaBufExport`].
    pub fn new(rank: usize, is_ordered: bool) -> Self {
        let (launches, fifos) = channel::<Fifo>();
        let unpassed = Arc::<(Mutex<usize>, Condvar)>::default();
        let count = unpassed.clone();
        let stream = std::thread::spawn(move || {
            let rng = &mut Rng::new(rank as u64);
            for fifo in fifos {
                loop {
                    // SAFETY: whoever posts a command lends its operands, which are host memory.
                    match unsafe { fifo.step(rng, |address, _| address as *mut u8) } {
                        Step::Moved => {}
                        Step::Held => std::thread::park(),
                        Step::Passed => break,
                    }
                }
                *count.0.lock().unwrap() -= 1;
                count.1.notify_all();
            }
        });
        let device = (rank as u128).to_le_bytes();
        let identity = Identity { device, process: rank as u64, context: 0 };
        Self { identity, is_ordered, launches, stream: stream.thread().clone(), unpassed }
    }

    /// Waits until the stream has passed all that was put on it.
    pub fn synchronize(&self) {
        let count = self.unpassed.0.lock().unwrap();
        drop(self.unpassed.1.wait_while(count, |count| *count > 0));
    }
}

fn lacks<T>(what: &str) -> Result<T> {
    Err(Error::new(ErrorKind::Unavailable, format!("an emulated GPU cannot {what}")))
}

// SAFETY: all its memory is host memory of the length that was asked for, and its stream is one
// thread that takes launches in order.
unsafe impl Gpu for EmulatedGpu {
    fn identity(&self) -> Identity {
        self.identity
    }

    fn multiprocessors(&self) -> u32 {
        1
    }

    fn check_stream(&self, stream: Stream) -> Result<CheckedStream> {
        Ok(CheckedStream { stream, is_capturing: false, id: 0 })
    }

    fn describe(&self, _: Address, _: usize) -> Result<Allocation> {
        Ok(Allocation { number: 0, scope: Scope::Context })
    }

    fn export(&self, address: Address, _: usize) -> Result<Export> {
        Ok(Export { address, base: address, allocation: 0, block: 0, handle: [0; 64] })
    }

    fn map(&self, _: &Identity, _: &Export) -> Result<Box<dyn Memory>> {
        lacks("map a peer's memory")
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        self.pin(bytes)
    }

    fn allocate_zeroed(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        self.pin(bytes)
    }

    fn pin(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(AlignedBytes::zeroed(bytes)))
    }

    fn launch(&self, _: Stream, shape: &Shape) -> Result<Box<dyn Launch>> {
        let (fifo, stream) = (Fifo::new(*shape), self.stream.clone());
        *self.unpassed.0.lock().unwrap() += 1;
        self.launches.send(fifo.clone()).or_else(|_| lacks("go on after a panic"))?;
        Ok(Box::new(SimLaunch { fifo, wake_stream: move || stream.unpark() }))
    }

    fn save_launch(&self, _: Stream, _: &Shape) -> Result<Box<dyn SavedLaunch>> {
        lacks("capture a graph")
    }

    fn keep_with_graph(&self, _: Stream, _: Box<dyn Send>) -> Result<()> {
        lacks("capture a graph")
    }

    fn event(&self) -> Result<Box<dyn Event>> {
        lacks("record an event")
    }

    fn prepare(&self, _: CheckedStream, _: Vec<Section>) -> Result<Box<dyn DeviceLaunch>> {
        lacks("drive a call")
    }

    unsafe fn enqueue_copies(&self, _: Stream, _: &[Memcpy]) -> Result<()> {
        lacks("make one-sided calls")
    }

    unsafe fn enqueue_rma(&self, _: Stream, _: &RmaOp) -> Result<()> {
        lacks("make one-sided calls")
    }

    fn copy_stream(&self) -> Result<Box<dyn CopyStream>> {
        lacks("make one-sided calls")
    }

    fn shares_atomics(&self, _: &Identity) -> bool {
        false
    }

    fn open_to_network(&self, _: Address, _: usize) -> Result<DmaBufExport> {
        Ok(DmaBufExport {
            dma_buf: None,
            offset: 0,
            is_ordered: self.is_ordered,
            is_host_memory: true,
        })
    }
}
