//! Which job this process belongs to, according to the user or the launcher.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use allfold_transport_core::Result;

use super::variables::{both, check_rank};
use super::{Launch, Launcher, pmi, slurm};
use crate::net::address::{Address, parse_host, parse_port};
use crate::options::{Environment, JobOptions, Settings, Token};
use crate::store::{FileStore, Store, TorchStore};
use crate::support::blocking::ask;
use crate::support::error::invalid;

const GIVE_A_PLACE: &str =
    "set MASTER_ADDR and MASTER_PORT or ALLFOLD_STORE, or call Options::address or Options::store";

/// One of several ranks, whose rendezvous rank 0 serves.
pub(crate) struct Job {
    pub(crate) rank: u32,
    pub(crate) size: u32,
    pub(crate) method: RendezvousMethod,
    /// Whether the launcher says that no other host takes part.
    pub(crate) is_local: bool,
}

/// How ranks find rank 0: at a fixed address, or through a service where it publishes one.
pub(crate) enum RendezvousMethod {
    Address(Address),
    Store(Arc<dyn Store>),
    /// A launcher's store may serve several jobs, so these two carry a prefix for its keys.
    Folder(PathBuf, String),
    Torchrun(Address, String),
    Pmi(pmi::Endpoint),
    Pmix,
}

impl RendezvousMethod {
    fn find(
        given: &JobOptions,
        environment: &Environment,
        launch: Option<&Launch>,
    ) -> Result<Option<Self>> {
        match (Self::chosen_by_user(given, environment)?, launch) {
            (None, Some(launch)) => Self::offered_by(launch, environment),
            (chosen, _) => Ok(chosen),
        }
    }

    /// The store that it uses, if any, and the prefix of its keys.
    pub(crate) fn store(&self) -> Option<(Arc<dyn Store>, &str)> {
        match self {
            Self::Store(store) => Some((store.clone(), "")),
            Self::Folder(folder, prefix) => Some((Arc::new(FileStore::new(folder)), prefix)),
            Self::Torchrun(at, prefix) => Some((Arc::new(TorchStore::new(at.clone())), prefix)),
            Self::Address(_) | Self::Pmi(_) | Self::Pmix => None,
        }
    }

    fn chosen_by_user(given: &JobOptions, environment: &Environment) -> Result<Option<Self>> {
        if let Some(store) = &given.store {
            return Ok(Some(Self::Store(store.0.clone())));
        }
        if let Some(text) = &given.address {
            return Ok(Some(Self::Address(Address::parse(text)?)));
        }
        if let Some(folder) = environment.path("ALLFOLD_STORE") {
            return Ok(Some(Self::Folder(folder, String::new())));
        }
        let master = both(environment, ("MASTER_ADDR", parse_host), ("MASTER_PORT", parse_port))?;
        let is_taken = environment.bytes("TORCHELASTIC_USE_AGENT_STORE") == Some(b"True");
        let method = |address| match is_taken {
            true => Self::Torchrun(address, prefix(environment, "TORCHELASTIC_RUN_ID")),
            false => Self::Address(address),
        };
        Ok(master.map(|(host, port)| method(Address::new(host, port))))
    }

    fn offered_by(launch: &Launch, environment: &Environment) -> Result<Option<Self>> {
        Ok(match launch.launcher {
            Launcher::Torchrun => None,
            // On one host, mpirun's private folder serves without a library.
            Launcher::OpenMpi => match environment.path("PMIX_SERVER_TMPDIR") {
                Some(folder) if launch.is_local() && is_private(&folder) => {
                    Some(Self::Folder(folder, prefix(environment, "PMIX_NAMESPACE")))
                }
                _ => Some(Self::Pmix),
            },
            Launcher::Pmi => pmi::Endpoint::find(environment)?.map(Self::Pmi),
            Launcher::Slurm => Some(Self::Address(slurm::address(environment, launch.is_local())?)),
        })
    }
}

fn prefix(environment: &Environment, job_name: &str) -> String {
    let name = environment.bytes(job_name).map(String::from_utf8_lossy);
    name.map_or_else(String::new, |name| format!("{name}/"))
}

fn is_private(folder: &Path) -> bool {
    folder.metadata().is_ok_and(|folder| folder.mode() & 0o077 == 0)
}

impl Job {
    /// A published address comes with a secret. A fixed one does not, so there a token is a must.
    pub(crate) fn has_default_token(&self, settings: &Settings) -> bool {
        settings.token.0.is_empty() && matches!(self.method, RendezvousMethod::Address(_))
    }

    pub(crate) async fn token(&self, settings: &Settings) -> Result<Token> {
        if !self.has_default_token(settings) {
            return Ok(settings.token.clone());
        }
        let environment = settings.environment.clone();
        let read = move || Token::from_file(&environment, "ALLFOLD_TOKEN");
        ask("ALLFOLD_TOKEN is not set, and the token's file", settings.timeout, read).await
    }

    /// What the launcher says, unless the options define a job, which need not be the launcher's.
    pub(crate) fn launch(given: &JobOptions, environment: &Environment) -> Result<Option<Launch>> {
        given.rank_and_size.map_or_else(|| Launch::find(environment), |_| Ok(None))
    }

    /// `None` if this process is alone.
    pub(crate) fn find(
        given: &JobOptions,
        environment: &Environment,
        launch: Option<&Launch>,
    ) -> Result<Option<Self>> {
        let Some((rank, size)) = rank_and_size(given, launch)? else {
            return match RendezvousMethod::chosen_by_user(given, environment)? {
                None => Ok(None),
                Some(_) => Err(invalid(
                    "the job has an address or a store, but this process has no rank; \
                     set RANK and WORLD_SIZE, or call Options::rank",
                )),
            };
        };
        if size == 1 {
            return Ok(None);
        }
        let method = RendezvousMethod::find(given, environment, launch)?.ok_or_else(|| {
            invalid(format!("a job of {size} ranks needs a place to meet; {GIVE_A_PLACE}"))
        })?;
        let is_local = launch.is_some_and(Launch::is_local);
        Ok(Some(Self { rank, size, method, is_local }))
    }

    /// The job in which newcomers and a running group look for each other. Its size is 0 if this
    /// process has been given no rank.
    pub(crate) fn of_growth(
        given: &JobOptions,
        environment: &Environment,
        launch: Option<&Launch>,
    ) -> Result<Self> {
        let (rank, size) = rank_and_size(given, launch)?.unwrap_or_default();
        // A launcher's own service takes no process that comes later.
        let method = RendezvousMethod::find(given, environment, launch)?
            .filter(|it| !matches!(it, RendezvousMethod::Pmi(_) | RendezvousMethod::Pmix));
        let method = method.ok_or_else(|| {
            invalid(format!("a group and its newcomers need a place to meet; {GIVE_A_PLACE}"))
        })?;
        Ok(Self { rank, size, method, is_local: launch.is_some_and(Launch::is_local) })
    }
}

fn rank_and_size(given: &JobOptions, launch: Option<&Launch>) -> Result<Option<(u32, u32)>> {
    let told = given.rank_and_size.or(launch.map(|launch| (launch.rank, launch.size)));
    told.map(|(rank, size)| check_rank(rank, size).map(|()| (rank as u32, size as u32))).transpose()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The rank, the size, whether the job is local, and its address.
    fn find(
        rank_and_size: Option<(usize, usize)>,
        address: Option<&str>,
        line: &str,
    ) -> Result<Option<(u32, u32, bool, Address)>> {
        let given = JobOptions {
            rank_and_size,
            address: address.map(str::to_owned),
            ..JobOptions::default()
        };
        let environment = Environment::of_line(line);
        let launch = Job::launch(&given, &environment)?;
        Ok(Job::find(&given, &environment, launch.as_ref())?.map(|job| match job.method {
            RendezvousMethod::Address(address) => (job.rank, job.size, job.is_local, address),
            _ => panic!("the job has no address"),
        }))
    }

    #[test]
    fn the_options_and_the_launcher_each_give_a_part() {
        let launcher = "RANK=1 WORLD_SIZE=4 MASTER_ADDR=node0 MASTER_PORT=29500";
        let served = |rank, size, host: &str, port| {
            Ok(Some((rank, size, false, Address::new(host.into(), port))))
        };
        assert_eq!(find(None, None, launcher), served(1, 4, "node0", 29500));
        assert_eq!(find(Some((0, 2)), None, launcher), served(0, 2, "node0", 29500));
        assert_eq!(find(None, Some("[::1]:7"), launcher), served(1, 4, "::1", 7));
        assert_eq!(find(Some((0, 1)), None, launcher), Ok(None));
        assert_eq!(find(None, None, "RANK="), Ok(None));
        let mpiexec = "PMI_RANK=1 PMI_SIZE=2 PMI_FD=9 MASTER_ADDR=a MASTER_PORT=1";
        assert_eq!(find(None, None, mpiexec), served(1, 2, "a", 1));
    }

    #[test]
    fn a_partial_or_bad_set_is_explained() {
        for (line, expected) in [
            ("RANK=0", "RANK is set but WORLD_SIZE is not"),
            ("RANK=0 WORLD_SIZE=2", "set MASTER_ADDR and MASTER_PORT"),
            ("RANK=0 WORLD_SIZE=2 MASTER_PORT=1", "MASTER_PORT is set but MASTER_ADDR is not"),
            ("MASTER_ADDR=a MASTER_PORT=1", "has no rank"),
            ("RANK=-1 WORLD_SIZE=2", "RANK=\"-1\": expected a whole number"),
            ("RANK=2 WORLD_SIZE=2", "no rank 2 in a job of size 2"),
            ("RANK=0 WORLD_SIZE=0", "1 to 1048576 ranks, not 0"),
            ("RANK=0 WORLD_SIZE=1048577", "1 to 1048576 ranks, not 1048577"),
            ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=0", "port from 1 to 65535"),
            ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a:1 MASTER_PORT=1", "expected a host name"),
        ] {
            let error = find(None, None, line).unwrap_err();
            assert!(error.to_string().contains(expected), "{line}: {error}");
        }
    }
}
