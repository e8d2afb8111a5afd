//! Scenarios on simulated GPUs: how they are laid out, and how a rank makes its calls there.

use std::fmt;
use std::time::Duration;

use allfold::gpu::{Enqueued, GpuOptions};
use allfold::sim::{Gpu, GpuBuffer, Stream, now, sleep};
use allfold::{Communicator, Element, Error, Result};
use futures_lite::future::BoxedLocal;

/// Every rank has attached its GPU by then, so no fault comes before.
const START: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Copy)]
pub struct Gpus {
    pub per_node: usize,
    /// The ranks of a node are threads of one process.
    pub are_threads: bool,
    pub peer_memory: bool,
    pub gpu_direct: bool,
    /// Kernels see a NIC's writes without a flush.
    pub is_ordered: bool,
    pub slot_bytes: usize,
}

impl Gpus {
    pub async fn attach(self, job: &Communicator, error_grace: Duration) -> Gpu {
        let open = if self.are_threads { Gpu::open_as_thread } else { Gpu::open };
        let gpu = open(job, job.rank() % self.per_node);
        let gpu = if self.is_ordered { gpu } else { gpu.unordered() };
        let options =
            GpuOptions::default().peer_memory(self.peer_memory).gpu_direct(self.gpu_direct);
        // A rank may wait for one call long after another has failed.
        let options = options.slot_bytes(self.slot_bytes).error_grace(error_grace);
        job.attach_gpu_async(&gpu, &options).await.expect("no fault has begun");
        sleep(START - now()).await;
        gpu
    }
}

impl fmt::Display for Gpus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "up to {} GPUs to a node, {} bytes of slots", self.per_node, self.slot_bytes)?;
        let notes = [
            (self.are_threads, ", ranks as threads"),
            (self.peer_memory, ", peer memory"),
            (self.gpu_direct, ", GPUDirect"),
            (self.gpu_direct && !self.is_ordered, " with flushes"),
        ];
        notes.iter().filter(|(applies, _)| *applies).try_for_each(|(_, note)| f.write_str(note))
    }
}

/// Has `enqueue` put a call on a new stream, with buffers that hold `contents`. Gives what the first
/// then holds. They are freed at once, so a kernel that comes late panics.
pub fn launch<T: Element, const N: usize>(
    gpu: &Gpu,
    contents: [&[T]; N],
    enqueue: impl FnOnce(&Stream, &mut [GpuBuffer<T>; N]) -> Result<Enqueued>,
) -> BoxedLocal<(Vec<u32>, Option<Error>)> {
    let stream = gpu.stream();
    let mut buffers = contents.map(|elements| {
        let mut buffer = gpu.allocate(elements.len()).expect("its memory has no limit");
        stream.write(&mut buffer, elements);
        buffer
    });
    let (call, result) = (enqueue(&stream, &mut buffers), stream.read(&buffers[0]));
    Box::pin(async {
        let error = async { call?.await }.await.err();
        (bytemuck::pod_collect_to_vec(&result.await), error)
    })
}
