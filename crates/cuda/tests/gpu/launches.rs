//! Gates, kernels, the ring and the reuse of FIFOs.

use std::ptr::null_mut;
use std::time::Duration;

use allfold_cuda::CudaGpu;
use allfold_cuda::cudarc::driver::{CudaContext, sys};
use allfold_gpu_core::{Address, Command, Gpu, Memory, Shape, Stream};

use crate::fixture::{Fixture, ONE_COPY, Random, is_small, post, run_kernel, stream_of, until};

/// Pinned words, of which the first half count up from 1 and the others are 0.
struct Words(Box<dyn Memory>);

impl Words {
    const HALF: u64 = 1024;

    fn new(gpu: &CudaGpu) -> Self {
        let words = Self(gpu.pin(16 * Self::HALF as usize).unwrap());
        for index in 0..2 * Self::HALF {
            let value = if index < Self::HALF { index + 1 } else { 0 };
            // SAFETY: the word lies in our pinned block.
            unsafe { (words.at(index) as *mut u64).write(value) };
        }
        words
    }

    fn at(&self, index: u64) -> Address {
        self.0.address() + 8 * index
    }

    fn copy(&self, index: u64) -> Command {
        Command::copy(self.at(Self::HALF + index), self.at(index), 8)
    }

    fn is_copied(&self, index: u64) -> bool {
        // SAFETY: the word lies in our pinned block.
        unsafe { (self.at(Self::HALF + index) as *const u64).read_volatile() == index + 1 }
    }
}

fn pause() {
    std::thread::sleep(Duration::from_millis(5));
}

#[test]
fn a_launch_holds_its_stream_until_it_is_dropped() {
    let Some(fixture) = Fixture::new() else { return };
    for kernels in [0, 1, 3] {
        let mut first = fixture.launch(Shape { kernels, ..ONE_COPY });
        let second = fixture.launch(Shape { kernels: 0, ..ONE_COPY });
        until(|| first.has_arrived());
        for _ in 0..kernels {
            pause();
            assert!(!second.has_arrived());
            run_kernel(&mut first, &Command::default());
        }
        pause();
        assert!(!second.has_arrived());
        drop(first);
        until(|| second.has_arrived());
    }
}

#[test]
fn long_kernels_run_every_command() {
    let Some(fixture) = Fixture::new() else { return };
    for (bytes, width) in [(8, 1), (100_000, 1), (100_000, 5), (1 << 30, 1), (1 << 30, 256)] {
        let words = Words::new(&fixture.gpu);
        let mut launch = fixture.launch(Shape { kernels: 5, depth: 256, bytes, width, ..ONE_COPY });
        let (mut posted, mut last) = (0, None);
        for length in [256, 1, 17, 255, 256] {
            for left in (0..length).rev() {
                assert!(!words.is_copied(posted - (length - 1 - left)), "the kernel began early");
                until(|| {
                    last = post(&mut launch, &words.copy(posted), left == 0);
                    last.is_some()
                });
                posted += 1;
            }
            until(|| Some(launch.completed()) > last);
            assert!((0..posted).all(|index| words.is_copied(index)));
        }
    }
}

#[test]
fn a_persistent_launch_sees_what_the_host_rewrites() {
    let Some(fixture) = Fixture::new() else { return };
    let commands: u64 = if is_small() { 60 } else { 1500 };
    for (depth, bytes) in [(1, 64), (3, 5000), (7, 100_003)] {
        let pinned = fixture.gpu.pin(2 * depth * bytes).unwrap();
        let at = |command: u64, side| {
            pinned.address() + ((2 * (command as usize % depth) + side) * bytes) as u64
        };
        let shape =
            Shape { kernels: 3, depth: depth as u32, bytes, width: 2, share: Some(4), ..ONE_COPY };
        let (mut launch, mut numbers) = (fixture.launch(shape), Vec::new());
        for next in 0..commands + depth as u64 {
            if let Some(old) = next.checked_sub(depth as u64) {
                until(|| launch.completed() > numbers[old as usize]);
                // SAFETY: the range is in our pinned block, and its command is complete.
                let copied = unsafe { std::slice::from_raw_parts(at(old, 1) as *const u8, bytes) };
                assert!(copied == Random(old).bytes(bytes), "command {old} of depth {depth}");
            }
            if next < commands {
                let data = Random(next).bytes(bytes);
                // SAFETY: as above.
                unsafe { (at(next, 0) as *mut u8).copy_from(data.as_ptr(), bytes) };
                let command = Command::copy(at(next, 1), at(next, 0), bytes);
                launch.start_kernel();
                until(|| {
                    numbers.extend(post(&mut launch, &command, (next + 1) % (commands / 3) == 0));
                    numbers.len() as u64 > next
                });
            }
        }
    }
}

#[test]
fn a_command_waits_for_those_that_it_follows() {
    let Some(fixture) = Fixture::new() else { return };
    let hops = if is_small() { 12 } else { 200 };
    for (bytes, width) in [(8, 1), (400, 4), (20_000, 1), (300_000, 1), (300_000, 2), (300_000, 7)]
    {
        // The bytes hop from each place to the next, so one early start loses them.
        let (places, data) =
            (fixture.gpu.allocate_zeroed((hops + 1) * bytes).unwrap(), Random(7).bytes(bytes));
        let at = |place: usize| places.address() + (place * bytes) as u64;
        fixture.write(at(0), &data);
        let mut launch =
            fixture.launch(Shape { depth: 256, bytes, width, share: Some(2), ..ONE_COPY });
        (0..hops).fold(0, |after, hop| {
            // SAFETY: the places are ours, and each command waits for the one that fills its source.
            unsafe { launch.post(&Command::copy(at(hop + 1), at(hop), bytes), after) }.unwrap() + 1
        });
        drop(launch);
        assert!(fixture.read(at(hops), bytes) == data, "{bytes} bytes, {width} side by side");
    }
}

#[test]
fn a_drop_runs_what_was_posted_and_releases_the_stream() {
    let Some(fixture) = Fixture::new() else { return };
    for case in 0..32_u64 {
        let (is_persistent, arrives, posted) = (case & 1 != 0, case & 2 != 0, case / 4);
        let words = Words::new(&fixture.gpu);
        let blocker = (!arrives).then(|| fixture.launch(Shape { kernels: 0, ..ONE_COPY }));
        let mut launch = fixture.launch(Shape {
            kernels: 4,
            depth: 7,
            bytes: 50_000,
            share: is_persistent.then_some(2),
            ..ONE_COPY
        });
        until(|| launch.has_arrived() == arrives);
        for index in 0..posted {
            post(&mut launch, &words.copy(index), index % 3 == 2).unwrap();
        }
        let has_space = |_: &u32| post(&mut launch, &Command::default(), false).is_some();
        assert!(arrives || (0..100).take_while(has_space).count() < 100, "its FIFO has no end");
        drop(launch);
        // It must not get the FIFO that the dropped one has yet to read.
        let mut next = fixture.launch(Shape { depth: 7, ..ONE_COPY });
        post(&mut next, &words.copy(100), true).unwrap();
        drop((next, blocker));
        fixture.synchronize();
        assert!((0..10).all(|index| words.is_copied(index) == (index < posted)), "case {case}");
        assert!(words.is_copied(100));
    }
}

#[test]
fn fifos_are_reused() {
    let Some(fixture) = Fixture::new() else { return };
    let words = Words::new(&fixture.gpu);
    let free_bytes = || fixture.context.mem_get_info().unwrap().0;
    fixture.run(&Command::default(), None);
    drop(fixture.launch(Shape { depth: 256, ..ONE_COPY }));
    let before = free_bytes();
    // A new FIFO each time would take more than any slack in the driver's 2 MiB pages.
    for index in 0..if is_small() { 40 } else { 3000 } {
        let bytes = 8 << (index % 20);
        let mut launch = fixture.launch(Shape { kernels: 2, depth: 256, bytes, ..ONE_COPY });
        run_kernel(&mut launch, &words.copy(index % Words::HALF));
        assert!(words.is_copied(index % Words::HALF));
    }
    assert!(free_bytes() + (2 << 20) >= before);
}

#[test]
fn a_stream_is_known_to_be_captured() {
    let Some(fixture) = Fixture::new() else { return };
    let (stream, mut graph) = (fixture.stream.handle as sys::CUstream, null_mut());
    let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
    // SAFETY: the stream is ours.
    unsafe { sys::cuStreamBeginCapture_v2(stream, mode) }.result().unwrap();
    let checked = fixture.gpu.check_stream(fixture.stream);
    // SAFETY: the stream and the graph are ours.
    unsafe {
        sys::cuStreamEndCapture(stream, &mut graph).result().unwrap();
        sys::cuGraphDestroy(graph).result().unwrap();
    }
    assert!(checked.unwrap().is_capturing);
    assert!(!fixture.gpu.check_stream(fixture.stream).unwrap().is_capturing);
    assert!(!fixture.gpu.check_stream(Stream::real(0)).unwrap().is_capturing);
}

#[test]
fn a_simulated_stream_is_refused() {
    let Some(fixture) = Fixture::new() else { return };
    let error = fixture.gpu.check_stream(Stream { handle: 8, simulation: Some(1) }).unwrap_err();
    assert!(error.to_string().contains("simulat"), "{error}");
}

fn current_context() -> sys::CUcontext {
    let mut context = null_mut();
    // SAFETY: the driver writes one local.
    unsafe { sys::cuCtxGetCurrent(&mut context) }.result().unwrap();
    context
}

#[test]
fn any_thread_may_call_and_keeps_its_context() {
    let Some(fixture) = Fixture::new() else { return };
    let other = CudaContext::new_non_primary(0, 0).unwrap();
    let (gpu, context, stream) = (&fixture.gpu, &fixture.context, fixture.stream);
    let use_everything = || {
        let before = current_context();
        assert!(std::sync::Arc::ptr_eq(gpu, &CudaGpu::open(context).unwrap()));
        gpu.check_stream(stream).unwrap();
        let (words, scratch) = (Words::new(gpu), gpu.allocate_zeroed(8).unwrap());
        gpu.export(gpu.allocate(8).unwrap().address(), 8).unwrap();
        let mut launch = gpu.launch(stream, &ONE_COPY).unwrap();
        run_kernel(&mut launch, &words.copy(0));
        drop((launch, scratch));
        gpu.trim();
        assert_eq!(current_context(), before);
    };
    std::thread::scope(|scope| scope.spawn(use_everything).join()).unwrap();
    assert_eq!(current_context(), other.cu_ctx());
    use_everything();

    let error = gpu.check_stream(stream_of(&other.new_stream().unwrap())).unwrap_err();
    assert!(error.to_string().contains("another CUDA context"), "{error}");
    let theirs = crate::fixture::Allocation::new(8);
    let error = gpu.export(theirs.0, 8).unwrap_err();
    assert!(error.to_string().contains("another CUDA context"), "{error}");
}

#[test]
fn a_launch_and_memory_outlive_their_gpu() {
    let Some(fixture) = Fixture::new() else { return };
    let context = CudaContext::new_non_primary(0, 0).unwrap();
    let (stream, gpu) = (context.new_stream().unwrap(), CudaGpu::open(&context).unwrap());
    assert_eq!(gpu.identity().process, fixture.gpu.identity().process);
    assert_ne!(gpu.identity().context, fixture.gpu.identity().context);
    let words = Words::new(&gpu);
    let mut launch = gpu.launch(stream_of(&stream), &ONE_COPY).unwrap();
    drop(gpu);
    run_kernel(&mut launch, &words.copy(0));
    assert!(words.is_copied(0));
    drop((launch, words, stream));
    drop(CudaGpu::open(&context).unwrap());
    assert_eq!(std::sync::Arc::strong_count(&context), 1, "the next instance frees it all");
}
