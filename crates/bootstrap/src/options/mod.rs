//! What a user can choose for a group, and how it merges with the environment.
//!
//! [`Options`] are here, with those of verbs and UCX in `devices`. They resolve to `settings`, with
//! the `environment`. `backend` and `log` hold two of the choices, and `token_file` the default token.
//! `growth` merges them with those of a job that grows.

mod backend;
mod devices;
mod environment;
mod growth;
mod log;
mod settings;
#[cfg(test)]
mod tests;
mod token_file;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use allfold_backend_verbs::VerbsConfig;
use allfold_collectives::{Algorithm, GroupSpec, LONGEST_TIMEOUT, Offload, usable_timeout};
use allfold_transport_core::Result;

pub use self::backend::Backend;
pub use self::environment::Environment;
pub use self::log::LogLevel;
pub use self::settings::{AggregatorAddress, JobOptions, OffloadTarget, Settings, Token};
use crate::store::{SharedStore, Store};
use crate::support::error::invalid;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10 * 60);
/// The most bytes in a name, an id, an address or a path. Errors and keys repeat those.
const MAX_TEXT_BYTES: usize = 4096;
const MAX_TOKEN_BYTES: usize = 1 << 16;

/// What is not set in these options comes from the environment, or for a subgroup from its parent.
/// A subgroup ignores what only start-up uses, such as the address and the token.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Options {
    backend: Option<Backend>,
    /// `Some(None)` asks for the automatic choice.
    algorithm: Option<Option<Algorithm>>,
    wide: Option<bool>,
    reproducible: Option<bool>,
    strict: Option<bool>,
    offload: Option<Offload>,
    aggregator: Option<String>,
    aggregator_token: Option<Token>,
    collnet_plugin: Option<PathBuf>,
    timeout: Option<Duration>,
    interface: Option<String>,
    verbs: VerbsConfig,
    ucx_library: Option<PathBuf>,
    token: Option<Token>,
    log: Option<LogLevel>,
    name: Option<String>,
    attempt: Option<u32>,
    newcomer: Option<bool>,
    while_waiting: Option<fn()>,
    given: JobOptions,
}

impl Options {
    /// What carries the data. Overrides `ALLFOLD_BACKEND`. All ranks must choose the same.
    pub fn backend(self, backend: Backend) -> Self {
        Self { backend: Some(backend), ..self }
    }

    /// Forces one algorithm. Overrides `ALLFOLD_ALGORITHM`. All ranks must choose the same.
    pub fn algorithm(self, algorithm: Algorithm) -> Self {
        Self { algorithm: Some(Some(algorithm)), ..self }
    }

    /// Forces no algorithm, even if `ALLFOLD_ALGORITHM` or the parent group does.
    pub fn automatic_algorithm(self) -> Self {
        Self { algorithm: Some(None), ..self }
    }

    /// Whether partial results of floats travel in a wider form, which is the default. Sums and
    /// products of fp8, f16 and bf16 are then rounded once, and no average overflows on its way.
    ///
    /// `false` sends the fewest bytes: partial results are rounded to the caller's type at each hop,
    /// where they can stall or overflow. All ranks must choose the same.
    pub fn wide(self, wide: bool) -> Self {
        Self { wide: Some(wide), ..self }
    }

    /// Makes the bits of every reduction depend on nothing but its inputs and the number of ranks.
    /// This implies [`wide`](Self::wide). All ranks must choose the same.
    pub fn reproducible(self, reproducible: bool) -> Self {
        Self { reproducible: Some(reproducible), ..self }
    }

    /// Ends each call that has a root or uneven counts with a barrier, so that it succeeds on no
    /// rank unless all agree on it. All ranks must choose the same.
    pub fn strict(self, strict: bool) -> Self {
        Self { strict: Some(strict), ..self }
    }

    /// Whether the group has an aggregator do its reductions. All ranks must choose the same.
    ///
    /// Groups compete for aggregators, so a subgroup does not inherit this. It is off unless these
    /// options force [`Algorithm::InNetwork`], which makes it preferred.
    pub fn offload(self, offload: Offload) -> Self {
        Self { offload: Some(offload), ..self }
    }

    /// The `host:port` of this rank's `Aggregator`, for all groups of the job.
    /// Overrides `ALLFOLD_AGGREGATOR`.
    pub fn aggregator(self, address: impl Into<String>) -> Self {
        Self { aggregator: Some(address.into()), collnet_plugin: None, ..self }
    }

    /// That aggregator's secret. Overrides `ALLFOLD_AGGREGATOR_TOKEN`. An aggregator that listens
    /// beyond loopback, or has a parent, has the one in the user's [token file](Self::token) by
    /// default.
    pub fn aggregator_token(self, token: impl Into<Vec<u8>>) -> Self {
        Self { aggregator_token: Some(Token(token.into())), ..self }
    }

    /// A CollNet plugin for NCCL that takes the place of an aggregator, as NVIDIA's does for SHARP
    /// switches. Overrides `ALLFOLD_COLLNET_PLUGIN`, which overrides `ALLFOLD_AGGREGATOR`.
    pub fn collnet_plugin(self, library: impl Into<PathBuf>) -> Self {
        Self { collnet_plugin: Some(library.into()), aggregator: None, ..self }
    }

    /// How long start-up and each call may wait: 10 minutes by default. Overrides
    /// `ALLFOLD_TIMEOUT`.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// The network interface that carries data, such as `eth0`. Overrides `ALLFOLD_INTERFACE`.
    pub fn interface(self, name: impl Into<String>) -> Self {
        Self { interface: Some(name.into()), ..self }
    }

    /// A secret that every rank must know to join. Overrides `ALLFOLD_TOKEN`.
    ///
    /// Make it long and random: an eavesdropper can test guesses against what it saw.
    ///
    /// Without one, a job that meets at an address uses the secret in `~/.allfold-token`, which is
    /// made on first use. Hosts that do not share that file need a token.
    pub fn token(self, token: impl Into<Vec<u8>>) -> Self {
        Self { token: Some(Token(token.into())), ..self }
    }

    /// How much goes to standard error in a program that has no `tracing` subscriber. Overrides
    /// `ALLFOLD_LOG`.
    pub fn log(self, level: LogLevel) -> Self {
        Self { log: Some(level), ..self }
    }

    /// The group's name in errors: by default "world", and a path such as "world/2" below it.
    ///
    /// Only ranks that give the same name join one job.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Tells this job from others that meet in the same place. Only ranks with the same id join one
    /// job. Overrides `ALLFOLD_JOB_ID`, which overrides the ids of the scheduler and the launcher.
    pub fn job_id(self, id: impl Into<String>) -> Self {
        Self { given: JobOptions { id: Some(id.into()), ..self.given }, ..self }
    }

    /// This process's rank and the number of ranks. Overrides the launcher's variables, so the job
    /// then needs an address or a store.
    pub fn rank(self, rank: usize, size: usize) -> Self {
        Self { given: JobOptions { rank_and_size: Some((rank, size)), ..self.given }, ..self }
    }

    /// The `host:port` where rank 0 meets the others. Overrides `MASTER_ADDR` and `MASTER_PORT`.
    pub fn address(self, address: impl Into<String>) -> Self {
        let given = JobOptions { address: Some(address.into()), store: None, ..self.given };
        Self { given, ..self }
    }

    /// A store through which the ranks find rank 0, in place of an address. Overrides
    /// `ALLFOLD_STORE` and the launcher's service. Groups that start through one store at the same
    /// time need different [names](Self::name) or [job ids](Self::job_id).
    pub fn store(self, store: Arc<dyn Store>) -> Self {
        Self { given: JobOptions { store: Some(SharedStore(store)), ..self.given }, ..self }
    }

    /// Numbers the restarts of a job, so that a process which still waits to join an earlier
    /// attempt is refused. Overrides `ALLFOLD_ATTEMPT`. All ranks must choose the same.
    pub fn attempt(self, attempt: u32) -> Self {
        Self { attempt: Some(attempt), ..self }
    }

    /// Joins a job that is already running, once its members call `grow`. Overrides
    /// `ALLFOLD_NEWCOMER`.
    ///
    /// A newcomer needs the job's address or store, token, name and id, but no rank. It takes the
    /// job's back end, algorithm and other shared options in place of its own.
    pub fn newcomer(self, newcomer: bool) -> Self {
        Self { newcomer: Some(newcomer), ..self }
    }

    /// Has a thread that sleeps in a blocking call of this job run `hook` about every 50 ms, while
    /// the call goes on without it. An interpreter can look at its signals there, and
    /// abort the group. A simulation runs it after every step.
    #[doc(hidden)]
    pub fn while_waiting(self, hook: fn()) -> Self {
        Self { while_waiting: Some(hook), ..self }
    }

    /// These options, with `offload` unless they have their own.
    #[doc(hidden)]
    pub fn or_offload(&self, offload: Offload) -> Self {
        Self { offload: self.offload.or(Some(offload)), ..self.clone() }
    }

    fn check_lengths(&self) -> Result<()> {
        let text = |text: &Option<String>| (text.as_ref().map(String::len), MAX_TEXT_BYTES);
        let path =
            |it: &Option<PathBuf>| (it.as_ref().map(|it| it.as_os_str().len()), MAX_TEXT_BYTES);
        let token = |it: &Option<Token>| (it.as_ref().map(|it| it.0.len()), MAX_TOKEN_BYTES);
        for (option, (len, most)) in [
            ("name", text(&self.name)),
            ("job_id", text(&self.given.id)),
            ("address", text(&self.given.address)),
            ("aggregator", text(&self.aggregator)),
            ("interface", text(&self.interface)),
            ("verbs_ports", text(&self.verbs.ports)),
            ("ucx_library", path(&self.ucx_library)),
            ("collnet_plugin", path(&self.collnet_plugin)),
            ("token", token(&self.token)),
            ("aggregator_token", token(&self.aggregator_token)),
        ] {
            if let Some(len) = len.filter(|&len| len > most) {
                return Err(invalid(format!(
                    "the option {option} has {len} bytes; use at most {most}"
                )));
            }
        }
        Ok(())
    }

    /// Overrides what a subgroup inherited. `backend` is what carries the job's data.
    #[doc(hidden)]
    pub fn apply_to(&self, group: &mut GroupSpec, backend: &str) -> Result<()> {
        self.check_lengths()?;
        if let Some(other) = self.backend.filter(|&b| b != Backend::Auto && b.name() != backend) {
            return Err(invalid(format!(
                "a subgroup shares its job's links, which are {backend}, so it cannot use {other}"
            )));
        }
        group.algorithm = self.algorithm.unwrap_or(group.algorithm);
        group.offload = self.offload.unwrap_or(implied_offload(self.algorithm.flatten()));
        group.wide = self.wide.unwrap_or(group.wide);
        group.reproducible = self.reproducible.unwrap_or(group.reproducible);
        group.strict = self.strict.unwrap_or(group.strict);
        group.timeout = usable_timeout(self.timeout.unwrap_or(group.timeout))?;
        if let Some(name) = &self.name {
            group.name.clone_from(name);
        }
        Ok(())
    }

    /// Fills in what was not set from this process's environment, then from the defaults.
    #[doc(hidden)]
    pub fn resolve(&self) -> Result<Settings> {
        self.resolve_in(&Environment::of_process())
    }

    /// Fills in the defaults alone, so that a simulated run depends only on its seed.
    #[doc(hidden)]
    pub fn resolve_without_environment(&self) -> Result<Settings> {
        self.resolve_in(&Environment::default())
    }

    pub(crate) fn resolve_in(&self, environment: &Environment) -> Result<Settings> {
        self.check_lengths()?;
        let log = environment.unless(self.log, "ALLFOLD_LOG", str::parse)?.unwrap_or_default();
        environment.warn_of_unknown_names(log);

        let backend = environment.unless(self.backend, "ALLFOLD_BACKEND", str::parse)?;
        let algorithm = environment.unless(self.algorithm, "ALLFOLD_ALGORITHM", parse_algorithm)?;
        let timeout = environment.unless(self.timeout, "ALLFOLD_TIMEOUT", parse_timeout)?;
        let interface = environment.text_unless(&self.interface, "ALLFOLD_INTERFACE")?;
        let attempt = environment.unless(self.attempt, "ALLFOLD_ATTEMPT", |text| {
            text.parse().map_err(|_| invalid(format!("expected a number from 0 to {}", u32::MAX)))
        })?;
        let newcomer = environment.unless(self.newcomer, "ALLFOLD_NEWCOMER", parse_flag)?;
        let token = |option: &Option<Token>, name| {
            option.clone().unwrap_or_else(|| Token(environment.bytes(name).unwrap_or(b"").into()))
        };
        let aggregator = environment.text_unless(&self.aggregator, "ALLFOLD_AGGREGATOR")?;
        let aggregator = aggregator.map(|address| {
            let token = token(&self.aggregator_token, "ALLFOLD_AGGREGATOR_TOKEN");
            OffloadTarget::Aggregator(AggregatorAddress { address, token })
        });
        let plugin = environment.text_unless(&self.collnet_plugin, "ALLFOLD_COLLNET_PLUGIN")?;
        let aggregator =
            plugin.filter(|_| self.aggregator.is_none()).map(OffloadTarget::Plugin).or(aggregator);

        Ok(Settings {
            offload: self.offload.unwrap_or(implied_offload(algorithm.flatten())),
            aggregator,
            backend: backend.unwrap_or_default(),
            algorithm: algorithm.flatten(),
            wide: self.wide.unwrap_or(true),
            reproducible: self.reproducible.unwrap_or(false),
            strict: self.strict.unwrap_or(false),
            timeout: usable_timeout(timeout.unwrap_or(DEFAULT_TIMEOUT))?,
            interface,
            verbs: self.resolve_verbs(environment)?,
            ucx_library: self.ucx_library.clone().or(environment.path("ALLFOLD_UCX_LIBRARY")),
            token: token(&self.token, "ALLFOLD_TOKEN"),
            log,
            name: self.name.clone().unwrap_or_else(|| "world".to_owned()),
            attempt: attempt.unwrap_or(0),
            is_newcomer: newcomer.unwrap_or(false),
            while_waiting: self.while_waiting,
            given: self.given.clone(),
            environment: Arc::new(environment.clone()),
        })
    }
}

fn implied_offload(forced: Option<Algorithm>) -> Offload {
    if forced == Some(Algorithm::InNetwork) { Offload::Preferred } else { Offload::Off }
}

fn parse_algorithm(text: &str) -> Result<Option<Algorithm>> {
    if text.eq_ignore_ascii_case("auto") { Ok(None) } else { text.parse().map(Some) }
}

fn parse_flag(text: &str) -> Result<bool> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "true" | "on" | "yes" => Ok(true),
        "0" | "false" | "off" | "no" => Ok(false),
        _ => Err(invalid("expected 1 or 0")),
    }
}

pub fn parse_timeout(text: &str) -> Result<Duration> {
    let refuse = || invalid("expected seconds above zero, or a unit as in 500ms, 30s, 5m or 2h");
    let number = text.trim_end_matches(char::is_alphabetic);
    let unit_seconds = match &text[number.len()..] {
        "ms" => 1e-3,
        "" | "s" | "sec" => 1.0,
        "m" | "min" => 60.0,
        "h" => 3600.0,
        _ => return Err(refuse()),
    };
    match number.trim_end().parse::<f64>() {
        Ok(count) if count > 0.0 => {
            Ok(Duration::try_from_secs_f64(count * unit_seconds).unwrap_or(LONGEST_TIMEOUT))
        }
        _ => Err(refuse()),
    }
}
