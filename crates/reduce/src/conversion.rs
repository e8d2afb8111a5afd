//! Choosing the loop for a [`Conversion`], and running it.

use half::{bf16, f16};

use crate::convert::{Conversion, ConvertFn};
use crate::targets::{Entries, Portable, for_isa};
use crate::{DataType, Isa, divide};

impl Conversion {
    /// Whether the types are equal, or one is f32 and the other f16 or bf16.
    pub fn is_supported(&self) -> bool {
        choose::<Portable>(self.from, self.to).is_some()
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
