//! Calls that are captured in a CUDA graph, and timed as it is replayed.

use std::ptr::null_mut;
use std::time::{Duration, Instant};

use allfold::Communicator;
use allfold::gpu::cudarc::driver::sys::{self, CUstreamCaptureMode};

use super::gpu::{Gpu, cannot};
use crate::failure::Result;

/// A longer run replays its graph several times.
const MOST_CALLS: u64 = 100;

struct Graph(sys::CUgraph, sys::CUgraphExec);

impl Graph {
    fn capture(gpu: &Gpu, enqueue: impl FnOnce() -> Result) -> Result<Self> {
        let (stream, mut graph) = (gpu.stream.cu_stream(), Self(null_mut(), null_mut()));
        // Ranks that are threads capture at the same time.
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the stream is this rank's, and the driver writes the graph's two handles.
        unsafe {
            sys::cuStreamBeginCapture_v2(stream, mode)
                .result()
                .map_err(cannot("begin a capture"))?;
            let (enqueued, ended) = (enqueue(), sys::cuStreamEndCapture(stream, &mut graph.0));
            enqueued?;
            (ended.result())
                .and_then(|()| sys::cuGraphInstantiateWithFlags(&mut graph.1, graph.0, 0).result())
                .and_then(|()| sys::cuGraphUpload(graph.1, stream).result())
                .map_err(cannot("make a graph"))?;
        }
        gpu.synchronize().map(|()| graph)
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: both are this value's. The driver refuses one that is null.
        unsafe {
            sys::cuGraphExecDestroy(self.1);
            sys::cuGraphDestroy(self.0);
        }
    }
}

impl Gpu {
    /// How long `times` calls take in a graph. `enqueue` puts so many on the stream, and the ranks `meet`
    /// once all have their graphs.
    pub fn time_in_graph(
        &self,
        (comm, times): (&Communicator, u64),
        enqueue: impl FnOnce(u64) -> Result,
        meet: impl FnOnce() -> Result,
    ) -> Result<Duration> {
        let replays = times.div_ceil(MOST_CALLS);
        let calls = times.div_ceil(replays.max(1));
        let graph = Graph::capture(self, || enqueue(calls))?;
        meet()?;
        let start = Instant::now();
        // SAFETY: the caller's buffers stay borrowed until the stream is idle.
        let launch = |_| unsafe { sys::cuGraphLaunch(graph.1, self.stream.cu_stream()) }.result();
        let launched = (0..replays).try_for_each(launch).map_err(cannot("replay a graph"));
        self.run([comm.check_on(&self.stream)].into_iter()).and(launched)?;
        Ok(start.elapsed().mul_f64(times as f64 / (calls * replays).max(1) as f64))
    }
}
