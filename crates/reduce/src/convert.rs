//! Scaling, and conversion between f32 and the shorter floats.

use crate::format::Format;
use crate::lanes::{self, Combine, Lane, Product};
use crate::vector::{Vector, load, piece, store};

/// What each element is multiplied by, and what a float is then divided by.
#[derive(Clone, Copy)]
pub struct Factors {
    pub scale: f64,
    pub divisor: Option<f64>,
}

/// Has the contract of [`Compute::convert`](crate::Compute::convert).
pub type ConvertFn = unsafe fn(Factors, *const u8, *mut u8, usize);

/// # Safety
///
/// See [`ConvertFn`].
#[inline(always)]
pub unsafe fn run<V: Vector, From: Format, To: Format<Lane = From::Lane>>(
    isa: V,
    Factors { scale, divisor }: Factors,
    source: *const u8,
    destination: *mut u8,
    count: usize,
) where
    Product: Combine<From::Lane>,
{
    let lane_count = size_of::<V::Register>() / size_of::<From::Lane>();
    // Multiplying by one changes nothing, and is cheaper than asking.
    let scale = From::Lane::from_scale(scale);

    let mut at = 0;
    macro_rules! step {
        ($count:expr) => {
            // SAFETY: the caller lends both buffers, and each use checks that the step fits them.
            unsafe {
                let elements = load(source.add(at * size_of::<From>()), $count * size_of::<From>());
                let mut lanes = From::widen(isa, elements);
                lanes = lanes::map(isa, lanes, |lane| Product::combine(lane, scale));
                if let Some(divisor) = divisor {
                    lanes = lanes::map(isa, lanes, |lane: From::Lane| lane.divide(divisor));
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
