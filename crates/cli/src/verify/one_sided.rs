//! Puts, gets, signals and atomic calls, which every rank makes at once.

use std::ops::Range;

use allfold::gpu::GpuHeap;
use allfold::{DataType, RawBuffer, Signal, Symmetric, SymmetricHeap, Until};

use super::job::{Check, Finding, Grade, Job, Tally};
use crate::bench::part::RANK_STRIDE;
use crate::bench::window::{self, Access, Heap, Issue, Window};
use crate::failure::Result;
use crate::memory::{Card, Region, Storage};
use crate::pattern::Pattern;
use crate::types::Type;

/// Bytes on either side of a transfer, which it must leave alone. Odd, to misalign the transfer.
const MARGIN: usize = 67;

const BYTE: Type = Type::Uint8;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Way {
    Plain(Access, Issue),
    PutWithSignal,
    PutAndFence,
}

pub fn checks() -> Vec<Check> {
    let ways = [
        ("put and quiet", Way::Plain(Access::Put, Issue::Host)),
        ("get", Way::Plain(Access::Get, Issue::Host)),
        ("put on a stream", Way::Plain(Access::Put, Issue::Stream)),
        ("get on a stream", Way::Plain(Access::Get, Issue::Stream)),
        ("put with a signal", Way::PutWithSignal),
        ("put, fence and signal", Way::PutAndFence),
    ];
    let transfers = ways.map(|(name, way)| {
        Check::new(name, move |job| match (way, job.allocator.card()) {
            (Way::Plain(_, Issue::Stream), None) => {
                Ok(Grade::Skipped.because("it needs GPU memory"))
            }
            _ => with_heap(job, job.largest(), |trial| trial.transfers(way)),
        })
    });
    let atomics = [("fetch-add", fetch_add as Draw), ("compare-and-swap", compare_swap)].map(
        |(name, draw)| {
            Check::new(name, move |job| match job.allocator.card() {
                Some(_) => Ok(Grade::Skipped.because("a GPU heap has no atomic calls")),
                None => with_heap(job, 0, |trial| trial.each_is_drawn_once(draw)),
            })
        },
    );
    transfers.into_iter().chain(atomics).collect()
}

struct Trial<'a> {
    job: &'a Job<'a>,
    window: Window,
    word: Symmetric<u64>,
    local: Storage,
    tally: Tally,
}

fn with_heap(job: &Job, largest: usize, work: impl Fn(&mut Trial) -> Result) -> Result<Finding> {
    let bytes = largest + 2 * MARGIN;
    let local = job.storage(bytes)?;
    let heap = Heap::open(job.comm, &job.allocator, 64 + bytes)?;
    let word = heap.allocate(1)?;
    let window = Window::new(heap, job.comm, bytes, Issue::Host)?;
    let mut trial = Trial { job, window, word, local, tally: Tally::default() };
    work(&mut trial).inspect_err(|failure| trial.window.heap.abort(&failure.to_string()))?;
    trial.window.heap.close()?;
    job.judge(trial.tally)
}

impl Trial<'_> {
    fn transfers(&mut self, way: Way) -> Result {
        let mut round = 0;
        for distance in self.job.distances() {
            for &len in [0, 1].iter().chain(self.job.sizes()) {
                round += 1;
                self.transfer(way, distance, len, round)?;
            }
        }
        Ok(())
    }

    fn transfer(&mut self, way: Way, distance: usize, len: usize, round: u64) -> Result {
        let (peer, putter) = self.job.neighbours(distance);
        let is_get = matches!(way, Way::Plain(Access::Get, _));
        let giver = if is_get { peer } else { putter };
        let start = |rank| rank * RANK_STRIDE + round as usize;
        let (whole, inner) = (0..len + 2 * MARGIN, MARGIN..MARGIN + len);
        let pattern = Pattern::varied::<u8>();
        let poison = pattern.inverted();

        let own_start = start(self.job.comm.rank());
        self.region(is_get, whole.clone()).fill(&pattern, own_start)?;
        self.region(!is_get, whole.clone()).fill(&poison, start(giver))?;

        let near = self.local.region(BYTE, inner.clone());
        let far = self.window.array.slice(inner.clone())?;
        let trip = Trip { way, far, peer, word: self.word, round };
        self.window.heap.barrier()?;
        match &self.window.heap {
            Heap::Host(heap) => trip.on_host(heap, near.host())?,
            // SAFETY: its next use follows a barrier, or is on the same stream.
            Heap::Gpu(heap, card) => trip.on_gpu(heap, card, unsafe { near.raw(DataType::U8) })?,
        }
        if let Way::Plain(..) = way {
            self.window.heap.barrier()?;
        }

        let mut wrong = 0;
        for (part, expected) in
            [(0..MARGIN, &poison), (inner.clone(), &pattern), (inner.end..whole.end, &poison)]
        {
            let position = start(giver) + part.start;
            wrong += self.region(!is_get, part).count_wrong(expected, position)?;
        }
        self.tally.add(wrong, || format!("{len} bytes from rank {giver}"));
        Ok(())
    }

    fn region(&mut self, in_heap: bool, bytes: Range<usize>) -> Region<'_> {
        match in_heap {
            // SAFETY: a round uses this before its first barrier, and then only once a barrier or
            // a signal says that the peer's call has taken effect.
            true => unsafe { self.window.own() }.part(BYTE, bytes),
            false => self.local.region(BYTE, bytes),
        }
    }

    /// The ranks draw numbers from one counter, so together they hold 0, 1, 2 and so on.
    fn each_is_drawn_once(&mut self, draw: Draw) -> Result {
        let Heap::Host(heap) = &self.window.heap else { unreachable!("GPU heaps skip this") };
        let rounds = if self.job.quick { 20 } else { 200 };
        let drawn = draw(heap, self.word, self.job.comm.size(), rounds)?;
        heap.barrier()?;
        let mut all = vec![0; drawn.len() * self.job.comm.size()];
        self.job.comm.all_gather((&drawn, &mut all))?;
        all.sort_unstable();
        let share = (0..).zip(all).skip(self.job.comm.rank() * drawn.len()).take(drawn.len());
        for (expected, number) in share {
            let wrong = (number != expected).into();
            self.tally.add(wrong, || format!("a counter that gave {number} for {expected}"));
        }
        Ok(())
    }
}

/// One round's calls on `far`, which is on `peer`.
struct Trip {
    way: Way,
    far: Symmetric<u8>,
    peer: usize,
    word: Symmetric<u64>,
    round: u64,
}

impl Trip {
    fn on_host(self, heap: &SymmetricHeap, near: &mut [u8]) -> allfold::Result<()> {
        let Self { way, far, peer, word, round } = self;
        match way {
            Way::Plain(Access::Put, _) => return heap.put(near, far, peer),
            Way::Plain(Access::Get, _) => return heap.get(near, far, peer),
            Way::PutWithSignal => heap.put_signal(near, far, peer, word, Signal::Set(round))?,
            Way::PutAndFence => {
                heap.put(near, far, peer)?;
                heap.fence()?;
                heap.put_signal(&[], far, peer, word, Signal::Add(1))?;
            }
        }
        heap.wait_until(word, Until::Equal(round)).map(drop)
    }

    fn on_gpu(self, heap: &GpuHeap, card: &Card, near: RawBuffer) -> allfold::Result<()> {
        let (Self { way, far, peer, word, round }, stream) = (self, &card.stream);
        match way {
            Way::Plain(access, issue) => {
                return window::issue(heap, card, (access, issue), near, far, peer);
            }
            Way::PutWithSignal => {
                heap.put_signal_on(stream, near, far, peer, word, Signal::Set(round))?
            }
            // The stream's order is the fence.
            Way::PutAndFence => {
                heap.put_on(stream, near, far, peer)?;
                // SAFETY: it has no elements.
                let nothing = unsafe { heap.local(far.slice(0..0)?) }?;
                heap.put_signal_on(stream, nothing, far, peer, word, Signal::Add(1))?;
            }
        }
        heap.wait_until_on(stream, word, Until::Equal(round))
    }
}

/// Draws some numbers from a counter, given the numbers of ranks and of rounds.
type Draw = fn(&SymmetricHeap, Symmetric<u64>, usize, usize) -> allfold::Result<Vec<u64>>;

fn fetch_add(
    heap: &SymmetricHeap,
    word: Symmetric<u64>,
    ranks: usize,
    rounds: usize,
) -> allfold::Result<Vec<u64>> {
    (0..rounds).map(|_| heap.fetch_add(word, ranks - 1, 1)).collect()
}

fn compare_swap(
    heap: &SymmetricHeap,
    word: Symmetric<u64>,
    ranks: usize,
    rounds: usize,
) -> allfold::Result<Vec<u64>> {
    // Each swap that succeeds can make one of every other rank fail, so big jobs draw fewer.
    let rounds = rounds.min(2000 / ranks).max(1);
    let (mut drawn, mut guess) = (Vec::new(), 0u64);
    // A failure means that another rank has drawn, so no more attempts than this are needed.
    for _ in 0..rounds * ranks {
        let found = heap.compare_swap(word, 0, guess, guess.wrapping_add(1))?;
        if found == guess {
            drawn.push(found);
        }
        guess = found.wrapping_add((found == guess).into());
        if drawn.len() == rounds {
            break;
        }
    }
    drawn.resize(rounds, u64::MAX);
    Ok(drawn)
}
