//! How elements in memory map to the lanes that arithmetic is done in.

use bytemuck::Pod;
use half::{bf16, f16};

use crate::lanes::{self, Combine, Lane};
use crate::vector::Vector;

/// An element type, seen a register at a time.
pub trait Format: Pod {
    type Lane: Lane;
    /// The lanes of one register of elements, in an order that only `pack` need know.
    type Unpacked<V: Vector>: Pod;
    /// As many elements as one register has lanes.
    type Narrow<V: Vector>: Pod;

    fn unpack<V: Vector>(isa: V, elements: V::Register) -> Self::Unpacked<V>;
    /// Rounds the lanes, and makes NaN canonical.
    fn pack<V: Vector>(isa: V, lanes: Self::Unpacked<V>) -> V::Register;

    /// Like `unpack`, but keeps the order.
    fn widen<V: Vector>(isa: V, elements: Self::Narrow<V>) -> V::Register;
    /// Like `pack`, but keeps the order.
    fn narrow<V: Vector>(isa: V, lanes: V::Register) -> Self::Narrow<V>;

    #[inline(always)]
    fn combine<V: Vector, C: Combine<Self::Lane>>(
        a: Self::Unpacked<V>,
        b: Self::Unpacked<V>,
    ) -> Self::Unpacked<V> {
        lanes::zip(a, b, C::combine)
    }
}

impl<T: Lane> Format for T {
    type Lane = T;
    type Unpacked<V: Vector> = V::Register;
    type Narrow<V: Vector> = V::Register;

    #[inline(always)]
    fn unpack<V: Vector>(_: V, elements: V::Register) -> V::Register {
        elements
    }

    #[inline(always)]
    fn pack<V: Vector>(isa: V, lanes: V::Register) -> V::Register {
        Self::narrow(isa, lanes)
    }

    #[inline(always)]
    fn widen<V: Vector>(_: V, elements: V::Register) -> V::Register {
        elements
    }

    #[inline(always)]
    fn narrow<V: Vector>(_: V, lanes: V::Register) -> V::Register {
        if T::IS_FLOAT { lanes::map(lanes, T::canonical) } else { lanes }
    }
}

impl Format for f16 {
    type Lane = f32;
    type Unpacked<V: Vector> = [V::Register; 2];
    type Narrow<V: Vector> = V::Half;

    #[inline(always)]
    fn unpack<V: Vector>(isa: V, elements: V::Register) -> [V::Register; 2] {
        let [low, high]: [V::Half; 2] = bytemuck::cast(elements);
        [isa.widen_f16(low), isa.widen_f16(high)]
    }

    #[inline(always)]
    fn pack<V: Vector>(isa: V, [low, high]: [V::Register; 2]) -> V::Register {
        bytemuck::cast([Self::narrow(isa, low), Self::narrow(isa, high)])
    }

    #[inline(always)]
    fn widen<V: Vector>(isa: V, elements: V::Half) -> V::Register {
        isa.widen_f16(elements)
    }

    #[inline(always)]
    fn narrow<V: Vector>(isa: V, lanes: V::Register) -> V::Half {
        isa.narrow_f16(lanes::map(lanes, f32::canonical))
    }
}

const HIGH_HALF: u32 = 0xffff_0000;

impl Format for bf16 {
    type Lane = f32;
    type Unpacked<V: Vector> = [V::Register; 2];
    type Narrow<V: Vector> = V::Half;

    /// Parts even elements from odd ones, which takes no shuffle.
    #[inline(always)]
    fn unpack<V: Vector>(_: V, elements: V::Register) -> [V::Register; 2] {
        [
            lanes::map(elements, |two: u32| two << 16),
            lanes::map(elements, |two: u32| two & HIGH_HALF),
        ]
    }

    #[inline(always)]
    fn pack<V: Vector>(_: V, [low, high]: [V::Register; 2]) -> V::Register {
        lanes::zip(low, high, |low, high| round_bf16(low) >> 16 | round_bf16(high) & HIGH_HALF)
    }

    #[inline(always)]
    fn widen<V: Vector>(_: V, elements: V::Half) -> V::Register {
        lanes::resize(elements, |bits: u16| u32::from(bits) << 16)
    }

    #[inline(always)]
    fn narrow<V: Vector>(_: V, lanes: V::Register) -> V::Half {
        lanes::resize(lanes, |bits| (round_bf16(bits) >> 16) as u16)
    }
}

/// Rounds the bits of an f32 to nearest even, leaving the bf16 in the high half.
#[inline(always)]
fn round_bf16(bits: u32) -> u32 {
    let bits = f32::from_bits(bits).canonical().to_bits();
    bits.wrapping_add(0x7fff).wrapping_add(bits >> 16 & 1)
}
