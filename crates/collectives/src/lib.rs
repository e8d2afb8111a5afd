//! Schedules, algorithms and the executor of allfold. This crate knows no back end.
//!
//! Only what the `allfold` crate re-exports is promised: the rest may change in any release.
//!
//! An [`Algorithm`] gives each rank a [`Schedule`](schedule::Schedule). Bound to the sizes of a
//! call, that becomes a stream of actions, which one executor runs on any transport. The executor
//! does no I/O of its own and never waits: a [`Driver`] lends it a thread or a task.

mod algorithms;
mod call;
mod check;
mod choice;
mod control;
mod cost;
mod custom;
mod diagnosis;
mod driver;
mod election;
mod engine;
mod execute;
mod forecast;
mod gpu;
mod group;
mod group_id;
mod heap;
mod history;
mod host;
mod layout;
mod lower;
mod messages;
mod offload;
mod op;
mod order;
pub mod outline;
mod partial;
mod placement;
mod plan;
mod port;
mod request;
pub mod schedule;
mod signature;
mod spec;
mod staging;
mod topology;

pub use algorithms::Algorithm;
pub use call::{Call, Collective, Completion};
pub use check::{Check, Fault, FaultKind};
pub use custom::CustomOp;
pub use diagnosis::{Mismatches, SharedOptions};
pub use driver::{Allocation, Driver, Parts, Progress, end_jobs, end_program};
pub use election::MOST_CANDIDATES;
pub use forecast::Forecast;
pub use gpu::{
    GpuGroup, GpuTerms, Member, Pool, Registered, Route as GpuRoute, Station, poll_is_a_wait,
    unseen,
};
pub use group_id::GroupId;
pub use heap::{Atomic, Door, OneSided, Signal, Until};
pub use history::{CallRecord, CallState, Counters};
pub use host::Host;
pub use messages::{CallId, Delivery, Envelope, Outgoing, Sink, Source, Tag, Wanted};
pub use offload::OffloadStatus;
pub use op::Op;
pub use placement::Placement;
pub use port::{Offer, Port, Route};
pub use request::{RawBuffers, Request};
pub use spec::{Family, GroupSpec, LONGEST_TIMEOUT, Offload, usable_timeout};
pub use topology::Topology;
