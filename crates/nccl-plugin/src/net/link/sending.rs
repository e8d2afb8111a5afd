//! The sending end of a channel.

use allfold::{Error, ErrorKind, Result};
use allfold_transport_core::{Ticket, Transport};

use super::link_io::LinkIo;
use super::packet::{Kind, Packet};
use super::{End, RECEIVER};
use crate::net::buffer::{Buffer, ById, Id, Lengths};

struct Send {
    buffer: Buffer,
    /// The kind of its first packet, until the receiver has answered that.
    announced: Option<Kind>,
    is_with_transport: bool,
    is_acked: bool,
}

#[derive(Default)]
pub(super) struct Sending(ById<Send>);

impl End for Sending {
    fn start(&mut self, io: &mut LinkIo, channel: u32, id: Id, group: &[Buffer]) -> Result<()> {
        let buffer = group[0];
        let (kind, payload) = match buffer {
            _ if io.is_eager(buffer.len) => (Kind::Eager, buffer),
            Buffer { is_pinned: true, .. } => (Kind::RtsRdma, Buffer::EMPTY),
            _ => (Kind::Rts, Buffer::EMPTY),
        };
        io.send(Packet { kind, channel, id, tag: buffer.tag, value: buffer.len as u64 }, payload);
        let announced = Some(kind);
        *self.0.slot(id) =
            Some(Send { buffer, announced, is_with_transport: false, is_acked: false });
        Ok(())
    }

    fn handle(&mut self, io: &mut LinkIo, packet: Packet, _payload: &[u8]) -> Result<()> {
        let send = self.0.slot(packet.id).as_mut().ok_or_else(|| packet.protocol_error())?;
        match (packet.kind, send.announced.take()) {
            (Kind::Ack, None | Some(Kind::Eager)) if !io.will_read(packet.channel, packet.id) => {
                io.reclaim(|request| request == (packet.channel, packet.id));
                send.is_acked = true;
            }
            (Kind::Cts, Some(Kind::Rts | Kind::RtsRdma)) => {
                io.send(Packet::new(Kind::Fragment, packet.channel, packet.id), send.buffer);
            }
            (Kind::CtsRdma, Some(Kind::RtsRdma)) => {
                let rdma = io.transport.rdma().expect("it has pinned the buffer");
                // SAFETY: the request is not done until the ticket has ended.
                let ticket =
                    unsafe { rdma.send_rendezvous(RECEIVER, packet.value, send.buffer.span()) };
                let ended = || Error::new(ErrorKind::PeerLost, "its link has ended");
                let ticket = ticket.ok_or_else(|| io.loss.clone().unwrap_or_else(ended))?;
                io.transfers.insert(ticket, (packet.channel, packet.id));
                send.is_with_transport = true;
            }
            _ => return Err(packet.protocol_error()),
        }
        Ok(())
    }

    fn transferred(&mut self, _io: &mut LinkIo, _channel: u32, id: Id) {
        self.0.slot(id).as_mut().expect("it is in flight").is_with_transport = false;
    }

    fn cancel(&self, transport: Option<&mut (dyn Transport + 'static)>, ticket: Ticket) -> bool {
        if let Some(transport) = transport {
            transport.quiesce(ticket);
        }
        true
    }

    fn take(&mut self, id: Id) -> Option<Lengths> {
        let done = self.0.slot(id).take_if(|send| send.is_acked && !send.is_with_transport);
        done.map(|send| Lengths::from_iter([send.buffer.len]))
    }
}
