//! The symmetric heap of a one-sided operation, and the calls that rank 0 makes on it.

use std::ptr::NonNull;

use allfold::{Buffer, Communicator, Result, Symmetric, SymmetricHeap};

use crate::memory::Region;

/// The rank whose heap is acted on.
pub const TARGET: usize = 1;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Put,
    Get,
}

/// A heap that holds one array of bytes.
pub struct Window {
    pub heap: SymmetricHeap,
    pub array: Symmetric<u8>,
    pub is_target: bool,
    own: *mut [u8],
}

impl Window {
    pub fn new(heap: SymmetricHeap, comm: &Communicator, bytes: usize) -> Result<Self> {
        let array = heap.allocate(bytes)?;
        Ok(Self { own: heap.local(array)?, heap, array, is_target: comm.rank() == TARGET })
    }

    /// This rank's copy of the array.
    ///
    /// # Safety
    ///
    /// No rank has a call on it in flight, or makes one while the slice is in use.
    pub unsafe fn own(&mut self) -> Region<'_> {
        // SAFETY: the memory lasts as long as `self.heap`, and the caller keeps the peers away.
        Region::Host(unsafe { &mut *self.own })
    }
}

/// A call between `local` and the start of the target's window.
pub struct Transfer<'a> {
    pub access: Access,
    pub window: &'a Window,
    pub local: Region<'a>,
}

impl Transfer<'_> {
    pub fn repeat(self, times: u64) -> Result<()> {
        let Window { ref heap, array, .. } = *self.window;
        let Region::Host(local) = self.local else { unreachable!("a host heap has host buffers") };
        match self.access {
            Access::Put => (0..times).try_for_each(|_| {
                heap.put(local, array, TARGET)?;
                heap.quiet()
            }),
            Access::Get => (0..times).try_for_each(|_| heap.get(local, array, TARGET)),
        }
    }

    /// # Safety
    ///
    /// If the future is dropped early, no call of this rank advances again.
    pub async unsafe fn repeat_async(self, times: u64) -> Result<()> {
        let Window { ref heap, array, .. } = *self.window;
        let Region::Host(local) = self.local else { unreachable!("a host heap has host buffers") };
        let local = NonNull::from(local);
        for _ in 0..times {
            match self.access {
                Access::Put => {
                    heap.put_async(Lent(local), array, TARGET).await?;
                    heap.quiet_async().await?;
                }
                Access::Get => _ = heap.get_async(Lent(local), array, TARGET).await?,
            }
        }
        Ok(())
    }
}

/// Borrowed bytes, for an async call that is awaited before the borrow ends.
struct Lent(NonNull<[u8]>);

// SAFETY: it stands for a `&mut [u8]`.
unsafe impl Send for Lent {}

impl Buffer for Lent {
    type Element = u8;

    fn elements(&self) -> &[u8] {
        // SAFETY: `repeat_async` holds the borrow, and lends it to one call at a time.
        unsafe { self.0.as_ref() }
    }

    fn elements_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above.
        unsafe { self.0.as_mut() }
    }
}
