//! What each rank puts into a call, and what it must get out.

use std::ops::Range;

use allfold::Call;
use allfold::Collective::{self, *};

use crate::scenario::{CallSpec, Op};

/// Small enough that no sum overflows.
pub fn element(salt: u64, rank: usize, index: usize) -> u32 {
    let word = (salt ^ (rank as u64) << 32).wrapping_add(index as u64);
    let word = word.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((word ^ word >> 32).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 40) as u32
}

/// One rank's arguments and expected result.
pub struct RankData {
    pub call: Call,
    pub input: Vec<u32>,
    pub output_len: usize,
    /// `None` where the call gives this rank nothing.
    pub expected: Option<Vec<u32>>,
    /// Where the input and the output start in the one buffer of a call in place.
    pub in_place: Option<(usize, usize)>,
}

impl CallSpec {
    pub fn plain(collective: Collective, len: usize) -> Self {
        let (is_float, root, is_uneven, is_in_place, is_shared, salt) = Default::default();
        Self {
            collective,
            op: Op::Sum,
            is_float,
            root,
            len,
            is_uneven,
            is_in_place,
            is_shared,
            salt,
        }
    }

    /// The length of block number `block` on `rank`.
    fn count(&self, rank: usize, block: usize) -> usize {
        let rank = if self.collective == AllToAll { rank } else { 0 };
        match self.is_uneven {
            true => element(!self.salt, rank, block) as usize % (self.len + 1),
            false => self.len,
        }
    }

    fn block(&self, rank: usize, block: usize) -> Range<usize> {
        let start = (0..block).map(|before| self.count(rank, before)).sum();
        start..start + self.count(rank, block)
    }

    /// A float is a whole number, small enough that any order of adding gives the same bits.
    fn value(&self, rank: usize, index: usize) -> u32 {
        element(self.salt, rank, index) >> if self.is_float { 6 } else { 0 }
    }

    /// The bits of `value` over `divisor`.
    fn word(&self, value: u32, divisor: usize) -> u32 {
        if self.is_float { (value as f32 / divisor as f32).to_bits() } else { value }
    }

    fn data(&self, rank: usize, indices: Range<usize>) -> impl Iterator<Item = u32> {
        indices.map(move |index| self.word(self.value(rank, index), 1))
    }

    fn reduced(&self, size: usize, indices: Range<usize>) -> Vec<u32> {
        let total = |index| {
            let values = (0..size).map(|rank| self.value(rank, index));
            if self.op == Op::Max { values.max().unwrap_or(0) } else { values.sum() }
        };
        let divisor = if self.op == Op::Average { size } else { 1 };
        indices.map(|index| self.word(total(index), divisor)).collect()
    }

    fn call(&self, rank: usize, size: usize) -> Call {
        let op = match self.op {
            Op::Sum => allfold::Op::Sum,
            Op::Max => allfold::Op::Max,
            Op::Average => allfold::Op::Average,
        };
        let call = match self.collective {
            AllReduce => Call::all_reduce(op),
            Reduce => Call::reduce(op, self.root),
            ReduceScatter => Call::reduce_scatter(op),
            AllGather => Call::all_gather(),
            Gather => Call::gather(self.root),
            Scatter => Call::scatter(self.root),
            Broadcast => Call::broadcast(self.root),
            AllToAll => Call::all_to_all(),
            Barrier => Call::barrier(),
            other => unreachable!("the scenarios do not know {other}"),
        };
        if !self.is_uneven {
            return call;
        }
        let call = call.counts(&Vec::from_iter((0..size).map(|peer| self.count(rank, peer))));
        match self.collective {
            AllToAll => {
                call.receive_counts(&Vec::from_iter((0..size).map(|peer| self.count(peer, rank))))
            }
            _ => call,
        }
    }

    pub fn rank_data(&self, rank: usize, size: usize) -> RankData {
        let (own, whole) = (self.block(rank, rank), self.block(rank, size - 1).end);
        let (input_len, starts) = match self.collective {
            Barrier => (0, (0, 0)),
            ReduceScatter | Scatter => (whole, (0, own.start)),
            AllGather | Gather => (own.len(), (own.start, 0)),
            AllToAll => (whole, (0, 0)),
            _ => (self.len, (0, 0)),
        };
        let peers = 0..size;
        let output = match self.collective {
            AllReduce | Reduce => self.reduced(size, 0..self.len),
            ReduceScatter => self.reduced(size, own),
            AllGather | Gather => {
                peers.flat_map(|peer| self.data(peer, 0..self.count(peer, peer))).collect()
            }
            Scatter => self.data(self.root, own).collect(),
            AllToAll => peers.flat_map(|peer| self.data(peer, self.block(peer, rank))).collect(),
            _ => self.data(self.root, 0..input_len).collect(),
        };
        let gets_output = !matches!(self.collective, Reduce | Gather) || rank == self.root;
        let can_be_in_place = !(self.collective == AllToAll && self.is_uneven);
        RankData {
            call: self.call(rank, size),
            input: self.data(rank, 0..input_len).collect(),
            output_len: output.len(),
            expected: gets_output.then_some(output),
            in_place: (self.is_in_place && can_be_in_place).then_some(starts),
        }
    }
}
