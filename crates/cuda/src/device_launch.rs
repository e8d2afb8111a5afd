//! Puts the kernel of device-driven calls on a stream.

use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use allfold_gpu_core::device::{Board, DeviceCall, DeviceLaunch, Program, Section};
use allfold_gpu_core::{Address, CheckedStream, Memory, Stream};
use allfold_reduce::DataType;
use allfold_transport_core::Result;
use cudarc::driver::sys;

use crate::driver::{Status, handle, submit, wait_for};
use crate::interpreters::THREADS;
use crate::memory::Pooled;
use crate::pools::{Place, clear};
use crate::program::encode;
use crate::reservations::Reservation;
use crate::shared::Shared;

/// As in kernels/calls.cu. Each KiB of a kernel's parameter adds about 0.3 us to its launch.
const INLINE_WORDS: usize = 240;
const SHORT_WORDS: usize = 120;

#[repr(C)]
struct Arguments<const WORDS: usize> {
    name: u64,
    word_count: u64,
    spilled: Address,
    words: [u64; WORDS],
}

pub(crate) struct CudaDeviceLaunch {
    shared: Arc<Shared>,
    data_type: Option<DataType>,
    blocks: u32,
    /// How many threads a block needs, if the short kernel can do it.
    short_threads: Option<u32>,
    words: Vec<u64>,
    /// In pinned memory and on the device, if the words do not fit in the parameter.
    spilled: Option<[Pooled; 2]>,
    /// The counts of ended calls that the stream must wait for, and where they are.
    waits: Vec<(Address, u32)>,
    /// The ranges that the stream must fill with zeros.
    clears: Vec<(Address, usize)>,
    /// A graph has none, since it may never be replayed.
    reservation: Option<Reservation>,
}

impl CudaDeviceLaunch {
    pub fn new(shared: &Arc<Shared>, on: CheckedStream, sections: &[Section]) -> Result<Self> {
        let _restore = shared.context.enter()?;
        let data_type =
            sections.iter().flat_map(|it| &it.calls).find_map(|it| it.program.data_type);
        let new = sections.iter().filter(|it| it.is_new).map(|it| it.endpoint);
        let mut clears = Vec::from_iter(new.map(|it| (it.memory, it.rings.zeroed_bytes())));
        if on.is_capturing && !clears.is_empty() {
            // SAFETY: nothing uses a new endpoint's memory, and the stream is idle before this returns.
            let cleared = clears
                .drain(..)
                .try_for_each(|(at, bytes)| unsafe { clear(shared.stream.0, at, bytes) });
            shared.stream.synchronize().and(cleared)?;
        }
        shared.admit(on.is_capturing);

        // A kernel spins until its peers' have run, so all that can run at once must fit together.
        let mut reservations = shared.reservations.lock();
        let room = shared.room(reservations.beside(on.stream));
        let most = sections.iter().map(|it| it.endpoint.rings.workers).fold(1, u32::max).min(room);
        let blocks = divide(sections, most);
        let total = blocks.iter().sum();
        let reservation = (!on.is_capturing).then(|| reservations.add(on.stream, total));
        drop(reservations);

        let ended = |it: &Section| it.endpoint.board + offset_of!(Board, ended) as u64;
        let waits = sections.iter().filter_map(|it| Some((ended(it), it.after? as u32))).collect();
        let (shared, words) = (Arc::clone(shared), encode(sections, &blocks));
        let short_threads = short_threads(sections, total).filter(|_| words.len() <= SHORT_WORDS);
        let mut launch = Self {
            shared,
            data_type,
            short_threads,
            blocks: total,
            words,
            spilled: None,
            waits,
            clears,
            reservation,
        };
        if launch.words.len() > INLINE_WORDS {
            let make = |place| Pooled::new(&launch.shared, place, size_of_val(&*launch.words));
            let (pinned, device) = (make(Place::Pinned)?, make(Place::Device)?);
            // SAFETY: the block is host memory of that length, and ours alone.
            unsafe {
                (pinned.address() as *mut u64).copy_from(launch.words.as_ptr(), launch.words.len())
            };
            launch.spilled = Some([pinned, device]);
        }
        Ok(launch)
    }

    fn arguments<const WORDS: usize>(&self) -> Arguments<WORDS> {
        static CAPTURED: AtomicU64 = AtomicU64::new(1);
        let name = self.reservation.map_or_else(|| CAPTURED.fetch_add(1, Ordering::Relaxed), |_| 0);
        let spilled = self.spilled.as_ref().map_or(0, |[_, device]| device.address());
        let (inline, mut words) = (if spilled == 0 { &self.words[..] } else { &[] }, [0; WORDS]);
        words[..inline.len()].copy_from_slice(inline);
        Arguments { name, word_count: inline.len() as u64, spilled, words }
    }
}

/// For one flagged call that has a block for each worker: a warp, and a thread for each 8 bytes.
fn short_threads(sections: &[Section], blocks: u32) -> Option<u32> {
    let [Section { calls, .. }] = sections else { return None };
    let [DeviceCall { program, .. }] = &calls[..] else { return None };
    let Program { workers, windowed: None, ordinary: Some(ordinary), stored_bytes, .. } =
        &**program
    else {
        return None;
    };
    let passes = ordinary.phases.iter().flat_map(|phase| &phase.passes);
    let bytes = passes.map(|pass| ordinary.share(pass.len, 0) as usize * stored_bytes).max();
    let threads = 32 + bytes.unwrap_or(0).div_ceil(8).next_multiple_of(32) as u32;
    (ordinary.is_flagged && *workers == blocks).then_some(threads)
}

/// Gives each section one block, and its share of the others that are wanted, up to `most` in all.
fn divide(sections: &[Section], most: u32) -> Vec<u32> {
    let wanted: u32 = sections.iter().map(|it| it.workers() - 1).sum();
    let spare = most.saturating_sub(sections.len() as u32).min(wanted);
    sections.iter().map(|it| 1 + (it.workers() - 1) * spare / wanted.max(1)).collect()
}

impl DeviceLaunch for CudaDeviceLaunch {
    unsafe fn enqueue(&self, stream: Stream) -> Result<()> {
        let _restore = self.shared.context.enter()?;
        for &(ended, calls) in &self.waits {
            // SAFETY: the caller keeps the board.
            unsafe { submit(stream, &mut [wait_for(ended, calls)]) }?;
        }
        for &(address, bytes) in &self.clears {
            // SAFETY: the caller keeps the memory, and no peer learns of it before the kernel runs.
            unsafe { clear(stream, address, bytes) }?;
        }
        if let Some([pinned, device]) = &self.spilled {
            // Reads of pinned memory by many blocks would queue up.
            let (to, from, bytes) = (device.address(), pinned.address(), size_of_val(&*self.words));
            // SAFETY: the caller keeps this value, and so both blocks.
            unsafe { sys::cuMemcpyAsync(to, from, bytes, handle(stream)) }
                .or_cannot("copy a call's program")?;
        }
        let (Shared { calls, short_calls, .. }, grid) = (&*self.shared, [self.blocks, 1]);
        // SAFETY: the caller lends all that the words point to.
        unsafe {
            match self.short_threads {
                Some(threads) => short_calls.of(self.data_type).0.launch(
                    stream,
                    grid,
                    threads,
                    &self.arguments::<SHORT_WORDS>(),
                ),
                None => calls.of(self.data_type).0.launch(
                    stream,
                    grid,
                    THREADS,
                    &self.arguments::<INLINE_WORDS>(),
                ),
            }
        }
    }
}

impl Drop for CudaDeviceLaunch {
    fn drop(&mut self) {
        if let Some(reservation) = self.reservation {
            self.shared.reservations.lock().remove(reservation);
        }
        self.shared.fifos.lock().dismiss();
    }
}
