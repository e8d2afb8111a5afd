//! The [`Transport`] trait, which each back end implements, and the types of its methods.

use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::task::Waker;
use std::time::Duration;

use crate::{
    Error, ErrorKind, Peer, Post, Rdma, RdmaCaps, Region, RemoteSpan, Result, Span, Ticket,
};

/// The version of everything that ranks send each other. Different versions refuse each other.
pub const WIRE_VERSION: u32 = 2;

/// Lent payloads and slots are aligned to this many bytes, which suits every element type.
pub const PAYLOAD_ALIGN: usize = 8;

/// What travels with each frame. A back end carries it and never reads it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Header {
    /// Which channel the frame belongs to.
    #[doc(hidden)]
    pub channel: u64,
    /// A word for the layer above. In a collective, it is a hash of the call and all earlier calls.
    #[doc(hidden)]
    pub stamp: u64,
    /// Credits returned, and flags.
    #[doc(hidden)]
    pub flow: u32,
}

impl Header {
    /// Its length on a wire. A later version may have another, so use this name.
    pub const BYTES: usize = 20;

    /// The same bytes on every machine.
    #[inline]
    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        bytes[..4].copy_from_slice(&self.flow.to_le_bytes());
        bytes[4..12].copy_from_slice(&self.channel.to_le_bytes());
        bytes[12..].copy_from_slice(&self.stamp.to_le_bytes());
        bytes
    }

    /// The reverse of [`to_bytes`](Self::to_bytes).
    #[inline]
    pub fn from_bytes(bytes: &[u8; Self::BYTES]) -> Self {
        Self {
            flow: u32::from_le_bytes(std::array::from_fn(|at| bytes[at])),
            channel: u64::from_le_bytes(std::array::from_fn(|at| bytes[4 + at])),
            stamp: u64::from_le_bytes(std::array::from_fn(|at| bytes[12 + at])),
        }
    }
}

/// A received frame, lent by [`Transport::peek`].
#[derive(Debug, Clone, Copy)]
pub struct Frame {
    /// As the sender gave it.
    pub header: Header,
    /// The payload, in the transport's memory.
    pub payload: NonNull<u8>,
    /// The payload's length in bytes.
    pub len: usize,
}

impl Frame {
    /// # Safety
    ///
    /// The frame stays lent for as long as the slice is used.
    pub(crate) unsafe fn bytes(&self) -> &[u8] {
        // SAFETY: a transport lends `len` readable bytes, and the caller has not released them.
        unsafe { std::slice::from_raw_parts(self.payload.as_ptr(), self.len) }
    }
}

/// Which memory [`Transport::claim`] may lend. `Fresh` memory is always right.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Claim {
    /// Memory that overlaps no lent frame.
    Fresh,
    /// The caller has peeked a frame of the same length from this peer, and releases it right
    /// after the commit. The slot may be that frame's payload, which is already in the cache.
    Reply,
}

/// Something that [`Transport::poll`] reports.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// The link may have a frame that has not been peeked. Each poll reports all that have.
    Readable(Peer),
    /// The source of a pending send can be reused.
    SourceFree(Ticket),
    /// The link has ended; reported once. Frames that had arrived can still be peeked, one after
    /// another without waiting. Later sends are refused, and no pending source is read again.
    Lost {
        /// The far end.
        peer: Peer,
        /// How it ended, such as "its connection closed".
        cause: String,
        /// There is proof that the far end has left the job, as when its process ends. A reset or
        /// a refused connection is no proof. Without one it may be alive, and out of reach.
        hung_up: bool,
    },
    /// The link carries nothing for now, and the transport keeps trying to restore it. No frame is
    /// lost meanwhile. It is reported once for an outage, and again if `is_refused` turns true.
    Interrupted {
        /// The far end.
        peer: Peer,
        /// What happened, such as "its connection was reset".
        cause: String,
        /// Nothing listens at the peer's address, and this end would get no proof if it had ended.
        is_refused: bool,
    },
    /// A link that was interrupted carries frames again.
    Resumed(Peer),
    /// A change that the user should be warned of, such as a rail that has failed or returned.
    Notice(String),
}

/// The answer to [`Transport::arm`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[must_use]
pub enum Arm {
    /// The caller may sleep.
    Armed,
    /// Something has happened already: poll and retry instead.
    WorkPending,
}

/// What a link can do and what it costs. Both of its ends report the same.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct LinkFacts {
    /// The back end's name.
    pub backend: &'static str,
    /// The longest payload of one frame: a multiple of 64 bytes, and at least 256.
    pub max_payload: usize,
    /// How many full frames in flight keep the link busy. `max_payload` times this, or times 2 if
    /// that is more, may be at most 64 MiB.
    pub frames_in_flight: usize,
    /// The one-way time of an empty frame.
    pub latency: Duration,
    /// The time that each end's CPU spends on a frame.
    pub overhead: Duration,
    /// The rate of large transfers.
    pub bytes_per_second: f64,
    /// Whether [`Transport::view`] can map the peer's regions.
    #[doc(hidden)]
    pub maps_regions: bool,
    /// What [`Transport::rdma`] offers on it.
    #[doc(hidden)]
    pub reach: RdmaCaps,
    /// Whether that includes atomic accesses.
    #[doc(hidden)]
    pub has_atomics: bool,
}

impl LinkFacts {
    /// The facts of an ordinary network link. Set the fields that differ.
    pub fn new(backend: &'static str, max_payload: usize) -> Self {
        Self {
            backend,
            max_payload,
            frames_in_flight: 1,
            latency: Duration::from_micros(10),
            overhead: Duration::from_micros(2),
            bytes_per_second: 3e9,
            maps_regions: false,
            reach: RdmaCaps::None,
            has_atomics: false,
        }
    }

    /// Refuses facts that no link can have.
    #[doc(hidden)]
    pub fn validate(&self) -> Result<()> {
        let rule = if self.max_payload < 256 || !self.max_payload.is_multiple_of(64) {
            "max_payload must be a multiple of 64, and at least 256"
        } else if self.frames_in_flight == 0 {
            "frames_in_flight must be at least 1"
        } else if self.max_payload.saturating_mul(self.frames_in_flight.max(2)) > 64 << 20 {
            "frames in flight, or two frames, must hold at most 64 MiB"
        } else if self.bytes_per_second > 0.0 {
            return Ok(());
        } else {
            "bytes_per_second must be above zero"
        };
        Err(Error::new(ErrorKind::InvalidArgument, format!("a link's {rule}, unlike in {self:?}")))
    }
}

/// One rank's links to its peers. Each link delivers frames whole, once and in order.
///
/// No method blocks. A link connects, at the latest, when either end first sends, claims or peeks on
/// it. It holds a bounded number of frames: a receiver that releases none stops the sender. A rank
/// has no link to itself. For speed, a warm link should neither allocate, lock nor read a clock.
///
/// Links fail through [`Event::Lost`] alone, and nothing that a peer sends may cause a panic. A link
/// that can be restored is [`Event::Interrupted`] instead, for however long: calls have timeouts.
/// Dropping a transport ends its links, and its peers are told.
///
/// # Safety
///
/// Callers read and write through the pointers that the methods return. Each must be aligned to
/// [`PAYLOAD_ALIGN`], and valid for as many bytes and as long as its method says.
///
/// Callers free the source of a send as soon as they may. It must not be read after `send` has
/// returned, unless with [`Post::Pending`]; and then not after its ticket is freed or quiesced, its
/// link is reported lost, or the transport is dropped. So a transport that ever answers `Pending`
/// must implement [`quiesce`](Self::quiesce).
pub unsafe trait Transport: Send {
    /// What the link to `peer` can do. This does not connect it.
    fn link(&self, peer: Peer) -> LinkFacts;

    /// Sends a frame from the caller's memory. `payload` is at most the link's `max_payload`.
    ///
    /// # Safety
    ///
    /// `payload` is readable and unchanged during the call and, after [`Post::Pending`], until its
    /// ticket is freed or quiesced, its link is lost, or the transport is dropped.
    unsafe fn send(&mut self, peer: Peer, header: &Header, payload: Span) -> Post;

    /// Lends `len` writable bytes for the next frame to `peer`, or `None` if there is no room now.
    ///
    /// Claiming the same length again gives the same slot, with what was written to it. A claim for
    /// one peer never takes the last room of another. It lapses at the next `poll` or `arm`, and at
    /// any other send or claim to that peer.
    fn claim(&mut self, peer: Peer, len: usize, claim: Claim) -> Option<NonNull<u8>>;

    /// Sends the slot that was just claimed for `peer`.
    fn commit(&mut self, peer: Peer, header: &Header);

    /// Lends the oldest frame from `peer`, if one has arrived whole. This needs no `poll` first.
    ///
    /// The payload is valid until `release`. `expected_len` is a hint of its length, or 0.
    fn peek(&mut self, peer: Peer, expected_len: usize) -> Option<Frame>;

    /// Drops the frame that `peek` lent.
    fn release(&mut self, peer: Peer);

    /// Wakes the peers that sleep on what was sent or released. `poll` and `arm` do this too.
    ///
    /// Returns whether all that was sent will arrive without more calls on this transport.
    fn flush(&mut self) -> bool;

    /// Advances every link, and appends what has happened to `events`.
    fn poll(&mut self, events: &mut Vec<Event>);

    /// Asks to be woken once, through `waker` or by the descriptor turning readable.
    ///
    /// These wake the caller: an event other than `Readable`; a frame on a link whose oldest frame
    /// has not been peeked; room for a send or claim that was refused since the last `poll`; and any
    /// work that needs a `poll`. A link whose oldest frame is peeked and unreleased stays quiet.
    /// The next `poll` disarms.
    fn arm(&mut self, waker: &Waker) -> Arm;

    /// The descriptor to sleep on after `arm`: always the same one. `None` if the waker is used.
    fn descriptor(&self) -> Option<BorrowedFd<'_>>;

    /// Ends the link to `peer` at once. Both ends get [`Event::Lost`], this one with `cause`.
    fn abort(&mut self, peer: Peer, cause: &str);

    /// This rank may go on without `peer`, which must never take the end of this process for proof
    /// that it did not. From now on that end reaches `peer` with `hung_up` false, or not at all,
    /// even if the link is full or down. The link works as before.
    fn shun(&mut self, _peer: Peer) {}

    /// Frees the source of a pending send now: by copying it, by driving it to its end for up to
    /// about a second, or else by ending its link.
    fn quiesce(&mut self, _ticket: Ticket) {}

    /// Whether all that was sent would still arrive if this process ended now.
    fn is_drained(&mut self) -> bool {
        self.flush()
    }

    /// Allocates `len` bytes that peers can map. `None` if this transport has no such memory.
    #[doc(hidden)]
    fn allocate(&mut self, _len: usize) -> Option<Result<Box<dyn Region>>> {
        None
    }

    /// Describes `span` for peers, if it lies within a live region from `allocate`.
    #[doc(hidden)]
    fn export(&mut self, _span: Span) -> Option<RemoteSpan> {
        None
    }

    /// Maps what `peer` exported, for reading and writing until the next `poll`.
    #[doc(hidden)]
    fn view(&mut self, _peer: Peer, _span: &RemoteSpan) -> Result<NonNull<u8>> {
        Err(Error::new(ErrorKind::Unavailable, "this back end cannot map a peer's memory"))
    }

    /// Cuts peers off from the region that holds `span`, whatever they are doing.
    ///
    /// The region keeps its address and contents, and can no longer be exported. A view made
    /// earlier goes on reading what it held, even after the region is dropped.
    #[doc(hidden)]
    fn revoke(&mut self, _span: &RemoteSpan) {}

    /// Transfers without frames, if any link has them.
    #[doc(hidden)]
    fn rdma(&mut self) -> Option<&mut dyn Rdma> {
        None
    }

    /// `Some` if this is a simulation that times frames without moving their data: `send` then
    /// reads nothing. It is the payload that `peek` lends for every such frame, and stays valid for
    /// as long as the transport lives.
    #[doc(hidden)]
    fn dummy_payload(&self) -> Option<NonNull<u8>> {
        None
    }

    /// The bytes that this rank has set aside for frames.
    #[doc(hidden)]
    fn reserved_bytes(&self) -> usize {
        0
    }
}

/// Sends a copy of `payload`, and returns whether there was room.
pub(crate) fn send_copy(
    transport: &mut dyn Transport,
    peer: Peer,
    header: &Header,
    payload: &[u8],
) -> bool {
    let Some(slot) = transport.claim(peer, payload.len(), Claim::Fresh) else { return false };
    // SAFETY: the claim lent this many bytes, until the commit.
    unsafe { slot.as_ptr().copy_from_nonoverlapping(payload.as_ptr(), payload.len()) };
    transport.commit(peer, header);
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_is_little_endian_on_a_wire() {
        let header = Header { flow: 0x0102, channel: 0x0304, stamp: 5 << 56 };
        let bytes = [2, 1, 0, 0, 4, 3, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 5];
        assert_eq!((header.to_bytes(), Header::from_bytes(&bytes)), (bytes, header));
    }

    #[test]
    fn frames_too_long_for_credits_are_refused() {
        assert!(LinkFacts::new("long", 32 << 20).validate().is_ok());
        for (max_payload, frames_in_flight) in [(64 << 20, 1), (1 << 20, 65), (256, usize::MAX)] {
            let facts = LinkFacts { frames_in_flight, ..LinkFacts::new("long", max_payload) };
            assert!(facts.validate().unwrap_err().to_string().contains("64 MiB"));
        }
    }
}
