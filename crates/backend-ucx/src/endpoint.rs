//! A rank's worker, which exists before the ranks have agreed on anything.

use std::path::PathBuf;
use std::time::Duration;

use allfold_transport_core::{Error, ErrorKind, LinkFacts, Peer, Reach, Result, Transport};

use crate::UcxTransport;
use crate::context::Context;
use crate::library::Library;
use crate::link::WINDOW;
use crate::parcel::MAX_PAYLOAD;
use crate::worker::Worker;

// The bits of an offer. The job has what every rank offers.
const HAS_ATOMICS: u64 = 1;
const HAS_RDMA: u64 = 2;

/// How to find UCX. Its own `UCX_*` variables say how to use it.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct UcxConfig {
    /// The path of `libucp.so.0`. Without one, the dynamic linker looks for it.
    pub library: Option<PathBuf>,
}

/// A rank's UCP worker, with its transports open.
pub struct UcxEndpoint(Worker);

impl UcxEndpoint {
    /// Loads UCX, which then stays loaded, and opens the transports that it finds.
    pub fn open(config: &UcxConfig) -> Result<Self> {
        let library = Library::load(config.library.as_deref())?;
        Worker::new(Context::open(library)?).map(Self)
    }

    /// Lines that give UCX's version and path, and its transports.
    pub fn describe(&self) -> Vec<String> {
        let context = &self.0.context;
        vec![context.library.describe(), format!("transports: {}", context.transports.join(", "))]
    }

    /// What every rank must be told of this one.
    pub fn offer(&self) -> u64 {
        let bit = |bit, is_set| if is_set { bit } else { 0 };
        bit(HAS_ATOMICS, self.0.context.has_atomics()) | bit(HAS_RDMA, self.0.context.has_rdma())
    }

    /// Becomes the transport of rank `me`, given every rank's offer.
    ///
    /// `side` must reach every other rank, have a descriptor, and admit only ranks of this job.
    pub fn into_transport(
        self,
        me: Peer,
        offers: &[u64],
        side: Box<dyn Transport>,
    ) -> Result<UcxTransport> {
        if me.index() >= offers.len() {
            let message = format!("a job of {} ranks has no rank {}", offers.len(), me.0);
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        let agreed = offers.iter().fold(u64::MAX, |all, offer| all & offer);
        let mut facts = LinkFacts::new("ucx", MAX_PAYLOAD);
        facts.frames_in_flight = usize::from(WINDOW / 4);
        // UCX does not say when it serves an access in software.
        facts.reach = Reach::Polled;
        facts.has_atomics = agreed & HAS_ATOMICS != 0;
        if agreed & HAS_RDMA != 0 {
            facts.latency = Duration::from_micros(2);
            facts.overhead = Duration::from_nanos(200);
            facts.bytes_per_second = 10e9;
        }
        UcxTransport::new(self.0, me, offers.len(), facts, side)
    }
}
