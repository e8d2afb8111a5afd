//! What rank 0 tells everyone of the new job, and how each then starts it.

use std::sync::Arc;
use std::time::Duration;

use allfold_collectives::{Algorithm, Offload};
use allfold_transport_core::{Error, ErrorKind, JobKey, Peer, Result};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::order::Order;
use super::origin::Origin;
use crate::launcher::identity::Identity;
use crate::launcher::job::{Job, RendezvousMethod};
use crate::net::socket::Tcp;
use crate::options::{Settings, Token};
use crate::rendezvous::{Connector, Locator, PublishedAddress};
use crate::select::Joined;
use crate::select::backends::System;
use crate::select::peer_info::PeerInfo;
use crate::select::selector::select_transport;
use crate::support::cancellation::Cancellation;
use crate::support::wire;

/// Every rank has just been heard from, so a longer wait means that one of them is frozen.
pub const ARRIVAL_TIMEOUT: Duration = Duration::from_secs(30);
const OFFLOADS: [Offload; 3] = [Offload::Off, Offload::Preferred, Offload::Required];

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Plan {
    pub order: Order,
    /// Where the new job's ranks meet: a [`PublishedAddress`] whose secret is [masked](mask).
    address: Vec<u8>,
    nonce: [u8; 32],
    /// The rest is what newcomers take in place of their own options.
    name: String,
    backend: String,
    algorithm: Option<String>,
    offload: u8,
    wide: bool,
    reproducible: bool,
    strict: bool,
}

/// One rank of a grown job, which has its links and is yet to get an engine.
pub struct Started {
    pub joined: Joined,
    pub origin: Origin,
    /// The name of the job's group.
    pub name: String,
    pub newcomers: Vec<usize>,
}

impl Plan {
    /// The plan of a simulated job, whose ranks need no address.
    pub fn new(order: Order, name: &str, settings: &Settings) -> Self {
        Self {
            order,
            address: Vec::new(),
            nonce: [0; 32],
            name: name.to_owned(),
            backend: settings.backend.name().to_owned(),
            algorithm: settings.algorithm.map(|it| it.name().to_owned()),
            offload: OFFLOADS.iter().position(|&it| it == settings.offload).unwrap_or(0) as u8,
            wide: settings.wide,
            reproducible: settings.reproducible,
            strict: settings.strict,
        }
    }

    /// This plan with an `address` that only those who know `key` can use.
    pub(super) fn at(&self, address: &PublishedAddress, key: JobKey) -> Self {
        let nonce = JobKey::random().0;
        Self { address: mask(address.clone(), key, &nonce).encode(), nonce, ..self.clone() }
    }

    pub fn encode(&self) -> Vec<u8> {
        wire::encode(self)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        wire::decode(bytes).filter(|plan: &Self| plan.order.is_valid()).ok_or_else(malformed)
    }

    /// Puts the job's shared options in a newcomer's `settings`, and gives the name of its group.
    pub fn impose(&self, settings: &mut Settings) -> Result<String> {
        settings.backend = self.backend.parse()?;
        settings.algorithm = self.algorithm.as_deref().map(str::parse::<Algorithm>).transpose()?;
        settings.offload = *OFFLOADS.get(usize::from(self.offload)).ok_or_else(malformed)?;
        (settings.wide, settings.reproducible) = (self.wide, self.reproducible);
        (settings.strict, settings.is_newcomer) = (self.strict, false);
        Ok(self.name.clone())
    }

    /// Takes a member through the new job's start-up as `rank`, unless it is cancelled.
    pub fn start(
        &self,
        origin: Origin,
        (rank, name): (usize, String),
        cancellation: Cancellation,
    ) -> Result<Started> {
        cancellation.run(self.start_with(origin.key, origin, (rank, name)))
    }

    /// `key` is the one that the address is masked with.
    pub(super) async fn start_with(
        &self,
        key: JobKey,
        origin: Origin,
        (rank, name): (usize, String),
    ) -> Result<Started> {
        let address = PublishedAddress::decode(&self.address).ok_or_else(malformed)?;
        let address = mask(address, key, &self.nonce);
        let (attempt, size) = (address.attempt, self.order.size);
        let settings = &Settings { name: name.clone(), attempt, ..origin.settings.clone() };
        let deadline = Instant::now() + settings.timeout.min(ARRIVAL_TIMEOUT);

        // As with a launcher's service, the address comes with a secret and so needs no token.
        let method = RendezvousMethod::Pmix;
        let job = Job { rank: rank as u32, size: size as u32, method, is_local: false };
        let (identity, info) =
            ((&Identity::OF_GROWTH, Token::default()), PeerInfo::probe(settings));
        let process = (info.process.clone(), Arc::new(Tcp) as _);
        let connector = Connector::new(&job, identity, process, settings, deadline);
        let mut client = connector.seek(&Locator::PublishedAddress(&address)).await?;
        let peers = info.exchange(&mut client, rank, deadline).await?;
        let backends = System { me: Peer(job.rank), settings };
        let joined = select_transport(&mut client, &backends, rank, settings, peers).await?;
        let origin = Origin { key: joined.key, ..origin };
        Ok(Started { joined, origin, name, newcomers: self.order.newcomers.clone() })
    }
}

/// Hides the secret of `address` from an eavesdropper, or shows a hidden one again.
fn mask(mut address: PublishedAddress, key: JobKey, nonce: &[u8; 32]) -> PublishedAddress {
    let pad = JobKey::derive(&[b"growth", &key.0, nonce]).0;
    address.secret.iter_mut().zip(pad).for_each(|(byte, pad)| *byte ^= pad);
    address
}

pub(super) fn malformed() -> Error {
    Error::new(ErrorKind::Protocol, "rank 0 sent a malformed plan of the new job")
}
