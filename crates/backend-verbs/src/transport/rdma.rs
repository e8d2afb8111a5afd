//! [`Rdma`]: the callers' registrations, and transfers between them.

use std::collections::BTreeMap;

use allfold_transport_core::{
    Access, DmaBufExport, Error, ErrorKind, MemoryKind, Peer, Post, Rdma, Remote, Result, Span,
    Ticket, Transport,
};
use rustc_hash::FxHashMap;

use super::VerbsTransport;
use crate::ibv::{Operation, Rights};
use crate::memory::Registration;
use crate::wire::{EAGER_BYTES, Extent, Key, Rts};

#[derive(Default)]
pub(crate) struct Registry {
    /// By their start.
    own: BTreeMap<usize, Registration>,
    imported: FxHashMap<Remote, (Peer, Extent)>,
    imports: u64,
}

impl Registry {
    /// The keys of `span` for our devices and for peers, if it is registered.
    pub fn keys(&self, span: Span) -> Option<[Key; 2]> {
        let (start, registration) = self.own.range(..=span.start as usize).next_back()?;
        let offset = span.start as usize - start;
        let keys = [registration.local, registration.remote].map(|key| key.at(offset as u64));
        (span.len <= registration.len.checked_sub(offset)?).then_some(keys)
    }
}

// SAFETY: only registered memory is used, and nothing is cached. A ticket ends with its last
// completion, or once the queue pairs of its link have been destroyed.
unsafe impl Rdma for VerbsTransport {
    unsafe fn register(&mut self, span: Span, gpu: Option<&DmaBufExport>) -> Result<Vec<u8>> {
        let start = span.start as usize;
        // SAFETY: the caller keeps the memory mapped, and open to peers, until it is unregistered.
        let registration = unsafe {
            Registration::new(&self.shared.rails, start, span.len, Rights::Everything, gpu)
        }?;
        let extent = Extent { key: registration.remote, len: span.len as u64 };
        self.registry.own.insert(start, registration);
        Ok(bytemuck::bytes_of(&extent).to_vec())
    }

    fn unregister(&mut self, span: Span) {
        self.registry.own.remove(&(span.start as usize));
        for index in 0..self.links.peers().len() {
            self.links.get(self.links.peers()[index]).forbid_inline_puts();
        }
    }

    fn can_use(&mut self, span: Span) -> bool {
        self.registry.keys(span).is_some()
    }

    fn import(&mut self, peer: Peer, key: &[u8]) -> Result<Remote> {
        let extent = bytemuck::try_pod_read_unaligned(key).map_err(|_| {
            Error::new(ErrorKind::Protocol, format!("rank {} sent a malformed verbs key", peer.0))
        })?;
        self.registry.imports += 1;
        let remote = Remote(self.registry.imports);
        self.registry.imported.insert(remote, (peer, extent));
        Ok(remote)
    }

    fn forget(&mut self, remote: Remote) {
        self.registry.imported.remove(&remote);
    }

    unsafe fn access(&mut self, remote: Remote, offset: u64, access: Access, local: Span) -> Post {
        let (peer, extent) = self.registry.imported[&remote];
        let [local_key, _] = self.registry.keys(local).expect("the local side is registered");
        let operation = match access {
            Access::Put if local.kind == MemoryKind::Device => Operation::WriteNotInline,
            Access::Put => Operation::Write,
            Access::Get => Operation::Read,
            Access::FetchAdd(amount) => Operation::FetchAdd(amount),
            Access::CompareSwap { expected, new } => Operation::CompareSwap { expected, new },
        };
        let (ticket, keys) = (self.new_ticket(), [local_key, extent.key.at(offset)]);
        let post = self.with_room(peer, |link, _| {
            Ok(link.access(ticket, operation, keys, local.len).then_some(Post::Pending(ticket)))
        });
        post.unwrap_or(Post::TryAgain)
    }

    unsafe fn receive_rendezvous(
        &mut self,
        peer: Peer,
        destination: Span,
    ) -> Option<(Ticket, u64)> {
        let [key, _] = self.registry.keys(destination).filter(|_| destination.len > EAGER_BYTES)?;
        let (ticket, extent) = (self.new_ticket(), Extent { key, len: destination.len as u64 });
        let (link, _) = self.activate(peer);
        link.is_live().then(|| link.expect_rts(ticket, extent))?;
        Some((ticket, ticket.0))
    }

    unsafe fn send_rendezvous(&mut self, peer: Peer, tag: u64, source: Span) -> Option<Ticket> {
        let [_, key] = self.registry.keys(source)?;
        let (ticket, source) = (self.new_ticket(), Extent { key, len: source.len as u64 });
        let (link, _) = self.activate(peer);
        link.is_live().then(|| link.send_rendezvous(ticket, Rts { source, tag }))?;
        Some(ticket)
    }

    fn cancel_receive(&mut self, ticket: Ticket) -> bool {
        self.quiesce(ticket);
        self.shared.freed.contains(&ticket)
    }
}
