//! What calls accept as their buffers.

use allfold_collectives::RawBuffers;
use allfold_reduce::{DataType, Element};

/// Contiguous elements. Implement it for your own tensor type to pass that directly.
///
/// Any method that a later version adds will have a default.
///
/// ```
/// use allfold::{Buffer, Communicator, Op};
///
/// struct Matrix {
///     columns: usize,
///     cells: Vec<f32>,
/// }
///
/// impl Buffer for Matrix {
///     type Element = f32;
///
///     fn elements(&self) -> &[f32] {
///         &self.cells
///     }
///
///     fn elements_mut(&mut self) -> &mut [f32] {
///         &mut self.cells
///     }
/// }
///
/// let comm = Communicator::from_env()?;
/// let mut matrix = Matrix { columns: 2, cells: vec![1.0; 6] };
/// comm.all_reduce(&mut matrix, Op::Sum)?;
/// assert_eq!(matrix.cells[matrix.columns], comm.size() as f32);
/// # Ok::<(), allfold::Error>(())
/// ```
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

/// Memory that Rust does not own, such as a framework's tensor. Pass one to work in place, or
/// `(input, output)`, to a blocking or an async call.
///
/// The two of a pair may lie in each other just as they would in place. Any other overlap is
/// refused, and so is an address that is not aligned for the type.
#[derive(Debug, Clone, Copy)]
pub struct RawBuffer {
    start: *mut u8,
    len: usize,
    data_type: DataType,
}

// SAFETY: whoever made it promised that any thread may use the memory.
unsafe impl Send for RawBuffer {}
// SAFETY: as above.
unsafe impl Sync for RawBuffer {}

impl RawBuffer {
    /// `len` elements at `start`.
    ///
    /// # Safety
    ///
    /// From when a call is given this value until that call has ended, any thread may read the
    /// memory and nothing else writes it. If it is the call's output, the call may write it and
    /// nothing else reads it. Dropping a [`Pending`](crate::Pending) collective does not end it,
    /// and an async receive ends only when its future is awaited, waited for or dropped.
    ///
    /// For a call on a [stream](crate::gpu) it is GPU memory, and the same holds from when that
    /// stream reaches the call until it has passed it. If a graph captures the call, it holds for
    /// each replay.
    pub unsafe fn new(start: *mut u8, len: usize, data_type: DataType) -> Self {
        Self { start, len, data_type }
    }
}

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
    use super::{Buffer, Element, RawBuffer, RawBuffers};

    pub trait Borrowed {
        fn into_raw(self) -> RawBuffers;
    }

    impl<B: Buffer + ?Sized> Borrowed for &mut B {
        #[inline]
        fn into_raw(self) -> RawBuffers {
            let output = self.elements_mut();
            let output = (output.as_mut_ptr().cast(), output.len());
            RawBuffers { data_type: B::Element::TYPE, output, ..RawBuffers::NONE }
        }
    }

    impl<I: Buffer + ?Sized, O: Buffer<Element = I::Element> + ?Sized> Borrowed for (&I, &mut O) {
        #[inline]
        fn into_raw(self) -> RawBuffers {
            let input = self.0.elements();
            RawBuffers { input: Some((input.as_ptr().cast(), input.len())), ..self.1.into_raw() }
        }
    }

    impl Borrowed for RawBuffer {
        #[inline]
        fn into_raw(self) -> RawBuffers {
            let Self { start, len, data_type } = self;
            RawBuffers { data_type, input: None, output: (start, len), unchecked: Some(data_type) }
        }
    }

    impl Borrowed for (RawBuffer, RawBuffer) {
        #[inline]
        fn into_raw(self) -> RawBuffers {
            let RawBuffer { start, len, data_type } = self.0;
            let input = Some((start.cast_const(), len));
            RawBuffers { input, unchecked: Some(data_type), ..self.1.into_raw() }
        }
    }

    impl Borrowed for () {
        #[inline]
        fn into_raw(self) -> RawBuffers {
            RawBuffers::NONE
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

    macro_rules! owned_by_copy {
        ($($buffers:ty),*) => {$(
            impl Owned for $buffers {
                fn raw(&mut self) -> RawBuffers {
                    (*self).into_raw()
                }
            }
        )*};
    }

    owned_by_copy!((), RawBuffer, (RawBuffer, RawBuffer));
}
