//! Numbers as spreadsheets write them, with a decimal point or comma and perhaps grouped digits.

use super::text::pattern;

// This could be a whole number with two groups, or have three decimals.
pattern!(AMBIGUOUS, r"^[1-9][0-9]{0,2}[.,][0-9]{3}$");
pattern!(GROUPED, r"^[1-9][0-9]{0,2}([.,'’_\s][0-9]{3})+$");

pub fn is_ambiguous(text: &str) -> bool {
    AMBIGUOUS.is_match(text)
}

/// The decimal mark that `text` shows its file to have.
pub fn decimal_mark(text: &str) -> Option<char> {
    match [parse(text, '.'), parse(text, ',')] {
        [Some(_), None] => Some('.'),
        [None, Some(_)] => Some(','),
        _ => None,
    }
}

/// A finite number.
pub fn parse(text: &str, decimal_mark: char) -> Option<f64> {
    let (whole, fraction) = text.split_once(decimal_mark).unwrap_or((text, ""));
    let number = if GROUPED.is_match(whole) {
        whole.matches(|it: char| it.is_ascii_digit()).chain([".", fraction]).collect()
    } else if decimal_mark == ',' && whole.contains('.') {
        return None;
    } else {
        text.replace(decimal_mark, ".")
    };
    number.parse().ok().filter(|number: &f64| number.is_finite())
}

/// How many digits follow the decimal mark.
pub fn decimals(text: &str, decimal_mark: char) -> usize {
    text.split_once(decimal_mark).map_or(0, |(_, fraction)| fraction.len())
}
