//! The collective calls on GPU memory.

use allfold_collectives::{Call, Op};
use allfold_transport_core::Result;

use super::buffers::suit_graphs;
use super::{Buffers, Enqueued, Stream};
use crate::communicator::Communicator;

impl Communicator {
    /// Puts [`all_reduce`](Self::all_reduce) on a stream.
    pub fn all_reduce_on<S: Stream>(
        &self,
        stream: &S,
        buffers: impl Buffers<S>,
        op: Op,
    ) -> Result<Enqueued> {
        self.enqueue(stream, &Call::all_reduce(op), buffers)
    }

    /// Puts [`reduce`](Self::reduce) on a stream.
    pub fn reduce_on<S: Stream>(
        &self,
        stream: &S,
        buffers: impl Buffers<S>,
        op: Op,
        root: usize,
    ) -> Result<Enqueued> {
        self.enqueue(stream, &Call::reduce(op, root), buffers)
    }

    /// Puts [`reduce_scatter`](Self::reduce_scatter) on a stream.
    pub fn reduce_scatter_on<S: Stream>(
        &self,
        stream: &S,
        buffers: impl Buffers<S>,
        op: Op,
    ) -> Result<Enqueued> {
        self.enqueue(stream, &Call::reduce_scatter(op), buffers)
    }

    /// Puts [`all_gather`](Self::all_gather) on a stream.
    pub fn all_gather_on<S: Stream>(
        &self,
        stream: &S,
        buffers: impl Buffers<S>,
    ) -> Result<Enqueued> {
        self.enqueue(stream, &Call::all_gather(), buffers)
    }

    /// Puts [`gather`](Self::gather) on a stream.
    pub fn gather_on<S: Stream>(
        &self,
        stream: &S,
        buffers: impl Buffers<S>,
        root: usize,
    ) -> Result<Enqueued> {
        self.enqueue(stream, &Call::gather(root), buffers)
    }

    /// Puts [`scatter`](Self::scatter) on a stream.
    pub fn scatter_on<S: Stream>(
        &self,
        stream: &S,
        buffers: impl Buffers<S>,
        root: usize,
    ) -> Result<Enqueued> {
        self.enqueue(stream, &Call::scatter(root), buffers)
    }

    /// Puts [`broadcast`](Self::broadcast) on a stream.
    pub fn broadcast_on<S: Stream>(
        &self,
        stream: &S,
        buffers: impl Buffers<S>,
        root: usize,
    ) -> Result<Enqueued> {
        self.enqueue(stream, &Call::broadcast(root), buffers)
    }

    /// Puts [`all_to_all`](Self::all_to_all) on a stream.
    pub fn all_to_all_on<S: Stream>(
        &self,
        stream: &S,
        buffers: impl Buffers<S>,
    ) -> Result<Enqueued> {
        self.enqueue(stream, &Call::all_to_all(), buffers)
    }

    /// Holds a stream until every rank's stream has reached this call.
    pub fn barrier_on<S: Stream>(&self, stream: &S) -> Result<Enqueued> {
        self.enqueue(stream, &Call::barrier(), ())
    }

    /// Puts any collective on a stream, in its even or its uneven form.
    ///
    /// It takes its place in the group's order now, among the calls on host memory too. An error
    /// here means that it has not, or that the group has failed.
    pub fn enqueue<S: Stream>(
        &self,
        stream: &S,
        call: &Call,
        buffers: impl Buffers<S>,
    ) -> Result<Enqueued> {
        let on = self.check_stream(stream, suit_graphs(&buffers));
        let on = on.map_err(|error| self.refusal(call, &error))?;
        buffers.lend(stream, |buffers| {
            let parts = vec![(None, self.request(call, buffers)?)];
            // SAFETY: the buffers are lent for what is put on this stream.
            unsafe { self.launch(on, parts, |error| error) }
        })
    }

    /// Returns a call that ends once `stream` has passed all that is on it now. No other rank takes part.
    ///
    /// Wait for it after you replay a graph, and before you synchronize the stream. It fails if this group
    /// has failed, or if any failed call of this rank blocks a stream, which then goes on. It has no
    /// timeout of its own, since the calls ahead of it have theirs.
    pub fn check_on<S: Stream>(&self, stream: &S) -> Result<Enqueued> {
        let (on, spec) = (self.check_stream(stream, true)?, self.spec.clone());
        let explain = move |error| spec.failed(spec.renumber(error), "check", None, "on group");
        let gpu = &**self.gpus()?.gpu();
        Enqueued::start(self, usize::from(!on.is_capturing), explain, |completion| {
            if on.is_capturing {
                return Ok(());
            }
            self.driver.check(self.group, (gpu, on.stream), completion)
        })
    }

    /// For a binding that owns the buffers of calls that have failed: gives what tells whether kernels may
    /// yet use those.
    #[doc(hidden)]
    pub fn late_kernels(&self) -> impl Fn() -> bool + Send + Sync + use<> {
        self.driver.late_kernels()
    }
}
