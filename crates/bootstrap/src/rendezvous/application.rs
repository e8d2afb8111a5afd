//! A newcomer's connection to the reception of a group that grows.

use std::io;
use std::time::Duration;

use allfold_transport_core::{Error, JobKey};
use tokio::io::AsyncReadExt;
use tokio::time::timeout;

use super::Rendezvous;
use super::client::Client;
use super::message::Message;

/// It lists the newcomers, who may be almost all the ranks of the largest job.
const MAX_INVITATION_BYTES: u32 = 8 << 20;
/// After this long without a heartbeat, the newcomer looks for another rank 0.
const SILENCE: Duration = Duration::from_secs(10);

/// Dropping it tells the group that this newcomer has left.
pub(crate) struct Application(pub(crate) Client);

impl Application {
    /// What the reception has proved that it knows.
    pub(crate) fn key(&self) -> JobKey {
        self.0.key()
    }

    /// Waits until all newcomers have come, and gives what the group says of the new job.
    pub(crate) async fn invitation(&mut self) -> io::Result<Vec<u8>> {
        let Message::Invite(len @ ..=MAX_INVITATION_BYTES) = self.receive().await? else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        let mut bytes = vec![0; len as usize];
        timeout(SILENCE, self.0.connection.stream.read_exact(&mut bytes)).await??;
        Ok(bytes)
    }

    /// Waits until the growth has ended. Returns whether the members go on in the new job.
    pub(crate) async fn is_confirmed(&mut self) -> bool {
        matches!(self.receive().await, Ok(Message::Confirm))
    }

    async fn receive(&mut self) -> io::Result<Message> {
        loop {
            match timeout(SILENCE, Message::receive(&mut self.0.connection.stream)).await?? {
                Message::Heartbeat => {}
                message => return Ok(message),
            }
        }
    }

    pub(crate) fn withdraw(mut self, cause: &Error) {
        self.0.connection.send_on_drop = Some(Message::Failed(cause.into()).frame());
    }
}
