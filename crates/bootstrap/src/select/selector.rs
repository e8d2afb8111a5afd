//! Chooses and connects the back ends, in steps that succeed on every rank or fail on every rank.

use allfold_backend_shm::ShmAddress;
use allfold_transport_core::{
    Error, ErrorKind, JobKey, Peer, Result, Transport, witnesses, wording,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::Instant;

use super::Joined;
use super::backends::{Backends, CONNECT_TIMEOUT, Connected};
use super::layout::Layout;
use super::no_links::NoLinks;
use super::peer_info::PeerInfo;
use crate::net::interfaces::{AddressBook, Scope};
use crate::options::{Backend, Settings};
use crate::rendezvous::{Rendezvous, all_gather};
use crate::router::Router;
use crate::support::wire::WireError;

/// Connects one rank, given what all `peers` have said of themselves.
pub(crate) async fn select_transport(
    rendezvous: &mut dyn Rendezvous,
    backends: &impl Backends,
    rank: usize,
    settings: &Settings,
    peers: Vec<PeerInfo>,
) -> Result<Joined> {
    let layout = &Layout::new(&peers)?;
    let key = JobKey::derive(&[b"job", &rendezvous.key().0, &peers[0].salt]);
    let mut selector =
        Selector { rendezvous, backends, rank, settings, peers: &peers, layout, key };
    let (transport, backend) = selector.connect().await?;

    let (Settings { name, log, .. }, size, hosts) = (settings, peers.len(), layout.hosts());
    if rank == 0 {
        log.info(format_args!("group {name:?} uses {backend}: size {size}, hosts {hosts}"));
    }
    let neighbours = layout.neighbours(rank);
    let has_shm = backend.starts_with("shm");
    Ok(Joined {
        rank,
        transport,
        backend,
        key,
        oversubscribed: layout.oversubscribed[layout.host_of[rank] as usize],
        any_oversubscribed: layout.oversubscribed.contains(&true),
        // Which cores share a cache is unknown, but a neighbour is likely to.
        cache_bytes: peers[neighbours[0]].host.cache_bytes.try_into().unwrap_or(usize::MAX)
            / neighbours.len().min(2),
        node_of: if has_shm { layout.host_of.clone() } else { (0..size as u32).collect() },
        members: peers.into_iter().map(|info| info.process).collect(),
    })
}

/// How a step ended, as all ranks know it. A failed rendezvous is the `Result` around this one.
type Agreed<T> = Result<T>;

struct Selector<'a, B> {
    rendezvous: &'a mut dyn Rendezvous,
    backends: &'a B,
    rank: usize,
    settings: &'a Settings,
    peers: &'a [PeerInfo],
    layout: &'a Layout,
    key: JobKey,
}

impl<B: Backends> Selector<'_, B> {
    async fn connect(&mut self) -> Result<(Box<dyn Transport>, &'static str)> {
        let (size, hosts, wanted) = (self.peers.len(), self.layout.hosts(), self.settings.backend);
        if size == 1 {
            if matches!(wanted, Backend::Verbs | Backend::Ucx) {
                self.backends.open_rdma(wanted).await?;
            }
            let name = if wanted == Backend::Auto { Backend::Shm } else { wanted }.name();
            return Ok((Box::new(NoLinks(name)), name));
        }
        if wanted == Backend::Shm && hosts > 1 {
            return Err(self.too_many_hosts());
        }
        let mut shm = None;
        if matches!(wanted, Backend::Auto | Backend::Shm) && hosts < size {
            match self.connect_shm().await? {
                Ok(transport) if hosts == 1 => return Ok((transport, "shm")),
                Ok(transport) => shm = Some(transport),
                Err(error) if wanted == Backend::Shm => return Err(error),
                Err(error) => self.warn("the network within hosts too, which is slower", &error),
            }
        }
        let others = self.layout.neighbours(self.rank).into_iter().filter(|&it| it != self.rank);
        let local: Box<[_]> = others.map(|rank| Peer(rank as u32)).collect();
        let is_remote = |peer: &Peer| shm.is_none() || !local.contains(peer);
        let witnesses = Vec::from_iter(witnesses(Peer(self.rank as u32), size).filter(is_remote));
        let (network, between_hosts) = self.connect_network(&witnesses).await?;
        let backend = match (shm.is_some(), between_hosts) {
            (false, _) => between_hosts.name(),
            (true, Backend::Verbs) => "shm+verbs",
            (true, _) => "shm+tcp",
        };
        let transport = match shm.filter(|_| !local.is_empty()) {
            Some(shm) => network.and_then(|it| Ok(Box::new(Router::new(shm, it, local)?) as _)),
            None => network,
        };
        Ok((self.confirm(transport).await??, backend))
    }

    /// The transport is connected on this rank alone, and is yet to be confirmed.
    async fn connect_network(&mut self, witnesses: &[Peer]) -> Result<(Connected, Backend)> {
        let wanted = self.settings.backend;
        if matches!(wanted, Backend::Verbs | Backend::Ucx) {
            let opened = self.backends.open_rdma(wanted).await;
            let agreed = self.agree(opened).await??;
            return Ok((self.connect_rdma(agreed, witnesses).await?, wanted));
        }
        if wanted == Backend::Auto && self.layout.hosts() > 1 {
            let opened = self.backends.open_rdma(Backend::Verbs).await;
            let has_verbs = opened.is_ok();
            match self.try_verbs(opened, witnesses).await? {
                Ok(verbs) => return Ok((Ok(verbs), Backend::Verbs)),
                Err(error) if has_verbs => {
                    self.warn("TCP between hosts, which is slower than verbs", &error)
                }
                Err(_) => {}
            }
        }
        Ok((self.connect_tcp(witnesses).await?, Backend::Tcp))
    }

    async fn try_verbs(
        &mut self,
        opened: Result<(B::Rdma, u64)>,
        witnesses: &[Peer],
    ) -> Result<Agreed<Box<dyn Transport>>> {
        let connected = match self.agree(opened).await? {
            Ok(agreed) => self.connect_rdma(agreed, witnesses).await?,
            Err(error) => return Ok(Err(error)),
        };
        match self.confirm(connected).await? {
            Ok(verbs) => self.confirm(self.backends.probe(verbs, self.peers.len()).await).await,
            failed => Ok(failed),
        }
    }

    async fn connect_rdma(
        &mut self,
        (own, peers): (B::Rdma, Vec<u64>),
        witnesses: &[Peer],
    ) -> Result<Connected> {
        Ok(self
            .connect_tcp(witnesses)
            .await?
            .and_then(|tcp| self.backends.connect_rdma(own, &peers, tcp)))
    }

    async fn connect_shm(&mut self) -> Result<Agreed<Box<dyn Transport>>> {
        let (own, addresses) = match self.agree(self.backends.open_shm()).await? {
            Ok(agreed) => agreed,
            Err(error) => return Ok(Err(error)),
        };
        let entry = |rank: usize| (Peer(rank as u32), ShmAddress(addresses[rank]));
        let local = self.layout.neighbours(self.rank).into_iter().map(entry).collect();
        self.confirm(self.backends.connect_shm(own, local, self.key).await).await
    }

    async fn connect_tcp(&mut self, witnesses: &[Peer]) -> Result<Connected> {
        let is_local = self.layout.hosts() == 1 || self.peers.iter().all(|info| info.local);
        let scope = match self.rendezvous.scope() {
            _ if is_local => Scope::ThisMachine,
            Scope::ThisMachine => Scope::Network { from: None },
            network => network,
        };
        let (own, peers) = self.agree(self.backends.open_tcp(scope)).await??;
        let book =
            AddressBook { me: self.rank, scope, peers, host_of: self.layout.host_of.clone() };
        Ok(self.backends.connect_tcp(own, book, self.key, witnesses.to_vec()).await)
    }

    /// All-gathers the second part of each rank's `outcome`, or gives every rank the same error.
    async fn agree<T, Shared: Serialize + DeserializeOwned + Clone>(
        &mut self,
        outcome: Result<(T, Shared)>,
    ) -> Result<Agreed<(T, Vec<Shared>)>> {
        // A rank that failed at once waits here while the others give up on it.
        let deadline =
            Instant::now() + self.settings.timeout + self.settings.timeout.min(CONNECT_TIMEOUT);
        let entry = outcome.as_ref().map(|(_, shared)| shared.clone()).map_err(WireError::from);
        let outcomes = all_gather(self.rendezvous, &entry, deadline).await?;

        let errors = outcomes.iter().enumerate();
        let errors = errors.filter_map(|(rank, it)| Some((rank, Error::from(it.clone().err()?))));
        // An error that blames a peer is only the consequence of that peer's own.
        if let Some((rank, cause)) = errors.min_by_key(|(_, error)| !error.blamed().is_empty()) {
            // Only the rank that failed has the error's source.
            let own = outcome.err().filter(|own| rank == self.rank && own.kind() == cause.kind());
            let place = format!("on rank {rank} ({})", self.peers[rank].process);
            return Ok(Err(own.unwrap_or(cause).within(place).blaming([rank])));
        }
        Ok(outcome.map(|(own, _)| (own, outcomes.into_iter().flatten().collect())))
    }

    /// Succeeds only if `outcome` has on every rank.
    async fn confirm(&mut self, outcome: Connected) -> Result<Agreed<Box<dyn Transport>>> {
        Ok(self.agree(outcome.map(|own| (own, ()))).await?.map(|(own, _)| own))
    }

    fn warn(&self, fallback: &str, cause: &Error) {
        if self.rank == 0 {
            let name = &self.settings.name;
            self.settings.log.warn(format_args!("group {name:?} uses {fallback}: {cause}"));
        }
    }

    fn too_many_hosts(&self) -> Error {
        let hosts = self.layout.host_of.iter().enumerate();
        let away: Vec<_> = hosts.filter(|&(_, &host)| host != 0).map(|(rank, _)| rank).collect();
        let message = format!(
            "the shm back end needs all ranks on one host and in one network namespace, but rank 0 \
             ({}) cannot share memory with {}; use auto or tcp",
            self.peers[0].process,
            wording::ranks(&away),
        );
        Error::new(ErrorKind::Unavailable, message)
    }
}
