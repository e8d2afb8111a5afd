//! What ranks send each other.
//!
//! All that a peer must notice comes as a [`Notice`] on the first rail: an RDMA write with an
//! immediate word, which takes one receive. The receives have no memory. A frame's bytes land in
//! the link's *home*, which is the KiB that it owns, or in a *loan* from the shared pool.
//!
//! ```text
//! home   | ring of frames: 768 B | 4 places for parcels: 256 B |
//!                                 the last byte is spare
//! frame  | Head | payload |   or, if the receiver is to fetch it,   | Head | Key |
//! ```

use bytemuck::{Pod, Zeroable};

use crate::MAX_RAILS;
use crate::ibv::Place;

/// The frames that a sender may have beyond those that it knows to be released.
pub(crate) const WINDOW: usize = 32;
/// The whole buffers that a sender may have announced, and not yet heard of.
pub(crate) const PARCELS: usize = 4;
/// The notices that can be on their way to one end, whatever it does: a window of the peer's
/// frames; two reports on each of its own; parcels and their receipts; a loan, its recall, and the
/// return of one. No other credit is needed to keep a receive ready for each.
pub(crate) const MAX_NOTICES: usize = 3 * WINDOW + 2 * PARCELS + 3;

pub(crate) const HOME_BYTES: usize = 1024;
pub(crate) const PARCEL_BYTES: usize = 64;
pub(crate) const HOME_RING_BYTES: usize = HOME_BYTES - PARCELS * PARCEL_BYTES;
pub(crate) const LOAN_BYTES: usize = 128 << 10;

/// The longest payloads that are written into a home, and into a loan.
pub(crate) const SHORT_BYTES: usize = 192;
pub(crate) const EAGER_BYTES: usize = 16 << 10;
pub(crate) const HEAD_BYTES: usize = size_of::<Head>();

/// The room that a frame takes in a ring, given what follows its head.
pub(crate) const fn footprint(body_bytes: usize) -> usize {
    (HEAD_BYTES + body_bytes).next_multiple_of(32)
}

const _: () = assert!(HEAD_BYTES == 32 && size_of::<Parcel>() < PARCEL_BYTES);
// A receiver keeps quiet about less than a quarter of a ring. Any frame fits in the rest, even
// after one that skipped the ring's end.
const _: () = assert!(HOME_RING_BYTES / 4 + 2 * footprint(SHORT_BYTES) <= HOME_RING_BYTES);

/// A rank's offer to all others.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Offer {
    pub megabits_per_rail: u32,
    pub rails: usize,
    pub is_infiniband: bool,
    pub has_atomics: bool,
}

impl Offer {
    pub fn encode(self) -> u64 {
        u64::from(self.megabits_per_rail)
            | (self.rails as u64) << 32
            | u64::from(self.is_infiniband) << 40
            | u64::from(self.has_atomics) << 41
    }

    pub fn decode(bits: u64) -> Self {
        Self {
            megabits_per_rail: (bits as u32).max(1),
            rails: usize::from((bits >> 32) as u8).clamp(1, MAX_RAILS),
            is_infiniband: bits >> 40 & 1 == 1,
            has_atomics: bits >> 41 & 1 == 1,
        }
    }
}

/// An address, and its key on each rail.
#[derive(Debug, Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Key {
    pub address: u64,
    pub by_rail: [u32; MAX_RAILS],
}

impl Key {
    /// A peer's address may be anything. Its device refuses one that is wrong.
    pub fn at(self, offset: u64) -> Self {
        Self { address: self.address.wrapping_add(offset), ..self }
    }

    pub fn on(&self, rail: usize) -> Place {
        Place { address: self.address, key: self.by_rail[rail] }
    }
}

/// One end of a lane.
#[derive(Debug, Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Address {
    pub gid: [u8; 16],
    pub queue_pair: u32,
    pub first_packet: u32,
    pub mtu: u32,
    pub max_message_bytes: u32,
    pub lid: u16,
    pub reads_in: u8,
    pub needs_route: u8,
}

/// All that a peer needs to connect. It travels by the side transport.
#[derive(Debug, Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Hello {
    pub home: Key,
    pub loans: Key,
    pub lanes: [Address; MAX_RAILS],
}

/// How many frames a receiver has released, and how many it has fetched, both modulo 256.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Report {
    pub released: u8,
    pub fetched: u8,
}

#[derive(Debug, Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Head {
    pub channel: u64,
    pub stamp: u64,
    pub flow: u32,
    pub len: u32,
    pub report: Report,
    /// A [`Key`] follows in place of the payload.
    pub is_fetched: u8,
    pub wants_loan: u8,
    pub padding: u32,
}

/// Registered memory: the key of a registration, or the source of a whole buffer.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Extent {
    pub key: Key,
    pub len: u64,
}

/// A whole buffer for the receiver to read.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Parcel {
    pub source: Extent,
    pub tag: u64,
}

/// Which ring a frame is in.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Area {
    Home,
    Loan,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Notice {
    /// A frame has been written at this offset.
    Frame(Area, usize),
    Report(Report),
    /// A parcel has been written to this place.
    Parcel(usize),
    /// The parcel in this place has been read, or is not wanted.
    Receipt(usize),
    /// The loan with this number may be written to.
    Lend(usize),
    Recall,
    /// No more is written to the loan.
    Return,
}

impl Notice {
    pub fn encode(self) -> u32 {
        let (kind, value) = match self {
            Self::Frame(Area::Home, offset) => (1, offset),
            Self::Frame(Area::Loan, offset) => (2, offset),
            Self::Report(it) => (3, usize::from(it.released) | usize::from(it.fetched) << 8),
            Self::Parcel(place) => (4, place),
            Self::Receipt(place) => (5, place),
            Self::Lend(number) => (6, number),
            Self::Recall => (7, 0),
            Self::Return => (8, 0),
        };
        kind << 24 | value as u32
    }

    pub fn decode(word: u32) -> Option<Self> {
        let value = word as usize & 0xFF_FFFF;
        Some(match word >> 24 {
            1 => Self::Frame(Area::Home, value),
            2 => Self::Frame(Area::Loan, value),
            3 => Self::Report(Report { released: value as u8, fetched: (value >> 8) as u8 }),
            4 if value < PARCELS => Self::Parcel(value),
            5 if value < PARCELS => Self::Receipt(value),
            6 => Self::Lend(value),
            7 => Self::Recall,
            8 => Self::Return,
            _ => return None,
        })
    }
}
