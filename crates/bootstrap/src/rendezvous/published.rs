//! How rank 0 tells the others where it listens, when the job has no address.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use allfold_transport_core::{Result, host};
use tokio::time::{Instant, sleep};

use crate::launcher::identity::{Identity, MAX_IDENTITY_BYTES, is_one_job};
use crate::net::interfaces::{ListenAddresses, MAX_ADDRESSES, as_v6};
use crate::store::StoreClient;
use crate::support::wire;

/// How often a rank that is busy with one address looks whether another has replaced it.
const WATCH_PAUSE: Duration = Duration::from_millis(200);
/// For this long after an address is published, an earlier rank 0 may remove it in place of its own.
/// An address that vanishes later was replaced and then removed, so it must not be published again.
const REMOVAL_WINDOW: Duration = Duration::from_secs(3);

/// Its bytes are the same in every wire version, so that ranks find each other and can name their
/// versions. Its numbers therefore have a fixed width, unlike postcard's.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct PublishedAddress {
    pub(crate) attempt: u32,
    pub(crate) secret: [u8; 32],
    /// Ranks on this host come by loopback.
    pub(super) host: [u8; 32],
    pub(crate) listening: ListenAddresses,
}

impl PublishedAddress {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let Self { attempt, secret, host, listening: ListenAddresses { ips, port } } = self;
        let ips: Vec<u8> = ips.iter().flat_map(|&ip| as_v6(ip).octets()).collect();
        let head = (attempt.to_le_bytes(), secret, host, (ips.len() as u32).to_le_bytes());
        [&wire::encode(&head), &ips, &port.to_le_bytes()[..]].concat()
    }

    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        let ((attempt, secret, host, len), rest) = postcard::take_from_bytes(bytes).ok()?;
        let (ips, &port) = rest.split_last_chunk()?;
        let is_valid =
            u32::from_le_bytes(len) as usize == ips.len() && ips.len() <= 16 * MAX_ADDRESSES;
        let ips = ips.as_chunks::<16>().0.iter().map(|&ip| IpAddr::from(ip).to_canonical());
        let listening = ListenAddresses { ips: ips.collect(), port: u16::from_le_bytes(port) };
        is_valid.then_some(Self { attempt: u32::from_le_bytes(attempt), secret, host, listening })
    }

    /// Where this rank should look for rank 0.
    pub(super) fn addresses(&self) -> Vec<SocketAddr> {
        match self.host == host::identity() {
            true => ListenAddresses::loopback(self.listening.port).addresses().collect(),
            false => self.listening.addresses().collect(),
        }
    }
}

/// The key of a store that holds rank 0's address. Jobs with different ids have different keys.
pub(crate) struct StoreEntry<'a> {
    store: &'a StoreClient,
    pub(crate) key: String,
    /// The key of a job of this name that has no id.
    plain: String,
    /// Where every job with an id leaves its `identity`, for ranks that have another by mistake.
    latest: String,
    identity: String,
}

impl<'a> StoreEntry<'a> {
    pub(crate) fn new(store: &'a StoreClient, group: &str, identity: &Identity<'_>) -> Self {
        let plain = format!("allfold/{group}");
        let key = identity.id_digest().map_or_else(|| plain.clone(), |id| format!("{plain}@{id}"));
        Self { store, key, latest: format!("{plain}@latest"), plain, identity: identity.text() }
    }

    pub(crate) async fn read(&self, deadline: Instant) -> Result<Option<PublishedAddress>> {
        self.read_key(&self.key, deadline).await
    }

    /// A value that is no address counts as none: rank 0 will overwrite it.
    async fn read_key(&self, key: &str, deadline: Instant) -> Result<Option<PublishedAddress>> {
        Ok(self.store.get(key, deadline).await?.as_deref().and_then(PublishedAddress::decode))
    }

    pub(crate) async fn publish(
        &self,
        published: &PublishedAddress,
        deadline: Instant,
    ) -> Result<()> {
        self.store.set(&self.key, published.encode(), deadline).await?;
        if self.key != self.plain {
            let identity = self.identity.clone().into_bytes();
            let _only_a_hint = self.store.set(&self.latest, identity, deadline).await;
        }
        Ok(())
    }

    /// A job with this name and another id whose rank 0 has been at the store, as errors show it.
    pub(crate) async fn other_job(&self, deadline: Instant) -> Option<String> {
        let latest = self.store.get(&self.latest, deadline).await.ok()?.unwrap_or_default();
        let latest = String::from_utf8_lossy(&latest[..latest.len().min(MAX_IDENTITY_BYTES)]);
        if !latest.is_empty() && !is_one_job(&latest, &self.identity) {
            return Some(latest.replace(char::is_control, " "));
        }
        let has_plain = self.key != self.plain
            && self.read_key(&self.plain, deadline).await.is_ok_and(|it| it.is_some());
        has_plain.then(|| "a job with no id".to_owned())
    }

    /// Waits until another address has replaced `own`.
    pub(super) async fn replaced(&self, own: &PublishedAddress, deadline: Instant) {
        sleep(WATCH_PAUSE).await;
        // An address is known, so start-up can do without a store that fails now.
        while !self.read(deadline).await.is_ok_and(|now| now.is_some_and(|it| it != *own)) {
            sleep(WATCH_PAUSE).await;
        }
    }

    /// Publishes the address again if an earlier attempt replaces it. Returns when any other does.
    pub(crate) async fn keep_published(&self, published: &PublishedAddress, deadline: Instant) {
        let window_ends = Instant::now() + REMOVAL_WINDOW;
        loop {
            sleep(WATCH_PAUSE).await;
            let is_missing = match self.read(deadline).await {
                Ok(Some(other)) if other == *published => false,
                Ok(Some(other)) if other.attempt >= published.attempt => return,
                Ok(Some(_earlier)) => true,
                Ok(None) => Instant::now() < window_ends,
                Err(_) => false,
            };
            if is_missing {
                let _tried_again = self.publish(published, deadline).await;
            }
        }
    }
}
