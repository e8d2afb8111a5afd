//! Puts, gets, signals and atomic calls, which every rank makes at once.

use std::ops::Range;

use allfold::gpu::GpuHeap;
use allfold::{DataType, RawBuffer, Signal, Symmetric, SymmetricHeap, Until};

use super::job::{Check, CheckResult, Job, Status, Tally};
use crate::bench::bench_heap::{self, Access, BenchHeap, Heap, Issue};
use crate::bench::rank_call::RANK_STRIDE;
use crate::failure::Result;
use crate::memory::{Gpu, Region, Storage};
use crate::pattern::Pattern;
use crate::types::Type;

/// Bytes on either side of a transfer, which it must leave alone. Odd, to misalign the transfer.
const MARGIN: usize = 67;

const BYTE: Type = Type::Uint8;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    Plain(Access, Issue),
    PutWithSignal,
    PutAndFence,
}

pub fn checks() -> Vec<Check> {
    let modes = [
        ("put and quiet", Mode::Plain(Access::Put, Issue::Host)),
        ("get", Mode::Plain(Access::Get, Issue::Host)),
        ("put on a stream", Mode::Plain(Access::Put, Issue::Stream)),
        ("get on a stream", Mode::Plain(Access::Get, Issue::Stream)),
        ("put with a signal", Mode::PutWithSignal),
        ("put, fence and signal", Mode::PutAndFence),
    ];
    let transfers = modes.map(|(name, mode)| {
        Check::new(name, move |job| match (mode, job.allocator.gpu()) {
            (Mode::Plain(_, Issue::Stream), None) => {
                Ok(Status::Skipped.because("it needs GPU memory"))
            }
            _ => with_heap(job, job.largest(), |test| test.transfers(mode)),
        })
    });
    let atomics = [("fetch-add", fetch_add as FetchNumbers), ("compare-and-swap", compare_swap)]
        .map(|(name, fetch)| {
            Check::new(name, move |job| match job.allocator.gpu() {
                Some(_) => Ok(Status::Skipped.because("a GPU heap has no atomic calls")),
                None => with_heap(job, 0, |test| test.each_number_is_fetched_once(fetch)),
            })
        });
    transfers.into_iter().chain(atomics).collect()
}

struct HeapTest<'a> {
    job: &'a Job<'a>,
    bench_heap: BenchHeap,
    word: Symmetric<u64>,
    local: Storage,
    tally: Tally,
}

fn with_heap(
    job: &Job,
    largest: usize,
    work: impl Fn(&mut HeapTest) -> Result,
) -> Result<CheckResult> {
    let bytes = largest + 2 * MARGIN;
    let local = job.storage(bytes)?;
    let heap = Heap::open(job.comm, &job.allocator, 64 + bytes)?;
    let word = heap.allocate(1)?;
    let bench_heap = BenchHeap::new(heap, job.comm, bytes, Issue::Host)?;
    let mut test = HeapTest { job, bench_heap, word, local, tally: Tally::default() };
    work(&mut test).inspect_err(|failure| test.bench_heap.heap.abort(&failure.to_string()))?;
    test.bench_heap.heap.close()?;
    job.judge(test.tally)
}

impl HeapTest<'_> {
    fn transfers(&mut self, mode: Mode) -> Result {
        let mut round = 0;
        for distance in self.job.distances() {
            for &len in [0, 1].iter().chain(self.job.sizes()) {
                round += 1;
                self.transfer(mode, distance, len, round)?;
            }
        }
        Ok(())
    }

    fn transfer(&mut self, mode: Mode, distance: usize, len: usize, round: u64) -> Result {
        let (peer, previous) = self.job.neighbours(distance);
        let is_get = matches!(mode, Mode::Plain(Access::Get, _));
        let origin_rank = if is_get { peer } else { previous };
        let start = |rank| rank * RANK_STRIDE + round as usize;
        let (whole, inner) = (0..len + 2 * MARGIN, MARGIN..MARGIN + len);
        let pattern = Pattern::varied::<u8>();
        let poison = pattern.inverted();

        let own_start = start(self.job.comm.rank());
        self.region(is_get, whole.clone()).fill(&pattern, own_start)?;
        self.region(!is_get, whole.clone()).fill(&poison, start(origin_rank))?;

        let local = self.local.region(BYTE, inner.clone());
        let remote = self.bench_heap.array.slice(inner.clone())?;
        let calls = RoundCalls { mode, remote, peer, word: self.word, round };
        self.bench_heap.heap.barrier()?;
        match &self.bench_heap.heap {
            Heap::Host(heap) => calls.on_host(heap, local.host())?,
            // SAFETY: its next use follows a barrier, or is on the same stream.
            Heap::Gpu(heap, gpu) => calls.on_gpu(heap, gpu, unsafe { local.raw(DataType::U8) })?,
        }
        if let Mode::Plain(..) = mode {
            self.bench_heap.heap.barrier()?;
        }

        let mut wrong = 0;
        for (range, expected) in
            [(0..MARGIN, &poison), (inner.clone(), &pattern), (inner.end..whole.end, &poison)]
        {
            let position = start(origin_rank) + range.start;
            wrong += self.region(!is_get, range).count_wrong(expected, position)?;
        }
        self.tally.add(wrong, || format!("{len} bytes from rank {origin_rank}"));
        Ok(())
    }

    fn region(&mut self, in_heap: bool, bytes: Range<usize>) -> Region<'_> {
        match in_heap {
            // SAFETY: a round uses this before its first barrier, and then only once a barrier or
            // a signal says that the peer's call has taken effect.
            true => unsafe { self.bench_heap.own() }.slice(BYTE, bytes),
            false => self.local.region(BYTE, bytes),
        }
    }

    /// The ranks fetch numbers from one counter, so together they hold 0, 1, 2 and so on.
    fn each_number_is_fetched_once(&mut self, fetch: FetchNumbers) -> Result {
        let Heap::Host(heap) = &self.bench_heap.heap else { unreachable!("GPU heaps skip this") };
        let rounds = if self.job.quick { 20 } else { 200 };
        let fetched = fetch(self, heap, rounds)?;
        heap.barrier()?;
        let mut all = vec![0; fetched.len() * self.job.comm.size()];
        self.job.comm.all_gather((&fetched, &mut all))?;
        all.sort_unstable();
        let share = (0..).zip(all).skip(self.job.comm.rank() * fetched.len()).take(fetched.len());
        for (expected, number) in share {
            let wrong = (number != expected).into();
            self.tally.add(wrong, || format!("a counter that gave {number} for {expected}"));
        }
        Ok(())
    }
}

/// One round's calls on `remote`, which is on `peer`.
struct RoundCalls {
    mode: Mode,
    remote: Symmetric<u8>,
    peer: usize,
    word: Symmetric<u64>,
    round: u64,
}

impl RoundCalls {
    fn on_host(self, heap: &SymmetricHeap, local: &mut [u8]) -> allfold::Result<()> {
        let Self { mode, remote, peer, word, round } = self;
        match mode {
            Mode::Plain(Access::Put, _) => return heap.put(local, remote, peer),
            Mode::Plain(Access::Get, _) => return heap.get(local, remote, peer),
            Mode::PutWithSignal => {
                heap.put_signal(local, remote, peer, word, Signal::Set(round))?
            }
            Mode::PutAndFence => {
                heap.put(local, remote, peer)?;
                heap.fence()?;
                heap.put_signal(&[], remote, peer, word, Signal::Add(1))?;
            }
        }
        heap.wait_until(word, Until::Equal(round)).map(drop)
    }

    fn on_gpu(self, heap: &GpuHeap, gpu: &Gpu, local: RawBuffer) -> allfold::Result<()> {
        let (Self { mode, remote, peer, word, round }, stream) = (self, &gpu.stream);
        match mode {
            Mode::Plain(access, issue) => {
                return bench_heap::issue(heap, gpu, (access, issue), local, (remote, peer), 1);
            }
            Mode::PutWithSignal => {
                heap.put_signal_on(stream, local, remote, peer, word, Signal::Set(round))?
            }
            // The stream's order is the fence.
            Mode::PutAndFence => {
                heap.put_on(stream, local, remote, peer)?;
                // SAFETY: it has no elements.
                let nothing = unsafe { heap.local(remote.slice(0..0)?) }?;
                heap.put_signal_on(stream, nothing, remote, peer, word, Signal::Add(1))?;
            }
        }
        heap.wait_until_on(stream, word, Until::Equal(round))
    }
}

/// Fetches some numbers from the test's counter, in so many rounds.
type FetchNumbers = fn(&HeapTest, &SymmetricHeap, usize) -> allfold::Result<Vec<u64>>;

fn fetch_add(test: &HeapTest, heap: &SymmetricHeap, rounds: usize) -> allfold::Result<Vec<u64>> {
    (0..rounds).map(|_| heap.fetch_add(test.word, test.job.comm.size() - 1, 1)).collect()
}

fn compare_swap(test: &HeapTest, heap: &SymmetricHeap, rounds: usize) -> allfold::Result<Vec<u64>> {
    let ranks = test.job.comm.size();
    // Each swap that succeeds can make one of every other rank fail, so big jobs fetch fewer.
    let rounds = rounds.min(2000 / ranks).max(1);
    let (mut fetched, mut guess) = (Vec::new(), 0u64);
    // A failure means that another rank has succeeded, so no more attempts than this are needed.
    for _ in 0..rounds * ranks {
        let found = heap.compare_swap(test.word, 0, guess, guess.wrapping_add(1))?;
        if found == guess {
            fetched.push(found);
        }
        guess = found.wrapping_add((found == guess).into());
        if fetched.len() == rounds {
            break;
        }
    }
    fetched.resize(rounds, u64::MAX);
    Ok(fetched)
}
