//! The 8-bit floats as lists of their values, in which rounding is a search.

use std::sync::LazyLock;

use allfold_reduce::DataType;

pub struct Table {
    /// By code. The last is what the first code that is no number would be if it were one.
    magnitudes: Vec<f64>,
    has_infinity: bool,
    nan: u8,
}

impl Table {
    pub fn of(data_type: DataType) -> &'static Self {
        static E4M3: LazyLock<Table> = LazyLock::new(|| Table {
            magnitudes: magnitudes(8, 7, 0x7f),
            has_infinity: false,
            nan: 0x7f,
        });
        static E5M2: LazyLock<Table> = LazyLock::new(|| Table {
            magnitudes: magnitudes(4, 15, 0x7c),
            has_infinity: true,
            nan: 0x7e,
        });
        if data_type == DataType::F8E4M3 { &E4M3 } else { &E5M2 }
    }

    pub fn value(&self, bits: u8) -> f32 {
        let (code, overflow) = (usize::from(bits % 128), self.magnitudes.len() - 1);
        let magnitude = match code {
            _ if code < overflow => self.magnitudes[code] as f32,
            _ if code == overflow && self.has_infinity => f32::INFINITY,
            _ => f32::NAN,
        };
        if bits < 128 { magnitude } else { -magnitude }
    }

    pub fn nearest(&self, value: f32) -> u8 {
        let (magnitude, all) = (f64::from(value.abs()), &self.magnitudes);
        let above = all.partition_point(|&it| it < magnitude).clamp(1, all.len() - 1);
        let middle = (all[above - 1] + all[above]) / 2.0;
        let rounds_up = magnitude > middle || magnitude == middle && above % 2 == 0;
        let bits =
            (above - usize::from(!rounds_up)) as u8 + 128 * u8::from(value.is_sign_negative());
        if value.is_nan() || self.value(bits).is_nan() { self.nan } else { bits }
    }
}

fn magnitudes(fractions: i32, bias: i32, last_code: i32) -> Vec<f64> {
    let magnitude = |code: i32| {
        let fraction = f64::from(code % fractions) / f64::from(fractions);
        match code / fractions {
            0 => fraction * 2f64.powi(1 - bias),
            exponent => (1.0 + fraction) * 2f64.powi(exponent - bias),
        }
    };
    (0..=last_code).map(magnitude).collect()
}
