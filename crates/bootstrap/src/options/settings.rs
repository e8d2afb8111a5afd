//! What the options, the environment and the defaults come to.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use allfold_backend_verbs::VerbsConfig;
use allfold_collectives::{Algorithm, Offload};

use super::backend::Backend;
use super::environment::Environment;
use super::log::LogLevel;
use crate::store::SharedStore;

/// [`Options`](super::Options) with every choice made.
#[derive(Debug, Clone)]
pub struct Settings {
    pub backend: Backend,
    pub algorithm: Option<Algorithm>,
    pub wide: bool,
    pub reproducible: bool,
    pub strict: bool,
    pub offload: Offload,
    pub aggregator: Option<OffloadTarget>,
    pub timeout: Duration,
    pub(crate) interface: Option<String>,
    pub(crate) verbs: VerbsConfig,
    pub ucx_library: Option<PathBuf>,
    pub(crate) token: Token,
    pub log: LogLevel,
    pub name: String,
    pub(crate) attempt: u32,
    pub is_newcomer: bool,
    pub while_waiting: Option<fn()>,
    /// These two name the job, once it is joined: ranks that are threads need no launcher.
    pub(crate) given: JobOptions,
    pub environment: Arc<Environment>,
}

/// What the options say about the job.
#[derive(Debug, Clone, Default)]
pub struct JobOptions {
    pub(crate) rank_and_size: Option<(usize, usize)>,
    pub(crate) address: Option<String>,
    pub(crate) store: Option<SharedStore>,
    pub(crate) id: Option<String>,
}

impl JobOptions {
    pub(crate) fn has_place_to_meet(&self) -> bool {
        self.address.is_some() || self.store.is_some()
    }
}

/// How to reach an aggregator.
#[derive(Debug, Clone)]
pub struct AggregatorAddress {
    pub address: String,
    pub token: Token,
}

/// What a rank offloads to.
#[derive(Debug, Clone)]
pub enum OffloadTarget {
    Aggregator(AggregatorAddress),
    Plugin(PathBuf),
}

/// The user's secret, or no bytes.
#[derive(Clone, Default)]
pub struct Token(pub(crate) Vec<u8>);

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(..)")
    }
}
