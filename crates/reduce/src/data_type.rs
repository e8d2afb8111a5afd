//! The types that a buffer can hold.

use std::fmt;

use half::{bf16, f16};

use crate::fp8::{f8e4m3, f8e5m2};

/// A Rust type that has a [`DataType`].
pub trait Element: bytemuck::Pod + Send + Sync + sealed::Sealed {
    /// This type as a value.
    const TYPE: DataType;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! data_types {
    ($($variant:ident: $element:ident),*) => {
        /// The type of a buffer's elements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        #[repr(u8)]
        pub enum DataType {
            $(#[doc = concat!("`", stringify!($element), "`")]
            $variant,)*
        }

        impl DataType {
            /// Every type, in the order of their discriminants.
            #[doc(hidden)]
            pub const ALL: [Self; 14] = [$(Self::$variant),*];

            /// The size of one element in bytes.
            #[inline]
            pub const fn size(self) -> usize {
                match self {
                    $(Self::$variant => size_of::<$element>(),)*
                }
            }

            /// The name of the Rust type, such as `"f32"` or `"bf16"`.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => stringify!($element),)*
                }
            }
        }

        $(impl sealed::Sealed for $element {}

        impl Element for $element {
            const TYPE: DataType = DataType::$variant;
        })*
    };
}

// Ranks send each other the discriminants, so a new type goes last.
data_types! {
    I8: i8, U8: u8, I16: i16, U16: u16, I32: i32, U32: u32, I64: i64, U64: u64,
    F16: f16, BF16: bf16, F32: f32, F64: f64, F8E4M3: f8e4m3, F8E5M2: f8e5m2
}

impl DataType {
    /// Whether this is a floating-point type.
    #[inline]
    pub const fn is_float(self) -> bool {
        self.is_short_float() || matches!(self, Self::F32 | Self::F64)
    }

    /// Whether this is fp8, f16 or bf16, whose arithmetic is done in f32.
    #[doc(hidden)]
    pub const fn is_short_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F8E4M3 | Self::F8E5M2)
    }
}

impl fmt::Display for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
