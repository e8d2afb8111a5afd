//! What every allfold back end has in common.
//!
//! Only what the `allfold` crate re-exports is promised: the rest may change in any release.
//!
//! A back end implements [`Transport`]: one ordered link of frames to each peer.
//! [`Channels`] adds ordered channels with credits on top, once for all back ends.
//!
//! - The contract: `transport`, `rdma`, `post` and `memory`. [`conformance`] tests it.
//! - Parts that back ends share: [`oob`], `link_table` and `free_list`.
//! - A job: `member` has its ranks and key, `proof` authenticates, [`host`] finds local ranks.
//! - Errors: `error`, and [`wording`] for their lists.
//! - The system: `clock`, `scheduler` for threads, [`process`] for forks and signals, [`ram`] for
//!   memory limits, and [`size`] for sizes in flags and variables.

mod channels;
mod clock;
pub mod conformance;
mod error;
mod free_list;
pub mod host;
mod link_table;
mod member;
mod memory;
pub mod oob;
mod post;
pub mod process;
mod proof;
pub mod ram;
mod rdma;
mod scheduler;
pub mod size;
mod transport;
pub mod wording;

pub use channels::{
    Channel, Channels, GUARANTEED_FRAMES, MAX_CONTROL_BYTES, Message, News, credit_limit_for,
    frame_credit,
};
pub use clock::Clock;
pub use error::{Error, ErrorKind, FailedCall, Reason, Result};
pub use free_list::FreeList;
pub use link_table::LinkTable;
pub use member::{JobKey, Peer, witnesses};
pub use memory::{DmaBufExport, MemoryKind, Region, RemoteSpan, Span};
pub use post::{Post, Ticket};
pub use rdma::{Access, MAX_KEY_BYTES, Rdma, RdmaCaps, Remote};
pub use scheduler::{Leader, Scheduler, SystemScheduler};
pub use transport::{
    Arm, Claim, Event, Frame, Header, LinkFacts, PAYLOAD_ALIGN, Transport, WIRE_VERSION,
};
