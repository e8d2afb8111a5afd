//! One rank of an allfold job: its groups, messages, heaps and streams. It knows no back end.
//!
//! Only what the `allfold` crate re-exports is promised: the rest may change in any release.
//!
//! Each folder is one feature, and keeps its state in one type. A folder uses only those below it.
//!
//! | Folder | State | Job |
//! |---|---|---|
//! | `gpu_heap` | | The caller's part in one-sided calls on GPU memory |
//! | `progress` | [`Driver`] | The lock, the waiting threads and the progress thread |
//! | `dispatch` | `Engine` | Hands each event to the features below |
//! | `mismatch` | `MismatchFinder` | Finds the ranks that have made different calls |
//! | `membership` | `Membership` | Shrinks a failed group |
//! | `group` | `Groups` | Queues and runs collectives |
//! | `replay` | `Replays` | The calls that graphs have captured |
//! | `offload` | `Session` | A group's session with its aggregator |
//! | `rma` | `Heaps` | One-sided calls |
//! | `stream` | `StreamHolds` | Collectives on GPU memory, and the streams of failed ones |
//! | `p2p` | `Matchers` | Tagged messages |
//! | `health` | `Detector` | Finds out why a call stalls, and whom to blame |
//! | `control` | | The messages that engines send each other |
//! | `history` | `History` | A group's latest calls |
//! | `env` | [`Env`] | What a rank knows of its machine and its job |
//!
//! `services.rs` holds what all features share, such as the channels to the peers. `context.rs`
//! lends those to a matcher or a heap, `group_id.rs` names groups, and `completion.rs` tells an async
//! caller that its call has ended.

mod completion;
mod context;
mod control;
mod dispatch;
mod env;
mod gpu_heap;
mod group;
mod group_id;
mod health;
mod history;
mod membership;
mod mismatch;
mod offload;
mod p2p;
mod progress;
mod replay;
mod rma;
mod services;
mod stream;

pub use completion::Completion;
pub use dispatch::Shrunk;
pub use env::{Env, Mismatches};
pub use gpu_heap::{DirectMemory, HeapAccess, Route};
pub use group_id::GroupId;
pub use history::{CallRecord, CallState, Counters, SharedOptions};
pub use offload::OffloadStatus;
pub use p2p::{CallId, Delivery, Envelope, Outgoing, ReceiveRequest, Sink, Source, Tag};
pub use progress::{Allocation, Driver, Parts, ProgressTask, end_jobs, end_program};
pub use rma::{Atomic, HeapDescriptor, OneSided, Signal, Until};
pub use stream::{
    AttachedGpus, GpuConfig, GpuGroup, GpuInfo, Launching, Pool, Registered, Route as GpuRoute,
    caller_is_blocked, without_acknowledging,
};
