//! Averages whose sums cannot overflow, in one step or through partial sums that are twice as wide.

use std::num::NonZeroU32;

use crate::evaluate::{extra_bits, headroom};
use crate::lanes::Lane;
use crate::{DataType, MAX_OPERANDS, Operands, copy};

/// An average of `count` elements, and the form of its partial sums. Those are added as plain
/// [`partial_type`](Self::partial_type)s, so that any kernel, aggregator or switch can add them.
///
/// | Elements | A partial sum |
/// |---|---|
/// | Integers of up to 32 bits | An i32 if that is enough, or else an i64 |
/// | Integers of 64 bits | Two i64: the sum of the high halves, and that of the low halves |
/// | fp8, f16 and bf16 | An f32, times the [`headroom`](Self::headroom) |
/// | f32 and f64 | Two of them: the sum, and that times the headroom in case it overflows |
///
/// Scaling alone would do for large floats, but would drop the last bits of the smallest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Average {
    /// The type of the elements and of the result.
    pub data_type: DataType,
    /// What the sum is divided by.
    pub count: NonZeroU32,
}

/// Evaluates `$body` with `$integer` as the type `$data_type`, which has up to 32 bits.
macro_rules! with_narrow_integer {
    ($data_type:expr, $integer:ident => $body:expr) => {
        with_narrow_integer!($data_type, $integer, $body, I8 i8 U8 u8 I16 i16 U16 u16 I32 i32 U32 u32)
    };
    ($data_type:expr, $integer:ident, $body:expr, $($variant:ident $type:ty)*) => {
        match $data_type {
            $(DataType::$variant => {
                type $integer = $type;
                $body
            })*
            other => unreachable!("{other} is no integer of up to 32 bits"),
        }
    };
}

impl Average {
    /// The type in which partial sums are added.
    pub fn partial_type(self) -> DataType {
        match self.data_type {
            DataType::F64 => DataType::F64,
            float if float.is_float() => DataType::F32,
            integer if 8 * integer.size() as u32 + extra_bits(self.count) < 32 => DataType::I32,
            _ => DataType::I64,
        }
    }

    /// The size of a partial sum.
    pub fn sum_bytes(self) -> usize {
        self.partial_type().size().max(2 * self.data_type.size())
    }

    /// A power of two that keeps the sum of any floats finite, if each is multiplied by it.
    pub fn headroom(self) -> f64 {
        headroom(self.count)
    }

    /// What a sum with headroom is divided by.
    pub(crate) fn scaled_count(self) -> f64 {
        f64::from(self.count.get()) * self.headroom()
    }

    /// Turns `len` elements, which are no short floats, into partial sums.
    ///
    /// # Safety
    ///
    /// See [`Compute::convert`](crate::Compute::convert).
    pub(crate) unsafe fn start(self, from: *const u8, to: *mut u8, len: usize) {
        let (ends, headroom) = ((from, to, len), self.headroom());
        // SAFETY: the caller lends both buffers, and each closure has their types.
        unsafe {
            match (self.data_type, self.partial_type()) {
                (DataType::F32, _) => {
                    map(ends, |x: f32| [x, x * headroom as f32].map(Lane::canonical))
                }
                (DataType::F64, _) => map(ends, |x: f64| [x, x * headroom].map(Lane::canonical)),
                (DataType::I64, _) => map(ends, |x: i64| [x >> 32, i64::from(x as u32)]),
                (DataType::U64, _) => map(ends, |x: u64| [x >> 32, u64::from(x as u32)]),
                (narrow, DataType::I32) => {
                    with_narrow_integer!(narrow, T => map(ends, |x: T| i64::from(x) as i32))
                }
                (narrow, _) => with_narrow_integer!(narrow, T => map(ends, |x: T| i64::from(x))),
            }
        }
    }

    /// The reverse of `start`, for sums of all the elements.
    ///
    /// # Safety
    ///
    /// See [`Compute::convert`](crate::Compute::convert).
    pub(crate) unsafe fn end(self, from: *const u8, to: *mut u8, len: usize) {
        let (ends, count) = ((from, to, len), self.count.get());
        macro_rules! floats {
            ($float:ty) => {{
                let (count, scaled_count) = (count as $float, self.scaled_count() as $float);
                map(ends, |[sum, scaled]: [$float; 2]| {
                    let (sum, count) =
                        if sum.is_finite() { (sum, count) } else { (scaled, scaled_count) };
                    (sum / count).canonical()
                })
            }};
        }
        let count = i64::from(count);
        // SAFETY: the caller lends both buffers, and each closure has their types.
        unsafe {
            match (self.data_type, self.partial_type()) {
                (DataType::F32, _) => floats!(f32),
                (DataType::F64, _) => floats!(f64),
                (DataType::I64 | DataType::U64, _) => map(ends, |[high, low]: [i64; 2]| {
                    (((i128::from(high) << 32) + i128::from(low)) / i128::from(count)) as u64
                }),
                (narrow, DataType::I32) => {
                    with_narrow_integer!(narrow, T => map(ends, |sum: i32| (sum / count as i32) as T))
                }
                (narrow, _) => {
                    with_narrow_integer!(narrow, T => map(ends, |sum: i64| (sum / count) as T))
                }
            }
        }
    }

    /// Adds integers and divides them, in one step. No CPU divides them in vectors.
    ///
    /// # Safety
    ///
    /// See [`Compute::reduce`](crate::Compute::reduce).
    pub(crate) unsafe fn of_integers(self, operands: &Operands<'_>) {
        let count = i64::from(self.count.get());
        // SAFETY: the caller lends valid operands, and each closure has their type.
        unsafe {
            match self.data_type {
                DataType::I64 => by_tiles(operands, |sum: i128| (sum / i128::from(count)) as i64),
                DataType::U64 => by_tiles(operands, |sum: i128| (sum / i128::from(count)) as u64),
                narrow => {
                    with_narrow_integer!(narrow, T => by_tiles(operands, |sum: i64| (sum / count) as T))
                }
            }
        }
    }
}

/// # Safety
///
/// `from` is readable for `len` of `A`, and `to` writable for as many of `B`, at any alignment.
#[inline(always)]
unsafe fn map<A, B>((from, to, len): (*const u8, *mut u8, usize), f: impl Fn(A) -> B) {
    let (from, to) = (from.cast::<A>(), to.cast::<B>());
    for at in 0..len {
        // SAFETY: the caller lends both elements.
        unsafe { to.add(at).write_unaligned(f(from.add(at).read_unaligned())) }
    }
}

/// Adds the sources as `Sum`s a tile at a time, so that a destination is written once and never read.
///
/// # Safety
///
/// The operands are valid, and span a whole number of `T`.
unsafe fn by_tiles<T: Copy, Sum: Copy + Default + From<T> + std::ops::AddAssign>(
    operands: &Operands<'_>,
    finish: impl Fn(Sum) -> T,
) {
    const TILE_LEN: usize = 256;
    let mut tile = std::mem::MaybeUninit::<[T; TILE_LEN]>::uninit();
    let tile = tile.as_mut_ptr().cast::<u8>();
    let mut destinations = [std::ptr::null_mut(); MAX_OPERANDS];
    let destinations = &mut destinations[..operands.destinations.len()];
    let mut sums = [Sum::default(); TILE_LEN];

    for at in (0..operands.bytes).step_by(TILE_LEN * size_of::<T>()) {
        let sums = &mut sums[..TILE_LEN.min((operands.bytes - at) / size_of::<T>())];
        for (part, whole) in destinations.iter_mut().zip(operands.destinations) {
            *part = whole.wrapping_add(at);
        }
        let bytes = sums.len() * size_of::<T>();
        sums.fill(Sum::default());
        // SAFETY: the parts lie in the caller's buffers. The tile is ours, and is filled first.
        unsafe {
            for source in operands.sources {
                for (index, sum) in sums.iter_mut().enumerate() {
                    *sum += source.add(at).cast::<T>().add(index).read_unaligned().into();
                }
            }
            map((sums.as_ptr().cast(), tile, sums.len()), &finish);
            copy::copy(&Operands { sources: &[tile], destinations, bytes, ..*operands });
        }
    }
}
