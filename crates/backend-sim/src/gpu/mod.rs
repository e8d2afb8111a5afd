//! Simulated GPUs. Streams run in virtual time, by seeded delays, and apart from the ranks' code.
//!
//! The CPU cannot reach their memory, and a kernel panics if it touches memory that has been freed
//! or that its rank has not imported.

mod errand;
mod kernel;
mod launch;
mod memory;
mod stream;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use allfold_gpu_core::{
    Address, Courier, Errand, Export, Gpu, Identity, Launch, Memory, Scope, Shape, Stream,
};
use allfold_transport_core::{Aperture, Error, ErrorKind, Result};

use self::errand::Running;
use self::launch::SimLaunch;
use self::memory::{Block, Heap};
use self::stream::{Queue, Reading, Work};
use crate::{Rng, World};

/// All the GPUs of a [`World`]. Clones are handles to the same ones.
#[derive(Clone)]
pub struct Gpus(Arc<Shared>);

struct Shared {
    world: World,
    state: Mutex<State>,
}

struct State {
    rng: Rng,
    heap: Heap,
    streams: Vec<Queue>,
}

impl Gpus {
    /// As many on each node as are opened.
    pub fn new(world: &World, seed: u64) -> Self {
        let state = State { rng: Rng::new(!seed), heap: Heap::default(), streams: Vec::new() };
        Self(Arc::new(Shared { world: world.clone(), state: Mutex::new(state) }))
    }

    /// GPU `ordinal` of the node of `rank`. Each rank counts as a process.
    pub fn open(&self, rank: usize, ordinal: usize) -> SimGpu {
        let node = rank / self.0.world.fabric().ranks_per_node;
        let device = ((node as u128) << 64 | ordinal as u128).to_le_bytes();
        let identity = Identity { device, process: rank as u64, context: 0 };
        SimGpu { gpus: self.clone(), rank, identity }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A simulated GPU, as one rank sees it.
#[derive(Clone)]
pub struct SimGpu {
    gpus: Gpus,
    rank: usize,
    identity: Identity,
}

impl SimGpu {
    /// A new stream.
    pub fn stream(&self) -> Stream {
        let streams = &mut self.gpus.lock().streams;
        streams.push(Queue::new(self.rank));
        Stream(streams.len() as u64 - 1)
    }

    /// Refuses allocations that would give this rank more than `bytes` of device memory.
    pub fn limit_memory(&self, bytes: usize) {
        self.gpus.lock().heap.limit(self.rank, bytes);
    }

    /// Zeroed memory that lives until it is [freed](Self::free).
    pub fn allocate_for(&self, scope: Scope, bytes: usize) -> Result<Address> {
        self.gpus.lock().heap.allocate(self.rank, scope, bytes)
    }

    /// Frees memory once `stream` has done all that it has been given, or else at once.
    pub fn free(&self, stream: Option<Stream>, address: Address) {
        match stream {
            Some(stream) => self.gpus.push(stream, Work::Free(address)),
            None => self.gpus.lock().heap.free(address),
        }
    }

    /// Keeps `stream` busy, as a kernel would.
    pub fn delay(&self, stream: Stream, duration: Duration) {
        self.gpus.push(stream, Work::Delay(duration));
    }

    /// Has `stream` store `bytes`.
    pub fn write(&self, stream: Stream, to: Address, bytes: Vec<u8>) {
        self.gpus.push(stream, Work::Write(to, bytes));
    }

    /// Has `stream` load `bytes`, and gives them once it has.
    pub fn read(
        &self,
        stream: Stream,
        from: Address,
        bytes: usize,
    ) -> impl Future<Output = Vec<u8>> + Send + Unpin + use<> {
        let reading = Reading::default();
        self.gpus.push(stream, Work::Read(from, bytes, reading.clone()));
        reading
    }

    fn block(&self, address: Address, stream: Option<Stream>) -> Box<dyn Memory> {
        Box::new(Block { gpu: self.clone(), address, stream })
    }
}

impl Gpu for SimGpu {
    fn identity(&self) -> Identity {
        self.identity
    }

    fn check_stream(&self, stream: Stream) -> Result<()> {
        match self.gpus.lock().streams.get(stream.0 as usize) {
            Some(queue) if queue.rank == self.rank => Ok(()),
            _ => Err(Error::new(ErrorKind::InvalidArgument, "the stream is not one of this GPU")),
        }
    }

    fn export(&self, address: Address, bytes: usize) -> Result<(Export, Scope)> {
        self.gpus.lock().heap.export(self.rank, address, bytes)
    }

    fn import(&self, owner: &Identity, export: &Export) -> Result<Address> {
        let ranks_per_node = self.gpus.0.world.fabric().ranks_per_node;
        let owner = owner.process as usize;
        assert_eq!(owner / ranks_per_node, self.rank / ranks_per_node, "imported between nodes");
        if self.gpus.0.world.has_stopped(owner) {
            return Err(Error::new(ErrorKind::Unavailable, "its process has ended"));
        }
        Ok(self.gpus.lock().heap.import(self.rank, export))
    }

    fn hold(&self, owner: &Identity, export: &Export) -> Result<Box<dyn Memory>> {
        struct Held(Address);
        impl Memory for Held {
            fn address(&self) -> Address {
                self.0
            }
        }
        Ok(Box::new(Held(self.import(owner, export)?)))
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(self.block(self.allocate_for(Scope::Host, bytes)?, None))
    }

    fn pin(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        let address = self.gpus.lock().heap.pin(self.rank, bytes);
        Ok(self.block(address, None))
    }

    fn borrow(&self, stream: Stream, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(self.block(self.allocate_for(Scope::Host, bytes)?, Some(stream)))
    }

    unsafe fn copy(&self, stream: Stream, to: Address, from: Address, bytes: usize) -> Result<()> {
        self.gpus.push(stream, Work::Copy { to, from, bytes });
        Ok(())
    }

    fn launch(&self, stream: Stream, shape: &Shape) -> Result<Box<dyn Launch>> {
        Ok(Box::new(SimLaunch::new(&self.gpus, stream, *shape)))
    }

    unsafe fn dispatch(&self, stream: Stream, errand: &Errand) -> Result<()> {
        self.gpus.push(stream, Work::Errand(Running::new(*errand)));
        Ok(())
    }

    fn courier(&self) -> Result<Box<dyn Courier>> {
        Err(Error::new(ErrorKind::InvalidArgument, "nothing may block on a simulated GPU"))
    }

    fn shares_atomics(&self, _: &Identity) -> bool {
        true
    }

    fn open_to_network(&self, address: Address, bytes: usize) -> Result<Aperture> {
        let offset = self.gpus.lock().heap.on_bus(self.rank, address, bytes);
        Ok(Aperture { dma_buf: None, offset })
    }

    fn trim(&self) {}
}
