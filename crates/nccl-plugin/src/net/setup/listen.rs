//! The receiver's side of connection setup.

use std::sync::Arc;

use allfold::{Backend, Error, ErrorKind, Result};
use rustix_futex_sync::Mutex;

use super::handle::Handle;
use super::handshake::{Handshake, Message};
use super::links;
use crate::boundary::invalid;
use crate::contact::Contact;
use crate::device::Device;
use crate::log;
use crate::net::buffer::Direction;
use crate::net::connection::Connection;
use crate::net::link::{Channel, RECEIVER, SENDER};

/// Waits for one connection.
pub(in crate::net) struct Listener {
    device: Arc<Device>,
    contact: Contact,
    /// `None` after a success or a failure.
    state: Mutex<Option<State>>,
}

struct State {
    handshake: Handshake,
    /// The name of the caller's process, once that is known.
    peer: String,
    /// An answer that waits for the connection to be made again.
    unsent: Option<Message>,
    /// The latest proposal, unless it was refused.
    accepted: Option<(Backend, Channel)>,
}

impl Listener {
    pub fn new(device: Arc<Device>) -> Result<(Self, Handle)> {
        let (transport, contact) = links::listen(&device, RECEIVER)?;
        let handshake = Handshake::new(transport, SENDER);
        let state =
            State { handshake, peer: "the caller".to_owned(), unsent: None, accepted: None };
        let handle = Handle::new(&device, contact);
        Ok((Self { device, contact, state: Mutex::new(Some(state)) }, handle))
    }

    pub fn accept(&self) -> Result<Option<Connection>> {
        let mut guard = self.state.lock();
        let mut state =
            guard.take().ok_or_else(|| invalid("the listener has had its one caller"))?;
        // The caller decides whether the link works. Here it only needs polling.
        let link = state.accepted.as_ref().map(|(_, channel)| channel.link.lock().is_open());
        let message = state.handshake.receive().map_err(|error| {
            let cause = link.and_then(Result::err).unwrap_or(error);
            cause.within(format_args!("cannot accept {}", state.peer))
        })?;
        match message {
            None => {}
            Some(Message { channel: 0, .. }) => {
                let (backend, channel) = state.accepted.ok_or_else(|| {
                    let message = format!("{} confirmed a link that was refused", state.peer);
                    Error::new(ErrorKind::Protocol, message)
                })?;
                return Ok(Some(Connection::new(Direction::In, backend, state.peer, channel)));
            }
            Some(proposal) => self.answer(&mut state, &proposal)?,
        }
        // If the caller has gone, the next `receive` says so.
        state.unsent.take_if(|answer| state.handshake.send(answer));
        *guard = Some(state);
        Ok(None)
    }

    fn answer(&self, state: &mut State, proposal: &Message) -> Result<()> {
        state.peer = proposal.process();
        let address = proposal.address.masked(&self.contact);
        let opened = links::channel_from(&self.device, address, proposal.channel as u32);
        let number = opened.as_ref().map_or(0, |channel| channel.number);
        let answer = Message::new(&self.device, number);
        state.unsent = (!state.handshake.send(&answer)).then_some(answer);
        let backend = address.backend(&self.device);
        state.accepted =
            match opened.map_err(|it| it.within(format_args!("no link to {}", state.peer))) {
                Err(error) if backend != Backend::Tcp && self.device.allows_tcp() => {
                    log::warn(error);
                    None
                }
                opened => Some((backend, opened?)),
            };
        Ok(())
    }
}
