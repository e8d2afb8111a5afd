//! The binding to libibverbs. No other module names `sideway` or `rdma-mummy-sys`.
//!
//! `inventory` lists the ports, `device` opens one, and `queues` posts and polls. In their place,
//! tests have `model`, and a build without verbs has `absent`.
#![cfg_attr(
    any(test, fuzzing, not(feature = "verbs")),
    allow(dead_code, reason = "only a device uses these")
)]

#[cfg(not(any(test, fuzzing, feature = "verbs")))]
mod absent;
#[cfg(all(feature = "verbs", not(any(test, fuzzing))))]
mod device;
#[cfg(all(feature = "verbs", not(any(test, fuzzing))))]
mod inventory;
#[cfg(any(test, fuzzing))]
pub(crate) mod model;
#[cfg(all(feature = "verbs", not(any(test, fuzzing))))]
mod queues;

use std::fmt;
use std::net::Ipv6Addr;
use std::time::Duration;

#[cfg(not(any(test, fuzzing, feature = "verbs")))]
pub(crate) use absent::{CompletionQueue, Device, MemoryRegion, QueuePair, inventory};
#[cfg(any(test, fuzzing))]
pub(crate) use model::{CompletionQueue, Device, MemoryRegion, QueuePair, inventory};
#[cfg(all(feature = "verbs", not(any(test, fuzzing))))]
pub(crate) use {
    device::{Device, MemoryRegion},
    inventory::inventory,
    queues::{CompletionQueue, QueuePair},
};

/// The most requests that one doorbell announces.
pub(crate) const MAX_BATCH: usize = 32;

/// Why a request or a queue pair has failed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Status {
    /// It was discarded because of some other error.
    Flushed,
    /// The same requests may succeed on another queue pair.
    Path(&'static str),
    /// An end has asked for something wrong.
    Fatal(&'static str),
}

/// What this machine has.
#[derive(Debug, Default)]
pub(crate) struct Inventory {
    pub ports: Vec<Port>,
    /// Why other devices are of no use.
    pub refusals: Vec<String>,
}

/// A port, with the limits of its device.
#[derive(Debug, Clone, Default)]
pub(crate) struct Port {
    pub device: String,
    pub number: u8,
    pub is_active: bool,
    pub is_infiniband: bool,
    pub lid: u16,
    /// The first InfiniBand partition of which it is a full member: its index and its key.
    pub partition: Option<(u16, u16)>,
    /// Its packets need a global route header even within their subnet.
    pub needs_route: bool,
    pub mtu: u32,
    pub megabits_per_second: u32,
    pub max_message_bytes: usize,
    /// None are read while it is down.
    pub gids: Vec<Gid>,
    pub has_atomics: bool,
    /// Reads and atomics in flight on a queue pair, as their target and as their origin.
    pub max_reads_in: u8,
    pub max_reads_out: u8,
    /// After a loss, Soft-RoCE can complete a request without its data, in two ways:
    /// - It loses its place in a read of several packets if an old acknowledgement comes between
    ///   them, and then stops the queue pair. So reads must be short.
    /// - It takes the acknowledgement of a repeated write for the lost answer to a later read or
    ///   atomic. So those must wait for earlier writes.
    pub is_soft_roce: bool,
    pub max_queue_pairs: usize,
    pub max_completions: usize,
    pub max_region_bytes: u64,
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.device, self.number)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Gid {
    pub index: u8,
    pub kind: GidKind,
    pub address: Ipv6Addr,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum GidKind {
    InfiniBand,
    RoceV1,
    RoceV2,
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.kind {
            GidKind::InfiniBand => "InfiniBand",
            GidKind::RoceV1 => "RoCE v1",
            GidKind::RoceV2 => "RoCE v2",
        };
        write!(f, "{} ({kind}, {})", self.index, self.address.to_canonical())
    }
}

/// What a registration lets the device and the peers do.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Rights {
    /// Peers read it.
    Source,
    /// Our own reads fill it.
    Destination,
    /// Peers write it, and we look only after a completion.
    Ring,
    /// Peers do anything, and the CPU may watch it meanwhile.
    Everything,
    /// The same on a device without atomics, which may refuse the right to them.
    AllButAtomics,
}

/// The way from a queue pair to its partner.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Path {
    pub port: u8,
    pub lid: u16,
    /// The index of our GID and the partner's GID, if packets need a global route header.
    pub route: Option<(u8, Ipv6Addr)>,
    pub mtu: u32,
    pub partner: u32,
    /// The first packet sequence number in each direction.
    pub first_sent: u32,
    pub first_received: u32,
    pub reads_in: u8,
    pub reads_out: u8,
    pub ack_timeout: Duration,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Operation {
    Write,
    /// A write from memory that the CPU must not read, such as a GPU's.
    WriteNotInline,
    /// A write that takes one of the partner's receives, and hands it this word.
    Notify(u32),
    Read,
    FetchAdd(u64),
    CompareSwap {
        expected: u64,
        new: u64,
    },
}

/// An address, and the key under which one device knows it.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct KeyedAddress {
    pub address: u64,
    pub key: u32,
}

/// A work request.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Request {
    pub id: u64,
    pub operation: Operation,
    pub local: KeyedAddress,
    pub remote: KeyedAddress,
    /// Never zero, which some devices read as 2 GiB.
    pub len: u32,
    pub is_inline: bool,
    pub is_signalled: bool,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Completion {
    pub id: u64,
    /// The word of a notification, or what went wrong. Other successes have any word.
    pub outcome: Result<u32, Status>,
}

/// An asynchronous event of a device.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Fault {
    Device(&'static str),
    PortDown(u8),
    /// The port has come up, or has other addresses.
    PortChanged(u8),
    QueuePair(u32, Status),
}
