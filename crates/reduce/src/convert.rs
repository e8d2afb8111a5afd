//! Scaling, and conversion between f32 and the 16-bit floats.

use half::{bf16, f16};

use crate::format::Format;
use crate::lanes::{self, Combine, Lane, Product};
use crate::vector::{Entries, Vector, for_isa, load, piece, store};
use crate::{DataType, Finish, Isa, divide};

/// An element-wise map: widen, scale, finish, round. NaN becomes canonical.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Conversion {
    /// The type of the source.
    pub from: DataType,
    /// The type of the destination.
    pub to: DataType,
    /// Multiplies each element: in f64 for f64, in f32 for other floats, and by `scale as i64`,
    /// wrapping, for integers.
    pub scale: Option<f64>,
    /// Applied after `scale`.
    pub finish: Finish,
}

impl Conversion {
    /// Whether the types are equal, or one is f32 and the other f16 or bf16.
    pub fn is_supported(&self) -> bool {
        choose::<crate::vector::Portable>(self.from, self.to).is_some()
    }

    /// Converts on the host with a given instruction set.
    ///
    /// # Safety
    ///
    /// See [`Compute::convert`](crate::Compute::convert).
    ///
    /// # Panics
    ///
    /// If the conversion is not supported, or this CPU lacks `isa`.
    pub unsafe fn run_with_isa(
        &self,
        isa: Isa,
        source: *const u8,
        destination: *mut u8,
        count: usize,
    ) {
        assert!(isa.is_available(), "this CPU lacks {isa}");
        let Some(convert) = for_isa!(isa, choose(self.from, self.to)) else {
            panic!("cannot convert {} to {}", self.from, self.to);
        };
        // SAFETY: the caller lends both buffers, and the CPU runs the loop.
        unsafe {
            convert(self, source, destination, count);
            if let Some(divisor) = self.finish.divisor
                && !self.to.is_float()
            {
                divide::in_place(self.to, destination, count, divisor);
            }
        }
    }
}

/// Has the contract of [`Compute::convert`](crate::Compute::convert), but divides only floats.
pub type ConvertFn = unsafe fn(&Conversion, *const u8, *mut u8, usize);

fn choose<V: Entries>(from: DataType, to: DataType) -> Option<ConvertFn> {
    use DataType::*;
    Some(match (from, to) {
        (F16, F32) => V::convert::<f16, f32>(),
        (F32, F16) => V::convert::<f32, f16>(),
        (BF16, F32) => V::convert::<bf16, f32>(),
        (F32, BF16) => V::convert::<f32, bf16>(),
        _ if from != to => return None,
        (I8 | U8, _) => V::convert::<u8, u8>(),
        (I16 | U16, _) => V::convert::<u16, u16>(),
        (I32 | U32, _) => V::convert::<u32, u32>(),
        (I64 | U64, _) => V::convert::<u64, u64>(),
        (F16, _) => V::convert::<f16, f16>(),
        (BF16, _) => V::convert::<bf16, bf16>(),
        (F32, _) => V::convert::<f32, f32>(),
        (F64, _) => V::convert::<f64, f64>(),
    })
}

/// # Safety
///
/// See [`ConvertFn`].
#[inline(always)]
pub unsafe fn run<V: Vector, From: Format, To: Format<Lane = From::Lane>>(
    isa: V,
    conversion: &Conversion,
    source: *const u8,
    destination: *mut u8,
    count: usize,
) where
    Product: Combine<From::Lane>,
{
    let lane_count = size_of::<V::Register>() / size_of::<From::Lane>();
    // Multiplying by one changes nothing, and is cheaper than asking.
    let scale = From::Lane::from_scale(conversion.scale.unwrap_or(1.0));
    let divisor = conversion.finish.divisor;

    let mut at = 0;
    macro_rules! step {
        ($count:expr) => {
            // SAFETY: the caller lends both buffers, and each use checks that the step fits them.
            unsafe {
                let elements = load(source.add(at * size_of::<From>()), $count * size_of::<From>());
                let mut lanes = From::widen(isa, elements);
                lanes = lanes::map(isa, lanes, |lane| Product::combine(lane, scale));
                if let Some(divisor) = divisor {
                    lanes = lanes::map(isa, lanes, |lane: From::Lane| lane.divide(divisor.get()));
                }
                let to = destination.add(at * size_of::<To>());
                store(to, $count * size_of::<To>(), To::narrow(isa, lanes));
                at += $count;
            }
        };
    }
    while count - at >= lane_count {
        step!(lane_count);
    }
    while at < count {
        let piece = piece(count - at, lane_count);
        step!(piece);
    }
}
