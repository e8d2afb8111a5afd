use std::fmt;
use std::str::FromStr;

use allfold_transport_core::{Error, ErrorKind, Result};

use super::invalid;

/// What carries a group's data. A named back end carries all of it, or start-up fails.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// Shared memory within a host and TCP between hosts. If shared memory fails on any rank,
    /// all ranks use TCP.
    #[default]
    Auto,
    /// Shared memory. All ranks must be on one host.
    Shm,
    /// TCP, within a host too.
    Tcp,
}

impl Backend {
    /// The name that `ALLFOLD_BACKEND` and `--backend` take.
    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Shm => "shm",
            Self::Tcp => "tcp",
        }
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Backend {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "shm" => Ok(Self::Shm),
            "tcp" => Ok(Self::Tcp),
            name @ ("verbs" | "ucx") => Err(Error::new(
                ErrorKind::Unavailable,
                format!("this build of allfold lacks the {name} back end; use auto, shm or tcp"),
            )),
            "sim" => Err(invalid(
                "real ranks cannot use the sim back end; start them through the simulator's API",
            )),
            _ => Err(invalid(format!("unknown back end {text:?}; use auto, shm or tcp"))),
        }
    }
}
