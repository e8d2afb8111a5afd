//! What sends and receives accept as their buffers.

use allfold_collectives::RawBuffers;
use allfold_reduce::Element;

use crate::buffers::sealed::{Borrowed, Owned};
use crate::buffers::{Buffer, RawBuffer};

/// What a blocking send reads: `&buffer`, or a [`RawBuffer`].
pub trait SendBuffer: sealed::Readable {}

impl<B: Buffer + ?Sized> SendBuffer for &B {}
impl SendBuffer for RawBuffer {}

/// What a blocking receive writes: `&mut buffer`, or a [`RawBuffer`].
pub trait ReceiveBuffer: Borrowed {}

impl<B: Buffer + ?Sized> ReceiveBuffer for &mut B {}
impl ReceiveBuffer for RawBuffer {}

/// What an async send or receive owns until it ends: a [`Buffer`], or a [`RawBuffer`].
pub trait MessageBuffer: Owned + sealed::Contents + Send + 'static {}

impl<B: Buffer + Send + 'static> MessageBuffer for B {}
impl MessageBuffer for RawBuffer {}

/// These give a buffer in `output`, where it may only be read.
mod sealed {
    use super::{Borrowed, Buffer, Element, RawBuffer, RawBuffers};

    pub trait Readable {
        fn into_contents(self) -> RawBuffers;
    }

    impl<B: Buffer + ?Sized> Readable for &B {
        #[inline]
        fn into_contents(self) -> RawBuffers {
            let elements = self.elements();
            let output = (elements.as_ptr().cast_mut().cast(), elements.len());
            RawBuffers { data_type: B::Element::TYPE, output, ..RawBuffers::NONE }
        }
    }

    impl Readable for RawBuffer {
        #[inline]
        fn into_contents(self) -> RawBuffers {
            self.into_raw()
        }
    }

    pub trait Contents {
        /// The pointer is valid until `self` is next changed or moved.
        fn contents(&self) -> RawBuffers;
    }

    impl<B: Buffer> Contents for B {
        fn contents(&self) -> RawBuffers {
            self.into_contents()
        }
    }

    impl Contents for RawBuffer {
        fn contents(&self) -> RawBuffers {
            (*self).into_raw()
        }
    }
}
