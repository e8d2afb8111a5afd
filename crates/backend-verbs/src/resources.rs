//! What all of a rank's links share.

use allfold_transport_core::{Error, ErrorKind, Event, Peer, Result, Ticket};

use crate::ibv::Rights;
use crate::memory::{Pool, Slab};
use crate::rail::Rail;
use crate::ring_pool::RingPool;
use crate::wire::{EAGER_AREA_BYTES, EAGER_BYTES, Key, Message, POOLED_RING_BYTES, SHORT_BYTES};
use crate::{MAX_PAYLOAD, limits};

/// An outgoing buffer has this much room before its payload, for a header and a key.
pub(crate) const HEADROOM: usize = 128;

/// The bytes of a buffer, and the buffers of a slab.
const OUTGOING: &[(usize, usize)] =
    &[(HEADROOM + SHORT_BYTES, 64), (HEADROOM + EAGER_BYTES, 8), (HEADROOM + MAX_PAYLOAD, 2)];
const INCOMING: &[(usize, usize)] = &[(EAGER_BYTES, 8), (MAX_PAYLOAD, 2)];
const EAGER_RINGS: &[(usize, usize)] = &[(EAGER_AREA_BYTES, 16)];

/// What each direction may use to keep more than one long frame in flight on a link.
const BUDGET_BYTES: usize = 32 << 20;
const MAX_POOLED_RINGS: usize = 32;
/// The pools as they start, and the queues of a few links.
const LEAST_BYTES_PER_RAIL: u64 = 2 << 20;

pub(crate) struct Resources {
    pub outgoing: Pool,
    pub incoming: Pool,
    eager_rings: Pool,
    pooled_memory: Slab,
    pub ring_pool: RingPool,
    /// Its first byte takes the reads whose result nobody wants.
    pub sink: Key,
    /// Each of 256 bytes has its offset for its value.
    pub byte_values: Key,
    /// The tickets that have ended since the last poll.
    pub freed: Vec<Ticket>,
    /// What else the next poll reports.
    pub events: Vec<Event>,
    /// What is to be sent out of band, with the rail that each is about.
    pub messages: Vec<(Peer, usize, Message)>,
    pub ranks: usize,
    pub rails: Vec<Rail>,
}

impl Resources {
    pub fn check_memory_limit(rails: usize) -> Result<()> {
        let needed = LEAST_BYTES_PER_RAIL * rails as u64;
        let Some(limit) = limits::lock_limit().filter(|&limit| limit < needed) else {
            return Ok(());
        };
        let message = format!(
            "the memlock limit is {}, and verbs needs at least {needed} bytes, {} for each port: \
             raise it with `ulimit -l unlimited`",
            limits::size(limit),
            limits::size(LEAST_BYTES_PER_RAIL)
        );
        Err(Error::new(ErrorKind::Unavailable, message))
    }

    pub fn new(rails: Vec<Rail>, ranks: usize) -> Result<Self> {
        // Most of a low limit is left for the buffers that links cannot go on without.
        let share = limits::lock_limit().map_or(usize::MAX, |it| it as usize / (8 * rails.len()));
        let budget = BUDGET_BYTES.min(share);
        let ring_pool = MAX_POOLED_RINGS.min(ranks - 1).min(budget / POOLED_RING_BYTES).max(1);
        let mut incoming = Pool::new(&rails, INCOMING, Rights::Destination, budget)?;
        let sink = incoming.demand(&rails, 1)?;
        let mut outgoing = Pool::new(&rails, OUTGOING, Rights::Source, budget)?;
        let byte_values = outgoing.demand(&rails, 256)?;
        // SAFETY: the buffer is ours for good, and long enough.
        unsafe {
            (byte_values.address as *mut [u8; 256]).write(std::array::from_fn(|at| at as u8))
        };
        Ok(Self {
            byte_values: outgoing.local(byte_values),
            outgoing,
            eager_rings: Pool::new(&rails, EAGER_RINGS, Rights::Ring, 0)?,
            pooled_memory: Slab::new(&rails, ring_pool * POOLED_RING_BYTES, Rights::Ring)?,
            ring_pool: RingPool::new(ring_pool),
            sink: incoming.local(sink),
            incoming,
            freed: Vec::with_capacity(256),
            events: Vec::new(),
            messages: Vec::new(),
            ranks,
            rails,
        })
    }

    /// A new link's eager ring, as its peer writes to it.
    pub fn take_eager_ring(&mut self) -> Result<Key> {
        let buffer = self.eager_rings.demand(&self.rails, EAGER_AREA_BYTES)?;
        Ok(self.eager_rings.remote(buffer))
    }

    /// The first pooled ring, as peers write to it. The others follow it.
    pub fn first_pooled_ring(&self) -> Key {
        self.pooled_memory.registration.remote
    }

    pub fn reserved_bytes(&self) -> usize {
        let pools = [&self.outgoing, &self.incoming, &self.eager_rings];
        pools.map(Pool::reserved_bytes).iter().sum::<usize>() + self.pooled_memory.registration.len
    }
}
