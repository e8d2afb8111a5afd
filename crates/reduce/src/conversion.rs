//! What a conversion is, and the choice of its loop.

use half::{bf16, f16};

use crate::convert::{ConvertFn, Factors};
use crate::targets::{Entries, for_isa};
use crate::{Average, DataType, Isa, f8e4m3, f8e5m2};

/// A map of each element by itself. NaN becomes canonical.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Conversion {
    /// Widens, scales and rounds. The types are equal, or one is f32 and the other a shorter float.
    Scale {
        /// The type of the source.
        from: DataType,
        /// The type of the destination.
        to: DataType,
        /// Multiplies each element: in f64 for f64, in f32 for other floats, and by
        /// `factor as i64`, wrapping, for integers.
        factor: f64,
    },
    /// From elements to the partial sums of their average.
    StartAverage(Average),
    /// From the sums of all elements to their average.
    EndAverage(Average),
}

impl Conversion {
    /// The size of an element of the source, and of the destination.
    pub fn sizes(&self) -> [usize; 2] {
        match *self {
            Self::Scale { from, to, .. } => [from.size(), to.size()],
            Self::StartAverage(average) => [average.data_type.size(), average.sum_bytes()],
            Self::EndAverage(average) => [average.sum_bytes(), average.data_type.size()],
        }
    }

    /// The larger of the two sizes.
    pub fn wider_size(&self) -> usize {
        let [from, to] = self.sizes();
        from.max(to)
    }

    /// The type of the wider side.
    pub fn partial_type(&self) -> DataType {
        match *self {
            Self::Scale { from, to, .. } => std::cmp::max_by_key(from, to, |it| it.size()),
            Self::StartAverage(average) | Self::EndAverage(average) => average.partial_type(),
        }
    }

    /// Converts on the host with a given instruction set.
    ///
    /// # Safety
    ///
    /// See [`Compute::convert`](crate::Compute::convert).
    ///
    /// # Panics
    ///
    /// If the one type cannot be scaled into the other, or this CPU lacks `isa`.
    pub unsafe fn run_with_isa(
        &self,
        isa: Isa,
        source: *const u8,
        destination: *mut u8,
        count: usize,
    ) {
        assert!(isa.is_available(), "this CPU lacks {isa}");
        let (from, to, scale, divisor) = match *self {
            Self::Scale { from, to, factor } => (from, to, factor, None),
            Self::StartAverage(it) if it.data_type.is_short_float() => {
                (it.data_type, it.partial_type(), it.headroom(), None)
            }
            Self::EndAverage(it) if it.data_type.is_short_float() => {
                (it.partial_type(), it.data_type, 1.0, Some(it.scaled_count()))
            }
            // SAFETY: the caller lends both buffers.
            Self::StartAverage(it) => return unsafe { it.start(source, destination, count) },
            // SAFETY: as above.
            Self::EndAverage(it) => return unsafe { it.end(source, destination, count) },
        };
        let Some(convert) = for_isa!(isa, choose(from, to)) else {
            panic!("cannot convert {from} to {to}");
        };
        // SAFETY: the caller lends both buffers, and the CPU runs the loop.
        unsafe { convert(Factors { scale, divisor }, source, destination, count) }
    }
}

fn choose<V: Entries>(from: DataType, to: DataType) -> Option<ConvertFn> {
    use DataType::*;
    Some(match (from, to) {
        (F16, F32) => V::convert::<f16, f32>(),
        (F32, F16) => V::convert::<f32, f16>(),
        (BF16, F32) => V::convert::<bf16, f32>(),
        (F32, BF16) => V::convert::<f32, bf16>(),
        (F8E4M3, F32) => V::convert::<f8e4m3, f32>(),
        (F32, F8E4M3) => V::convert::<f32, f8e4m3>(),
        (F8E5M2, F32) => V::convert::<f8e5m2, f32>(),
        (F32, F8E5M2) => V::convert::<f32, f8e5m2>(),
        _ if from != to => return None,
        (I8 | U8, _) => V::convert::<u8, u8>(),
        (I16 | U16, _) => V::convert::<u16, u16>(),
        (I32 | U32, _) => V::convert::<u32, u32>(),
        (I64 | U64, _) => V::convert::<u64, u64>(),
        (F16, _) => V::convert::<f16, f16>(),
        (BF16, _) => V::convert::<bf16, bf16>(),
        (F32, _) => V::convert::<f32, f32>(),
        (F64, _) => V::convert::<f64, f64>(),
        (F8E4M3, _) => V::convert::<f8e4m3, f8e4m3>(),
        (F8E5M2, _) => V::convert::<f8e5m2, f8e5m2>(),
    })
}
