//! What the executor costs: a two-rank f32 all-reduce, beside an exchange written by hand.
//!
//! The exchange has no dispatch, no checks and no way to sleep or fail. Both run on the same two
//! pinned threads, turn by turn, and each figure is the median of its turns.

use std::cell::UnsafeCell;
use std::hint::{black_box, spin_loop};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use allfold::{Backend, Communicator, Op, Options};
use allfold_reduce::{Compute, DataType, Finish, HostCompute, Kernel, Operands, Operator};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

const SLOTS: usize = 4;
const SLOT_LEN: usize = 16 << 10;
/// Up to this many elements, each rank reduces everything.
const ONE_SHOT_LEN: usize = 1024;
const TURNS: usize = 15;
const TURN: Duration = Duration::from_millis(10);

/// The flag shares a cache line with the first elements.
#[repr(C, align(128))]
struct Slot {
    flag: AtomicU64,
    data: UnsafeCell<[f32; SLOT_LEN]>,
}

// SAFETY: the flag says which thread may touch the data.
unsafe impl Sync for Slot {}

impl Slot {
    fn await_flag(&self, flag: u64) -> *mut f32 {
        while self.flag.load(Ordering::Acquire) != flag {
            spin_loop();
        }
        self.data.get().cast()
    }

    /// # Safety
    ///
    /// The other thread has finished with the slot.
    unsafe fn fill(&self, data: &[f32], flag: u64) {
        // SAFETY: the slot is ours, and callers cut their data to its length.
        unsafe {
            self.data.get().cast::<f32>().copy_from_nonoverlapping(data.as_ptr(), data.len())
        };
        self.flag.store(flag, Ordering::Release);
    }
}

struct Exchange<'a> {
    rank: usize,
    ours: &'a [Slot],
    theirs: &'a [Slot],
    sent: usize,
    sum: Kernel,
}

impl Exchange<'_> {
    /// # Safety
    ///
    /// `theirs` and each destination hold as many elements as `ours`, and are this thread's.
    unsafe fn add(&self, ours: &[f32], theirs: *mut f32, destinations: &[*mut u8]) {
        let sources = &[ours.as_ptr().cast(), theirs.cast_const().cast()];
        let operands = Operands::new(sources, destinations, size_of_val(ours));
        // SAFETY: the caller's promise.
        unsafe { HostCompute.reduce(self.sum, &operands, Finish::default()) };
    }

    /// The length is even, and the same on both threads.
    fn all_reduce(&mut self, input: &[f32], output: &mut [f32]) {
        let first = self.sent;
        let turn = |piece: usize| ((first + piece) % SLOTS, 2 * (first + piece) as u64 + 1);
        if input.len() <= ONE_SHOT_LEN {
            let (slot, flag) = turn(0);
            // SAFETY: neither thread is more than one call ahead, so an older slot is free.
            unsafe {
                self.ours[slot].fill(input, flag);
                self.add(input, self.theirs[slot].await_flag(flag), &[output.as_mut_ptr().cast()]);
            }
            self.sent += 1;
            return;
        }
        let half = input.len() / 2;
        let pieces = half.div_ceil(SLOT_LEN);
        let range = |owner: usize, piece: usize| {
            owner * half + piece * SLOT_LEN..owner * half + half.min((piece + 1) * SLOT_LEN)
        };
        for step in 0..pieces + 2 {
            let behind = |lag| step.checked_sub(lag).filter(|&piece| piece < pieces);
            if let Some(piece) = behind(0) {
                let (slot, flag) = turn(piece);
                // SAFETY: the slot's last reply was read two steps ago.
                unsafe { self.ours[slot].fill(&input[range(1 - self.rank, piece)], flag) };
            }
            if let Some(piece) = behind(1) {
                let ((slot, flag), range) = (turn(piece), range(self.rank, piece));
                let data = self.theirs[slot].await_flag(flag);
                let destinations = [output[range.clone()].as_mut_ptr().cast(), data.cast()];
                // SAFETY: the flag handed the slot over, until the store below.
                unsafe { self.add(&input[range], data, &destinations) };
                self.theirs[slot].flag.store(flag + 1, Ordering::Release);
            }
            if let Some(piece) = behind(2) {
                let ((slot, flag), output) =
                    (turn(piece), &mut output[range(1 - self.rank, piece)]);
                let data = self.ours[slot].await_flag(flag + 1);
                // SAFETY: the flag handed the slot back, with a reply of this length.
                unsafe { output.as_mut_ptr().copy_from_nonoverlapping(data, output.len()) };
            }
        }
        self.sent += pieces;
    }
}

fn micros_per_call(comm: &Communicator, calls: u32, mut call: impl FnMut()) -> f64 {
    comm.barrier().unwrap();
    let started = Instant::now();
    (0..calls).for_each(|_| call());
    let mut slowest = [started.elapsed().as_secs_f64() * 1e6 / f64::from(calls)];
    comm.all_reduce(&mut slowest, Op::Max).unwrap();
    slowest[0]
}

fn compare(comm: &Communicator, mut exchange: Exchange) {
    for bytes in [8, 64, 512, 4 << 10, 32 << 10, 256 << 10, 2 << 20] {
        let input = vec![comm.rank() as f32 + 1.0; bytes / 4];
        let (mut by_hand, mut by_library) = (input.clone(), input.clone());
        let mut hand = || exchange.all_reduce(black_box(&input), &mut by_hand);
        let mut library =
            || comm.all_reduce((black_box(&input), &mut by_library), Op::Sum).unwrap();
        let calls =
            (TURN.as_secs_f64() * 1e6 / micros_per_call(comm, 200, &mut library)) as u32 + 1;
        let mut times = [Vec::new(), Vec::new()];
        for _ in 0..TURNS {
            times[0].push(micros_per_call(comm, calls, &mut hand));
            times[1].push(micros_per_call(comm, calls, &mut library));
        }
        assert!(by_hand.iter().chain(&by_library).all(|&sum| sum == 3.0));
        let [hand, library] = times.map(|mut times| {
            times.sort_by(f64::total_cmp);
            times[TURNS / 2]
        });
        if comm.rank() == 0 {
            println!("{bytes:>9} {hand:>12.3} {library:>12.3} {:>7.2}", library / hand);
        }
    }
}

fn main() {
    let allowed = sched_getaffinity(None).unwrap();
    let cores: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect();
    assert!(cores.len() >= 2, "this benchmark needs two cores");
    let slot = |_| Slot { flag: AtomicU64::new(0), data: UnsafeCell::new([0.0; SLOT_LEN]) };
    let slots: [Vec<Slot>; 2] = [0, 1].map(|_| (0..SLOTS).map(slot).collect());
    let sum = Kernel::new(DataType::F32, Operator::Sum).unwrap();
    println!("{:>9} {:>12} {:>12} {:>7}", "bytes", "by hand, us", "allfold, us", "ratio");
    std::thread::scope(|scope| {
        for comm in Communicator::threads(2, &Options::default().backend(Backend::Shm)).unwrap() {
            let rank = comm.rank();
            let exchange =
                Exchange { rank, ours: &slots[rank], theirs: &slots[1 - rank], sent: 0, sum };
            let mut core = CpuSet::new();
            core.set(cores[rank]);
            scope.spawn(move || {
                sched_setaffinity(None, &core).unwrap();
                compare(&comm, exchange);
            });
        }
    });
}
