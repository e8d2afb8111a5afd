//! The word by which a rank knows whose kernels may be in its buffers.
//!
//! A mapping of GPU memory cannot be revoked. So a peer sets its bit in the owner's word before it
//! posts a command, and clears it once that is complete. A rank whose group fails shuts its word:
//! nobody enters after that, and its stream is held until those inside have left.

use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};

use allfold_transport_core::{Error, ErrorKind, Peer, Region, RemoteSpan, Result, Span, Transport};

/// A word that has been freed reads as zero, and so as shut.
const OPEN: u64 = 1 << 63;

pub(crate) struct Guard {
    region: Box<dyn Region>,
    pub span: RemoteSpan,
}

/// # Safety
///
/// `start` is the start of a guard's region, or of a view of one, and outlives the result.
unsafe fn word<'a>(start: NonNull<u8>) -> &'a AtomicU64 {
    // SAFETY: regions are aligned, and all ranks touch this word atomically.
    unsafe { start.cast().as_ref() }
}

impl Guard {
    pub fn new(transport: &mut dyn Transport) -> Result<Self> {
        let refuse = || Error::new(ErrorKind::Unavailable, "this back end shares no memory");
        let region = transport.allocate(size_of::<u64>()).ok_or_else(refuse)??;
        let own = Span::host(region.bytes().as_ptr().cast(), size_of::<u64>());
        let guard = Self { span: transport.export(own).ok_or_else(refuse)?, region };
        guard.word().store(OPEN, Ordering::SeqCst);
        Ok(guard)
    }

    fn word(&self) -> &AtomicU64 {
        // SAFETY: the region is this guard's own.
        unsafe { word(self.region.bytes().cast()) }
    }

    pub fn shut(&self) {
        self.word().fetch_and(!OPEN, Ordering::SeqCst);
    }

    /// The ranks that are inside.
    pub fn visitors(&self) -> impl Iterator<Item = usize> {
        let word = self.word().load(Ordering::SeqCst) & !OPEN;
        (0..u64::BITS as usize).filter(move |rank| word >> rank & 1 == 1)
    }
}

/// A rank's stay in a peer's buffers.
pub(super) struct Visit {
    owner: Peer,
    span: RemoteSpan,
    bit: u64,
}

impl Visit {
    /// `None` if the owner has shut its word.
    pub fn begin(
        transport: &mut dyn Transport,
        (owner, span): (Peer, RemoteSpan),
        rank: usize,
    ) -> Result<Option<Self>> {
        let span = RemoteSpan { offset: 0, len: size_of::<u64>() as u64, ..span };
        let visit = Self { owner, span, bit: 1 << rank };
        // SAFETY: the view lasts until the next poll.
        let word = unsafe { word(transport.view(owner, &span)?) };
        let enter = |word| (word & OPEN != 0).then_some(word | visit.bit);
        Ok(word.fetch_update(Ordering::SeqCst, Ordering::SeqCst, enter).ok().map(|_| visit))
    }

    pub fn end(self, transport: &mut dyn Transport) {
        // An owner that cannot be reached has gone, or will tire of waiting.
        if let Ok(start) = transport.view(self.owner, &self.span) {
            // SAFETY: the view lasts until the next poll.
            unsafe { word(start) }.fetch_and(!self.bit, Ordering::SeqCst);
        }
    }
}
