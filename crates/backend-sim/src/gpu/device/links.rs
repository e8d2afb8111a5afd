//! A worker's links, as in allfold-cuda's kernels/links.cuh.

use std::sync::atomic::Ordering::Acquire;

use allfold_gpu_core::Address;
use allfold_gpu_core::device::{Board, Endpoint, Message, Rings};

use super::Machine;

pub(super) const LOCK_AT: u64 = 0;
pub(super) const IS_DEAD_AT: u64 = 8;

/// A worker's counters, each of which has a word for each rank.
#[derive(Clone, Copy)]
pub(super) enum Counter {
    Received,
    Sent,
    Credits,
    HasLeft,
}

/// Where the calls so far and their history hash follow those.
const CALLS_AT: u64 = 256;

pub(super) fn board_of<'a>(endpoint: &Endpoint, machine: &Machine) -> &'a Board {
    // SAFETY: the heap finds only what is allocated, a board is atomics, and a step frees nothing.
    unsafe { &*machine.heap.locate(machine.process, endpoint.board, size_of::<Board>()).cast() }
}

pub(super) struct Links<'a, 'm> {
    pub machine: &'a mut Machine<'m>,
    pub endpoint: &'a Endpoint,
    pub worker: u32,
}

/// A message's slot.
#[derive(Clone, Copy)]
pub(super) struct Slot {
    pub header: Address,
    pub plain: Address,
    pub flag: u32,
}

impl Slot {
    /// Where its flagged data at `offset` lies.
    pub fn flagged(&self, offset: u64) -> Address {
        self.header + Rings::SLOT_HEADER_BYTES + 2 * offset
    }

    /// Where an offer's input, output and token lie.
    pub fn offer(&self) -> [Address; 3] {
        [16, 24, 32].map(|at| self.header + at)
    }
}

impl Links<'_, '_> {
    pub fn board<'b>(&self) -> &'b Board {
        board_of(self.endpoint, self.machine)
    }

    pub fn peers(&self) -> impl Iterator<Item = usize> + use<> {
        let Endpoint { rank, rings, .. } = *self.endpoint;
        (0..rings.ranks).filter(move |&peer| peer != rank)
    }

    pub fn bytes(&mut self, address: Address, bytes: usize) -> &mut [u8] {
        self.machine.heap.bytes(self.machine.process, address, bytes)
    }

    pub fn load(&mut self, word: Address) -> u64 {
        self.machine.heap.load(self.machine.process, word)
    }

    pub fn store(&mut self, word: Address, value: u64) {
        self.machine.heap.store(self.machine.process, word, value);
    }

    fn memory(&self, rank: usize) -> Address {
        let is_own = rank == self.endpoint.rank;
        if is_own { self.endpoint.memory } else { self.board().peers[rank].load(Acquire) }
    }

    /// The words of a worker's copy of the group's calls so far, and of their history hash.
    pub fn calls(&self, worker: u32) -> [Address; 2] {
        [0, 8].map(|at| self.endpoint.memory + self.endpoint.rings.counters(worker) + CALLS_AT + at)
    }

    fn counter(&mut self, owner: usize, counter: Counter, rank: usize) -> &mut [u8] {
        let at = (counter as usize * Rings::MOST_RANKS + rank) as u64 * 4;
        self.bytes(self.memory(owner) + self.endpoint.rings.counters(self.worker) + at, 4)
    }

    pub fn get(&mut self, counter: Counter, peer: usize) -> u32 {
        bytemuck::pod_read_unaligned(self.counter(self.endpoint.rank, counter, peer))
    }

    pub fn count(&mut self, counter: Counter, peer: usize) {
        let next = self.get(counter, peer).wrapping_add(1);
        self.counter(self.endpoint.rank, counter, peer).copy_from_slice(&next.to_ne_bytes());
    }

    /// Sets this rank's word of a counter of `peer`.
    pub fn tell(&mut self, peer: usize, counter: Counter, value: u32) {
        let word = self.counter(peer, counter, self.endpoint.rank);
        if *word != value.to_ne_bytes() {
            word.copy_from_slice(&value.to_ne_bytes());
            self.touch(peer);
        }
    }

    pub fn touch(&mut self, peer: usize) {
        self.machine.touched.push(self.memory(peer));
    }

    pub fn slot(&self, link @ [_, to]: [usize; 2], number: u32) -> Slot {
        let (rings, memory) = (&self.endpoint.rings, self.memory(to));
        let slot = rings.slot(self.worker, link, number);
        let (header, plain) = (memory + rings.header(slot), memory + rings.plain(slot));
        Slot { header, plain, flag: Rings::flag(number) }
    }

    /// The slot of the next message from `peer`.
    pub fn inbound(&mut self, peer: usize) -> Slot {
        let number = self.get(Counter::Received, peer);
        self.slot([peer, self.endpoint.rank], number)
    }

    /// The slot of the next message to `peer`.
    pub fn outbound(&mut self, peer: usize) -> Slot {
        let number = self.get(Counter::Sent, peer);
        self.slot([self.endpoint.rank, peer], number)
    }

    pub fn has_room(&mut self, peer: usize, wanted: u32) -> bool {
        assert!(wanted < Rings::SLOTS, "a flagged variant has too many messages on a link");
        self.get(Counter::Sent, peer).wrapping_sub(self.get(Counter::Credits, peer)) + wanted
            <= Rings::SLOTS
    }

    pub fn return_credits(&mut self, peer: usize) {
        let received = self.get(Counter::Received, peer);
        self.tell(peer, Counter::Credits, received);
    }

    /// `None` unless all its words have `flag`.
    pub fn read_flagged(&mut self, from: Address, bytes: usize, flag: u32) -> Option<Vec<u8>> {
        let words = self.bytes(from, 2 * bytes.next_multiple_of(8)).chunks(8);
        let has_come = words.clone().all(|word| word[4..] == flag.to_ne_bytes());
        has_come.then(|| words.flat_map(|word| &word[..4]).copied().take(bytes).collect())
    }

    pub fn write_flagged(&mut self, to: Address, data: &[u8], flag: u32) {
        let words = self.bytes(to, 2 * data.len().next_multiple_of(8));
        words.chunks_mut(8).for_each(|word| word[4..].copy_from_slice(&flag.to_ne_bytes()));
        for (word, half) in words.chunks_mut(8).zip(data.chunks(4)) {
            word[..half.len()].copy_from_slice(half);
        }
    }

    /// The stamp of the message in `slot`, if it has come.
    pub fn stamp(&mut self, slot: Slot) -> Option<u64> {
        self.read_flagged(slot.header, 8, slot.flag).map(|it| bytemuck::pod_read_unaligned(&it))
    }

    pub fn signal(&mut self, message: &Message, history: u64) {
        let slot = self.outbound(message.peer);
        self.write_flagged(slot.header, &message.stamp(history).to_ne_bytes(), slot.flag);
        self.touch(message.peer);
    }

    /// Tells the peers that this worker will never touch their buffers again.
    pub fn leave(&mut self) {
        if self.board().control().is_connected {
            self.peers().for_each(|peer| self.tell(peer, Counter::HasLeft, 1));
        }
    }
}
