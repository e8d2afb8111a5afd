//! Transport selection: all ranks choose the same back ends, and connect them.
//!
//! Ranks first exchange their `peer_info`, which includes what `host` finds out about the machine.
//! `layout` derives from it which ranks share a host, and `selector` then tries the `backends` in
//! order. `witnesses` makes the first TCP links, `rdma` opens verbs or UCX, and `no_links` is the
//! transport of a single rank. `user_transport` skips all that, for a transport that the user has
//! connected.

pub(crate) mod backends;
#[cfg(fuzzing)]
pub mod fuzzing;
pub(crate) mod host;
pub(crate) mod layout;
mod no_links;
pub(crate) mod peer_info;
pub(crate) mod rdma;
pub(crate) mod selector;
pub(crate) mod user_transport;
mod witnesses;

use std::sync::Arc;

use allfold_transport_core::{JobKey, Transport};

use crate::rendezvous::Process;

/// One rank of a job that has started.
pub struct Joined {
    pub rank: usize,
    pub transport: Box<dyn Transport>,
    /// Such as "shm", "verbs" or "shm+tcp": the same on all ranks.
    pub backend: &'static str,
    pub key: JobKey,
    pub members: Arc<[Process]>,
    /// Ranks that reach each other by shared memory share a node, numbered by first appearance.
    pub node_of: Vec<u32>,
    /// Whether this host's ranks outnumber the cores that they can use.
    pub oversubscribed: bool,
    /// Whether any host is oversubscribed: the same on all ranks.
    pub any_oversubscribed: bool,
    /// This host's last-level cache: the same on all of its ranks.
    pub cache_bytes: usize,
}
