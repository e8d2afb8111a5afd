//! Puts, gets, signals and atomic calls, which every rank makes at once.

use allfold::{Signal, Symmetric, Until};

use super::job::{Check, Finding, Job, Tally};
use crate::bench::part::RANK_STRIDE;
use crate::bench::pattern::Pattern;
use crate::bench::types::Type;
use crate::bench::window::Window;
use crate::failure::Result;
use crate::memory::{Region, Storage};

/// Bytes on either side of a transfer, which it must leave alone. Odd, to misalign the transfer.
const MARGIN: usize = 67;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Way {
    Put,
    Get,
    PutWithSignal,
    PutAndFence,
}

pub fn checks() -> Vec<Check> {
    let ways = [
        ("put and quiet", Way::Put),
        ("get", Way::Get),
        ("put with a signal", Way::PutWithSignal),
        ("put, fence and signal", Way::PutAndFence),
    ];
    let transfers = ways.map(|(name, way)| {
        Check::new(name, move |job| with_heap(job, job.largest(), |trial| trial.transfers(way)))
    });
    let atomics = [
        Check::new("fetch-add", |job| with_heap(job, 0, |trial| trial.fetch_add())),
        Check::new("compare-and-swap", |job| with_heap(job, 0, |trial| trial.compare_swap())),
    ];
    transfers.into_iter().chain(atomics).collect()
}

fn host(region: Region<'_>) -> &mut [u8] {
    let Region::Host(bytes) = region else { unreachable!("a host heap has host buffers") };
    bytes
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
    let heap = job.comm.symmetric_heap(64 + bytes)?;
    let word = heap.allocate(1)?;
    let window = Window::new(heap, job.comm, bytes)?;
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
        let giver = if way == Way::Get { peer } else { putter };
        let start = |rank| rank * RANK_STRIDE + round as usize;
        let (whole, inner) = (0..len + 2 * MARGIN, MARGIN..MARGIN + len);
        let pattern = Pattern::varied::<u8>();
        let poison = pattern.inverted();

        let local = host(self.local.region(Type::Uint8, whole.clone()));
        // SAFETY: the last round's call on this window has taken effect, and the barrier below
        // holds back the next.
        let own = unsafe { &mut host(self.window.own())[whole.clone()] };
        let (source, destination) =
            if way == Way::Get { (own, &mut *local) } else { (&mut *local, own) };
        pattern.fill(start(self.job.comm.rank()), source);
        poison.fill(start(giver), destination);

        let (heap, word) = (&self.window.heap, self.word);
        let (near, far) = (&mut local[inner.clone()], self.window.array.slice(inner.clone())?);
        heap.barrier()?;
        match way {
            Way::Put => heap.put(near, far, peer)?,
            Way::Get => heap.get(near, far, peer)?,
            Way::PutWithSignal => heap.put_signal(near, far, peer, word, Signal::Set(round))?,
            Way::PutAndFence => {
                heap.put(near, far, peer)?;
                heap.fence()?;
                heap.put_signal(&[], far, peer, word, Signal::Add(1))?;
            }
        }
        match way {
            Way::Put | Way::Get => heap.barrier()?,
            _ => _ = heap.wait_until(word, Until::Equal(round))?,
        }

        // SAFETY: the barrier or the signal says that this round's call has taken effect.
        let result =
            if way == Way::Get { local } else { unsafe { &mut host(self.window.own())[whole] } };
        let wrong = poison.count_wrong(start(giver), &result[..MARGIN])
            + pattern.count_wrong(start(giver) + MARGIN, &result[inner.clone()])
            + poison.count_wrong(start(giver) + inner.end, &result[inner.end..]);
        self.tally.add(wrong, || format!("{len} bytes from rank {giver}"));
        Ok(())
    }

    fn rounds(&self) -> usize {
        if self.job.quick { 20 } else { 200 }
    }

    fn fetch_add(&mut self) -> Result {
        let (heap, owner) = (&self.window.heap, self.job.comm.size() - 1);
        let drawn = (0..self.rounds()).map(|_| heap.fetch_add(self.word, owner, 1));
        let drawn = drawn.collect::<allfold::Result<_>>()?;
        self.each_was_drawn_once(drawn)
    }

    fn compare_swap(&mut self) -> Result {
        let heap = &self.window.heap;
        // Each swap that succeeds can make one of every other rank fail, so big jobs draw fewer.
        let rounds = self.rounds().min(2000 / self.job.comm.size()).max(1);
        let (mut drawn, mut guess) = (Vec::new(), 0u64);
        // A failure means that another rank has drawn, so no more attempts than this are needed.
        for _ in 0..rounds * self.job.comm.size() {
            let found = heap.compare_swap(self.word, 0, guess, guess.wrapping_add(1))?;
            if found == guess {
                drawn.push(found);
            }
            guess = found.wrapping_add((found == guess).into());
            if drawn.len() == rounds {
                break;
            }
        }
        drawn.resize(rounds, u64::MAX);
        self.each_was_drawn_once(drawn)
    }

    /// The ranks have drawn numbers from one counter, so together they hold 0, 1, 2 and so on.
    fn each_was_drawn_once(&mut self, drawn: Vec<u64>) -> Result {
        self.window.heap.barrier()?;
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
