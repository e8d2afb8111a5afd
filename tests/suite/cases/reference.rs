//! What each rank puts into a call, and what it must get out.

use std::ops::Range;

use allfold::Collective::*;

use super::numbers::Numbers;
use super::{Case, Mode, has_blocks, hash};

pub struct Reference {
    pub case: Case,
    pub mode: Mode,
    numbers: Numbers,
    /// The reduction of all inputs, if the collective has one.
    reduced: Vec<u8>,
}

impl Reference {
    pub fn new(case: Case, mode: Mode, ranks: usize) -> Self {
        let Case { data_type, operator, seed, .. } = case;
        let numbers = Numbers { data_type, operator, mode, ranks, seed };
        let mut reference = Self { case, mode, numbers, reduced: Vec::new() };
        if case.collective.reduces() {
            let all = 0..reference.input_len(0);
            reference.reduced = reference.elements(all, &|index| numbers.reduced(index));
        }
        reference
    }

    /// The bytes of `rank`'s input, unless it has none.
    pub fn input(&self, rank: usize) -> Option<Vec<u8>> {
        match self.case.collective {
            Scatter | Broadcast if rank != self.root() => None,
            _ => Some(self.part_of_input(rank, 0..self.input_len(rank))),
        }
    }

    /// The bytes of `rank`'s output, unless it has none.
    pub fn output(&self, rank: usize) -> Option<Vec<u8>> {
        let size = self.case.data_type.size();
        let everyone = 0..self.numbers.ranks;
        let sent_by = |peer| self.part_of_input(peer, self.block(peer, rank));
        match self.case.collective {
            Reduce | Gather if rank != self.root() => None,
            AllReduce | Reduce => Some(self.reduced.clone()),
            ReduceScatter => {
                let own = self.block(rank, rank);
                Some(self.reduced[own.start * size..own.end * size].to_vec())
            }
            AllGather | Gather => {
                Some(everyone.filter_map(|peer| self.input(peer)).collect::<Vec<_>>().concat())
            }
            Scatter => Some(sent_by(self.root())),
            AllToAll => Some(everyone.map(sent_by).collect::<Vec<_>>().concat()),
            _ => self.input(self.root()),
        }
    }

    /// The length of `rank`'s buffer in place, and where its input and its output lie there.
    pub fn in_place(&self, rank: usize) -> (usize, Range<usize>, Range<usize>) {
        let (len, own) = (self.larger_len(rank), self.block(rank, rank));
        match self.case.collective {
            ReduceScatter | Scatter => (len, 0..len, own),
            AllGather | Gather => (len, own, 0..len),
            _ => (len, 0..len, 0..len),
        }
    }

    fn root(&self) -> usize {
        self.case.root(self.numbers.ranks)
    }

    fn block(&self, rank: usize, peer: usize) -> Range<usize> {
        self.case.block(rank, peer, self.numbers.ranks)
    }

    fn larger_len(&self, rank: usize) -> usize {
        match has_blocks(self.case.collective) {
            true => self.block(rank, self.numbers.ranks - 1).end,
            false => self.case.len,
        }
    }

    fn input_len(&self, rank: usize) -> usize {
        match self.case.collective {
            AllGather | Gather => self.block(rank, rank).len(),
            _ => self.larger_len(rank),
        }
    }

    fn part_of_input(&self, rank: usize, part: Range<usize>) -> Vec<u8> {
        match self.case.collective.reduces() {
            true => self.elements(part, &|index| self.numbers.input(rank, index)),
            false => self.elements(part, &|index| hash(self.case.seed, rank, index)),
        }
    }

    fn elements(&self, indices: Range<usize>, element: &dyn Fn(usize) -> u64) -> Vec<u8> {
        let size = self.case.data_type.size();
        let len = indices.len() * size;
        // Whole words are quicker to write, and each element covers the excess of the one before.
        let mut bytes = vec![0; len + 8];
        for (at, index) in (0..).step_by(size).zip(indices) {
            *bytes[at..].first_chunk_mut().unwrap() = element(index).to_le_bytes();
        }
        bytes.truncate(len);
        bytes
    }
}
