//! Buffers that the ranks of one host can map.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use allfold_collectives::Driver;
use allfold_reduce::Element;
use allfold_transport_core::{Error, ErrorKind, Region, Result};

/// Elements from [`Communicator::allocate`](crate::Communicator::allocate). It is a slice in all
/// else, and may outlive the communicator.
///
/// When all ranks of a group are on one host and pass such buffers, they work in each other's
/// memory and copy nothing. In every other case it is as fast as a `Vec`.
///
/// A forked child may share the elements with its parent, so it must not write to them.
pub struct SharedBuffer<T>(Storage<T>);

enum Storage<T> {
    Mapped {
        elements: NonNull<[T]>,
        _region: Box<dyn Region>,
    },
    /// No peer could map it.
    Private(Vec<T>),
}

// SAFETY: the buffer owns its elements as a `Vec` does. Peers touch them only during a call that
// has borrowed or taken the buffer, and are cut off if that call fails.
unsafe impl<T: Send> Send for SharedBuffer<T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for SharedBuffer<T> {}

impl<T: Element> SharedBuffer<T> {
    pub(crate) fn allocate(driver: &Driver, len: usize) -> Result<Self> {
        let refuse = || {
            let message = format!("cannot allocate {len} elements of {}", T::TYPE);
            Error::new(ErrorKind::OutOfMemory, message)
        };
        let bytes = std::alloc::Layout::array::<T>(len).map_err(|_| refuse())?.size();
        Ok(Self(match driver.allocate(bytes).transpose()? {
            Some(region) => {
                let elements = NonNull::slice_from_raw_parts(region.bytes().cast(), len);
                Storage::Mapped { elements, _region: region }
            }
            None => Storage::Private(bytemuck::try_zeroed_vec(len).map_err(|()| refuse())?),
        }))
    }
}

impl<T> Deref for SharedBuffer<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        match &self.0 {
            // SAFETY: the region is ours, aligned and long enough, and any bits are elements.
            Storage::Mapped { elements, .. } => unsafe { elements.as_ref() },
            Storage::Private(elements) => elements,
        }
    }
}

impl<T> DerefMut for SharedBuffer<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        match &mut self.0 {
            // SAFETY: as in `deref`, and `self` is borrowed exclusively.
            Storage::Mapped { elements, .. } => unsafe { elements.as_mut() },
            Storage::Private(elements) => elements,
        }
    }
}

impl<T: fmt::Debug> fmt::Debug for SharedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}
