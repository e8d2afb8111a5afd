//! The order and the credits of one link.
//!
//! UCP promises no order among active messages and buffers any number of them, so frames are
//! numbered, and at most [`WINDOW`] are unreleased. All counts wrap.

use allfold_transport_core::{Frame, Header, Peer};

use crate::parcel::{Form, Head, Parcel, kind};
use crate::worker::Endpoint;
use crate::workers::WorkerId;

/// The most frames that a sender may have unreleased at the far end.
pub const WINDOW: u16 = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    /// The peer's address has not come.
    Connecting,
    Open(Endpoint),
    /// UCX has failed, and the side link may yet tell why.
    Failed,
    Ended,
}

pub struct Link {
    pub state: State,
    /// A neighbour's link gets its own when it starts to connect.
    pub worker: WorkerId,
    /// This rank's address is on its way to the peer.
    pub has_greeted: bool,
    pub claimed: Option<Parcel>,
    sent: u16,
    /// How many of those the peer has released, and how many it is known to hold or have held.
    credited: u16,
    receipted: u16,
    pub awaits_receipt: bool,
    /// The seals that were sent, of those the ones known to have arrived, and the peer's.
    pub seals_sent: u64,
    seals_receipted: u64,
    pub seals_heard: u64,
    sent_channel: u64,
    /// Frames by their numbers. Those from `released` to `arrived` have no gap.
    inbox: [Option<Parcel>; WINDOW as usize],
    arrived: u16,
    released: u16,
    /// What the peer has been told of `released`.
    announced: u16,
    peeked_channel: u64,
    is_lent: bool,
    /// It is among the transport's `readable`.
    pub is_listed: bool,
}

impl Link {
    pub fn new() -> Self {
        Self {
            state: State::Connecting,
            worker: WorkerId::COMMON,
            has_greeted: false,
            claimed: None,
            sent: 0,
            credited: 0,
            receipted: 0,
            awaits_receipt: false,
            seals_sent: 0,
            seals_receipted: 0,
            seals_heard: 0,
            sent_channel: 0,
            inbox: [const { None }; WINDOW as usize],
            arrived: 0,
            released: 0,
            announced: 0,
            peeked_channel: 0,
            is_lent: false,
            is_listed: false,
        }
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        matches!(self.state, State::Open(_)) && self.sent.wrapping_sub(self.credited) < WINDOW
    }

    /// Makes `parcel` the next frame.
    #[inline(always)]
    pub fn address_frame(&mut self, me: Peer, parcel: &mut Parcel, header: &Header) {
        let (label, &Header { channel, stamp, flow }) = (parcel.label(), header);
        (label.form, label.head) =
            (Form::Short, Head { flow, ..self.head(me, kind::FRAME, stamp) });
        if channel != self.sent_channel {
            (label.form, label.head.channel, self.sent_channel) = (Form::Long, channel, channel);
        }
        self.sent = self.sent.wrapping_add(1);
    }

    /// The head of a parcel that is about to be sent. Each returns all the credit that is owed.
    #[inline]
    pub fn head(&mut self, me: Peer, kind: u8, stamp: u64) -> Head {
        self.announced = self.released;
        let (number, released) = (self.sent as u8, self.released);
        Head { channel: 0, stamp, flow: 0, source: me.0, kind, number, released }
    }

    /// Whether `count` is from `since` up to `sent`. One that has been overtaken is not.
    #[inline]
    fn is_news(&self, count: u16, since: u16) -> bool {
        count.wrapping_sub(since) <= self.sent.wrapping_sub(since)
    }

    #[inline]
    pub fn take_credit(&mut self, released: u16) {
        if self.is_news(released, self.credited) {
            self.credited = released;
            self.count_arrived(released);
        }
    }

    #[inline]
    fn count_arrived(&mut self, arrived: u16) {
        if self.is_news(arrived, self.receipted) {
            self.receipted = arrived;
        }
    }

    /// How many seals and frames have arrived, as the peer's `take_receipt` reads it.
    pub fn receipt(&self) -> u64 {
        self.seals_heard << u16::BITS | u64::from(self.arrived)
    }

    pub fn take_receipt(&mut self, receipt: u64) {
        self.count_arrived(receipt as u16);
        self.seals_receipted = self.seals_receipted.max(receipt >> u16::BITS);
    }

    /// Whether the peer is known to have every frame and seal that was sent.
    pub fn is_receipted(&self) -> bool {
        self.receipted == self.sent && self.seals_receipted == self.seals_sent
    }

    /// Puts a frame in its place, or gives it back if the peer had no right to send it.
    #[inline(always)]
    pub fn accept(&mut self, mut parcel: Parcel) -> Result<(), Parcel> {
        let number = parcel.label().head.number;
        let is_within = u16::from(number.wrapping_sub(self.released as u8)) < WINDOW;
        match &mut self.inbox[place(number.into())] {
            slot @ None if is_within => *slot = Some(parcel),
            _ => return Err(parcel),
        }
        while self.arrived.wrapping_sub(self.released) < WINDOW
            && self.inbox[place(self.arrived)].is_some()
        {
            self.arrived = self.arrived.wrapping_add(1);
        }
        Ok(())
    }

    #[inline]
    pub fn has_frame(&self) -> bool {
        self.arrived != self.released
    }

    pub fn has_unpeeked_frame(&self) -> bool {
        self.has_frame() && !self.is_lent
    }

    #[inline]
    pub fn peek(&mut self) -> Option<Frame> {
        self.is_lent = self.has_frame();
        let parcel = self.inbox[place(self.released)].as_mut()?;
        let Head { channel, stamp, flow, .. } = parcel.label().head;
        if parcel.label().form == Form::Long {
            self.peeked_channel = channel;
        }
        let header = Header { channel: self.peeked_channel, stamp, flow };
        Some(Frame { header, payload: parcel.payload(), len: parcel.label().len })
    }

    #[inline]
    pub fn release(&mut self) -> Option<Parcel> {
        let parcel = self.inbox[place(self.released)].take()?;
        (self.released, self.is_lent) = (self.released.wrapping_add(1), false);
        Some(parcel)
    }

    /// Whether so much credit is owed that it cannot wait for a frame to carry it.
    #[inline]
    pub fn owes_credit(&self) -> bool {
        self.released.wrapping_sub(self.announced) >= WINDOW / 2
    }
}

#[inline]
fn place(number: u16) -> usize {
    (number % WINDOW).into()
}

/// The links that have been used, by peer.
pub struct Links(Vec<Option<Box<Link>>>);

impl Links {
    pub fn new(size: usize) -> Self {
        Self(std::iter::repeat_with(|| None).take(size).collect())
    }

    #[inline]
    pub fn has_rank(&self, peer: Peer) -> bool {
        peer.index() < self.0.len()
    }

    #[inline(always)]
    pub fn get(&mut self, peer: Peer) -> &mut Link {
        #[cold]
        #[inline(never)]
        fn make() -> Box<Link> {
            Box::new(Link::new())
        }
        self.0[peer.index()].get_or_insert_with(make)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::parcel::Pool;

    fn frames(sender: &mut Link, headers: &[Header]) -> Vec<Parcel> {
        let frame = |header| {
            let mut parcel = Pool::default().take();
            sender.address_frame(Peer(0), &mut parcel, header);
            if parcel.label().form == Form::Short {
                parcel.label().head.channel = u64::MAX;
            }
            parcel
        };
        headers.iter().map(frame).collect()
    }

    #[test]
    fn reversed_windows_are_read_in_order_while_the_counts_wrap() {
        let (mut sender, mut receiver) = (Link::new(), Link::new());
        let header = |stamp| Header { channel: stamp / 3, stamp, flow: 0 };
        let headers: Vec<_> = (0..70_000).map(header).collect();
        for window in headers.chunks(WINDOW.into()) {
            for parcel in frames(&mut sender, window).into_iter().rev() {
                assert!(receiver.peek().is_none());
                assert!(receiver.accept(parcel).is_ok());
            }
            for header in window {
                assert_eq!(receiver.peek().unwrap().header, *header);
                receiver.release();
            }
            let stale = sender.credited;
            sender.take_credit(receiver.released);
            sender.take_credit(stale);
            assert!(sender.is_receipted() && sender.credited == sender.sent);
        }
    }

    #[test]
    fn a_receipt_that_overtakes_a_seal_does_not_cover_it() {
        let (mut sender, mut receiver) = (Link::new(), Link::new());
        sender.seals_sent += 1;
        let early = receiver.receipt();
        sender.take_receipt(early);
        assert!(!sender.is_receipted());
        receiver.seals_heard += 1;
        sender.take_receipt(receiver.receipt());
        sender.take_receipt(early);
        assert!(sender.is_receipted());
    }

    #[test]
    fn a_repeated_frame_and_one_past_the_window_are_refused() {
        let mut receiver = Link::new();
        let mut parcels = frames(&mut Link::new(), &[Header::default(); WINDOW as usize + 2]);
        assert!(receiver.accept(parcels.pop().unwrap()).is_err());
        assert!(receiver.accept(parcels.remove(0)).is_ok());
        assert!(receiver.accept(frames(&mut Link::new(), &[Header::default()]).remove(0)).is_err());
    }
}
