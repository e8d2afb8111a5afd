//! The sending end of a channel.

use allfold::{Error, ErrorKind, Result};
use allfold_transport_core::{Peer, Ticket, Transport};

use super::wire::{Kind, Note, Wire};
use super::{End, RECEIVER};
use crate::net::carrier::{Buffer, ById, Id, Lens};

struct Send {
    buffer: Buffer,
    /// What it was announced as, until the receiver has answered.
    announced: Option<Kind>,
    is_with_transport: bool,
    has_receipt: bool,
}

#[derive(Default)]
pub(in crate::net) struct Sending(ById<Send>);

impl End for Sending {
    const PEER: Peer = RECEIVER;

    fn start(&mut self, wire: &mut Wire, channel: u32, id: Id, group: &[Buffer]) -> Result<()> {
        let buffer = group[0];
        let (kind, payload) = match buffer {
            _ if wire.is_short(buffer.len) => (Kind::Short, buffer),
            Buffer { is_pinned: true, .. } => (Kind::OfferWhole, Buffer::EMPTY),
            _ => (Kind::Offer, Buffer::EMPTY),
        };
        wire.send(Note { kind, channel, id, tag: buffer.tag, value: buffer.len as u64 }, payload);
        let announced = Some(kind);
        *self.0.slot(id) =
            Some(Send { buffer, announced, is_with_transport: false, has_receipt: false });
        Ok(())
    }

    fn hear(&mut self, wire: &mut Wire, note: Note, _payload: &[u8]) -> Result<()> {
        let send = self.0.slot(note.id).as_mut().ok_or_else(|| note.unexpected())?;
        match (note.kind, send.announced.take()) {
            (Kind::Receipt, None | Some(Kind::Short)) if !wire.will_read(note.channel, note.id) => {
                send.has_receipt = true;
            }
            (Kind::Clear, Some(Kind::Offer | Kind::OfferWhole)) => {
                wire.send(Note::new(Kind::Piece, note.channel, note.id), send.buffer);
            }
            (Kind::ClearWhole, Some(Kind::OfferWhole)) => {
                let rdma = wire.transport.rdma().expect("it has pinned the buffer");
                // SAFETY: the request is not done until the ticket has ended.
                let ticket = unsafe { rdma.send_whole(RECEIVER, note.value, send.buffer.span()) };
                let ended = || Error::new(ErrorKind::PeerLost, "its link has ended");
                let ticket = ticket.ok_or_else(|| wire.loss.clone().unwrap_or_else(ended))?;
                wire.transfers.insert(ticket, (note.channel, note.id));
                send.is_with_transport = true;
            }
            _ => return Err(note.unexpected()),
        }
        Ok(())
    }

    fn transferred(&mut self, _wire: &mut Wire, _channel: u32, id: Id) {
        self.0.slot(id).as_mut().expect("it is in flight").is_with_transport = false;
    }

    fn cancel(transport: Option<&mut (dyn Transport + 'static)>, ticket: Ticket) -> bool {
        if let Some(transport) = transport {
            transport.quiesce(ticket);
        }
        true
    }

    fn take(&mut self, id: Id) -> Option<Lens> {
        let done = self.0.slot(id).take_if(|send| send.has_receipt && !send.is_with_transport);
        done.map(|send| Lens::from_iter([send.buffer.len]))
    }
}
