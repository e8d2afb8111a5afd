//! The record of a run.

use std::time::Duration;

use allfold_transport_core::Header;

/// What a [`TraceEvent`] records.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum TraceKind {
    /// Noise cut this direction's capacity to `len` frames.
    Shrunk,
    /// A post was refused, because the link was full.
    Full,
    /// Noise refused a post.
    Refused,
    /// A `Reply` claim was given the peeked frame.
    ClaimedInPlace,
    /// A frame was accepted.
    Sent,
    /// The frame just accepted waits for a flush.
    Held,
    /// A pending send's source was read.
    SourceRead,
    /// A frame reached its receiver.
    Arrived,
    /// The receiver released a frame.
    Released,
    /// The link from `from` has ended for `to`.
    Lost,
    /// A rank's transport was dropped. Both ranks are that one.
    Ended,
    /// A timer fired. Both ranks are 0.
    Timer,
    /// The fault with the number `len` began. Both ranks are the one that it names first.
    FaultBegan,
    /// That fault healed.
    FaultHealed,
}

/// One thing that happened.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct TraceEvent {
    /// When, in virtual time.
    pub time: Duration,
    /// What.
    pub kind: TraceKind,
    /// The sending rank.
    pub from: usize,
    /// The receiving rank.
    pub to: usize,
    /// The payload's length, or 0.
    pub len: usize,
    /// The frame's header, or zeros.
    #[doc(hidden)]
    pub header: Header,
}

/// What one rank has sent.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// Frames accepted.
    pub frames: u64,
    /// Their payloads, without headers.
    pub bytes: u64,
}

#[derive(Default)]
pub(crate) struct Trace {
    pub digest: u64,
    pub recorded: Option<Vec<TraceEvent>>,
}

impl Trace {
    #[inline]
    pub fn add(&mut self, event: TraceEvent) {
        let TraceEvent { time, kind, from, to, len, header } = event;
        let words = [
            time.as_nanos() as u64,
            (kind as u64 + 1) << 32 | u64::from(header.flow),
            (from as u64) << 32 | to as u64,
            len as u64,
            header.channel,
            header.stamp,
        ];
        for word in words {
            self.digest = (self.digest ^ word).wrapping_mul(0x9E37_79B9_7F4A_7C15).rotate_left(29);
        }
        if let Some(recorded) = &mut self.recorded {
            recorded.push(event);
        }
    }
}
