//! Gates, turns, the ring and the reuse of records.

use std::ptr::null_mut;
use std::time::Duration;

use allfold_cuda::CudaGpu;
use allfold_cuda::cudarc::driver::{CudaContext, sys};
use allfold_gpu_core::{Address, Command, Gpu, Memory, Shape, Stream};
use allfold_transport_core::ErrorKind;

use crate::fixture::{Fixture, ONE_COPY, Random, is_small, post, stream_of, until};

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
fn a_launch_holds_its_stream_only_if_asked() {
    let Some(fixture) = Fixture::new() else { return };
    for (turns, holds_stream) in [(0, false), (0, true), (1, false), (1, true), (3, true)] {
        let mut first = fixture.launch(Shape { turns, holds_stream, ..ONE_COPY });
        let second = fixture.launch(Shape { turns: 0, ..ONE_COPY });
        until(|| first.has_arrived());
        for turn in 0..u64::from(turns) {
            pause();
            assert!(!second.has_arrived());
            assert!(post(&mut first, &Command::default(), true));
            until(|| first.completed() == turn + 1);
        }
        if holds_stream {
            pause();
            assert!(!second.has_arrived());
            drop(first);
        }
        until(|| second.has_arrived());
    }
}

#[test]
fn long_turns_run_every_command() {
    let Some(fixture) = Fixture::new() else { return };
    for bytes in [8, 100_000, 1 << 30] {
        let words = Words::new(&fixture.gpu);
        let mut launch = fixture.launch(Shape { turns: 5, room: 256, bytes, ..ONE_COPY });
        let mut posted = 0;
        for length in [256, 1, 17, 255, 256] {
            for left in (0..length).rev() {
                assert!(!words.is_copied(posted - (length - 1 - left)), "the turn began early");
                assert!(post(&mut launch, &words.copy(posted), left == 0));
                posted += 1;
            }
            until(|| launch.completed() == posted);
            assert!((0..posted).all(|index| words.is_copied(index)));
        }
    }
}

#[test]
fn a_fed_launch_sees_what_the_host_rewrites() {
    let Some(fixture) = Fixture::new() else { return };
    let commands: u64 = if is_small() { 60 } else { 1500 };
    for (room, bytes) in [(1, 64), (3, 5000), (7, 100_003)] {
        let pinned = fixture.gpu.pin(2 * room * bytes).unwrap();
        let at = |command: u64, side| {
            pinned.address() + ((2 * (command as usize % room) + side) * bytes) as u64
        };
        let shape = Shape { turns: 3, room: room as u32, bytes, is_fed: true, ..ONE_COPY };
        let mut launch = fixture.launch(shape);
        for next in 0..commands + room as u64 {
            if let Some(old) = next.checked_sub(room as u64) {
                until(|| launch.completed() > old);
                // SAFETY: the range is in our pinned block, and its command is complete.
                let copied = unsafe { std::slice::from_raw_parts(at(old, 1) as *const u8, bytes) };
                assert!(copied == Random(old).bytes(bytes), "command {old} of room {room}");
            }
            if next < commands {
                let data = Random(next).bytes(bytes);
                // SAFETY: as above.
                unsafe { (at(next, 0) as *mut u8).copy_from(data.as_ptr(), bytes) };
                let command = Command::copy(at(next, 1), at(next, 0), bytes);
                assert!(post(&mut launch, &command, (next + 1) % (commands / 3) == 0));
            }
        }
    }
}

#[test]
fn a_drop_runs_what_was_posted_and_releases_the_stream() {
    let Some(fixture) = Fixture::new() else { return };
    for case in 0..32_u64 {
        let (is_fed, arrives, posted) = (case & 1 != 0, case & 2 != 0, case / 4);
        let words = Words::new(&fixture.gpu);
        let blocker = (!arrives).then(|| fixture.launch(Shape { turns: 0, ..ONE_COPY }));
        let mut launch =
            fixture.launch(Shape { turns: 4, room: 7, bytes: 50_000, is_fed, ..ONE_COPY });
        until(|| launch.has_arrived() == arrives);
        for index in 0..posted {
            assert!(post(&mut launch, &words.copy(index), index % 3 == 2));
        }
        if posted == 7 && !arrives {
            assert!(!post(&mut launch, &words.copy(posted), false), "there is no room");
        }
        drop(launch);
        // It must not get the record that the dropped one has yet to read.
        let mut next = fixture.launch(Shape { room: 7, ..ONE_COPY });
        assert!(post(&mut next, &words.copy(100), true));
        drop((next, blocker));
        fixture.synchronize();
        assert!((0..10).all(|index| words.is_copied(index) == (index < posted)), "case {case}");
        assert!(words.is_copied(100));
    }
}

#[test]
fn records_are_reused() {
    let Some(fixture) = Fixture::new() else { return };
    let words = Words::new(&fixture.gpu);
    let free_bytes = || fixture.context.mem_get_info().unwrap().0;
    fixture.run(&Command::default(), None);
    drop(fixture.launch(Shape { room: 256, ..ONE_COPY }));
    let before = free_bytes();
    // A new record each time would take more than any slack in the driver's 2 MiB pages.
    for index in 0..if is_small() { 40 } else { 3000 } {
        let bytes = 8 << (index % 20);
        let mut launch = fixture.launch(Shape { turns: 2, room: 256, bytes, ..ONE_COPY });
        assert!(post(&mut launch, &words.copy(index % Words::HALF), true));
        until(|| launch.completed() == 1);
        assert!(words.is_copied(index % Words::HALF));
    }
    assert!(free_bytes() + (2 << 20) >= before);
}

#[test]
fn a_captured_stream_is_refused() {
    let Some(fixture) = Fixture::new() else { return };
    let (stream, mut graph) = (fixture.stream.0 as sys::CUstream, null_mut());
    let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
    // SAFETY: the stream is ours.
    unsafe { sys::cuStreamBeginCapture_v2(stream, mode) }.result().unwrap();
    let checked = fixture.gpu.check_stream(fixture.stream);
    // SAFETY: the stream and the graph are ours.
    unsafe {
        sys::cuStreamEndCapture(stream, &mut graph).result().unwrap();
        sys::cuGraphDestroy(graph).result().unwrap();
    }
    let error = checked.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidArgument);
    assert!(error.to_string().contains("captured"), "{error}");
    fixture.gpu.check_stream(fixture.stream).unwrap();
    fixture.gpu.check_stream(Stream(0)).unwrap();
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
        let (words, scratch) = (Words::new(gpu), gpu.borrow(stream, 8).unwrap());
        gpu.export(gpu.allocate(8).unwrap().address(), 8).unwrap();
        let mut launch = gpu.launch(stream, &ONE_COPY).unwrap();
        assert!(post(&mut launch, &words.copy(0), true));
        until(|| launch.completed() == 1);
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
    assert!(post(&mut launch, &words.copy(0), true));
    until(|| launch.completed() == 1);
    assert!(words.is_copied(0));
    drop((launch, words, stream));
    drop(CudaGpu::open(&context).unwrap());
    assert_eq!(std::sync::Arc::strong_count(&context), 1, "the next instance frees it all");
}
