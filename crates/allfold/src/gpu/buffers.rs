//! What calls on a GPU accept as their devices, streams and buffers.

use allfold_collectives::RawBuffers;

use crate::buffers::RawBuffer;

/// A GPU: an `Arc<CudaContext>`, or a [`sim::Gpu`](crate::sim::Gpu).
pub trait Device: sealed::Device {}

impl<D: sealed::Device> Device for D {}

/// An `Arc<CudaStream>`, a [`RawStream`] or a [`sim::Stream`](crate::sim::Stream).
pub trait Stream: sealed::Stream {}

impl<S: sealed::Stream> Stream for S {}

/// The buffers of a collective: `&mut buffer` to work in place, or `(&input, &mut output)`.
///
/// On a cudarc stream these are cudarc's slices and views, whose events then keep them alive and
/// order other streams' use of them. A call that only reads a slice of another stream also holds
/// that stream until it ends, because cudarc could otherwise free the slice under it. Any stream
/// takes a [`RawBuffer`] of device memory, or a pair. Only those can be captured in a graph.
pub trait Buffers<S>: sealed::Lend<S> {}

impl<S, B: sealed::Lend<S>> Buffers<S> for B {}

/// What a send reads: `&buffer`, or a [`RawBuffer`].
pub trait Source<S>: sealed::LendReadOnly<S> {}

impl<S, B: sealed::LendReadOnly<S>> Source<S> for B {}

/// What a receive writes: `&mut buffer`, or a [`RawBuffer`].
pub trait Destination<S>: sealed::Lend<S> {}

impl<S, B: sealed::Writable<S>> Destination<S> for &mut B {}
impl<S> Destination<S> for RawBuffer {}

/// What can be [registered](crate::Communicator::register_gpu): `&buffer`, or a [`RawBuffer`].
pub trait Registrable: sealed::Locate {}

impl<B: sealed::Locate> Registrable for B {}

/// A stream that something else owns, such as a framework.
#[derive(Debug, Clone, Copy)]
pub struct RawStream(u64);

impl RawStream {
    /// The stream with this `CUstream` or `cudaStream_t`.
    ///
    /// # Safety
    ///
    /// That stream exists whenever a call is given this value.
    pub unsafe fn new(handle: *mut std::ffi::c_void) -> Self {
        Self(handle.expose_provenance() as u64)
    }
}

/// Lends some buffers, of any type, to what it is given.
type Lender<'a, S> = Box<dyn FnOnce(&S, &mut dyn FnMut(RawBuffers)) + 'a>;

/// The buffers of a batch's calls, in order.
pub(super) struct BatchBuffers<'a, S> {
    lenders: Vec<Lender<'a, S>>,
    /// Whether all can be captured in a graph.
    pub suit_graphs: bool,
}

impl<'a, S> BatchBuffers<'a, S> {
    pub fn new() -> Self {
        Self { lenders: Vec::new(), suit_graphs: true }
    }

    pub fn add(&mut self, buffers: impl sealed::Lend<S> + 'a) {
        self.suit_graphs &= suit_graphs(&buffers);
        self.lenders.push(Box::new(|on, next| buffers.lend(on, next)));
    }

    pub fn add_read_only(&mut self, buffer: impl sealed::LendReadOnly<S> + 'a) {
        self.suit_graphs &= suits_graphs(&buffer);
        self.lenders.push(Box::new(|on, next| buffer.lend_read_only(on, next)));
    }

    /// Has `enqueue` use them all at once.
    pub fn lend<R>(self, stream: &S, enqueue: impl FnOnce(Vec<RawBuffers>) -> R) -> R {
        fn nest<S>(
            stream: &S,
            lenders: &mut std::vec::IntoIter<Lender<'_, S>>,
            lent: &mut Vec<RawBuffers>,
            last: &mut dyn FnMut(Vec<RawBuffers>),
        ) {
            let Some(lend) = lenders.next() else { return last(std::mem::take(lent)) };
            lend(stream, &mut |buffers| {
                lent.push(buffers);
                nest(stream, lenders, lent, last);
            });
        }
        let (mut enqueue, mut result) = (Some(enqueue), None);
        let last = &mut |lent| result = enqueue.take().map(|enqueue| enqueue(lent));
        nest(stream, &mut self.lenders.into_iter(), &mut Vec::new(), last);
        result.expect("each lender calls back")
    }
}

/// Whether the buffers of this type can be captured in a graph.
pub(super) fn suit_graphs<S, B: sealed::Lend<S>>(_: &B) -> bool {
    B::SUITS_GRAPHS
}

/// As `suit_graphs`, for a buffer that is only read.
pub(super) fn suits_graphs<S, B: sealed::LendReadOnly<S>>(_: &B) -> bool {
    B::SUITS_GRAPHS
}

pub(crate) mod sealed {
    use std::any::Any;
    use std::sync::{Arc, OnceLock};

    use allfold_collectives::RawBuffers;
    use allfold_gpu_core::{Address, Gpu};
    use allfold_reduce::{DataType, Element};
    use allfold_transport_core::Result;

    use super::{RawBuffer, RawStream};
    use crate::buffers::sealed::Borrowed;

    pub trait Device {
        fn open(&self) -> Result<Arc<dyn Gpu>>;
    }

    pub trait Stream {
        fn handle(&self) -> allfold_gpu_core::Stream;
    }

    impl Stream for RawStream {
        fn handle(&self) -> allfold_gpu_core::Stream {
            allfold_gpu_core::Stream::real(self.0)
        }
    }

    /// Elements on a GPU. They stay valid for all that `enqueue` puts on `stream`.
    pub trait Readable<S> {
        type Element: Element;
        /// Whether a graph may use them, although nothing keeps them for it.
        const SUITS_GRAPHS: bool;

        fn read_on<R>(&self, stream: &S, enqueue: impl FnOnce(Address, usize) -> R) -> R;
    }

    /// As `Readable`, and nothing else uses them meanwhile.
    pub trait Writable<S>: Readable<S> {
        fn write_on<R>(&mut self, stream: &S, enqueue: impl FnOnce(Address, usize) -> R) -> R;
    }

    /// Gives buffers that are valid for all that `enqueue` puts on `stream`.
    pub trait Lend<S> {
        const SUITS_GRAPHS: bool = true;

        fn lend<R>(self, stream: &S, enqueue: impl FnOnce(RawBuffers) -> R) -> R;
    }

    /// As `Lend`, for one buffer in `output` that may only be read.
    pub trait LendReadOnly<S> {
        const SUITS_GRAPHS: bool = true;

        fn lend_read_only<R>(self, stream: &S, enqueue: impl FnOnce(RawBuffers) -> R) -> R;
    }

    pub trait Locate {
        /// Its first byte, and its length in bytes. Nothing is lent.
        fn place(&self) -> Result<(Address, usize)>;
    }

    impl Locate for RawBuffer {
        fn place(&self) -> Result<(Address, usize)> {
            let raw = self.into_raw();
            raw.vet()
                .map(|()| (raw.output.0.addr() as Address, raw.output.1 * raw.data_type.size()))
        }
    }

    /// The stream on which a heap's blocking calls wait for cudarc's events, once one has needed it.
    pub type SyncStream = OnceLock<Arc<dyn Any + Send + Sync>>;

    pub trait Synchronize {
        /// Gives the buffer once no stream stands in the way of its use.
        fn synchronize(self, sync_stream: &SyncStream) -> Result<RawBuffers>;
    }

    impl Synchronize for RawBuffer {
        fn synchronize(self, _: &SyncStream) -> Result<RawBuffers> {
            Ok(self.into_raw())
        }
    }

    pub fn one(data_type: DataType, start: Address, len: usize) -> RawBuffers {
        let output = (std::ptr::without_provenance_mut(start as usize), len);
        RawBuffers { data_type, output, ..RawBuffers::NONE }
    }

    impl<S, B: Writable<S>> Lend<S> for &mut B {
        const SUITS_GRAPHS: bool = B::SUITS_GRAPHS;

        fn lend<R>(self, stream: &S, enqueue: impl FnOnce(RawBuffers) -> R) -> R {
            self.write_on(stream, |start, len| enqueue(one(B::Element::TYPE, start, len)))
        }
    }

    impl<S, B: Readable<S>> LendReadOnly<S> for &B {
        const SUITS_GRAPHS: bool = B::SUITS_GRAPHS;

        fn lend_read_only<R>(self, stream: &S, enqueue: impl FnOnce(RawBuffers) -> R) -> R {
            self.read_on(stream, |start, len| enqueue(one(B::Element::TYPE, start, len)))
        }
    }

    impl<S, I: Readable<S>, O: Writable<S, Element = I::Element>> Lend<S> for (&I, &mut O) {
        const SUITS_GRAPHS: bool = I::SUITS_GRAPHS && O::SUITS_GRAPHS;

        fn lend<R>(self, stream: &S, enqueue: impl FnOnce(RawBuffers) -> R) -> R {
            self.0.lend_read_only(stream, |RawBuffers { output: (start, len), .. }| {
                let input = Some((start.cast_const(), len));
                self.1.lend(stream, |output| enqueue(RawBuffers { input, ..output }))
            })
        }
    }

    impl<S> LendReadOnly<S> for RawBuffer {
        fn lend_read_only<R>(self, _: &S, enqueue: impl FnOnce(RawBuffers) -> R) -> R {
            enqueue(self.into_raw())
        }
    }

    macro_rules! lent_as_they_are {
        ($($buffers:ty),*) => {$(
            impl<S> Lend<S> for $buffers {
                fn lend<R>(self, _: &S, enqueue: impl FnOnce(RawBuffers) -> R) -> R {
                    enqueue(self.into_raw())
                }
            }
        )*};
    }

    lent_as_they_are!((), RawBuffer, (RawBuffer, RawBuffer));
}
