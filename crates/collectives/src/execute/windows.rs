//! Windows: a rank publishes its buffers, and its peers work on them in place.

use std::ops::Range;

use allfold_transport_core::{Channels, Claim, Error, ErrorKind, Peer, RemoteSpan, Span};

use super::{Execution, Halt, Machine, channel_of};
use crate::lower::Place;
use crate::schedule::Buffer;

/// A rank's input and output, as it publishes them.
pub(super) type Windows = [RemoteSpan; 2];

impl Execution {
    /// Prepares to publish the call's buffers. Returns whether they can be.
    pub fn export(&mut self, machine: &mut Machine, [input, output]: [Span; 2]) -> bool {
        let mut export = |span| {
            let window = machine.channels.transport().export(span);
            window.filter(|window| !machine.published.contains(&window.key))
        };
        self.published = export(input).and_then(|input| Some([input, export(output)?]));
        machine.published.extend(self.published.iter().flatten().map(|window| window.key));
        self.published.is_some()
    }

    #[inline]
    pub(super) fn unpublish(&mut self, machine: &mut Machine) -> Option<Windows> {
        let windows = self.published.take()?;
        machine.published.retain(|key| windows.iter().all(|window| window.key != *key));
        Some(windows)
    }

    /// Gives up on windows. They stay published, since a peer that disagrees on the call may have
    /// missed the refusal.
    pub fn forget_refusal(&mut self) {
        self.declined = false;
    }

    #[inline]
    pub(super) fn offer_stamp(&self) -> u64 {
        !self.stamp
    }

    #[inline(never)]
    pub(super) fn publish(
        &self,
        channels: &mut Channels,
        destinations: &[Place],
    ) -> Result<(), Halt> {
        let channel = channel_of(destinations);
        let windows = self.published.expect("a windowed course starts with exported buffers");
        let len = size_of::<Windows>();
        let slot = channels.claim(channel, len, Claim::Fresh).ok_or(Halt::Waiting(channel))?;
        // SAFETY: the claim lent `len` bytes, until the commit.
        unsafe { slot.cast::<Windows>().write_unaligned(windows) };
        channels.commit(channel, self.offer_stamp(), len);
        Ok(())
    }

    #[inline(never)]
    pub(super) fn await_window(
        &mut self,
        Machine { channels, spins, .. }: &mut Machine,
        rank: usize,
        sources: &[Place],
    ) -> Result<(), Halt> {
        let channel = channel_of(sources);
        let frame =
            channels.peek(channel, size_of::<Windows>(), *spins).ok_or(Halt::Waiting(channel))?;
        if frame.stamp != self.offer_stamp() || frame.len != size_of::<Windows>() {
            self.declined = true;
            return Ok(());
        }
        if self.windows.len() <= rank {
            self.windows.resize(rank + 1, (Peer(0), Windows::default()));
        }
        // SAFETY: the frame has just this length, and any bits are valid spans.
        let windows = unsafe { frame.payload.cast::<Windows>().read_unaligned() };
        self.windows[rank] = (channels.peer(channel), windows);
        channels.release(channel, frame.len);
        Ok(())
    }

    #[inline(never)]
    pub(super) fn view(
        &self,
        channels: &mut Channels,
        rank: u32,
        buffer: Buffer,
        range: Range<usize>,
    ) -> Result<*mut u8, Halt> {
        let (peer, windows) = &self.windows[rank as usize];
        let window = windows[buffer as usize];
        let offset = window.offset.saturating_add(range.start as u64);
        let span = RemoteSpan { offset, len: range.len() as u64, ..window };
        let blame = |error: Error| match error.kind() {
            ErrorKind::PeerLost => error.blaming([rank as usize]).with_culprits([peer.index()]),
            _ => error,
        };
        let start = channels.transport().view(*peer, &span);
        start.map(|start| start.as_ptr()).map_err(|error| Halt::Failed(blame(error)))
    }
}
