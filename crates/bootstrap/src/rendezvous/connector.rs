//! Gets a process registered with rank 0's server, which rank 0 must first start.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use allfold_transport_core::{Error, ErrorKind, JobKey, Result, WIRE_VERSION, host};
use tokio::io::AsyncWriteExt;
use tokio::sync::oneshot;
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::client::{ANSWER_TIMEOUT, Client, ClientError};
use super::dial::{FOREIGN, STAGGER, dial};
use super::membership::MembershipTable;
use super::message::{
    Challenge, Hello, Keys, Message, Prover, Registration, SAME_TOKEN, hello_frame,
};
use super::process::Process;
use super::published::{PublishedAddress, StoreEntry};
use super::server::serve;
use crate::launcher::identity::Identity;
use crate::launcher::job::Job;
use crate::net::address::Address;
use crate::net::interfaces::ListenAddresses;
use crate::net::socket::{Connection, Listener, Sockets};
use crate::options::{Settings, Token};
use crate::support::error::failure;

const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
const WARN_AFTER: Duration = Duration::from_secs(30);
/// When a rank first looks whether its store serves another job. Each later pause is as long as its
/// wait so far.
const FIRST_LOOK: Duration = Duration::from_millis(500);
/// Until then, its own rank 0 is likely to be on its way.
const WARN_OF_OTHER_JOB_AFTER: Duration = Duration::from_secs(3);

/// Where a rank learns the address of rank 0.
pub(crate) enum Locator<'a> {
    Address(&'a Address),
    StoreEntry(&'a StoreEntry<'a>),
    PublishedAddress(&'a PublishedAddress),
}

impl fmt::Display for Locator<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => write!(f, "at {address}"),
            Self::StoreEntry(entry) => write!(f, "through the store's key {:?}", entry.key),
            Self::PublishedAddress(published) => write!(f, "at {}", published.listening),
        }
    }
}

pub(crate) struct Connector<'a> {
    sockets: Arc<dyn Sockets>,
    registration: Registration,
    token: Token,
    has_default_token: bool,
    settings: &'a Settings,
    deadline: Instant,
}

impl<'a> Connector<'a> {
    pub(crate) fn new(
        job: &Job,
        (identity, token): (&Identity<'_>, Token),
        (process, sockets): (Process, Arc<dyn Sockets>),
        settings: &'a Settings,
        deadline: Instant,
    ) -> Self {
        let (rank, size, attempt) = (job.rank, job.size, settings.attempt);
        let registration = Registration { rank, size, attempt, process, job: identity.text() };
        let has_default_token = job.has_default_token(settings);
        Self { sockets, registration, token, has_default_token, settings, deadline }
    }

    /// Listens on a free port: on loopback alone if the job `is_local`, or was told to use that.
    /// If there is an `earlier` address, it listens at that one again.
    pub(crate) fn listen(
        &self,
        is_local: bool,
        earlier: Option<&PublishedAddress>,
    ) -> Result<(Box<dyn Listener>, PublishedAddress)> {
        let interface = self.settings.interface.as_deref();
        let is_local = is_local || interface == Some("lo");
        let only = is_local.then_some(Ipv4Addr::LOCALHOST.into());
        let port = earlier.map_or(0, |it| it.listening.port);
        let (listener, port) = self.sockets.listen(only, port).map_err(|error| {
            Error::from_source(ErrorKind::Startup, "cannot listen for the other ranks", error)
        })?;
        let listening = match earlier {
            Some(earlier) => return Ok((listener, earlier.clone())),
            None if is_local => ListenAddresses::loopback(port),
            None => ListenAddresses::of_host(interface, port)?,
        };
        let (attempt, secret) = (self.settings.attempt, JobKey::random().0);
        Ok((listener, PublishedAddress { attempt, secret, host: host::identity(), listening }))
    }

    /// Starts the server at a published address, and registers with it. The sender tells the server
    /// that another rank 0 has taken over the store.
    pub(crate) async fn serve(
        &self,
        listener: Box<dyn Listener>,
        published: &PublishedAddress,
    ) -> Result<(Client, oneshot::Sender<()>)> {
        self.start_server(listener, &published.addresses(), self.keys(&published.secret)).await
    }

    /// Starts a server for the ranks of another job, which has `size` ranks and no token.
    pub(super) fn serve_for(
        &self,
        listener: Box<dyn Listener>,
        published: &PublishedAddress,
        size: u32,
    ) {
        let job = Identity::OF_GROWTH.text();
        let table =
            MembershipTable::new(&Registration { size, job, ..self.registration.clone() }, false);
        let keys = Keys::new(&Token::default(), &published.secret);
        spawn_local(serve(listener, table, keys, oneshot::channel().1, self.settings.log));
    }

    /// Starts the server at the address that the job was given, and registers with it.
    pub(crate) async fn serve_at(&self, address: &Address) -> Result<Client> {
        let own = [(address.loopback().unwrap_or(Ipv4Addr::LOCALHOST.into()), address.port).into()];
        let (keys, give_up_at) =
            (self.keys(&address.job), self.deadline.min(Instant::now() + ANSWER_TIMEOUT));
        let error = loop {
            let error = match self.sockets.listen(address.loopback(), address.port) {
                Ok((listener, _)) => {
                    return Ok(self.start_server(listener, &own, keys).await?.0.at(address));
                }
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => error,
                Err(error) => break error,
            };
            // If another rank 0 holds the port, registering there tells its whole job. One of an
            // earlier attempt then hangs up, and frees the port.
            match timeout_at(give_up_at, self.connect(&own, keys)).await {
                Ok(Ok(client)) => return Ok(client),
                Ok(Err(ClientError::Fatal(refusal))) if !refusal.blamed().is_empty() => {
                    return Err(refusal);
                }
                Ok(Err(ClientError::Io(_))) if Instant::now() < give_up_at => sleep(STAGGER).await,
                _ => break error,
            }
        };
        let message = format!(
            "cannot serve the job at {address}: {error}. \
             Choose a free port with MASTER_PORT or Options::address."
        );
        Err(failure(message).with_source(error))
    }

    async fn start_server(
        &self,
        listener: Box<dyn Listener>,
        own: &[SocketAddr],
        keys: Keys,
    ) -> Result<(Client, oneshot::Sender<()>)> {
        let (supersede, superseded) = oneshot::channel();
        let table = MembershipTable::new(&self.registration, self.has_default_token);
        let server = Some(spawn_local(serve(listener, table, keys, superseded, self.settings.log)));
        let give_up_at = self.deadline.max(Instant::now() + ANSWER_TIMEOUT);
        match timeout_at(give_up_at, self.connect(own, keys)).await {
            Ok(Ok(mut client)) => {
                client.server = server;
                Ok((client, supersede))
            }
            Ok(Err(ClientError::Io(error))) => {
                Err(Error::from_source(ErrorKind::Startup, "cannot serve the job", error))
            }
            Ok(Err(ClientError::Fatal(error))) => Err(error),
            Err(_elapsed) => Err(failure(
                "cannot serve the job: rank 0 could not accept its own connection before the \
                 timeout. It needs a descriptor for each rank, so check `ulimit -n`.",
            )),
        }
    }

    /// Registers with rank 0, and tries until the deadline if that has not appeared.
    pub(crate) async fn seek(&self, locator: &Locator<'_>) -> Result<Client> {
        let (deadline, log) = (self.deadline, self.settings.log);
        let (who, whom, check) = match self.settings.is_newcomer {
            true => ("a newcomer".to_owned(), "a growing group's rank 0", "the job calls grow"),
            false => (format!("rank {}", self.registration.rank), "rank 0", "it is running"),
        };
        let started = Instant::now();
        let (mut has_warned, mut look_after, mut other_job) = (false, FIRST_LOOK, None);
        let mut pause = FIRST_PAUSE;
        let mut cause = "it does not answer".to_owned();
        while let Ok(outcome) = timeout_at(deadline, self.try_once(locator)).await {
            match outcome {
                Ok(client) => {
                    let (at, from) = (client.connection.remote, client.connection.local.ip());
                    log.info(format_args!("{who} reached rank 0 at {at} from {from}"));
                    return Ok(client);
                }
                Err(ClientError::Fatal(error)) => return Err(error),
                Err(ClientError::Io(error)) => cause = error.to_string(),
            }
            let waited = started.elapsed();
            if let Locator::StoreEntry(entry) = locator
                && waited >= look_after
            {
                look_after = 2 * waited;
                other_job = entry.other_job(deadline).await.or(other_job);
            }
            if let Some(theirs) = &other_job {
                cause += &format!(
                    ". This process belongs to {}, and the store has rank 0 of {theirs}. If they \
                     are one job, give all its ranks the same ALLFOLD_JOB_ID",
                    self.registration.job
                );
            }
            let timeout = if other_job.is_some() { WARN_OF_OTHER_JOB_AFTER } else { WARN_AFTER };
            if waited >= timeout && !std::mem::replace(&mut has_warned, true) {
                log.warn(format_args!("{who} still waits for {whom} {locator}: {cause}"));
            }
            sleep_until(deadline.min(Instant::now() + pause)).await;
            if deadline <= Instant::now() {
                break;
            }
            pause = LONGEST_PAUSE.min(pause + pause / 2);
        }
        Err(failure(format!(
            "{whom} was not found {locator} before the timeout: {cause}. \
             Check that {check}, and that every rank has the same address or store, name and \
             job id."
        ))
        .blaming([0]))
    }

    async fn try_once(&self, locator: &Locator<'_>) -> Result<Client, ClientError> {
        // The caller keeps the deadline, and knows more about why it passed.
        let deadline = self.deadline + ANSWER_TIMEOUT;
        let published = match locator {
            // Looked up anew each time: in a cluster a name may appear only when rank 0 does.
            Locator::Address(at) => {
                return Ok(self.connect(&at.resolve().await?, self.keys(&at.job)).await?.at(at));
            }
            Locator::PublishedAddress(published) => (*published).clone(),
            Locator::StoreEntry(entry) => {
                let published = entry.read(deadline).await.map_err(ClientError::Fatal)?;
                published.ok_or_else(|| io::Error::other("it has not set the key"))?
            }
        };
        let (addresses, keys) = (published.addresses(), self.keys(&published.secret));
        let dialled = dial(&self.sockets, &addresses, keys);
        let Locator::StoreEntry(entry) = locator else {
            return self.register(dialled.await?, keys).await;
        };
        // The address may be that of a rank 0 which is frozen, or whose host is gone.
        let opened = tokio::select! {
            biased;
            opened = dialled => opened?,
            () = entry.replaced(&published, deadline) => Err(io::Error::other("it moved"))?,
        };
        self.register(opened, keys).await
    }

    /// Registers at a port where no other program should be.
    async fn connect(&self, addresses: &[SocketAddr], keys: Keys) -> Result<Client, ClientError> {
        match dial(&self.sockets, addresses, keys).await {
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                Err(ClientError::Fatal(failure(error.to_string())))
            }
            opened => self.register(opened?, keys).await,
        }
    }

    async fn register(
        &self,
        (mut connection, their_hello): (Connection, Hello),
        Keys { key, .. }: Keys,
    ) -> Result<Client, ClientError> {
        let (address, client_nonce) = (connection.remote, JobKey::random().0);
        let give_up =
            |why: &str| Err(ClientError::Fatal(failure(format!("the process at {address} {why}"))));
        let hello = hello_frame(&client_nonce);
        let server_nonce = match their_hello {
            Ok(nonce) => nonce,
            Err(other) => {
                // Lets rank 0 name the versions too.
                let _closed = connection.stream.write_all(&hello).await;
                return give_up(&format!(
                    "speaks wire version {other}, and this rank speaks {WIRE_VERSION}. \
                     Install the same allfold on every host."
                ));
            }
        };
        let challenge = Challenge { key, server_nonce, client_nonce };
        let request = if self.settings.is_newcomer { Message::Apply } else { Message::Register };
        let request = request(challenge.prove(Prover::Client), self.registration.clone());
        connection.send_on_drop = Some(Message::Cancel.frame());
        connection.stream.write_all(&[hello, request.frame()].concat()).await?;
        match Message::receive(&mut connection.stream).await? {
            Message::Accepted(proof) if challenge.verify(Prover::Server, &proof) => {
                Ok(Client::new(connection, self.registration.size, key))
            }
            Message::Accepted(_) | Message::Refused => give_up(&format!(
                "has a different token. If it is this job's rank 0, {SAME_TOKEN}."
            )),
            Message::Cancel => Err(io::Error::other("it was cancelled").into()),
            Message::Failed(error) => Err(ClientError::Fatal(error.into())),
            _ => give_up(FOREIGN),
        }
    }

    pub(super) fn registration(&self) -> &Registration {
        &self.registration
    }

    pub(super) fn keys(&self, secret: &[u8]) -> Keys {
        Keys::new(&self.token, secret)
    }
}
