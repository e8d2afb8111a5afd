//! Test values that differ by rank and by position, and whose reduction is exact in any order.

use bytemuck::cast_slice;

use crate::types::{Number, Reduction};

/// Values repeat with this period, so that large buffers are filled and compared at memory speed.
/// It is prime, so no slot or chunk size lines up with it.
const PERIOD: usize = 509;

/// An endless sequence of elements.
pub struct Pattern {
    /// Two periods, so that one can be sliced out from any start.
    bytes: Vec<u8>,
    element_bytes: usize,
}

impl Pattern {
    /// Values from all of the type's exact range, for data that is only moved.
    pub fn varied<T: Number>() -> Self {
        Self::of_rank::<T>(Reduction::Sum, 0, 1)
    }

    /// What `rank` contributes.
    pub fn of_rank<T: Number>(reduction: Reduction, rank: usize, ranks: usize) -> Self {
        Self::new::<T>(|position| value::<T>(reduction, rank, ranks, position) as f64)
    }

    /// The reduction of what all the ranks contribute.
    pub fn reduced<T: Number>(reduction: Reduction, ranks: usize) -> Self {
        Self::new::<T>(|position| {
            let values = terms::<T>(reduction, ranks, position);
            let total = values.reduce(|a, b| combine(reduction, a, b)).unwrap_or_default() as f64;
            if reduction == Reduction::Avg { total / ranks as f64 } else { total }
        })
    }

    /// What `rank` contributes to a reduction whose result depends on its order.
    pub fn inexact<T: Number>(rank: usize) -> Self {
        Self::new::<T>(|position| {
            let noise = noise(rank, position);
            let magnitude = (noise as f64 / 2f64.powi(55) - 1.0).exp2();
            if noise & 1 == 0 { magnitude } else { -magnitude }
        })
    }

    fn new<T: Number>(value_at: impl Fn(usize) -> f64) -> Self {
        let period: Vec<T> = (0..PERIOD).map(|position| T::nearest(value_at(position))).collect();
        Self { bytes: cast_slice(&period).repeat(2), element_bytes: size_of::<T>() }
    }

    /// A pattern that differs from this one at every position.
    pub fn inverted(&self) -> Self {
        Self { bytes: self.bytes.iter().map(|byte| !byte).collect(), ..*self }
    }

    pub fn element_bytes(&self) -> usize {
        self.element_bytes
    }

    pub fn period_bytes(&self) -> usize {
        PERIOD * self.element_bytes
    }

    fn period_from(&self, start: usize) -> &[u8] {
        &self.bytes[start % PERIOD * self.element_bytes..][..self.period_bytes()]
    }

    /// Writes the sequence from position `start` on.
    pub fn fill(&self, start: usize, buffer: &mut [u8]) {
        let period = self.period_from(start);
        for chunk in buffer.chunks_mut(period.len()) {
            chunk.copy_from_slice(&period[..chunk.len()]);
        }
    }

    /// Counts the elements whose bits differ from what `fill` would write.
    pub fn count_wrong(&self, start: usize, buffer: &[u8]) -> u64 {
        let (period, size) = (self.period_from(start), self.element_bytes);
        let wrong_in = |chunk: &[u8]| {
            chunk.chunks(size).zip(period.chunks(size)).filter(|(a, b)| a != b).count() as u64
        };
        buffer.chunks(period.len()).filter(|chunk| !period.starts_with(chunk)).map(wrong_in).sum()
    }
}

/// What is combined at `position`, in rank order.
fn terms<T: Number>(
    reduction: Reduction,
    ranks: usize,
    position: usize,
) -> impl Iterator<Item = i64> {
    (0..ranks)
        .map(move |rank| reduction.factor(rank) * value::<T>(reduction, rank, ranks, position))
}

/// Where a narrow type cannot hold a share from every rank, only a few contribute at each
/// position and the rest give the identity. `order` rotates, so every rank counts somewhere.
fn value<T: Number>(reduction: Reduction, rank: usize, ranks: usize, position: usize) -> i64 {
    let noise = noise(rank, position);
    let order = ((rank + position * ranks.div_ceil(PERIOD)) % ranks) as i64;
    let sign = if T::SIGNED && noise & (1 << 55) != 0 { -1 } else { 1 };
    let middle = if T::SIGNED { 0 } else { 64 };
    let bits = if order < 3 { noise & (T::EXACT_UP_TO - 1) } else { 0 };
    let distance = noise % T::EXACT_UP_TO.min(64);
    match reduction {
        Reduction::Sum | Reduction::Avg | Reduction::Mulsum => {
            let contributors = (ranks as i64).min(T::EXACT_UP_TO / 4);
            let share = T::EXACT_UP_TO / contributors / reduction.factor(rank);
            if order < contributors { 1 + noise % share } else { 0 }
        }
        // At most 2 x 2 x 2, which an 8-bit float holds.
        Reduction::Prod if T::EXACT_UP_TO < 125 => sign * if order < 3 { 1 + noise % 2 } else { 1 },
        // At most 5 x 5 x 5, which fits an i8.
        Reduction::Prod => sign * if order < 3 { 2 + noise % 4 } else { 1 },
        Reduction::Max => middle + if order == 0 { distance } else { -distance },
        Reduction::Min => middle + if order == 0 { -distance } else { distance },
        Reduction::And => (T::EXACT_UP_TO - 1) & !bits,
        Reduction::Or | Reduction::Xor => bits,
    }
}

fn combine(reduction: Reduction, a: i64, b: i64) -> i64 {
    match reduction {
        Reduction::Sum | Reduction::Avg | Reduction::Mulsum => a + b,
        Reduction::Prod => a * b,
        Reduction::Max => a.max(b),
        Reduction::Min => a.min(b),
        Reduction::And => a & b,
        Reduction::Or => a | b,
        Reduction::Xor => a ^ b,
    }
}

/// 56 well-mixed bits.
fn noise(rank: usize, position: usize) -> i64 {
    let mix = |bits: u64| (bits ^ (bits >> 29)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mix(mix(mix((rank * PERIOD + position + 1) as u64))) >> 8) as i64
}

#[cfg(test)]
mod tests {
    use clap::ValueEnum;

    use super::*;
    use crate::types::{Type, with_type};

    fn assert_partial_results_are_exact<T: Number>(reduction: Reduction, ranks: usize) {
        for position in 0..PERIOD {
            let mut values = terms::<T>(reduction, ranks, position);
            let least = if T::SIGNED { -T::EXACT_UP_TO } else { 0 };
            let mut partial = values.next().unwrap();
            for value in values {
                partial = combine(reduction, partial, value);
                assert!((least..=T::EXACT_UP_TO).contains(&partial), "{reduction:?}, {ranks}");
            }
        }
    }

    #[test]
    fn no_type_overflows_at_any_rank_count() {
        for &element in Type::value_variants() {
            for &reduction in Reduction::value_variants() {
                for ranks in [1, 2, 3, 31, 64, 1024] {
                    with_type!(element, T => assert_partial_results_are_exact::<T>(reduction, ranks));
                }
            }
        }
    }

    #[test]
    fn wrong_elements_are_counted() {
        let expected = Pattern::reduced::<f32>(Reduction::Sum, 3);
        let mut buffer = vec![0; 8000];
        expected.inverted().fill(7, &mut buffer);
        assert_eq!(expected.count_wrong(7, &buffer), 2000);
        expected.fill(7, &mut buffer);
        assert_eq!(expected.count_wrong(7, &buffer), 0);
        buffer[0] ^= 1;
        buffer[7999] ^= 1;
        assert_eq!(expected.count_wrong(7, &buffer), 2);
    }
}
