//! The receiving end of a channel.

use allfold::Result;
use allfold_transport_core::{Peer, Ticket, Transport};

use super::wire::{Kind, Note, Wire};
use super::{End, SENDER};
use crate::net::carrier::{Buffer, ById, Id, Lens};
use crate::net::matching::{Matcher, Place};

/// A message that has been announced, and has no receipt yet.
enum Incoming {
    /// The matcher keeps it until it has a place.
    Early,
    InPieces(Place),
    /// The transport fills its place.
    Whole(Place),
}

#[derive(Default)]
pub(in crate::net) struct Receiving {
    matcher: Matcher<(Note, Vec<u8>)>,
    /// By the sender's request.
    incoming: ById<Incoming>,
}

impl Receiving {
    /// Fills a place with a short message, or asks for a long one.
    fn answer(&mut self, wire: &mut Wire, mut place: Place, note: Note, payload: &[u8]) {
        let Note { channel, id, .. } = note;
        if note.kind == Kind::Short {
            place.buffer.fill(payload);
            return self.finish(wire, &place, channel, id);
        }
        let is_whole = note.kind == Kind::OfferWhole && place.buffer.is_pinned;
        let rdma = wire.transport.rdma().filter(|_| is_whole);
        // SAFETY: the receive is not done until the ticket has ended.
        let whole =
            rdma.and_then(|rdma| unsafe { rdma.receive_whole(SENDER, place.buffer.span()) });
        *self.incoming.slot(id) = Some(match whole {
            Some((ticket, value)) => {
                wire.transfers.insert(ticket, (channel, id));
                wire.say(Note { value, ..Note::new(Kind::ClearWhole, channel, id) });
                Incoming::Whole(place)
            }
            None => {
                wire.say(Note::new(Kind::Clear, channel, id));
                Incoming::InPieces(place)
            }
        });
    }

    fn finish(&mut self, wire: &mut Wire, place: &Place, channel: u32, id: Id) {
        *self.incoming.slot(id) = None;
        self.matcher.finish(place);
        wire.say(Note::new(Kind::Receipt, channel, id));
    }
}

impl End for Receiving {
    const PEER: Peer = SENDER;

    fn start(&mut self, wire: &mut Wire, _channel: u32, id: Id, group: &[Buffer]) -> Result<()> {
        self.matcher.post(id, group);
        while let Some((place, (note, payload))) = self.matcher.match_early()? {
            self.answer(wire, place, note, &payload);
        }
        Ok(())
    }

    fn hear(&mut self, wire: &mut Wire, note: Note, payload: &[u8]) -> Result<()> {
        let len = match (note.kind, self.incoming.slot(note.id)) {
            (Kind::Short, None) if wire.is_short(payload.len()) => payload.len(),
            (Kind::Offer | Kind::OfferWhole, None) if note.value > 0 => note.value as usize,
            (Kind::Piece, Some(Incoming::InPieces(Place { buffer, .. })))
                if payload.len() <= buffer.len =>
            {
                buffer.fill(payload);
                if buffer.len == 0 {
                    self.transferred(wire, note.channel, note.id);
                }
                return Ok(());
            }
            _ => return Err(note.unexpected()),
        };
        match self.matcher.place(note.tag, len)? {
            Some(place) => self.answer(wire, place, note, payload),
            None => {
                *self.incoming.slot(note.id) = Some(Incoming::Early);
                self.matcher.keep(note.tag, len, (note, payload.to_vec()));
            }
        }
        Ok(())
    }

    fn transferred(&mut self, wire: &mut Wire, channel: u32, id: Id) {
        if let Some(Incoming::InPieces(place) | Incoming::Whole(place)) =
            self.incoming.slot(id).take()
        {
            self.finish(wire, &place, channel, id);
        }
    }

    fn cancel(transport: Option<&mut (dyn Transport + 'static)>, ticket: Ticket) -> bool {
        transport.and_then(Transport::rdma).is_some_and(|rdma| rdma.cancel_receive(ticket))
    }

    fn take(&mut self, id: Id) -> Option<Lens> {
        self.matcher.take(id)
    }
}
