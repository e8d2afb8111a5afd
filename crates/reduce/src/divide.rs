//! Integer division. No CPU has it for vectors, so it is a pass of its own.

use std::mem::MaybeUninit;
use std::num::{NonZeroU32, NonZeroU64};

use crate::tree::TreeFn;
use crate::{DataType, Finish, MAX_OPERANDS, Operands, copy};

const TILE_BYTES: usize = 2048;

/// Reduces and divides tile by tile, so that a destination is written once and never read.
///
/// # Safety
///
/// See [`TreeFn`]. `tree` must be a loop for `data_type` that this CPU runs.
pub unsafe fn reduce(
    tree: TreeFn,
    data_type: DataType,
    operands: &Operands<'_>,
    divisor: NonZeroU32,
) {
    let mut tile = MaybeUninit::<[u8; TILE_BYTES]>::uninit();
    let tile = tile.as_mut_ptr().cast::<u8>();
    let mut sources = [std::ptr::null(); MAX_OPERANDS];
    let sources = &mut sources[..operands.sources.len()];
    let mut destinations = [std::ptr::null_mut(); MAX_OPERANDS];
    let destinations = &mut destinations[..operands.destinations.len()];

    for at in (0..operands.bytes).step_by(TILE_BYTES) {
        let bytes = TILE_BYTES.min(operands.bytes - at);
        for (part, whole) in sources.iter_mut().zip(operands.sources) {
            *part = whole.wrapping_add(at);
        }
        for (part, whole) in destinations.iter_mut().zip(operands.destinations) {
            *part = whole.wrapping_add(at);
        }
        let tiles = [tile];
        let into_tile = Operands::new(sources, &tiles, bytes);
        let from_tile = Operands { sources: &[tile], destinations, bytes, ..*operands };
        // SAFETY: the parts lie in the caller's buffers. The tile is ours, and is filled first.
        unsafe {
            tree(&into_tile, Finish::default(), data_type.size());
            in_place(data_type, tile, bytes / data_type.size(), divisor);
            copy::copy(&from_tile);
        }
    }
}

/// Divides `count` integers, rounding towards zero.
///
/// # Safety
///
/// `elements` must be readable and writable for that many.
pub unsafe fn in_place(data_type: DataType, elements: *mut u8, count: usize, divisor: NonZeroU32) {
    // In 64 bits, where every divisor fits.
    let (signed, unsigned) = (i64::from(divisor.get()), NonZeroU64::from(divisor));
    macro_rules! divide {
        ($element:ty, $wide:ty, $divisor:expr) => {
            for i in 0..count {
                // SAFETY: the caller lends `count` elements.
                unsafe {
                    let element = elements.cast::<$element>().add(i);
                    let quotient = <$wide>::from(element.read_unaligned()) / $divisor;
                    element.write_unaligned(quotient as $element);
                }
            }
        };
    }
    match data_type {
        DataType::I8 => divide!(i8, i64, signed),
        DataType::U8 => divide!(u8, u64, unsigned),
        DataType::I16 => divide!(i16, i64, signed),
        DataType::U16 => divide!(u16, u64, unsigned),
        DataType::I32 => divide!(i32, i64, signed),
        DataType::U32 => divide!(u32, u64, unsigned),
        DataType::I64 => divide!(i64, i64, signed),
        DataType::U64 => divide!(u64, u64, unsigned),
        _ => unreachable!("floats are divided in registers"),
    }
}
