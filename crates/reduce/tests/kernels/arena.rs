//! Buffers full of awkward values, at chosen alignments, with guard bytes between them.

use allfold_reduce::{DataType, Operands};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{RngAlgorithm, TestRng};

const LINE_BYTES: usize = 64;
const GUARD: u8 = 0xa5;

/// Where the operands of one call lie.
#[derive(Clone, Debug)]
pub struct Layout {
    /// Each source's distance from the start of a cache line.
    pub sources: Vec<usize>,
    pub destinations: Vec<Place>,
    pub streamed: u32,
}

#[derive(Clone, Copy, Debug)]
pub enum Place {
    /// A buffer of its own, this far from the start of a cache line.
    Apart(usize),
    /// The source of this number, modulo their count.
    Source(usize),
}

pub fn misalignment() -> impl Strategy<Value = usize> {
    prop_oneof![Just(0), Just(8), Just(40), 0..LINE_BYTES]
}

pub fn layout(sources: impl Strategy<Value = usize>) -> impl Strategy<Value = Layout> {
    let place =
        || prop_oneof![misalignment().prop_map(Place::Apart), (0..16usize).prop_map(Place::Source)];
    (
        sources.prop_flat_map(|count| vec(misalignment(), count)),
        prop_oneof![vec(place(), 1..=2), vec(place(), 1..=16)],
        prop_oneof![Just(0), any::<u32>()],
    )
        .prop_map(|(sources, destinations, streamed)| Layout {
            sources,
            destinations,
            streamed,
        })
}

/// Buffers in one allocation, so that one comparison also finds stray writes.
pub struct Arena {
    memory: Vec<u8>,
    sources: Vec<usize>,
    destinations: Vec<usize>,
    streamed: u32,
}

impl Arena {
    /// Makes room for `room_bytes` per operand, and fills the sources from `inputs`.
    pub fn new(layout: &Layout, inputs: &[&[u8]], room_bytes: usize) -> Self {
        let stride = room_bytes.next_multiple_of(LINE_BYTES) + 2 * LINE_BYTES;
        let mut memory = vec![GUARD; stride * (inputs.len() + layout.destinations.len() + 1)];
        let first = memory.as_ptr().addr().wrapping_neg() % LINE_BYTES + LINE_BYTES;
        let mut lines = (first..).step_by(stride);
        let mut allot = |misalignment| lines.next().unwrap() + misalignment;

        let sources: Vec<_> = layout.sources.iter().map(|&offset| allot(offset)).collect();
        for (&at, input) in sources.iter().zip(inputs) {
            memory[at..][..input.len()].copy_from_slice(input);
        }
        let destinations = (layout.destinations.iter())
            .map(|&place| match place {
                Place::Apart(offset) => allot(offset),
                Place::Source(i) => sources[i % sources.len()],
            })
            .collect();
        Self { memory, sources, destinations, streamed: layout.streamed }
    }

    /// Checks that `call` puts `expected` in every destination, and changes nothing else.
    pub fn check(mut self, expected: &[u8], call: impl FnOnce(&Operands<'_>)) {
        let mut after = self.memory.clone();
        for &at in &self.destinations {
            after[at..][..expected.len()].copy_from_slice(expected);
        }
        let base = self.memory.as_mut_ptr();
        let sources: Vec<_> =
            self.sources.iter().map(|&at| base.wrapping_add(at).cast_const()).collect();
        let destinations: Vec<_> =
            self.destinations.iter().map(|&at| base.wrapping_add(at)).collect();
        call(&Operands {
            sources: &sources,
            destinations: &destinations,
            bytes: expected.len(),
            streamed: self.streamed,
            upcoming: (self.streamed != 0).then(std::ptr::NonNull::dangling),
        });
        if self.memory != after {
            let at = self.memory.iter().zip(&after).position(|(a, b)| a != b).unwrap();
            let (got, wanted, starts) = (self.memory[at], after[at], self.destinations);
            panic!("byte {at} is {got:#x}, not {wanted:#x}; destinations start at {starts:?}");
        }
    }
}

/// The landmarks of a type's bits. For an integer, `infinity` is its greatest value. For
/// e4m3 it is 256, and the greatest fraction makes that NaN.
struct Fields {
    fraction_bits: u32,
    sign: u64,
    fraction: u64,
    infinity: u64,
    one: u64,
}

impl Fields {
    fn of(data_type: DataType) -> Self {
        let fraction_bits = match data_type {
            DataType::F8E4M3 => 3,
            DataType::F8E5M2 => 2,
            DataType::F16 => 10,
            DataType::BF16 => 7,
            DataType::F32 => 23,
            DataType::F64 => 52,
            _ => 0,
        };
        let sign = 1u64 << (8 * data_type.size() - 1);
        let fraction = (1 << fraction_bits) - 1;
        let infinity = (sign - 1) & !fraction;
        Self { fraction_bits, sign, fraction, infinity, one: infinity >> 1 & infinity }
    }
}

/// With either sign: zero, the least and greatest denormal and normal, one, infinity, and both
/// kinds of NaN.
pub fn edges(data_type: DataType) -> Vec<u64> {
    let Fields { sign, fraction, infinity, one, .. } = Fields::of(data_type);
    [0, 1, fraction, fraction + 1, infinity - 1, one, infinity, infinity | 1, infinity | fraction]
        .into_iter()
        .flat_map(|magnitude| [magnitude, magnitude | sign])
        .collect()
}

/// `count` elements. The seed also sets how many are special, so that some long trees stay finite.
pub fn elements(data_type: DataType, count: usize, seed: u64) -> Vec<u8> {
    let key = [seed | 1, !seed].map(u64::to_le_bytes).concat();
    let mut random = TestRng::from_seed(RngAlgorithm::XorShift, &key);
    let special_one_in = [1, 4, 64, 64][seed as usize % 4];
    let bits = 8 * data_type.size() as u32;
    let Fields { fraction_bits, sign, fraction, infinity, one } = Fields::of(data_type);

    let mut bytes = Vec::new();
    for _ in 0..count {
        let (noise, choice) = (random.next_u64(), random.next_u32() as usize);
        let magnitude = if (choice >> 8).is_multiple_of(special_one_in) {
            let (denormal, nan) = (noise & fraction, infinity | noise & fraction);
            [0, 0, 1, denormal, infinity - 1, infinity, infinity | 1, nan, noise][choice % 9]
        } else if data_type.is_float() {
            // Near one, where every addition rounds and so betrays its order.
            one - (2 << fraction_bits) + noise % (4 << fraction_bits)
        } else {
            noise | 1
        };
        let element = magnitude & !sign | noise >> 63 << (bits - 1);
        bytes.extend(&element.to_le_bytes()[..data_type.size()]);
    }
    bytes
}
