//! How elements in memory map to the lanes that arithmetic is done in.

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};

use crate::fp8::{Fp8, f8e4m3, f8e5m2};
use crate::lanes::{self, Combine, Lane};
use crate::vector::Vector;

const F16_NAN: u16 = 0x7e00;
const BF16_NAN: u16 = 0x7fc0;
const HIGH_HALF: u32 = 0xffff_0000;

/// An element type, seen a register at a time.
pub trait Format: Pod {
    type Lane: Lane;
    /// Whether its elements must be converted to lanes and back.
    const IS_CONVERTED: bool = size_of::<Self>() != size_of::<Self::Lane>();
    /// The lanes of one register of elements, in an order that only `pack` need know.
    type Unpacked<V: Vector>: Pod + AsMut<[V::Register]>;

    fn unpack<V: Vector>(isa: V, elements: V::Register) -> Self::Unpacked<V>;
    /// Rounds the lanes, and makes NaN canonical.
    fn pack<V: Vector>(isa: V, lanes: Self::Unpacked<V>) -> V::Register;

    /// Fills one register of lanes, in order, from the start of `elements`.
    fn widen<V: Vector>(isa: V, elements: V::Register) -> V::Register;
    /// The reverse of `widen`. Rounds the lanes, and makes NaN canonical.
    fn narrow<V: Vector>(isa: V, lanes: V::Register) -> V::Register;

    #[inline(always)]
    fn combine<V: Vector, C: Combine<Self::Lane>>(
        isa: V,
        mut a: Self::Unpacked<V>,
        mut b: Self::Unpacked<V>,
    ) -> Self::Unpacked<V> {
        for (a, b) in a.as_mut().iter_mut().zip(b.as_mut()) {
            *a = lanes::zip(isa, *a, *b, C::combine);
        }
        a
    }
}

impl<T: Lane> Format for T {
    type Lane = T;
    type Unpacked<V: Vector> = [V::Register; 1];

    #[inline(always)]
    fn unpack<V: Vector>(_: V, elements: V::Register) -> [V::Register; 1] {
        [elements]
    }

    #[inline(always)]
    fn pack<V: Vector>(isa: V, [lanes]: [V::Register; 1]) -> V::Register {
        Self::narrow(isa, lanes)
    }

    #[inline(always)]
    fn widen<V: Vector>(_: V, elements: V::Register) -> V::Register {
        elements
    }

    #[inline(always)]
    fn narrow<V: Vector>(isa: V, lanes: V::Register) -> V::Register {
        if T::IS_FLOAT { lanes::map(isa, lanes, T::canonical) } else { lanes }
    }
}

impl Format for f16 {
    type Lane = f32;
    type Unpacked<V: Vector> = [V::Register; 2];

    #[inline(always)]
    fn unpack<V: Vector>(isa: V, elements: V::Register) -> [V::Register; 2] {
        let [low, high]: [V::Half; 2] = bytemuck::cast(elements);
        [isa.widen_f16(low), isa.widen_f16(high)]
    }

    #[inline(always)]
    fn pack<V: Vector>(isa: V, [low, high]: [V::Register; 2]) -> V::Register {
        let elements = bytemuck::cast([isa.narrow_f16(low), isa.narrow_f16(high)]);
        lanes::map(isa, elements, |bits| {
            if is_nan(bits, f16::INFINITY.to_bits()) { F16_NAN } else { bits }
        })
    }

    #[inline(always)]
    fn widen<V: Vector>(isa: V, elements: V::Register) -> V::Register {
        isa.widen_f16(first_half::<V>(elements))
    }

    #[inline(always)]
    fn narrow<V: Vector>(isa: V, lanes: V::Register) -> V::Register {
        padded::<V>(isa.narrow_f16(lanes::map(isa, lanes, f32::canonical)))
    }
}

impl Format for bf16 {
    type Lane = f32;
    type Unpacked<V: Vector> = [V::Register; 2];

    /// Separates even elements from odd ones, which takes no shuffle.
    #[inline(always)]
    fn unpack<V: Vector>(isa: V, elements: V::Register) -> [V::Register; 2] {
        [
            lanes::map(isa, elements, |two: u32| two << 16),
            lanes::map(isa, elements, |two: u32| two & HIGH_HALF),
        ]
    }

    /// Rounds in 16-bit lanes, which does both registers at once.
    #[inline(always)]
    fn pack<V: Vector>(isa: V, [low, high]: [V::Register; 2]) -> V::Register {
        let kept = lanes::zip(isa, low, high, |low: u32, high| low >> 16 | high & HIGH_HALF);
        let lost = lanes::zip(isa, low, high, |low: u32, high| low & !HIGH_HALF | high << 16);
        // A NaN shows in the kept half: it is quiet, or it came from a bf16.
        lanes::zip(isa, kept, lost, |kept, lost| {
            let rounded = u16::wrapping_add(kept, (lost | kept & 1 > 0x8000).into());
            if is_nan(kept, bf16::INFINITY.to_bits()) { BF16_NAN } else { rounded }
        })
    }

    #[inline(always)]
    fn widen<V: Vector>(isa: V, elements: V::Register) -> V::Register {
        let elements = first_half::<V>(isa.in_register(elements));
        lanes::resize(elements, |bits: u16| u32::from(bits) << 16)
    }

    #[inline(always)]
    fn narrow<V: Vector>(isa: V, lanes: V::Register) -> V::Register {
        let rounded = lanes::map(isa, lanes::map(isa, lanes, f32::canonical), |bits: u32| {
            bits.wrapping_add(0x7fff).wrapping_add(bits >> 16 & 1)
        });
        isa.in_register(padded::<V>(lanes::resize(rounded, |bits: u32| (bits >> 16) as u16)))
    }
}

/// They widen by way of f16, for which CPUs have an instruction. Narrowing that way would round twice.
macro_rules! fp8 {
    ($($element:ty),*) => {$(
        impl Format for $element {
            type Lane = f32;
            type Unpacked<V: Vector> = [V::Register; 4];

            /// The even elements, and then the odd ones.
            #[inline(always)]
            fn unpack<V: Vector>(isa: V, elements: V::Register) -> [V::Register; 4] {
                let even = lanes::map(isa, elements, |two: u16| Self::to_scaled_f16(two << 8));
                let odd = lanes::map(isa, elements, Self::to_scaled_f16);
                let ([a, b], [c, d]) = (f16::unpack(isa, even), f16::unpack(isa, odd));
                let unscale = unscale::<V, Self>;
                [unscale(isa, a), unscale(isa, b), unscale(isa, c), unscale(isa, d)]
            }

            #[inline(always)]
            fn pack<V: Vector>(isa: V, [a, b, c, d]: [V::Register; 4]) -> V::Register {
                bytemuck::cast([interleave::<V, Self>(isa, a, c), interleave::<V, Self>(isa, b, d)])
            }

            #[inline(always)]
            fn widen<V: Vector>(isa: V, elements: V::Register) -> V::Register {
                let elements = first_half::<V>(isa.in_register(elements));
                let shorts = lanes::resize(elements, |bits: u8| u16::from(bits));
                let halves = lanes::map(isa, shorts, |bits: u16| Self::to_scaled_f16(bits << 8));
                unscale::<V, Self>(isa, f16::widen(isa, halves))
            }

            #[inline(always)]
            fn narrow<V: Vector>(isa: V, lanes: V::Register) -> V::Register {
                let shorts = lanes::resize(round::<V, Self>(isa, lanes), |bits: u32| bits as u16);
                let shorts = isa.in_register(padded::<V>(shorts));
                isa.in_register(padded::<V>(lanes::resize(shorts, |bits: u16| bits as u8)))
            }
        }
    )*};
}

fp8!(f8e4m3, f8e5m2);

#[inline(always)]
fn unscale<V: Vector, F: Fp8>(isa: V, lanes: V::Register) -> V::Register {
    if F::F16_SCALE == 1.0 { lanes } else { lanes::map(isa, lanes, |x: f32| x * F::F16_SCALE) }
}

#[inline(always)]
fn round<V: Vector, F: Fp8>(isa: V, lanes: V::Register) -> V::Register {
    lanes::map(
        isa,
        lanes,
        #[inline(always)]
        |bits| F::round(f32::from_bits(bits)),
    )
}

/// Rounds both, and takes an element from each in turn.
#[inline(always)]
fn interleave<V: Vector, F: Fp8>(isa: V, even: V::Register, odd: V::Register) -> V::Half {
    let (even, odd) = (round::<V, F>(isa, even), round::<V, F>(isa, odd));
    lanes::resize(lanes::zip(isa, even, odd, |even: u32, odd| even | odd << 8), |two: u32| {
        two as u16
    })
}

#[inline(always)]
fn is_nan(bits: u16, infinity: u16) -> bool {
    (bits & 0x7fff) as i16 > infinity as i16
}

#[inline(always)]
fn first_half<V: Vector>(register: V::Register) -> V::Half {
    bytemuck::cast::<_, [V::Half; 2]>(register)[0]
}

#[inline(always)]
fn padded<V: Vector>(half: V::Half) -> V::Register {
    bytemuck::cast([half, V::Half::zeroed()])
}
