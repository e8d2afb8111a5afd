//! The back ends that use a job's TCP links only to find each other, and to notice losses.

use std::time::{Duration, Instant};

#[cfg(feature = "ucx")]
use allfold_backend_ucx::{UcxConfig, UcxEndpoint};
use allfold_backend_verbs::VerbsEndpoint;
use allfold_transport_core::{Claim, Error, ErrorKind, Event, Header, Peer, Result, Transport};

use crate::options::{Backend, Settings};

/// How long a probe waits for its frames.
pub const PROBE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long it waits for a link that is interrupted, which may never have worked.
const PROBE_OUTAGE: Duration = Duration::from_secs(2);
/// This many full frames are spread over every rail that a link can have.
const PROBE_FRAMES: usize = 2;

/// A back end that is open, and does not yet know its peers.
pub enum Endpoint {
    /// The ports of verbs.
    Verbs(Box<VerbsEndpoint>),
    /// A worker of UCX.
    #[cfg(feature = "ucx")]
    Ucx(Box<UcxEndpoint>),
}

impl Endpoint {
    /// Opens UCX if that is `backend`, and otherwise verbs.
    pub(crate) fn open(backend: Backend, settings: &Settings) -> Result<Self> {
        Ok(match backend {
            #[cfg(feature = "ucx")]
            Backend::Ucx => {
                let mut config = UcxConfig::default();
                config.library.clone_from(&settings.ucx_library);
                Self::Ucx(UcxEndpoint::open(&config)?.into())
            }
            #[cfg(not(feature = "ucx"))]
            Backend::Ucx => Err(Error::new(
                ErrorKind::Unavailable,
                "the ucx back end needs allfold's cargo feature `ucx`",
            ))?,
            _ => Self::Verbs(VerbsEndpoint::open(&settings.verbs)?.into()),
        })
    }

    /// Lines about what it found and chose.
    pub fn describe(&self) -> Vec<String> {
        match self {
            Self::Verbs(verbs) => verbs.describe(),
            #[cfg(feature = "ucx")]
            Self::Ucx(ucx) => ucx.describe(),
        }
    }

    /// The capabilities that its peers must know of.
    pub fn capabilities(&self) -> u64 {
        match self {
            Self::Verbs(verbs) => verbs.capabilities(),
            #[cfg(feature = "ucx")]
            Self::Ucx(ucx) => ucx.capabilities(),
        }
    }

    /// Becomes the transport of rank `me`, given every rank's capabilities.
    pub fn into_transport(
        self,
        me: Peer,
        capabilities: &[u64],
        tcp: Box<dyn Transport>,
    ) -> Result<Box<dyn Transport>> {
        Ok(match self {
            Self::Verbs(verbs) => Box::new(verbs.into_transport(me, capabilities, tcp)?),
            #[cfg(feature = "ucx")]
            Self::Ucx(ucx) => Box::new(ucx.into_transport(me, capabilities, tcp)?),
        })
    }
}

/// What this machine has for `backend`, and what would be chosen.
pub fn describe(backend: Backend, settings: &Settings) -> Vec<String> {
    match backend {
        Backend::Verbs | Backend::Ucx => {
            Endpoint::open(backend, settings).map(|it| it.describe()).unwrap_or_default()
        }
        _ => Vec::new(),
    }
}

/// Passes frames to the next rank. NICs that are up may still have no network between them.
pub(crate) fn probe(transport: &mut dyn Transport, rank: usize, ranks: usize) -> Result<()> {
    let [next, previous] = [rank + 1, rank + ranks - 1].map(|it| Peer((it % ranks) as u32));
    let (give_up, mut events) = (Instant::now() + PROBE_TIMEOUT, Vec::new());
    let (len, mut sent, mut received) = (transport.link(next).max_payload, 0, 0);
    let mut outages: Vec<(Peer, String, Instant)> = Vec::new();
    let cause = loop {
        if sent < PROBE_FRAMES && transport.claim(next, len, Claim::Fresh).is_some() {
            transport.commit(next, &Header::default());
            sent += 1;
        }
        if received < PROBE_FRAMES && transport.peek(previous, 0).is_some() {
            transport.release(previous);
            received += 1;
        }
        if sent + received == 2 * PROBE_FRAMES && transport.is_drained() {
            return Ok(());
        }
        transport.poll(&mut events);
        let now = Instant::now();
        for event in events.drain(..) {
            match event {
                Event::Lost { peer, cause, .. } => outages.push((peer, cause, now)),
                Event::Interrupted { peer, cause, .. } => {
                    outages.push((peer, cause, give_up.min(now + PROBE_OUTAGE)));
                }
                Event::Resumed(peer) => outages.retain(|it| it.0 != peer),
                Event::Notice(text) => tracing::warn!("rank {rank}: {text}"),
                _ => {}
            }
        }
        if let Some((peer, cause, _)) = outages.iter().find(|it| now >= it.2) {
            break format!("the link to rank {} failed: {cause}", peer.0);
        }
        if now >= give_up {
            break format!(
                "ranks {} and {} did not both answer in {PROBE_TIMEOUT:?}",
                previous.0, next.0
            );
        }
        std::thread::sleep(Duration::from_micros(200));
    };
    Err(Error::new(ErrorKind::Unavailable, cause))
}
