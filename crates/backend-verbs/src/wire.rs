//! What ranks send each other.
//!
//! Each event reaches the peer as an [`Immediate`]: the word of an RDMA write with immediate data
//! on the first rail that is up. It takes one receive, which has no buffer. A frame lands in the
//! link's own *eager ring*, or in a larger *pooled ring* that the receiver grants to a busy link. A
//! rendezvous transfer starts with a request to send (RTS), and ends with a FIN. Queue pairs are
//! connected and closed by [`Message`]s on the out-of-band channel.
//!
//! ```text
//! a link's KiB | eager ring: 768 B | 4 RTS slots: 256 B, whose spare bytes take marks and dummies |
//! immediate    | number: 8 bits | kind: 4 bits | value: 20 bits |
//! frame        | WireHeader | payload |   or, if the receiver reads it,   | WireHeader | Key |
//! ```

use bytemuck::{Pod, Zeroable};

use crate::MAX_RAILS;
use crate::ibv::KeyedAddress;

/// The frames that a sender may have beyond those that it knows to be released.
pub(crate) const WINDOW: usize = 32;
/// The rendezvous transfers that a sender may have between their RTS and their FIN.
pub(crate) const RTS_SLOTS: usize = 4;
/// The immediates that can be on their way to one end, whatever it does: a window of the peer's
/// frames; two acks for each of its own; RTSs and their FINs; the grant, recall and return of a
/// pooled ring. No other credit is needed to keep a receive ready for each.
pub(crate) const MAX_IMMEDIATES: usize = 3 * WINDOW + 2 * RTS_SLOTS + 3;

pub(crate) const EAGER_AREA_BYTES: usize = 1024;
pub(crate) const RTS_BYTES: usize = 64;
pub(crate) const EAGER_RING_BYTES: usize = EAGER_AREA_BYTES - RTS_SLOTS * RTS_BYTES;
pub(crate) const POOLED_RING_BYTES: usize = 128 << 10;

/// The longest payloads that are written into an eager ring, and into a pooled ring.
pub(crate) const SHORT_BYTES: usize = 192;
pub(crate) const EAGER_BYTES: usize = 16 << 10;
pub(crate) const HEADER_BYTES: usize = size_of::<WireHeader>();

/// The room that a frame takes in a ring, given what follows its header.
pub(crate) const fn footprint(body_bytes: usize) -> usize {
    (HEADER_BYTES + body_bytes).next_multiple_of(32)
}

/// Where in a link's KiB the byte lands that nobody reads.
pub(crate) const DUMMY_OFFSET: u64 = EAGER_AREA_BYTES as u64 - 1;

/// Where in a link's KiB the marks of `rail` land.
pub(crate) const fn mark_offset(rail: usize) -> u64 {
    (EAGER_RING_BYTES + size_of::<Rts>() + rail) as u64
}

pub(crate) const NUMBER_SHIFT: u32 = 24;
const KIND_SHIFT: u32 = 20;

const _: () = assert!(HEADER_BYTES == 32 && size_of::<Rts>() + MAX_RAILS <= RTS_BYTES);
const _: () = assert!(POOLED_RING_BYTES <= 1 << KIND_SHIFT);
// A receiver leaves less than a quarter of a ring unacknowledged. Any frame fits in the rest, even
// after one that skipped the ring's end.
const _: () = assert!(EAGER_RING_BYTES / 4 + 2 * footprint(SHORT_BYTES) <= EAGER_RING_BYTES);

/// What a rank tells all others at start-up.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Capabilities {
    pub megabits_per_rail: u32,
    pub rails: usize,
    pub is_infiniband: bool,
    pub has_atomics: bool,
}

impl Capabilities {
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

    pub fn on(&self, rail: usize) -> KeyedAddress {
        KeyedAddress { address: self.address, key: self.by_rail[rail] }
    }
}

/// One end of a queue pair.
#[derive(Debug, Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Address {
    pub gid: [u8; 16],
    pub queue_pair: u32,
    pub initial_psn: u32,
    pub mtu: u32,
    pub lid: u16,
    pub reads_in: u8,
    pub needs_route: u8,
}

/// The least that any of an end's ports allows.
#[derive(Debug, Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Limits {
    pub max_message_bytes: u32,
    pub mtu: u32,
}

/// All that a peer needs to connect on one rail.
#[derive(Debug, Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Offer {
    pub eager_ring: Key,
    pub ring_pool: Key,
    pub limits: Limits,
    pub address: Address,
}

/// How many immediates and marks a queue pair has taken. Both counts wrap.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Receipt {
    pub immediates: u16,
    pub marks: u8,
}

/// What an end says of one rail, out of band.
#[derive(Debug, Clone)]
pub(crate) enum Message {
    Offer(Offer),
    /// The sender's queue pair can receive.
    Ready,
    /// The sender has no queue pair any more, for this cause.
    Closed(Receipt, String),
}

// The kinds of out-of-band message. The last ends the link.
const OFFER: u64 = 1;
const READY: u64 = 2;
const CLOSED: u64 = 3;
pub(crate) const FAILURE: u64 = 4;

/// With it, a message fits the shortest frame that a link may have.
const MAX_CAUSE_BYTES: usize = 240;

impl Message {
    /// Its kind, and its payload.
    pub fn encode(&self, rail: usize) -> (u64, Vec<u8>) {
        let rail = &[rail as u8][..];
        match self {
            Self::Offer(offer) => (OFFER, [rail, bytemuck::bytes_of(offer)].concat()),
            Self::Ready => (READY, rail.to_vec()),
            Self::Closed(Receipt { immediates, marks }, cause) => {
                let cause = &cause.as_bytes()[..cause.len().min(MAX_CAUSE_BYTES)];
                (CLOSED, [rail, &immediates.to_le_bytes(), &[*marks], cause].concat())
            }
        }
    }

    /// The rail, and the message.
    pub fn decode(kind: u64, payload: &[u8]) -> Option<(usize, Self)> {
        let (&rail, rest) = payload.split_first()?;
        let message = match (kind, rest) {
            (OFFER, _) => Self::Offer(bytemuck::try_pod_read_unaligned(rest).ok()?),
            (READY, []) => Self::Ready,
            (CLOSED, &[low, high, marks, ref cause @ ..]) => Self::Closed(
                Receipt { immediates: u16::from_le_bytes([low, high]), marks },
                String::from_utf8_lossy(cause).replace(char::is_control, " "),
            ),
            _ => return None,
        };
        Some((rail.into(), message))
    }
}

/// How many frames a receiver has released, and how many it has fetched, both modulo 256.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Ack {
    pub released: u8,
    pub fetched: u8,
}

#[derive(Debug, Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct WireHeader {
    pub channel: u64,
    pub stamp: u64,
    pub flow: u32,
    pub len: u32,
    pub ack: Ack,
    /// A [`Key`] follows in place of the payload.
    pub is_fetched: u8,
    pub wants_pooled: u8,
    pub padding: u32,
}

/// Registered memory: the key of a registration, or the source of a rendezvous transfer.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Extent {
    pub key: Key,
    pub len: u64,
}

/// A request to send: a buffer for the receiver to read.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Rts {
    pub source: Extent,
    pub tag: u64,
}

/// Which ring a frame is in.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum RingKind {
    Eager,
    Pooled,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Immediate {
    /// A frame has been written at this offset.
    Frame(RingKind, usize),
    Ack(Ack),
    /// An RTS has been written to this slot.
    Rts(usize),
    /// The RTS in this slot has been read, or is not wanted.
    Fin(usize),
    /// The pooled ring with this number may be written to.
    Grant(usize),
    Recall,
    /// No more is written to the pooled ring.
    Return,
}

impl Immediate {
    /// The word without its number.
    pub fn encode(self) -> u32 {
        let (kind, value) = match self {
            Self::Frame(RingKind::Eager, offset) => (1, offset),
            Self::Frame(RingKind::Pooled, offset) => (2, offset),
            Self::Ack(it) => (3, usize::from(it.released) | usize::from(it.fetched) << 8),
            Self::Rts(slot) => (4, slot),
            Self::Fin(slot) => (5, slot),
            Self::Grant(number) => (6, number),
            Self::Recall => (7, 0),
            Self::Return => (8, 0),
        };
        kind << KIND_SHIFT | value as u32
    }

    pub fn decode(word: u32) -> Option<Self> {
        let value = word as usize % (1 << KIND_SHIFT);
        Some(match (word % (1 << NUMBER_SHIFT)) >> KIND_SHIFT {
            1 => Self::Frame(RingKind::Eager, value),
            2 => Self::Frame(RingKind::Pooled, value),
            3 => Self::Ack(Ack { released: value as u8, fetched: (value >> 8) as u8 }),
            4 if value < RTS_SLOTS => Self::Rts(value),
            5 if value < RTS_SLOTS => Self::Fin(value),
            6 => Self::Grant(value),
            7 => Self::Recall,
            8 => Self::Return,
            _ => return None,
        })
    }
}
