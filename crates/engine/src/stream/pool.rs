//! The memory that a rank keeps for slots and scratch, and its mappings of its peers'.
//!
//! It lies in *chunks*. A group leases what it needs while it has calls in flight, so idle groups
//! cost nothing.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use allfold_gpu_core::{Address, Export, Gpu, Identity, Memory};
use allfold_transport_core::{DmaBufExport, Error, Result, Span};
use rustc_hash::FxHashMap;
use rustix_futex_sync::Mutex;

/// A chunk of whole such pages shares none with other memory, and starts on one as a dma-buf must.
pub(crate) const PAGE_BYTES: usize = 2 << 20;
const FLUSH_BYTES: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Place {
    Device,
    Pinned,
}

pub struct Chunk {
    memory: Box<dyn Memory>,
    place: Place,
    bytes: usize,
    pub(super) export: Export,
    /// What peers reach it by, once the network has registered it.
    pub(super) key: OnceLock<Vec<u8>>,
    /// A peer's NIC or kernel may still write to it.
    pub(super) is_quarantined: AtomicBool,
}

impl Chunk {
    fn new(gpu: &dyn Gpu, place: Place, bytes: usize) -> Result<Arc<Self>> {
        let memory = if place == Place::Device { gpu.allocate(bytes) } else { gpu.pin(bytes) }?;
        let export = gpu.export(memory.address(), bytes)?;
        let (key, is_quarantined) = Default::default();
        Ok(Arc::new(Self { memory, place, bytes, export, key, is_quarantined }))
    }

    pub fn address(&self) -> Address {
        self.memory.address()
    }

    pub fn is_quarantined(&self) -> bool {
        self.is_quarantined.load(Ordering::Relaxed)
    }

    /// Says that a peer's kernel may write to it at any time.
    pub(super) fn abandon(&self) {
        self.is_quarantined.store(true, Ordering::Relaxed);
        self.memory.abandon();
    }

    pub fn span(&self) -> Span {
        let make = if self.place == Place::Device { Span::device } else { Span::host };
        make(self.address() as *const u8, self.bytes)
    }
}

/// Registers chunks with the network, for as long as anything has them.
pub trait Registrar {
    /// Returns the chunk's remote key. Device memory comes with its `dma_buf`.
    fn register(&self, chunk: &Arc<Chunk>, dma_buf: Option<&DmaBufExport>) -> Result<Vec<u8>>;

    /// Unregisters the chunks that nothing else has.
    fn unregister_unused(&self);
}

/// Nobody else is given the chunk while this lives.
pub(super) struct Lease(pub Arc<Chunk>);

struct PoolEntry {
    chunk: Arc<Chunk>,
    lease: Weak<Lease>,
    /// The pool's first chunk is kept when the pool is trimmed.
    is_first: bool,
}

/// A peer's chunk, and whether it stays through a trim.
type Mapping = (Arc<dyn Memory>, bool);

/// One rank's chunks, for all the groups that have its GPU.
pub struct Pool {
    /// The most that a call needs in one place.
    pub(super) slot_bytes: usize,
    /// The engine never takes this lock, which is held across calls to the driver.
    chunks: Mutex<Vec<PoolEntry>>,
    /// By process and allocation.
    mappings: Mutex<FxHashMap<(u64, u64), Mapping>>,
    /// Where a NIC reads back to, if the GPU does not order its writes.
    pub(super) flush: Option<Arc<Chunk>>,
    /// Last, because its last drop frees what the others have given back.
    pub(super) gpu: Arc<dyn Gpu>,
}

impl Pool {
    /// Allocates the first chunk, which is a whole one if peers will write to it. A job that is short
    /// of memory then fails at its start, and a first call has nothing to set up.
    pub fn new(gpu: Arc<dyn Gpu>, slot_bytes: usize, has_writers: bool) -> Result<Self> {
        let bytes = if has_writers { slot_bytes.next_multiple_of(PAGE_BYTES) } else { PAGE_BYTES };
        let chunk = Chunk::new(&*gpu, Place::Device, bytes).map_err(explain)?;
        let chunks = Mutex::new(vec![PoolEntry { chunk, lease: Weak::new(), is_first: true }]);
        Ok(Self { gpu, slot_bytes, chunks, mappings: Mutex::default(), flush: None })
    }

    /// What peers map the first chunk of a new pool by.
    pub fn export(&self) -> Export {
        self.chunks.lock()[0].chunk.export
    }

    /// Maps a peer's first chunk for good. CUDA may end the access between two GPUs with the last
    /// mapping, whatever their streams are doing.
    pub fn map_first_chunk(&self, owner: &Identity, export: &Export) -> Result<()> {
        let mapping = (self.gpu.map(owner, export)?.into(), true);
        self.mappings.lock().insert((owner.process, export.allocation), mapping);
        Ok(())
    }

    /// Lets the network reach the first chunk of a pool that is new, or says what has refused.
    pub fn open_to_network(&mut self, registrar: &dyn Registrar) -> Result<()> {
        let first = self.chunks.lock()[0].chunk.clone();
        if !self.register(registrar, &first)? {
            let flush = Chunk::new(&*self.gpu, Place::Pinned, FLUSH_BYTES)?;
            registrar.register(&flush, None)?;
            self.flush = Some(flush);
        }
        Ok(())
    }

    /// Returns whether the GPU orders a NIC's writes.
    fn register(&self, registrar: &dyn Registrar, chunk: &Arc<Chunk>) -> Result<bool> {
        let dma_buf = self.gpu.open_to_network(chunk.address(), chunk.bytes)?;
        _ = chunk.key.set(registrar.register(chunk, Some(&dma_buf))?);
        Ok(dma_buf.is_ordered)
    }

    /// At least `bytes`, which the `network` can reach if it is given. A group's calls run one at a
    /// time, so they share the lease that it has `held` if that is long enough.
    pub(super) fn lease(
        &self,
        held: &mut Weak<Lease>,
        (place, bytes): (Place, usize),
        network: Option<&dyn Registrar>,
    ) -> Result<Arc<Lease>> {
        let lease = match held.upgrade().filter(|lease| lease.0.bytes >= bytes) {
            Some(lease) => lease,
            None => self.take(place, bytes).map_err(explain)?,
        };
        if let Some(registrar) = network.filter(|_| lease.0.key.get().is_none()) {
            self.register(registrar, &lease.0).map_err(explain)?;
        }
        *held = Arc::downgrade(&lease);
        Ok(lease)
    }

    fn take(&self, place: Place, bytes: usize) -> Result<Arc<Lease>> {
        let mut chunks = self.chunks.lock();
        chunks.retain(|entry| !entry.chunk.is_quarantined());
        let fits = |PoolEntry { chunk, lease, .. }: &PoolEntry| {
            lease.strong_count() == 0 && chunk.place == place && chunk.bytes >= bytes
        };
        let best = (0..chunks.len()).filter(|&at| fits(&chunks[at]));
        let at = match best.min_by_key(|&at| chunks[at].chunk.bytes) {
            Some(at) => at,
            None => {
                // Doubling keeps the chunks that calls outgrow to the size of the largest.
                let bytes = bytes.next_power_of_two().min(self.slot_bytes).max(bytes);
                let chunk = Chunk::new(&*self.gpu, place, bytes.next_multiple_of(PAGE_BYTES))?;
                chunks.push(PoolEntry { chunk, lease: Weak::new(), is_first: false });
                chunks.len() - 1
            }
        };
        let lease = Arc::new(Lease(chunks[at].chunk.clone()));
        chunks[at].lease = Arc::downgrade(&lease);
        Ok(lease)
    }

    /// A peer's chunk. The engine may call this.
    pub(super) fn map(&self, owner: &Identity, export: &Export) -> Result<Arc<dyn Memory>> {
        let key = (owner.process, export.allocation);
        if let Some((memory, _)) = self.mappings.lock().get(&key) {
            return Ok(memory.clone());
        }
        let memory: Arc<dyn Memory> = self.gpu.map(owner, export)?.into();
        self.mappings.lock().insert(key, (memory.clone(), false));
        Ok(memory)
    }

    /// Lets go of all that is not in use, but for the first chunks.
    pub(super) fn trim(&self) {
        self.chunks.lock().retain(|entry| {
            !entry.chunk.is_quarantined() && (entry.is_first || entry.lease.strong_count() > 0)
        });
        self.mappings.lock().retain(|_, &mut (_, is_first)| is_first);
    }
}

fn explain(error: Error) -> Error {
    error.within("no memory for slots (the option slot_bytes sets how much is wanted)")
}
