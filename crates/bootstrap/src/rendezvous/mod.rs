//! The rendezvous: how ranks that have no links yet all-gather a few bytes, through rank 0.
//!
//! Rank 0 runs the `server`, whose decisions are those of the `membership` table. The `connector`
//! finds it, at a fixed address or at one that is `published` in a store or by the launcher's
//! `broadcast`. It then uses `dial`, and registers as a `client`. `message` is the protocol, with
//! `entries` for an all-gather's result and `process` to name a rank in errors. Ranks that are
//! threads use `local` instead of all that.
//!
//! Newcomers make an `application` at the `reception` of a group that grows. Both servers take their
//! connections from the `acceptor`.

mod acceptor;
mod application;
mod broadcast;
mod client;
mod connector;
mod dial;
mod entries;
#[cfg(fuzzing)]
pub mod fuzzing;
mod local;
mod membership;
mod message;
mod process;
mod published;
mod reception;
mod server;
#[cfg(test)]
mod tests;

use allfold_transport_core::{Error, ErrorKind, JobKey, Result};
use async_trait::async_trait;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::Instant;

pub(super) use self::application::Application;
pub(super) use self::broadcast::Broadcast;
pub(super) use self::client::Client;
pub(super) use self::connector::{Connector, Locator};
pub(super) use self::local::LocalRendezvous;
pub(super) use self::process::Process;
pub(super) use self::published::{PublishedAddress, StoreEntry};
pub(super) use self::reception::Reception;
use crate::net::interfaces::Scope;
use crate::support::wire;

/// One rank's access to the rendezvous of one start-up.
#[async_trait]
pub(super) trait Rendezvous: Send {
    /// Hands in `entry`, of at most 4,000 bytes, and returns one from each rank, in rank order.
    ///
    /// All ranks make the same number of calls. Past `deadline`, the error names the ranks that
    /// are missing. After an error or a cancelled call, it is of no more use.
    async fn exchange(&mut self, entry: Vec<u8>, deadline: Instant) -> Result<Vec<Vec<u8>>>;

    /// What the route to rank 0 says about the route to the other ranks.
    fn scope(&self) -> Scope;

    /// What the ranks proved that they know. It has never been on the wire between them.
    fn key(&self) -> JobKey;
}

/// [`Rendezvous::exchange`], of any value.
pub(super) async fn all_gather<T: Serialize + DeserializeOwned>(
    rendezvous: &mut dyn Rendezvous,
    own: &T,
    deadline: Instant,
) -> Result<Vec<T>> {
    let decode = |(rank, entry): (usize, &Vec<u8>)| {
        wire::decode(entry).ok_or_else(|| {
            let message = format!("rank {rank} sent a malformed start-up message");
            Error::new(ErrorKind::Protocol, message).blaming([rank])
        })
    };
    rendezvous.exchange(wire::encode(own), deadline).await?.iter().enumerate().map(decode).collect()
}
