//! What transport selection asks of the back ends, behind a trait so that tests can simulate them.

use std::time::Duration;

use allfold_backend_shm::{ShmAddress, ShmEndpoint};
use allfold_backend_tcp::TcpEndpoint;
use allfold_transport_core::{JobKey, Peer, Result, Transport};
use async_trait::async_trait;

use super::rdma::Endpoint;
use super::{rdma, witnesses};
use crate::net::interfaces;
use crate::net::interfaces::{AddressBook, ListenAddresses, Scope};
use crate::options::{Backend, Settings};
use crate::support::blocking::{BlockingCall, ask};

pub(crate) type Connected = Result<Box<dyn Transport>>;

/// All ranks are present by then, so a longer wait means that one of them has failed.
pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

/// One rank's back ends. Each is first opened, which gives an endpoint and what its peers must
/// know of it, and then connected with what they have said.
#[async_trait]
pub(crate) trait Backends: Sync {
    type Shm: Send;
    type Tcp: Send;
    type Rdma: Send;

    fn open_shm(&self) -> Result<(Self::Shm, [u8; 16])>;
    async fn connect_shm(
        &self,
        own: Self::Shm,
        local: Vec<(Peer, ShmAddress)>,
        key: JobKey,
    ) -> Connected;
    fn open_tcp(&self, scope: Scope) -> Result<(Self::Tcp, ListenAddresses)>;
    /// Returns once the links to `witnesses` are up. The others connect at their first use.
    async fn connect_tcp(
        &self,
        own: Self::Tcp,
        book: AddressBook,
        key: JobKey,
        witnesses: Vec<Peer>,
    ) -> Connected;
    async fn open_rdma(&self, backend: Backend) -> Result<(Self::Rdma, u64)>;
    /// `peers` has the capabilities of every rank's endpoint.
    fn connect_rdma(&self, own: Self::Rdma, peers: &[u64], tcp: Box<dyn Transport>) -> Connected;
    /// Checks that frames pass between the job's `ranks`.
    async fn probe(&self, transport: Box<dyn Transport>, ranks: usize) -> Connected;
}

/// The real back ends. What blocks runs on another thread, since rank 0 must go on serving.
pub(crate) struct System<'a> {
    pub(crate) me: Peer,
    pub(crate) settings: &'a Settings,
}

#[async_trait]
impl Backends for System<'_> {
    type Shm = ShmEndpoint;
    type Tcp = TcpEndpoint;
    type Rdma = Endpoint;

    fn open_shm(&self) -> Result<(ShmEndpoint, [u8; 16])> {
        let own = ShmEndpoint::bind()?;
        let ShmAddress(address) = own.address();
        Ok((own, address))
    }

    async fn connect_shm(
        &self,
        own: ShmEndpoint,
        local: Vec<(Peer, ShmAddress)>,
        key: JobKey,
    ) -> Connected {
        let (me, timeout) = (self.me, self.settings.timeout.min(CONNECT_TIMEOUT));
        Ok(Box::new(BlockingCall::start(move || own.connect(me, &local, key, timeout)).await?))
    }

    fn open_tcp(&self, scope: Scope) -> Result<(TcpEndpoint, ListenAddresses)> {
        let (bound, ips) = interfaces::choose(self.settings.interface.as_deref(), scope)?;
        let own = TcpEndpoint::bind(bound)?;
        let port = own.port();
        Ok((own, ListenAddresses { ips, port }))
    }

    async fn connect_tcp(
        &self,
        own: TcpEndpoint,
        book: AddressBook,
        key: JobKey,
        witnesses: Vec<Peer>,
    ) -> Connected {
        let (size, at) = (book.peers.len(), &book.peers[book.me]);
        self.settings.log.info(format_args!("rank {} takes TCP connections at {at}", book.me));
        let addresses = Box::new(move |peer: Peer| book.addresses(peer.index()));
        let mut transport = own.into_transport(self.me, size, key, addresses)?;
        let timeout = self.settings.timeout.min(CONNECT_TIMEOUT);
        let connect =
            move || witnesses::connect(&mut transport, &witnesses, timeout).map(|()| transport);
        Ok(Box::new(BlockingCall::start(connect).await?))
    }

    async fn open_rdma(&self, backend: Backend) -> Result<(Endpoint, u64)> {
        // A vendor's library may wait for ever on a broken driver or file system.
        let (what, settings) =
            (format!("the library of the {backend} back end"), self.settings.clone());
        let own = ask(&what, settings.timeout, move || Endpoint::open(backend, &settings)).await?;
        let capabilities = own.capabilities();
        Ok((own, capabilities))
    }

    fn connect_rdma(&self, own: Endpoint, peers: &[u64], tcp: Box<dyn Transport>) -> Connected {
        for line in own.describe() {
            self.settings.log.info(format_args!("rank {}: {line}", self.me.0));
        }
        own.into_transport(self.me, peers, tcp)
    }

    async fn probe(&self, mut transport: Box<dyn Transport>, ranks: usize) -> Connected {
        let rank = self.me.index();
        BlockingCall::start(move || rdma::probe(&mut *transport, rank, ranks).map(|()| transport))
            .await
    }
}
