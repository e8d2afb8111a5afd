//! A GPU and a stream for one test at a time.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use allfold_cuda::CudaGpu;
use allfold_cuda::cudarc::driver::{CudaContext, CudaStream, sys};
use allfold_gpu_core::{Address, Command, Gpu, Launch, Shape, Stream};
use allfold_reduce::DataType;

/// One kernel that runs one copy.
pub const ONE_COPY: Shape = Shape {
    most_blocks: None,
    kernels: 1,
    data_type: None,
    bytes: 8,
    depth: 1,
    width: 1,
    share: None,
    starts_early: false,
};

pub struct Fixture {
    pub gpu: Arc<CudaGpu>,
    pub context: Arc<CudaContext>,
    pub stream: Stream,
    owner: Arc<CudaStream>,
    /// One test's free would wait for another's gate.
    _lock: MutexGuard<'static, ()>,
}

impl Fixture {
    pub fn new() -> Option<Self> {
        static EXCLUSIVE: Mutex<()> = Mutex::new(());
        static GPU: OnceLock<Arc<CudaGpu>> = OnceLock::new();
        let context = match allfold_cuda::context(0) {
            Ok(context) => context,
            Err(error) => {
                assert!(std::env::var_os("REQUIRE_GPU").is_none(), "{error}");
                allfold_test_support::skip(error);
                return None;
            }
        };
        let lock = EXCLUSIVE.lock().unwrap_or_else(PoisonError::into_inner);
        context.bind_to_thread().unwrap();
        let gpu = Arc::clone(GPU.get_or_init(|| {
            let start = Instant::now();
            let gpu = CudaGpu::open(&context).unwrap();
            println!("opened in {:.2?}", start.elapsed());
            gpu
        }));
        let owner = context.new_stream().unwrap();
        Some(Self { gpu, context, stream: stream_of(&owner), owner, _lock: lock })
    }

    pub fn synchronize(&self) {
        self.owner.synchronize().unwrap();
    }

    pub fn launch(&self, shape: Shape) -> Box<dyn Launch> {
        self.gpu.launch(self.stream, &shape).unwrap()
    }

    /// Runs one command to its end.
    pub fn run(&self, command: &Command, data_type: Option<DataType>) {
        run_kernel(
            &mut self.launch(Shape { data_type, bytes: command.bytes, ..ONE_COPY }),
            command,
        );
    }

    /// The driver's own copy.
    ///
    /// # Safety
    ///
    /// Both ranges stay valid until the stream has passed it.
    pub unsafe fn copy(&self, to: Address, from: Address, bytes: usize) {
        // SAFETY: the caller's promise.
        unsafe { sys::cuMemcpyAsync(to, from, bytes, self.owner.cu_stream()) }.result().unwrap();
    }

    pub fn write(&self, to: Address, bytes: &[u8]) {
        // SAFETY: tests pass their own memory, and the slice outlives the wait.
        unsafe { self.copy(to, bytes.as_ptr() as _, bytes.len()) };
        self.synchronize();
    }

    pub fn read(&self, from: Address, count: usize) -> Vec<u8> {
        let mut bytes = vec![0; count];
        // SAFETY: tests pass their own memory, and the vector outlives the wait.
        unsafe { self.copy(bytes.as_mut_ptr() as _, from, count) };
        self.synchronize();
        bytes
    }
}

pub fn stream_of(stream: &CudaStream) -> Stream {
    Stream::real(stream.cu_stream() as u64)
}

pub fn is_small() -> bool {
    std::env::var_os("SMALL_GPU_TESTS").is_some()
}

/// Gives the number of a command that waits for no other, if there is room.
pub fn post(launch: &mut Box<dyn Launch>, command: &Command, ends_kernel: bool) -> Option<u64> {
    // SAFETY: tests keep their operands, and leave them alone, until the command is complete.
    let number = unsafe { launch.post(command, 0) }?;
    if ends_kernel {
        launch.end_kernel();
    }
    Some(number)
}

/// Ends a kernel with `command`, and waits for it.
#[track_caller]
pub fn run_kernel(launch: &mut Box<dyn Launch>, command: &Command) {
    let number = post(launch, command, true).unwrap();
    until(|| launch.completed() > number);
}

#[track_caller]
pub fn until(mut is_done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_done() {
        assert!(start.elapsed() < Duration::from_secs(5), "the GPU made no progress");
    }
}

/// Memory straight from `cuMemAlloc`, as a framework's is.
pub struct Allocation(pub Address);

impl Allocation {
    pub fn new(bytes: usize) -> Self {
        let mut address = 0;
        // SAFETY: the driver writes one local.
        unsafe { sys::cuMemAlloc_v2(&mut address, bytes) }.result().unwrap();
        Self(address)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the allocation is ours.
        unsafe { sys::cuMemFree_v2(self.0) };
    }
}

/// SplitMix64.
pub struct Random(pub u64);

impl Random {
    pub fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    pub fn below(&mut self, limit: usize) -> usize {
        self.next() as usize % limit
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    pub fn bytes(&mut self, count: usize) -> Vec<u8> {
        let words: Vec<u64> = (0..count.div_ceil(8)).map(|_| self.next()).collect();
        bytemuck::cast_slice(&words)[..count].to_vec()
    }
}
