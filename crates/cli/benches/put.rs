//! Times a put over shared memory beside `memcpy`, in turns, between buffers that start on pages.
//!
//! Run it with `cargo bench -p allfold-cli --bench put`.

use std::hint::black_box;
use std::time::{Duration, Instant};

use allfold::{Backend, Communicator, Options, Result};

const SIZES: [usize; 6] = [64 << 10, 1 << 20, 4 << 20, 16 << 20, 64 << 20, LARGEST];
const LARGEST: usize = 128 << 20;
const PAGE_BYTES: usize = 4096;
const ROUNDS: usize = 9;
const TIME_PER_TURN: Duration = Duration::from_millis(20);

fn main() -> Result<()> {
    let ranks = Communicator::threads(2, &Options::default().backend(Backend::Shm))?;
    std::thread::scope(|scope| {
        let target = scope.spawn(|| {
            let heap = ranks[1].symmetric_heap(LARGEST)?;
            heap.allocate::<u8>(LARGEST).and_then(|_| heap.close())
        });
        compare(&ranks[0]).and(target.join().expect("rank 1 does not panic"))
    })
}

fn compare(comm: &Communicator) -> Result<()> {
    let heap = comm.symmetric_heap(LARGEST)?;
    let array = heap.allocate::<u8>(LARGEST)?;
    let [mut source, mut copy] = [1, 2].map(|byte| vec![byte; LARGEST + PAGE_BYTES]);
    let (source, copy) = (from_first_page(&mut source), from_first_page(&mut copy));
    heap.put(&source[..LARGEST], array, 1)?;

    println!("     bytes  memcpy GB/s  put GB/s  put/memcpy  (medians of {ROUNDS} rounds)");
    for bytes in SIZES {
        let mut rounds = Vec::new();
        for _ in 0..ROUNDS {
            let memcpy = rate(bytes, || {
                black_box(&mut copy[..bytes]).copy_from_slice(black_box(&source[..bytes]));
                Ok(())
            })?;
            let put =
                rate(bytes, || heap.put(&source[..bytes], array, 1).and_then(|()| heap.quiet()))?;
            rounds.push([memcpy, put, put / memcpy]);
        }
        let [memcpy, put, ratio] = [0, 1, 2].map(|column| {
            rounds.sort_by(|a, b| a[column].total_cmp(&b[column]));
            rounds[ROUNDS / 2][column]
        });
        println!("{bytes:10}  {memcpy:11.2}  {put:8.2}  {ratio:10.2}");
    }
    heap.close()
}

fn from_first_page(memory: &mut [u8]) -> &mut [u8] {
    let padding = memory.as_ptr().addr().wrapping_neg() % PAGE_BYTES;
    &mut memory[padding..]
}

/// In GB/s, after one call that takes the cache back from the other contender.
fn rate(bytes: usize, mut call: impl FnMut() -> Result<()>) -> Result<f64> {
    call()?;
    let (start, mut calls) = (Instant::now(), 0);
    while start.elapsed() < TIME_PER_TURN {
        call()?;
        calls += 1;
    }
    Ok((calls * bytes) as f64 / start.elapsed().as_secs_f64() / 1e9)
}
