//! A back end whose links are queues within one process. It is plain rather than fast: it allocates
//! each frame, and all ranks share one lock.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};
use std::task::Waker;

use allfold::transport::{
    Arm, Claim, Event, Frame, Header, LinkFacts, Peer, Post, Span, Transport,
};

/// The frames that one direction of a link holds.
const CAPACITY: usize = 4;

/// A payload, in words so that it is aligned.
struct Payload {
    words: Vec<u64>,
    len: usize,
}

impl Payload {
    fn zeroed(len: usize) -> Self {
        Self { words: vec![0; len.div_ceil(8)], len }
    }

    fn start(&mut self) -> NonNull<u8> {
        NonNull::new(self.words.as_mut_ptr().cast()).expect("a vector is never at null")
    }
}

/// One rank's end of a link.
#[derive(Default)]
struct End {
    inbox: VecDeque<(Header, Payload)>,
    is_peeked: bool,
    /// This end has found the other's inbox full since its rank last polled.
    was_refused: bool,
    is_lost: bool,
    /// The peer may go on without this rank, so its end must prove nothing here.
    is_shunned: bool,
}

/// What a rank's peers can reach of it.
#[derive(Default)]
struct Mailbox {
    ends: Vec<End>,
    /// The losses that have yet to be reported.
    losses: Vec<Event>,
    /// A link that refused a frame has room again.
    has_room: bool,
    waker: Option<Waker>,
}

impl Mailbox {
    fn readable(&self) -> impl Iterator<Item = Peer> {
        let ends = (0..).map(Peer).zip(&self.ends);
        ends.filter(|(_, end)| !end.inbox.is_empty() && !end.is_peeked).map(|(peer, _)| peer)
    }

    fn has_news(&self) -> bool {
        self.has_room || !self.losses.is_empty() || self.readable().next().is_some()
    }

    fn wake_for_news(&mut self) {
        if self.has_news() {
            self.waker.take().into_iter().for_each(Waker::wake);
        }
    }

    fn lose(&mut self, peer: Peer, cause: &str, has_ended: bool) {
        let end = &mut self.ends[peer.index()];
        if !std::mem::replace(&mut end.is_lost, true) {
            let hung_up = has_ended && !end.is_shunned;
            self.losses.push(Event::Lost { peer, cause: cause.to_owned(), hung_up });
            self.wake_for_news();
        }
    }
}

/// One rank's endpoint.
pub struct Queues {
    rank: Peer,
    mailboxes: Arc<Mutex<Vec<Mailbox>>>,
    /// The slot that was last claimed for each peer.
    slots: Vec<Option<Payload>>,
    /// What the link to each peer reports.
    pub facts: Vec<LinkFacts>,
}

impl Queues {
    /// The endpoints of a new job, in rank order.
    pub fn connect(ranks: usize) -> Vec<Self> {
        let ends = || (0..ranks).map(|_| End::default()).collect();
        let mailboxes = (0..ranks).map(|_| Mailbox { ends: ends(), ..Mailbox::default() });
        let mailboxes = Arc::new(Mutex::new(Vec::from_iter(mailboxes)));
        let endpoint = |rank| Self {
            rank: Peer(rank),
            mailboxes: mailboxes.clone(),
            slots: (0..ranks).map(|_| None).collect(),
            facts: vec![LinkFacts::new("queues", 4096); ranks],
        };
        (0..ranks as u32).map(endpoint).collect()
    }

    fn at<T>(&self, rank: Peer, work: impl FnOnce(&mut Mailbox) -> T) -> T {
        work(&mut self.mailboxes.lock().unwrap()[rank.index()])
    }
}

// SAFETY: a slot's memory stays in `slots` until it lapses or is committed, and a frame's stays in
// the inbox until it is released. Both are made of aligned words.
unsafe impl Transport for Queues {
    fn link(&self, peer: Peer) -> LinkFacts {
        self.facts[peer.index()]
    }

    unsafe fn send(&mut self, peer: Peer, header: &Header, payload: Span) -> Post {
        let Some(slot) = self.claim(peer, payload.len, Claim::Fresh) else { return Post::TryAgain };
        // SAFETY: the caller vouches for the payload, and the slot is as long.
        unsafe { slot.as_ptr().copy_from_nonoverlapping(payload.start, payload.len) };
        self.commit(peer, header);
        Post::Done
    }

    fn claim(&mut self, peer: Peer, len: usize, _: Claim) -> Option<NonNull<u8>> {
        let mut mailboxes = self.mailboxes.lock().unwrap();
        let is_full = mailboxes[peer.index()].ends[self.rank.index()].inbox.len() == CAPACITY;
        let end = &mut mailboxes[self.rank.index()].ends[peer.index()];
        if is_full || end.is_lost {
            end.was_refused = true;
            return None;
        }
        let slot = &mut self.slots[peer.index()];
        slot.take_if(|slot| slot.len != len);
        Some(slot.get_or_insert_with(|| Payload::zeroed(len)).start())
    }

    fn commit(&mut self, peer: Peer, header: &Header) {
        let payload = self.slots[peer.index()].take().expect("a commit follows a claim");
        self.at(peer, |mailbox| {
            let end = &mut mailbox.ends[self.rank.index()];
            if !end.is_lost {
                end.inbox.push_back((*header, payload));
                mailbox.wake_for_news();
            }
        });
    }

    fn peek(&mut self, peer: Peer, _: usize) -> Option<Frame> {
        self.at(self.rank, |mailbox| {
            let end = &mut mailbox.ends[peer.index()];
            let (header, payload) = end.inbox.front_mut()?;
            end.is_peeked = true;
            Some(Frame { header: *header, payload: payload.start(), len: payload.len })
        })
    }

    fn release(&mut self, peer: Peer) {
        self.at(self.rank, |mailbox| {
            let end = &mut mailbox.ends[peer.index()];
            end.inbox.pop_front();
            end.is_peeked = false;
        });
        self.at(peer, |mailbox| {
            mailbox.has_room |= mailbox.ends[self.rank.index()].was_refused;
            mailbox.wake_for_news();
        });
    }

    fn flush(&mut self) -> bool {
        true
    }

    fn poll(&mut self, events: &mut Vec<Event>) {
        self.at(self.rank, |mailbox| {
            (mailbox.waker, mailbox.has_room) = (None, false);
            mailbox.ends.iter_mut().for_each(|end| end.was_refused = false);
            events.extend(mailbox.readable().map(Event::Readable));
            events.append(&mut mailbox.losses);
        });
    }

    fn arm(&mut self, waker: &Waker) -> Arm {
        self.at(self.rank, |mailbox| {
            mailbox.waker = Some(waker.clone());
            if mailbox.has_news() { Arm::WorkPending } else { Arm::Armed }
        })
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn abort(&mut self, peer: Peer, cause: &str) {
        self.at(self.rank, |mailbox| mailbox.lose(peer, cause, false));
        self.at(peer, |mailbox| mailbox.lose(self.rank, "it ended the link", false));
    }

    fn shun(&mut self, peer: Peer) {
        self.at(peer, |mailbox| mailbox.ends[self.rank.index()].is_shunned = true);
    }
}

impl Drop for Queues {
    fn drop(&mut self) {
        for peer in (0..self.slots.len() as u32).map(Peer).filter(|&peer| peer != self.rank) {
            self.at(peer, |mailbox| mailbox.lose(self.rank, "it closed its queue", true));
        }
    }
}
