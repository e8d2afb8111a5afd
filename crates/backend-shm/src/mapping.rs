//! Anonymous memory files and their mappings.

use std::os::fd::AsFd;
use std::ptr::{self, NonNull};

use allfold_transport_core::process::CloseOnFork;
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::{Errno, Result};
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// A sparse file in memory that can only grow, so that no mapping of it can raise SIGBUS.
pub fn create_file(len: u64) -> Result<CloseOnFork> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = CloseOnFork::open(|| fs::memfd_create("allfold", flags))?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK)?;
    grow_file(&file, len)?;
    Ok(file)
}

pub fn grow_file(file: &CloseOnFork, len: u64) -> Result<()> {
    // Past this limit the kernel would end the process with SIGXFSZ.
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| len > limit) {
        return Err(Errno::FBIG);
    }
    fs::ftruncate(file, len)
}

/// A shared, writable view of part of a file, unmapped on drop.
pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: a mapping belongs to the process, not to a thread, and hands out only raw pointers.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Refuses a range that the file does not have.
    pub fn new(file: impl AsFd, offset: u64, len: usize) -> Result<Self> {
        let file_len = fs::fstat(&file)?.st_size as u64;
        if offset.checked_add(len as u64).is_none_or(|end| end > file_len) {
            return Err(Errno::RANGE);
        }
        // SAFETY: the kernel picks an unused address, so no existing memory changes.
        let start =
            unsafe { mm::mmap(ptr::null_mut(), len, READ_WRITE, MapFlags::SHARED, file, offset)? };
        Ok(Self { start: NonNull::new(start.cast()).ok_or(Errno::NOMEM)?, len })
    }

    #[inline]
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Turns the mapping into a private copy at the same address. `file` and `offset` are the
    /// ones it was made from.
    pub fn make_private(&self, file: impl AsFd, offset: u64) -> Result<()> {
        let start = self.start.as_ptr().cast();
        let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::POPULATE;
        // SAFETY: this replaces our own mapping in one step, with the same contents. Populating a
        // private writable mapping copies every page, so later writes to the file do not show.
        unsafe { mm::mmap(start, self.len, READ_WRITE, flags, file, offset) }.map(drop)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping's, and pointers into it are documented to end with it.
        let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) };
    }
}
