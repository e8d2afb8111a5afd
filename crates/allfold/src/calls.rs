//! The collective calls.

use allfold_collectives::{Collective, Op, RawBuffers, Request};
use allfold_transport_core::Result;

use crate::buffers::{BorrowedBuffers, OwnedBuffers};
use crate::communicator::Communicator;
use crate::pending::Pending;

impl Communicator {
    /// Gives every rank the element-wise reduction of all ranks' inputs, with the same bits.
    ///
    /// Pass `&mut data` to work in place, or `(&input, &mut output)` of equal lengths.
    #[inline]
    pub fn all_reduce(&self, buffers: impl BorrowedBuffers, op: Op) -> Result<()> {
        // SAFETY: `buffers` is borrowed for this whole call.
        unsafe { self.run(Collective::AllReduce, op, buffers.into_raw()) }
    }

    /// Starts an [`all_reduce`](Self::all_reduce) on `data` or `(input, output)`.
    pub fn all_reduce_async<B: OwnedBuffers>(&self, buffers: B, op: Op) -> Pending<B> {
        self.start(Collective::AllReduce, op, buffers)
    }

    /// Returns once every rank has called it.
    pub fn barrier(&self) -> Result<()> {
        // SAFETY: there are no buffers.
        unsafe { self.run(Collective::Barrier, Op::Sum, RawBuffers::NONE) }
    }

    /// Starts a [`barrier`](Self::barrier).
    pub fn barrier_async(&self) -> Pending<()> {
        self.start(Collective::Barrier, Op::Sum, ())
    }

    /// # Safety
    ///
    /// The buffers are valid, and used by nothing else, until this returns.
    #[inline(always)]
    unsafe fn run(&self, collective: Collective, op: Op, buffers: RawBuffers) -> Result<()> {
        let request = self.request(collective, op, buffers)?;
        // SAFETY: the caller's promise is the driver's.
        unsafe { self.driver.run(self.group, &request) }
    }

    fn start<B: OwnedBuffers>(&self, collective: Collective, op: Op, buffers: B) -> Pending<B> {
        Pending::start(&self.driver, buffers, |buffers, completion| {
            let request = self.request(collective, op, buffers.raw())?;
            // SAFETY: the completion owns the buffers, and nothing uses them before it is called.
            unsafe { self.driver.start(self.group, request, completion) }
        })
    }

    #[inline(always)]
    fn request(&self, collective: Collective, op: Op, buffers: RawBuffers) -> Result<Request> {
        Request::new(collective, op, buffers)
            .map_err(|error| error.within(format_args!("rank {}: {collective}", self.rank())))
    }
}
