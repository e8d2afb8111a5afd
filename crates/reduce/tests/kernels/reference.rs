//! The rules, one element at a time, sharing no code with the kernels.

use allfold_reduce::{Conversion, DataType, Finish, Operator, bf16, f16};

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
        encode(data_type, divide(data_type, tree(operator, &leaves), finish), &mut result);
    }
    result
}

pub fn convert(conversion: &Conversion, source: &[u8]) -> Vec<u8> {
    let mut result = Vec::new();
    for element in source.chunks(conversion.from.size()) {
        let value = match (decode(conversion.from, element), conversion.scale) {
            (value, None) => value,
            (Integer(x), Some(scale)) => Integer(x.wrapping_mul((scale as i64).into())),
            (Single(x), Some(scale)) => Single(x * scale as f32),
            (Double(x), Some(scale)) => Double(x * scale),
        };
        encode(conversion.to, divide(conversion.to, value, conversion.finish), &mut result);
    }
    result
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

fn divide(data_type: DataType, value: Value, finish: Finish) -> Value {
    match (value, finish.divisor.map(u32::from)) {
        (_, None) => value,
        (Integer(x), Some(divisor)) => Integer(wrap(data_type, x) / i128::from(divisor)),
        (Single(x), Some(divisor)) => Single(x / divisor as f32),
        (Double(x), Some(divisor)) => Double(x / f64::from(divisor)),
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
        (_, Single(x)) if x.is_nan() => 0x7fc0_0000,
        (_, Single(x)) => x.to_bits().into(),
    };
    into.extend(&bits.to_le_bytes()[..data_type.size()]);
}
