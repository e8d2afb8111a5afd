//! The rules, one element at a time, sharing no code with the kernels.

use allfold_reduce::{DataType, Finish, Operator, bf16, f16};

use crate::fp8_table::Table;

/// An element, exactly. Floats narrower than f64 hold an f32.
#[derive(Clone, Copy)]
enum Value {
    Integer(i128),
    Single(f32),
    Double(f64),
}
use Value::*;

pub fn reduce(
    data_type: DataType,
    operator: Operator,
    sources: &[&[u8]],
    finish: Finish,
) -> Vec<u8> {
    let mut result = Vec::new();
    for at in (0..sources[0].len()).step_by(data_type.size()) {
        let leaves: Vec<_> =
            sources.iter().map(|source| decode(data_type, &source[at..])).collect();
        let value = match finish.divisor {
            Some(count) if operator == Operator::Sum => average(&leaves, count.get()),
            _ => tree(operator, &leaves),
        };
        encode(data_type, value, &mut result);
    }
    result
}

pub fn convert(from: DataType, to: DataType, factor: f64, source: &[u8]) -> Vec<u8> {
    let mut result = Vec::new();
    for element in source.chunks(from.size()) {
        encode(to, scale(decode(from, element), factor), &mut result);
    }
    result
}

fn scale(value: Value, factor: f64) -> Value {
    match value {
        Integer(x) => Integer(x.wrapping_mul((factor as i64).into())),
        Single(x) => Single(x * factor as f32),
        Double(x) => Double(x * factor),
    }
}

fn tree(operator: Operator, leaves: &[Value]) -> Value {
    if let [leaf] = leaves {
        return *leaf;
    }
    let (left, right) = leaves.split_at(leaves.len().next_power_of_two() / 2);
    macro_rules! float {
        ($a:ident, $b:ident) => {
            match operator {
                Operator::Sum => $a + $b,
                Operator::Product => $a * $b,
                _ if $a.is_nan() => $a,
                _ if $b.is_nan() => $b,
                Operator::Min => std::cmp::min_by($a, $b, |a, b| a.total_cmp(b)),
                Operator::Max => std::cmp::max_by($a, $b, |a, b| a.total_cmp(b)),
                _ => unreachable!(),
            }
        };
    }
    match (tree(operator, left), tree(operator, right)) {
        (Single(a), Single(b)) => Single(float!(a, b)),
        (Double(a), Double(b)) => Double(float!(a, b)),
        (Integer(a), Integer(b)) => Integer(match operator {
            Operator::Sum => a.wrapping_add(b),
            Operator::Product => a.wrapping_mul(b),
            Operator::Min => a.min(b),
            Operator::Max => a.max(b),
            Operator::And => a & b,
            Operator::Or => a | b,
            Operator::Xor => a ^ b,
            _ => unreachable!(),
        }),
        _ => unreachable!(),
    }
}

/// Floats whose sum is not finite are added again, scaled down by a power of two.
fn average(leaves: &[Value], count: u32) -> Value {
    let small = 1.0 / u64::from(count).next_power_of_two() as f64;
    let scaled = Vec::from_iter(leaves.iter().map(|&leaf| scale(leaf, small)));
    match (tree(Operator::Sum, leaves), tree(Operator::Sum, &scaled)) {
        (Integer(sum), _) => Integer(sum / i128::from(count)),
        (Single(sum), _) if sum.is_finite() => Single(sum / count as f32),
        (Double(sum), _) if sum.is_finite() => Double(sum / f64::from(count)),
        (_, Single(sum)) => Single(sum / (count as f32 * small as f32)),
        (_, Double(sum)) => Double(sum / (f64::from(count) * small)),
        _ => unreachable!(),
    }
}

fn wrap(data_type: DataType, x: i128) -> i128 {
    let spare = 128 - 8 * data_type.size();
    if data_type.name().starts_with('i') {
        x << spare >> spare
    } else {
        ((x as u128) << spare >> spare) as i128
    }
}

fn decode(data_type: DataType, bytes: &[u8]) -> Value {
    let mut padded = [0; 8];
    padded[..data_type.size()].copy_from_slice(&bytes[..data_type.size()]);
    let bits = u64::from_le_bytes(padded);
    match data_type {
        DataType::F16 => Single(f16::from_bits(bits as u16).to_f32_const()),
        DataType::BF16 => Single(bf16::from_bits(bits as u16).to_f32_const()),
        DataType::F8E4M3 | DataType::F8E5M2 => Single(Table::of(data_type).value(bits as u8)),
        DataType::F32 => Single(f32::from_bits(bits as u32)),
        DataType::F64 => Double(f64::from_bits(bits)),
        _ => Integer(wrap(data_type, bits.into())),
    }
}

fn encode(data_type: DataType, value: Value, into: &mut Vec<u8>) {
    let bits: u64 = match (data_type, value) {
        (_, Integer(x)) => x as u64,
        (_, Double(x)) if x.is_nan() => 0x7ff8 << 48,
        (_, Double(x)) => x.to_bits(),
        (DataType::F16, Single(x)) if x.is_nan() => 0x7e00,
        (DataType::F16, Single(x)) => f16::from_f32_const(x).to_bits().into(),
        (DataType::BF16, Single(x)) if x.is_nan() => 0x7fc0,
        (DataType::BF16, Single(x)) => bf16::from_f32_const(x).to_bits().into(),
        (DataType::F8E4M3 | DataType::F8E5M2, Single(x)) => Table::of(data_type).nearest(x).into(),
        (_, Single(x)) if x.is_nan() => 0x7fc0_0000,
        (_, Single(x)) => x.to_bits().into(),
    };
    into.extend(&bits.to_le_bytes()[..data_type.size()]);
}
