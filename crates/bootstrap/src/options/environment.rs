//! Reads environment variables, and warns of misspelt ones.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt;
use std::path::PathBuf;
use std::sync::Once;

use allfold_transport_core::Result;

use super::log::LogLevel;
use crate::support::error::invalid;

const KNOWN_NAMES: [&str; 24] = [
    "ALLFOLD_BACKEND",
    "ALLFOLD_ALGORITHM",
    "ALLFOLD_TIMEOUT",
    "ALLFOLD_INTERFACE",
    "ALLFOLD_TOKEN",
    "ALLFOLD_LOG",
    "ALLFOLD_STORE",
    "ALLFOLD_JOB_ID",
    "ALLFOLD_ATTEMPT",
    "ALLFOLD_NEWCOMER",
    "ALLFOLD_NOTIFY_SOCKET",
    "ALLFOLD_AGGREGATOR",
    "ALLFOLD_AGGREGATOR_TOKEN",
    "ALLFOLD_COLLNET_PLUGIN",
    "ALLFOLD_VERBS_PORTS",
    "ALLFOLD_VERBS_GID",
    "ALLFOLD_VERBS_MTU",
    "ALLFOLD_UCX_LIBRARY",
    "ALLFOLD_GPU_PEER_MEMORY",
    "ALLFOLD_GPU_SHARED_LAUNCH",
    "ALLFOLD_GPU_DIRECT",
    "ALLFOLD_GPU_SLOT_BYTES",
    "ALLFOLD_GPU_ERROR_GRACE",
    "ALLFOLD_GPU_MAX_BLOCKS",
];

/// A copy of some environment variables. An empty variable counts as unset.
#[derive(Clone, Default)]
pub struct Environment(BTreeMap<String, OsString>);

// Variables hold secrets.
impl fmt::Debug for Environment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Environment(..)")
    }
}

impl Environment {
    pub fn of_process() -> Self {
        Self::new(std::env::vars_os())
    }

    pub(crate) fn new<S: Into<OsString>>(variables: impl IntoIterator<Item = (S, S)>) -> Self {
        let named = variables
            .into_iter()
            .filter_map(|(name, value)| Some((name.into().into_string().ok()?, value.into())));
        Self(named.filter(|(_, value)| !value.is_empty()).collect())
    }

    /// From words such as `A=1 B=2`.
    pub fn of_line(line: &str) -> Self {
        Self::new(line.split(' ').filter_map(|pair| pair.split_once('=')))
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub(crate) fn path(&self, name: &str) -> Option<PathBuf> {
        self.0.get(name).map(PathBuf::from)
    }

    pub(crate) fn bytes(&self, name: &str) -> Option<&[u8]> {
        self.0.get(name).map(|value| value.as_encoded_bytes())
    }

    /// Parses a variable. An error shows its name and value.
    pub(crate) fn parse<T>(
        &self,
        name: &str,
        parse: impl FnOnce(&str) -> Result<T>,
    ) -> Result<Option<T>> {
        let Some(value) = self.0.get(name) else { return Ok(None) };
        let text = value.to_str().ok_or_else(|| invalid("expected UTF-8 text"));
        let parsed = text.and_then(|text| parse(text.trim()));
        parsed.map(Some).map_err(|error| error.within(format_args!("{name}={value:?}")))
    }

    /// Parses a variable unless `option` overrides it, in which case even a bad value is ignored.
    pub fn unless<T>(
        &self,
        option: Option<T>,
        name: &str,
        parse: impl FnOnce(&str) -> Result<T>,
    ) -> Result<Option<T>> {
        if option.is_some() { Ok(option) } else { self.parse(name, parse) }
    }

    /// As [`unless`](Self::unless), for a variable that may be any text.
    pub(super) fn text_unless<T: Clone + From<String>>(
        &self,
        option: &Option<T>,
        name: &str,
    ) -> Result<Option<T>> {
        self.unless(option.clone(), name, |text| Ok(text.to_owned().into()))
    }

    /// Warns once in the life of the process, however many groups it makes.
    pub(super) fn warn_of_unknown_names(&self, log: LogLevel) {
        static WARNED: Once = Once::new();
        let unknown = self.unknown_names();
        if !unknown.is_empty() {
            WARNED.call_once(|| {
                for (name, nearest) in unknown {
                    log.warn(format_args!("ignoring {name}; did you mean {nearest}?"));
                }
            });
        }
    }

    /// Each `ALLFOLD_*` name that means nothing, with the nearest one that does.
    pub(super) fn unknown_names(&self) -> Vec<(&str, &'static str)> {
        let names = self.0.keys().map(String::as_str);
        names
            .filter(|name| name.starts_with("ALLFOLD_") && !KNOWN_NAMES.contains(name))
            .filter_map(|name| Some((name, nearest_known(name)?)))
            .collect()
    }
}

fn nearest_known(name: &str) -> Option<&'static str> {
    let name = name.to_ascii_uppercase();
    // An abbreviation or an added suffix is many edits away, yet plainly means one name.
    KNOWN_NAMES.into_iter().min_by_key(|known| {
        (!known.starts_with(&name) && !name.starts_with(known), strsim::levenshtein(&name, known))
    })
}
