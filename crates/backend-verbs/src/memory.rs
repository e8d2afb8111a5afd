//! Registered memory, and the pools of bounce buffers in it.

use std::ffi::c_void;
use std::io;

use allfold_transport_core::{DmaBufExport, Error, ErrorKind, Result};
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::ibv::{MemoryRegion, Rights};
use crate::limits::describe_lock_limit;
use crate::rail::Rail;
use crate::wire::Key;

/// Memory that some rails know.
pub(crate) struct Registration {
    _regions: Vec<MemoryRegion>,
    pub local: Key,
    pub remote: Key,
    pub len: usize,
}

impl Registration {
    /// # Safety
    ///
    /// The memory stays mapped for as long as this lives, and is open to what `rights` allow.
    pub unsafe fn new(
        rails: &[Rail],
        start: usize,
        len: usize,
        rights: Rights,
        export: Option<&DmaBufExport>,
    ) -> Result<Self> {
        let mut local = Key { address: start as u64, ..Key::default() };
        let (mut remote, mut regions) = (local, Vec::new());
        for (index, rail) in rails.iter().enumerate() {
            let lacks_atomics = rights == Rights::Everything && !rail.selected.port.has_atomics;
            let rights = if lacks_atomics { Rights::AllButAtomics } else { rights };
            // SAFETY: the caller's promise.
            let region = unsafe { rail.device.register(start, len, rights, export) };
            let region = region.map_err(|error| refusal(rail, len, export.is_some(), error))?;
            [local.by_rail[index], remote.by_rail[index]] = region.keys();
            regions.push(region);
        }
        Ok(Self { _regions: regions, local, remote, len })
    }
}

fn refusal(rail: &Rail, len: usize, is_gpu: bool, error: io::Error) -> Error {
    let (port, limit) = (&rail.selected.port, describe_lock_limit());
    if is_gpu {
        let context =
            format!("{port} takes GPU memory neither as a dma-buf nor through nvidia-peermem");
        return Error::from_source(ErrorKind::Unavailable, context, error);
    }
    let message = format!(
        "cannot register {len} bytes with {port}: {error}. The memlock limit is {limit}, and each \
         port counts the bytes anew: see `ulimit -l`"
    );
    Error::new(ErrorKind::OutOfMemory, message).with_source(error)
}

/// Whole pages, so that registering them pins nothing else.
struct Pages {
    start: usize,
    len: usize,
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and its registration has ended.
        _ = unsafe { mm::munmap(self.start as *mut c_void, self.len) };
    }
}

/// Registered memory of our own.
pub(crate) struct Slab {
    pub registration: Registration,
    _pages: Pages,
}

impl Slab {
    pub fn new(rails: &[Rail], len: usize, rights: Rights) -> Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks an unused address.
        let start =
            unsafe { mm::mmap_anonymous(std::ptr::null_mut(), len, access, MapFlags::PRIVATE) };
        let start = start.map_err(io::Error::from).map_err(|error| {
            let context = format!("cannot allocate {len} bytes");
            Error::from_source(ErrorKind::OutOfMemory, context, error)
        })?;
        let pages = Pages { start: start as usize, len };
        // SAFETY: the pages are dropped after the registration.
        let registration = unsafe { Registration::new(rails, pages.start, len, rights, None) }?;
        Ok(Self { registration, _pages: pages })
    }
}

/// A piece of a [`Pool`]. Its memory lives as long as the pool.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Buffer {
    pub address: usize,
    slab: u32,
    class: u32,
}

/// Buffers of one size.
struct Class {
    buffer_bytes: usize,
    buffers_per_slab: usize,
    free: Vec<Buffer>,
}

/// Buffers of a few sizes, which all links share. It grows on demand, and never shrinks.
pub(crate) struct Pool {
    classes: Vec<Class>,
    slabs: Vec<Slab>,
    rights: Rights,
    pub taken_bytes: usize,
    /// Beyond this, only a link that has no buffer gets one.
    pub budget_bytes: usize,
}

impl Pool {
    /// `classes` are the bytes of a buffer and the buffers of a slab, from small to large.
    pub fn new(
        rails: &[Rail],
        classes: &[(usize, usize)],
        rights: Rights,
        budget_bytes: usize,
    ) -> Result<Self> {
        let class = |&(buffer_bytes, buffers_per_slab)| Class {
            buffer_bytes,
            buffers_per_slab,
            free: Vec::new(),
        };
        let classes: Vec<_> = classes.iter().map(class).collect();
        let mut pool = Self { classes, slabs: Vec::new(), rights, taken_bytes: 0, budget_bytes };
        (0..pool.classes.len()).try_for_each(|class| pool.grow(rails, class))?;
        Ok(pool)
    }

    #[inline]
    fn class_of(&self, len: usize) -> usize {
        let is_long_enough = |class: &Class| class.buffer_bytes >= len;
        self.classes.iter().position(is_long_enough).expect("a buffer is that long")
    }

    /// A buffer that a link cannot go on without.
    #[inline]
    pub fn demand(&mut self, rails: &[Rail], len: usize) -> Result<Buffer> {
        let class = self.class_of(len);
        if self.classes[class].free.is_empty() {
            self.grow(rails, class)?;
        }
        self.taken_bytes += self.classes[class].buffer_bytes;
        Ok(self.classes[class].free.pop().expect("the pool has grown"))
    }

    /// A buffer that would only make a link faster.
    #[inline]
    pub fn request(&mut self, rails: &[Rail], len: usize) -> Option<Buffer> {
        if self.taken_bytes + self.classes[self.class_of(len)].buffer_bytes > self.budget_bytes {
            return None;
        }
        // A refused registration is slow, so it is not asked for again.
        self.demand(rails, len).inspect_err(|_| self.budget_bytes = self.taken_bytes).ok()
    }

    #[inline]
    pub fn give_back(&mut self, buffer: Buffer) {
        let class = &mut self.classes[buffer.class as usize];
        self.taken_bytes -= class.buffer_bytes;
        class.free.push(buffer);
    }

    #[cold]
    fn grow(&mut self, rails: &[Rail], class: usize) -> Result<()> {
        let Class { buffer_bytes, buffers_per_slab, free } = &mut self.classes[class];
        let slab = Slab::new(rails, *buffer_bytes * *buffers_per_slab, self.rights)?;
        let start = slab.registration.local.address as usize;
        // Room for every buffer, so that giving one back never allocates.
        free.reserve_exact(free.capacity() + *buffers_per_slab);
        free.extend((0..*buffers_per_slab).map(|index| Buffer {
            address: start + index * *buffer_bytes,
            slab: self.slabs.len() as u32,
            class: class as u32,
        }));
        self.slabs.push(slab);
        Ok(())
    }

    #[inline]
    pub fn local(&self, buffer: Buffer) -> Key {
        let slab = &self.slabs[buffer.slab as usize];
        Key { address: buffer.address as u64, ..slab.registration.local }
    }

    pub fn remote(&self, buffer: Buffer) -> Key {
        let slab = &self.slabs[buffer.slab as usize];
        Key { address: buffer.address as u64, ..slab.registration.remote }
    }

    pub fn reserved_bytes(&self) -> usize {
        self.slabs.iter().map(|slab| slab.registration.len).sum()
    }
}
