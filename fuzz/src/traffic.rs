//! Three ranks of a back end on a model of its network. Ranks 1 and 2 each talk to rank 0.
//!
//! While all keep to the protocol, everything must arrive, whole and in order. Once rank 1 has
//! broken it, links may end, but nothing may panic, hang, or lend or touch the wrong memory.

use std::collections::VecDeque;
use std::sync::LazyLock;
use std::task::Waker;

use allfold_transport_core::{
    Access, Claim, Event, Header, PAYLOAD_ALIGN, Peer, Post, Span, Ticket, Transport,
};
use arbitrary::Arbitrary;

use crate::pipe::{Pipes, Tampering};

pub const VICTIM: Peer = Peer(0);
pub const FORGER: Peer = Peer(1);
const ENDS: [(usize, usize); 4] = [(1, 0), (0, 1), (2, 0), (0, 2)];

/// The longest frame of any back end.
const MAX_LEN: usize = 256 << 10;
const SOURCE_BYTES: usize = MAX_LEN + 256;
/// What a rank has for the destinations of transfers. Each is followed by a gap.
const ROOM_BYTES: usize = 256 << 10;
const GAP_BYTES: usize = 64;
/// The bytes of one input's frames, each counted with some more.
const BUDGET_BYTES: usize = 3 << 20;
const FRAME_COST: usize = 2 << 10;

/// Each payload is a part of this.
static SOURCE: LazyLock<Vec<u8>> =
    LazyLock::new(|| (0..SOURCE_BYTES).map(|at| (at % 251) as u8 + 1).collect());

/// What lies under the transports.
pub trait Model {
    type Transport: Transport;
    type Act;

    /// Returns whether that broke the protocol.
    fn act(&mut self, ranks: &mut [Self::Transport], act: &Self::Act) -> bool;
    /// Delivers all that is on its way. Returns whether there was anything.
    fn deliver(&mut self) -> bool;
    /// Lets the transports' timers expire. Returns whether any was set.
    fn pass_time(&mut self, _ranks: &mut [Self::Transport]) -> bool {
        false
    }
    /// Whether a transport may lend these bytes.
    fn may_lend(&self, start: *const u8, len: usize) -> bool;
}

#[derive(Debug, Arbitrary)]
pub enum Step<Act> {
    /// The number names the caller and its peer.
    Call(u8, Call),
    Network(Act),
    /// Alters what rank 1 has said on the side link.
    Side(Tampering),
    Settle,
    /// Sends a few frames each way, which opens every link.
    Warm(Len),
}

#[derive(Debug, Arbitrary)]
pub enum Call {
    Send {
        len: Len,
        count: u8,
        in_place: bool,
    },
    /// Frames that the peer takes as they come.
    Stream {
        len: Len,
        count: u8,
    },
    /// Takes what the network brings between a claim and its commit.
    Linger(Len),
    Receive(u8),
    Peek,
    Poll,
    Drain,
    Whole {
        len: Len,
        is_cancelled: bool,
        is_sent: bool,
    },
    Get {
        len: Len,
        key_change: Option<(u8, u8)>,
    },
    Abort,
}

#[derive(Debug, Clone, Copy, Arbitrary)]
pub struct Len(u16, u8);

impl Len {
    fn within(self, most: usize) -> usize {
        (usize::from(self.0) * 8 / (1 << (self.1 % 12))).min(most)
    }
}

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Line(#[expect(dead_code, reason = "it is used through pointers")] [u8; 64]);

/// A rank's registered memory: the source, and then the room for destinations.
struct Memory {
    lines: Vec<Line>,
    key: Vec<u8>,
    /// The offset and length of each destination, and whether the source must arrive in it.
    destinations: Vec<(usize, usize, bool)>,
    tickets: Vec<Ticket>,
}

impl Memory {
    fn span(&self, offset: usize, len: usize) -> Span {
        Span::host(self.lines.as_ptr().cast::<u8>().wrapping_add(offset), len)
    }

    fn destination(&mut self, len: usize, is_filled: bool) -> Option<Span> {
        let last = self.destinations.last();
        let offset = last.map_or(SOURCE_BYTES, |&(offset, len, _)| offset + len + GAP_BYTES);
        let fits = len > 0 && offset + len + GAP_BYTES <= SOURCE_BYTES + ROOM_BYTES;
        fits.then(|| self.destinations.push((offset, len, is_filled)))?;
        Some(self.span(offset, len))
    }
}

/// # Safety
///
/// The bytes are mapped, and stay so and unchanged while the result is used.
unsafe fn bytes<'a>(span: Span) -> &'a [u8] {
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts(span.start, span.len) }
}

fn header(number: usize) -> Header {
    Header { channel: number as u64 / 3, stamp: !(number as u64), flow: number as u32 }
}

struct Job<M: Model> {
    // The transports go before the memory that they have registered.
    ranks: Vec<M::Transport>,
    memories: Vec<Memory>,
    model: M,
    /// For each of the `ENDS`, the number and the length of each frame on its way.
    unread: [VecDeque<(usize, usize)>; 4],
    frames: usize,
    budget: usize,
    is_true: bool,
    is_cut: bool,
}

/// Returns whether all kept to the protocol. `side` is what the ranks' side links run on.
pub fn run<M: Model>(
    model: M,
    mut ranks: Vec<M::Transport>,
    side: &Pipes,
    steps: &[Step<M::Act>],
) -> bool {
    let memory = |rank: &mut M::Transport| {
        let mut lines = vec![Line([0; 64]); (SOURCE_BYTES + ROOM_BYTES) / 64];
        let span = Span::host(lines.as_mut_ptr().cast(), SOURCE_BYTES + ROOM_BYTES);
        // SAFETY: the lines are that long, and outlive the transport.
        let key = unsafe {
            span.start.cast_mut().copy_from(SOURCE.as_ptr(), SOURCE_BYTES);
            rank.rdma().unwrap().register(span, None).unwrap()
        };
        Memory { lines, key, destinations: Vec::new(), tickets: Vec::new() }
    };
    let memories = ranks.iter_mut().map(memory).collect();
    let (unread, budget) = (Default::default(), BUDGET_BYTES);
    let mut job =
        Job { ranks, memories, model, unread, frames: 0, budget, is_true: true, is_cut: false };
    for step in steps.iter().take(200) {
        match step {
            Step::Call(ends, call) => job.call(usize::from(*ends) % ENDS.len(), call),
            Step::Network(act) => job.is_true &= !job.model.act(&mut job.ranks, act),
            Step::Side(tampering) => {
                job.is_true = false;
                side.network().tamper(FORGER, VICTIM, tampering);
            }
            Step::Settle => job.settle(|_| false),
            &Step::Warm(len) => {
                (0..ENDS.len()).for_each(|ends| job.call(ends, &Call::Stream { len, count: 1 }));
                job.settle(|_| false);
            }
        }
    }
    job.finish();
    job.is_true
}

impl<M: Model> Job<M> {
    fn call(&mut self, ends: usize, call: &Call) {
        let ((me, other), back) = (ENDS[ends], ends ^ 1);
        let peer = Peer(other as u32);
        match *call {
            Call::Send { len, count, in_place } => {
                (0..=count).all(|_| self.send(ends, len, in_place, false));
            }
            Call::Stream { len, count } => {
                for _ in 0..=count {
                    if !self.send(ends, len, false, false) {
                        self.settle(|job| job.receive(ends, true));
                        if !self.send(ends, len, false, false) {
                            break;
                        }
                    }
                }
            }
            Call::Linger(len) => _ = self.send(ends, len, false, true),
            Call::Receive(count) => _ = (0..=count).all(|_| self.receive(back, true)),
            Call::Peek => _ = self.receive(back, false),
            Call::Poll => _ = self.poll(me),
            Call::Drain => _ = (self.ranks[me].flush(), self.ranks[me].is_drained()),
            Call::Whole { len, is_cancelled, is_sent } => {
                self.move_rendezvous(ends, len.within(MAX_LEN), is_cancelled, is_sent);
            }
            Call::Get { len, key_change } => {
                self.get(ends, len.within(MAX_LEN), key_change.filter(|_| peer == FORGER));
            }
            Call::Abort => {
                self.is_cut = true;
                self.ranks[me].abort(peer, "it was told to");
            }
        }
    }

    fn send(&mut self, ends: usize, len: Len, in_place: bool, lingers: bool) -> bool {
        let ((me, other), number) = (ENDS[ends], self.frames);
        let (rank, peer) = (&mut self.ranks[me], Peer(other as u32));
        let len = len.within(rank.link(peer).max_payload);
        let Some(budget) = self.budget.checked_sub(len + FRAME_COST) else { return false };
        let payload = self.memories[me].span(number % 256, len);
        if in_place {
            // SAFETY: the memory outlives the transport.
            match unsafe { rank.send(peer, &header(number), payload) } {
                Post::Done => {}
                Post::Pending(ticket) => self.memories[me].tickets.push(ticket),
                Post::TryAgain => return false,
            }
        } else {
            let Some(slot) = rank.claim(peer, len, Claim::Fresh) else { return false };
            assert!(self.model.may_lend(slot.as_ptr(), len));
            // SAFETY: the claim lends this many bytes.
            unsafe { slot.as_ptr().copy_from(payload.start, len) };
            if lingers {
                self.model.deliver();
                rank.peek(peer, 0);
            }
            rank.commit(peer, &header(number));
        }
        self.unread[ends].push_back((number, len));
        (self.budget, self.frames) = (budget, number + 1);
        true
    }

    /// Returns whether a frame had come this way.
    fn receive(&mut self, ends: usize, releases: bool) -> bool {
        let (peer, rank) = (Peer(ENDS[ends].0 as u32), &mut self.ranks[ENDS[ends].1]);
        let Some(frame) = rank.peek(peer, 0) else { return false };
        let start = frame.payload.as_ptr();
        assert!(frame.len <= rank.link(peer).max_payload && self.model.may_lend(start, frame.len));
        assert!(start.addr().is_multiple_of(PAYLOAD_ALIGN));
        if self.is_true {
            let (number, len) = self.unread[ends][0];
            assert_eq!(frame.header, header(number));
            // SAFETY: the frame is lent until its release.
            assert!(
                unsafe { bytes(Span::host(start, frame.len)) } == &SOURCE[number % 256..][..len]
            );
        }
        if releases {
            rank.release(peer);
            self.unread[ends].pop_front();
        }
        true
    }

    fn move_rendezvous(&mut self, ends: usize, len: usize, is_cancelled: bool, is_sent: bool) {
        let (from, to) = ENDS[ends];
        let Some(destination) = self.memories[to].destination(len, false) else { return };
        let receiver = self.ranks[to].rdma().unwrap();
        // SAFETY: the memory outlives the transport, and nothing else uses this part.
        let posted = unsafe { receiver.receive_rendezvous(Peer(from as u32), destination) };
        let Some((received, tag)) = posted else { return };
        if is_cancelled {
            receiver.cancel_receive(received);
        }
        let (sender, source) = (self.ranks[from].rdma().unwrap(), self.memories[from].span(0, len));
        // SAFETY: the memory outlives the transport.
        let sent = is_sent.then(|| unsafe { sender.send_rendezvous(Peer(to as u32), tag, source) });
        self.memories[from].tickets.extend(sent.flatten());
        if sent.flatten().is_some() && !is_cancelled {
            self.memories[to].tickets.push(received);
            self.memories[to].destinations.last_mut().unwrap().2 = true;
        }
    }

    fn get(&mut self, ends: usize, len: usize, key_change: Option<(u8, u8)>) {
        let (me, other) = ENDS[ends];
        let mut key = self.memories[other].key.clone();
        if let Some((at, value)) = key_change {
            self.is_true = false;
            match key.get_mut(usize::from(at)) {
                Some(byte) => *byte = value,
                None => key.resize(value.into(), 0),
            }
        }
        let (rdma, memory) = (self.ranks[me].rdma().unwrap(), &mut self.memories[me]);
        let Ok(remote) = rdma.import(Peer(other as u32), &key) else {
            return assert!(key_change.is_some());
        };
        let Some(local) = memory.destination(len, false) else { return };
        // SAFETY: the memory outlives the transport, and the model checks the far side.
        if let Post::Pending(ticket) = unsafe { rdma.access(remote, 0, Access::Get, local) } {
            memory.tickets.push(ticket);
            memory.destinations.last_mut().unwrap().2 = true;
        }
    }

    /// Returns whether a ticket or a link has ended.
    fn poll(&mut self, me: usize) -> bool {
        let (mut events, tickets) = (Vec::new(), &mut self.memories[me].tickets);
        // After this, no transport waits for a clock to look at its side link.
        let _ = self.ranks[me].arm(Waker::noop());
        self.ranks[me].poll(&mut events);
        events.retain(|event| !matches!(event, Event::Readable(_)));
        for event in &events {
            match event {
                Event::SourceFree(ticket) if tickets.contains(ticket) => {
                    tickets.retain(|other| other != ticket);
                }
                Event::Lost { .. } if self.is_cut => {}
                Event::Interrupted { .. } | Event::Resumed(_) | Event::Notice(_) => {}
                _ => assert!(!self.is_true, "rank {me} reports {event:?}"),
            }
        }
        assert!(self.ranks[me].reserved_bytes() < 64 << 20);
        !events.is_empty()
    }

    /// Runs all until nothing moves. `work` returns whether it has done any.
    fn settle(&mut self, mut work: impl FnMut(&mut Self) -> bool) {
        let mut quiet_rounds = 0;
        for _ in 0..10_000 {
            let mut moved = self.model.deliver();
            // A link to a rank that lies may be tried for ever.
            moved |= self.model.pass_time(&mut self.ranks) && self.is_true;
            (0..self.ranks.len()).for_each(|me| moved |= self.poll(me));
            while work(self) {
                moved = true;
            }
            // What moves on the side links is not seen here, and takes up to three rounds.
            quiet_rounds = if moved { 0 } else { quiet_rounds + 1 };
            if quiet_rounds > 3 {
                return;
            }
        }
        panic!("the ranks never come to rest");
    }

    fn finish(&mut self) {
        self.settle(|job| (0..ENDS.len()).any(|ends| job.receive(ends, true)));
        let is_whole = self.is_true && !self.is_cut;
        if is_whole {
            assert!(self.unread.iter().all(VecDeque::is_empty));
            assert!(self.memories.iter().all(|memory| memory.tickets.is_empty()));
            self.ranks.iter_mut().for_each(|rank| _ = rank.is_drained());
            self.settle(|_| false);
            assert!(self.ranks.iter_mut().all(Transport::is_drained));
        }
        // With a false hello, rank 1 can have its own memory written to.
        for memory in self.memories.iter().step_by(if self.is_true { 1 } else { 2 }) {
            // SAFETY: nothing runs meanwhile.
            let part = |offset, len| unsafe { bytes(memory.span(offset, len)) };
            assert!(part(0, SOURCE_BYTES) == *SOURCE);
            for &(offset, len, is_filled) in &memory.destinations {
                assert_eq!(part(offset + len, GAP_BYTES), [0; GAP_BYTES]);
                assert!(!(is_whole && is_filled) || part(offset, len) == &SOURCE[..len]);
            }
        }
    }
}
