//! Checked traffic of every kind, from one rank to another.

use std::collections::VecDeque;
use std::sync::LazyLock;

use allfold_transport_core::{Access, Header, Post, Rdma, Remote, Span, Ticket, Transport};

use super::job::{Job, peer};
use crate::MAX_PAYLOAD;

const TRANSFERS: usize = 3;
const MAX_TRANSFER: usize = 160 << 10;
/// What a buffer holds while nothing may read or write it.
const UNUSED: u8 = 0xEE;

// The layout of an end's memory.
const COUNTER: usize = 0;
const SIGNAL: usize = 8;
const FRAME: usize = 64;
const BUFFERS: usize = FRAME + MAX_PAYLOAD;
const BYTES: usize = BUFFERS + TRANSFERS * MAX_TRANSFER;

/// Each payload is a part of this.
static PATTERN: LazyLock<Vec<u8>> =
    LazyLock::new(|| (0..MAX_PAYLOAD + 256).map(|at| (at % 233) as u8).collect());
static BLANK: [u8; MAX_TRANSFER] = [UNUSED; MAX_TRANSFER];

fn pattern(number: u64, len: usize) -> &'static [u8] {
    &PATTERN[number as usize % 233..][..len]
}

/// Registered memory, which must outlive the job.
pub struct Memory(Vec<u64>, *mut u8);

impl Memory {
    /// Returns it with its key.
    pub fn new(job: &mut Job, rank: usize) -> (Self, Vec<u8>) {
        let mut words = vec![0u64; BYTES / 8 + 8];
        let start = words.as_mut_ptr().cast::<u8>();
        let mut memory = Self(words, start.wrapping_add(start.align_offset(64)));
        memory.bytes(BUFFERS, BYTES - BUFFERS).fill(UNUSED);
        // SAFETY: the model touches memory only when it is told to, which ends before this does.
        let key = unsafe { job.ranks[rank].transport.register(memory.span(0, BYTES), None) };
        (memory, key.unwrap())
    }

    pub fn span(&self, offset: usize, len: usize) -> Span {
        assert!(offset + len + 64 <= 8 * self.0.len());
        Span::host(self.1.wrapping_add(offset), len)
    }

    pub fn bytes(&mut self, offset: usize, len: usize) -> &mut [u8] {
        // SAFETY: they lie within the words, and the model stands still while they are borrowed.
        unsafe { std::slice::from_raw_parts_mut(self.span(offset, len).start.cast_mut(), len) }
    }

    pub fn word(&mut self, offset: usize) -> &mut u64 {
        bytemuck::from_bytes_mut(self.bytes(offset, 8))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Put,
    Get,
    Rendezvous,
    Signal,
    FetchAdd,
}

struct Transfer {
    kind: Kind,
    number: u64,
    len: usize,
    /// The tickets of the two ends that have yet to end.
    tickets: [Option<Ticket>; 2],
}

pub struct Flow {
    pub ends: [usize; 2],
    memories: [Memory; 2],
    remote: Remote,
    /// The number and the length of each frame on its way.
    unread: VecDeque<(u64, usize)>,
    in_place: Option<Ticket>,
    transfers: [Option<Transfer>; TRANSFERS],
    numbers: u64,
    /// The latest signal that the target has seen, and the additions that are complete.
    signal: u64,
    additions: u64,
}

impl Flow {
    pub fn new(job: &mut Job, ends: [usize; 2]) -> Self {
        let [(near, _), (far, key)] = ends.map(|rank| Memory::new(job, rank));
        Self {
            ends,
            memories: [near, far],
            remote: job.ranks[ends[0]].transport.import(peer(ends[1]), &key).unwrap(),
            unread: VecDeque::new(),
            in_place: None,
            transfers: Default::default(),
            numbers: 0,
            signal: 0,
            additions: 0,
        }
    }

    pub fn send(&mut self, job: &mut Job, len: usize, is_registered: bool) {
        self.numbers += 1;
        let mut payload = Span::from(pattern(self.numbers, len));
        if is_registered && self.in_place.is_none() {
            self.memories[0].bytes(FRAME, len).copy_from_slice(pattern(self.numbers, len));
            payload = self.memories[0].span(FRAME, len);
        }
        let header = Header { stamp: self.numbers, ..Header::default() };
        // SAFETY: registered memory is left alone until its ticket ends.
        match unsafe {
            job.ranks[self.ends[0]].transport.send(peer(self.ends[1]), &header, payload)
        } {
            Post::TryAgain => return,
            Post::Done => {}
            Post::Pending(ticket) => self.in_place = Some(ticket),
        }
        self.unread.push_back((self.numbers, len));
    }

    /// Returns whether a frame had come.
    pub fn receive(&mut self, job: &mut Job) -> bool {
        let (from, transport) = (peer(self.ends[0]), &mut job.ranks[self.ends[1]].transport);
        let Some(frame) = transport.peek(from, 0) else { return false };
        assert_eq!(Some((frame.header.stamp, frame.len)), self.unread.pop_front());
        // SAFETY: the frame is lent until its release.
        let payload = unsafe { std::slice::from_raw_parts(frame.payload.as_ptr(), frame.len) };
        assert!(payload == pattern(frame.header.stamp, frame.len), "a frame is wrong");
        transport.release(from);
        true
    }

    pub fn start(&mut self, job: &mut Job, kind: Kind, len: usize) {
        // One signal and one addition at a time, so that each has only one right result.
        let is_single = matches!(kind, Kind::Signal | Kind::FetchAdd);
        let is_taken = is_single && self.transfers.iter().flatten().any(|it| it.kind == kind);
        let slot = self.transfers.iter().position(Option::is_none).filter(|_| !is_taken);
        let Some(slot) = slot else { return };
        self.numbers += 1;
        let len = if is_single { 8 } else { len.clamp(9, MAX_TRANSFER) };
        let (offset, [from, to]) = (BUFFERS + slot * MAX_TRANSFER, self.ends);
        for memory in &mut self.memories {
            assert!(memory.bytes(offset, len) == &BLANK[..len], "a write came after its end");
        }
        let [near, far] = self.memories.each_ref().map(|memory| memory.span(offset, len));
        let mut access = |access, offset: usize| {
            // SAFETY: both sides are registered, and are left alone until the ticket ends.
            match unsafe {
                job.ranks[from].transport.access(self.remote, offset as u64, access, near)
            } {
                Post::Pending(ticket) => Some([Some(ticket), None]),
                _ => None,
            }
        };
        let source = self.memories[usize::from(kind == Kind::Get)].bytes(offset, len);
        match kind {
            Kind::Signal => source.copy_from_slice(&self.numbers.to_ne_bytes()),
            _ => source.copy_from_slice(pattern(self.numbers, len)),
        }
        let tickets = match kind {
            Kind::Put => access(Access::Put, offset),
            Kind::Get => access(Access::Get, offset),
            Kind::Signal => access(Access::Put, SIGNAL),
            Kind::FetchAdd => access(Access::FetchAdd(1), COUNTER),
            // SAFETY: as above.
            Kind::Rendezvous => unsafe {
                let posted = job.ranks[to].transport.receive_rendezvous(peer(from), far);
                posted.and_then(|(received, tag)| {
                    let sent = job.ranks[from].transport.send_rendezvous(peer(to), tag, near)?;
                    Some([Some(sent), Some(received)])
                })
            },
        };
        match tickets {
            Some(tickets) => {
                self.transfers[slot] = Some(Transfer { kind, number: self.numbers, len, tickets });
            }
            None => source.fill(UNUSED),
        }
    }

    /// Checks all that has ended, and acts as the signals' target.
    pub fn check(&mut self, job: &mut Job) {
        let signal = std::mem::take(self.memories[1].word(SIGNAL));
        assert!(signal == 0 || signal > self.signal, "signal {signal} came twice");
        self.signal = self.signal.max(signal);
        assert!(*self.memories[1].word(COUNTER) <= self.additions + 1, "an addition ran twice");
        let mut has_ended = |end: usize, ticket: &mut Ticket| {
            job.ranks[self.ends[end]].freed.extract_if(.., |it| it == ticket).count() > 0
        };
        if self.in_place.take_if(|ticket| has_ended(0, ticket)).is_some() {
            self.memories[0].bytes(FRAME, MAX_PAYLOAD).fill(UNUSED);
        }
        for (slot, entry) in self.transfers.iter_mut().enumerate() {
            let Some(Transfer { kind, number, len, tickets }) = entry else { continue };
            (0..2).for_each(|end| _ = tickets[end].take_if(|ticket| has_ended(end, ticket)));
            if *tickets != [None; 2] {
                continue;
            }
            let offset = BUFFERS + slot * MAX_TRANSFER;
            let [near, far] = &mut self.memories;
            match kind {
                Kind::Signal => assert_eq!(self.signal, *number, "a signal was lost"),
                Kind::FetchAdd => {
                    assert_eq!(*near.word(offset), self.additions);
                    self.additions += 1;
                }
                _ => {
                    let is_right =
                        |it: &mut Memory| it.bytes(offset, *len) == pattern(*number, *len);
                    assert!(is_right(near) && is_right(far), "a {kind:?} is wrong");
                }
            }
            [near, far].into_iter().for_each(|memory| memory.bytes(offset, *len).fill(UNUSED));
            *entry = None;
        }
    }

    pub fn is_finished(&self) -> bool {
        self.unread.is_empty()
            && self.in_place.is_none()
            && self.transfers.iter().all(Option::is_none)
    }
}
