//! Calls on GPU memory, ordered on the caller's stream.
//!
//! Each rank [attaches](Communicator::attach_gpu) its GPU once. After that, the calls that end in
//! `_on` take a stream and device buffers, and return at once. What is put on that stream later
//! sees their results.
//!
//! ```no_run
//! # #[cfg(feature = "cuda")] {
//! use allfold::gpu::{self, GpuOptions};
//! use allfold::{Communicator, Op};
//!
//! let comm = Communicator::from_env()?;
//! let context = gpu::context(comm.rank() % gpu::devices()?.len())?;
//! comm.attach_gpu(&context, &GpuOptions::default())?;
//!
//! let stream = context.new_stream()?;
//! let mut gradients = stream.clone_htod(&[1.0f32; 1024])?;
//! let summing = comm.all_reduce_on(&stream, &mut gradients, Op::Sum)?;
//! summing.wait()?;
//! let sums = stream.clone_dtoh(&gradients)?;
//! assert_eq!(sums[0], comm.size() as f32);
//! # }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! [`cudarc`] is the version whose types these calls take. A program that has another, or none,
//! attaches a [`context`], which is the device's primary one, and passes a [`RawStream`] and
//! [`RawBuffer`](crate::RawBuffer)s.
//!
//! All of that needs the cargo feature `cuda`, which is on by default. With or without it, the same
//! calls take the streams and buffers of a [simulated GPU](crate::sim::Gpu).

// `attaching` and `agreement` set up the GPUs by `options`. `calls`, `messages`, `batch`, `heap` and
// `registration` are the calls, which take `buffers` (cudarc's in `cuda`), go through `launching`, and
// return an `enqueued`.
mod agreement;
pub(crate) mod attaching;
mod batch;
pub(crate) mod buffers;
mod calls;
#[cfg(feature = "cuda")]
mod cuda;
mod enqueued;
mod heap;
mod launching;
mod messages;
mod options;
mod registration;

#[cfg(feature = "cuda")]
pub use allfold_cuda::{context, cudarc, devices};
pub use allfold_engine::GpuRoute as Route;
#[doc(hidden)]
pub use allfold_engine::without_acknowledging;

pub use self::batch::Batch;
pub use self::buffers::{Buffers, Destination, Device, RawStream, Registrable, Source, Stream};
pub use self::enqueued::Enqueued;
pub use self::heap::{BlockingDestination, BlockingSource, GpuHeap, HeapBatch};
pub use self::options::GpuOptions;
pub use self::registration::Registration;
#[cfg(doc)]
use crate::Communicator;
