//! A command, in the form that a kernel reads.

use allfold_gpu_core::Command;
use allfold_reduce::{DataType, MAX_OPERANDS};
use bytemuck::{Pod, Zeroable};

pub(crate) const SLOT_WORDS: usize = 64;

const ENDS_TURN: u8 = 1;
const STOPS: u8 = 2;
const REDUCES: u8 = 4;
const SCALES: u8 = 8;
const IS_WIDE: u8 = 16;

const WIDEST_UNIT_BYTES: u64 = 16;

/// As in kernels/pass.cuh.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Slot {
    tag: u64,
    checksum: u64,
    /// Where the head, the body and the tail begin, and where the tail ends. The body moves in
    /// aligned units, and the others an element at a time.
    bounds: [u64; 4],
    /// 0 for none.
    divisor: u32,
    flags: u8,
    operator: u8,
    source_count: u8,
    destination_count: u8,
    body_unit_bytes: u32,
    /// No thread of this rank or above has work.
    busy_threads: u32,
    unused: [u64; 8],
    sources: [u64; MAX_OPERANDS],
    destinations: [u64; MAX_OPERANDS],
    /// The bits of each factor, in the type that it is multiplied in.
    factors: [u64; MAX_OPERANDS],
}

impl Slot {
    /// Ends this turn and all later ones.
    pub fn stop() -> Self {
        Self { flags: ENDS_TURN | STOPS, ..Self::zeroed() }
    }

    pub fn new(command: &Command, data_type: Option<DataType>, ends_turn: bool) -> Self {
        let Command { sources, destinations, bytes, arithmetic } = command;
        let mut slot = Self { flags: if ends_turn { ENDS_TURN } else { 0 }, ..Self::zeroed() };
        let (Some(&first), false) = (sources.first(), destinations.is_empty()) else {
            return slot;
        };
        slot.source_count = sources.len() as u8;
        slot.sources[..sources.len()].copy_from_slice(sources);
        slot.destination_count = destinations.len() as u8;
        slot.destinations[..destinations.len()].copy_from_slice(destinations);

        let differences = sources.iter().chain(destinations).map(|address| address ^ first);
        let unit = 1 << differences.fold(WIDEST_UNIT_BYTES, |all, it| all | it).trailing_zeros();
        let bytes = *bytes as u64;
        let head = (first.wrapping_neg() & (unit - 1)).min(bytes);
        slot.bounds = [0, head, bytes - ((bytes - head) & (unit - 1)), bytes];
        slot.body_unit_bytes = unit as u32;
        slot.busy_threads =
            (bytes >> unit.ilog2()).clamp(WIDEST_UNIT_BYTES, u32::MAX.into()) as u32;

        if let Some(arithmetic) = arithmetic {
            let data_type = data_type.expect("a launch that reduces has a type");
            debug_assert!((first | unit | bytes).is_multiple_of(data_type.size() as u64));
            slot.operator = arithmetic.operator as u8;
            slot.divisor = arithmetic.divisor.map_or(0, u32::from);
            slot.flags |= REDUCES;
            slot.flags |= if arithmetic.factors.is_empty() { 0 } else { SCALES };
            slot.flags |= if arithmetic.wide { IS_WIDE } else { 0 };
            for (bits, &factor) in slot.factors.iter_mut().zip(&arithmetic.factors) {
                *bits = match data_type {
                    DataType::F64 => factor.to_bits(),
                    _ if data_type.is_float() => (factor as f32).to_bits().into(),
                    _ => factor as i64 as u64,
                };
            }
        }
        slot
    }

    /// The words to store, with the checksum by which a kernel tells that it has read them all.
    pub fn seal(self, tag: u64) -> [u64; SLOT_WORDS] {
        let mut words: [u64; SLOT_WORDS] = bytemuck::cast(Self { tag, ..self });
        let covered = (0..).zip(words).filter(|&(index, _)| index != 1);
        words[1] = covered.fold(0, |sum, (index, word)| mix(word, index).wrapping_add(sum));
        words
    }
}

/// As in kernels/turn.cu.
fn mix(word: u64, index: u64) -> u64 {
    let mixed = word.wrapping_add(index).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mixed ^ mixed >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93)
}

#[cfg(test)]
mod tests {
    use allfold_gpu_core::Arithmetic;
    use allfold_reduce::Operator;

    use super::*;

    #[test]
    fn the_body_has_the_widest_unit_that_all_operands_allow() {
        let layout = |to, from, bytes| {
            let slot = Slot::new(&Command::copy(to, from, bytes), None, false);
            (slot.body_unit_bytes, slot.bounds)
        };
        assert_eq!(layout(0x1000, 0x2000, 64), (16, [0, 0, 64, 64]));
        assert_eq!(layout(0x1003, 0x2013, 64), (16, [0, 13, 61, 64]));
        assert_eq!(layout(0x1003, 0x2013, 5), (16, [0, 5, 5, 5]));
        assert_eq!(layout(0x1001, 0x2005, 64), (4, [0, 3, 63, 64]));
        assert_eq!(layout(0x1001, 0x2000, 5 << 30), (1, [0, 0, 5 << 30, 5 << 30]));
    }

    #[test]
    fn factors_take_the_type_that_they_multiply_in() {
        let factors = [-3.0].into_iter().collect();
        let arithmetic = Arithmetic { operator: Operator::Sum, divisor: None, factors, wide: true };
        let command = Command { arithmetic: Some(arithmetic), ..Command::copy(16, 32, 8) };
        let slot = |data_type| Slot::new(&command, Some(data_type), true);
        assert_eq!(slot(DataType::BF16).factors[0], 0xc040_0000);
        assert_eq!(slot(DataType::F64).factors[0], 0xc008 << 48);
        assert_eq!(slot(DataType::U8).factors[0], -3_i64 as u64);
        assert_eq!(slot(DataType::U8).flags, ENDS_TURN | REDUCES | SCALES | IS_WIDE);
    }

    #[test]
    fn the_checksum_covers_every_other_word() {
        let slot = Slot::new(&Command::copy(16, 32, 8), None, true);
        assert_ne!(slot.seal(1)[1], slot.seal(2)[1]);
        for index in 2..SLOT_WORDS {
            let mut words: [u64; SLOT_WORDS] = bytemuck::cast(slot);
            words[index] ^= 1 << index;
            assert_ne!(bytemuck::cast::<_, Slot>(words).seal(1)[1], slot.seal(1)[1]);
        }
    }
}
