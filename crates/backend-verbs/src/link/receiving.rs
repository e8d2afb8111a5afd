//! Incoming frames, from their notice until their release.

use std::collections::VecDeque;
use std::ptr::NonNull;

use allfold_transport_core::{Frame, Header, PAYLOAD_ALIGN};

use super::{Cause, Link};
use crate::ibv::Operation;
use crate::lane::Duty;
use crate::memory::Block;
use crate::resources::Resources;
use crate::wire::{
    Area, HEAD_BYTES, HOME_RING_BYTES, Head, Key, LOAN_BYTES, Notice, Report, WINDOW, footprint,
};
use crate::{MAX_PAYLOAD, totals};

struct Incoming {
    header: Header,
    len: usize,
    area: Area,
    /// What follows its head in the ring: the payload, or the key to it.
    body: usize,
    state: State,
}

#[derive(Clone, Copy)]
enum State {
    InRing,
    Announced,
    /// It is whole once no requests are left.
    Fetching {
        block: Block,
        requests: usize,
    },
}

impl Incoming {
    #[inline]
    fn payload(&self) -> Option<usize> {
        match self.state {
            State::InRing => Some(self.body),
            State::Fetching { block, requests: 0 } => Some(block.address),
            _ => None,
        }
    }
}

struct Loan {
    number: usize,
    /// The frames in it.
    frames: usize,
    is_returned: bool,
}

pub(super) struct Inbox {
    frames: VecDeque<Incoming>,
    /// The number of the first of them, which is how many were released.
    released: u64,
    /// The number of the first frame that is not known to be whole.
    whole: u64,
    announced: usize,
    blocks: usize,
    is_lent: bool,
    loan: Option<Loan>,
    fetched: u8,
    reported: Report,
    /// The bytes released since then, in the home and in the loan.
    unreported_bytes: [usize; 2],
}

impl Inbox {
    pub fn new() -> Self {
        Self {
            frames: VecDeque::with_capacity(WINDOW),
            released: 0,
            whole: 0,
            announced: 0,
            blocks: 0,
            is_lent: false,
            loan: None,
            fetched: 0,
            reported: Report::default(),
            unreported_bytes: [0; 2],
        }
    }

    /// The caller tells the peer.
    #[inline]
    pub fn take_report(&mut self) -> Report {
        self.unreported_bytes = [0; 2];
        self.reported = Report { released: self.released as u8, fetched: self.fetched };
        self.reported
    }

    /// Usually a frame in the other direction carries the report before this is so.
    #[inline]
    fn is_report_due(&self) -> bool {
        let [home, loan] = self.unreported_bytes;
        let frames = usize::from((self.released as u8).wrapping_sub(self.reported.released));
        self.fetched != self.reported.fetched
            || frames >= WINDOW / 4
            || home >= HOME_RING_BYTES / 4
            || loan >= LOAN_BYTES / 4
    }

    /// Rails finish in any order, but frames count as whole only in theirs.
    #[inline]
    fn count_whole(&mut self) {
        while let Some(frame) = self.frames.get((self.whole - self.released) as usize)
            && frame.payload().is_some()
        {
            self.fetched = self.fetched.wrapping_add(!matches!(frame.state, State::InRing) as u8);
            self.whole += 1;
        }
    }

    #[inline]
    fn discard(&mut self, shared: &mut Resources, frame: &Incoming) {
        match frame.state {
            State::InRing => {}
            State::Announced => self.announced -= 1,
            State::Fetching { block, .. } => {
                shared.incoming.give_back(block);
                self.blocks -= 1;
            }
        }
        if let (Area::Loan, Some(loan)) = (frame.area, &mut self.loan) {
            loan.frames -= 1;
            self.settle_loan(shared);
        }
    }

    fn settle_loan(&mut self, shared: &mut Resources) {
        if let Some(loan) = self.loan.take_if(|loan| loan.is_returned && loan.frames == 0) {
            shared.loans.end(loan.number);
        }
    }
}

impl Link {
    #[inline]
    pub(super) fn hear_frame(
        &mut self,
        shared: &mut Resources,
        area: Area,
        offset: usize,
    ) -> Option<()> {
        let inbox = &mut self.inbox;
        let (ring, ring_bytes, loan) = match area {
            Area::Home => (self.home.address as usize, HOME_RING_BYTES, None),
            Area::Loan => {
                let number = inbox.loan.as_ref().filter(|loan| !loan.is_returned)?.number;
                (
                    shared.first_loan().address as usize + number * LOAN_BYTES,
                    LOAN_BYTES,
                    Some(number),
                )
            }
        };
        let room = ring_bytes.checked_sub(offset + HEAD_BYTES)?;
        (offset.is_multiple_of(PAYLOAD_ALIGN) && inbox.frames.len() < WINDOW).then_some(())?;
        // SAFETY: the head is aligned and lies within our ring, and any bits are a head.
        let head = unsafe { ((ring + offset) as *const Head).read_volatile() };
        let len = head.len as usize;
        let is_fetched = head.is_fetched != 0;
        let fits = match is_fetched {
            true => size_of::<Key>() <= room && (1..=MAX_PAYLOAD).contains(&len),
            false => len <= room,
        };
        fits.then_some(())?;
        inbox.frames.push_back(Incoming {
            header: Header { channel: head.channel, stamp: head.stamp, flow: head.flow },
            len,
            area,
            body: ring + offset + HEAD_BYTES,
            state: if is_fetched { State::Announced } else { State::InRing },
        });
        inbox.announced += usize::from(is_fetched);
        inbox.count_whole();
        totals::count_staged(len);
        shared.loans.count_frame(loan);
        match &mut inbox.loan {
            Some(its) => its.frames += usize::from(loan.is_some()),
            None if head.wants_loan != 0 => self.lend(shared),
            None => {}
        }
        self.hear_report(shared, head.report)
    }

    fn lend(&mut self, shared: &mut Resources) {
        if let Some(number) = shared.loans.lend(self.peer) {
            self.inbox.loan = Some(Loan { number, frames: 0, is_returned: false });
            self.notify(Notice::Lend(number));
        }
    }

    pub fn recall_loan(&mut self) {
        if self.inbox.loan.as_ref().is_some_and(|loan| !loan.is_returned) {
            self.notify(Notice::Recall);
        }
    }

    pub(super) fn hear_return(&mut self, shared: &mut Resources) -> Option<()> {
        self.inbox.loan.as_mut()?.is_returned = true;
        self.inbox.settle_loan(shared);
        Some(())
    }

    #[inline]
    pub(super) fn start_fetches(&mut self, shared: &mut Resources) -> Result<(), Cause> {
        while self.inbox.announced > 0 {
            let is_next = |frame: &Incoming| matches!(frame.state, State::Announced);
            let index = self.inbox.frames.iter().position(is_next).expect("they are counted");
            let Incoming { len, body, .. } = self.inbox.frames[index];
            let Resources { incoming, rails, .. } = shared;
            // Whatever other links hold, this one always gets a block for its oldest frame.
            let block = match self.inbox.blocks {
                0 => Some(incoming.demand(rails, len).map_err(|error| error.to_string())?),
                _ => incoming.request(rails, len),
            };
            let Some(block) = block else { break };
            // SAFETY: the key is aligned and lies within our ring, and any bits are a key.
            let keys = [incoming.local(block), unsafe { (body as *const Key).read_volatile() }];
            let duty = Duty::Fetch(self.inbox.released + index as u64);
            let requests = self.stripe(shared, Operation::Read, keys, len, duty);
            self.inbox.frames[index].state = State::Fetching { block, requests };
            self.inbox.announced -= 1;
            self.inbox.blocks += 1;
        }
        Ok(())
    }

    pub(super) fn complete_fetch(&mut self, number: u64) {
        let frame = &mut self.inbox.frames[(number - self.inbox.released) as usize];
        if let State::Fetching { requests, .. } = &mut frame.state {
            *requests -= 1;
        }
        self.inbox.count_whole();
    }

    #[inline]
    pub(super) fn report_if_due(&mut self) {
        if self.inbox.is_report_due() {
            let report = self.inbox.take_report();
            self.notify(Notice::Report(report));
        }
    }

    #[inline]
    pub fn has_frame(&self) -> bool {
        self.inbox.whole > self.inbox.released
    }

    pub fn has_unpeeked_frame(&self) -> bool {
        self.has_frame() && !self.inbox.is_lent
    }

    #[inline]
    pub fn peek(&mut self) -> Option<Frame> {
        let frame = self.inbox.frames.front()?;
        let payload = NonNull::new(frame.payload()? as *mut u8)?;
        self.inbox.is_lent = true;
        Some(Frame { header: frame.header, payload, len: frame.len })
    }

    /// Returns whether the frame had been fetched.
    #[inline]
    pub fn release(&mut self, shared: &mut Resources) -> bool {
        let inbox = &mut self.inbox;
        assert!(std::mem::take(&mut inbox.is_lent), "a release follows a peek");
        let frame = inbox.frames.pop_front().expect("it was peeked");
        let was_fetched = !matches!(frame.state, State::InRing);
        inbox.released += 1;
        inbox.unreported_bytes[frame.area as usize] +=
            footprint(if was_fetched { size_of::<Key>() } else { frame.len });
        inbox.discard(shared, &frame);
        was_fetched
    }

    pub(super) fn close_inbox(&mut self, shared: &mut Resources) {
        let inbox = &mut self.inbox;
        for frame in inbox.frames.split_off((inbox.whole - inbox.released) as usize) {
            inbox.discard(shared, &frame);
        }
        self.hear_return(shared);
    }
}
