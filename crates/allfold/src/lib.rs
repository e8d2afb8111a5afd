//! Collectives for the ranks of a distributed job: fast, and never hanging.
//!
//! A [`Communicator`] is one rank's handle on a group. The same code runs as processes under a
//! launcher, as threads of one process, and on the seeded simulator in [`sim`].
//!
//! ```
//! use allfold::{Communicator, Op};
//!
//! // Under `allfold run --ranks 4`, this joins the job. Alone, it is a group of one.
//! let comm = Communicator::from_env()?;
//! let mut gradients = vec![1.0f32; 1024];
//! comm.all_reduce(&mut gradients, Op::Sum)?;
//! assert_eq!(gradients[0], comm.size() as f32);
//! # Ok::<(), allfold::Error>(())
//! ```
//!
//! # What later versions keep
//!
//! Everything in these pages keeps working. What they do not show serves allfold's own command and
//! bindings, and may change in any release, as may the crates that this one is built from. So may:
//!
//! - the wording of errors and logs, `Debug` output, and the numeric values of enums;
//! - which algorithm is chosen, and with it the rounding of a group that is not
//!   [reproducible](Options::reproducible);
//! - what a seed does in a simulation, and the times that it gives.
//!
//! Four other crates are part of the promise, in these versions: `half` 2 for [`struct@f16`] and
//! [`bf16`], `bytemuck` 1 as a bound of [`Element`], `async-trait` 0.1 for [`Store`], and `cudarc`
//! 0.19 in [`gpu`]. You need not depend on any of them. The futures run under any executor.

// `communicator` is the handle. Its methods lie in `calls` (collectives), `messages`, `groups`,
// `recovery`, `growth`, `heap` and `gpu`. They take `buffers`, `message_buffers` or a `shared_buffer`, and
// return the futures of `pending` and `receiving`, which `waiting` and `call_mode` wait for. `survey`
// tries out the machine. `attachment` keeps a communicator's GPU, and `subgroup_counter` numbers its
// subgroups. `transport`, `conformance` and `schedule` are for users who extend allfold.
mod attachment;
mod buffers;
mod call_mode;
mod calls;
mod communicator;
pub mod conformance;
pub mod gpu;
mod groups;
mod growth;
mod heap;
mod message_buffers;
mod messages;
mod pending;
mod receiving;
mod recovery;
pub mod schedule;
mod shared_buffer;
#[cfg(feature = "sim")]
pub mod sim;
mod subgroup_counter;
mod survey;
#[cfg(test)]
mod thread_safety;
pub mod transport;
mod waiting;

/// Does the reductions of the jobs that name it.
///
/// ```
/// use allfold::{Aggregator, AggregatorOptions, Communicator, Offload, OffloadStatus, Options};
///
/// let aggregator = Aggregator::start("127.0.0.1:0", &AggregatorOptions::default())?;
/// let options = Options::default().aggregator(aggregator.address().to_string());
/// let ranks = Communicator::threads(2, &options.offload(Offload::Required))?;
/// assert_eq!(ranks[0].offload(), OffloadStatus::Taken);
/// # Ok::<(), allfold::Error>(())
/// ```
#[cfg(feature = "in-network")]
pub use allfold_bootstrap::Aggregator;
#[cfg(feature = "in-network")]
pub use allfold_bootstrap::AggregatorOptions;
/// The choices for one group.
///
/// ```
/// use std::time::Duration;
/// use allfold::{Backend, Options};
///
/// let options = Options::default().backend(Backend::Tcp).timeout(Duration::from_secs(30));
/// ```
pub use allfold_bootstrap::Options;
/// A key-value store through which the ranks of a job find each other.
///
/// ```
/// use std::collections::HashMap;
/// use std::io;
/// use std::sync::{Arc, Mutex};
/// use allfold::{Communicator, Options, Store, async_trait};
///
/// #[derive(Default)]
/// struct Table(Mutex<HashMap<String, Vec<u8>>>);
///
/// #[async_trait]
/// impl Store for Table {
///     async fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
///         self.0.lock().unwrap().insert(key.into(), value.into());
///         Ok(())
///     }
///
///     async fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
///         Ok(self.0.lock().unwrap().get(key).cloned())
///     }
/// }
///
/// let options = Options::default().store(Arc::new(Table::default()));
/// # let options = options.interface("lo");
/// let second = options.clone().rank(1, 2);
/// let second = std::thread::spawn(move || Communicator::join(&second));
/// assert_eq!(Communicator::join(&options.rank(0, 2))?.size(), 2);
/// # second.join().unwrap()?;
/// # Ok::<(), allfold::Error>(())
/// ```
pub use allfold_bootstrap::Store;
#[cfg(fuzzing)]
pub use allfold_bootstrap::fuzzing;
#[doc(hidden)]
pub use allfold_bootstrap::plugin;
pub use allfold_bootstrap::{Backend, FileStore, Launch, LogLevel};
pub use allfold_collectives::{Algorithm, Call, Collective, CustomOp, Offload, Op};
pub use allfold_engine::{
    CallRecord, CallState, Counters, Envelope, OffloadStatus, Signal, Source, Tag, Until,
};
#[doc(hidden)]
pub use allfold_engine::{end_jobs, end_program};
pub use allfold_reduce::{DataType, Element, bf16, f8e4m3, f8e5m2, f16};
#[doc(hidden)]
pub use allfold_transport_core::Reason;
pub use allfold_transport_core::{Error, ErrorKind, FailedCall, Result};
/// For implementing [`Store`].
pub use async_trait::async_trait;
pub use buffers::{BorrowedBuffers, Buffer, OwnedBuffers, RawBuffer};
pub use communicator::Communicator;
pub use groups::Splitting;
pub use heap::{Symmetric, SymmetricHeap};
pub use message_buffers::{MessageBuffer, ReceiveBuffer, SendBuffer};
pub use pending::{Failed, Pending};
pub use receiving::{Probing, Receiving, ReceivingVec};
pub use shared_buffer::SharedBuffer;
#[doc(hidden)]
pub use survey::{Choice, Survey, describe, survey};
