//! Inputs, and their reduction one element at a time. An element is the low bits of a `u64`.
//!
//! Only a reproducible group promises an order of additions. So its floats are rough, and betray
//! any other order. Other groups get floats whose result is exact in every order.

use allfold::{DataType, Element, Op, bf16, f8e4m3, f8e5m2, f16};

use super::{Mode, hash};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Operator {
    Sum,
    Product,
    Min,
    Max,
    Average,
    ScaledSum,
    And,
    Or,
    Xor,
    Custom,
}
use Operator::*;

impl Operator {
    pub const ALL: [Self; 10] = [Sum, Product, Min, Max, Average, ScaledSum, And, Or, Xor, Custom];

    pub fn takes(self, data_type: DataType) -> bool {
        !(matches!(self, And | Or | Xor) && data_type.is_float())
    }

    pub fn op(self, data_type: DataType, mode: Mode, rank: usize) -> Op {
        match self {
            Sum => Op::Sum,
            Product => Op::Product,
            Min => Op::Min,
            Max => Op::Max,
            Average => Op::Average,
            ScaledSum => Op::ScaledSum(factor(data_type, mode, rank)),
            And => Op::And,
            Or => Op::Or,
            Xor => Op::Xor,
            Custom => custom_op(data_type, mode),
        }
    }
}

/// The arithmetic of one call.
#[derive(Clone, Copy)]
pub struct Numbers {
    pub data_type: DataType,
    pub operator: Operator,
    pub mode: Mode,
    pub ranks: usize,
    pub seed: u64,
}

impl Numbers {
    /// Element `index` of `rank`'s input.
    pub fn input(&self, rank: usize, index: usize) -> u64 {
        let noise = hash(self.seed, rank, index);
        let few_ranks = (rank + index) % self.ranks < 8;
        let is_fp8 = self.data_type.is_float() && self.data_type.size() == 1;
        let whole = |most: u64| (noise % (2 * most + 1)) as f64 - most as f64;
        match self.operator {
            // These keep the result from being the same for every element.
            Product if !self.data_type.is_float() => noise | 1,
            And if !few_ranks => u64::MAX,
            Or if !few_ranks => 0,
            And => noise | noise.rotate_left(17),
            Or => noise & noise.rotate_left(17),
            Custom => noise,
            _ if !self.data_type.is_float() => noise,
            _ if self.mode == Mode::Reproducible => self.rough(noise),
            Product if few_ranks => self.encode([0.5, -0.5, 2.0, -2.0][noise as usize % 4]),
            Product => self.encode([1.0, -1.0][noise as usize % 2]),
            Min | Max => self.encode(self.decode(self.rough(noise))),
            Average if self.mode == Mode::Plain => {
                self.encode(whole(if is_fp8 { 400 } else { 1000 }) * self.unit(index))
            }
            // Greater sums would mostly overflow.
            _ if is_fp8 && self.mode == Mode::Plain => self.encode(whole(100)),
            _ if is_fp8 => self.encode(whole(((rank + index) % self.ranks < 4).into())),
            // The partial sums of these fit f32, but not f16 or bf16.
            _ if self.mode == Mode::Plain || self.data_type.size() > 2 => self.encode(whole(1000)),
            _ => self.encode(whole((128 / self.ranks as u64).max(1))),
        }
    }

    /// One, the least float, or so much that the greatest inputs barely fit the type.
    fn unit(&self, index: usize) -> f64 {
        let largest = self.decode(self.encode(f64::INFINITY) - 1);
        let huge = f64::from_bits(largest.to_bits() & f64::INFINITY.to_bits()) / 512.0;
        [1.0, self.decode(1), huge][hash(self.seed, self.ranks, index) as usize % 3]
    }

    /// Mostly near one, where every addition rounds.
    fn rough(&self, noise: u64) -> u64 {
        let sign = noise >> 63 << (8 * self.data_type.size() - 1);
        let infinity = self.encode(f64::INFINITY);
        sign | match noise as usize % (32 * self.ranks) {
            0 => 0,
            1 => noise >> 32 & 0x3f,
            2 => infinity,
            3 => infinity | 5,
            4..8 if self.operator == Average => infinity - 1 - (noise >> 32 & 3),
            _ => self.encode(0.25 + 2.0 * (noise << 1) as f64 / u64::MAX as f64),
        }
    }

    /// Element `index` of the reduction of all inputs.
    pub fn reduced(&self, index: usize) -> u64 {
        let input = |rank| self.input(rank, index);
        let scale = |rank| match self.operator {
            ScaledSum => factor(self.data_type, self.mode, rank),
            _ => 1.0,
        };
        let divisor = if self.operator == Average { self.ranks } else { 1 };
        if self.operator == Custom {
            tree(0, self.ranks, &input, &|a, b| custom(self.data_type.size(), self.mode, a, b))
        } else if self.data_type.is_float() {
            let result = |headroom: f64| {
                let factor = |rank| self.round(scale(rank)) * headroom;
                let leaf = |rank| self.round(self.decode(input(rank)) * factor(rank));
                let total = tree(0, self.ranks, &leaf, &|a, b| self.combine_floats(a, b));
                self.round(total / (divisor as f64 * headroom))
            };
            // An average whose sum overflows is taken of smaller terms.
            let plain = Some(result(1.0)).filter(|it| it.is_finite());
            self.encode(plain.unwrap_or_else(|| result(1.0 / divisor.next_power_of_two() as f64)))
        } else {
            let leaf = |rank| self.wrap(self.wrap(input(rank).into()) * scale(rank) as i128);
            let total = tree(0, self.ranks, &leaf, &|a, b| self.combine_integers(a, b));
            (total / divisor as i128) as u64
        }
    }

    fn combine_floats(&self, a: f64, b: f64) -> f64 {
        match self.operator {
            Product => self.round(a * b),
            Min | Max if a.is_nan() || b.is_nan() => f64::NAN,
            Min => std::cmp::min_by(a, b, f64::total_cmp),
            Max => std::cmp::max_by(a, b, f64::total_cmp),
            _ => self.round(a + b),
        }
    }

    fn combine_integers(&self, a: i128, b: i128) -> i128 {
        self.wrap(match self.operator {
            Product => a.wrapping_mul(b),
            Min => a.min(b),
            Max => a.max(b),
            And => a & b,
            Or => a | b,
            Xor => a ^ b,
            Average => return a + b,
            _ => a + b,
        })
    }

    fn wrap(&self, value: i128) -> i128 {
        use DataType::*;
        let spare = 128 - 8 * self.data_type.size();
        match self.data_type {
            I8 | I16 | I32 | I64 => value << spare >> spare,
            _ => ((value as u128) << spare >> spare) as i128,
        }
    }

    /// To the type of partial results. One f64 operation and this give what one in f32 does.
    fn round(&self, value: f64) -> f64 {
        if self.data_type == DataType::F64 { value } else { f64::from(value as f32) }
    }

    fn decode(&self, bits: u64) -> f64 {
        match self.data_type {
            DataType::F16 => f16::from_bits(bits as u16).to_f64(),
            DataType::BF16 => bf16::from_bits(bits as u16).to_f64(),
            DataType::F8E4M3 => f8e4m3::from_bits(bits as u8).to_f32().into(),
            DataType::F8E5M2 => f8e5m2::from_bits(bits as u8).to_f32().into(),
            DataType::F32 => f32::from_bits(bits as u32).into(),
            _ => f64::from_bits(bits),
        }
    }

    fn encode(&self, value: f64) -> u64 {
        match (self.data_type, value.is_nan()) {
            (DataType::F16, true) => 0x7e00,
            (DataType::F16, false) => f16::from_f32(value as f32).to_bits().into(),
            (DataType::BF16, true) => 0x7fc0,
            (DataType::BF16, false) => bf16::from_f32(value as f32).to_bits().into(),
            (DataType::F8E4M3, _) => f8e4m3::from_f32(value as f32).to_bits().into(),
            (DataType::F8E5M2, _) => f8e5m2::from_f32(value as f32).to_bits().into(),
            (DataType::F32, true) => 0x7fc0_0000,
            (DataType::F32, false) => (value as f32).to_bits().into(),
            (_, true) => 0x7ff8 << 48,
            (_, false) => value.to_bits(),
        }
    }
}

/// The fixed tree over `count` ranks from `first`: the largest power of two is on the left.
fn tree<T>(first: usize, count: usize, leaf: &dyn Fn(usize) -> T, join: &dyn Fn(T, T) -> T) -> T {
    if count == 1 {
        return leaf(first);
    }
    let left = count.next_power_of_two() / 2;
    join(tree(first, left, leaf, join), tree(first + left, count - left, leaf, join))
}

fn factor(data_type: DataType, mode: Mode, rank: usize) -> f64 {
    let whole = [2.0, -1.0, 1.0, -2.0][rank % 4];
    match (data_type.is_float(), mode) {
        (false, _) => whole,
        (true, Mode::Reproducible) => whole / (rank + 3) as f64,
        (true, _) => whole / 4.0,
    }
}

/// An associative operator on the bits of elements, which commutes only where it has to.
fn custom(size: usize, mode: Mode, a: u64, b: u64) -> u64 {
    if mode != Mode::Reproducible {
        return a.wrapping_mul(b).wrapping_mul(2).wrapping_add(a).wrapping_add(b);
    }
    // An element's halves are the map x -> (2 high + 1) x + low. This is `a`, then `b`.
    let (half, mask) = (4 * size, (1 << (4 * size)) - 1);
    let [a_high, a_low, b_high, b_low] = [a >> half, a, b >> half, b].map(|bits| bits & mask);
    let high = custom(size, Mode::Plain, a_high, b_high);
    let low = (2 * b_high + 1).wrapping_mul(a_low).wrapping_add(b_low);
    (high & mask) << half | low & mask
}

fn custom_op(data_type: DataType, mode: Mode) -> Op {
    fn on_bytes(size: usize, mode: Mode, into: &mut [u8], other: &[u8]) {
        assert_eq!(into.len(), other.len());
        let bits = |bytes: &[u8]| bytes.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte));
        for (a, b) in into.chunks_mut(size).zip(other.chunks(size)) {
            let result = custom(size, mode, bits(a), bits(b));
            a.copy_from_slice(&result.to_le_bytes()[..size]);
        }
    }
    fn typed<T: Element>(mode: Mode) -> Op {
        Op::custom(move |into: &mut [T], other: &[T]| {
            let (into, other) = (bytemuck::cast_slice_mut(into), bytemuck::cast_slice(other));
            on_bytes(size_of::<T>(), mode, into, other);
        })
    }
    macro_rules! each {
        ($($element:ty),*) => { [$((<$element>::TYPE, typed::<$element> as fn(Mode) -> Op)),*] };
    }
    let makers = each!(i8, u8, i16, u16, i32, u32, i64, u64, f16, bf16, f32, f64, f8e4m3, f8e5m2);
    makers.iter().find(|(each, _)| *each == data_type).unwrap().1(mode)
}
