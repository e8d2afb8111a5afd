//! Copies that the host waits for.
//!
//! A launch takes longer than a short copy. So the kernel, a *worker*, stays a while and takes
//! further requests from pinned memory. It says when it has left, and takes none after that, so a
//! request that it has missed simply starts the next worker.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use allfold_gpu_core::{Address, CompletionFlags, CopyStream, Memcpy, Memory, RmaOp, Stream};
use allfold_transport_core::Result;
use cudarc::driver::sys::{self, CUresult};

use crate::driver::{OwnStream, Status, handle};
use crate::memory::Pooled;
use crate::pools::Place;
use crate::rma::{RmaKernels, THREADS};
use crate::shared::Shared;

/// A worker ends after this long without a request.
const IDLE_NS: u32 = 50_000;
/// Or after this long in all, since other threads may be waiting for the whole device.
const LONGEST_WORKER_NS: u32 = 1_000_000;
/// A longer copy is faster in a kernel that fills the device.
const LONGEST_REQUEST_BYTES: u64 = 16 << 20;
const SPINS_PER_QUERY: u32 = 1 << 12;

// The pinned block: the inbox, and what the kernels report on a cache line of its own.
const DONE_AT: u64 = 256;
const ENDED_AT: u64 = DONE_AT + 4;
const STATUS_AT: u64 = DONE_AT + 8;
// The device block: the relay, and a counter.
const COUNTER_AT: u64 = 256;
const BLOCK_BYTES: usize = 512;

/// The parameter of the kernel, as in kernels/rma.cu.
#[repr(C, align(16))]
struct Worker {
    first: [u64; 4],
    inbox: Address,
    done: Address,
    ended: Address,
    relay: Address,
    counter: Address,
    idle_ns: u32,
    longest_ns: u32,
}

pub(crate) struct CudaCopyStream {
    stream: OwnStream,
    pinned: Pooled,
    device: Pooled,
    /// The number of the last request.
    number: u32,
    /// The first request of the worker that may still be running.
    worker_first: Option<u32>,
    long_copies: u64,
    shared: Arc<Shared>,
}

impl CudaCopyStream {
    pub fn new(shared: &Arc<Shared>) -> Result<Self> {
        let _restore = shared.context.enter()?;
        let pinned = Pooled::new(shared, Place::Pinned, BLOCK_BYTES)?;
        // SAFETY: the block is host memory of that length, and ours alone.
        unsafe { (pinned.address() as *mut u8).write_bytes(0, BLOCK_BYTES) };
        let (device, stream) = (Pooled::zeroed(shared, BLOCK_BYTES)?, OwnStream::new()?);
        let shared = Arc::clone(shared);
        Ok(Self { stream, pinned, device, number: 0, worker_first: None, long_copies: 0, shared })
    }

    fn word(&self, at: u64) -> &AtomicU64 {
        // SAFETY: the word lies in our pinned block.
        unsafe { AtomicU64::from_ptr((self.pinned.address() + at) as _) }
    }

    fn number_at(&self, at: u64) -> u32 {
        // SAFETY: the word lies in our pinned block.
        unsafe { AtomicU32::from_ptr((self.pinned.address() + at) as _) }.load(Acquire)
    }

    fn post(&mut self, copy: Memcpy) -> [u64; 4] {
        self.number = self.number.wrapping_add(1);
        let number = u64::from(self.number) << 32;
        let request = [copy.to, number | copy.bytes, copy.from, number];
        (0..).zip(request).for_each(|(nth, word)| self.word(8 * nth).store(word, Release));
        request
    }

    /// Whether the last request is complete. If no worker will take it, this starts one.
    unsafe fn poll_worker(&mut self, request: [u64; 4]) -> Result<bool> {
        let has_exited = self.worker_first.is_none_or(|first| self.number_at(ENDED_AT) == first);
        let is_done = self.number_at(DONE_AT) == self.number;
        if has_exited && !is_done {
            let (pinned, device) = (self.pinned.address(), self.device.address());
            let args = Worker {
                first: request,
                inbox: pinned,
                done: pinned + DONE_AT,
                ended: pinned + ENDED_AT,
                relay: device,
                counter: device + COUNTER_AT,
                idle_ns: IDLE_NS,
                longest_ns: LONGEST_WORKER_NS,
            };
            let _restore = self.shared.context.enter()?;
            let RmaKernels { worker, worker_blocks, .. } = self.shared.rma;
            // SAFETY: the caller lends the copy's ranges, and our blocks outlive the kernel.
            unsafe { worker.launch(self.stream.0, [worker_blocks, 1], THREADS, &args) }?;
            self.worker_first = Some(self.number);
        }
        Ok(is_done)
    }

    fn spin(
        &mut self,
        timeout: Duration,
        mut is_done: impl FnMut(&mut Self) -> Result<bool>,
    ) -> Result<bool> {
        let mut since = None;
        loop {
            for _ in 0..SPINS_PER_QUERY {
                if is_done(self)? {
                    return Ok(true);
                }
                std::hint::spin_loop();
            }
            let _restore = self.shared.context.enter()?;
            // SAFETY: the stream is ours.
            match unsafe { sys::cuStreamQuery(handle(self.stream.0)) } {
                CUresult::CUDA_ERROR_NOT_READY => std::thread::yield_now(),
                status => status.or_cannot("make a copy")?,
            }
            if since.get_or_insert_with(Instant::now).elapsed() >= timeout {
                return Ok(false);
            }
        }
    }
}

// SAFETY: a copy counts as made only once its stream has passed it.
unsafe impl CopyStream for CudaCopyStream {
    fn stream(&self) -> Stream {
        self.stream.0
    }

    unsafe fn copy(&mut self, copy: Memcpy, timeout: Duration) -> Result<bool> {
        if copy.bytes == 0 {
            return Ok(true);
        }
        if copy.bytes <= LONGEST_REQUEST_BYTES {
            let request = self.post(copy);
            // SAFETY: the caller lends the copy's ranges.
            return self.spin(timeout, |this| unsafe { this.poll_worker(request) });
        }
        if self.worker_first.take().is_some() {
            self.post(Memcpy::default());
        }
        self.long_copies += 1;
        let flags = CompletionFlags {
            status: self.pinned.address() + STATUS_AT,
            done: 2 * self.long_copies,
            counter: self.device.address() + COUNTER_AT,
            ..CompletionFlags::default()
        };
        let op = RmaOp { copy, action: None, flags };
        // SAFETY: the caller lends the copy's ranges, and an RMA operation without an action uses
        // no other word.
        unsafe { self.shared.rma.enqueue_rma(&self.shared.context, self.stream.0, &op) }?;
        self.spin(timeout, |this| Ok(this.word(STATUS_AT).load(Acquire) == flags.done))
    }

    fn drain(&mut self) {
        let _restore = self.shared.context.enter();
        // A stream that has failed runs nothing more.
        _ = self.stream.synchronize();
    }
}

impl Drop for CudaCopyStream {
    fn drop(&mut self) {
        self.drain();
    }
}
