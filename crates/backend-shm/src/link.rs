//! One rank's end of a link, and the pool of slots that its links share.

use std::ptr::NonNull;
use std::sync::atomic::Ordering;

use allfold_transport_core::process::CloseOnFork;
use allfold_transport_core::{Claim, Frame, Header, Peer, Span};
use rustix::net::{self, SendFlags, Shutdown};

use crate::copy_mode::CopyMode;
use crate::ring::{Ack, CellHeader, Entry, Location, Ring};
use crate::segment::{CELL_PAYLOAD, Fifo, POOL_SLOTS, RESERVE_SLOT, SLOT_BYTES, Segment};
use crate::{prefetch, sleep};

/// More slots in flight than this would only push each other out of the cache. With 4, a long
/// all-reduce at times runs five times slower.
const SLOTS_PER_LINK: u32 = 8;

/// This rank's segment, and which of its slots are free.
pub struct Pool {
    pub segment: Segment,
    /// A stack, so that the slot read last, still in this core's cache, is written next.
    free: Vec<u8>,
    /// Each peer may keep one slot, so only few ranks can afford it. All local ranks agree.
    lets_peers_keep_slots: bool,
}

impl Pool {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.free.is_empty()
    }

    pub fn new(segment: Segment, peers: usize) -> Self {
        Self { segment, free: (0..POOL_SLOTS).rev().collect(), lets_peers_keep_slots: peers < 8 }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum LinkState {
    Up,
    /// Ended for this cause, which `poll` has yet to report.
    Ending(String),
    Ended,
}

pub struct Link {
    pub peer: Peer,
    pub socket: CloseOnFork,
    /// The peer's memory file.
    pub file: CloseOnFork,
    pub state: LinkState,
    /// The peer has closed its socket, and no longer uses our memory.
    pub hung_up: bool,
    /// A send or claim found no room since the last poll.
    pub refused: bool,
    /// What was published since the last flush, as reasons to wake the peer.
    pub wake_reasons: u32,
    pub copy_mode: CopyMode,
    /// The positions of this rank and of the peer among the local ranks.
    our_index: usize,
    their_index: usize,
    theirs: Segment,
    incoming: NonNull<Fifo>,
    outgoing: NonNull<Fifo>,
    ring: Ring,
    /// The mask of our slots that this link holds.
    held: u32,
    claimed: Option<(Location, usize)>,
    peeked: Option<Location>,
    /// A slot of the peer's that was read last, and carries the next frame back. Its lines are
    /// already in this core's cache, which makes a 4 KiB exchange a third faster.
    kept: Option<u8>,
    /// The peeked frame's slot has gone out again as a reply.
    replied: bool,
    /// The peer wrote nonsense, so nothing more is read.
    broken: bool,
    /// How much of its cell the last frame sent took, or 0 once the next cell has been warmed.
    sent_cell_bytes: usize,
}

// SAFETY: the FIFOs lie in mappings that the same transport owns, and suit any thread.
unsafe impl Send for Link {}

impl Link {
    /// `ours` must outlive the link.
    pub fn new(
        (peer, their_index): (Peer, usize),
        (socket, file, theirs): (CloseOnFork, CloseOnFork, Segment),
        (ours, our_index): (&Segment, usize),
    ) -> Self {
        Self {
            peer,
            socket,
            file,
            state: LinkState::Up,
            hung_up: false,
            refused: false,
            wake_reasons: 0,
            copy_mode: CopyMode::default(),
            our_index,
            their_index,
            incoming: ours.fifo(their_index),
            outgoing: theirs.fifo(our_index),
            theirs,
            ring: Ring::default(),
            held: 0,
            claimed: None,
            peeked: None,
            kept: None,
            replied: false,
            broken: false,
            sent_cell_bytes: 0,
        }
    }

    #[inline]
    fn incoming<'a>(&self) -> &'a Fifo {
        // SAFETY: the transport keeps both segments mapped for as long as the link, no reference
        // leaves this file, and a FIFO holds only atomics and `UnsafeCell`s.
        unsafe { self.incoming.as_ref() }
    }

    #[inline]
    fn outgoing<'a>(&self) -> &'a Fifo {
        // SAFETY: as for `incoming`.
        unsafe { self.outgoing.as_ref() }
    }

    #[inline]
    pub fn is_up(&self) -> bool {
        matches!(self.state, LinkState::Up)
    }

    /// The common case of a send: a short payload, and a cell known to be free.
    ///
    /// # Safety
    ///
    /// `payload` is readable.
    #[inline(always)]
    pub unsafe fn send_in_cell(&mut self, header: &Header, payload: Span) -> bool {
        let len = payload.len;
        let ready = len <= CELL_PAYLOAD
            && self.ring.has_free_cell()
            && self.claimed.is_none()
            && self.is_up();
        if ready {
            let cell = &self.outgoing().cells[self.ring.outgoing_cell()];
            // SAFETY: the caller vouches for the payload, and a free cell is ours to fill.
            unsafe { cell.payload().as_ptr().copy_from_nonoverlapping(payload.start, len) };
            self.publish(header, Location::InCell, len);
        }
        ready
    }

    pub fn claim(&mut self, pool: &mut Pool, len: usize, claim: Claim) -> Option<NonNull<u8>> {
        assert!(len <= SLOT_BYTES, "a payload of {len} bytes is longer than the link's maximum");
        let location = match self.claimed {
            Some((location, claimed_len)) if claimed_len == len => location,
            _ => {
                self.drop_claim(pool);
                let location = self.find_room(pool, len, claim).or_else(|| {
                    self.read_ack(pool);
                    self.find_room(pool, len, claim)
                });
                self.refused |= location.is_none();
                location?
            }
        };
        self.claimed = Some((location, len));
        Some(match location {
            Location::InCell => self.outgoing().cells[self.ring.outgoing_cell()].payload(),
            Location::SendersSlot(slot) => pool.segment.slot(slot, self.their_index),
            Location::ReceiversSlot(slot) => self.theirs.slot(slot, self.our_index),
        })
    }

    fn find_room(&mut self, pool: &mut Pool, len: usize, claim: Claim) -> Option<Location> {
        if !self.ring.has_free_cell() || !self.is_up() {
            return None;
        }
        if len <= CELL_PAYLOAD {
            return Some(Location::InCell);
        }
        if claim == Claim::Reply
            && !self.replied
            && let Some(location) = self.reply_location()
        {
            return Some(location);
        }
        if let Some(slot) = self.kept {
            return Some(Location::ReceiversSlot(slot));
        }
        if self.held.count_ones() >= SLOTS_PER_LINK {
            return None;
        }
        let reserve = (self.held & 1 << RESERVE_SLOT == 0).then_some(RESERVE_SLOT);
        let slot = pool.free.pop().or(reserve)?;
        self.held |= 1 << slot;
        Some(Location::SendersSlot(slot))
    }

    /// The peeked frame's slot, as a frame going the other way names it.
    #[inline]
    fn reply_location(&self) -> Option<Location> {
        match self.peeked? {
            Location::InCell => None,
            Location::SendersSlot(slot) => Some(Location::ReceiversSlot(slot)),
            Location::ReceiversSlot(slot) => Some(Location::SendersSlot(slot)),
        }
    }

    pub fn drop_claim(&mut self, pool: &mut Pool) {
        if let Some((location @ Location::SendersSlot(slot), _)) = self.claimed.take()
            && self.reply_location() != Some(location)
        {
            self.take_back(pool, 1 << slot);
        }
    }

    #[inline(always)]
    pub fn commit(&mut self, header: &Header) {
        let (location, len) = self.claimed.take().expect("a commit follows a claim");
        if location != Location::InCell {
            self.replied |= self.reply_location() == Some(location);
            self.kept = self.kept.filter(|&slot| location != Location::ReceiversSlot(slot));
        }
        self.publish(header, location, len);
    }

    #[inline(always)]
    fn publish(&mut self, header: &Header, location: Location, len: usize) {
        let cell_header = &self.outgoing().cells[self.ring.outgoing_cell()].cell_header;
        self.ring.publish(cell_header, &Entry { header: *header, location, len });
        self.sent_cell_bytes =
            size_of::<CellHeader>() + if location == Location::InCell { len } else { 0 };
    }

    #[inline(always)]
    pub fn peek(&mut self, pool: &mut Pool, expected_len: usize) -> Option<Frame> {
        let cell = &self.incoming().cells[self.ring.incoming_cell()];
        if (33..=CELL_PAYLOAD).contains(&expected_len) {
            // The later lines then travel beside the first, not after it.
            prefetch::to_read(cell.start(), size_of::<CellHeader>() + expected_len);
        }
        let (entry, ack) = self.ring.read(&cell.cell_header)?;
        let payload = match entry.location {
            Location::InCell if entry.len <= CELL_PAYLOAD => cell.payload(),
            location => self.incoming_slot(pool, location, entry.len)?,
        };
        self.accept(pool, ack);
        self.peeked = Some(entry.location);
        Some(Frame { header: entry.header, payload, len: entry.len })
    }

    /// Ranks that have exchanged frames are likely to do so again. The next cell can cross to this
    /// core while the call ends and the next begins, instead of holding up the send.
    #[inline(always)]
    fn warm_next_cell(&mut self) {
        let cell = &self.outgoing().cells[self.ring.outgoing_cell()];
        prefetch::to_write(cell.start(), std::mem::take(&mut self.sent_cell_bytes));
    }

    #[inline(never)]
    fn incoming_slot(
        &mut self,
        pool: &Pool,
        location: Location,
        len: usize,
    ) -> Option<NonNull<u8>> {
        self.warm_next_cell();
        match location {
            Location::SendersSlot(slot) if len <= SLOT_BYTES => {
                Some(self.theirs.slot(slot, self.our_index))
            }
            Location::ReceiversSlot(slot) if len <= SLOT_BYTES => {
                Some(pool.segment.slot(slot, self.their_index))
            }
            _ => {
                self.broken = true;
                self.end("it wrote a malformed frame");
                None
            }
        }
    }

    #[inline(always)]
    pub fn release(&mut self, pool: &mut Pool) {
        let location = self.peeked.expect("a release follows a peek");
        let given_back =
            if location == Location::InCell { 0 } else { self.release_slot(pool, location) };
        self.peeked = None;
        self.warm_next_cell();
        self.ring.release(&self.incoming().ack, given_back);
    }

    /// Returns the mask of the peer's slots to give back.
    #[inline(never)]
    fn release_slot(&mut self, pool: &mut Pool, location: Location) -> u32 {
        if self.claimed.map(|(claimed, _)| claimed) == self.reply_location() {
            self.claimed = None;
        }
        match location {
            _ if std::mem::take(&mut self.replied) => 0,
            Location::SendersSlot(slot)
                if pool.lets_peers_keep_slots
                    && slot != RESERVE_SLOT
                    && self.held != 0
                    && self.claimed.is_none() =>
            {
                self.kept.replace(slot).map_or(0, |older| 1 << older)
            }
            Location::SendersSlot(slot) => 1 << slot,
            Location::ReceiversSlot(slot) => {
                self.take_back(pool, 1 << slot);
                0
            }
            Location::InCell => 0,
        }
    }

    pub fn holds_slots(&self) -> bool {
        self.held != 0
    }

    pub fn read_ack(&mut self, pool: &mut Pool) {
        self.accept(pool, self.outgoing().ack.read());
    }

    #[inline]
    fn accept(&mut self, pool: &mut Pool, ack: Ack) {
        let freed = self.ring.accept(ack);
        if freed != 0 {
            self.take_back(pool, freed);
        }
    }

    #[inline(never)]
    fn take_back(&mut self, pool: &mut Pool, slots: u32) {
        let mut pooled = slots & self.held & !(1 << RESERVE_SLOT);
        self.held &= !slots;
        while pooled != 0 {
            pool.free.push(pooled.trailing_zeros() as u8);
            pooled &= pooled - 1;
        }
    }

    /// Until the peer hangs up it could still write to the slots it holds, so they stay its own.
    pub fn recover_slots(&mut self, pool: &mut Pool) {
        if self.hung_up && self.peeked.is_none() && !self.has_unseen_frame() {
            self.take_back(pool, self.held);
        }
    }

    pub fn has_unseen_frame(&self) -> bool {
        let cell_header = &self.incoming().cells[self.ring.incoming_cell()].cell_header;
        self.peeked.is_none() && !self.broken && self.ring.read(cell_header).is_some()
    }

    pub fn has_new_room(&self) -> bool {
        self.refused && self.is_up() && self.ring.has_new_ack(&self.outgoing().ack)
    }

    /// Tells the peer what to wake this rank for.
    pub fn show_interest(&self) {
        let frame = if self.peeked.is_none() { sleep::FRAME } else { 0 };
        self.incoming().interest.set(frame | if self.refused { sleep::ROOM } else { 0 });
    }

    #[inline]
    pub fn wake_peer(&mut self) {
        let wake_reasons = std::mem::take(&mut self.wake_reasons);
        self.theirs.asleep().wake(&self.outgoing().interest, wake_reasons, || self.ring_doorbell());
    }

    #[cold]
    fn ring_doorbell(&self) {
        // A full socket has rung already, and `poll` reports a closed one.
        let _ = net::send(&self.socket, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    }

    pub fn shun(&self) {
        self.outgoing().is_shunned.store(1, Ordering::SeqCst);
    }

    /// Whether the peer has hung up because it has left the job.
    pub fn has_proof_of_end(&self) -> bool {
        self.hung_up && self.incoming().is_shunned.load(Ordering::SeqCst) == 0
    }

    #[cold]
    pub fn end(&mut self, cause: &str) {
        if self.is_up() {
            self.state = LinkState::Ending(cause.to_owned());
            self.shun();
            // Reading stays open, to learn when the peer has closed its end too.
            let _ = net::shutdown(&self.socket, Shutdown::Write);
        }
    }
}
