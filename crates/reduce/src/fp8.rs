//! The 8-bit floats of Micikevicius et al., "FP8 Formats for Deep Learning", 2022, which the Open
//! Compute Project has standardised.

use std::cmp::Ordering;
use std::fmt;

use bytemuck::{Pod, Zeroable};
use half::f16;

const F32_FRACTION_BITS: u32 = f32::MANTISSA_DIGITS - 1;

/// The conversions of an 8-bit float. They have no branches, so they vectorise.
pub trait Fp8: Pod {
    const FRACTION_BITS: u32;
    const LEAST_NORMAL: f32;
    /// What the code after the greatest number would stand for, if it were a number too.
    const OVERFLOW: f32;
    /// What the result of `to_scaled_f16` must be multiplied by.
    const F16_SCALE: f32;

    /// From an element in the high byte, with any low byte, to the bits of an f16.
    fn to_scaled_f16(high: u16) -> u16;

    /// The bits for `value`, whose magnitude has rounded to the code `magnitude`.
    fn with_sign(value: f32, magnitude: u32) -> u32;

    /// Rounds to nearest even, and makes NaN canonical. The result fits a byte.
    #[inline(always)]
    fn round(value: f32) -> u32 {
        let lost_bits = F32_FRACTION_BITS - Self::FRACTION_BITS;
        let magnitude = if value.abs() < Self::OVERFLOW { value.abs() } else { Self::OVERFLOW };
        let normal = if magnitude > Self::LEAST_NORMAL { magnitude } else { Self::LEAST_NORMAL };
        let exponent = normal.to_bits() & f32::INFINITY.to_bits();
        // From `base` on, f32 values are as far apart as elements with this exponent. So the
        // addition rounds, and leaves the significand in the last bits.
        let base = exponent + (lost_bits << F32_FRACTION_BITS);
        let significand = (magnitude + f32::from_bits(base)).to_bits() - base;
        let code = ((exponent - Self::LEAST_NORMAL.to_bits()) >> lost_bits) + significand;
        Self::with_sign(value, code)
    }
}

macro_rules! fp8 {
    ($(#[$doc:meta])* $name:ident, greatest: $greatest:literal, one: $one:literal, nan: $nan:literal) => {
        $(#[$doc])*
        ///
        /// It compares and prints as its f32 does. For arithmetic, convert it to one.
        #[derive(Clone, Copy, Default, Pod, Zeroable)]
        #[expect(non_camel_case_types, reason = "it is named like the other floats")]
        #[repr(transparent)]
        pub struct $name(u8);

        impl $name {
            /// Positive zero.
            pub const ZERO: Self = Self(0);
            /// One.
            pub const ONE: Self = Self($one);
            /// The greatest finite value.
            pub const MAX: Self = Self($greatest);
            /// The least finite value, which is `MAX` negated.
            pub const MIN: Self = Self(0x80 | $greatest);
            /// The NaN that reductions give.
            pub const NAN: Self = Self($nan);

            /// The value that has these bits.
            pub const fn from_bits(bits: u8) -> Self {
                Self(bits)
            }

            /// Its bits.
            pub const fn to_bits(self) -> u8 {
                self.0
            }

            /// Rounds to nearest even, as reductions do. It overflows, and does not saturate.
            #[inline]
            pub fn from_f32(value: f32) -> Self {
                Self(Self::round(value) as u8)
            }

            /// The same value, exactly.
            #[inline]
            pub fn to_f32(self) -> f32 {
                let scaled = f16::from_bits(Self::to_scaled_f16(u16::from(self.0) << 8));
                scaled.to_f32() * Self::F16_SCALE
            }
        }

        impl From<$name> for f32 {
            fn from(value: $name) -> Self {
                value.to_f32()
            }
        }

        impl PartialEq for $name {
            fn eq(&self, other: &Self) -> bool {
                self.to_f32() == other.to_f32()
            }
        }

        impl PartialOrd for $name {
            fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
                self.to_f32().partial_cmp(&other.to_f32())
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Debug::fmt(&self.to_f32(), f)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(&self.to_f32(), f)
            }
        }
    };
}

fp8! {
    /// An 8-bit float with 4 bits of exponent and 3 of fraction: PyTorch's `float8_e4m3fn`.
    ///
    /// It reaches 448. It has no infinity, so it overflows to NaN.
    f8e4m3, greatest: 0x7e, one: 0x38, nan: 0x7f
}

fp8! {
    /// An 8-bit float with 5 bits of exponent and 2 of fraction: PyTorch's `float8_e5m2`.
    ///
    /// It reaches 57,344, and overflows to infinity.
    f8e5m2, greatest: 0x7b, one: 0x3c, nan: 0x7e
}

impl f8e5m2 {
    /// Positive infinity.
    pub const INFINITY: Self = Self(0x7c);
    /// Negative infinity.
    pub const NEG_INFINITY: Self = Self(0xfc);
}

impl Fp8 for f8e4m3 {
    const FRACTION_BITS: u32 = 3;
    const LEAST_NORMAL: f32 = 1.0 / 64.0;
    const OVERFLOW: f32 = 480.0;
    const F16_SCALE: f32 = 256.0;

    #[inline(always)]
    fn to_scaled_f16(high: u16) -> u16 {
        let magnitude = high >> 1 & 0x3f80;
        // Only NaN, whose bits are all ones, carries into the top bit of the exponent.
        high & 0x8000 | (magnitude + 0x80) & 0x4000 | magnitude
    }

    #[inline(always)]
    fn with_sign(value: f32, magnitude: u32) -> u32 {
        if magnitude == Self::NAN.0.into() { magnitude } else { sign(value) | magnitude }
    }
}

impl Fp8 for f8e5m2 {
    const FRACTION_BITS: u32 = 2;
    const LEAST_NORMAL: f32 = 1.0 / 16384.0;
    const OVERFLOW: f32 = 65536.0;
    const F16_SCALE: f32 = 1.0;

    #[inline(always)]
    fn to_scaled_f16(high: u16) -> u16 {
        high & 0xff00
    }

    #[inline(always)]
    fn with_sign(value: f32, magnitude: u32) -> u32 {
        if value.is_nan() { Self::NAN.0.into() } else { sign(value) | magnitude }
    }
}

#[inline(always)]
fn sign(value: f32) -> u32 {
    value.to_bits() >> 24 & 0x80
}
