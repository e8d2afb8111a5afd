//! A command, in the form that a kernel reads.

use std::mem::offset_of;

use allfold_gpu_core::{Arithmetic, Command};
use allfold_reduce::{Average, Conversion, DataType, MAX_OPERANDS, Operator};
use bytemuck::{Pod, Zeroable};

pub(crate) const SLOT_WORDS: usize = 64;

const ENDS_KERNEL: u8 = 1;
const STOPS: u8 = 2;
const REDUCES: u8 = 4;
const SCALES: u8 = 8;
const WIDENS: u8 = 16;
const NARROWS: u8 = 32;
/// The short float that it converts is bf16 and not f16, or e5m2 and not e4m3.
const HAS_LONG_EXPONENT: u8 = 64;
/// It starts or ends an average of anything but short floats.
const HAS_SUMS: u8 = 128;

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
    /// The commands with lower tags must be complete first.
    after: u64,
    /// A scale, or the headroom of an average, in the bits of the type that it is multiplied in.
    factor: u64,
    /// The elements of an average, or the short floats that are converted.
    element_bytes: u32,
    is_signed: u32,
    unused: [u64; 21],
    sources: [u64; MAX_OPERANDS],
    destinations: [u64; MAX_OPERANDS],
}

impl Slot {
    /// Ends this kernel, and all later ones if it `stops`.
    pub fn marker(stops: bool) -> Self {
        Self { flags: ENDS_KERNEL | if stops { STOPS } else { 0 }, ..Self::zeroed() }
    }

    pub fn new(command: &Command, data_type: Option<DataType>, after: u64) -> Self {
        let Command { sources, destinations, bytes, arithmetic } = command;
        let mut slot = Self { after, ..Self::zeroed() };
        if sources.is_empty() || destinations.is_empty() {
            return slot;
        }
        slot.source_count = sources.len() as u8;
        slot.sources[..sources.len()].copy_from_slice(sources);
        slot.destination_count = destinations.len() as u8;
        slot.destinations[..destinations.len()].copy_from_slice(destinations);
        let only_unit = arithmetic.and_then(|arithmetic| {
            slot.set_arithmetic(arithmetic, data_type.expect("a launch that reduces has a type"))
        });
        let (unit, start) = only_unit.map_or_else(|| slot.widest_unit(), |unit| (unit as u64, 0));
        let bytes = *bytes as u64;
        let head = (start.wrapping_neg() & (unit - 1)).min(bytes);
        slot.bounds = [0, head, bytes - ((bytes - head) & (unit - 1)), bytes];
        slot.body_unit_bytes = unit as u32;
        slot.busy_threads =
            (bytes >> unit.ilog2()).clamp(WIDEST_UNIT_BYTES, u32::MAX.into()) as u32;
        slot
    }

    /// The words that `arithmetic` sets, and the size of an element if the kernel must take them one
    /// at a time. See `fill_slot` in kernels/calls.cu.
    pub fn arithmetic(arithmetic: Arithmetic, data_type: DataType) -> ([u64; 3], Option<usize>) {
        let mut slot = Self::zeroed();
        let only_unit = slot.set_arithmetic(arithmetic, data_type);
        let words: &[u64; SLOT_WORDS] = bytemuck::cast_ref(&slot);
        let fields =
            [offset_of!(Self, divisor), offset_of!(Self, factor), offset_of!(Self, element_bytes)];
        (fields.map(|at| words[at / 8]), only_unit)
    }

    /// The widest unit to which all operands are aligned alike, and where the first starts.
    fn widest_unit(&self) -> (u64, u64) {
        // A short float that is converted counts as lying where its f32 would.
        let doublings = if self.element_bytes == 1 { 2 } else { 1 };
        let shift = |flag| if self.flags & flag != 0 { doublings } else { 0 };
        let sources = self.sources[..self.source_count.into()].iter();
        let destinations = self.destinations[..self.destination_count.into()].iter();
        let starts = (sources.map(|it| it << shift(WIDENS)))
            .chain(destinations.map(|it| it << shift(NARROWS)));
        let first = self.sources[0] << shift(WIDENS);
        let differences = starts.fold(WIDEST_UNIT_BYTES, |all, it| all | (it ^ first));
        match 1 << differences.trailing_zeros() {
            8 if self.flags & (WIDENS | NARROWS) != 0 => (4, first),
            unit => (unit, first),
        }
    }

    /// Returns the size of an element if the kernel must take them one at a time.
    fn set_arithmetic(&mut self, arithmetic: Arithmetic, data_type: DataType) -> Option<usize> {
        let exponent = |it| match it {
            DataType::BF16 | DataType::F8E5M2 => HAS_LONG_EXPONENT,
            _ => 0,
        };
        self.flags |= REDUCES;
        match arithmetic {
            Arithmetic::Reduce { operator, divisor } => {
                self.operator = operator as u8;
                let count = divisor.filter(|_| operator == Operator::Sum)?;
                self.set_average(Average { data_type, count });
                (!data_type.is_float()).then_some(data_type.size())
            }
            Arithmetic::Convert(Conversion::Scale { from, to, factor }) => {
                self.flags |= exponent(from) | exponent(to);
                self.element_bytes = from.size().min(to.size()) as u32;
                self.flags |= match (from == data_type, to == data_type) {
                    (true, true) => SCALES,
                    (true, false) => NARROWS,
                    (false, _) => WIDENS,
                };
                self.set_factor(factor, data_type);
                None
            }
            Arithmetic::Convert(
                way @ (Conversion::StartAverage(average) | Conversion::EndAverage(average)),
            ) => {
                let has_sums = !average.data_type.is_short_float();
                self.flags |=
                    if way == Conversion::StartAverage(average) { WIDENS } else { NARROWS };
                self.flags |= if has_sums { HAS_SUMS } else { exponent(average.data_type) };
                self.set_average(average);
                has_sums.then(|| average.sum_bytes())
            }
        }
    }

    fn set_average(&mut self, average: Average) {
        use DataType::*;
        let Average { data_type, count } = average;
        (self.divisor, self.element_bytes) = (count.get(), data_type.size() as u32);
        self.is_signed = matches!(data_type, I8 | I16 | I32 | I64).into();
        self.set_factor(average.headroom(), data_type);
    }

    fn set_factor(&mut self, factor: f64, data_type: DataType) {
        self.factor = match data_type {
            DataType::F64 => factor.to_bits(),
            _ if data_type.is_float() => (factor as f32).to_bits().into(),
            _ => factor as i64 as u64,
        };
    }

    /// The words to store, with the checksum by which a kernel tells that it has read them all.
    pub fn with_checksum(self, tag: u64) -> [u64; SLOT_WORDS] {
        let mut words: [u64; SLOT_WORDS] = bytemuck::cast(Self { tag, ..self });
        let covered = (0..).zip(words).filter(|&(index, _)| index != 1);
        words[1] = covered.fold(0, |sum, (index, word)| mix(word, index).wrapping_add(sum));
        words
    }
}

/// As in kernels/interpreter.cu.
fn mix(word: u64, index: u64) -> u64 {
    let mixed = word.wrapping_add(index).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mixed ^ mixed >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_body_has_the_widest_unit_that_all_operands_allow() {
        let layout = |to, from, bytes| {
            let slot = Slot::new(&Command::copy(to, from, bytes), None, 0);
            (slot.body_unit_bytes, slot.bounds)
        };
        assert_eq!(layout(0x1000, 0x2000, 64), (16, [0, 0, 64, 64]));
        assert_eq!(layout(0x1003, 0x2013, 64), (16, [0, 13, 61, 64]));
        assert_eq!(layout(0x1003, 0x2013, 5), (16, [0, 5, 5, 5]));
        assert_eq!(layout(0x1001, 0x2005, 64), (4, [0, 3, 63, 64]));
        assert_eq!(layout(0x1001, 0x2000, 5 << 30), (1, [0, 0, 5 << 30, 5 << 30]));
    }

    #[test]
    fn a_factor_takes_the_type_that_it_multiplies_in() {
        let slot = |data_type| {
            let arithmetic = Arithmetic::Convert(Conversion::Scale {
                from: data_type,
                to: data_type,
                factor: -3.0,
            });
            let command = Command { arithmetic: Some(arithmetic), ..Command::copy(16, 32, 8) };
            Slot::new(&command, Some(data_type), 0)
        };
        assert_eq!(slot(DataType::BF16).factor, 0xc040_0000);
        assert_eq!(slot(DataType::F64).factor, 0xc008 << 48);
        assert_eq!(slot(DataType::U8).factor, -3_i64 as u64);
        assert_eq!(slot(DataType::U8).flags, REDUCES | SCALES);
    }

    #[test]
    fn a_conversion_has_whole_units_only_where_both_types_allow_them() {
        use DataType::{F8E4M3, F16};
        let layout = |short, to, from| {
            let widen = Conversion::Scale { from: short, to: DataType::F32, factor: 1.0 };
            let arithmetic = Some(Arithmetic::Convert(widen));
            let command = Command { arithmetic, ..Command::copy(to, from, 64) };
            let slot = Slot::new(&command, Some(DataType::F32), 0);
            (slot.body_unit_bytes, slot.bounds)
        };
        assert_eq!(layout(F16, 0x1000, 0x2008), (16, [0, 0, 64, 64]));
        assert_eq!(layout(F16, 0x1004, 0x2002), (16, [0, 12, 60, 64]));
        assert_eq!(layout(F16, 0x1000, 0x2004), (4, [0, 0, 64, 64]));
        assert_eq!(layout(F8E4M3, 0x1000, 0x2004), (16, [0, 0, 64, 64]));
        assert_eq!(layout(F8E4M3, 0x1004, 0x2001), (16, [0, 12, 60, 64]));
        assert_eq!(layout(F8E4M3, 0x1000, 0x2002), (4, [0, 0, 64, 64]));
    }

    #[test]
    fn the_checksum_covers_every_other_word() {
        let slot = Slot::new(&Command::copy(16, 32, 8), None, 0);
        assert_ne!(slot.with_checksum(1)[1], slot.with_checksum(2)[1]);
        for index in 2..SLOT_WORDS {
            let mut words: [u64; SLOT_WORDS] = bytemuck::cast(slot);
            words[index] ^= 1 << index;
            assert_ne!(
                bytemuck::cast::<_, Slot>(words).with_checksum(1)[1],
                slot.with_checksum(1)[1]
            );
        }
    }
}
