//! Starts one of a job's several processes: it finds or becomes rank 0's server, waits there for
//! the other ranks, and selects a transport with them.

use std::future::pending;
use std::sync::Arc;

use allfold_transport_core::{Peer, Result};
use tokio::time::Instant;

use crate::launcher::identity::Identity;
use crate::launcher::job::{Job, RendezvousMethod};
use crate::launcher::pmix;
use crate::net::address::Address;
use crate::net::socket::Tcp;
use crate::options::Settings;
use crate::rendezvous::{Broadcast, Client, Connector, Locator, StoreEntry};
use crate::select::Joined;
use crate::select::backends::{Backends, System};
use crate::select::peer_info::PeerInfo;
use crate::select::selector::select_transport;
use crate::store::StoreClient;

pub(super) async fn join(job: &Job, settings: &Settings, deadline: Instant) -> Result<Joined> {
    let token = job.token(settings).await?;
    let (identity, info) = (Identity::new(job, settings), PeerInfo::probe(settings));
    let (sockets, backends) = (Arc::new(Tcp), System { me: Peer(job.rank), settings });
    let process = info.process.clone();
    let connector = Connector::new(job, (&identity, token), (process, sockets), settings, deadline);
    let startup = Startup { job, identity, connector, info, backends, settings, deadline };

    if let Some((store, prefix)) = job.method.store() {
        let log = settings.log;
        let store = StoreClient::open(store, move |it| log.warn(it)).await?;
        return startup.by_store(store, prefix).await;
    }
    match &job.method {
        RendezvousMethod::Address(address) => startup.by_address(address).await,
        RendezvousMethod::Pmi(endpoint) => {
            let endpoint = endpoint.clone();
            startup.by_launcher(move |own| endpoint.broadcast(own, deadline.into())).await
        }
        _pmix => startup.by_launcher(move |own| pmix::broadcast(own, deadline.into())).await,
    }
}

/// One process's start-up. It touches the machine only through its `connector` and `backends`.
pub(super) struct Startup<'a, B> {
    pub(super) job: &'a Job,
    pub(super) identity: Identity<'a>,
    pub(super) connector: Connector<'a>,
    pub(super) info: PeerInfo,
    pub(super) backends: B,
    pub(super) settings: &'a Settings,
    pub(super) deadline: Instant,
}

/// A client whose wait for the other ranks has ended, and how.
type Gathered = (Client, Result<Vec<PeerInfo>>);

impl<B: Backends> Startup<'_, B> {
    pub(super) async fn by_address(&self, address: &Address) -> Result<Joined> {
        let gathered = match self.job.rank {
            0 => self.gather(self.connector.serve_at(address).await?).await,
            _ => self.find_rank_0(Locator::Address(address)).await?,
        };
        self.select(gathered).await
    }

    pub(super) async fn by_store(&self, store: StoreClient, prefix: &str) -> Result<Joined> {
        let Settings { name, log, .. } = self.settings;
        let entry = StoreEntry::new(&store, &format!("{prefix}{name}"), &self.identity);
        if self.job.rank != 0 {
            return self.select(self.find_rank_0(Locator::StoreEntry(&entry)).await?).await;
        }
        let (listener, published) = self.connector.listen(self.job.is_local, None)?;
        let (client, supersede) = self.connector.serve(listener, &published).await?;
        entry.publish(&published, self.deadline).await?;
        let watch = async {
            entry.keep_published(&published, self.deadline).await;
            let _has_all_its_ranks = supersede.send(());
            pending().await
        };
        let joined = tokio::select! {
            biased;
            joined = async { self.select(self.gather(client).await).await } => joined,
            never = watch => never,
        };
        let key = entry.key;
        if !store.close().await {
            log.warn(format_args!("cannot remove {key:?} from the store, which does not answer"));
        }
        joined
    }

    async fn by_launcher(
        &self,
        call: impl FnOnce(Option<&[u8]>) -> Result<Vec<u8>> + Send + 'static,
    ) -> Result<Joined> {
        let mut broadcast = Broadcast::resume();
        let gathered = async {
            if self.job.rank != 0 {
                let published = broadcast.run(None, call, self.deadline).await?;
                return self.find_rank_0(Locator::PublishedAddress(&published)).await;
            }
            let (listener, own) =
                self.connector.listen(self.job.is_local, broadcast.announced())?;
            let published = broadcast.run(Some(own), call, self.deadline).await?;
            Ok(self.gather(self.connector.serve(listener, &published).await?.0).await)
        };
        let gathered = gathered.await;
        broadcast.end();
        self.select(gathered?).await
    }

    /// If rank 0's start-up is cancelled, this waits for its next.
    async fn find_rank_0(&self, locator: Locator<'_>) -> Result<Gathered> {
        loop {
            let gathered = self.gather(self.connector.seek(&locator).await?).await;
            if !gathered.0.is_cancelled {
                return Ok(gathered);
            }
        }
    }

    async fn gather(&self, mut client: Client) -> Gathered {
        let peers = self.info.exchange(&mut client, self.job.rank as usize, self.deadline).await;
        (client, peers)
    }

    async fn select(&self, (mut client, peers): Gathered) -> Result<Joined> {
        let (rank, Self { backends, settings, .. }) = (self.job.rank as usize, self);
        let joined =
            async { select_transport(&mut client, backends, rank, settings, peers?).await };
        let joined = joined.await;
        client.close().await;
        joined
    }
}
