//! One queue pair: how it is connected, and the receives that it keeps ready.

use std::io;
use std::net::Ipv6Addr;

use allfold_transport_core::Peer;
use rustix::rand::{GetRandomFlags, getrandom};

use crate::ibv::{Path, QueuePair};
use crate::rail::Rail;
use crate::select::MIN_MESSAGE_BYTES;
use crate::wire::{Address, MAX_IMMEDIATES};
use crate::work::{INLINE_BYTES, RECEIVE, SEND_DEPTH, SendQueue};

/// Used receives are posted again in batches of this many.
const RECEIVE_BATCH: usize = 16;
const RECEIVE_DEPTH: usize = 128;
const _: () = assert!(MAX_IMMEDIATES + RECEIVE_BATCH <= RECEIVE_DEPTH);
const _: () = assert!(INLINE_BYTES < MIN_MESSAGE_BYTES);
const MAX_READS: u8 = 16;
pub(crate) const MIN_MTU: u32 = 256;

/// The peer that a completion's id names, and the number of the send, unless it was a receive.
pub(crate) fn identify(id: u64) -> (Peer, Option<u32>) {
    (Peer((id >> 32) as u32), Some(id as u32).filter(|number| number & RECEIVE == 0))
}

/// Dropping it ends all its accesses to memory.
pub(crate) struct Qp {
    pub pair: QueuePair,
    /// The high half of its completions' ids.
    first_id: u64,
    initial_psn: u32,
    used_receives: usize,
}

impl Qp {
    /// `queue` is the completion queue in which the link has room, or gets it now.
    pub fn new(
        rail: &mut Rail,
        peer: Peer,
        queue: &mut Option<usize>,
        ranks: usize,
    ) -> io::Result<Self> {
        let queue = match *queue {
            Some(queue) => queue,
            None => *queue.insert(rail.reserve_completions(SEND_DEPTH + RECEIVE_DEPTH, ranks)?),
        };
        // Queue pair numbers are used again, and an old connection's packets must not fit this one.
        let mut noise = [0; 4];
        _ = getrandom(&mut noise, GetRandomFlags::NONBLOCK);
        let mut qp = Self {
            pair: rail.queue_pair(queue, [SEND_DEPTH, RECEIVE_DEPTH, INLINE_BYTES])?,
            first_id: u64::from(peer.0) << 32,
            initial_psn: u32::from_ne_bytes(noise) >> 8,
            used_receives: RECEIVE_DEPTH,
        };
        qp.replenish()?;
        Ok(qp)
    }

    pub fn address(&self, Rail { selected, .. }: &Rail) -> Address {
        Address {
            gid: selected.gid.address.octets(),
            queue_pair: self.pair.number(),
            initial_psn: self.initial_psn,
            mtu: selected.mtu,
            lid: selected.port.lid,
            reads_in: selected.port.max_reads_in.min(MAX_READS),
            needs_route: (selected.port.needs_route || !selected.port.is_infiniband).into(),
        }
    }

    pub fn connect(&mut self, rail: &Rail, far: &Address) -> Result<(), String> {
        let (near, selected) = (self.address(rail), &rail.selected);
        let far_gid = Ipv6Addr::from(far.gid);
        let is_routed = near.needs_route | far.needs_route != 0 || near.gid[..8] != far.gid[..8];
        let path = Path {
            port: selected.port.number,
            lid: far.lid,
            route: is_routed.then_some((selected.gid.index, far_gid)),
            mtu: near.mtu.min(far.mtu.max(MIN_MTU)),
            partner: far.queue_pair,
            first_sent: near.initial_psn,
            first_received: far.initial_psn,
            reads_in: near.reads_in,
            reads_out: selected.port.max_reads_out.min(far.reads_in),
            ack_timeout: selected.ack_timeout,
        };
        self.pair.connect(&path).map_err(|error| {
            let (own, far) = (selected.gid, far_gid.to_canonical());
            rail.explain(format_args!("the GID {far} cannot be reached ({error}) from GID {own}"))
        })
    }

    #[inline]
    pub fn use_receive(&mut self) {
        self.used_receives += 1;
    }

    /// Posts receives again, if enough have been used.
    #[inline]
    pub fn replenish(&mut self) -> io::Result<()> {
        if self.used_receives < RECEIVE_BATCH {
            return Ok(());
        }
        let id = self.first_id | u64::from(RECEIVE);
        self.pair.post_receives(id, std::mem::take(&mut self.used_receives))
    }

    /// Posts what the queue pair has room for, with one doorbell for each batch.
    #[inline]
    pub fn post(&mut self, queue: &mut SendQueue, rail: usize) -> io::Result<()> {
        while let Some(requests) = queue.next_batch(self.first_id, rail, self.pair.max_inline()) {
            // SAFETY: each request's memory is held until it has completed, or the pair is dropped.
            unsafe { self.pair.post(requests) }?;
        }
        Ok(())
    }
}
