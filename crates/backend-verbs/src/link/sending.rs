//! Outgoing frames, from their claim until the peer has released them.

use std::collections::VecDeque;
use std::ptr::NonNull;

use allfold_transport_core::{Header, Ticket};

use super::{Cause, Link, Stage};
use crate::ibv::Operation;
use crate::lane::{Duty, Work};
use crate::memory::Block;
use crate::resources::{HEADROOM, Resources};
use crate::ring::{Ring, Room};
use crate::totals;
use crate::wire::{
    Area, EAGER_BYTES, HEAD_BYTES, HOME_RING_BYTES, Head, Key, LOAN_BYTES, Notice, Report,
    SHORT_BYTES, WINDOW, footprint,
};

/// A frame that is not in the peer's ring yet.
#[derive(Clone, Copy)]
struct Outgoing {
    header: Header,
    len: usize,
    block: Block,
    /// The caller's registered memory, if the payload is not in the block.
    source: Option<(Key, Ticket)>,
}

/// Where a frame can go.
#[derive(Clone, Copy)]
struct Berth {
    area: Area,
    room: Room,
    is_fetched: bool,
}

pub(super) struct Outbox {
    home: Ring,
    loan: Option<(Key, Ring)>,
    claim: Option<(Block, usize)>,
    /// A committed frame whose room went with a recalled loan.
    held: Option<Outgoing>,
    /// The room of each frame that is not known to be released, unless its loan has ended.
    unreleased: VecDeque<Option<(Area, Room)>>,
    unfetched: VecDeque<(Block, Option<Ticket>)>,
    heard: Report,
}

impl Outbox {
    pub fn new() -> Self {
        Self {
            home: Ring::new(HOME_RING_BYTES),
            loan: None,
            claim: None,
            held: None,
            unreleased: VecDeque::with_capacity(WINDOW),
            unfetched: VecDeque::with_capacity(HOME_RING_BYTES / footprint(size_of::<Key>())),
            heard: Report::default(),
        }
    }

    #[inline]
    fn find_berth(&self, len: usize) -> Option<Berth> {
        if self.unreleased.len() == WINDOW {
            return None;
        }
        let loan = self.loan.as_ref().filter(|_| len <= EAGER_BYTES);
        if let Some(room) = loan.and_then(|(_, ring)| ring.find(footprint(len))) {
            return Some(Berth { area: Area::Loan, room, is_fetched: false });
        }
        let is_fetched = len > SHORT_BYTES;
        let room = self.home.find(footprint(if is_fetched { size_of::<Key>() } else { len }))?;
        Some(Berth { area: Area::Home, room, is_fetched })
    }

    pub fn has_held(&self) -> bool {
        self.held.is_some()
    }

    pub fn is_fetched(&self) -> bool {
        self.held.is_none() && self.unfetched.is_empty()
    }

    pub fn lends(&self, ticket: Ticket) -> bool {
        self.unfetched.iter().any(|&(_, its)| its == Some(ticket))
    }

    pub fn close(&mut self, shared: &mut Resources) {
        let held = self.held.take().map(|frame| frame.block);
        let blocks = self.unfetched.drain(..).map(|(block, _)| block).chain(held);
        blocks.for_each(|block| shared.outgoing.give_back(block));
    }
}

impl Link {
    #[inline]
    fn has_room(&self, len: usize) -> bool {
        self.stage == Stage::Open
            && !self.outbox.has_held()
            && self.outbox.find_berth(len).is_some()
    }

    #[inline]
    pub fn claim(
        &mut self,
        shared: &mut Resources,
        len: usize,
    ) -> Result<Option<NonNull<u8>>, Cause> {
        if self.stage != Stage::Open || self.outbox.claim.is_none_or(|(_, its)| its != len) {
            self.drop_claim(shared);
            if !self.has_room(len) {
                return Ok(None);
            }
            let Resources { outgoing, rails, .. } = shared;
            let mut block = outgoing.request(rails, HEADROOM + len);
            // Past the budget, a link waits only for blocks of its own that are on their way.
            if block.is_none() && self.outbox.unfetched.is_empty() && !self.lanes[0].has_blocks() {
                block = Some(outgoing.demand(rails, HEADROOM + len).map_err(|it| it.to_string())?);
            }
            self.outbox.claim = block.map(|block| (block, len));
        }
        let payload = |(block, _): (Block, _)| NonNull::new((block.address + HEADROOM) as *mut u8);
        Ok(self.outbox.claim.and_then(payload))
    }

    #[inline]
    pub fn drop_claim(&mut self, shared: &mut Resources) {
        if let Some((block, _)) = self.outbox.claim.take() {
            shared.outgoing.give_back(block);
        }
    }

    /// Returns the bytes that were sent.
    #[inline]
    pub fn commit(&mut self, shared: &mut Resources, header: &Header) -> usize {
        if !self.is_live() {
            self.drop_claim(shared);
            return 0;
        }
        let (block, len) = self.outbox.claim.take().expect("a commit follows a claim");
        totals::count_staged(len);
        self.outbox.held = Some(Outgoing { header: *header, len, block, source: None });
        self.send_held(shared);
        len
    }

    /// Has the peer fetch a long frame from registered memory. Returns whether there was room.
    pub fn send_in_place(
        &mut self,
        shared: &mut Resources,
        header: &Header,
        len: usize,
        source: (Key, Ticket),
    ) -> Result<bool, Cause> {
        debug_assert!(len > EAGER_BYTES);
        self.drop_claim(shared);
        if !self.has_room(len) {
            return Ok(false);
        }
        let block = shared.outgoing.demand(&shared.rails, HEADROOM).map_err(|it| it.to_string())?;
        self.outbox.held = Some(Outgoing { header: *header, len, block, source: Some(source) });
        self.send_held(shared);
        Ok(true)
    }

    #[inline]
    pub(super) fn send_held(&mut self, shared: &mut Resources) {
        let outbox = &mut self.outbox;
        let Some(Outgoing { header, len, block, source }) = outbox.held else { return };
        let Some(Berth { area, room, is_fetched }) = outbox.find_berth(len) else { return };
        let is_cramped = len > SHORT_BYTES || outbox.home.is_half_full();
        let head = Head {
            channel: header.channel,
            stamp: header.stamp,
            flow: header.flow,
            len: len as u32,
            report: self.inbox.take_report(),
            is_fetched: is_fetched.into(),
            wants_loan: (outbox.loan.is_none() && len <= EAGER_BYTES && is_cramped).into(),
            padding: 0,
        };
        let (start, body_bytes, duty) = if is_fetched {
            let staged = shared.outgoing.remote(block).at(HEADROOM as u64);
            let key = source.map_or(staged, |(key, _)| key);
            // SAFETY: the block is ours, and its headroom is aligned and holds a head and a key.
            unsafe { ((block.address + HEAD_BYTES) as *mut Key).write(key) };
            outbox.unfetched.push_back((block, source.map(|(_, ticket)| ticket)));
            (0, size_of::<Key>(), Duty::None)
        } else {
            (HEADROOM - HEAD_BYTES, len, Duty::GiveBack(block))
        };
        // SAFETY: as above.
        unsafe { ((block.address + start) as *mut Head).write(head) };
        let (base, ring) = match (area, &mut outbox.loan) {
            (Area::Loan, Some((base, ring))) => (&*base, ring),
            _ => (&self.far_home, &mut outbox.home),
        };
        ring.take(room);
        let keys = [shared.outgoing.local(block).at(start as u64), base.at(room.offset as u64)];
        let (lane, bytes) = (&mut self.lanes[0], HEAD_BYTES + body_bytes);
        let limit = lane.max_message_bytes;
        let mut push = |operation, offset: usize, duty| {
            let [local, remote] = keys.map(|key| key.at(offset as u64).on(0));
            lane.push(Work { operation, local, remote, len: limit.min(bytes - offset), duty });
        };
        // If it must be split, the notice goes last, with a piece that is too long to be inline.
        // So the block stays ours until a completion that covers all pieces.
        (limit..bytes).step_by(limit).for_each(|offset| push(Operation::Write, offset, Duty::None));
        push(Operation::Notify(Notice::Frame(area, room.offset).encode()), 0, duty);
        outbox.unreleased.push_back(Some((area, room)));
        outbox.held = None;
    }

    #[inline]
    pub(super) fn hear_report(&mut self, shared: &mut Resources, report: Report) -> Option<()> {
        let outbox = &mut self.outbox;
        let earlier = std::mem::replace(&mut outbox.heard, report);
        for _ in 0..report.fetched.wrapping_sub(earlier.fetched) {
            let (block, ticket) = outbox.unfetched.pop_front()?;
            shared.outgoing.give_back(block);
            shared.freed.extend(ticket);
        }
        for _ in 0..report.released.wrapping_sub(earlier.released) {
            match (outbox.unreleased.pop_front()?, &mut outbox.loan) {
                (Some((Area::Home, room)), _) => outbox.home.free(room),
                (Some((Area::Loan, room)), Some((_, ring))) => ring.free(room),
                _ => {}
            }
        }
        Some(())
    }

    pub(super) fn hear_loan(&mut self, number: usize) -> Option<()> {
        let base = self.far_loans.at(number as u64 * LOAN_BYTES as u64);
        self.outbox.loan.is_none().then(|| self.outbox.loan = Some((base, Ring::new(LOAN_BYTES))))
    }

    pub(super) fn hear_recall(&mut self) -> Option<()> {
        self.outbox.loan.take()?;
        for entry in &mut self.outbox.unreleased {
            entry.take_if(|(area, _)| *area == Area::Loan);
        }
        self.notify(Notice::Return);
        Some(())
    }
}
