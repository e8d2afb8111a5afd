//! One collective call, described for any number of ranks.

use std::ops::Range;

use allfold::{Call, Collective, DataType};
use proptest::prelude::*;
use proptest::sample::select;

use super::{Mode, Operator, call, has_blocks, hash};

/// Up to this length is that of each block. A greater one is that of all blocks together.
const SHORT: usize = 20;

/// The ranks that make some choice: bit `rank % 32`.
#[derive(Debug, Clone, Copy)]
pub struct Ranks(u32);

impl Ranks {
    pub fn contains(self, rank: usize) -> bool {
        self.0 >> (rank % 32) & 1 == 1
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Case {
    pub collective: Collective,
    pub data_type: DataType,
    pub operator: Operator,
    pub len: usize,
    pub uneven: bool,
    pub in_place: Ranks,
    /// Of those in place, the ranks that say so by a pair of buffers, one within the other.
    pub aliased: Ranks,
    pub shared: Ranks,
    /// The ranks that make a blocking call, where the back end allows one.
    pub blocking: Ranks,
    /// Decides the data, the uneven counts, the root and the buffers' alignment.
    pub seed: u64,
}

/// Calls of one of `collectives`, from empty ones to `longest` elements.
pub fn cases(collectives: &[Collective], longest: usize) -> impl Strategy<Value = Case> + use<> {
    let arithmetic = (select(&DataType::ALL[..]), select(&Operator::ALL[..]))
        .prop_filter("bitwise on floats", |(data_type, operator)| operator.takes(*data_type));
    let len = prop_oneof![
        1 => 0..=1usize,
        2 => 0..SHORT,
        2 => 0..longest.min(2000),
        2 => (0..longest).prop_map(|len| len | 1),
    ];
    let ranks = || prop_oneof![Just(0), Just(u32::MAX), any::<u32>()].prop_map(Ranks);
    let choices = (ranks(), ranks(), ranks(), ranks());
    (select(collectives.to_vec()), arithmetic, len, any::<bool>(), choices, any::<u64>()).prop_map(
        |(collective, (data_type, operator), len, uneven, choices, seed)| {
            let (in_place, aliased, shared, blocking) = choices;
            let uneven = uneven && has_blocks(collective);
            Case {
                collective,
                data_type,
                operator,
                len,
                uneven,
                in_place,
                aliased,
                shared,
                blocking,
                seed,
            }
        },
    )
}

impl Case {
    /// An even call, on private buffers.
    pub fn plain(
        collective: Collective,
        data_type: DataType,
        operator: Operator,
        len: usize,
    ) -> Self {
        let [in_place, aliased, shared, blocking] = [Ranks(0); 4];
        let (uneven, seed) = (false, 0);
        Self {
            collective,
            data_type,
            operator,
            len,
            uneven,
            in_place,
            aliased,
            shared,
            blocking,
            seed,
        }
    }

    pub fn never_blocking(self) -> Self {
        Self { blocking: Ranks(0), ..self }
    }

    pub fn root(&self, ranks: usize) -> usize {
        self.seed as usize % ranks
    }

    /// The length of `rank`'s block for `peer`. Only in an all-to-all does it depend on `rank`.
    pub fn count(&self, rank: usize, peer: usize, ranks: usize) -> usize {
        let even = if self.len <= SHORT { self.len } else { self.len.div_ceil(ranks) };
        let either_in_place = self.in_place.contains(rank) || self.in_place.contains(peer);
        let noise = match self.collective {
            _ if !self.uneven => return even,
            Collective::AllToAll if either_in_place => {
                hash(self.seed, rank.min(peer), rank.max(peer))
            }
            Collective::AllToAll => hash(self.seed, rank, peer),
            _ => hash(self.seed, 0, peer),
        };
        if noise >> 62 == 0 { 0 } else { noise as usize % (2 * even + 1) }
    }

    /// Where `rank`'s block for `peer` lies among the others.
    pub fn block(&self, rank: usize, peer: usize, ranks: usize) -> Range<usize> {
        let start = (0..peer).map(|before| self.count(rank, before, ranks)).sum();
        start..start + self.count(rank, peer, ranks)
    }

    pub fn call(&self, mode: Mode, rank: usize, ranks: usize) -> Call {
        let root = self.root(ranks);
        let call = call(self.collective, self.operator.op(self.data_type, mode, rank), root);
        let mut counts: Vec<_> = (0..ranks).map(|peer| self.count(rank, peer, ranks)).collect();
        match self.collective {
            _ if !self.uneven => call,
            Collective::AllToAll => {
                let from: Vec<_> = (0..ranks).map(|peer| self.count(peer, rank, ranks)).collect();
                call.counts(&counts).receive_counts(&from)
            }
            Collective::Gather | Collective::Scatter
                if rank != root && !self.in_place.contains(rank) =>
            {
                // Such a rank need know only its own count.
                let own = counts[rank];
                counts.fill(0);
                counts[rank] = own;
                call.counts(&counts)
            }
            _ => call.counts(&counts),
        }
    }
}
