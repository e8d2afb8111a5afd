//! The sizes that a sweep visits.

use crate::failure::{Failure, Result};

/// At a third of a second each, more sizes than this would take hours.
const MAX_SIZES: usize = 20_000;

/// Reads sizes such as "4096", "64K" and "1.5GiB". Every suffix is a power of 1,024.
pub fn parse_bytes(text: &str) -> std::result::Result<u64, &'static str> {
    const MALFORMED: &str = "expected a number of bytes, with an optional K, M or G suffix";
    let digits = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (number, suffix) = text.split_at(digits);
    let shift = match suffix.to_ascii_uppercase().as_str() {
        "" | "B" => 0,
        "K" | "KB" | "KIB" => 10,
        "M" | "MB" | "MIB" => 20,
        "G" | "GB" | "GIB" => 30,
        "T" | "TB" | "TIB" => 40,
        _ => return Err(MALFORMED),
    };
    let bytes = number.parse::<f64>().map_err(|_| MALFORMED)? * (1u64 << shift) as f64;
    if bytes < u64::MAX as f64 { Ok(bytes as u64) } else { Err("no machine has that much memory") }
}

#[derive(Clone, Copy)]
pub enum Step {
    Add(u64),
    Multiply(u64),
}

/// The sizes from `min` to `max`, in bytes. There is at least one.
pub fn range(min: u64, max: u64, step: Step) -> Result<Vec<u64>> {
    if min > max {
        let message = format!("--minbytes ({min}) is larger than --maxbytes ({max})");
        return Err(Failure::Usage(message));
    }
    if let Step::Add(0) = step {
        return Err(Failure::Usage("--stepbytes must be at least 1".into()));
    }
    let next = |&size: &u64| match step {
        Step::Add(bytes) => size.checked_add(bytes),
        Step::Multiply(factor) => size.checked_mul(factor).map(|next| next.max(1)),
    };
    let sizes = std::iter::successors(Some(min), next).take_while(|&size| size <= max);
    let sizes: Vec<u64> = sizes.take(MAX_SIZES + 1).collect();
    if sizes.len() > MAX_SIZES {
        let message = format!("that is more than {MAX_SIZES} sizes; use a larger --stepbytes");
        return Err(Failure::Usage(message));
    }
    Ok(sizes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn suffixes_are_binary() {
        assert_eq!(parse_bytes("12"), Ok(12));
        assert_eq!(parse_bytes("64k"), Ok(64 << 10));
        assert_eq!(parse_bytes("1.5GiB"), Ok(3 << 29));
        for bad in ["", "K", "-1", "1e3", "nan", "1.2.3", "8X", "8é", "99999999999T"] {
            assert!(parse_bytes(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn ranges_always_end() {
        assert_eq!(range(0, 16, Step::Multiply(4)).unwrap(), [0, 1, 4, 16]);
        assert_eq!(range(8, u64::MAX, Step::Multiply(u64::MAX)).unwrap(), [8]);
        assert_eq!(range(8, u64::MAX, Step::Add(u64::MAX)).unwrap(), [8]);
        assert!(range(8, u64::MAX, Step::Add(1)).is_err());
    }
}
