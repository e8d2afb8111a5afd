//! Puts a launch on a stream, and opens its gates. See the CUDA Driver API, "Stream Memory
//! Operations".
//!
//! ```text
//! write arrived, wait for gate 0 | kernel | wait for gate 1 | kernel | ... | wait for the drop
//! ```

use std::mem::ManuallyDrop;
use std::sync::Arc;

use allfold_gpu_core::{Command, Launch, SavedLaunch, Shape, Stream};
use allfold_transport_core::Result;
use rustix_futex_sync::Mutex;

use crate::driver::{invalid, submit, wait_for, write};
use crate::fifo::{Addresses, Fifo};
use crate::interpreters::{Grid, THREADS};
use crate::module::Function;
use crate::reservations::Reservation;
use crate::shared::Shared;
use crate::slot::Slot;

/// Gates are compared cyclically, in 32 bits.
const MAX_KERNELS: u32 = 1 << 20;

/// The parameter of a kernel, as in kernels/interpreter.cu.
#[repr(C)]
struct KernelArgs {
    addresses: Addresses,
    first_tag: u64,
    slot_mask: u32,
    number: u32,
    name: u32,
    is_last: u32,
    grid: Grid,
}

/// A FIFO that a launch has been given, and the kernels that read it.
struct Admitted {
    shared: Arc<Shared>,
    fifo: ManuallyDrop<Fifo>,
    shape: Shape,
    /// What its kernels take of the device, if they are persistent and in no graph.
    reservation: Option<Reservation>,
    is_saved: bool,
    is_enqueued: bool,
}

impl Admitted {
    /// Puts the kernels and their gates on `stream`.
    fn new(shared: &Arc<Shared>, stream: Stream, shape: &Shape, is_saved: bool) -> Result<Self> {
        if shape.depth > Shape::MAX_DEPTH || shape.kernels > MAX_KERNELS {
            return Err(invalid(format!(
                "a launch has at most {MAX_KERNELS} kernels and room for {} commands, not {} and {}",
                Shape::MAX_DEPTH,
                shape.kernels,
                shape.depth
            )));
        }
        let _restore = shared.context.enter()?;
        let slots = Fifo::slots_for(shape.depth);
        shared.admit(is_saved);
        let kept = shared.fifos.lock().take(slots, is_saved);
        let is_new = kept.is_none();
        let mut fifo = match kept {
            Some(fifo) => fifo,
            None => {
                let mut abandoned = Vec::new();
                Fifo::new(slots, stream, &mut abandoned)
                    .inspect_err(|_| shared.fifos.lock().fail(abandoned))?
            }
        };
        if is_saved {
            fifo.rewind(shape.kernels)
        } else {
            fifo.begin(shape.kernels)
        }

        let mut reservations = shared.reservations.lock();
        let (function, resident) = shared.interpreters.of(shape.data_type);
        let blocks = shape.share.map_or(resident, |share| {
            (shared.multiprocessors / share).min(shared.room(reservations.beside(stream)))
        });
        let grid = Grid::new(shape, blocks.min(shape.most_blocks.unwrap_or(blocks)));
        let is_reserved = shape.share.is_some() && !is_saved;
        let reservation = is_reserved.then(|| reservations.add(stream, grid.blocks()));
        drop(reservations);
        let (shared, fifo) = (Arc::clone(shared), ManuallyDrop::new(fifo));
        let mut it =
            Self { shared, fifo, shape: *shape, reservation, is_saved, is_enqueued: false };
        // A new FIFO has had itself cleared, and the graph has captured that.
        if is_saved && !is_new {
            it.fifo.clear(stream)?;
        }
        // After a failure, the drop opens the gates that did reach the stream.
        it.enqueue(stream, function, grid)?;
        it.is_enqueued = true;
        Ok(it)
    }

    fn enqueue(&self, stream: Stream, function: Function, grid: Grid) -> Result<()> {
        let (fifo, shape) = (&*self.fifo, &self.shape);
        let wait = |kernel| wait_for(fifo.gate(), fifo.first_gate.wrapping_add(kernel));
        let may_spin = shape.kernels > 0 && (shape.share.is_some() || grid.blocks() == 1);
        let mut start = [write(fifo.gate(), 0), write(fifo.arrived(), fifo.first_gate), wait(0)];
        // A replay shuts the gates, and its kernel must not read the last one's commands.
        let used = match (self.is_saved, shape.starts_early && may_spin) {
            (true, _) => 0..3,
            (false, true) => 1..2,
            (false, false) => 1..3,
        };
        // SAFETY: a FIFO is freed only after the device has been idle.
        unsafe { submit(stream, &mut start[used]) }?;

        for number in 0..shape.kernels {
            let args = KernelArgs {
                addresses: fifo.addresses(),
                first_tag: fifo.posted,
                slot_mask: Fifo::slots_for(shape.depth) as u32 - 1,
                number,
                name: fifo.first_gate.wrapping_add(number),
                is_last: (number + 1 == shape.kernels).into(),
                grid,
            };
            // SAFETY: the FIFO is not reused until the last kernel has reported its marker.
            unsafe { function.launch(stream, [grid.blocks(), 1], THREADS, &args) }?;
            // SAFETY: as for the first gate.
            unsafe { submit(stream, &mut [wait(number + 1)]) }?;
        }
        Ok(())
    }
}

impl Drop for Admitted {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let mut fifo = unsafe { ManuallyDrop::take(&mut self.fifo) };
        if !self.is_enqueued {
            fifo.post(Slot::marker(true));
        }
        fifo.open(fifo.last_gate);
        if let Some(reservation) = self.reservation {
            self.shared.reservations.lock().remove(reservation);
        }
        let mut fifos = self.shared.fifos.lock();
        match self.is_enqueued {
            true => fifos.retire(fifo, self.is_saved),
            false => fifos.fail(fifo.into_blocks()),
        }
    }
}

/// A launch in a graph. Each replay borrows it.
#[derive(Clone)]
pub(crate) struct CudaSavedLaunch(Arc<Mutex<Option<Admitted>>>);

impl CudaSavedLaunch {
    pub fn new(shared: &Arc<Shared>, stream: Stream, shape: &Shape) -> Result<Self> {
        Ok(Self(Arc::new(Mutex::new(Some(Admitted::new(shared, stream, shape, true)?)))))
    }
}

impl SavedLaunch for CudaSavedLaunch {
    fn take_replay(&mut self) -> Option<Box<dyn Launch>> {
        let mut admitted = self.0.lock().take_if(|it| it.fifo.has_arrived())?;
        admitted.fifo.rewind(admitted.shape.kernels);
        Some(Box::new(CudaLaunch::of(admitted, Some(self.clone()))))
    }
}

pub(crate) struct CudaLaunch {
    admitted: ManuallyDrop<Admitted>,
    first_tag: u64,
    ended_kernels: u32,
    /// What it is a replay of.
    saved: Option<CudaSavedLaunch>,
}

impl CudaLaunch {
    pub fn new(shared: &Arc<Shared>, stream: Stream, shape: &Shape) -> Result<Self> {
        Ok(Self::of(Admitted::new(shared, stream, shape, false)?, None))
    }

    fn of(admitted: Admitted, saved: Option<CudaSavedLaunch>) -> Self {
        let first_tag = admitted.fifo.posted;
        Self { admitted: ManuallyDrop::new(admitted), first_tag, ended_kernels: 0, saved }
    }

    /// Ends all kernels below `kernels`.
    fn end_kernels(&mut self, kernels: u32) {
        let is_last = kernels == self.admitted.shape.kernels;
        self.admitted.fifo.post(Slot::marker(is_last));
        self.admitted.fifo.open(self.admitted.fifo.first_gate.wrapping_add(kernels - 1));
        self.ended_kernels = kernels;
    }
}

// SAFETY: the stream reports its own arrival, and the kernel counts a command only after its
// writes.
unsafe impl Launch for CudaLaunch {
    fn has_arrived(&self) -> bool {
        self.saved.is_some() || self.admitted.fifo.has_arrived()
    }

    unsafe fn post(&mut self, command: &Command, after: u64) -> Option<u64> {
        assert!(self.ended_kernels < self.admitted.shape.kernels, "the launch has no kernel left");
        let Admitted { fifo, shape, .. } = &mut *self.admitted;
        fifo.has_space().then(|| {
            fifo.post(Slot::new(command, shape.data_type, self.first_tag + after));
            fifo.posted - 1 - self.first_tag
        })
    }

    fn start_kernel(&mut self) {
        assert!(self.ended_kernels < self.admitted.shape.kernels, "the launch has no kernel left");
        self.admitted.fifo.open(self.admitted.fifo.first_gate.wrapping_add(self.ended_kernels));
    }

    fn end_kernel(&mut self) {
        assert!(self.ended_kernels < self.admitted.shape.kernels, "the launch has no kernel left");
        self.end_kernels(self.ended_kernels + 1);
    }

    fn stop(&mut self) {
        if self.ended_kernels < self.admitted.shape.kernels {
            self.end_kernels(self.admitted.shape.kernels);
        }
    }

    fn completed(&mut self) -> u64 {
        self.admitted.fifo.completed() - self.first_tag
    }
}

impl Drop for CudaLaunch {
    fn drop(&mut self) {
        self.stop();
        // SAFETY: the field is not used again.
        let admitted = unsafe { ManuallyDrop::take(&mut self.admitted) };
        if let Some(saved) = &self.saved {
            admitted.fifo.open(admitted.fifo.last_gate);
            *saved.0.lock() = Some(admitted);
        }
    }
}
