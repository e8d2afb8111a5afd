//! What calls accept as their buffers.

use allfold_collectives::RawBuffers;
use allfold_reduce::Element;

/// Contiguous elements. Implement it for your own tensor type to pass that directly.
pub trait Buffer {
    /// The type of the elements.
    type Element: Element;

    /// The elements, to read.
    fn elements(&self) -> &[Self::Element];

    /// The elements, to write.
    fn elements_mut(&mut self) -> &mut [Self::Element];
}

macro_rules! buffer_by_deref {
    ($([$($generics:tt)*] $buffer:ty),*) => {$(
        impl<T: Element, $($generics)*> Buffer for $buffer {
            type Element = T;

            #[inline]
            fn elements(&self) -> &[T] {
                &self[..]
            }

            #[inline]
            fn elements_mut(&mut self) -> &mut [T] {
                &mut self[..]
            }
        }
    )*};
}

buffer_by_deref!([] [T], [const N: usize] [T; N], [] Vec<T>, [] Box<[T]>, [] crate::SharedBuffer<T>);

/// The buffers of a blocking call: `&mut buffer` to work in place, or `(&input, &mut output)`.
pub trait BorrowedBuffers: sealed::Borrowed {}

impl<B: sealed::Borrowed> BorrowedBuffers for B {}

/// The buffers of an async call: `buffer` to work in place, or `(input, output)`.
///
/// The call owns them, and hands them back when it ends. It cannot borrow, because a future that
/// is forgotten would end the borrow while peers still use the memory.
pub trait OwnedBuffers: sealed::Owned + Send + 'static {}

impl<B: sealed::Owned + Send + 'static> OwnedBuffers for B {}

pub(crate) mod sealed {
    use super::{Buffer, Element, RawBuffers};

    pub trait Borrowed {
        fn into_raw(self) -> RawBuffers;
    }

    impl<B: Buffer + ?Sized> Borrowed for &mut B {
        #[inline]
        fn into_raw(self) -> RawBuffers {
            let output = self.elements_mut();
            let output = (output.as_mut_ptr().cast(), output.len());
            RawBuffers { data_type: B::Element::TYPE, input: None, output }
        }
    }

    impl<I: Buffer + ?Sized, O: Buffer<Element = I::Element> + ?Sized> Borrowed for (&I, &mut O) {
        #[inline]
        fn into_raw(self) -> RawBuffers {
            let input = self.0.elements();
            RawBuffers { input: Some((input.as_ptr().cast(), input.len())), ..self.1.into_raw() }
        }
    }

    pub trait Owned {
        /// The pointers are valid until `self` is next used or moved.
        fn raw(&mut self) -> RawBuffers;
    }

    impl<B: Buffer> Owned for B {
        fn raw(&mut self) -> RawBuffers {
            self.into_raw()
        }
    }

    impl<I: Buffer, O: Buffer<Element = I::Element>> Owned for (I, O) {
        fn raw(&mut self) -> RawBuffers {
            (&self.0, &mut self.1).into_raw()
        }
    }

    impl Owned for () {
        fn raw(&mut self) -> RawBuffers {
            RawBuffers::NONE
        }
    }
}
