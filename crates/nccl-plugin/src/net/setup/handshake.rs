//! The messages of connection setup, and the TCP connection that carries them.

use allfold::{Error, ErrorKind, Result};
use allfold_backend_tcp::TcpTransport;
use allfold_transport_core::{Event, Header, Peer, Post, Span, Transport};
use bytemuck::{Pod, Zeroable};

use super::links::LinkAddress;
use crate::device::Device;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Message {
    /// The name of the process that sends it, for errors.
    process: [u8; 96],
    /// Only in a proposal.
    pub address: LinkAddress,
    /// The proposed channel, which an answer repeats to accept it. A confirmation has 0.
    pub channel: u64,
}

impl Message {
    pub fn new(device: &Device, channel: u32) -> Self {
        let mut name = device.network.process.bytes();
        let process = std::array::from_fn(|_| name.next().unwrap_or(0));
        Self { process, address: LinkAddress::zeroed(), channel: channel.into() }
    }

    pub fn process(&self) -> String {
        String::from_utf8_lossy(&self.process).trim_end_matches('\0').to_owned()
    }
}

pub(super) struct Handshake {
    transport: TcpTransport,
    peer: Peer,
    loss: Option<Error>,
}

impl Handshake {
    pub fn new(transport: TcpTransport, peer: Peer) -> Self {
        Self { transport, peer, loss: None }
    }

    /// Returns false until it is connected, and after a failure, which `receive` reports.
    pub fn send(&mut self, message: &Message) -> bool {
        let payload = Span::from(bytemuck::bytes_of(message));
        // SAFETY: the message outlives the call, and TCP leaves no send this short pending.
        unsafe { self.transport.send(self.peer, &Header::default(), payload) == Post::Done }
    }

    pub fn receive(&mut self) -> Result<Option<Message>> {
        let mut events = Vec::new();
        self.transport.poll(&mut events);
        events.retain(|event| matches!(event, Event::Readable(_) | Event::Lost { .. }));
        // A peek before any frame would make the listener dial.
        if events.is_empty() && self.loss.is_none() {
            return Ok(None);
        }
        if let Some(Event::Lost { cause, .. }) = events.pop() {
            self.loss = Some(Error::new(ErrorKind::PeerLost, cause));
        }
        let Some(frame) = self.transport.peek(self.peer, size_of::<Message>()) else {
            return self.loss.clone().map_or(Ok(None), Err);
        };
        // SAFETY: the payload is lent until the release below.
        let bytes = unsafe { std::slice::from_raw_parts(frame.payload.as_ptr(), frame.len) };
        let message = bytemuck::try_pod_read_unaligned(bytes);
        self.transport.release(self.peer);
        message
            .map(Some)
            .map_err(|_| Error::new(ErrorKind::Protocol, "it sent a malformed message"))
    }
}
