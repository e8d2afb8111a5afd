//! A file's text, without what terminals and launchers add to it.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::Regex;

/// Declares a regular expression that is compiled when it is first used.
macro_rules! pattern {
    ($name:ident, $text:expr) => {
        static $name: std::sync::LazyLock<regex::Regex> =
            std::sync::LazyLock::new(|| regex::Regex::new($text).expect("the pattern is valid"));
    };
}
pub(super) use pattern;

pattern!(COLOUR, r"\x1b\[[0-9;?]*[A-Za-z]");
pattern!(LINE_END, r"\r+\n?");
// Open MPI tags each write, so its tag can be in the middle of a line.
pattern!(TAG, r"\[[^\[\]\s]+,[0-9]+\](\[[^\[\]]*\])?<std(out|err)>:");
// Those of srun, torchrun and Hydra.
pattern!(LABEL, r"(?m)^( *[0-9]+: |\[[A-Za-z_]+[0-9]+\]:|\[[0-9]+\] )+");

/// The text of UTF-8, or of UTF-16 with a byte-order mark.
pub fn decode(contents: &[u8]) -> Cow<'_, str> {
    encoding_rs::UTF_8.decode(contents).0
}

/// Lines keep their numbers.
pub fn cleaned(text: &str) -> String {
    // Joined files have marks in the middle.
    let text = LINE_END.replace_all(text, "\n").replace('\u{feff}', "");
    let erase = |text: String, what: &LazyLock<Regex>| what.replace_all(&text, "").into_owned();
    [&COLOUR, &TAG, &LABEL].into_iter().fold(text, erase)
}

/// Only the letters and digits of a name, in lower case, so that its spellings are equal.
pub fn simplified(name: &str) -> String {
    name.chars().filter(|it| it.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}
